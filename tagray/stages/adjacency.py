"""Who hears from whom."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from tagray.data.graph import TextGraph
from tagray.hashing import hash_each
from tagray.store.cache import Stage, StageCache, StageFolder


@dataclass(frozen=True, eq=False)
class Adjacency(Stage):
    """Each node's neighbours, at most `fanout` of them. An arc is one direction of an edge.

    offsets     [nodes + 1]  node v's arcs are offsets[v]:offsets[v + 1]
    neighbours  [arcs]       the node that an arc comes from
    arc_edges   [arcs]       an arc's position in `kept`
    kept        [edges]      the graph's edges that kept an arc

    Edges are ranked by a hash of their ends' ids. So both ends tend to keep the same edges, and
    the choice survives reordering the files or adding nodes elsewhere.
    """

    title = "adjacency"

    graph: TextGraph
    fanout: int | None = None

    def write(self, out: StageFolder, cache: StageCache) -> None:
        low, high = self.graph.edges.T
        source, target = np.concatenate([low, high]), np.concatenate([high, low])
        hashes = hash_each(self.graph.ids) | np.uint64(1)
        order = np.lexsort((hashes[source] * hashes[target], target))
        degree = np.bincount(target, minlength=self.graph.num_nodes)
        if self.fanout is not None:
            rank = np.arange(len(order)) - np.repeat(degree.cumsum() - degree, degree)
            order, degree = order[rank < self.fanout], degree.clip(max=self.fanout)
        out["offsets"] = np.concatenate([[0], degree.cumsum()])
        out["neighbours"] = source[order]
        out["kept"], out["arc_edges"] = np.unique(order % max(len(low), 1), return_inverse=True)


def adjacency_matrix(arcs: StageFolder) -> sparse.csr_array:
    """From an `Adjacency`: row v is 1 at the nodes that v hears from."""
    offsets, neighbours = np.array(arcs["offsets"]), np.array(arcs["neighbours"])
    ones, size = np.ones(len(neighbours), dtype=np.float32), len(offsets) - 1
    return sparse.csr_array((ones, neighbours, offsets), shape=(size, size))
