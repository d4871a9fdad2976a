"""How a study looks in MLflow's UI: what its runs carry, and the view that the link opens."""

import json
from statistics import fmean, stdev
from typing import Any

import numpy as np

from tagray.report.results import in_order, settings_text
from tagray.store.records import GridPoint, Record, RunSpec

_CURVE_POINTS = 40
"""MLflow spends far longer on a point than a small model on an epoch. The store has them all."""

# The UI's own columns are for sources and models, and it shows no score until asked.
_WIDTHS = {
    "attributes.`Run Name`": 400,
    **{f"metrics.`{name}`": 160 for name in ("val_accuracy", "test_accuracy", "test_accuracy_std")},
    **{f"params.`{name}`": 90 for name in ("ratio", "seed")},
}
_VIEW = {"selectedColumns": [*_WIDTHS], "columnOrder": [*_WIDTHS], "columnWidths": _WIDTHS}
EXPERIMENT_TAGS = {
    # Without it, the UI opens an experiment on a page for generative AI that shows no runs.
    "mlflow.experimentKind": "custom_model_development",
    "mlflow.sharedViewState.scores": json.dumps(_VIEW),
}


def runs_page(experiment_id: str) -> str:
    view = "viewStateShareKey=scores&workflowType=machine_learning"
    return f"#/experiments/{experiment_id}/runs?{view}"


def point_name(point: GridPoint) -> str:
    """What tells it from its siblings comes early, since the UI cuts names short."""
    settings = settings_text(point.compared | point.tuned)
    return " · ".join(filter(None, [point.model, settings, point.text_model, point.dataset]))


def run_name(point: GridPoint, run: RunSpec) -> str:
    return f"ratio {run.ratio} · seed {run.seed} · {point_name(point)}"


def params(spec: RunSpec) -> dict[str, Any]:
    found = spec.params | spec.model_dump(include={"model", "dataset", "text_model", "split"})
    for role, model in spec.text.checkpoints.items():
        found |= {f"{role}_revision": model.revision, f"{role}_precision": model.precision}
        found["max_tokens"] = spec.text.max_tokens
    return found


def tags(record: Record) -> dict[str, str]:
    found = {f"version.{name}": version for name, version in record.versions.items()}
    if record.costs:
        found |= {"tagray.device": record.costs.device, "tagray.host": record.costs.host}
    return found | {"tagray.data_fingerprint": record.spec.graph}


def metrics(record: Record, curves: dict[str, np.ndarray]) -> list[tuple[str, float, int, int]]:
    """(name, value, time, step). A curve keeps evenly spread epochs, and the chosen one."""
    if record.costs is None:
        return []
    # The record's own time, because MLflow drops a repeated metric only if that is equal too.
    at = int(record.finished_at.timestamp() * 1000)
    final = record.scores | record.costs.model_dump(exclude={"device", "host"}, exclude_none=True)
    final |= record.model_dump(include={"epochs", "best_epoch"}, exclude_none=True)
    spread = np.linspace(1, record.epochs or 1, _CURVE_POINTS).round().astype(int).tolist()
    return [(name, value, at, 0) for name, value in final.items()] + [
        (f"curve/{name}", float(curve[epoch - 1]), at + epoch, epoch)
        for name, curve in curves.items()
        for epoch in sorted({*spread, record.best_epoch or 1})
    ]


def means(records: list[Record]) -> dict[str, float]:
    """A grid point's means and deviations: by ratio, and under plain names at the largest."""
    values: dict[str, float] = {}
    for ratio in in_order(record.spec.ratio for record in records):
        scores = [record.scores for record in records if record.spec.ratio == ratio]
        own: dict[str, float] = {"seeds": len(scores)}
        for name in ("val_accuracy", "test_accuracy", "test_macro_f1"):
            own[name] = fmean(score[name] for score in scores)
            if len(scores) > 1:
                own[f"{name}_std"] = stdev(score[name] for score in scores)
        values |= {f"ratio_{ratio}/{name}": value for name, value in own.items()}
    return values | own
