"""ENGINE (Zhu et al., 2024), as in the thesis's section 2.2.1."""

from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from tagray.errors import TagrayError
from tagray.layers.convolutions import GATLayer, GCNLayer, SAGELayer
from tagray.lm.checkpoint import Checkpoint
from tagray.lm.encode import Encode
from tagray.stages.adjacency import Adjacency
from tagray.stages.context import Context
from tagray.stages.subgraphs import EgoGraphs, Subgraphs, WalkGraphs
from tagray.stages.text import NodeStates
from tagray.training.batch import Batch
from tagray.training.early_exit import EarlyExit
from tagray.training.method import (
    Method,
    Outputs,
    Probability,
    Reads,
    StopOn,
    TrainConfig,
    cross_entropy,
)
from tagray.training.subgraphs import OnSubgraphs
from tagray.training.tensors import Inputs, Sizes

_AUTHORS_LAYERS, _AUTHORS_DEPTH = (0, 5, 10, 15, 20, 25, 32), 32
_CONVOLUTIONS = {"sage": SAGELayer, "gcn": GCNLayer, "gat": GATLayer}


class Engine(OnSubgraphs, Method):
    """A G-Ladder beside each of some layers of a frozen LM, on a subgraph around each node.

    Every ladder has a head, which reads the root joined with the subgraph's mean. All heads are
    trained, and the last one predicts unless two in a row agree sooner and `early_exit` is on.
    """

    class Config(TrainConfig):
        lr: PositiveFloat = 1e-3
        weight_decay: NonNegativeFloat = 5e-4
        batch_size: PositiveInt = 256
        stop_on: StopOn = "accuracy"
        label_smoothing: Probability = 0.2
        lm_layers: (
            Annotated[str, Field(pattern=r"^\d+(\+\d+)*$", coerce_numbers_to_str=True)] | None
        ) = None
        """Such as 0+6+12, where 0 is the embeddings. None scales the authors' seven to the LM."""
        hidden: PositiveInt = 128
        num_layers: PositiveInt = 1
        """Of each ladder's GNN."""
        gnn: Literal["sage", "gcn", "gat"] = "sage"
        dropout: Probability = 0.5
        input_dropout: Probability = 0.5
        temperature: PositiveFloat = 0.1
        mix: Literal["before", "after"] = "before"
        """Where the last ladder joins in: before the GNN as in the authors' code, or as eq. 2.8."""
        sampler: Literal["ego", "walk"] = "ego"
        hops: PositiveInt = 1
        fanout: PositiveInt = 32
        """The most neighbours of a node that an ego graph takes in."""
        walk_steps: Annotated[int, Field(gt=0, le=1024)] = 64
        restart: Probability = 0.5
        early_exit: bool = False

    grid = {"lr": [3e-4, 1e-3], "input_dropout": [0.5, 0.8], "sampler": ["ego", "walk"]}
    reads = Reads(lm="any")
    stackable = decoupled_weight_decay = True
    after_training = ("early_exit",)

    @classmethod
    def inputs(cls, config: Config, context: Context) -> Inputs:
        graph, lm = context.graph, context.lm
        layers = _layers(config.lm_layers, lm)
        inner = tuple(layer for layer in layers if layer < lm.depth)
        states = NodeStates(Encode(lm, context.text.max_tokens, inner_layers=inner), graph)
        arrays = [f"mean{layer}" if layer in inner else "mean" for layer in layers]
        adjacency = Adjacency(graph)
        subgraphs: Subgraphs = (
            WalkGraphs(adjacency, config.walk_steps, config.restart)
            if config.sampler == "walk"
            else EgoGraphs(adjacency, Adjacency(graph, config.fanout), config.hops)
        )
        return Inputs(
            adjacency,
            nodes={f"x{i}": context.scaled(f"x{i}", states, a) for i, a in enumerate(arrays)},
            tables={"subgraphs": subgraphs},
        )

    def __init__(self, config: Config, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.ladders: Any = nn.ModuleList(
            Ladder(config, name, width, sizes.num_classes) for name, width in sizes.widths.items()
        )

    def each_head(self, batch: Batch) -> list[Tensor]:
        state, logits = None, []
        for ladder in self.ladders:
            state = ladder(batch, state)
            logits.append(ladder.classify(batch, state))
        return logits

    def forward(self, batch: Batch) -> Tensor:
        return self.each_head(batch)[-1]

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        logits = torch.stack(self.each_head(batch))
        return cross_entropy(
            logits, labels.expand(len(logits), -1), self.config.label_smoothing
        ).mean()

    @classmethod
    def has_read_out(cls, config: Config) -> bool:
        return config.early_exit

    def read_out(self, batch: Batch) -> Outputs:
        if not self.config.early_exit:
            return super().read_out(batch)
        exits, state = EarlyExit(), None
        for ladder in self.ladders:
            state = ladder(batch, state)
            stays = exits.update(ladder.classify(batch, state))
            if not stays.any():
                break
            state = state[torch.cat([stays, stays[batch.subgraphs[1].target]])]
            batch = self.batch(batch.graph, batch.outputs[stays])
        return {"logits": exits.logits, "ladders": exits.heads_used}


class Ladder(nn.Module):
    """z̃ = λ GNN(P(z)) + (1 - λ) z̃_before, with λ = σ(ω / T) (eq. 2.8 and 2.9)."""

    def __init__(self, config: Engine.Config, name: str, width: int, num_classes: int) -> None:
        super().__init__()
        self.config, self.name, hidden = config, name, config.hidden
        self.projection = nn.Sequential(
            nn.Linear(width, hidden), nn.LayerNorm(hidden), nn.ReLU(), nn.Linear(hidden, hidden)
        )
        self.layers = nn.ModuleList(
            _CONVOLUTIONS[config.gnn](hidden, hidden) for _ in range(config.num_layers)
        )
        self.omega = nn.Parameter(torch.zeros(()))
        self.head = nn.Linear(2 * hidden, num_classes)

    def forward(self, batch: Batch, before: Tensor | None) -> Tensor:
        config = self.config
        x = self.projection(batch.dropout(batch.node(self.name), config.input_dropout))
        if config.mix == "before":
            x = self._mixed(x, before)
        for layer in self.layers:
            x = batch.dropout(F.elu(layer(x, batch.subgraphs[0])), config.dropout)
        return self._mixed(x, before) if config.mix == "after" else x

    def classify(self, batch: Batch, state: Tensor) -> Tensor:
        members, root = batch.subgraphs[1], state[: batch.num_outputs]
        mean = (root + members.sum_neighbours(state)) / (1 + members.degree[:, None])
        return self.head(torch.cat([root, mean], 1))

    def _mixed(self, x: Tensor, before: Tensor | None) -> Tensor:
        share = (self.omega / self.config.temperature).sigmoid()
        return x if before is None else share * x + (1 - share) * before


def _layers(named: str | None, lm: Checkpoint) -> list[int]:
    if named is None:
        return sorted({round(layer * lm.depth / _AUTHORS_DEPTH) for layer in _AUTHORS_LAYERS})
    layers = sorted(set(map(int, named.split("+"))))
    if layers[-1] > lm.depth:
        raise TagrayError(
            f"engine.lm_layers names layer {layers[-1]}, but those of {lm.label} go from 0 (its "
            f"embeddings) to {lm.depth}."
        )
    return layers
