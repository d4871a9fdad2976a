"""GraphSAGE (Hamilton et al., 2017)."""

from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn

from tagray.layers.convolutions import SAGELayer
from tagray.models.gnn import GNN, GNNConfig, Norm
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
