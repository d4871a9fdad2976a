"""What a method builds its stages from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tagray.data.graph import TextGraph
from tagray.data.splits import Supervision
from tagray.errors import TagrayError
from tagray.lm.checkpoint import Checkpoint
from tagray.lm.encode import Encode
from tagray.lm.endpoint import Ask, Endpoint
from tagray.lm.generate import Generate
from tagray.stages.fitted import Fitted, Restored
from tagray.stages.text import NodeStates
from tagray.stages.vectors import GivenVectors, Scaled, Scaler
from tagray.stages.words import Vocabulary, WordFeatures
from tagray.store.cache import Stage
from tagray.store.records import TextSetup
from tagray.store.runs import under

Dependence = Literal["graph", "seed", "split"]


@dataclass(frozen=True)
class Context:
    graph: TextGraph
    """Without its labels."""
    text: TextSetup
    seed: int = 0
    """The run's seed, if the method says that its inputs depend on it."""
    supervision: Supervision | None = None
    """The run's labels, if the method says that its inputs depend on the split."""
    restored: Mapping[str, np.ndarray] | None = None
    """A saved model's arrays, when it is applied to a new graph."""

    def of_run(self, dependence: Dependence, seed: int, supervision: Supervision | None) -> Context:
        """With as much of a run as the method's inputs depend on."""
        return replace(
            self,
            seed=0 if dependence == "graph" else seed,
            supervision=supervision if dependence == "split" else None,
        )

    @property
    def lm(self) -> Checkpoint:
        """The method's own encoder, or else the study's `--lm`."""
        lm = self.text.encoder or self.text.lm
        assert lm is not None
        return lm

    @property
    def class_names(self) -> tuple[str, ...]:
        """For a prompt, to which a bare number would mean nothing."""
        names = self.graph.class_names or self.graph.classes
        if not any(letter.isalpha() for name in names for letter in name):
            raise TagrayError(
                f"This method reads the classes' names, but those of {self.graph.name} are bare "
                f"numbers ({', '.join(names[:3])}). Name them under `classes` in "
                "dataset.yaml."
            )
        return names

    @property
    def described_classes(self) -> tuple[str, ...]:
        names = self.class_names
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

    def writing(
        self, request: str, opening: str, slot_tokens: int | None, new_tokens: int
    ) -> Generate | Ask:
        """The task of answering `request`, for `--writer` or else for `--lm`."""
        writer, slot_tokens = self.text.writer or self.text.lm, slot_tokens or self.text.max_tokens
        if isinstance(writer, Endpoint):
            return Ask(writer, request, slot_tokens, new_tokens)
        assert writer is not None
        return Generate(writer, request, opening, slot_tokens, new_tokens)

    def features(self) -> Stage:
        """The node vectors that `--features` names."""
        graph, kind = self.graph, self.text.features
        if kind in ("tfidf", "bow"):
            return WordFeatures(graph, self.fitted(Vocabulary("words", graph)), kind == "tfidf")
        if model := self.text.features_model:
            states = NodeStates(Encode(model, self.text.max_tokens), graph)
            return self.scaled("x", states, "mean")
        if graph.features is None:
            raise TagrayError(
                f"{graph.name} comes with no node vectors for --features given. "
                "Name tfidf, a model or a .npy file."
            )
        return self.scaled("x", GivenVectors(graph), "x")
