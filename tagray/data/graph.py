"""The text-attributed graph that every other part works on."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from tagray import limits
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

    def __post_init__(self) -> None:
        check_size(self.name, self.num_nodes, len(self.edges), len(self.classes))
        if (longest := max(map(len, self.texts), default=0)) > limits.MAX_TEXT_CHARS:
            node = self.ids[list(map(len, self.texts)).index(longest)]
            place, fix = f"The text of node {node!r}", "Shorten it, or look for a stray quote mark."
            limits.check_limit(longest, limits.MAX_TEXT_CHARS, "characters", place, fix)

    @property
    def num_nodes(self) -> int:
        return len(self.ids)

    @cached_property
    def key(self) -> str:
        """The data fingerprint: all of the content, but not the name or where it was read from."""
        return digest(fields_of(self))

    @cached_property
    def unlabelled(self) -> TextGraph:
        """What label-free stages get, so that neither their results nor their keys see a label."""
        return replace(self, labels=np.full_like(self.labels, UNLABELLED), own_splits=None)


def check_size(place: str, nodes: int = 0, edges: int = 0, classes: int = 0) -> None:
    limits.check_limit(nodes, limits.MAX_NODES, "nodes", place, "Use a part of the graph.")
    limits.check_limit(edges, limits.MAX_EDGES, "edges", place, "Use a part of the graph.")
    fix = "Check that the labels are the right column."
    limits.check_limit(classes, limits.MAX_CLASSES, "classes", place, fix)


def undirected(pairs: np.ndarray) -> np.ndarray:
    """Each linked pair once, lower node first, sorted, without self-loops."""
    low, high = np.sort(np.asarray(pairs, dtype=np.int64).reshape(-1, 2), axis=1).T
    keys = np.sort((low << 32 | high)[low != high])
    keys = keys[np.diff(keys, prepend=-1) > 0]
    return np.stack([keys >> 32, keys & 0xFFFFFFFF], axis=1)
