"""A study's runs, the winner for each seed, and the table of their test scores."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from tagray.store.records import ENSEMBLE, Manifest, Metric, Record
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
    """A row per planned run. Its status is done, pruned, failed or missing."""
    report: Path | None = None
    """The HTML report that the sweep wrote."""
    mlflow_url: str | None = None

    @classmethod
    def of(cls, store: RunStore, manifest: Manifest) -> Results:
        manifest = store.resolved(manifest)
        planned = pd.DataFrame(
            [
                (*run, p.dataset, p.model, p.text_model, p.split, variant, tuned, p.searched)
                for p in manifest.points
                for variant, tuned in [(settings_text(p.compared), settings_text(p.tuned))]
                for run in p.runs
            ],
            columns=["run_id", "seed", "ratio", *ROW[:3], "split", "variant", "tuned", "searched"],
        )
        planned["ratio"] = planned["ratio"].astype(object)
        stored = runs_table(store.records(manifest.run_ids).values())
        stored = stored.drop(columns=planned.columns[1:], errors="ignore").astype({"run_id": "str"})
        runs = planned.merge(stored, on="run_id", how="left")
        # What a search has pruned, a grid must still train.
        lacking = runs["status"].isna() | ((runs["status"] == "pruned") & ~runs.pop("searched"))
        return cls(store, manifest, runs.assign(status=runs["status"].mask(lacking, "missing")))

    @property
    def metric(self) -> str:
        """The name of the study's metric in columns."""
        return self.manifest.metric.replace("-", "_")

    @property
    def complete(self) -> bool:
        return bool(self.runs["status"].isin(["done", "pruned"]).all())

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
            pruned=self.runs["status"] == "pruned",
        )
        runs["candidates"] = runs.groupby([*CELL, "seed"], sort=False)["run_id"].transform("size")
        cells = runs.groupby(CELL, sort=False).agg(
            n=("score", "count"),
            mean=("score", "mean"),
            std=("score", "std"),
            candidates=("candidates", "max"),
            pruned=("pruned", "sum"),
            failed=("failed", "sum"),
            missing=("missing", "sum"),
        )
        cells = cells.reset_index()
        # An ensemble's candidates are those of every other row.
        mixed, counts = cells["model"] == ENSEMBLE, ["candidates", "failed", "missing"]
        columns = (
            cells[counts]
            .mask(mixed, 0, axis=0)
            .groupby([cells["dataset"], cells["ratio"]], sort=False)
        )
        totals = columns.transform("sum")
        totals["missing"] += cells["missing"]
        cells.loc[mixed, counts] = totals[mixed]
        return cells.assign(metric=metric)

    def __repr__(self) -> str:
        return self.table.to_string(index=False)


def prune_weights(store: RunStore, manifest: Manifest) -> None:
    """Delete the weights of this study's runs that no study of the store labels with."""
    # Listed first: a run that ends meanwhile is then no loser, and an ended one stays one.
    records = store.records(store.resolved(manifest).run_ids)
    losers = {run_id for run_id, record in records.items() if record.status == "done"}
    for other in map(store.resolved, store.manifests()):
        if not losers.isdisjoint(other.run_ids):
            results = Results.of(store, other)
            ensembles = results.runs[results.runs["model"] == ENSEMBLE]
            if (ensembles["status"] != "done").any():  # Any run may yet become a member.
                losers -= {*other.run_ids}
            for record in store.records(ensembles["run_id"]).values():
                losers -= {member.run_id for member in record.members}
            losers -= set(results.winners["run_id"])
    store.delete_weights(losers)


def in_order(ratios: Iterable[Any]) -> list[Any]:
    """Each once, the largest last."""
    return sorted(set(ratios), key=lambda ratio: 2 if ratio == "all" else ratio)
