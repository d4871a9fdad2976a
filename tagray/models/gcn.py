"""Graph convolutional network (Kipf and Welling, 2017)."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from tagray.layers.block import Block
from tagray.training.batch import Batch
from tagray.training.method import Method, Probability, TrainConfig
from tagray.training.tensors import Sizes


class GCNLayer(nn.Module):
    """X' = D̃^-1/2 (A + I) D̃^-1/2 X W + b, from [input nodes, in] to [targets, out]."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.lin = nn.Linear(in_channels, out_channels, bias=False)
        self.bias = nn.Parameter(torch.zeros(out_channels))
        nn.init.xavier_uniform_(self.lin.weight)

    def forward(self, x: Tensor, block: Block) -> Tensor:
        return block.propagate(self.lin(x)) + self.bias


class GCN(Method):
    """Convolutions with ReLU between them and dropout before each.

    As in the paper, weight decay applies to the first layer alone.
    """

    class Config(TrainConfig):
        hidden: PositiveInt = 64
        num_layers: PositiveInt = 2
        dropout: Probability = 0.5

    grid = {"lr": [0.003, 0.01, 0.03], "weight_decay": [5e-5, 5e-4]}
    stackable = sparse_input = True

    def __init__(self, config: Config, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.hops = config.num_layers
        self.layers = nn.ModuleList(
            GCNLayer(*pair) for pair in sizes.layers("x", config.hidden, config.num_layers)
        )

    def decays(self, parameter: str) -> bool:
        return parameter.startswith("layers.0.")

    def forward(self, batch: Batch) -> Tensor:
        x = batch.node("x")
        for depth, (layer, block) in enumerate(zip(self.layers, batch.blocks, strict=True)):
            x = layer(batch.dropout(x.relu() if depth else x, self.config.dropout), block)
        return x
