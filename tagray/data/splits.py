"""Splits and training ratios, by the rules in docs/evaluation.md."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from tagray.data.graph import TEST, TRAIN, UNLABELLED, VAL, SplitKind, TextGraph
from tagray.errors import TagrayError
from tagray.hashing import hash_each

Ratio = Annotated[float, Field(gt=0, le=1)] | Literal["all"]


@dataclass(frozen=True)
class Split:
    """Node numbers. `train` is shuffled, so that each ratio is a prefix of it."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    num_labelled: int

    def at(self, ratio: Ratio) -> Split:
        """Train on `ratio` of all labelled nodes. Validation and test stay as they are."""
        if ratio == "all":
            return self
        count = round(ratio * self.num_labelled)
        if not 1 <= count <= len(self.train):
            raise TagrayError(
                f"Ratio {ratio} asks for {count} of {self.num_labelled} labelled nodes, but the "
                f"training pool allows 1 to {len(self.train)} (a ratio of "
                f"{len(self.train) / self.num_labelled:.3g}). Use a ratio within that, or `all`."
            )
        return replace(self, train=self.train[:count])


@dataclass(frozen=True, eq=False)
class Supervision:
    """All the labels that a run's stages may see."""

    train: np.ndarray
    train_labels: np.ndarray
    val: np.ndarray
    val_labels: np.ndarray

    @classmethod
    def of(cls, graph: TextGraph, train: np.ndarray, val: np.ndarray) -> Supervision:
        return cls(train, graph.labels[train], val, graph.labels[val])


def draw_split(graph: TextGraph, kind: SplitKind, seed: int) -> Split:
    """Depends on the ids and on which nodes have a label, not on the labels or the row order."""
    labelled = np.flatnonzero(graph.labels != UNLABELLED)

    def shuffled(nodes: np.ndarray, salt: int) -> np.ndarray:
        return nodes[np.argsort(hash_each((graph.ids[node] for node in nodes), f"split {salt}"))]

    if kind == "own":
        if graph.own_splits is None:
            raise TagrayError(f"{graph.name} has no split of its own. Use --split random or fixed.")
        part = graph.own_splits[seed % len(graph.own_splits), labelled]
        train, val, test = (labelled[part == code] for code in (TRAIN, VAL, TEST))
        train = shuffled(train, seed)
    else:
        order = shuffled(labelled, seed if kind == "random" else 0)
        train, held_out = np.split(order, [round(0.6 * len(order))])
        val, test = np.array_split(held_out, 2)
        if kind == "fixed":
            train = shuffled(train, seed)
    for name, nodes in (("training", train), ("validation", val), ("test", test)):
        if not len(nodes):
            fix = "Add some, or use --split random" if kind == "own" else "Label at least 5 nodes"
            raise TagrayError(
                f"The {kind} split of {graph.name} has no labelled {name} node. {fix}."
            )
    return Split(train, np.sort(val), np.sort(test), len(labelled))
