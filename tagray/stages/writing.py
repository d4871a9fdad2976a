"""Stages whose result is a text for each edge or node, written by a model or given."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tagray.console import console
from tagray.data.graph import TextGraph
from tagray.lm.endpoint import Ask
from tagray.lm.generate import Generate
from tagray.stages.adjacency import Adjacency
from tagray.stages.text import ModelStage
from tagray.store.answers import Answers
from tagray.store.cache import Stage, StageCache, StageFolder
from tagray.store.shards import Item, Shard


@dataclass(frozen=True, eq=False)
class Writing(ModelStage):
    """A local model's answers come in shards. An endpoint is asked when the stage is written."""

    task: Any

    @property
    def checkpoint(self) -> Any:
        return None if isinstance(self.task, Ask) else self.task.lm

    def shards(self, cache: StageCache, on_gpu: bool) -> list[Shard]:
        return [] if isinstance(self.task, Ask) else super().shards(cache, on_gpu)

    def answers(self, cache: StageCache) -> Answers:
        return Answers(cache.root / "answers", self.task)

    def write(self, out: StageFolder, cache: StageCache) -> None:
        items = self.items(cache)
        if isinstance(self.task, Ask):
            texts = self.answers(cache).to(items, self.title)
        else:
            gathered = np.empty(len(items), dtype=object)
            for positions, rows in cache.shards.read(self.task.outputs()["text"], items):
                gathered[positions] = rows.tolist()
            texts = gathered.tolist()
        if empty := texts.count(""):
            console.print(
                f"{self.title}: {empty:,} of {len(texts):,} were empty or refused.", style="yellow"
            )
        out.write_texts(texts)

    def subjects(self, cache: StageCache) -> tuple[TextGraph, pd.DataFrame]:
        """The graph, and the ids of what each text is about."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Relations(Writing):
    """What a model writes about each edge that the adjacency keeps."""

    title = "relations"

    task: Generate | Ask
    adjacency: Adjacency

    def items(self, cache: StageCache) -> list[Item]:
        texts = self.adjacency.graph.texts
        # Ordered by text, so that a pair is the same item however its nodes are numbered.
        return [tuple(sorted((texts[u], texts[v]))) for u, v in self._edges(cache).tolist()]

    def subjects(self, cache: StageCache) -> tuple[TextGraph, pd.DataFrame]:
        graph = self.adjacency.graph
        ends = np.array(graph.ids, dtype=object)[self._edges(cache)]
        return graph, pd.DataFrame(ends, columns=["source", "target"])

    def _edges(self, cache: StageCache) -> np.ndarray:
        return self.adjacency.graph.edges[cache[self.adjacency]["kept"]]


@dataclass(frozen=True, eq=False)
class Explanations(Writing):
    """What a model writes about each node."""

    title = "explanations"

    task: Generate | Ask
    graph: TextGraph

    def items(self, cache: StageCache) -> list[Item]:
        return [(text,) for text in self.graph.texts]

    def subjects(self, cache: StageCache) -> tuple[TextGraph, pd.DataFrame]:
        return self.graph, pd.DataFrame({"id": self.graph.ids})


@dataclass(frozen=True, eq=False)
class GivenRelations(Stage):
    """The dataset's own text for each edge that the adjacency keeps."""

    title = "given relations"

    adjacency: Adjacency

    def write(self, out: StageFolder, cache: StageCache) -> None:
        texts = self.adjacency.graph.edge_texts or []
        out.write_texts([texts[edge] for edge in cache[self.adjacency]["kept"]])


def literal(text: str) -> str:
    """Users' words for a request, in which braces would otherwise mark slots."""
    return text.replace("{", "{{").replace("}", "}}")
