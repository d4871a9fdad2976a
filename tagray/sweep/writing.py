"""Relations and explanations: asking an endpoint for them, and exporting them for users."""

import re
from collections.abc import Sequence

from tagray.console import console
from tagray.lm.endpoint import Ask
from tagray.report.export import write_table
from tagray.stages.writing import Writing
from tagray.store.cache import Stage, StageCache, in_build_order
from tagray.sweep.plan import Plan


def show_estimates(stages: Sequence[Stage], cache: StageCache) -> None:
    """What an endpoint would be asked, without asking it."""
    for stage in _for_endpoints(stages):
        cache.build(stage.dependencies)
        answers = stage.answers(cache)
        estimate = answers.estimate(answers.missing(stage.items(cache)))
        console.print(f"  {stage.title} from {stage.task.endpoint.label}: {estimate}")


def ask_endpoints(stages: Sequence[Stage], cache: StageCache) -> bool:
    """Return whether any of the stages comes from one."""
    cache.build(asked := _for_endpoints(stages))
    return bool(asked)


def export_texts(plan: Plan, cache: StageCache) -> None:
    for stage in in_build_order(plan.work.stages):
        if isinstance(stage, Writing) and cache.has(stage):
            texts, (graph, table) = cache[stage].read_texts(), stage.subjects(cache)
            name = re.sub(r"[^\w.-]+", "-", graph.name)
            path = plan.store.root / stage.title / f"{name}-{stage.key[:8]}.csv"
            if not path.exists():
                whole = [text and f"{stage.task.opening} {text}".strip() for text in texts]
                write_table(table.assign(text=whole), path)
            console.print(f"{stage.title.capitalize()}: {path}")


def _for_endpoints(stages: Sequence[Stage]) -> list[Writing]:
    return [s for s in in_build_order(stages) if isinstance(s, Writing) and isinstance(s.task, Ask)]
