"""A study's splits as a table, so that other tools can be compared on the very same nodes."""

import numpy as np
import pandas as pd

from tagray.data.splits import draw_split
from tagray.store.records import Manifest
from tagray.store.runs import RunStore


def split_table(store: RunStore, manifest: Manifest) -> pd.DataFrame:
    """A row for each node that a seed and ratio trains, validates or tests on."""
    parts = []
    for point in {point.dataset: point for point in manifest.points}.values():
        graph = store.graph(point.graph)
        ids = np.array(graph.ids, dtype=object)
        for _, seed, ratio in point.runs:
            split = draw_split(graph, point.split, seed).at(ratio)
            for part in ("train", "val", "test"):
                run = {"dataset": point.dataset, "seed": seed, "ratio": str(ratio)}
                nodes = ids[np.sort(getattr(split, part))]
                parts.append(pd.DataFrame({**run, "id": nodes, "split": part}))
    return pd.concat(parts, ignore_index=True)
