"""A model's outputs for given nodes, with dropout off."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tagray.lm.batching import map_batches
from tagray.training.batch import Batch
from tagray.training.fields import PADDING, Field
from tagray.training.method import Method, Outputs
from tagray.training.schedule import in_rows
from tagray.training.tensors import GraphTensors


class Evaluator:
    """Logits [runs, count, classes] of fixed nodes [runs, count], whose fields are found once."""

    def __init__(
        self,
        model: Method,
        graph: GraphTensors,
        nodes: np.ndarray,
        forward: Callable[[Field | None], Tensor],
    ) -> None:
        self.model, self.forward = model, forward
        self.nodes = torch.from_numpy(nodes).to(graph.device)
        self.fields = None
        if not model.evaluates_whole_graph:
            width = min(model.loads(graph, self.nodes[0])[1], nodes.shape[1])
            pieces = torch.stack([in_rows(row, width, PADDING) for row in nodes], dim=1)
            self.fields = [model.fields(graph, piece) for piece in pieces.to(graph.device)]

    @torch.no_grad()
    def __call__(self) -> Tensor:
        self.model.eval()
        if self.fields is None:
            return self.forward(None).take_along_dim(self.nodes[..., None], dim=1)
        logits = torch.cat([self.forward(field) for field in self.fields], dim=1)
        return logits[:, : self.nodes.size(1)]


@torch.no_grad()
def for_each_node(
    model: Method,
    graph: GraphTensors,
    function: Callable[[Batch], Outputs],
    nodes: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """One of the model's functions of a batch, for `nodes` or else for all."""
    model.eval()
    nodes = np.arange(graph.num_nodes) if nodes is None else nodes
    outputs = torch.from_numpy(nodes).to(graph.device)

    def arrays(batch: Batch) -> dict[str, np.ndarray]:
        with model.autocast():
            return {name: _array(rows, graph.dtype) for name, rows in function(batch).items()}

    def each(places: list[int]) -> list[dict[str, np.ndarray]]:
        found = arrays(model.batch(graph, outputs[places]))
        return [dict(zip(found, row, strict=True)) for row in zip(*found.values(), strict=True)]

    if model.evaluates_whole_graph:
        return {name: a[nodes] for name, a in arrays(Batch(graph, model.hops, None)).items()}
    rows = map_batches(each, *model.loads(graph, outputs))
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def _array(rows: Tensor | list[str], dtype: torch.dtype) -> np.ndarray:
    if not isinstance(rows, Tensor):
        return np.array(rows, dtype=object)
    return rows.to("cpu", dtype if rows.is_floating_point() else None).numpy()
