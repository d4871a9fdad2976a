"""Language-model results, kept per text or pair of texts so that none is computed twice."""

import time
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tagray.files import atomic, write_bytes
from tagray.hashing import digest, hash_each
from tagray.lm.checkpoint import Checkpoint
from tagray.store.upkeep import TITLE

Item = tuple[str, ...]


class Task(Protocol):
    """Work that a model does on each item, independently of the others."""

    @property
    def lm(self) -> Checkpoint: ...

    def outputs(self) -> dict[str, str]:
        """The cache key of each named output."""

    def __call__(self, items: Sequence[Item]) -> Mapping[str, Any]:
        """Each named output, with a row per item."""


@dataclass(frozen=True)
class Shard:
    """The unit of work and of resuming. Calling it computes and stores its items."""

    store: ShardStore
    task: Task
    items: list[Item]

    def __len__(self) -> int:
        return len(self.items)

    def __call__(self) -> None:
        hashes = _hashes(self.items)
        started = time.perf_counter()
        results = self.task(self.items)
        seconds = (time.perf_counter() - started) / len(self)
        for name, key in self.task.outputs().items():
            with atomic(self.store.root / key / f"{digest(hashes)}.npz") as scratch:
                np.savez(scratch, items=hashes, rows=np.asarray(results[name]), seconds=seconds)
            if not (title := self.store.root / key / TITLE).exists():
                write_bytes(title, f"{self.task.lm.label}: {name}".encode())


@dataclass(frozen=True)
class ShardStore:
    root: Path

    def missing(self, task: Task, items: Sequence[Item], size: int) -> list[Shard]:
        """Shards of `size` for the items not yet held.

        They are cut from one order, longest first, so a restart forms the very shards that were
        left. That matters in 16 bits, where a result depends a little on its batch.
        """
        hashes, first = np.unique(_hashes(items), return_index=True)
        held = np.ones(len(hashes), dtype=bool)
        for key in task.outputs().values():
            stored = [stored for stored, _ in self._shards(key, rows_of=hashes[:0])]
            held &= np.isin(hashes, np.concatenate([hashes[:0], *stored]))
        absent = (items[i] for i in first[~held].tolist())
        wanted = sorted(absent, key=lambda item: -sum(map(len, item)))
        return [Shard(self, task, list(part)) for part in batched(wanted, size, strict=False)]

    def read(self, key: str, items: Sequence[Item]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (positions in `items`, their rows), a shard at a time, until all are covered."""
        hashes = _hashes(items)
        order = np.argsort(hashes)
        ordered = hashes[order]
        waiting = np.ones(len(items), dtype=bool)
        for stored, rows in self._shards(key, rows_of=ordered):
            if rows is None:
                continue
            # An item may stand at several positions, such as two nodes with one text.
            starts, ends = (np.searchsorted(ordered, stored, side) for side in ("left", "right"))
            positions = np.concatenate([order[a:b] for a, b in zip(starts, ends, strict=True)])
            sources = np.repeat(np.arange(len(stored)), ends - starts)
            new = waiting[positions]
            waiting[positions] = False
            yield positions[new], rows[sources[new]]
        if waiting.any():
            raise OSError(f"Shards in {self.root / key} were lost or damaged. Start again.")

    def seconds(self, key: str, items: Sequence[Item]) -> float:
        """What these items took to compute, each at the mean rate of its shard."""
        waiting, total = set(_hashes(items).tolist()), 0.0
        for path in self._paths(key):
            with np.load(path) as shard:
                found = waiting.intersection(shard["items"].tolist())
                total += len(found) * float(shard.get("seconds", 0))
            waiting -= found
        return total

    def _paths(self, key: str) -> list[Path]:
        """Oldest first, so that an item which was computed again keeps its first result."""
        return sorted((self.root / key).glob("*.npz"), key=lambda p: (p.stat().st_mtime_ns, p))

    def _shards(self, key: str, rows_of: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
        """Each shard's items, and its rows if it holds any of the sorted hashes `rows_of`."""
        for path in self._paths(key):
            try:
                with np.load(path) as shard:
                    stored = shard["items"]
                    wanted = rows_of.searchsorted(stored, "right") > rows_of.searchsorted(stored)
                    content = stored, shard["rows"] if wanted.any() else None
            except zipfile.BadZipFile, EOFError, ValueError:
                path.unlink(missing_ok=True)
            else:
                yield content


def shard_size(on_gpu: bool) -> int:
    """Large enough to fill the device's batches, and small enough that a crash loses little."""
    return 1024 if on_gpu else 64


def _hashes(items: Sequence[Item]) -> np.ndarray:
    return hash_each("".join(f"{len(text)}:{text}" for text in item) for item in items)
