"""Which stored runs label a graph."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pandas as pd

from tagray.data.benchmarks import BENCHMARKS
from tagray.data.graph import TextGraph
from tagray.data.load import load_graph
from tagray.errors import TagrayError, unknown
from tagray.report.results import Results, in_order
from tagray.store.records import ENSEMBLE, GridPoint, Manifest, Record
from tagray.store.runs import RunStore


def find_winners(
    store: RunStore, study: str | None, dataset: str | None, model: str | None
) -> tuple[Manifest, list[Record]]:
    """For each seed, the run that is best on validation at the largest ratio.

    They come from the latest study that has this dataset and model. Without a model, all of the
    study's methods compete, unless it has an ensemble.
    """
    manifests = store.studies(study)
    if dataset is not None:
        manifests = _narrowed(manifests, _chooser(store, manifests, dataset))
    models = {point.model for manifest in manifests for point in manifest.points}
    if model is not None and ".py:" in model:
        file, _, name = model.rpartition(":")
        location = f"{Path(file).expanduser().resolve()}:{name}"
        if manifests := [m for m in manifests if location in m.sources.values()]:
            model = next(key for key, own in manifests[0].sources.items() if own == location)
    if model is not None and model not in models:
        raise unknown("method", model, models, "It must be one that was trained in this store.")

    manifest = _narrowed(manifests, lambda point: model in (None, point.model))[0]
    if len(datasets := sorted({point.dataset for point in manifest.points})) > 1:
        raise TagrayError(
            f"The study has several datasets. Choose with --dataset: {', '.join(datasets)}."
        )

    results = Results.of(store, manifest)
    ratio = in_order(results.runs["ratio"])[-1]
    ranked: pd.DataFrame = results.ranked[results.ranked["ratio"] == ratio]
    mixed = ranked[ranked["model"] == ENSEMBLE]
    winners = pd.concat([mixed, ranked]).drop_duplicates("seed")
    if winners.empty:
        raise TagrayError(
            f"No run of the study {manifest.name} has finished at ratio {ratio}. Start it again."
        )
    records = store.records(winners.sort_values("seed")["run_id"]).values()
    return manifest, list(records)


def relocated(record: Record, manifest: Manifest) -> Record:
    """With its models and its file where the study last found them, since they may have moved."""
    places = {pin.revision: name for name, pin in manifest.pins.items()}
    text = record.spec.text
    models = {
        role: replace(model, name=places.get(model.revision, model.name))
        for role, model in text.checkpoints.items()
    }
    source = manifest.sources.get(record.spec.model, record.spec.source)
    spec = record.spec.model_copy(update={"text": text.model_copy(update=models), "source": source})
    return record.model_copy(update={"spec": spec})


def _narrowed(manifests: list[Manifest], keep: Callable[[GridPoint], bool]) -> list[Manifest]:
    cut = (m.model_copy(update={"points": list(filter(keep, m.points))}) for m in manifests)
    return [manifest for manifest in cut if manifest.points]


def _chooser(
    store: RunStore, manifests: list[Manifest], dataset: str
) -> Callable[[GridPoint], bool]:
    """A path goes by its content, since two folders may have one name."""
    points = [point for manifest in manifests for point in manifest.points]
    names = {point.dataset for point in points}
    path = Path(dataset).expanduser()
    if not path.exists() or (dataset in names and dataset in ("scipy", *BENCHMARKS)):
        if dataset not in names:
            raise unknown("dataset", dataset, names, "It must be one that was trained on.")
        return lambda point: point.dataset == dataset

    def content(graph: TextGraph) -> str:
        return replace(graph, features=None).key  # --features may have replaced them.

    wanted = content(load_graph(path, need_labels=False))
    keys = {key for key in {point.graph for point in points} if content(store.graph(key)) == wanted}
    if not keys:
        raise TagrayError(
            f"No study was trained on {dataset} as it is now. To label it with a model trained on "
            "another graph or on an earlier version, use --graph."
        )
    return lambda point: point.graph in keys
