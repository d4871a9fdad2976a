"""Every pair of a column's rows, tested on the splits that they share."""

import numpy as np
import pandas as pd

from tagray.report import significance
from tagray.report.evidence import Evidence

T_TEST, BOOTSTRAP = "corrected resampled t-test", "paired bootstrap over test nodes and seeds"
COLUMNS = [
    "dataset",
    "ratio",
    "better",
    "worse",
    "n",
    "difference",
    "low",
    "high",
    "p",
    "p_holm",
    "test",
]


def compare(evidence: Evidence, winners: pd.DataFrame, metric: str) -> pd.DataFrame:
    """A row per pair, the one with the higher mean first. `winners` has `method` and `score`."""
    columns = winners.groupby(["dataset", "ratio"], sort=False)
    found = [_column(evidence, runs, metric) for _, runs in columns if runs["method"].nunique() > 1]
    return pd.concat(found, ignore_index=True) if found else pd.DataFrame(columns=COLUMNS)


def _column(evidence: Evidence, runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    order = (
        runs.groupby("method", sort=False)["score"]
        .mean()
        .sort_values(ascending=False, kind="stable")
    )
    table = runs.pivot(index="method", columns="seed", values="score").loc[order.index]
    scores = table.to_numpy(float)
    splits = [evidence.outputs(run_id) for run_id in runs.drop_duplicates("seed")["run_id"]]
    # By the nodes and not by the split's name, since a dataset's own may differ between seeds.
    is_fixed = runs["split"].iloc[0] != "random" and all(
        np.array_equal(split["test"], splits[0]["test"]) for split in splits
    )
    if is_fixed:
        counts = significance.node_resamples(len(splits[0]["test"]))
        resampled = np.full((len(table), counts.shape[1], table.shape[1]), np.nan)
        for method, seed, run_id in runs[["method", "seed", "run_id"]].to_numpy():
            own = significance.resampled_scores(*evidence.answers(run_id), counts, metric)
            resampled[table.index.get_loc(method), :, table.columns.get_loc(seed)] = own
        tests = [
            significance.paired_bootstrap(
                scores[i] - scores[i + 1 :], resampled[i] - resampled[i + 1 :]
            )
            for i in range(len(table) - 1)
        ]
    else:
        step = 100 / len(splits[0]["test"])
        share = float(np.mean([len(split["test"]) / len(split["train"]) for split in splits]))
        tests = [
            significance.corrected_t(scores[i] - scores[i + 1 :], share, step)
            for i in range(len(table) - 1)
        ]
    found = significance.Differences(*map(np.concatenate, zip(*tests, strict=True)))
    (better, worse), p, margin = np.triu_indices(len(table), 1), found.p, found.margin
    values = [
        *runs.iloc[0][["dataset", "ratio"]],
        *(table.index[better], table.index[worse]),
        np.isfinite(scores[better] + scores[worse]).sum(1),
        *(found.mean, found.mean - margin, found.mean + margin),
        # Over all pairs, since the best is known only after looking at them all.
        *(p, significance.holm(p)),
        BOOTSTRAP if is_fixed else T_TEST,
    ]
    return pd.DataFrame(dict(zip(COLUMNS, values, strict=True)))
