"""What GCN, GAT and GraphSAGE share: a stack of message-passing layers."""

from typing import Any, Literal

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from tagray.layers.block import Block
from tagray.layers.convolutions import on_targets
from tagray.training.batch import Batch
from tagray.training.method import Method, Probability, TrainConfig
from tagray.training.tensors import Sizes

Norm = Literal["l2", "layer", "batch"] | None


class LayersConfig(TrainConfig):
    hidden: PositiveInt = 64
    num_layers: PositiveInt = 2
    dropout: Probability = 0.5


class GNNConfig(LayersConfig):
    norm: Norm = None
    """Of each hidden layer's output."""
    residual: bool = False
    """Adds a learned linear map of each layer's input to its output (Luo et al., 2024)."""


class GNN(Method):
    """Dropout, a layer and any residual. Between two layers, any norm and the activation."""

    Config = GNNConfig
    grid = {"lr": [0.003, 0.01, 0.03], "weight_decay": [5e-5, 5e-4]}
    sparse_input = True
    drops_input = True

    def __init__(self, config: GNNConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.hops = config.num_layers
        *inner, last = pairs = sizes.layers("x", config.hidden, config.num_layers)
        self.layers = nn.ModuleList(
            [*(self.layer(*pair, is_last=False) for pair in inner), self.layer(*last, is_last=True)]
        )
        self.residuals = nn.ModuleList(nn.Linear(*pair) for pair in pairs if config.residual)
        norm = {"layer": nn.LayerNorm, "batch": nn.BatchNorm1d}.get(config.norm or "", nn.Identity)
        self.norms = nn.ModuleList(norm(config.hidden) for _ in inner)

    @classmethod
    def can_stack(cls, config: GNNConfig) -> bool:
        return config.norm != "batch"  # Padding would enter its statistics.

    def layer(self, in_channels: int, out_channels: int, is_last: bool) -> nn.Module:
        raise NotImplementedError

    def convolve(self, layer: nn.Module, x: Any, block: Block, batch: Batch) -> Tensor:
        return layer(x, block)

    def activate(self, x: Tensor) -> Tensor:
        return x.relu()

    def forward(self, batch: Batch) -> Tensor:
        return self.from_vectors(batch.node("x"), batch)

    def from_vectors(self, x: Any, batch: Batch) -> Tensor:
        for depth, (layer, block) in enumerate(zip(self.layers, batch.blocks, strict=True)):
            if depth:
                x = self.activate(self.norms[depth - 1](x))
                x = F.normalize(x, dim=1) if self.config.norm == "l2" else x
            if depth or self.drops_input:
                x = batch.dropout(x, self.config.dropout)
            out = self.convolve(layer, x, block, batch)
            x = out + on_targets(self.residuals[depth], x, block) if self.residuals else out
        return x
