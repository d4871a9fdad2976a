"""SIGN (Frasca et al., 2020)."""

from dataclasses import replace
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from tagray.lm.checkpoint import SENTENCE_ENCODER
from tagray.models.mlp import Perceptron
from tagray.models.with_labels import LabelsConfig, WithLabels
from tagray.stages.context import Context
from tagray.stages.structure import Hops
from tagray.training.batch import Batch
from tagray.training.method import Reads
from tagray.training.tensors import Inputs, Sizes


class SIGNConfig(LabelsConfig):
    lr: PositiveFloat = 0.005
    batch_size: PositiveInt | None = 512
    steps: PositiveInt = 3


class SIGN(WithLabels):
    """A perceptron on σ([X Θ_0, A X Θ_1, A² X Θ_2, ...]), whose products with A are computed once.

    A step reads no edge, and each distance has its own weights, so neighbours need not agree.
    Of the paper's operators it takes only powers of the neighbours' mean.
    """

    Config = SIGNConfig
    grid = {"lr": [0.002, 0.005], "weight_decay": [1e-5, 1e-4, 5e-4]}
    reads = Reads(features=SENTENCE_ENCODER)
    stackable = True

    def __init__(self, config: SIGNConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        count = config.steps + 1
        self.by_hop = nn.ModuleList(
            nn.Linear(sizes.widths["x"], config.hidden) for _ in range(count)
        )
        joined = replace(sizes, widths={"x": count * config.hidden})
        rest = config.model_copy(update={"num_layers": max(1, config.num_layers - 1)})
        self.perceptron = Perceptron(rest, joined)

    @classmethod
    def inputs(cls, config: Any, context: Context) -> Inputs:
        inputs = super().inputs(config, context)
        hops = Hops(inputs.adjacency, inputs.nodes["x"], config.steps)
        return replace(inputs, nodes=inputs.nodes | {"x": hops})

    def forward(self, batch: Batch) -> Tensor:
        x = batch.dropout(batch.node("x"), self.config.dropout)
        joined = torch.cat([layer(x[:, hop]) for hop, layer in enumerate(self.by_hop)], dim=1)
        return self.plus_labels(self.perceptron(joined.relu(), batch), batch)
