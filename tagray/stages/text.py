"""Stages that run a language model over nodes and edges."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tagray.data.graph import TextGraph
from tagray.hashing import digest, fields_of
from tagray.lm.checkpoint import Checkpoint
from tagray.lm.encode import Encode
from tagray.lm.generate import Generate
from tagray.stages.adjacency import Adjacency
from tagray.store.cache import Stage, StageCache, StageFolder
from tagray.store.shards import Item, Shard, Task


@dataclass(frozen=True, eq=False)
class ModelStage(Stage):
    """Applies a task to items. Only those that no earlier graph or study held cost anything."""

    task: Task

    @cached_property
    def key(self) -> str:
        # The outputs' keys hold the task's version, which its fields do not.
        return digest(type(self).__name__, self.version, fields_of(self), self.task.outputs())

    @abstractmethod
    def items(self, cache: StageCache) -> list[Item]: ...

    @property
    def checkpoint(self) -> Checkpoint:
        return self.task.lm

    def shards(self, cache: StageCache, on_gpu: bool) -> list[Shard]:
        # Large enough to fill the device's batches, and small enough that a crash loses little.
        return cache.shards.missing(self.task, self.items(cache), 512 if on_gpu else 64)

    def write(self, out: StageFolder, cache: StageCache) -> None:
        items = self.items(cache)
        for name, key in self.task.outputs().items():
            gathered = None
            for positions, rows in cache.shards.read(key, items):
                if gathered is None:
                    gathered = out.allocate(name, (len(items), *rows.shape[1:]), rows.dtype)
                gathered[positions] = rows


@dataclass(frozen=True, eq=False)
class NodeStates(ModelStage):
    """The outputs of `Encode`, a row per node."""

    title = "node states"

    task: Encode
    graph: TextGraph

    def items(self, cache: StageCache) -> list[Item]:
        return [(text,) for text in self.graph.texts]


@dataclass(frozen=True, eq=False)
class Relations(ModelStage):
    """What a model writes about each edge that the adjacency keeps."""

    title = "relations"

    task: Generate
    adjacency: Adjacency

    def items(self, cache: StageCache) -> list[Item]:
        graph = self.adjacency.graph
        edges = graph.edges[cache[self.adjacency]["kept"]].tolist()
        # Ordered by text, so that a pair is the same item however its nodes are numbered.
        return [tuple(sorted((graph.texts[u], graph.texts[v]))) for u, v in edges]

    def write(self, out: StageFolder, cache: StageCache) -> None:
        items = self.items(cache)
        texts = np.empty(len(items), dtype=object)
        for positions, rows in cache.shards.read(self.task.outputs()["text"], items):
            texts[positions] = rows.tolist()
        out.write_texts(texts.tolist())


@dataclass(frozen=True, eq=False)
class GivenRelations(Stage):
    """The dataset's own text for each edge that the adjacency keeps."""

    title = "given relations"

    adjacency: Adjacency

    def write(self, out: StageFolder, cache: StageCache) -> None:
        texts = self.adjacency.graph.edge_texts or []
        out.write_texts([texts[edge] for edge in cache[self.adjacency]["kept"]])


@dataclass(frozen=True, eq=False)
class EdgeStates(ModelStage):
    """The outputs of `Encode`, a row per relation, then a spare row for padding to point at."""

    title = "edge states"

    task: Encode
    relations: Relations | GivenRelations

    def items(self, cache: StageCache) -> list[Item]:
        return [(text,) for text in [*cache[self.relations].read_texts(), ""]]
