"""Which stored runs label a graph."""

from pathlib import Path

import pandas as pd

from tagray.errors import TagrayError, unknown
from tagray.report.results import Results
from tagray.store.records import Manifest, Record
from tagray.store.runs import RunStore


def find_winners(
    store: RunStore, study: str | None, dataset: str | None, model: str | None
) -> tuple[Manifest, list[Record]]:
    """For each seed, the run that is best on validation at the largest ratio.

    They come from the latest study that has this dataset and model. Without a model, all of the
    study's methods compete.
    """
    manifests = store.studies(study)
    if dataset is not None:
        known = {point.dataset for manifest in manifests for point in manifest.points}
        dataset = _known_dataset(dataset, known)
    models = {p.model for m in manifests for p in m.points if dataset in (None, p.dataset)}
    if model is not None and model not in models:
        raise unknown("method", model, models, "It must be one that was trained in this store.")

    for manifest in manifests:
        points = [
            p for p in manifest.points if dataset in (None, p.dataset) and model in (None, p.model)
        ]
        if points:
            break
    if len(datasets := sorted({point.dataset for point in points})) > 1:
        raise TagrayError(
            f"The study has several datasets. Choose with --dataset: {', '.join(datasets)}."
        )

    results = Results.of(store, manifest.model_copy(update={"points": points}))
    ratio = max(results.runs["ratio"], key=lambda ratio: 2 if ratio == "all" else ratio)
    winners: pd.DataFrame = results.ranked[results.ranked["ratio"] == ratio].drop_duplicates("seed")
    if winners.empty:
        raise TagrayError(
            f"No run of the study {manifest.name} has finished at ratio {ratio}. Start it again."
        )
    return manifest, list(store.records(winners.sort_values("seed")["run_id"]).values())


def _known_dataset(dataset: str, known: set[str]) -> str:
    """A dataset may be given as the path that it was trained from."""
    path = Path(dataset).resolve()
    for name in (dataset, path.name, path.stem):
        if name in known:
            return name
    raise unknown("dataset", dataset, known, "For a graph that was not trained on, use --graph.")
