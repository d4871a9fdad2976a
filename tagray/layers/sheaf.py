"""Neural Sheaf Diffusion (Bodnar et al., 2022), with a vector on each edge."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tagray.layers.block import Block

MapKind = Literal["diagonal", "orthogonal", "general"]


def sheaf_laplacian(x: Tensor, own: Tensor, other: Tensor, block: Block) -> Tensor:
    """The targets' rows of S δᵀδ S x, where S is the diagonal matrix of `block.scale`.

    Row v of δᵀδ x sums F_vᵀ (F_v x_v - F_u x_u) over the arcs u -> v.

    x: [input nodes, d, f]
    own, other: each arc's F_v and F_u, [arcs, d, d], or [arcs, d, 1] for diagonal maps
    """
    x = x * block.scale[:, None, None]
    own = own * block.mask[:, None, None]
    diagonal = own.size(-1) == 1
    product = torch.mul if diagonal else torch.matmul
    transposed = own if diagonal else own.mT
    targets = slice(block.num_targets)
    # The small maps are combined first, so that only one product is as wide as the channels.
    inward = product(block.sum_arcs(product(transposed, own)), x[targets])
    outward = block.sum_arcs(product(product(transposed, other), x.index_select(0, block.source)))
    return (inward - outward) * block.scale[targets, None, None]


class RestrictionMaps(nn.Module):
    """F_v = map(tanh(W [x_v, x_u, e] + b)) for both ends of each arc u -> v.

    The maps start near a multiple of the identity, so an untrained layer smooths as a GCN does.
    """

    def __init__(self, kind: MapKind, stalk: int, channels: int, edge_width: int) -> None:
        super().__init__()
        self.kind, self.stalk = kind, stalk
        start = {
            "diagonal": torch.full((stalk,), 2.0),
            "orthogonal": torch.zeros(stalk * stalk),
            "general": 2.0 * torch.eye(stalk).flatten(),
        }[kind]
        self.from_nodes = nn.Linear(stalk * channels, 2 * len(start), bias=False)
        self.from_edge = nn.Linear(edge_width, len(start))
        with torch.no_grad():
            self.from_nodes.weight.mul_(0.1)
            self.from_edge.weight.mul_(0.1)
            self.from_edge.bias.copy_(start)

    def forward(self, x: Tensor, edge_attr: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        roles = self.from_nodes(x.flatten(1)).unflatten(1, (2, -1))  # As this end, as the far end.
        both = roles.index_select(0, block.target) + roles.flip(1).index_select(0, block.source)
        entries = (both + self.from_edge(edge_attr)[:, None]).tanh().unflatten(2, (self.stalk, -1))
        maps = householder(entries) if self.kind == "orthogonal" else entries
        own, other = maps.unbind(1)
        return own, other


def householder(entries: Tensor) -> Tensor:
    """Orthogonal [..., d, d] matrices: d reflections, from the entries below the diagonal."""
    identity = torch.eye(entries.size(-1), dtype=entries.dtype, device=entries.device)
    normals = entries * torch.ones_like(identity).tril(-1) + identity
    normals = normals * normals.square().sum(-2, keepdim=True).rsqrt()
    result = identity
    for normal in normals.unbind(-1):
        row = normal[..., None, :]
        result = result - 2 * (result * row).sum(-1, keepdim=True) * row
    return result


class SheafLayer(nn.Module):
    """X <- (1 + tanh ε) X - ELU(L (I ⊗ W1) X W2 + M), where M sums a node's edge vectors.

    Departure from Bodnar et al.: the edge vectors, in the maps and as M. L is normalised by the
    graph's degrees, since normalising by its own blocks would double each layer's reach.

    x: [input nodes, stalk, channels] -> [targets, stalk, channels]; edge_attr: [arcs, edge_width]
    """

    def __init__(self, kind: MapKind, stalk: int, channels: int, edge_width: int) -> None:
        super().__init__()
        self.maps = RestrictionMaps(kind, stalk, channels, edge_width)
        self.left = nn.Parameter(torch.eye(stalk))
        self.right = nn.Parameter(torch.eye(channels))
        self.epsilon = nn.Parameter(torch.zeros(stalk, 1))
        self.edge_message = nn.Linear(edge_width, stalk * channels, bias=False)
        nn.init.zeros_(self.edge_message.weight)

    def forward(self, x: Tensor, edge_attr: Tensor, block: Block) -> Tensor:
        targets = slice(block.num_targets)
        mixed = torch.einsum("ij,njf->nif", self.left, x)
        own, other = self.maps(x, edge_attr, block)
        # W2 commutes with L, and after it there are fewer nodes to multiply.
        diffused = sheaf_laplacian(mixed, own, other, block) @ self.right
        update = diffused + self.edge_message(block.mean_arcs(edge_attr)).view_as(diffused)
        return (1 + self.epsilon.tanh()) * x[targets] - F.elu(update)
