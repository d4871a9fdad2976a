"""Predict, then propagate: APPNP (Gasteiger et al., 2019) and GPR-GNN (Chien et al., 2021)."""

from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from tagray.models.mlp import Perceptron
from tagray.models.with_labels import LabelsConfig, WithLabels
from tagray.training.batch import Batch
from tagray.training.method import Probability
from tagray.training.tensors import Sizes


class PropagationConfig(LabelsConfig):
    steps: PositiveInt = 10
    alpha: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The teleport probability: how much a node keeps of its own prediction."""
    node_dropout: Probability = 0.0
    """Of whole predictions, before they are propagated."""


class APPNP(WithLabels):
    """Z = Σ γ_k Â^k H for a perceptron's logits H, with personalised PageRank's weights γ.

    Departure from the paper: `node_dropout` takes the place of its dropout on the adjacency.
    """

    Config = PropagationConfig
    grid = {"alpha": [0.1, 0.2], "weight_decay": [5e-5, 2e-4, 5e-4]}
    stackable = sparse_input = True
    learns_weights = False

    def __init__(self, config: PropagationConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.hops = config.steps
        self.perceptron = Perceptron(config, sizes)
        reach = (1 - config.alpha) ** torch.arange(config.steps + 1)
        weights = torch.cat([config.alpha * reach[:-1], reach[-1:]])
        self.gamma = nn.Parameter(weights, requires_grad=self.learns_weights)

    def forward(self, batch: Batch) -> Tensor:
        h = self.perceptron(batch.node("x"), batch)
        h = h * batch.dropout(h.new_ones(len(h), 1), self.config.node_dropout)
        z = self.gamma[-1] * h
        for step, block in enumerate(batch.blocks, start=2):  # Horner's rule.
            z = block.propagate(z) + self.gamma[-step] * h[: block.num_targets]
        return self.plus_labels(z, batch)


class GPRGNN(APPNP):
    """γ is learned. It may turn negative, which suits graphs whose neighbours disagree."""

    grid = {"alpha": [0.1, 0.5, 0.9], "weight_decay": [5e-5, 5e-4]}
    learns_weights = True

    def decays(self, parameter: str) -> bool:
        return parameter != "gamma"
