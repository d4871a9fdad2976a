"""A study's results as DataFrames: each part of a report, before it is laid out."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tagray.models import FAMILIES, family_of
from tagray.report.comparisons import compare
from tagray.report.evidence import Evidence
from tagray.report.results import CELL, Results
from tagray.report.significance import LEVEL
from tagray.store.records import ENSEMBLE, Metric

_KEY = ["dataset", "ratio", "method"]


@dataclass(frozen=True)
class Analysis:
    study: Results
    metric: Metric
    """What is shown. The study's own has chosen the winners."""

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence(self.study.store, self.study.manifest)

    @cached_property
    def winners(self) -> pd.DataFrame:
        winners = self.study.winners
        score = 100 * winners[f"test_{self.metric.replace('-', '_')}"].astype(float)
        return winners.assign(method=method_names(winners), score=score)

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        return compare(self.evidence, self.winners, self.metric)

    @cached_property
    def results(self) -> pd.DataFrame:
        """The study's table by family, with each cell's rank in its column."""
        cells = self.study.table_of(self.metric)
        cells = cells.assign(method=method_names(cells), family=cells["model"].map(family_of))
        # On the figures as printed, so that two which read the same are marked the same.
        shown = cells["mean"].round(2).groupby([cells["dataset"], cells["ratio"]], sort=False)
        cells["rank"] = shown.rank(method="dense", ascending=False).astype("Int64")
        tied = self.against_best[self.against_best["p_holm"] >= LEVEL]
        is_tied = pd.MultiIndex.from_frame(cells[_KEY]).isin(
            list(tied[["dataset", "ratio", "worse"]].itertuples(index=False, name=None))
        )
        cells["tied_with_best"] = is_tied
        return cells.sort_values("family", key=lambda f: f.map(FAMILIES.index), kind="stable")

    @cached_property
    def against_best(self) -> pd.DataFrame:
        pairs = self.comparisons
        best = pairs.groupby(["dataset", "ratio"], sort=False)["better"].transform("first")
        return pairs[pairs["better"] == best]

    @cached_property
    def costs(self) -> pd.DataFrame:
        """Means over a cell's winners, but `tuning_seconds` is the sum over all of its runs."""
        winners = self.winners.astype({"lm_seconds": float, "trainable_parameters": float})
        first = winners.drop_duplicates("dataset")[["dataset", "run_id"]].to_numpy()
        nodes = {name: len(self.evidence.outputs(run)["probabilities"]) for name, run in first}
        runs = self.study.runs
        tuning = runs.groupby(CELL, sort=False)["seconds"].transform("sum")
        winners = winners.assign(
            training=winners["seconds"] - winners["inference_seconds"],
            latency=1e3
            * winners["inference_seconds"]
            / winners["dataset"].map(nodes).astype(float),
            tuning=tuning,
        )
        costs = winners.groupby(_KEY, sort=False).agg(
            training_seconds=("training", "mean"),
            stack_size=("stack_size", "max"),
            tuning_seconds=("tuning", "first"),
            lm_seconds=("lm_seconds", "mean"),
            peak_memory_mb=("peak_memory_mb", "max"),
            trainable_parameters=("trainable_parameters", "mean"),
            inference_ms_per_node=("latency", "mean"),
            device=("device", lambda devices: ", ".join(dict.fromkeys(devices))),
        )
        return costs.reset_index()

    @cached_property
    def settings(self) -> pd.DataFrame:
        """What each seed chose, and among how many settings."""
        chosen = self.winners.merge(self.results[[*_KEY, "candidates"]], on=_KEY)
        chosen = chosen[chosen["model"] != ENSEMBLE]
        return chosen[[*_KEY, "seed", "candidates", "tuned", "best_epoch", "params"]]

    @cached_property
    def members(self) -> pd.DataFrame:
        """The runs that each seed's ensemble mixes, and their weights."""
        runs = self.study.runs.drop_duplicates("run_id")
        mixed = self.study.store.records(runs.loc[runs["model"] == ENSEMBLE, "run_id"]).values()
        weights = [(m.run_id, m.weight) for record in mixed for m in record.members]
        found = pd.DataFrame(weights, columns=["run_id", "weight"]).merge(runs, on="run_id")
        return found.assign(method=method_names(found))[
            [*_KEY, "seed", "tuned", "weight", "run_id"]
        ]

    @cached_property
    def recall(self) -> pd.DataFrame:
        """In percent, over the test nodes of all seeds."""
        rows: list[tuple[Any, ...]] = []
        for key, runs in self.winners.groupby(_KEY, sort=False):
            run_ids = runs["run_id"].tolist()
            counts = self.evidence.confusion(run_ids)
            recall = 100 * counts.diagonal() / np.where(counts.any(1), counts.sum(1), np.nan)
            classes = zip(self.evidence.classes(run_ids[0]), counts.sum(1), recall, strict=True)
            rows += [(*key, *own) for own in classes]
        return pd.DataFrame(rows, columns=[*_KEY, "class", "test_nodes", "recall"])

    @cached_property
    def problems(self) -> pd.DataFrame:
        """The runs that failed or are missing, counted by cause."""
        runs = self.study.runs[self.study.runs["status"].isin(["failed", "missing"])]
        runs = runs.assign(method=method_names(runs), error=runs["error"].fillna(""))
        causes = runs.groupby(["dataset", "method", "status", "error"], sort=False)
        return causes.size().reset_index(name="runs")


def method_names(rows: pd.DataFrame) -> list[str]:
    parts = zip(rows["model"], rows["text_model"], rows["variant"], strict=True)
    return [f"{model} on {text_model} {variant}".strip() for model, text_model, variant in parts]
