"""The classic message-passing layers, from [input nodes, in] to [targets, out].

Their parameters have the names and the meaning of PyG's GCNConv, GATConv and SAGEConv.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tagray.layers.block import Block

Dropout = Callable[[Tensor], Tensor]


class Averaged(NamedTuple):
    """All that a mean aggregator needs of its input: two rows for each target."""

    own: Tensor
    neighbours: Tensor


def on_targets(linear: nn.Module, x: Any, block: Block) -> Tensor:
    """A sparse x cannot be sliced, so its product is."""
    if isinstance(x, Averaged):
        return linear(x.own)
    own = slice(block.num_targets)
    return linear(x[own]) if isinstance(x, Tensor) else linear(x)[own]


class GCNLayer(nn.Module):
    """X' = D̃^-1/2 (A + I) D̃^-1/2 X W + b (Kipf and Welling, 2017)."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.lin = nn.Linear(in_channels, out_channels, bias=False)
        self.bias = nn.Parameter(torch.zeros(out_channels))
        nn.init.xavier_uniform_(self.lin.weight)

    def forward(self, x: Tensor, block: Block) -> Tensor:
        return block.propagate(self.lin(x)) + self.bias


class GATLayer(nn.Module):
    """x'_v = Σ α_vu W x_u + b over v and its neighbours, with the heads joined.

    α_v is the softmax of LeakyReLU(aᵀ [W x_v, W x_u]) (Veličković et al., 2018).
    """

    def __init__(self, in_channels: int, out_channels: int, heads: int = 1) -> None:
        super().__init__()
        self.lin = nn.Linear(in_channels, out_channels, bias=False)
        self.att_src = nn.Parameter(torch.empty(1, heads, out_channels // heads))
        self.att_dst = nn.Parameter(torch.empty_like(self.att_src))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        for weight in (self.lin.weight, self.att_src[0], self.att_dst[0]):
            nn.init.xavier_uniform_(weight.data)

    def forward(
        self, x: Tensor, block: Block, drop: tuple[Dropout, Dropout] | None = None
    ) -> Tensor:
        """`drop` applies to the attention of the arcs, and to that of the self-loops."""
        x, own = self.lin(x).unflatten(1, self.att_src.shape[1:]), slice(block.num_targets)
        as_source, as_target = (x * self.att_src).sum(-1), (x[own] * self.att_dst).sum(-1)
        pairs = as_source.index_select(0, block.source) + as_target.index_select(0, block.target)
        arcs = F.leaky_relu(pairs, 0.2).masked_fill(block.mask[:, None] == 0, -torch.inf)
        loops = F.leaky_relu(as_source[own] + as_target, 0.2)

        largest = block.max_arcs(arcs.detach(), loops.detach())
        arcs, loops = (arcs - largest.index_select(0, block.target)).exp(), (loops - largest).exp()
        total = block.sum_arcs(arcs) + loops
        if drop:
            arcs, loops = drop[0](arcs), drop[1](loops)
        heard = block.weigh_neighbours(arcs, x)
        return ((heard + loops[..., None] * x[own]) / total[..., None]).flatten(1) + self.bias


class SAGELayer(nn.Module):
    """x'_v = W [x_v, AGG(x_u)] + b over v's neighbours (Hamilton et al., 2017).

    AGG is their mean, or with a `pool_width` the maximum of ReLU(W_pool x_u + b_pool).
    """

    def __init__(self, in_channels: int, out_channels: int, pool_width: int | None = None) -> None:
        super().__init__()
        self.lin = nn.Linear(in_channels, pool_width) if pool_width else None
        self.lin_l = nn.Linear(pool_width or in_channels, out_channels)
        self.lin_r = nn.Linear(in_channels, out_channels, bias=False)

    def forward(self, x: Any, block: Block) -> Tensor:
        if isinstance(x, Averaged):
            heard = self.lin_l(x.neighbours)
        elif self.lin is None:  # W commutes with the mean, and a sparse x must go through it first.
            heard = block.mean_neighbours(F.linear(x, self.lin_l.weight, None)) + self.lin_l.bias
        else:
            messages = self.lin(x).relu().index_select(0, block.source) * block.mask[:, None]
            silence = messages.new_zeros(block.num_targets, messages.size(1))
            heard = self.lin_l(block.max_arcs(messages, silence))
        return heard + on_targets(self.lin_r, x, block)
