"""A study's results as text for a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from tagray.console import count
from tagray.report.results import ROW, Results

_SPLITS = {
    "random": "a random 60/20/20 split per seed",
    "fixed": "one 60/20/20 split for all seeds",
    "own": "the dataset's own split",
}


def output() -> Console:
    """stdout. A file or a pipe gets lines as long as they need to be."""
    width = None if Console().is_terminal else 1000
    return Console(width=width, markup=False, highlight=False, emoji=False)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    output().print(table)


def print_results(results: Results) -> None:
    out = output()
    for dataset, cells in results.table.groupby("dataset", sort=False):
        out.print(
            f"\n{dataset}: test {results.manifest.metric} (%) by training ratio", style="bold"
        )
        ratios = list(cells["ratio"].unique())
        rows = [
            [_row_name(*key), *map(_cell, row.itertuples())]
            for key, row in cells.groupby(ROW[1:], sort=False)
        ]
        print_table(["method", *map(str, ratios)], rows)
        for sentence in caption(results, str(dataset)):
            out.print(sentence)
        _print_choices(results.winners[results.winners["dataset"] == dataset], ratios)
    failed = results.runs[results.runs["status"] == "failed"]
    for (model, error), runs in failed.groupby(["model", "error"], sort=False):
        out.print(f"\n{count(len(runs), 'run')} of {model} failed: {error}", style="red")
    if not results.complete:
        out.print("Starting the study again trains the runs that failed or are missing.")


def caption(results: Results, dataset: str) -> Iterator[str]:
    """What a reader must know to trust one dataset's table."""
    points = [point for point in results.manifest.points if point.dataset == dataset]
    cells = results.table[results.table["dataset"] == dataset]
    share = results.manifest.validation_shares[dataset]
    yield f"Mean ± sample standard deviation over n seeds, with {_SPLITS[points[0].split]}."
    yield f"Epochs and settings are chosen per seed, on validation ({share:.0%} of labelled nodes)."
    for model, stage in {p.model: p.shared_stage for p in points if p.shared_stage}.items():
        yield f"All seeds of {model} share one {stage}, which sees no labels."
    budgets = cells.groupby("model", sort=False)["candidates"].max()
    if budgets.nunique() > 1:
        listed = ", ".join(f"{model} {count(n, 'setting')}" for model, n in budgets.items())
        yield f"Tuning budgets differ: {listed}."
    if (cells["failed"] + cells["missing"]).any():
        yield f"* Incomplete: {cells['failed'].sum()} failed and {cells['missing'].sum()} missing."


def _print_choices(winners: pd.DataFrame, ratios: list[Any]) -> None:
    for key, runs in winners[winners["tuned"] != ""].groupby(ROW[1:], sort=False):
        output().print(f"\nSettings chosen for {_row_name(*key)}", style="bold")
        chosen = runs.set_index(["seed", "ratio"])["tuned"].to_dict()
        seeds = sorted(runs["seed"].unique())
        rows = [[seed, *(chosen.get((seed, ratio), "-") for ratio in ratios)] for seed in seeds]
        print_table(["seed", *map(str, ratios)], rows)


def _row_name(*key: Any) -> str:
    model, text_model, variant = key
    return f"{model} on {text_model} {variant}".strip()


def _cell(cell: Any) -> str:
    mean = f"{cell.mean:.2f}" if cell.n else "-"
    spread = f" ± {cell.std:.2f}" if cell.n > 1 else ""
    return f"{mean}{spread} (n={cell.n}){'*' if cell.failed or cell.missing else ''}"
