"""From `--lm`, `--features`, `--writer` and `encoder` to pinned models and the names of rows."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from tagray.data.graph import TextGraph
from tagray.data.load import with_features
from tagray.devices import native_precision
from tagray.errors import TagrayError, unknown
from tagray.lm.checkpoint import DEFAULT_LM, Checkpoint, Precision, current_revision, locate
from tagray.lm.endpoint import Endpoint
from tagray.store.records import Pin, TextSetup
from tagray.sweep.remote import launch_settings
from tagray.sweep.study import Study
from tagray.training.method import Method, TrainConfig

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
        self.with_features = cache(with_features)
        self.named: dict[str, str] = {}
        """What each short label stands for."""

    def of(
        self, method: type[Method], config: TrainConfig, graph: TextGraph, kinds: Sequence[str]
    ) -> Iterator[TextModel]:
        """One for each kind of features and each of the study's `--lm` that the method takes."""
        study, reads = self.study, method.reads
        has_writer = reads.writer and study.writer
        replaced = reads.lm == "any" and method.encoder_name(config, None)
        needs_lm = (reads.lm and not replaced) or (reads.writer and not has_writer)
        for features, lm in product(
            (kinds or [reads.features]) if reads.features else [None],
            (study.lms or [DEFAULT_LM]) if needs_lm else [None],
        ):
            yield self._resolved(method, config, graph, features and str(features), lm)

    def _resolved(
        self,
        method: type[Method],
        config: TrainConfig,
        graph: TextGraph,
        features: str | None,
        lm_name: str | None,
    ) -> TextModel:
        reads, kind, vectors, labels = method.reads, features, None, []
        if features is None or features in _WORD_FEATURES:
            labels.append(features)
        elif features.endswith(".npy"):
            kind, graph = "file", self.with_features(graph, features)
            labels.append(self._label(Path(features).name, features))
        elif "/" not in features and get_close_matches(features.lower(), _WORD_FEATURES, 1, 0.75):
            raise unknown("features", features, _WORD_FEATURES)
        else:
            kind, vectors = "model", self._checkpoint(features)

        encoder_name = method.encoder_name(config, vectors.name if vectors else None)
        encoder = self._checkpoint(encoder_name) if encoder_name else None
        if encoder and reads.tunes_encoder and encoder.precision in ("int8", "nf4"):
            encoder = replace(encoder, precision=self.pins[encoder.name].default_precision)
        lm = None
        if lm_name:
            lm = self._checkpoint(lm_name) if reads.lm == "any" else self._causal(lm_name)
        writer = self._writer(self.study.writer) if reads.writer and self.study.writer else None

        used = [m for m in (encoder, lm if reads.lm else None, vectors) if m]
        labels = [self._label(model.label, model.name) for model in used] + labels
        label = " + ".join(filter(None, dict.fromkeys(labels)))
        if reads.writer and (author := writer or lm) and author not in used:
            label += f", written by {author.label}"
        models: dict[str, Any] = {
            "features_model": vectors,
            "lm": lm,
            "encoder": encoder,
            "writer": writer,
        }
        if any(models.values()):
            models["max_tokens"] = self.study.max_tokens or graph.max_tokens
        return TextModel(label, TextSetup.model_validate({"features": kind, **models}), graph)

    def _label(self, short: str, name: str) -> str:
        """Of two models with one short name, the second goes by its whole name."""
        return short if self.named.setdefault(short, name) == name else name

    def _writer(self, name: str) -> Checkpoint | Endpoint:
        is_address = str(name).lower().startswith(("http://", "https://"))
        return Endpoint.parse(name) if is_address else self._causal(name)

    def _causal(self, name: str) -> Checkpoint:
        checkpoint = self._checkpoint(name)
        if not checkpoint.causal:
            raise TagrayError(
                f"{name} is not a causal language model, which this study's --lm and --writer "
                "need for its next-token head. An encoder can serve as --features."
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
