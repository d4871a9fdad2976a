"""The language-guided hybrid of the thesis's section 3.1."""

from typing import Self

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from tagray.layers.attention import Attention
from tagray.layers.convolutions import GCNLayer
from tagray.lm.checkpoint import SENTENCE_ENCODER
from tagray.lm.encode import Encode
from tagray.stages.adjacency import Adjacency
from tagray.stages.context import Context
from tagray.stages.structure import Topology
from tagray.stages.text import ClassStates
from tagray.training.batch import Batch
from tagray.training.method import Method, Probability, Reads, StopOn, TrainConfig, check_heads
from tagray.training.tensors import Inputs, Sizes
from tagray.training.text_method import zeroed

CLASS_PROMPT = "This node belongs to category: {}."

_TEXT_GAIN = 16
"""Node vectors have length 1, and would fade beside the biases of the five layers that follow."""


class Hybrid(Method):
    """A node token v attends to the label tokens for a context u, and a gate fuses them into f.

    The logits mix a head on each of the three. The thesis gives no sizes, so they are ours. Its
    eq. 3.12 writes an inner product where its text says cosine, and we follow the text.
    """

    class Config(TrainConfig):
        lr: PositiveFloat = 0.01
        weight_decay: NonNegativeFloat = 0.01
        patience: PositiveInt = 30
        stop_on: StopOn = "accuracy"
        hidden: PositiveInt = 64
        """d"""
        heads: PositiveInt = 4
        dropout: Probability = 0.75
        """Before each graph convolution."""
        temperature: PositiveFloat = 0.1
        encoder: str | None = None
        """Reads the class prompts. None is the model of `--features`, or else a Sentence-BERT."""
        attention: bool = True
        cosine: bool = True
        gate: bool = True
        """Without it, f is the mean of u and v."""
        position: bool = True
        """Without it, the text token fills all of v."""
        label_offsets: bool = True
        node_head: bool = True
        label_head: bool = True
        fused_head: bool = True

        @model_validator(mode="after")
        def _has_a_head(self) -> Self:
            check_heads(self.hidden, self.heads)
            if not self.branches:
                raise ValueError("no head is left that can see a node")
            return self

        @property
        def has_context(self) -> bool:
            """Without u, its head and the fusion go too."""
            return self.attention or self.cosine

        @property
        def branches(self) -> list[str]:
            on = [self.node_head, self.label_head, self.fused_head]
            on = on if self.has_context else on[:1]
            return [name for name, is_on in zip("vuf", on, strict=False) if is_on]

    grid = {"lr": [0.003, 0.01], "dropout": [0.5, 0.75]}
    reads = Reads(features=SENTENCE_ENCODER)
    stackable = sparse_input = True
    decoupled_weight_decay = True
    hops = 2

    @classmethod
    def encoder_name(cls, config: Config, features_model: str | None) -> str:
        return config.encoder or features_model or SENTENCE_ENCODER

    @classmethod
    def inputs(cls, config: Config, context: Context) -> Inputs:
        adjacency = Adjacency(context.graph)
        prompts = tuple(map(CLASS_PROMPT.format, context.described_classes))
        return Inputs(
            adjacency,
            nodes={"x": context.features(), "topology": Topology(adjacency)},
            tables={"labels": ClassStates(Encode(context.lm, 512), prompts)},
        )

    def __init__(self, config: Config, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        d, label_width = config.hidden, sizes.widths["labels.mean"]
        position_width = d // 2 if config.position else 0
        self.convolutions = nn.ModuleList([GCNLayer(sizes.widths["x"], d), GCNLayer(d, d)])
        self.text_projection = nn.Linear(d, d - position_width)
        if config.position:
            self.position = _perceptron(sizes.widths["topology"], d // 2, d // 2)
            # From zero. At random it drowns the text token, and a few labels are memorised from it.
            self.position_projection = zeroed(nn.Linear(d // 2, position_width))
        if config.has_context:
            self.label_projection, self.norm = nn.Linear(label_width, d), nn.LayerNorm(d)
            if config.label_offsets:
                self.offsets = nn.Parameter(0.01 * torch.randn(sizes.num_classes, label_width))
        if config.attention:
            self.attention = Attention(d, config.heads)
        if config.gate and "f" in config.branches:
            self.gate = _perceptron(2 * d, d, d)
        self.heads = nn.ModuleList(_perceptron(d, d, sizes.num_classes) for _ in config.branches)
        self.mixture = nn.Parameter(torch.zeros(len(self.heads)))

    def forward(self, batch: Batch) -> Tensor:
        config = self.config
        tokens = {"v": (v := self.node_token(batch))}
        if config.has_context:
            tokens["u"] = u = self.label_context(v, self.label_tokens(batch))
        if "f" in config.branches:  # Eq. 3.16 and 3.17
            g = self.gate(torch.cat([v, u], 1)).sigmoid() if config.gate else 0.5
            tokens["f"] = g * u + (1 - g) * v
        logits = [  # Eq. 3.18 to 3.20
            head(tokens[name]) for name, head in zip(config.branches, self.heads, strict=True)
        ]
        return (torch.stack(logits, -1) * self.mixture.softmax(0)).sum(-1)

    def node_token(self, batch: Batch) -> Tensor:
        """v, eq. 3.3 to 3.8"""
        (first, second), (outer, inner), p = self.convolutions, batch.blocks, self.config.dropout
        hidden = _TEXT_GAIN * first(batch.dropout(batch.node("x"), p), outer).relu()
        text = self.text_projection(second(batch.dropout(hidden, p), inner))
        if not self.config.position:
            return text
        position = self.position(batch.node("topology", outputs_only=True))
        return torch.cat([text, self.position_projection(position)], 1)

    def label_tokens(self, batch: Batch) -> Tensor:
        """Q, eq. 3.1, 3.2, 3.9 and 3.10"""
        labels = F.normalize(batch.graph.tables["labels"]["mean"], dim=1)
        if self.config.label_offsets:
            labels = F.normalize(labels + self.offsets, dim=1)
        return self.label_projection(labels)

    def label_context(self, v: Tensor, q: Tensor) -> Tensor:
        """u, eq. 3.11 to 3.15"""
        context = self.attention(v, q) if self.config.attention else 0
        if self.config.cosine:
            similarity = F.normalize(v, dim=1) @ F.normalize(q, dim=1).T
            context = context + (similarity / self.config.temperature).softmax(1) @ q
        return self.norm(context)


def _perceptron(in_width: int, hidden: int, out_width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(in_width, hidden), nn.ReLU(), nn.Linear(hidden, out_width))
