"""The order of a run's mini-batches and the seeds of its dropout."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tagray.training.fields import PADDING
from tagray.training.method import IGNORED


class Epoch(NamedTuple):
    outputs: Tensor
    """[steps, batch size]: node numbers, then PADDING."""
    labels: Tensor
    noise: Tensor
    """[steps]"""


@dataclass(frozen=True)
class Schedule:
    """All that fitting code learns of a run: its seed and its training labels."""

    seed: int
    nodes: np.ndarray
    labels: np.ndarray
    num_nodes: int
    batch_size: int | None

    @property
    def steps(self) -> int:
        return 1 if self.batch_size is None else -(-len(self.nodes) // self.batch_size)

    def epoch(self, number: int) -> Epoch:
        """Depends on the seed and the epoch's number alone, so there is no random state to keep."""
        random = self._random
        random.seed([self.seed, number])
        noise = torch.from_numpy(random.randint(2**62, size=self.steps, dtype=np.int64))
        if self.batch_size is None:
            return Epoch(self._all_nodes, self.whole_graph_labels, noise)
        order = random.permutation(len(self.nodes))
        width = min(self.batch_size, self.num_nodes)
        outputs = in_rows(self.nodes[order], width, PADDING)
        return Epoch(outputs, in_rows(self.labels[order], width, IGNORED), noise)

    @cached_property
    def _random(self) -> np.random.RandomState:
        """Making one takes ten times as long as seeding it, and longer than a stacked step."""
        return np.random.RandomState()

    @cached_property
    def _all_nodes(self) -> Tensor:
        return torch.arange(self.num_nodes)[None]

    @cached_property
    def whole_graph_labels(self) -> Tensor:
        labels = np.full(self.num_nodes, IGNORED)
        labels[self.nodes] = self.labels
        return torch.from_numpy(labels)[None]


def in_rows(values: np.ndarray, width: int, fill: int) -> Tensor:
    """Cut values into rows of `width`, and fill up the last."""
    padded = np.pad(values, (0, -len(values) % width), constant_values=fill)
    return torch.from_numpy(padded).view(-1, width)
