"""Dense vectors, brought to a common scale."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tagray.data.graph import TextGraph
from tagray.stages.fitted import Fitted
from tagray.store.cache import Stage, StageCache, StageFolder

_CHUNK_VALUES = 1 << 22


@dataclass(frozen=True, eq=False)
class GivenVectors(Stage):
    """Node vectors that came with the dataset or from a file."""

    title = "given vectors"

    graph: TextGraph

    def write(self, out: StageFolder, cache: StageCache) -> None:
        out["x"] = np.asarray(self.graph.features)


@dataclass(frozen=True, eq=False)
class Scaler(Fitted):
    """The mean and the standard deviation of each column of one of a stage's arrays."""

    title = "scaler"

    source: Stage
    array: str

    def write(self, out: StageFolder, cache: StageCache) -> None:
        x = cache[self.source][self.array]
        x = x.reshape(-1, x.shape[-1])
        mean = sum(x[rows].sum(axis=0, dtype=np.float64) for rows in _chunks(x)) / len(x)
        variance = sum(np.square(x[rows] - mean).sum(axis=0) for rows in _chunks(x)) / len(x)
        out["mean"] = np.asarray(mean, dtype=np.float32)
        out["std"] = np.where(variance > 1e-12, np.sqrt(variance), 1).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Scaled(Stage):
    """Standardised columns, then rows of length 1, like those of TF-IDF.

    A language model's states share a large mean, and a few of their columns dwarf the rest.
    """

    title = "scaled vectors"

    source: Stage
    array: str
    scaler: Stage

    def write(self, out: StageFolder, cache: StageCache) -> None:
        x, scaler = cache[self.source][self.array], cache[self.scaler]
        scaled = out.allocate("x", x.shape, np.float32)
        for rows in _chunks(x):
            standard = (x[rows] - scaler["mean"]) / scaler["std"]
            scaled[rows] = standard / np.linalg.norm(standard, axis=1, keepdims=True).clip(1e-6)


@dataclass(frozen=True, eq=False)
class PrincipalAxes(Stage):
    """The `count` directions in which scaled vectors vary most, as the start of a named weight."""

    title = "principal axes"

    source: Stage
    count: int
    weight: str

    def write(self, out: StageFolder, cache: StageCache) -> None:
        x = cache[self.source]["x"]
        scatter = sum((x[rows].T @ x[rows]).astype(np.float64) for rows in _chunks(x))
        axes = np.linalg.eigh(scatter).eigenvectors.T[::-1][: self.count]
        # An eigenvector's sign depends on the library, so it is fixed here.
        axes = axes * np.sign(np.take_along_axis(axes, np.abs(axes).argmax(1, keepdims=True), 1))
        out[self.weight] = np.pad(axes, [(0, self.count - len(axes)), (0, 0)]).astype(np.float32)


def _chunks(x: np.ndarray) -> Iterator[slice]:
    step = max(1, _CHUNK_VALUES // x.shape[1])
    return (slice(start, start + step) for start in range(0, len(x), step))
