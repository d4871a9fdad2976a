"""The parts of a report as tables of text, which each format then renders."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import pandas as pd

from tagray.console import count
from tagray.report.analysis import Analysis
from tagray.report.captions import cost_caption, results_caption, significance_caption
from tagray.report.published import published
from tagray.report.results import in_order

Layout = Literal["ratios", "datasets", "long"]


class Cell(NamedTuple):
    text: str
    rank: int | None = None
    """1 is set in bold, and 2 is underlined."""


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    groups: dict[str, list[list[Cell]]]
    """Rows by their group's name, which is empty in a table without groups."""
    caption: Sequence[str] = ()
    text_columns: int = 1
    """How many of the first columns are words. The others are figures."""

    @property
    def is_grouped(self) -> bool:
        return len(self.groups) > 1

    def flat(self) -> tuple[list[str], list[list[list[Cell]]], int]:
        """The header, each group's rows and `text_columns`, with a column for any group names."""
        if not self.is_grouped:
            return list(self.header), list(self.groups.values()), self.text_columns
        groups = [
            [[Cell("" if place else name), *row] for place, row in enumerate(rows)]
            for name, rows in self.groups.items()
        ]
        return ["Group", *self.header], groups, self.text_columns + 1


def plain(
    title: str, header: Sequence[str], rows: Any, caption: Sequence[str] = (), text_columns: int = 1
) -> Table:
    cells = [[Cell(str(value)) for value in row] for row in rows]
    return Table(title, header, {"": cells}, caption, text_columns)


def results(analysis: Analysis, layout: Layout | None, with_published: bool) -> Iterator[Table]:
    cells, title = analysis.results, f"test {analysis.metric} (%)"
    cells = cells.assign(cell=[_score(cell) for cell in cells.itertuples()])
    if with_published and analysis.metric == "accuracy":
        cells = pd.concat([cells, _published(analysis)], ignore_index=True)
    datasets, ratios = analysis.study.runs["dataset"].unique().tolist(), in_order(cells["ratio"])
    layout = layout or ("datasets" if len(datasets) > 1 and len(ratios) == 1 else "ratios")

    def table(name: str, own: pd.DataFrame, axis: str, columns: list[Any]) -> Table:
        columns = [column for column in columns if column in set(own[axis])]
        rows: dict[str, dict[str, dict[Any, Cell]]] = {}
        for family, method, column, cell in own[["family", "method", axis, "cell"]].to_numpy():
            rows.setdefault(family, {}).setdefault(method, {})[column] = cell
        groups = {
            family: [[Cell(m), *(row.get(c, Cell("")) for c in columns)] for m, row in own.items()]
            for family, own in rows.items()
        }
        return Table(
            name, ["Method", *map(str, columns)], groups, [*results_caption(analysis, own)]
        )

    if layout == "ratios":
        for dataset in datasets:
            own = cells[cells["dataset"] == dataset]
            yield table(f"{dataset}: {title} by training ratio", own, "ratio", ratios)
    elif layout == "datasets":
        for ratio in ratios:
            own = cells[cells["ratio"] == ratio]
            yield table(f"Training ratio {ratio}: {title}", own, "dataset", datasets)
    else:
        named = cells["method"] + [f" (ratio {ratio})" for ratio in cells["ratio"]]
        yield table(title.capitalize(), cells.assign(method=named), "dataset", datasets)


def comparisons(analysis: Analysis) -> Iterator[Table]:
    header = ["Ratio", "Best", "Other", "n", "Difference", "95% interval", "Holm p"]
    for dataset, pairs in analysis.against_best.groupby("dataset", sort=False):
        rows = [
            [p.ratio, p.better, p.worse, p.n, _figure(p.difference, "+.2f"), _interval(p), _p(p)]
            for p in pairs.itertuples()
        ]
        caption = [
            *significance_caption(pairs),
            "The intervals are for single pairs, and not corrected.",
        ]
        yield plain(f"{dataset}: the best against each other row", header, rows, caption, 3)


def costs(analysis: Analysis) -> Iterator[Table]:
    header = ["Method", "Device", "Training (s)", "All runs (s)", "LM (s)", "Memory (MB)"]
    header += ["Parameters", "Inference (ms/1,000 nodes)"]
    for dataset, ratio, own in _at_largest_ratio(analysis.costs):
        rows = [
            [
                *(c.method, c.device, _seconds(c.training_seconds) + "‡" * bool(c.stack_size > 1)),
                *(_seconds(c.tuning_seconds), _seconds(c.lm_seconds)),
                *(_figure(c.peak_memory_mb, ",.0f"), _figure(c.trainable_parameters, ",.0f")),
                _figure(1e3 * c.inference_ms_per_node, ",.1f"),
            ]
            for c in own.itertuples()
        ]
        yield plain(f"{dataset}: costs at ratio {ratio}", header, rows, [*cost_caption(own)], 2)


def settings(analysis: Analysis) -> Iterator[Table]:
    header = ["Method", "Ratio", "Chosen (by how many seeds)", "Settings tried", "Mean epoch"]
    for dataset, own in analysis.settings.groupby("dataset", sort=False):
        cells = own.groupby(["method", "ratio"], sort=False).agg(
            chosen=("tuned", _tally), tried=("candidates", "first"), epoch=("best_epoch", "mean")
        )
        rows = [[*c.Index, c.chosen, c.tried, _figure(c.epoch, ".0f")] for c in cells.itertuples()]
        yield plain(f"{dataset}: settings chosen on validation", header, rows, (), 3)


def members(analysis: Analysis) -> Iterator[Table]:
    for dataset, ratio, own in _at_largest_ratio(analysis.members):
        weights = own.groupby(["method", "tuned"])["weight"].sum() / own["seed"].nunique()
        rows = [[*key, f"{100 * w:.1f}"] for key, w in weights.sort_values(ascending=False).items()]
        title = f"{dataset}: the ensemble's members at ratio {ratio}"
        yield plain(title, ["Method", "Settings", "Mean weight (%)"], rows, (), 2)


def recall(analysis: Analysis) -> Iterator[Table]:
    caption = ["Over the test nodes of all seeds."]
    for dataset, ratio, own in _at_largest_ratio(analysis.recall):
        by_method = own.groupby("method", sort=False)
        methods = {name: rows["recall"].map(_figure).tolist() for name, rows in by_method}
        first = next(iter(by_method))[1]
        rows = zip(first["class"], first["test_nodes"], *methods.values(), strict=True)
        title = f"{dataset}: recall (%) by class at ratio {ratio}"
        yield plain(title, ["Class", "Nodes", *map(str, methods)], rows, caption)


def problems(analysis: Analysis) -> Iterator[Table]:
    if len(found := analysis.problems):
        rows = [
            [p.dataset, p.method, f"{count(p.runs, 'run')} {p.status}", p.error]
            for p in found.itertuples()
        ]
        caption = ["Starting the study again trains them."]
        yield plain(
            "Failed and missing runs", ["Dataset", "Method", "Runs", "Cause"], rows, caption, 4
        )


PARTS: dict[str, Callable[[Analysis], Iterator[Table]]] = {
    part.__name__: part for part in (problems, comparisons, costs, settings, members, recall)
}
"""Beside `results`. Each is also the name of a DataFrame of the analysis."""


def _published(analysis: Analysis) -> pd.DataFrame:
    cells = analysis.study.runs[["dataset", "model", "ratio", "split"]].drop_duplicates()
    rows = [
        (dataset, ratio, "published", f"{model}, {source}", Cell(f"{figure:.2f}"))
        for dataset, model, ratio, split in cells.to_numpy()
        for source, figure in published(dataset, model, ratio, split)
    ]
    table = pd.DataFrame(rows, columns=["dataset", "ratio", "family", "method", "cell"])
    return table.astype({"ratio": object})


def _at_largest_ratio(frame: pd.DataFrame) -> Iterator[tuple[Any, Any, pd.DataFrame]]:
    """A row that has not reached that ratio stands in a further table, at the largest it has."""
    for dataset, own in frame.groupby("dataset", sort=False):
        for ratio in reversed(in_order(own["ratio"])):
            if len(rows := own[own["ratio"] == ratio]):
                yield dataset, ratio, rows
                own = own[~own["method"].isin(rows["method"])]


def _score(cell: Any) -> Cell:
    text = _figure(cell.mean, ".2f") + (f" ± {cell.std:.2f}" if cell.n > 1 else "")
    text = "† " * cell.tied_with_best + text  # In front, so that the figures stay aligned.
    text += f" (n={cell.n})*" * bool(cell.failed or cell.missing)
    return Cell(text, cell.rank if cell.n else None)


def _figure(value: Any, form: str = ".1f") -> str:
    return "–" if pd.isna(value) else format(value, form)


def _seconds(value: Any) -> str:
    return _figure(value, ",.0f" if pd.notna(value) and value >= 100 else ".1f")


def _interval(pair: Any) -> str:
    return "–" if pd.isna(pair.low) else f"{pair.low:+.2f} to {pair.high:+.2f}"


def _p(pair: Any) -> str:
    return "<0.001" if pair.p_holm < 0.001 else _figure(pair.p_holm, ".3f")


def _tally(chosen: pd.Series) -> str:
    return "; ".join(f"{text} ({n})" for text, n in Counter(chosen).most_common() if text) or "–"
