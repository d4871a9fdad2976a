"""What the loop asks of an executor, and what the two executors share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tagray.training.evaluation import Forward
from tagray.training.method import Method
from tagray.training.schedule import Schedule
from tagray.training.tensors import GraphTensors


class Executor(ABC):
    """Trains a group of runs. Whatever it returns has the runs as its first dimension."""

    weights: dict[str, Tensor]
    """The live parameters and buffers."""
    forward: Forward
    optimizer: torch.optim.Optimizer

    def __init__(self, model: Method, graph: GraphTensors, schedules: Sequence[Schedule]) -> None:
        self.model, self.graph, self.schedules = model, graph, schedules
        self.whole_graph = model.config.batch_size is None

    @abstractmethod
    def train_epoch(self, number: int) -> Tensor:
        """The epoch's mean training loss."""

    def _optimizer(self, parameters: dict[str, Tensor], capturable: bool) -> torch.optim.Optimizer:
        model = self.model
        decaying = [p for name, p in parameters.items() if model.decays(name)]
        others = [p for name, p in parameters.items() if not model.decays(name)]
        groups: list[dict[str, Any]] = [{"params": decaying}, {"params": others, "weight_decay": 0}]
        return torch.optim.Adam(
            groups,
            lr=model.config.lr,
            weight_decay=model.config.weight_decay,
            decoupled_weight_decay=model.decoupled_weight_decay,
            fused=True,
            capturable=capturable,
        )
