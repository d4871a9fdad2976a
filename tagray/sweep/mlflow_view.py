"""How a study looks in MLflow's UI: its runs' names, and the view that the printed link opens."""

import json

from tagray.report.results import settings_text
from tagray.store.records import GridPoint, RunSpec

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
