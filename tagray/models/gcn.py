"""Graph convolutional network (Kipf and Welling, 2017)."""

from torch import nn

from tagray.layers.convolutions import GCNLayer
from tagray.models.gnn import GNN


class GCN(GNN):
    """As in the paper, weight decay applies to the first layer alone."""

    def layer(self, in_channels: int, out_channels: int, is_last: bool) -> nn.Module:
        return GCNLayer(in_channels, out_channels)

    def decays(self, parameter: str) -> bool:
        return parameter.startswith(("layers.0.", "residuals.0."))
