"""A study's runs, the winner for each seed, and the table of their test scores."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from tagray.store.records import Manifest, Metric, Record
from tagray.store.runs import RunStore

ROW = ["dataset", "model", "text_model", "variant"]
CELL = [*ROW, "ratio"]
_RUN_COLUMNS = [
    *("run_id", "dataset", "model", "text_model", "split", "seed", "ratio", "params", "status"),
    *("val_accuracy", "test_accuracy", "val_macro_f1", "test_macro_f1", "val_loss", "test_loss"),
    *("epochs", "best_epoch", "seconds", "inference_seconds", "lm_seconds", "stack_size"),
    *("device", "host", "peak_memory_mb", "trainable_parameters", "error"),
]


def runs_table(records: Iterable[Record]) -> pd.DataFrame:
    rows: list[dict[str, Any]] = [
        vars(record)
        | vars(record.spec)
        | record.scores
        | (vars(record.costs) if record.costs else {})
        | {"params": json.dumps(record.spec.params)}
        for record in records
    ]
    whole_numbers = ("seed", "epochs", "best_epoch", "stack_size", "trainable_parameters")
    noted = sorted({name for row in rows for name in row["scores"]} - {*_RUN_COLUMNS})
    table = pd.DataFrame(rows, columns=[*_RUN_COLUMNS, *noted])
    return table.astype(dict.fromkeys(whole_numbers, "Int64"))


def settings_text(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


@dataclass(frozen=True, repr=False)
class Results:
    store: RunStore
    manifest: Manifest
    runs: pd.DataFrame
    """A row per planned run. Its status is done, failed or missing."""
    report: Path | None = None
    """The HTML report that the sweep wrote."""
    mlflow_url: str | None = None

    @classmethod
    def of(cls, store: RunStore, manifest: Manifest) -> "Results":
        planned = pd.DataFrame(
            [
                (*run, p.dataset, p.model, p.text_model, p.split, variant, tuned)
                for p in manifest.points
                for variant, tuned in [(settings_text(p.compared), settings_text(p.tuned))]
                for run in p.runs
            ],
            columns=["run_id", "seed", "ratio", *ROW[:3], "split", "variant", "tuned"],
        )
        planned["ratio"] = planned["ratio"].astype(object)
        stored = runs_table(store.records(manifest.run_ids).values())
        stored = stored.drop(columns=planned.columns[1:], errors="ignore").astype({"run_id": "str"})
        runs = planned.merge(stored, on="run_id", how="left")
        return cls(store, manifest, runs.assign(status=runs["status"].fillna("missing")))

    @property
    def metric(self) -> str:
        """The name of the study's metric in columns."""
        return self.manifest.metric.replace("-", "_")

    @property
    def complete(self) -> bool:
        return bool((self.runs["status"] == "done").all())

    @cached_property
    def ranked(self) -> pd.DataFrame:
        """Finished runs, best on validation first. Ties go to the lower loss, then the earlier."""
        return self.runs[self.runs["status"] == "done"].sort_values(
            [f"val_{self.metric}", "val_loss"], ascending=[False, True], kind="stable"
        )

    @cached_property
    def winners(self) -> pd.DataFrame:
        """The best run of each cell and seed.

        One seed's validation nodes are another's test nodes, so a choice averaged over seeds
        would leak.
        """
        return self.ranked.drop_duplicates([*CELL, "seed"]).sort_index()

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per cell: the winners' test score in percent, and the candidates that it lacks."""
        return self.table_of(self.manifest.metric)

    def table_of(self, metric: Metric) -> pd.DataFrame:
        runs = self.runs.assign(
            score=100 * self.winners[f"test_{metric.replace('-', '_')}"].astype(float),
            failed=self.runs["status"] == "failed",
            missing=self.runs["status"] == "missing",
        )
        cells = runs.groupby(CELL, sort=False).agg(
            n=("score", "count"),
            mean=("score", "mean"),
            std=("score", "std"),
            candidates=("tuned", "nunique"),
            failed=("failed", "sum"),
            missing=("missing", "sum"),
        )
        return cells.reset_index().assign(metric=metric)

    def __repr__(self) -> str:
        return self.table.to_string(index=False)


def prune_weights(store: RunStore, manifest: Manifest) -> None:
    """Delete the weights of this study's runs that win in no study of the store."""
    # Listed first: a run that ends meanwhile is then no loser, and an ended one stays one.
    losers = {run_id for run_id, r in store.records(manifest.run_ids).items() if r.status == "done"}
    for other in store.manifests():
        if not losers.isdisjoint(other.run_ids):
            losers -= set(Results.of(store, other).winners["run_id"])
    store.delete_weights(losers)


def in_order(ratios: Iterable[Any]) -> list[Any]:
    """Each once, the largest last."""
    return sorted(set(ratios), key=lambda ratio: 2 if ratio == "all" else ratio)
