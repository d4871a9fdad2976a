"""NodeFormer (Wu et al., 2022)."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from tagray.layers.block import Block
from tagray.models.gnn import LayersConfig
from tagray.training.batch import Batch
from tagray.training.method import Method, StopOn, cross_entropy
from tagray.training.tensors import Sizes

_TINY = 1e-6


class NodeFormer(Method):
    """Every node attends to every other, in time and memory that are linear in their number.

    The edges enter twice: as a relational bias, and as a loss that raises the attention along
    them. Departure: the bias for k hops is the k-th power of the normalised adjacency.
    """

    class Config(LayersConfig):
        batch_size: None = None
        lr: PositiveFloat = 0.005
        weight_decay: NonNegativeFloat = 5e-3
        epochs: PositiveInt = 500
        patience: PositiveInt = 50
        stop_on: StopOn = "accuracy"
        hidden: PositiveInt = 32
        heads: PositiveInt = 4
        random_features: PositiveInt = 30
        temperature: PositiveFloat = 0.25
        gumbel_samples: NonNegativeInt = 10
        bias_hops: NonNegativeInt = 2
        edge_loss: NonNegativeFloat = 1.0

    grid = {"lr": [0.001, 0.005], "edge_loss": [0.1, 1.0]}
    sparse_input = True
    hops = 1

    def __init__(self, config: Config, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        hidden = config.hidden
        self.first, self.last = (nn.Linear(*pair) for pair in sizes.layers("x", hidden, 2))
        self.layers = nn.ModuleList(NodeFormerLayer(config) for _ in range(config.num_layers))
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in range(config.num_layers + 1))

    def logits_and_edge_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        p, losses = self.config.dropout, []
        x = batch.dropout(F.elu(self.norms[0](self.first(batch.dropout(batch.node("x"), p)))), p)
        for layer, norm in zip(self.layers, self.norms[1:], strict=True):
            heard, loss = layer(x, batch.blocks[0])
            x = batch.dropout(norm(x + heard), p)
            losses.append(loss)
        return self.last(x), torch.stack(losses).mean()

    def forward(self, batch: Batch) -> Tensor:
        return self.logits_and_edge_loss(batch)[0]

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        logits, edge_loss = self.logits_and_edge_loss(batch)
        fit = cross_entropy(logits, labels, self.config.label_smoothing)
        return fit + self.config.edge_loss * edge_loss


class NodeFormerLayer(nn.Module):
    def __init__(self, config: NodeFormer.Config) -> None:
        super().__init__()
        self.config, hidden = config, config.hidden
        self.qkv = nn.Linear(hidden, 3 * config.heads * hidden)
        self.out = nn.Linear(config.heads * hidden, hidden)
        self.hop_bias = nn.Parameter(torch.full((config.bias_hops, config.heads, 1), 0.1))
        self.directions = nn.Buffer(torch.randn(hidden, config.random_features))

    def forward(self, x: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        """The nodes' new states, and the edge loss."""
        config = self.config
        q, k, v = self.qkv(x).unflatten(1, (3, config.heads, -1)).unbind(1)
        scale = (config.temperature * config.hidden**0.5) ** -0.5
        q, k = random_features(scale * q, scale * k, self.directions)
        weights = k.new_ones(*k.shape[:2], 1)
        if self.training and config.gumbel_samples:
            # exp(g / τ) for Gumbel noise g. The softmax over nodes only keeps it in range.
            noise = k.new_empty(*k.shape[:2], config.gumbel_samples).exponential_().clamp(min=1e-9)
            weights = (-noise.log() / config.temperature).softmax(0)
        heard, near = linear_attention(q, k, v, weights), v
        scale_of = block.degree.clamp(min=1).rsqrt()[:, None]
        for bias in self.hop_bias:
            near = (scale_of * block.sum_neighbours(scale_of * near.flatten(1))).view_as(v)
            heard = heard + bias.sigmoid() * near
        return self.out(heard.flatten(1)), self._edge_loss(q, k, block)

    def _edge_loss(self, q: Tensor, k: Tensor, block: Block) -> Tensor:
        if not self.training:
            return q.new_zeros(())
        q = q / (q * k.sum(0)).sum(-1, keepdim=True)
        attention = (q.index_select(0, block.target) * k.index_select(0, block.source)).sum(-1)
        weighted = attention.log().mean(1) / block.degree[block.target]
        return -weighted.sum() / max(len(weighted), 1)


def random_features(q: Tensor, k: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Positive features [nodes, heads, m] whose products estimate exp(q · k).

    That holds up to a factor per query, which attention divides out (Choromanski et al., 2021).
    """
    q, k = q @ directions, k @ directions - k.square().sum(-1, keepdim=True) / 2
    q, k = q - q.detach().amax(-1, keepdim=True), k - k.detach().amax((0, 2), keepdim=True)
    return q.exp() + _TINY, k.exp() + _TINY


def linear_attention(q: Tensor, k: Tensor, v: Tensor, weights: Tensor) -> Tensor:
    """Σ_u (q · k_u) w_u v_u / Σ_u (q · k_u) w_u, averaged over weights [nodes, heads, samples]."""
    keys = weights[..., None] * k[:, :, None]
    shares = q[:, :, None] / torch.einsum("nhm,hsm->nhs", q, keys.sum(0))[..., None]
    summary = torch.einsum("nhsm,nhd->hsmd", keys, v)
    return torch.einsum("nhsm,hsmd->nhd", shares, summary) / weights.size(-1)
