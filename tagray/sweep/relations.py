"""Putting the relations that a model wrote where users can read them."""

import re

import numpy as np
import pandas as pd

from tagray.console import console
from tagray.report.export import write_table
from tagray.stages.text import Relations
from tagray.store.cache import StageCache, in_build_order
from tagray.sweep.plan import Plan, stages_of


def export_relations(plan: Plan, cache: StageCache) -> None:
    for stage in in_build_order(stages_of(plan.trials)):
        if isinstance(stage, Relations) and cache[stage].path.exists():
            graph = stage.adjacency.graph
            name = re.sub(r"[^\w.-]+", "-", graph.name)
            path = plan.store.root / "relations" / f"{name}-{stage.key[:8]}.csv"
            if not path.exists():
                ends = np.array(graph.ids, dtype=object)[
                    graph.edges[cache[stage.adjacency]["kept"]]
                ]
                texts = [f"{stage.task.opening} {text}" for text in cache[stage].read_texts()]
                write_table(
                    pd.DataFrame(ends, columns=["source", "target"]).assign(text=texts), path
                )
            console.print(f"Relations: {path}")
