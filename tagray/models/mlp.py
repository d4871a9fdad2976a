"""The text-only baseline."""

from torch import Tensor, nn

from tagray.models.gnn import LayersConfig
from tagray.training.batch import Batch
from tagray.training.method import Method
from tagray.training.tensors import Sizes


class MLP(Method):
    """Linear layers with ReLU between them and dropout before each. It sees no edge."""

    Config = LayersConfig
    grid = {"lr": [0.003, 0.01, 0.03], "weight_decay": [5e-5, 5e-4]}
    stackable = sparse_input = True

    def __init__(self, config: LayersConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        self.layers = nn.ModuleList(
            nn.Linear(*pair) for pair in sizes.layers("x", config.hidden, config.num_layers)
        )

    def forward(self, batch: Batch) -> Tensor:
        x = batch.node("x")
        for depth, layer in enumerate(self.layers):
            x = layer(batch.dropout(x.relu() if depth else x, self.config.dropout))
        return x
