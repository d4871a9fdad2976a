"""The part of the graph that one message-passing layer works on."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from tagray.layers.sparse import SparseMatrix


@dataclass(frozen=True)
class Block:
    """Arcs into the first `num_targets` of a layer's input nodes, which are its output nodes."""

    source: Tensor
    target: Tensor
    mask: Tensor
    """[arcs]: 1, or 0 for an arc that only pads the batch to a fixed shape."""
    scale: Tensor
    """[input nodes]: (degree + 1) ** -0.5, by the degree in the whole graph."""
    num_targets: int
    matrix: SparseMatrix | None = None
    """The same arcs as a matrix, where they never change."""

    def sum_arcs(self, messages: Tensor) -> Tensor:
        """[arcs, ...] to [targets, ...]. The caller zeroes the messages of masked arcs."""
        total = messages.new_zeros(self.num_targets, *messages.shape[1:])
        return total.index_add(0, self.target, messages)

    def mean_arcs(self, messages: Tensor) -> Tensor:
        """[arcs, f] to [targets, f], over degree + 1."""
        total = self.sum_arcs(messages * self.mask[:, None])
        return total * self.scale[: self.num_targets, None] ** 2

    def max_arcs(self, messages: Tensor, floor: Tensor) -> Tensor:
        """The largest of each target's messages [arcs, f] and its row of floor [targets, f]."""
        return floor.scatter_reduce(0, self.target[:, None].expand_as(messages), messages, "amax")

    def sum_neighbours(self, x: Tensor) -> Tensor:
        """A x, from [input nodes, f] to [targets, f]."""
        if self.matrix is not None:
            return self.matrix @ x
        return self.sum_arcs(x.index_select(0, self.source) * self.mask[:, None])

    def weigh_neighbours(self, weights: Tensor, x: Tensor) -> Tensor:
        """Sums of x [input nodes, heads, f] by weights [arcs, heads], which are 0 where masked."""
        if self.matrix is None:
            return self.sum_arcs(weights[..., None] * x.index_select(0, self.source))
        return (SparseMatrix(self.matrix.pattern, weights.T) @ x.transpose(0, 1)).transpose(0, 1)

    def mean_neighbours(self, x: Tensor) -> Tensor:
        """Over the arcs in this block. It is zero for a node without any."""
        return self.sum_neighbours(x) / self.degree.clamp(min=1)[:, None]

    @cached_property
    def degree(self) -> Tensor:
        """[targets]"""
        return self.sum_arcs(self.mask)

    def propagate(self, x: Tensor) -> Tensor:
        """D̃^-1/2 (A + I) D̃^-1/2 x, the smoothing of Kipf and Welling (2017)."""
        x = x * self.scale[:, None]
        own = slice(self.num_targets)
        return (self.sum_neighbours(x) + x[own]) * self.scale[own, None]
