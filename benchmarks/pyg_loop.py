"""The loop that a PyG user writes. It imports nothing of tagray's.

As a command, it reads two CSV files and each seed's order of the nodes, makes
TF-IDF features and trains a GCN grid:

    python benchmarks/pyg_loop.py FOLDER EPOCHS SEEDS
"""

import sys
from collections.abc import Callable
from itertools import product
from statistics import mean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import GATConv, GCNConv, SAGEConv
from torch_geometric.utils import to_undirected

GRID = {"lr": [0.003, 0.01, 0.03], "weight_decay": [5e-5, 5e-4]}


class Network(nn.Module):
    def __init__(self, kind: str, width: int, classes: int, hidden: int = 64) -> None:
        super().__init__()
        self.kind, self.dropout = kind, 0.6 if kind == "gat" else 0.5
        if kind == "gcn":
            self.first = GCNConv(width, hidden, cached=True)
            self.second = GCNConv(hidden, classes, cached=True)
        elif kind == "gat":
            self.first = GATConv(width, hidden // 8, heads=8, dropout=0.6)
            self.second = GATConv(hidden, classes, dropout=0.6)
        else:
            self.first, self.second = SAGEConv(width, hidden), SAGEConv(hidden, classes)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        if self.kind == "sage":
            x = F.normalize(self.first(x, edge_index).relu())
        else:
            x = self.first(F.dropout(x, self.dropout, self.training), edge_index)
            x = F.elu(x) if self.kind == "gat" else x.relu()
        return self.second(F.dropout(x, self.dropout, self.training), edge_index)

    def optimizer(self, lr: float, weight_decay: float) -> torch.optim.Optimizer:
        last = {
            "params": self.second.parameters(),
            "weight_decay": weight_decay * (self.kind != "gcn"),
        }
        groups = [{"params": self.first.parameters()}, last]
        return torch.optim.Adam(groups, lr, weight_decay=weight_decay, fused=True)


def fit(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    logits: Callable[[Tensor], Tensor],
    labels: Tensor,
    split: tuple[Tensor, Tensor],
    epochs: int,
    batch_size: int | None = None,
    loss: Callable[[Tensor], Tensor] | None = None,
) -> float:
    """The best validation accuracy. It keeps that epoch's weights, and predicts every node."""
    (train, val), best, kept = split, -1.0, {}
    loss = loss or (lambda batch: F.cross_entropy(logits(batch), labels[batch]))
    for _ in range(epochs):
        model.train()
        for batch in train[torch.randperm(len(train))].split(batch_size or len(train)):
            optimizer.zero_grad()
            loss(batch).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            accuracy = (logits(val).argmax(1) == labels[val]).float().mean().item()
        if accuracy > best:
            best, kept = accuracy, {name: p.clone() for name, p in model.state_dict().items()}
    model.load_state_dict(kept)
    with torch.no_grad():
        logits(torch.arange(len(labels), device=labels.device)).softmax(1).cpu()
    return best


def read(folder: str) -> tuple[Tensor, ...]:
    import pandas as pd
    from sklearn.feature_extraction.text import TfidfVectorizer

    nodes, edges = (pd.read_csv(f"{folder}/{name}.csv", dtype=str) for name in ("nodes", "edges"))
    words = TfidfVectorizer(stop_words="english", max_features=5000, sublinear_tf=True)
    x = torch.tensor(words.fit_transform(nodes["text"]).toarray(), dtype=torch.float32)
    ends = [
        torch.tensor(pd.Index(nodes["id"]).get_indexer(edges[end])) for end in edges.columns[:2]
    ]
    labels, orders = nodes["label"].factorize()[0], np.load(f"{folder}/orders.npy")
    return x, to_undirected(torch.stack(ends)), torch.tensor(labels), torch.tensor(orders)


def gcn_run(data: Any, epochs: int, seed: int, ratio: float = 0.6, **settings: float) -> float:
    x, edge_index, labels, orders = data
    torch.manual_seed(seed)
    order, count = orders[seed], len(x)
    split = order[: round(ratio * count)], order[round(0.6 * count) : round(0.8 * count)]
    model = Network("gcn", x.size(1), int(labels.max()) + 1)
    optimizer = model.optimizer(**settings)
    return fit(model, optimizer, lambda nodes: model(x, edge_index)[nodes], labels, split, epochs)


if __name__ == "__main__":
    data, runs = read(sys.argv[1]), product(*GRID.values(), range(int(sys.argv[3])))
    epochs = int(sys.argv[2])
    print(mean(gcn_run(data, epochs, seed, lr=lr, weight_decay=wd) for lr, wd, seed in runs))
