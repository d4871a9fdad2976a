"""A benchmark by name: downloaded once, checked, and then kept in a form that opens quickly."""

import zipfile
from dataclasses import replace
from pathlib import Path

from tagray.console import console
from tagray.data.benchmarks import BENCHMARKS, Source
from tagray.data.from_arrays import graph_from_arrays
from tagray.data.graph import TextGraph
from tagray.data.saved import read_graph, write_graph
from tagray.errors import TagrayError, refuse_download_in_job
from tagray.files import cache_root, file_hash, is_whole, stamps
from tagray.hashing import digest

_READERS_VERSION = 1


def benchmark_folder(name: str) -> Path:
    return cache_root() / "datasets" / name


def load_benchmark(name: str) -> TextGraph:
    folder, sources = benchmark_folder(name), BENCHMARKS[name].sources
    paths = [folder / source.file_name for source in sources]
    for source, path in zip(sources, paths, strict=True):
        if not path.exists():
            _download(source, path)
    converted = folder / "converted" / digest(_READERS_VERSION, BENCHMARKS[name], stamps(paths))
    if not is_whole(converted):
        write_graph(_convert(name, paths), converted)
    return read_graph(converted)


def _download(source: Source, path: Path) -> None:
    import pooch

    refuse_download_in_job(str(path))
    console.print(f"Downloading {source.url}")
    pooch.get_logger().setLevel("WARNING")
    try:
        # pooch moves a file into place only once it is whole and its checksum matches.
        pooch.retrieve(source.url, source.sha256, path.name, path.parent, progressbar=True)
    except (OSError, ValueError) as error:
        raise TagrayError(
            f"Could not download {source.url} ({error}). If you can get the file another way, "
            f"put it at {path} and start again."
        ) from None


def _convert(name: str, paths: list[Path]) -> TextGraph:
    from tagray.data.published import READERS

    benchmark, place = BENCHMARKS[name], " and ".join(map(str, paths))
    fix = "Replace what is wrong, or move it away to download it again."
    for source, path in zip(benchmark.sources, paths, strict=True):
        if source.sha256 and file_hash(path) != source.sha256:
            raise TagrayError(f"{path} does not have the published checksum {source.sha256}. {fix}")
    try:
        graph = graph_from_arrays(name, place, READERS[name](*paths))
    except (ValueError, LookupError, TypeError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise TagrayError(f"{place}: not in the published format ({error!r}). {fix}") from None
    if graph.num_nodes != benchmark.num_nodes:
        raise TagrayError(
            f"{place}: {graph.num_nodes:,} nodes, but {name} has {benchmark.num_nodes:,}. {fix}"
        )
    names = benchmark.class_names
    return replace(
        graph,
        node_kind=benchmark.node_kind,
        edge_kind=benchmark.edge_kind,
        default_split=benchmark.default_split,
        class_names=tuple(names[label] for label in graph.classes) if names else None,
    )
