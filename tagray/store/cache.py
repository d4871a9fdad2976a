"""Stages, the work that runs share, and the cache that holds each under the hash of its inputs."""

import json
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from tagray.console import progress_bar
from tagray.files import atomic, is_whole, refresh
from tagray.hashing import digest, fields_of
from tagray.lm.checkpoint import Checkpoint
from tagray.store.shards import Shard, ShardStore
from tagray.store.upkeep import TITLE, mark_used


@dataclass(frozen=True)
class StageFolder:
    """A stage's results: arrays, which are read by memory map, and lists of texts."""

    path: Path

    def __getitem__(self, name: str) -> np.ndarray:
        return np.load(self.path / f"{name}.npy", mmap_mode="c")

    def __setitem__(self, name: str, array: np.ndarray) -> None:
        np.save(self.path / f"{name}.npy", array)

    def __contains__(self, name: str) -> bool:
        return (self.path / f"{name}.npy").exists()

    def allocate(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """An array to fill in place, for results that may not fit in memory."""
        array = np.lib.format.open_memmap(path := self.path / f"{name}.npy", "w+", dtype, shape)
        with path.open("r+b") as file:  # A full disk would otherwise kill the process, by SIGBUS.
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
        return array

    def arrays(self) -> dict[str, np.ndarray]:
        return {path.stem: self[path.stem] for path in sorted(self.path.glob("*.npy"))}

    def read_texts(self) -> list[str]:
        return json.loads((self.path / "texts.json").read_bytes())

    def write_texts(self, texts: list[str]) -> None:
        (self.path / "texts.json").write_text(json.dumps(texts))

    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.path.iterdir())


@dataclass(frozen=True, eq=False)
class Stage(ABC):
    """A frozen dataclass whose fields are everything that affects its result."""

    title: ClassVar[str]
    version: ClassVar[int] = 1
    """Raise it whenever the same fields come to give another result."""
    trains: ClassVar[bool] = False
    """Whether `write` needs a worker's device. Other stages only rearrange what is stored."""
    sharded: ClassVar[bool] = False
    """Whether only its shards use its language model."""

    @cached_property
    def key(self) -> str:
        return digest(type(self).__name__, self.version, fields_of(self))

    @property
    def dependencies(self) -> list[Stage]:
        return [value for value in fields_of(self).values() if isinstance(value, Stage)]

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The language model that building this stage may load."""
        return None

    @property
    def sees_labels(self) -> bool:
        return False

    def check(self) -> None:  # noqa: B027
        """Refuse, while the study is planned, what could not be built."""

    def shards(self, cache: StageCache, on_gpu: bool) -> list[Shard]:
        """Work that can be spread over workers, and must be done before `write`."""
        return []

    @property
    def shard_keys(self) -> list[str]:
        return []

    def shard_seconds(self, cache: StageCache) -> float:
        return 0

    @abstractmethod
    def write(self, out: StageFolder, cache: StageCache) -> None:
        """Compute the result from the dependencies, which `cache[stage]` opens."""


def in_build_order(
    stages: Iterable[Stage], stop_at: Callable[[Stage], bool] = lambda stage: False
) -> list[Stage]:
    """The stages and all that they depend on, each once, dependencies first."""
    ordered: dict[str, Stage] = {}

    def visit(stage: Stage) -> None:
        if stage.key not in ordered:
            for dependency in () if stop_at(stage) else stage.dependencies:
                visit(dependency)
            ordered[stage.key] = stage

    for stage in stages:
        visit(stage)
    return list(ordered.values())


@dataclass(frozen=True)
class StageCache:
    root: Path

    @property
    def shards(self) -> ShardStore:
        return ShardStore(self.root / "shards")

    def __getitem__(self, stage: Stage) -> StageFolder:
        refresh(self.root / "stages")
        return StageFolder(self.root / "stages" / stage.key)

    def checkpoint_file(self, stage: Stage) -> Path:
        return self.root / "checkpoints" / f"{stage.key}.safetensors"

    def missing(self, stages: Iterable[Stage]) -> list[Stage]:
        """What must still be built for `stages`, in order. A damaged stage is built again."""
        return [stage for stage in in_build_order(stages) if not self.has(stage)]

    def has(self, stage: Stage) -> bool:
        """Asking marks it as used, with the model's results behind it."""
        for path in (folder := self[stage].path, self.checkpoint_file(stage)):
            mark_used(path)
        for key in stage.shard_keys:
            mark_used(self.shards.root / key)
        return is_whole(folder)

    def write(self, stage: Stage) -> None:
        with atomic(self[stage].path) as scratch:
            scratch.mkdir()
            started = time.perf_counter()
            stage.write(StageFolder(scratch), self)
            seconds = time.perf_counter() - started + stage.shard_seconds(self)
            (scratch / "seconds.txt").write_text(str(seconds))
            (scratch / TITLE).write_text(stage.title)
        self.checkpoint_file(stage).unlink(missing_ok=True)

    def model_seconds(self, stages: Iterable[Stage]) -> float | None:
        """What it took to build those of the stages, and of all behind them, that run a model."""
        own = [stage for stage in in_build_order(stages) if stage.trains or stage.sharded]
        try:
            return sum(float((self[stage].path / "seconds.txt").read_text()) for stage in own)
        except FileNotFoundError:
            return None

    def build(self, stages: Iterable[Stage], on_gpu: bool = False) -> None:
        """Build what is missing in this process. A sweep spreads the same steps over Ray."""
        for stage in self.missing(stages):
            shards = stage.shards(self, on_gpu)
            if stage.checkpoint and (shards or not stage.sharded):
                stage.checkpoint.fetch()
            with progress_bar(stage.title, sum(map(len, shards))) as advance:
                for shard in shards:
                    shard()
                    advance(len(shard))
            self.write(stage)
