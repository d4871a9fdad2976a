"""What the run store holds. docs/store.md describes the files."""

import platform
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from tagray.data.graph import SplitKind
from tagray.data.splits import Ratio
from tagray.lm.checkpoint import Checkpoint, Precision
from tagray.lm.endpoint import Endpoint

Metric = Literal["accuracy", "macro-f1"]
ENSEMBLE = "ensemble"


@cache
def library_versions() -> dict[str, str]:
    names = ("tagray", "torch", "transformers", "bitsandbytes", "scikit-learn", "numpy", "ray")
    found = {name: d.version for name in names for d in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **found}


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class TextSetup(Stored):
    """How a run's texts become vectors."""

    features: Literal["tfidf", "bow", "given", "file", "model"] | None = None
    features_model: Checkpoint | None = None
    lm: Checkpoint | None = None
    encoder: Checkpoint | None = None
    """The checkpoint that the method's own parameter names."""
    writer: Checkpoint | Endpoint | None = None
    """What writes relations or explanations, where the user named one."""
    max_tokens: int = 512

    @property
    def checkpoints(self) -> dict[str, Checkpoint]:
        """By their fields' names."""
        return {role: model for role, model in self if isinstance(model, Checkpoint)}


class RunSpec(Stored):
    """One (method, parameters, graph, stages, split, ratio, seed)."""

    run_id: str
    dataset: str
    graph: str
    """The data fingerprint, which also names the graph's copy in the store."""
    model: str
    model_version: int
    source: str | None = None
    """`FILE.py:Class`, for a user's method."""
    text_model: str
    text: TextSetup
    params: dict[str, Any]
    split: SplitKind
    seed: int
    ratio: Ratio


class Costs(Stored):
    seconds: float
    """Training and evaluation, without the stages. A stack's time is divided among its runs."""
    inference_seconds: float
    """The part of that which the trained model took to predict every node."""
    lm_seconds: float | None = None
    """What the stages that ran a model took when they were built, for this run or another."""
    stack_size: int
    device: str
    host: str
    peak_memory_mb: float
    trainable_parameters: int


class Member(Stored):
    """A run in an ensemble."""

    run_id: str
    weight: float
    temperature: float


class Record(Stored):
    """A run's outcome."""

    spec: RunSpec
    status: Literal["done", "failed", "pruned"]
    """A pruned run was stopped by a search. It has no test scores, and never wins."""
    finished_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    versions: dict[str, str] = Field(default_factory=library_versions)
    error: str | None = None
    scores: dict[str, float] = {}
    """val_ and test_ followed by loss, accuracy and macro_f1. Accuracies are fractions.

    A method's numeric notes on its nodes add their means likewise.
    """
    epochs: int | None = None
    best_epoch: int | None = None
    costs: Costs | None = None
    members: list[Member] = []
    output_bytes: int | None = None
    """The size of its file in outputs/, without which the record does not count."""


class GridPoint(Stored):
    """One method with one choice of parameters on one graph, and the runs planned for it."""

    dataset: str
    graph: str
    model: str
    text_model: str
    split: SplitKind
    compared: dict[str, Any]
    """The values of the ablation axes. Each combination has a row of its own."""
    tuned: dict[str, Any]
    """The values of the axes that validation chooses among."""
    shared_stage: str | None
    """The title of a trained stage that all seeds share."""
    runs: list[tuple[str, int, Ratio]]
    """(run id, seed, ratio)"""
    undecided: int = 0
    """For a search or an ensemble, how many runs it will choose for each seed and ratio.

    `runs` then has the key of each `Decided`, and `RunStore.resolved` puts the chosen in its place.
    """
    searched: bool = False
    """Whether a search chose it, and so may have pruned it."""


class Tried(Stored):
    run_id: str
    setting: dict[str, Any] = {}
    """As the searcher gave it."""
    tuned: dict[str, Any] = {}


class Decided(Stored):
    """The runs that a search or an ensemble has chosen for one seed and ratio, in order."""

    tried: list[Tried] = []
    ended: bool = False


class Pin(Stored):
    """What was resolved once for a model, so that every machine agrees on every id."""

    revision: str
    default_precision: Precision


class Manifest(Stored):
    """A study's planned runs. Reports choose among these alone."""

    id: str
    """Starting a name again with other options makes another study, and keeps the first."""
    name: str
    started_at: datetime
    metric: Metric
    pins: dict[str, Pin]
    sources: dict[str, str] = {}
    """Where users' methods were, by name."""
    validation_shares: dict[str, float]
    """By dataset, as a fraction of its labelled nodes."""
    points: list[GridPoint]

    @property
    def run_ids(self) -> list[str]:
        return list(dict.fromkeys(run[0] for point in self.points for run in point.runs))
