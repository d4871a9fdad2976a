"""What the store holds on single runs beyond their records, read as it is needed."""

from functools import cache, lru_cache

import numpy as np

from tagray.store.records import Manifest
from tagray.store.runs import RunStore


class Evidence:
    def __init__(self, store: RunStore, manifest: Manifest) -> None:
        self.outputs, self.graph = lru_cache(32)(store.outputs), cache(store.graph)
        self.graph_keys = {run[0]: point.graph for point in manifest.points for run in point.runs}

    def classes(self, run_id: str) -> tuple[str, ...]:
        graph = self.graph(self.graph_keys[run_id])
        return graph.class_names or graph.classes

    def answers(self, run_id: str) -> tuple[np.ndarray, np.ndarray]:
        """The test nodes' labels, and the run's predictions for them, or -1 for no answer."""
        outputs, labels = self.outputs(run_id), self.graph(self.graph_keys[run_id]).labels
        probabilities = outputs["probabilities"][outputs["test"]]
        answered = probabilities.max(1) > probabilities.min(1)
        return labels[outputs["test"]], np.where(answered, probabilities.argmax(1), -1)

    def confusion(self, run_ids: list[str]) -> np.ndarray:
        """[classes, classes + 1]: test nodes by label and prediction, the last being no answer."""
        size = len(self.classes(run_ids[0]))
        counts = np.zeros((size, size + 1), dtype=np.int64)
        for run_id in run_ids:
            np.add.at(counts, self.answers(run_id), 1)
        return counts
