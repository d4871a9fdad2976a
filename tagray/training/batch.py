"""What a method's `forward` receives."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tagray.layers.block import Block
from tagray.layers.dropout import hashed_dropout
from tagray.layers.sparse import SparseMatrix
from tagray.training.fields import PADDING, Field
from tagray.training.tensors import GraphTensors


class Batch:
    """A receptive field, or the whole graph if `field` is None.

    Nodes are ordered so that each layer's outputs are a prefix of its inputs. A method returns
    logits for the first `num_outputs` nodes. `noise` seeds this step's dropout, and is None in
    evaluation.
    """

    def __init__(
        self,
        graph: GraphTensors,
        hops: int,
        field: Field | None,
        noise: Tensor | None = None,
        is_unpadded: bool = False,
    ) -> None:
        self.graph, self.hops, self.field, self.noise = graph, hops, field, noise
        self.is_unpadded = is_unpadded
        if field is None:
            self.nodes = torch.arange(graph.num_nodes, device=graph.device)
        else:
            self.nodes = field.nodes.clamp(min=0)
        self.num_outputs = graph.num_nodes if field is None else field.node_counts[0]
        self._dropout_calls = 0

    @cached_property
    def blocks(self) -> list[Block]:
        """One per layer, from the widest to the one that ends in the outputs."""
        graph, field = self.graph, self.field
        if field is None:
            arcs, matrix = graph.arcs, graph.adjacency
            whole = Block(arcs.columns, arcs.rows, matrix.values, graph.scale, arcs.width, matrix)
            return [whole] * self.hops
        scale = graph.scale.index_select(0, self.nodes)
        mask = (field.arcs != PADDING).to(graph.dtype)
        return [
            Block(
                source=field.source[:arcs],
                target=field.target[:arcs],
                mask=mask[:arcs],
                scale=scale[: field.node_counts[hop + 1]],
                num_targets=field.node_counts[hop],
            )
            for hop, arcs in reversed(list(enumerate(field.arc_counts)))
        ]

    @cached_property
    def subgraphs(self) -> tuple[Block, Block]:
        """Of a field from `subgraph_fields`: their own arcs, and each member's to its root."""
        assert self.field is not None
        field, first = self.field, self.field.arc_counts[0]
        arcs = field.source, field.target, (field.arcs != PADDING).to(self.graph.dtype)
        source, target, mask = (part[first:] for part in arcs)
        scale = mask.new_ones(len(self.nodes)).index_add(0, target, mask).rsqrt()
        inside = Block(source, target, mask, scale, len(self.nodes))
        source, target, mask = (part[:first] for part in arcs)
        return inside, Block(source, target, mask, scale, self.num_outputs)

    @property
    def outputs(self) -> Tensor:
        return self.nodes[: self.num_outputs]

    def node(self, name: str, outputs_only: bool = False) -> Any:
        """A node input's rows: a tensor, or a SparseMatrix for a method that takes those."""
        x = self.graph.nodes[name]
        if self.field is None:
            return x
        nodes = self.outputs if outputs_only else self.nodes
        return x.index_select(0, nodes) if isinstance(x, Tensor) else x[nodes]

    def edge(self, name: str, project: Callable[[Tensor], Tensor]) -> Tensor:
        """An edge input, projected, with a row per arc. Each block takes a prefix of the rows."""
        x, arc_edges = self.graph.edges[name], self.graph.arc_edges
        if self.field is None:
            return project(x).index_select(0, arc_edges[:-1])
        return project(x.index_select(0, arc_edges[self.field.arcs]))

    def tokens(self, nodes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """From the table "tokens": each node's ids, padded on the right, and their mask."""
        nodes = self.nodes if nodes is None else nodes
        offsets, ids = (self.graph.tables["tokens"][name] for name in ("offsets", "ids"))
        starts = offsets[nodes, None]
        lengths = offsets[nodes + 1, None] - starts
        steps = torch.arange(int(lengths.max()), device=ids.device)
        mask = steps < lengths
        return ids[(starts + steps) * mask].long(), mask

    def dropout[Matrix: (Tensor, SparseMatrix)](self, x: Matrix, p: float) -> Matrix:
        """Dropout on x, whose rows are the batch's first nodes."""
        return self._dropout(x, p, self.nodes)

    def arc_dropout(self, x: Tensor, p: float) -> Tensor:
        """Dropout on x, whose rows are a block's arcs."""
        arcs = self.field.arcs if self.field else torch.arange(len(x), device=x.device)
        return self._dropout(x, p, arcs)

    def _dropout[Matrix: (Tensor, SparseMatrix)](self, x: Matrix, p: float, rows: Tensor) -> Matrix:
        if self.noise is None or p == 0:
            return x
        self._dropout_calls += 1
        keys = rows[: x.shape[0]] + (self.noise + (self._dropout_calls << 40))
        return hashed_dropout(x, p, keys)
