"""Training labels as features."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from tagray.data.graph import TextGraph
from tagray.hashing import hash_each
from tagray.stages.adjacency import Adjacency, adjacency_matrix
from tagray.stages.fitted import Fitted
from tagray.store.cache import Stage, StageCache, StageFolder

_FOLDS = 10


@dataclass(frozen=True, eq=False)
class KnownLabels(Fitted):
    """A run's training labels, by id and text, so that another graph's nodes get none."""

    title = "training labels"
    sees_labels = True

    graph: TextGraph
    nodes: np.ndarray
    labels: np.ndarray

    def write(self, out: StageFolder, cache: StageCache) -> None:
        out["nodes"], out["labels"] = _identities(self.graph)[self.nodes], self.labels


@dataclass(frozen=True, eq=False)
class PropagatedLabels(Stage):
    """x [nodes, hops * classes]: each class's share of the labels at the ends of 1, 2, ... steps.

    A walk may return to its start. So a training node's row is computed without its own tenth of
    the labels, and a method must not pass these rows on to neighbours.
    """

    title = "propagated labels"

    adjacency: Adjacency
    known: Stage
    hops: int

    def write(self, out: StageFolder, cache: StageCache) -> None:
        graph, known = self.adjacency.graph, cache[self.known]
        linked = adjacency_matrix(cache[self.adjacency])
        step = sparse.csr_array(linked / linked.sum(axis=1).clip(min=1)[:, None], dtype=np.float32)
        _, nodes, places = np.intersect1d(_identities(graph), known["nodes"], return_indices=True)
        labels, folds = known["labels"][places], known["nodes"][places] % _FOLDS
        # Keeps a row small where walks meet far fewer labels than usual.
        doubt = 0.5 * max(len(nodes), 1) / graph.num_nodes

        def shares(used: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
            mass, found = np.zeros((graph.num_nodes, len(graph.classes)), np.float32), []
            mass[nodes[used], labels[used]] = 1
            for _ in range(self.hops):
                mass = step @ mass
                found.append(mass[rows] / (mass[rows].sum(axis=1, keepdims=True) + doubt))
            return np.concatenate(found, axis=1)

        x = shares(folds >= 0, slice(None))
        for fold in np.unique(folds):
            x[nodes[folds == fold]] = shares(folds != fold, nodes[folds == fold])
        out["x"] = x


def _identities(graph: TextGraph) -> np.ndarray:
    return hash_each(f"{node}\0{text}" for node, text in zip(graph.ids, graph.texts, strict=True))
