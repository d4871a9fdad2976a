"""Node vectors that follow from the edges."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from tagray.stages.adjacency import Adjacency, adjacency_matrix
from tagray.store.cache import Stage, StageCache, StageFolder

_DAMPING, _PAGERANK_STEPS = 0.85, 100


@dataclass(frozen=True, eq=False)
class Topology(Stage):
    """log(1 + x) of the degree, the neighbours' least, greatest and mean degree and its standard
    deviation, and PageRank times the number of nodes. None depends on the graph's size."""

    title = "topology"

    adjacency: Adjacency

    def write(self, out: StageFolder, cache: StageCache) -> None:
        linked = adjacency_matrix(cache[self.adjacency]).astype(np.float64)
        degree = linked.sum(axis=1)
        share = 1 / degree.clip(min=1)
        mean = linked @ degree * share
        spread = np.sqrt((linked @ degree**2 * share - mean**2).clip(min=0))
        of_neighbours = sparse.csr_array(linked * degree)
        least, most = (
            f(axis=1, explicit=True).toarray() for f in (of_neighbours.min, of_neighbours.max)
        )
        rank = np.ones(len(degree))
        for _ in range(_PAGERANK_STEPS):
            followed = _DAMPING * (linked @ (rank * share))
            rank = followed + 1 - followed.mean()
        columns = [degree, least, most, mean, spread, rank]
        out["x"] = np.log1p(np.stack(columns, axis=1)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Hops(Stage):
    """x [nodes, hops + 1, width]: the vectors, then each one's neighbours' mean of the last."""

    title = "propagated vectors"

    adjacency: Adjacency
    source: Stage
    hops: int

    def write(self, out: StageFolder, cache: StageCache) -> None:
        linked, x = adjacency_matrix(cache[self.adjacency]), node_matrix(cache[self.source])
        share = 1 / linked.sum(axis=1).clip(min=1)[:, None]
        propagated = out.allocate("x", (x.shape[0], self.hops + 1, x.shape[1]), np.float32)
        propagated[:, 0] = x if isinstance(x, np.ndarray) else x.toarray()
        for hop in range(self.hops):
            propagated[:, hop + 1] = linked @ propagated[:, hop] * share


def node_matrix(folder: StageFolder) -> np.ndarray | sparse.csr_array:
    """A stage of node vectors, dense or sparse."""
    if "x" in folder:
        return folder["x"]
    parts = folder["values"], folder["columns"], folder["offsets"]
    return sparse.csr_array(parts, shape=(len(parts[2]) - 1, int(folder["width"][0])))
