"""The portfolio: what to train for someone who only wants the best labels.

docs/best-model.md states the rule. It goes by the graph's size and the number of cores and GPUs,
and measures nothing, so the same command plans the same runs each time.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tagray.data.graph import UNLABELLED, TextGraph
from tagray.lm.checkpoint import SENTENCE_ENCODER
from tagray.sweep.capacity import Capacity, capacity
from tagray.sweep.study import Study


class Features(NamedTuple):
    name: str
    width: int
    """For sparse rows, that of dense ones which cost as much."""
    token_ms: float = 0
    """What one core takes to encode a token."""


class Member(NamedTuple):
    model: str
    features: str
    settings: dict[str, Any]
    own: tuple[str, ...]
    """The settings that tell it from the method's other members."""


WORDS = Features("tfidf", 150)
ENCODERS = (
    Features(SENTENCE_ENCODER, 384, 0.36),
    Features("sentence-transformers/all-mpnet-base-v2", 768, 2.3),
    Features("intfloat/e5-large-v2", 1024, 8),
)
Round = tuple[tuple[str, dict[str, Any]], ...]
# For each text model, first these: for neighbours that agree, that disagree, and that say nothing.
_FIRST: Round = (
    ("appnp", {"node_dropout": 0.5}),
    ("sign", {"label_hops": 3}),
    ("mlp", {}),
)
_THEN: Round = (
    ("gprgnn", {"alpha": 0.2, "label_hops": 3}),
    ("appnp", {"alpha": 0.2, "dropout": 0.7, "label_hops": 3}),
    ("gcn", {}),
)
METHODS = tuple(dict.fromkeys(model for model, _ in (*_FIRST, *_THEN)))

_LARGE_NODES, _SEEDS, _EPOCHS = 10_000, 5, 150
_CHARS_PER_TOKEN, _CORES_IN_A_GPU = 4.7, 200
_SHARE_FOR_WORK = 0.9


def members(study: Study, graph: TextGraph) -> list[Member]:
    """In their order, each that is expected to fit in what is left. The first three always do."""
    machines, chosen, encoded = capacity(), list[Member](), set[str]()
    left_s = _SHARE_FOR_WORK * 60 * (study.portfolio_minutes or 0)
    named = [Features(str(name), 768) for name in study.features]
    for features, member in _in_order(named or [WORDS, *ENCODERS], graph):
        seconds = _SEEDS * _run_seconds(member, features, graph)
        if features.name not in encoded:
            seconds += _encoding_seconds(features, graph, study.max_tokens or graph.max_tokens)
        if (seconds := seconds / _cores(machines)) <= left_s or len(chosen) < len(_FIRST):
            left_s -= seconds
            chosen.append(member)
            encoded.add(features.name)
    return chosen


def _in_order(kinds: Sequence[Features], graph: TextGraph) -> Iterator[tuple[Features, Member]]:
    """Later text models are the stronger, so their further members come first."""
    first = [(features, each) for features in kinds for each in _FIRST]
    then = [(features, each) for features in reversed(kinds) for each in _THEN]
    for features, (model, own) in (*first, *then):
        if model == "sign" and features.name in ("tfidf", "bow"):  # It would make them dense.
            model, own = "gprgnn", own | {"alpha": 0.9}
        yield features, Member(model, features.name, _for_size(model, graph) | own, tuple(own))


def _for_size(model: str, graph: TextGraph) -> dict[str, Any]:
    labelled = int((graph.labels != UNLABELLED).sum())
    decay = float(f"{min(5e-4, max(1e-5, 0.5 / labelled)):.0e}")
    settings: dict[str, Any] = {"weight_decay": decay, "label_smoothing": 0.1, "patience": 30}
    if graph.num_nodes > _LARGE_NODES:
        settings |= {"hidden": 128, "dropout": 0.3}
        if model in ("mlp", "sign"):
            settings |= {"batch_size": 1024, "patience": 5}
        else:
            settings |= {"lr": 0.03, "patience": 15} | ({} if model == "gcn" else {"steps": 4})
    return settings


def _run_seconds(member: Member, features: Features, graph: TextGraph) -> float:
    """On one core. The constants were fitted to runs on 2,700 and 34,000 nodes."""
    nodes, settings = graph.num_nodes, member.settings
    steps = {"mlp": 0, "sign": 0}.get(member.model, settings.get("steps", 10))
    products = nodes * features.width * settings.get("hidden", 64) / 64
    propagation = (3 * nodes + 0.2 * len(graph.edges)) * steps * len(graph.classes)
    return _EPOCHS * (0.005 + 1e-8 * (products + propagation))


def _encoding_seconds(features: Features, graph: TextGraph, max_tokens: int) -> float:
    tokens = sum(min(2 + len(text) / _CHARS_PER_TOKEN, max_tokens) for text in graph.texts)
    return features.token_ms * tokens / 1000


def _cores(machines: Capacity) -> int:
    return _CORES_IN_A_GPU * machines.gpus or machines.cpus
