"""A study's figures, for each of its datasets."""

from collections.abc import Callable, Iterator
from io import BytesIO
from math import prod
from textwrap import fill, shorten
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from tagray.report.analysis import Analysis, method_names
from tagray.report.results import in_order, settings_text

_MOST_ROWS, _MOST_GRIDS, _MOST_CLASSES, _MOST_WRITTEN = 10, 4, 60, 15
_MARKERS = "osD^vP<X>*"
_STYLE: Any = {
    "text.parse_math": False,  # A $ in a name is text.
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
}


class Plot(NamedTuple):
    name: str
    dataset: str
    figure: Figure

    def render(self, kind: str, dpi: int = 200) -> bytes:
        with mpl.rc_context(_STYLE):
            if engine := self.figure.get_layout_engine():  # Once, or saving would draw it twice.
                engine.execute(self.figure)
                self.figure.set_layout_engine(None)
            self.figure.savefig(content := BytesIO(), format=kind, dpi=dpi)
        return content.getvalue()


class View:
    """One dataset's best rows, and their winners at its largest finished ratio."""

    def __init__(self, analysis: Analysis, dataset: str) -> None:
        winners = analysis.winners[analysis.winners["dataset"] == dataset]
        self.analysis, self.dataset, self.ratio = analysis, dataset, in_order(winners["ratio"])[-1]
        self.winners = winners[winners["ratio"] == self.ratio]
        means = self.winners.groupby("method", sort=False)["score"].mean()
        # Rows that have not reached that ratio come last, and show only where ratios are compared.
        ranked = list(dict.fromkeys([*means.nlargest(len(means)).index, *winners["method"]]))
        self.methods = ranked[:_MOST_ROWS]
        self.cut = f", best {_MOST_ROWS} of {len(ranked)} rows" * (len(ranked) > _MOST_ROWS)
        self.legend_columns = 2 if max(map(len, self.methods)) < 40 else 1
        self.score_label = f"Test {analysis.metric} (%)"

    def rows(self, frame: pd.DataFrame) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
        """Each method's style, which is the same in every figure, and its part of the frame."""
        frame = frame[frame["dataset"] == self.dataset]
        for place, method in enumerate(self.methods):
            if len(own := frame[frame["method"] == method]):
                label = shorten(method, 100, placeholder=" …")
                yield {"color": f"C{place}", "marker": _MARKERS[place], "label": label}, own

    def figure(self, title: str, panels: int = 1) -> tuple[Figure, Any]:
        """With room below for `legend`."""
        figure = Figure(
            (6.4, 3.6 + 0.18 * len(self.methods) / self.legend_columns), layout="constrained"
        )
        figure.suptitle(f"{self.dataset}: {title}{self.cut}")
        return figure, figure.subplots(1, panels)

    def legend(self, figure: Figure, handles: list[Any]) -> Figure:
        labels = [handle.get_label() for handle in handles]
        figure.legend(handles, labels, loc="outside lower left", ncols=self.legend_columns)
        return figure


def plots(analysis: Analysis) -> list[Plot]:
    drawings: list[Callable[[View], Figure | None]] = [ratios, grid, curves, cost, confusion]
    with mpl.rc_context(_STYLE):
        return [
            Plot(draw.__name__, view.dataset, figure)
            for view in (View(analysis, name) for name in analysis.winners["dataset"].unique())
            for draw in drawings
            if (figure := draw(view))
        ]


def ratios(view: View) -> Figure | None:
    results = view.analysis.results
    shown = in_order(results.loc[results["dataset"] == view.dataset, "ratio"])
    if len(shown) < 2:
        return None
    places = dict(zip(shown, range(len(shown)) if "all" in shown else shown, strict=True))
    (figure, axes), handles = view.figure("mean and standard deviation by ratio"), []
    for style, cells in view.rows(results):
        cells = cells.assign(x=cells["ratio"].map(places).astype(float)).sort_values("x")
        x, mean, std = cells["x"], cells["mean"], cells["std"].fillna(0)
        axes.fill_between(x, mean - std, mean + std, color=style["color"], alpha=0.12, lw=0)
        handles += axes.plot(x, mean, markersize=4, **style)
    axes.set_xticks(list(places.values()), map(str, shown))
    axes.set(xlabel="Training ratio", ylabel=view.score_label)
    axes.grid(alpha=0.25)
    return view.legend(figure, handles)


def grid(view: View) -> Figure | None:
    """Learning rate by batch size, or else a row's first two tuned axes."""
    study, metric = view.analysis.study, view.analysis.study.metric
    runs = study.runs[(study.runs["ratio"] == view.ratio) & (study.runs["status"] == "done")]
    settings = {settings_text(point.tuned): point.tuned for point in study.manifest.points}
    maps: dict[str, pd.DataFrame] = {}
    for _, own in view.rows(runs.assign(method=method_names(runs))):
        keys = sorted(settings[own["tuned"].iloc[0]], key=lambda k: (k != "lr", k != "batch_size"))
        tried = [settings[tuned] for tuned in own["tuned"].unique()]
        combinations = prod(len({str(setting.get(key)) for setting in tried}) for key in keys)
        is_grid = all(setting.keys() == {*keys} for setting in tried) and combinations < 2 * len(
            tried
        )
        if len(keys) > 1 and is_grid and len(maps) < _MOST_GRIDS:
            by = [own["tuned"].map(lambda t, k=k: str(settings[t][k])).rename(k) for k in keys]
            means = 100 * own[f"val_{metric}"].astype(float).groupby(by, sort=False).mean()
            best = means.groupby(level=[0, 1], sort=False).max().unstack(sort=False)
            maps[own["method"].iloc[0] + "\n(best of the other axes)" * (len(keys) > 2)] = best
    if not maps:
        return None
    shape = -(-len(maps) // 2), min(len(maps), 2)
    figure = Figure((6.4, 0.4 + 3 * shape[0]), layout="constrained")
    figure.suptitle(
        f"{view.dataset}: mean validation {study.manifest.metric} (%) at ratio {view.ratio}"
    )
    for place, (name, table) in enumerate(maps.items(), start=1):
        axes = figure.add_subplot(*shape, place)
        _heat_map(axes, table.to_numpy(float), table.index, table.columns, ".1f")
        axes.set(
            title=fill(name, 80 // shape[1]), ylabel=table.index.name, xlabel=table.columns.name
        )
    return figure


def curves(view: View) -> Figure:
    (figure, panels), handles = (
        view.figure(f"first seed's learning at ratio {view.ratio}", 2),
        [],
    )
    metric = view.analysis.study.metric
    for style, runs in view.rows(view.winners.dropna(subset="best_epoch")):
        run = runs.loc[runs["seed"].idxmin()]
        outputs, best = view.analysis.evidence.outputs(run["run_id"]), [int(run["best_epoch"]) - 1]
        values = outputs["curve.train_loss"], 100 * outputs[f"curve.val_{metric}"]
        for axes, y in zip(panels, values, strict=True):
            [line] = axes.plot(np.arange(len(y)) + 1, y, lw=1.2, markevery=best, ms=5, **style)
        handles.append(line)
    labels = "Training loss", f"Validation {view.analysis.study.manifest.metric} (%)"
    for axes, label in zip(panels, labels, strict=True):
        axes.set(xlabel="Epoch (the chosen one is marked)", ylabel=label)
        _log_x(axes)
        axes.grid(alpha=0.25)
    return view.legend(figure, handles)


def cost(view: View) -> Figure:
    (figure, axes), handles = view.figure(f"score against cost at ratio {view.ratio}"), []
    for style, runs in view.rows(view.winners):
        score, alone = runs["score"].mean(), runs["seconds"].mean()
        whole = alone + runs["lm_seconds"].astype(float).mean()
        axes.errorbar(alone, score, np.nan_to_num(runs["score"].std()), color=style["color"], lw=1)
        if whole > alone:
            axes.plot([alone, whole], [score] * 2, ":", mfc="white", markevery=[1], **style)
        handles += axes.plot(alone, score, ls="", **style)
    hollow = " (hollow: with its cached LM work)" * bool(view.winners["lm_seconds"].gt(0).any())
    axes.set(xlabel=f"Seconds for one run{hollow}", ylabel=view.score_label)
    _log_x(axes)
    axes.grid(alpha=0.25)
    return view.legend(figure, handles)


def confusion(view: View) -> Figure:
    """Of the best row, over all seeds."""
    run_ids = view.winners.loc[view.winners["method"] == view.methods[0], "run_id"].tolist()
    counts, classes = (
        view.analysis.evidence.confusion(run_ids),
        view.analysis.evidence.classes(run_ids[0]),
    )
    kept = np.sort(np.argsort(-counts.sum(1), kind="stable")[:_MOST_CLASSES])
    names = [name if len(name) < 30 else f"{name[:28]}…" for name in np.array(classes)[kept]]
    columns = [*kept, -1] if counts[:, -1].any() else kept
    shares = 100 * counts / np.where(counts.any(1), counts.sum(1), np.nan)[:, None]
    side = max(6.4, 2.5 + 0.16 * len(kept))
    figure = Figure((side, side * 0.85), layout="constrained")
    cut = f", {_MOST_CLASSES} largest classes" * (len(kept) < len(classes))
    figure.suptitle(fill(f"{view.dataset}: {view.methods[0]} at ratio {view.ratio}{cut}", 80))
    axes = figure.subplots()
    image = _heat_map(
        axes, shares[kept][:, columns], names, [*names, "no answer"][: len(columns)], ".0f"
    )
    image.set_clim(0, 100)
    figure.colorbar(image, label="Share of the class's test nodes (%)", shrink=0.8)
    for label in axes.get_xticklabels():
        label.set(rotation=45, ha="right", rotation_mode="anchor")
    axes.set(xlabel="Predicted", ylabel="True class")
    return figure


def _log_x(axes: Any) -> None:
    """With plain numbers, and enough of them on a short range."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    steps = range(1, 10) if high < 3 * low else (1, 2, 5) if high < 100 * low else (1,)
    axes.xaxis.set_major_locator(LogLocator(subs=steps))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()


def _heat_map(axes: Any, values: np.ndarray, rows: Any, columns: Any, form: str) -> Any:
    image = axes.imshow(values, cmap="Blues", aspect="auto")
    axes.set_yticks(range(len(rows)), rows)
    axes.set_xticks(range(len(columns)), columns)
    axes.spines[:].set_visible(False)
    if max(values.shape) <= _MOST_WRITTEN:
        for row, column in np.argwhere(np.isfinite(values)):
            value = values[row, column]
            colour = "white" if image.norm(value) > 0.6 else "black"
            place = {"ha": "center", "va": "center", "in_layout": False}
            axes.text(column, row, format(value, form), color=colour, **place)
    return image
