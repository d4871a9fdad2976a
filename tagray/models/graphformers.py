"""GraphFormers (Yang et al., 2021)."""

from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from tagray.errors import TagrayError
from tagray.models.fine_tuned import BERT_BASE, ClassifierConfig, FineTuned
from tagray.stages.adjacency import Adjacency
from tagray.stages.context import Context
from tagray.stages.subgraphs import Children
from tagray.store.cache import Stage
from tagray.training.batch import Batch
from tagray.training.tensors import GraphTensors, Inputs, Sizes


class GraphFormers(FineTuned):
    """The centre and its neighbours go through the encoder side by side.

    Between two layers their CLS states attend to each other, and each result becomes an extra
    token of its text. Departures: it learns from the labels and not from link prediction, and the
    head reads the centre's extra token as well as its CLS.
    """

    class Config(ClassifierConfig):
        encoder: str = BERT_BASE
        pooling: Literal["first"] = "first"
        fanout: PositiveInt = 5

    @classmethod
    def inputs(cls, config: Any, context: Context, texts: Stage | None = None) -> Inputs:
        if context.lm.causal:
            raise TagrayError(f"graphformers needs an encoder, and {context.lm.label} is causal.")
        inputs = super().inputs(config, context, texts)
        children = Children(Adjacency(context.graph, config.fanout))
        return replace(inputs, tables=inputs.tables | {"children": children})

    @classmethod
    def added_tokens(cls, config: Config) -> int:
        return 1

    def __init__(self, config: Config, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.exchange = Exchange(self.width, self.language_model.config.num_attention_heads)
        layers = next(
            module
            for module in self.language_model.modules()
            if isinstance(module, nn.ModuleList) and len(module) == self.checkpoint.depth
        )
        for layer in layers[1:]:
            layer.register_forward_pre_hook(self.exchange.before_layer)

    def members(self, graph: GraphTensors, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """[outputs, 1 + fanout]: the centre and its neighbours, and which of them are real."""
        slots = torch.cat([outputs[:, None], graph.tables["children"]["slots"][outputs]], 1)
        return slots.clamp(max=graph.num_nodes - 1), slots < graph.num_nodes

    def lengths(self, graph: GraphTensors, outputs: Tensor) -> Tensor:
        members, real = self.members(graph, outputs)
        return (super().lengths(graph, members) * real).amax(1) * real.sum(1)

    def embed(self, batch: Batch) -> Tensor:
        members, self.exchange.real = self.members(batch.graph, batch.outputs)
        real = self.exchange.real
        # The extra token starts as a copy of the CLS.
        ids, mask = (torch.cat([part[:, :1], part], 1) for part in batch.tokens(members[real]))
        is_centre = real.nonzero()[:, 1] == 0
        return self.states(ids, mask)[is_centre, :2].float().mean(1)


class Exchange(nn.Module):
    """Attention among a group's CLS states, shared by all layers. It starts near their mean."""

    real: Tensor
    """[groups, size]: where the texts stand, in order. The first of each group is its centre."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        nn.init.eye_(self.value.weight)
        nn.init.zeros_(self.value.bias)
        self.bias = nn.Parameter(torch.zeros(heads, 3))
        """For a text and itself, the centre and a neighbour, and two neighbours."""

    def before_layer(self, layer: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        states, *rest = arguments
        extra = self(states[:, 1]).to(states.dtype)
        return torch.cat([extra[:, None], states[:, 1:]], 1), *rest

    def forward(self, x: Tensor) -> Tensor:
        real, place = self.real, torch.arange(self.real.size(1), device=x.device)
        groups = x.new_zeros(*real.shape, x.size(1)).index_put((real,), x)
        q, k, v = (
            projection(groups).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        kind = (place[:, None] != place) * (1 + (place[:, None] * place > 0))
        bias = self.bias[:, kind].masked_fill(~real[:, None, None], -torch.inf)
        heard = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype))
        return heard.transpose(1, 2).flatten(2)[real]
