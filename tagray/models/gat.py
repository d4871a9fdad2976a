"""Graph attention network (Veličković et al., 2018)."""

from functools import partial
from typing import Any, Self

import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from tagray.layers.block import Block
from tagray.layers.convolutions import GATLayer
from tagray.models.gnn import GNN, GNNConfig
from tagray.training.batch import Batch
from tagray.training.method import Probability, check_heads


class GAT(GNN):
    """Joined heads and ELU in the hidden layers, and one head for the logits."""

    class Config(GNNConfig):
        lr: PositiveFloat = 0.005
        epochs: PositiveInt = 1000
        patience: PositiveInt = 100
        dropout: Probability = 0.6
        heads: PositiveInt = 8
        attention_dropout: Probability = 0.6

        @model_validator(mode="after")
        def _heads_divide(self) -> Self:
            check_heads(self.hidden, self.heads)
            return self

    def layer(self, in_channels: int, out_channels: int, is_last: bool) -> nn.Module:
        return GATLayer(in_channels, out_channels, 1 if is_last else self.config.heads)

    def convolve(self, layer: nn.Module, x: Any, block: Block, batch: Batch) -> Tensor:
        p = self.config.attention_dropout
        return layer(x, block, (partial(batch.arc_dropout, p=p), partial(batch.dropout, p=p)))

    def activate(self, x: Tensor) -> Tensor:
        return F.elu(x)
