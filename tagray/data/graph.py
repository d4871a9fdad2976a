"""The text-attributed graph that every other part works on."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from tagray.hashing import digest, fields_of

SplitKind = Literal["random", "fixed", "own"]
UNLABELLED = -1
NO_PART, TRAIN, VAL, TEST = 0, 1, 2, 3


@dataclass(frozen=True, eq=False)
class TextGraph:
    """An undirected graph whose nodes carry a text and, where it is known, a label."""

    name: str = field(compare=False)
    ids: list[str] = field(repr=False)
    texts: list[str] = field(repr=False)
    labels: np.ndarray = field(repr=False)
    """int64 [nodes]: a position in `classes`, or UNLABELLED."""
    classes: tuple[str, ...]
    """The labels as the dataset spells them, which is how predictions spell them too."""
    edges: np.ndarray = field(repr=False)
    """int64 [edges, 2], as `undirected` returns them."""
    edge_texts: list[str] | None = field(default=None, repr=False)
    features: np.ndarray | None = field(default=None, repr=False)
    """float32 [nodes, width]: the vectors that came with the dataset."""
    own_splits: np.ndarray | None = field(default=None, repr=False)
    """int8 [splits, nodes]: NO_PART, TRAIN, VAL or TEST."""
    node_kind: str = "document"
    edge_kind: str = "is linked to"
    class_names: tuple[str, ...] | None = None
    """What prompts call the classes, where the labels themselves are codes."""
    class_descriptions: tuple[str, ...] | None = None
    default_split: SplitKind = field(default="random", compare=False)
    max_tokens: int = field(default=512, compare=False)
    """Where texts are cut, unless the study says otherwise."""
    defaults: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """Settings that belong to this graph alone, by `METHOD.KEY`."""

    @property
    def num_nodes(self) -> int:
        return len(self.ids)

    @cached_property
    def key(self) -> str:
        """The data fingerprint: all of the content, but not the name or where it was read from."""
        return digest(fields_of(self))

    @cached_property
    def unlabelled(self) -> "TextGraph":
        """What label-free stages get, so that neither their results nor their keys see a label."""
        return replace(self, labels=np.full_like(self.labels, UNLABELLED), own_splits=None)


def undirected(pairs: np.ndarray) -> np.ndarray:
    """Each linked pair once, lower node first, sorted, without self-loops."""
    low, high = np.sort(np.asarray(pairs, dtype=np.int64).reshape(-1, 2), axis=1).T
    keys = np.sort((low << 32 | high)[low != high])
    keys = keys[np.diff(keys, prepend=-1) > 0]
    return np.stack([keys >> 32, keys & 0xFFFFFFFF], axis=1)
