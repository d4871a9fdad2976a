"""Stages that read texts with a language model or its tokenizer."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from itertools import batched

import numpy as np

from tagray.data.graph import TextGraph
from tagray.hashing import digest, fields_of
from tagray.lm.checkpoint import Checkpoint
from tagray.lm.encode import Encode
from tagray.store.cache import Stage, StageCache, StageFolder
from tagray.store.shards import Item, Shard, Task, shard_size

_TEXTS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class ModelStage(Stage):
    """Applies a task to items. Only those that no earlier graph or study held cost anything."""

    sharded = True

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
        return cache.shards.missing(self.task, self.items(cache), shard_size(on_gpu))

    @property
    def shard_keys(self) -> list[str]:
        return list(self.task.outputs().values())

    def shard_seconds(self, cache: StageCache) -> float:
        items = self.items(cache)
        return max(cache.shards.seconds(key, items) for key in self.shard_keys)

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
class ClassStates(ModelStage):
    """The outputs of `Encode`, a row for each class's text."""

    title = "class states"

    task: Encode
    texts: tuple[str, ...]

    def items(self, cache: StageCache) -> list[Item]:
        return [(text,) for text in self.texts]


@dataclass(frozen=True, eq=False)
class EdgeStates(ModelStage):
    """The outputs of `Encode`, a row per relation, then a spare row for padding to point at."""

    title = "edge states"

    task: Encode
    relations: Stage

    def items(self, cache: StageCache) -> list[Item]:
        return [(text,) for text in [*cache[self.relations].read_texts(), ""]]


@dataclass(frozen=True, eq=False)
class Tokens(Stage):
    """Node v's token ids are ids[offsets[v]:offsets[v + 1]], and there is at least one."""

    title = "tokens"

    lm: Checkpoint
    source: TextGraph | Stage
    """The graph, or a stage with a text per node."""
    max_tokens: int
    special: bool = True
    """Whether they are a whole input, with the model's opening and closing tokens."""

    @property
    def checkpoint(self) -> Checkpoint:
        return self.lm

    def write(self, out: StageFolder, cache: StageCache) -> None:
        from tagray.lm.frozen import load

        lm, source = load(self.lm), self.source
        texts = cache[source].read_texts() if isinstance(source, Stage) else source.texts
        rows = [
            np.array(row or [lm.pad_id], dtype=np.int32)
            for part in batched(texts, _TEXTS_AT_ONCE, strict=False)
            for row in lm.tokenize(part, self.max_tokens, self.special)
        ]
        out["offsets"], out["ids"] = np.cumsum([0, *map(len, rows)]), np.concatenate(rows)
