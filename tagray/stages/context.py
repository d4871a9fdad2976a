"""What a method builds its stages from."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tagray.data.graph import TextGraph
from tagray.errors import TagrayError
from tagray.lm.checkpoint import Checkpoint
from tagray.lm.encode import Encode
from tagray.stages.fitted import Fitted, Restored
from tagray.stages.text import NodeStates
from tagray.stages.vectors import GivenVectors, Scaled, Scaler
from tagray.stages.words import Vocabulary, WordFeatures
from tagray.store.cache import Stage
from tagray.store.records import TextSetup
from tagray.store.runs import under


@dataclass(frozen=True)
class Context:
    graph: TextGraph
    """Without its labels."""
    text: TextSetup
    seed: int = 0
    """The run's seed, if the method says that its inputs depend on it."""
    restored: Mapping[str, np.ndarray] | None = None
    """A saved model's arrays, when it is applied to a new graph."""

    @property
    def lm(self) -> Checkpoint:
        assert self.text.lm is not None
        return self.text.lm

    @property
    def described_classes(self) -> tuple[str, ...]:
        """For a prompt, to which a bare number would mean nothing."""
        names = self.graph.class_names or self.graph.classes
        if not any(letter.isalpha() for name in names for letter in name):
            raise TagrayError(
                f"This method reads the classes' names, but those of {self.graph.name} are bare "
                f"numbers ({', '.join(names[:3])}). Name them under `classes` in "
                "dataset.yaml."
            )
        descriptions = self.graph.class_descriptions or [""] * len(names)
        return tuple(f"{n} ({d})" if d else n for n, d in zip(names, descriptions, strict=True))

    def fitted(self, stage: Fitted) -> Stage:
        return (
            stage
            if self.restored is None
            else Restored(under(f"fitted.{stage.role}.", self.restored))
        )

    def scaled(self, role: str, source: Stage, array: str) -> Stage:
        return Scaled(source, array, self.fitted(Scaler(role, source, array)))

    def features(self) -> Stage:
        """The node vectors that `--features` names."""
        graph, kind = self.graph, self.text.features
        if kind in ("tfidf", "bow"):
            return WordFeatures(graph, self.fitted(Vocabulary("words", graph)), kind == "tfidf")
        if kind == "lm":
            states = NodeStates(Encode(self.lm, self.text.max_tokens), graph)
            return self.scaled("x", states, "mean")
        if graph.features is None:
            raise TagrayError(
                f"{graph.name} comes with no node vectors for --features given. "
                "Name tfidf, a model or a .npy file."
            )
        return self.scaled("x", GivenVectors(graph), "x")
