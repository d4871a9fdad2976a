"""Commands that list what there is to choose from."""

from typing import Annotated

import typer


def models(
    name: Annotated[str | None, typer.Argument(help="Show this method's parameters.")] = None,
) -> None:
    """List the methods, or one method's parameters."""
    from tagray.models import REGISTRY, find_method
    from tagray.report.terminal import print_rows

    if name is None:
        rows = [(key, entry.family, entry.summary) for key, entry in REGISTRY.items()]
        print_rows(["method", "family", "summary"], rows)
        return
    method = find_method(name)
    print_rows(
        ["parameter", "default", "--tune"],
        [
            (key, field.default, ", ".join(map(str, method.grid.get(key, ()))))
            for key, field in method.Config.model_fields.items()
        ],
    )


def datasets(
    dataset: Annotated[str | None, typer.Argument(metavar="[NAME|PATH]")] = None,
    lm: Annotated[str | None, typer.Option(help="The model whose tokens are counted.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Default: 512, and 48 for scipy.")
    ] = None,
) -> None:
    """List the datasets, or describe one."""
    if dataset is None:
        _list_datasets()
        return
    from tagray.data.load import load_graph
    from tagray.data.statistics import graph_statistics, token_statistics
    from tagray.lm.checkpoint import DEFAULT_LM, Checkpoint, current_revision, locate
    from tagray.report.terminal import print_rows

    graph = load_graph(dataset)
    rows = list(graph_statistics(graph))
    try:
        name = locate(lm or DEFAULT_LM)
        checkpoint = Checkpoint(name, current_revision(name), "fp32")
        rows += token_statistics(graph, checkpoint, max_tokens or graph.max_tokens)
    finally:  # The rest is worth seeing even if the tokenizer cannot be had.
        print_rows([graph.name, ""], rows)


def _list_datasets() -> None:
    from tagray.data.benchmarks import BENCHMARKS
    from tagray.data.download import benchmark_folder
    from tagray.report.terminal import print_rows

    rows = [("scipy", "about 370", "random", "built in")]
    for name, benchmark in BENCHMARKS.items():
        folder = benchmark_folder(name)
        held = all((folder / source.file_name).exists() for source in benchmark.sources)
        files = str(folder) if held else "downloaded on first use"
        rows.append((name, f"{benchmark.num_nodes:,}", benchmark.default_split, files))
    print_rows(["dataset", "nodes", "default split", "files"], rows)
