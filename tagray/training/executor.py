"""What the loop asks of an executor, and what the two executors share."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tagray.training.evaluation import Evaluator
from tagray.training.fields import Field
from tagray.training.method import Method
from tagray.training.schedule import Schedule
from tagray.training.tensors import GraphTensors

_NODES_AT_ONCE = 1 << 16


class Executor(ABC):
    """Trains a group of runs. Whatever it returns has the runs as its first dimension."""

    weights: dict[str, Tensor]
    """The live parameters and buffers."""
    optimizer: torch.optim.Optimizer
    captures = False
    """Whether its steps and its evaluation are replayed as CUDA graphs."""

    def __init__(self, model: Method, graph: GraphTensors, schedules: Sequence[Schedule]) -> None:
        self.model, self.graph, self.schedules = model, graph, schedules
        torch.backends.cuda.matmul.allow_tf32 = True
        self.whole_graph = model.config.batch_size is None
        self.progress: dict[str, Tensor] = {}
        """How far the epoch has come, if the executor calls `after_step` within one."""
        self.after_step: Callable[[], None] = lambda: None

    @abstractmethod
    def train_epoch(self, number: int) -> Tensor:
        """The epoch's mean training loss."""

    @abstractmethod
    def forward(self, field: Field | None) -> Tensor:
        """[runs, outputs, classes] from a field per run, or from the whole graph if given None."""

    def evaluator(self, nodes: np.ndarray) -> Callable[[], Tensor]:
        """Gives the current logits [runs, count, classes] of nodes [runs, count]."""
        return Evaluator(self.model, self.graph, nodes, self.forward)

    def all_logits(self) -> Tensor:
        """[runs, nodes, classes], on the CPU."""
        nodes = np.tile(np.arange(self.graph.num_nodes), (len(self.schedules), 1))
        # In pieces, since an evaluator holds the fields of all of its nodes.
        pieces = 1 if self.model.evaluates_whole_graph else -(-nodes.size // _NODES_AT_ONCE)
        parts = np.array_split(nodes, min(pieces, nodes.shape[1]), axis=1)
        return torch.cat([self.evaluator(np.ascontiguousarray(part))().cpu() for part in parts], 1)

    def _optimizer(self, parameters: dict[str, Tensor]) -> torch.optim.Optimizer:
        model, config, alike = self.model, self.model.config, defaultdict(list)
        for name, parameter in parameters.items():
            alike[model.decays(name), model.lr_factor(name)].append(parameter)
        groups = [
            {"params": own, "weight_decay": config.weight_decay * decays, "lr_factor": factor}
            | {"lr": config.lr * factor}
            for (decays, factor), own in alike.items()
        ]
        return torch.optim.Adam(
            groups,
            decoupled_weight_decay=model.decoupled_weight_decay,
            fused=True,
            capturable=self.captures,
        )
