"""The plan as the user sees it before anything runs."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tagray.console import console, count
from tagray.store.cache import StageCache
from tagray.store.records import GridPoint, TextSetup
from tagray.sweep.plan import Plan, stages_of


def show_plan(plan: Plan, cache: StageCache) -> None:
    pending = plan.pending()
    planned, left = len(plan.manifest.run_ids), sum(len(trial.runs) for trial in pending)
    console.print(
        f"Study {plan.manifest.name}: {count(planned, 'run')}, {planned - left:,} stored, "
        f"{left:,} to train",
        style="bold",
    )
    rows: dict[str, dict[str, list[GridPoint]]] = defaultdict(lambda: defaultdict(list))
    for point in plan.manifest.points:
        rows[point.dataset][f"{point.model} on {point.text_model}"].append(point)
    graphs = {trial.graph.name: trial.graph for trial in plan.trials}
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
    setups = {trial.runs[0].text for trial in plan.trials}
    for line in sorted({_model_line(text) for text in setups if text.lm}):
        console.print(line)
    for option in _unused_options(plan):
        console.print(f"  {option} has no effect on these methods and features.", style="yellow")
    if stages := cache.missing(stages_of(pending)):
        console.print(f"  stages to build: {_listed(stage.title for stage in stages)}")


def _model_line(text: TextSetup) -> str:
    assert text.lm is not None
    return (
        f"  {text.lm.label}: revision {text.lm.revision[:8]}, {text.lm.precision}, "
        f"texts cut at {text.max_tokens} tokens"
    )


def _unused_options(plan: Plan) -> list[str]:
    study, reads = plan.study, {trial.method.reads for trial in plan.trials}
    unused = {
        "--lm": study.lms and "lm" not in reads,
        "--writer": study.writer and "lm" not in reads,
        "--features": study.features and "features" not in reads,
        "--precision": study.precision and not plan.manifest.pins,
        "--max-tokens": study.max_tokens and not plan.manifest.pins,
    }
    return [option for option, is_unused in unused.items() if is_unused]


def _axes(points: list[GridPoint]) -> str:
    parts = [
        f"{kind} {key} {_listed(getattr(point, kind)[key] for point in points)}"
        for kind in ("compared", "tuned")
        for key in getattr(points[0], kind)
    ]
    return "; ".join(parts) or "one setting"


def _listed(values: Iterable[Any]) -> str:
    return ", ".join(map(str, dict.fromkeys(values)))
