"""What a reader must know to trust a table."""

from collections.abc import Iterator

import pandas as pd

from tagray.console import count
from tagray.report.analysis import Analysis
from tagray.report.significance import LEVEL
from tagray.store.records import ENSEMBLE

_SPLITS = {
    "random": "a random 60/20/20 split per seed",
    "fixed": "one 60/20/20 split for all seeds",
    "own": "the dataset's own split",
}


def results_caption(analysis: Analysis, rows: pd.DataFrame) -> Iterator[str]:
    cells, manifest = rows[rows["family"] != "published"], analysis.study.manifest
    datasets = set(cells["dataset"])
    points = [point for point in manifest.points if point.dataset in datasets]
    seeds = count(len({seed for point in points for _, seed, _ in point.runs}), "seed")
    splits = _by_dataset({point.dataset: _SPLITS[point.split] for point in points})
    shares = _by_dataset(
        {
            p.dataset: f"{manifest.validation_shares[p.dataset]:.0%} of labelled nodes"
            for p in points
        }
    )
    yield f"Mean ± sample standard deviation over {seeds}, with {splits}."
    yield f"Epochs and settings are chosen per seed, on validation nodes ({shares})."
    if manifest.metric != analysis.metric:
        yield f"The settings were chosen by {manifest.metric}."
    for model, stage in {p.model: p.shared_stage for p in points if p.shared_stage}.items():
        yield f"All seeds of {model} share one {stage}, which sees no labels."
    if (mixed := cells["model"] == ENSEMBLE).any():
        yield "The ensemble mixes the other rows' runs, with weights chosen per seed on validation."
    if any(point.searched for point in points):
        stopped = int(cells["pruned"].sum())
        pruned = f", and pruned {count(stopped, 'run')}" * bool(stopped)
        yield f"A search for each seed and ratio chose what to try{pruned}."
    cells = cells[~mixed]
    is_even = cells.groupby("model")["candidates"].transform("nunique") == 1
    names = cells["model"].where(is_even, cells["method"])
    budgets = cells["candidates"].groupby(names, sort=False).max().astype(int)
    if budgets.nunique() > 1:
        alike = budgets.index.groupby(budgets)
        listed = "; ".join(f"{count(n, 'setting')} for {', '.join(m)}" for n, m in alike.items())
        yield f"Tuning budgets differ: {listed}."
    pairs = analysis.against_best
    pairs = pairs[pairs["dataset"].isin(datasets) & pairs["ratio"].isin(set(cells["ratio"]))]
    if len(pairs):
        yield "At each ratio, the best is in bold and the second is underlined."
        if pairs["p"].notna().any():
            yield f"† Cannot be told from the best at the {LEVEL:.0%} level."
        yield from significance_caption(pairs)
    if (failed := int(cells["failed"].sum())) + (missing := int(cells["missing"].sum())):
        yield f"* Incomplete: {failed:,} failed and {missing:,} missing."
    if (rows["family"] == "published").any():
        yield "Published figures are their papers', on other splits and models, and are not ranked."


def significance_caption(pairs: pd.DataFrame) -> Iterator[str]:
    if len(tested := pairs.dropna(subset="p")):
        tests = _by_dataset(dict(zip(tested["dataset"], tested["test"], strict=True)))
        yield f"Test: {tests}, Holm-corrected over all pairs of a dataset and ratio."
    if len(tested) < len(pairs):
        yield "Rows that share fewer than two seeds with the best are not tested."


def cost_caption(costs: pd.DataFrame) -> Iterator[str]:
    yield "Training is the chosen run's, with its validation. All runs is every seed and setting."
    yield (
        "LM is the cached work that a run builds on, such as encoding, writing and earlier "
        "fine-tuning. Runs share it, and it is part of no other column."
    )
    if costs["method"].str.startswith(f"{ENSEMBLE} on ").any():
        yield "An ensemble's costs are the sums of its members'."
    yield "Memory is torch's peak on a GPU, and the process's on a CPU."
    if (costs["stack_size"] > 1).any():
        yield "‡ Trained in a stack, whose time is divided among its runs and whose memory is not."


def _by_dataset(facts: dict[str, str]) -> str:
    """The fact, or each with its datasets if they differ."""
    datasets: dict[str, list[str]] = {}
    for dataset, fact in facts.items():
        datasets.setdefault(fact, []).append(dataset)
    if len(datasets) == 1:
        return next(iter(datasets))
    return " and ".join(f"{fact} for {', '.join(names)}" for fact, names in datasets.items())
