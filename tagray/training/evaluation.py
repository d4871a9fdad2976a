"""A model's logits for given nodes, with dropout off."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tagray.training.batch import Batch
from tagray.training.fields import PADDING, Field, receptive_fields
from tagray.training.method import Method
from tagray.training.schedule import in_rows
from tagray.training.tensors import GraphTensors

Forward = Callable[[Field | None], Tensor]
"""[runs, outputs, classes] from a field per run, or from the whole graph if given None."""

_VALUES_AT_ONCE = 1 << 20
"""Output nodes times input width. Their fields are up to a hundred times as large."""


class Evaluator:
    """Logits [runs, count, classes] of fixed nodes [runs, count], whose fields are found once."""

    def __init__(
        self, model: Method, graph: GraphTensors, nodes: np.ndarray, forward: Forward
    ) -> None:
        self.model, self.forward = model, forward
        self.nodes = torch.from_numpy(nodes).to(graph.device)
        self.fields = None
        if model.config.batch_size is not None:
            at_once = max(256, _VALUES_AT_ONCE // max(graph.sizes.widths.values()))
            width = min(at_once, nodes.shape[1])
            pieces = torch.stack([in_rows(row, width, PADDING) for row in nodes], dim=1)
            self.fields = [
                receptive_fields(graph.arcs, piece, model.hops) for piece in pieces.to(graph.device)
            ]

    @torch.no_grad()
    def __call__(self) -> Tensor:
        self.model.eval()
        if self.fields is None:
            return self.forward(None).take_along_dim(self.nodes[..., None], dim=1)
        return torch.cat([self.forward(field) for field in self.fields], dim=1)[
            :, : self.nodes.size(1)
        ]


def plain_forward(model: Method, graph: GraphTensors) -> Forward:
    return lambda field: model(Batch(graph, model.hops, field and field[0]))[None]


def all_logits(
    model: Method, graph: GraphTensors, forward: Forward | None = None, runs: int = 1
) -> Tensor:
    """[runs, nodes, classes], on the CPU."""
    nodes = np.tile(np.arange(graph.num_nodes), (runs, 1))
    return Evaluator(model, graph, nodes, forward or plain_forward(model, graph))().cpu()
