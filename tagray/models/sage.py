"""GraphSAGE (Hamilton et al., 2017)."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from tagray.layers.convolutions import Averaged, SAGELayer
from tagray.models.gnn import GNN, GNNConfig, Norm
from tagray.training.batch import Batch
from tagray.training.fields import Field, Widths, exact_widths, receptive_fields
from tagray.training.tensors import GraphTensors


class SAGE(GNN):
    """Trains on neighbours sampled anew at each step, and evaluates on the whole graph.

    Departure from the paper: the last layer gives the logits, so it is not normalised.
    """

    class Config(GNNConfig):
        batch_size: PositiveInt | None = 512
        """None trains on the whole graph, without sampling."""
        norm: Norm = "l2"
        aggregator: Literal["mean", "pool"] = "mean"
        fanout: PositiveInt = 25
        """How many neighbours of each output are sampled."""
        outer_fanout: PositiveInt = 10
        """How many of each node beyond."""

    version = 2
    drops_input = False
    evaluates_whole_graph = True

    def layer(self, in_channels: int, out_channels: int, is_last: bool) -> nn.Module:
        pool_width = self.config.hidden if self.config.aggregator == "pool" else None
        return SAGELayer(in_channels, out_channels, pool_width)

    def node_input(self, batch: Batch, name: str) -> Any:
        """Most of a field is its outermost nodes, whose vectors need no copy and no product."""
        x, block = batch.graph.nodes[name], batch.blocks[0]
        if not (batch.is_unpadded and isinstance(x, Tensor) and self.config.aggregator == "mean"):
            return batch.node(name)
        starts = torch.searchsorted(block.target, torch.arange(block.num_targets, device=x.device))
        means = F.embedding_bag(batch.nodes[block.source], x, starts, mode="mean")
        return Averaged(x.index_select(0, batch.nodes[: block.num_targets]), means)

    def forward(self, batch: Batch) -> Tensor:
        return self.from_vectors(self.node_input(batch, "x"), batch)

    def fields(
        self,
        graph: GraphTensors,
        outputs: Tensor,
        noise: Tensor | None = None,
        widths: Widths = exact_widths,
    ) -> Field:
        fanouts = [self.config.fanout, *[self.config.outer_fanout] * (self.hops - 1)]
        sample = None if noise is None else (fanouts, noise)
        return receptive_fields(graph.arcs, outputs, self.hops, widths, sample)
