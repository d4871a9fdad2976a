"""Ladder Side-Tuning (Sung et al., 2022)."""

from typing import Any, Self

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from tagray.models.fine_tuned import ClassifierConfig, TextClassifier
from tagray.training.method import Probability
from tagray.training.tensors import Sizes


class LST(TextClassifier):
    """A narrow transformer beside the frozen one, which no gradient enters.

    Side layer i reads μ down(h_i) + (1 - μ) side_(i-1), with μ = σ(w_i / T). Departure: the side
    starts at random, not from the backbone's pruned weights.
    """

    class Config(ClassifierConfig):
        lr: PositiveFloat = 3e-3
        reduction: PositiveInt = 8
        """The backbone's width over the side's."""
        temperature: PositiveFloat = 0.1
        dropout: Probability = 0.1

    grid = {"lr": [1e-3, 3e-3]}

    def __init__(self, config: Config, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        depth, heads = self.checkpoint.depth, max(1, self.width // config.reduction // 32)
        side = heads * max(1, self.width // config.reduction // heads)
        # A causal model's inner states have columns in the thousands.
        self.down = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(self.width), nn.Linear(self.width, side))
            for _ in range(depth + 1)
        )
        self.gates = nn.ParameterList(torch.zeros(()) for _ in range(depth))
        self.side = nn.ModuleList(
            nn.TransformerEncoderLayer(
                side, heads, 4 * side, config.dropout, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.up = nn.Sequential(nn.LayerNorm(side), nn.Linear(side, self.width))

    def adapt(self, model: Any) -> Any:
        return model

    def train(self, mode: bool = True) -> Self:
        super().train(mode).language_model.eval()
        return self

    def checkpoint_gradients(self) -> None:
        """The backbone keeps no activations, and the side is small."""

    def states(self, ids: Tensor, mask: Tensor) -> Tensor:
        with torch.no_grad():
            output = self.language_model(ids, attention_mask=mask.long(), output_hidden_states=True)
        x, *ladders = (
            down(states.to(ids.device, torch.float32))
            for down, states in zip(self.down, output.hidden_states, strict=True)
        )
        for layer, gate, ladder in zip(self.side, self.gates, ladders, strict=True):
            share = (gate / self.config.temperature).sigmoid()
            x = layer(share * ladder + (1 - share) * x, src_key_padding_mask=~mask)
        return self.up(x)
