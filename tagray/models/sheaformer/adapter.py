"""The part of SheaFormer that is pre-trained and then fine-tuned: the sheaf and the fusion."""

from collections.abc import Iterator
from typing import Literal

import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from tagray.layers.block import Block
from tagray.layers.convolutions import GCNLayer
from tagray.layers.sheaf import MapKind, SheafLayer
from tagray.training.batch import Batch
from tagray.training.method import Settings
from tagray.training.tensors import Sizes


class Architecture(Settings):
    """The settings that pre-training and fine-tuning must agree on."""

    layer: Literal["sheaf", "gnn"] = "sheaf"
    """gnn is an ordinary graph convolution that is given the same edge vectors."""
    edge_text: bool = True
    maps: MapKind = "diagonal"
    stalk: PositiveInt = 4
    channels: PositiveInt = 32
    num_layers: PositiveInt = 2
    edge_width: PositiveInt = 16
    edge_scale: PositiveFloat = 0.1
    """An edge vector's length beside a node's 1. At 1, a few labels are memorised from edges."""
    fusion_width: PositiveInt = 64


class Adapter(nn.Module):
    """Fusion(h + z) for a node's sheaf vector h (eq. 6) and a state z of the LM (eq. 7, 11)."""

    def __init__(self, config: Architecture, sizes: Sizes) -> None:
        super().__init__()
        self.config = config
        width, hidden = sizes.widths["x"], config.stalk * config.channels
        self.node_in = nn.Linear(width, hidden, bias=False)
        if config.edge_text:
            self.edge_in = nn.Linear(sizes.widths["relation"], config.edge_width, bias=False)
        self.layers = nn.ModuleList(
            SheafLayer(config.maps, config.stalk, config.channels, config.edge_width)
            if config.layer == "sheaf"
            else EdgeConvolution(hidden, config.edge_width)
            for _ in range(config.num_layers)
        )
        self.node_out = nn.Linear(hidden, width, bias=False)
        self.fusion_in = nn.Linear(width, config.fusion_width, bias=False)
        self.fusion_out = nn.Linear(config.fusion_width, width, bias=False)
        # The adapter starts by barely changing the LM's prediction. Otherwise pre-training spends
        # its steps on silencing h.
        nn.init.orthogonal_(self.node_out.weight, gain=0.3)
        nn.init.zeros_(self.fusion_out.weight)

    def states(self, batch: Batch, dropout: float) -> Iterator[Tensor]:
        """The outputs' projections, then their states after each of the batch's hops."""
        config, blocks = self.config, batch.blocks
        x = self.node_in(batch.dropout(batch.node("x"), dropout)).unflatten(1, (config.stalk, -1))
        yield x[: batch.num_outputs]
        if not blocks:
            return
        if config.edge_text:
            edge_attr = config.edge_scale * batch.edge("relation", self.edge_in)
        else:
            edge_attr = x.new_zeros(len(blocks[0].source), config.edge_width)
        for layer, block in zip(self.layers, blocks, strict=False):
            x = layer(x, edge_attr[: len(block.source)], block)
            yield x[: batch.num_outputs]

    def sheaf(self, batch: Batch, dropout: float) -> Tensor:
        """h, [outputs, width]"""
        *_, last = self.states(batch, dropout)
        return self.widened(last)

    def widened(self, state: Tensor) -> Tensor:
        return self.node_out(standardised(state.flatten(1)))

    def fuse(self, h: Tensor, z: Tensor) -> Tensor:
        joined = h + z
        return joined + self.fusion_out(F.gelu(self.fusion_in(joined)))


class EdgeConvolution(nn.Module):
    """ELU(GCN(X) + M), with the sheaf layer's M. Like that layer, it starts by only smoothing."""

    def __init__(self, width: int, edge_width: int) -> None:
        super().__init__()
        self.convolution = GCNLayer(width, width)
        self.edge_message = nn.Linear(edge_width, width, bias=False)
        nn.init.eye_(self.convolution.lin.weight)
        nn.init.zeros_(self.edge_message.weight)

    def forward(self, x: Tensor, edge_attr: Tensor, block: Block) -> Tensor:
        out = self.convolution(x.flatten(1), block) + self.edge_message(block.mean_arcs(edge_attr))
        return F.elu(out).unflatten(1, x.shape[1:])


def standardised(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])
