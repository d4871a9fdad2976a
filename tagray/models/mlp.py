"""The text-only baseline."""

from typing import Any

from torch import Tensor, nn

from tagray.models.gnn import LayersConfig
from tagray.training.batch import Batch
from tagray.training.method import Method
from tagray.training.tensors import Sizes


class Perceptron(nn.ModuleList):
    """Linear layers with ReLU between them and dropout before each."""

    def __init__(self, config: LayersConfig, sizes: Sizes) -> None:
        super().__init__(
            nn.Linear(*pair) for pair in sizes.layers("x", config.hidden, config.num_layers)
        )
        self.dropout = config.dropout

    def forward(self, x: Any, batch: Batch) -> Tensor:
        for depth, layer in enumerate(self):
            x = layer(batch.dropout(x.relu() if depth else x, self.dropout))
        return x


class MLP(Method):
    """A perceptron. It sees no edge."""

    Config = LayersConfig
    grid = {"lr": [0.003, 0.01, 0.03], "weight_decay": [5e-5, 5e-4]}
    stackable = sparse_input = True

    def __init__(self, config: LayersConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.layers = Perceptron(config, sizes)

    def forward(self, batch: Batch) -> Tensor:
        return self.layers(batch.node("x"), batch)
