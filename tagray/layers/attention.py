"""Multi-head attention (Vaswani et al., 2017). torch's own falls off its fast path under vmap."""

from torch import Tensor, nn


class Attention(nn.Module):
    """queries [n, width] over memory [m, width], which gives both the keys and the values."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, queries: Tensor, memory: Tensor) -> Tensor:
        q, k, v = (
            x.unflatten(1, (self.heads, -1)).transpose(0, 1)
            for x in (self.query(queries), self.key(memory), self.value(memory))
        )
        # Memory before queries, since a softmax over a short last axis is slow.
        weights = (k @ q.mT / q.size(-1) ** 0.5).softmax(1)
        return self.out((weights.mT @ v).transpose(0, 1).flatten(1))
