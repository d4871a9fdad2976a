"""A fixed neighbourhood around each node: a subgraph, or a tree."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from tagray.hashing import hash_each
from tagray.stages.adjacency import Adjacency, adjacency_matrix
from tagray.store.cache import Stage, StageCache, StageFolder

_PAIRS_AT_ONCE = 1 << 22


@dataclass(frozen=True, eq=False)
class Subgraphs(Stage):
    """Each root's other members, and all arcs among the root and them.

    member_offsets, members        root v's are members[member_offsets[v]:member_offsets[v + 1]]
    arc_offsets, source, target    likewise. An end is 0 for the root, or k for its k-th member.
    """

    title = "subgraphs"

    adjacency: Adjacency
    """Uncapped."""

    @abstractmethod
    def members(self, cache: StageCache) -> sparse.csr_array:
        """[roots, nodes], non-zero for members, with or without the root."""

    def write(self, out: StageFolder, cache: StageCache) -> None:
        chosen = sparse.csr_array(self.members(cache), dtype=bool)
        chosen = chosen > sparse.eye_array(chosen.shape[0], dtype=bool, format="csr")
        chosen.sort_indices()
        offsets, members = chosen.indptr.astype(np.int64), chosen.indices.astype(np.int64)
        linked = adjacency_matrix(cache[self.adjacency])
        linked.sort_indices()
        sizes, found = np.diff(offsets), [np.empty((3, 0), dtype=np.int64)]
        # Subgraphs of one size are looked up together, as tables of all their pairs.
        for size in np.unique(sizes[sizes > 0]):
            alike = np.flatnonzero(sizes == size)
            low, high = np.triu_indices(size + 1, 1)
            for roots in np.array_split(alike, len(alike) * len(low) // _PAIRS_AT_ONCE + 1):
                table = np.c_[roots, members[offsets[roots, None] + np.arange(size)]]
                is_edge = linked[table[:, low].ravel(), table[:, high].ravel()]
                row, pair = np.divmod(np.flatnonzero(is_edge), len(low))
                found += [np.stack([roots[row], low[pair], high[pair]])]
                found += [found[-1][[0, 2, 1]]]
        arcs = np.concatenate(found, axis=1)
        root, out["source"], out["target"] = arcs[:, np.argsort(arcs[0], kind="stable")]
        out["arc_offsets"] = root.searchsorted(np.arange(len(offsets)))
        out["member_offsets"], out["members"] = offsets, members


@dataclass(frozen=True, eq=False)
class EgoGraphs(Subgraphs):
    """The nodes within `hops` of the root, along the arcs that `capped` keeps."""

    capped: Adjacency
    hops: int

    def members(self, cache: StageCache) -> sparse.csr_array:
        reached = step = adjacency_matrix(cache[self.capped])
        for _ in range(self.hops - 1):
            reached = reached + reached @ step
        return reached


@dataclass(frozen=True, eq=False)
class WalkGraphs(Subgraphs):
    """The nodes on one random walk, which before each step may start again from the root.

    The walk is seeded by the root's id, so it survives reordering the files.
    """

    steps: int
    restart: float

    def members(self, cache: StageCache) -> sparse.csr_array:
        arcs, ids = cache[self.adjacency], self.adjacency.graph.ids
        degree = np.diff(arcs["offsets"])
        roots = np.flatnonzero(degree)
        state, at, visited = hash_each((ids[root] for root in roots), "walk"), roots, []
        for _ in range(self.steps):
            # Knuth's generator, one per root. Its high bits are the good ones.
            state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            again, choice = (state >> 48) / 2**16, (state >> 24 & 0xFFFFFF).astype(np.int64)
            at = np.where(again < self.restart, roots, at)
            at = arcs["neighbours"][arcs["offsets"][at] + (choice * degree[at] >> 24)]
            visited.append(at)
        pairs = np.tile(roots, self.steps), np.concatenate(visited)
        return sparse.csr_array((np.ones(len(pairs[0])), pairs), shape=(len(ids), len(ids)))


@dataclass(frozen=True, eq=False)
class Children(Stage):
    """slots [nodes + 1, width]: a node's kept neighbours, then placeholders.

    A placeholder is the number of the last row, whose slots are all placeholders.
    """

    title = "neighbour slots"

    adjacency: Adjacency
    """Capped at the width."""

    def write(self, out: StageFolder, cache: StageCache) -> None:
        arcs, width = cache[self.adjacency], self.adjacency.fanout or 0
        degree = np.diff(arcs["offsets"])
        slots = np.full((len(degree) + 1, width), len(degree))
        slots[:-1][np.arange(width) < degree[:, None]] = arcs["neighbours"]
        out["slots"] = slots
