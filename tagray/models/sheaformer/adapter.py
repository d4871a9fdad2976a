"""The part of SheaFormer that is pre-trained and then fine-tuned: the sheaf and the fusion."""

import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from tagray.layers.sheaf import MapKind, SheafLayer
from tagray.training.batch import Batch
from tagray.training.method import Settings
from tagray.training.tensors import Sizes


class Architecture(Settings):
    """The settings that pre-training and fine-tuning must agree on."""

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
        self.stalk, self.edge_scale = config.stalk, config.edge_scale
        width, hidden = sizes.widths["x"], config.stalk * config.channels
        self.node_in = nn.Linear(width, hidden, bias=False)
        self.edge_in = nn.Linear(sizes.widths["relation"], config.edge_width, bias=False)
        self.layers = nn.ModuleList(
            SheafLayer(config.maps, config.stalk, config.channels, config.edge_width)
            for _ in range(config.num_layers)
        )
        self.node_out = nn.Linear(hidden, width, bias=False)
        self.fusion_in = nn.Linear(width, config.fusion_width, bias=False)
        self.fusion_out = nn.Linear(config.fusion_width, width, bias=False)
        # The adapter starts by barely changing the LM's prediction. Otherwise pre-training spends
        # its steps on silencing h.
        nn.init.orthogonal_(self.node_out.weight, gain=0.3)
        nn.init.zeros_(self.fusion_out.weight)

    def sheaf(self, batch: Batch, dropout: float) -> Tensor:
        """h, [outputs, width]"""
        x = self.node_in(batch.dropout(batch.node("x"), dropout)).unflatten(1, (self.stalk, -1))
        edge_attr = self.edge_scale * batch.edge("relation", self.edge_in)
        for layer, block in zip(self.layers, batch.blocks, strict=True):
            x = layer(x, edge_attr[: len(block.source)], block)
        return self.node_out(standardised(x.flatten(1)))

    def fuse(self, h: Tensor, z: Tensor) -> Tensor:
        joined = h + z
        return joined + self.fusion_out(F.gelu(self.fusion_in(joined)))


def standardised(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])
