"""Stages that are fitted to a graph, and so must be kept with the weights trained on them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from tagray.hashing import digest
from tagray.store.cache import Stage, StageCache, StageFolder, in_build_order
from tagray.store.runs import FittedArrays


@dataclass(frozen=True, eq=False)
class Fitted(Stage):
    """Such as a scaler. A saved model uses its own on a new graph, and fits no other."""

    role: str = field(compare=False)
    """Its name among the saved model's fitted stages."""


@dataclass(frozen=True, eq=False)
class Restored(Stage):
    """A fitted stage as a saved model holds it."""

    title = "saved weights"

    arrays: dict[str, np.ndarray]

    def write(self, out: StageFolder, cache: StageCache) -> None:
        for name, array in self.arrays.items():
            out[name] = array


def fitted_arrays(stages: Iterable[Stage], cache: StageCache) -> FittedArrays:
    """What the nearest fitted stages behind `stages` hold."""
    return {
        # By content, since a stage that is trained again on a GPU comes out a little different.
        stage.role: (digest(arrays := cache[stage].arrays()), arrays)
        for stage in in_build_order(stages, stop_at=lambda stage: isinstance(stage, Fitted))
        if isinstance(stage, Fitted)
    }
