"""The plan as the user sees it before anything runs."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tagray.console import console, count
from tagray.store.cache import StageCache
from tagray.store.records import ENSEMBLE, GridPoint, TextSetup
from tagray.sweep.plan import Plan


def show_plan(plan: Plan, cache: StageCache) -> None:
    pending = plan.pending()
    planned, left = plan.work.num_runs, pending.num_runs
    console.print(
        f"Study {plan.manifest.name}: {count(planned, 'run')}, {planned - left:,} stored, "
        f"{left:,} to train",
        style="bold",
    )
    rows: dict[str, dict[str, list[GridPoint]]] = defaultdict(lambda: defaultdict(list))
    for point in plan.manifest.points:
        rows[point.dataset][f"{point.model} on {point.text_model}"].append(point)
    graphs = {trial.graph.name: trial.graph for trial in plan.work.examples}
    for dataset, methods in rows.items():
        graph, first = graphs[dataset], next(iter(methods.values()))[0]
        _, seeds, ratios = zip(*first.runs, strict=True)
        console.print(
            f"  {dataset}: {count(graph.num_nodes, 'node')}, {count(len(graph.edges), 'edge')}, "
            f"{len(graph.classes)} classes; {first.split} split; seeds {_listed(seeds)}; "
            f"ratios {_listed(ratios)}"
        )
        for method, points in methods.items():
            console.print(f"    {method}: {_axes(points)}")
    setups = {trial.runs[0].text for trial in plan.work.examples}
    for line in sorted({line for text in setups for line in _model_lines(text)}):
        console.print(line)
    for option in _unused_options(plan):
        console.print(f"  {option} has no effect on these methods and features.", style="yellow")
    if stages := cache.missing(pending.stages):
        console.print(f"  stages to build: {_listed(stage.title for stage in stages)}")


def _model_lines(text: TextSetup) -> list[str]:
    return [
        f"  {model.label}: revision {model.revision[:8]}, {model.precision}, "
        f"texts cut at {min(text.max_tokens, model.context_tokens)} tokens"
        for model in text.checkpoints.values()
    ]


def _unused_options(plan: Plan) -> list[str]:
    study, setups = plan.study, {trial.runs[0].text for trial in plan.work.examples}
    unused = {
        "--lm": study.lms and not any(text.lm for text in setups),
        "--writer": study.writer and not any(text.writer for text in setups),
        "--features": study.features and not any(text.features for text in setups),
        "--searcher": study.searcher and not plan.work.searches,
        "--scheduler": study.scheduler and not plan.work.searches,
        "--precision": study.precision and not plan.manifest.pins,
        "--max-tokens": study.max_tokens and not plan.manifest.pins,
    }
    return [option for option, is_unused in unused.items() if is_unused]


def _axes(points: list[GridPoint]) -> str:
    if points[0].model == ENSEMBLE:
        return "a mixture of the rows above"
    parts = [f"a search of {points[0].undecided} settings"] * bool(points[0].undecided) + [
        f"{kind} {key} {_listed(axes[key] for axes in each if key in axes)}"
        for kind in ("compared", "tuned")
        for each in [[getattr(point, kind) for point in points]]
        for key in dict.fromkeys(key for axes in each for key in axes)
    ]
    return "; ".join(parts) or "one setting"


def _listed(values: Iterable[Any]) -> str:
    return ", ".join(dict.fromkeys(map(str, values)))
