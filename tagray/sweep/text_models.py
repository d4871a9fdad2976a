"""From `--lm`, `--features` and `--writer` to pinned models and the names of table rows."""

import os
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from tagray.data.graph import TextGraph
from tagray.data.load import with_features
from tagray.devices import native_precision
from tagray.errors import TagrayError, unknown
from tagray.lm.checkpoint import DEFAULT_LM, Checkpoint, Precision, current_revision, locate
from tagray.store.records import Pin, TextSetup
from tagray.sweep.remote import launch_settings
from tagray.sweep.study import Study
from tagray.training.method import Method

_WORD_FEATURES = ("tfidf", "bow", "given")


class TextModel(NamedTuple):
    label: str
    setup: TextSetup
    graph: TextGraph
    """The study's graph, with other node vectors if they come from a file."""


class TextModels:
    """Resolves each model once. One that the store has used keeps its revision and precision."""

    def __init__(self, study: Study, earlier: Mapping[str, Pin]) -> None:
        self.study, self.earlier = study, earlier
        self.pins: dict[str, Pin] = {}

    def of(self, method: type[Method], graph: TextGraph) -> Iterator[TextModel]:
        if method.reads == "lm":
            names = self.study.lms or [DEFAULT_LM]
            found = [self._language_model(name, graph) for name in names]
        else:
            names = self.study.features or ["tfidf"]
            found = [self._features(name, graph) for name in names]
        labels = [model.label for model in found]
        for name, model in zip(names, found, strict=True):
            yield model._replace(label=str(name)) if labels.count(model.label) > 1 else model

    def _features(self, name: str, graph: TextGraph) -> TextModel:
        name = str(name)
        if name.endswith(".npy"):
            return TextModel(
                Path(name).name, TextSetup(features="file"), with_features(graph, name)
            )
        if name in _WORD_FEATURES:
            return TextModel(name, TextSetup.model_validate({"features": name}), graph)
        if "/" not in name and get_close_matches(name.lower(), _WORD_FEATURES, cutoff=0.75):
            raise unknown("features", name, _WORD_FEATURES)
        lm = self._checkpoint(name)
        return TextModel(lm.label, self._setup(graph, lm=lm), graph)

    def _language_model(self, name: str, graph: TextGraph) -> TextModel:
        lm = self._causal(name)
        writer = self._causal(self.study.writer) if self.study.writer else None
        label = lm.label if writer in (None, lm) else f"{lm.label}, written by {writer.label}"
        return TextModel(label, self._setup(graph, lm=lm, writer=writer), graph)

    def _setup(self, graph: TextGraph, **models: Any) -> TextSetup:
        max_tokens = self.study.max_tokens or graph.max_tokens
        return TextSetup(features="lm", max_tokens=max_tokens, **models)

    def _causal(self, name: str) -> Checkpoint:
        checkpoint = self._checkpoint(name)
        if not checkpoint.causal:
            raise TagrayError(
                f"{name} is not a causal language model, which --lm and --writer need for its "
                "next-token head. An encoder can serve as --features."
            )
        return checkpoint

    def _checkpoint(self, name: str) -> Checkpoint:
        name = locate(str(name))
        if name not in self.pins:
            earlier = self.earlier.get(name)
            from_hub = not Path(name).is_absolute()
            self.pins[name] = Pin(
                revision=earlier.revision if earlier and from_hub else current_revision(name),
                default_precision=earlier.default_precision if earlier else _workers_precision(),
            )
        pin = self.pins[name]
        return Checkpoint(name, pin.revision, self.study.precision or pin.default_precision)


def _workers_precision() -> Precision:
    """A login node cannot see the workers' GPUs, so cluster.yaml says what suits them."""
    launch = launch_settings() or {}
    with_gpus = launch.get("slurm") and any(node["GPU"] for node in launch.get("workers", ()))
    real = not os.environ.get("TAGRAY_PRETEND_GPUS")
    return launch["precision"] if with_gpus and real else native_precision()
