"""The plan as the user sees it before anything runs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from tagray.console import console, count
from tagray.store.cache import StageCache
from tagray.store.records import GridPoint
from tagray.sweep.plan import Plan, stages_of
from tagray.training.trial import Trial


def show_plan(plan: Plan, pending: Sequence[Trial], cache: StageCache) -> None:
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
    if stages := cache.missing(stages_of(pending)):
        console.print(f"  stages to build: {_listed(stage.title for stage in stages)}")


def _axes(points: list[GridPoint]) -> str:
    parts = [
        f"{kind} {key} {_listed(getattr(point, kind)[key] for point in points)}"
        for kind in ("compared", "tuned")
        for key in getattr(points[0], kind)
    ]
    return "; ".join(parts) or "one setting"


def _listed(values: Iterable[Any]) -> str:
    return ", ".join(map(str, dict.fromkeys(values)))
