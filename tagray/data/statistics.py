"""What to know about a graph before training on it."""

from collections.abc import Iterator

import numpy as np

from tagray.data.graph import TEST, TRAIN, UNLABELLED, VAL, TextGraph
from tagray.hashing import hash_each
from tagray.lm.checkpoint import Checkpoint

RARE_BELOW = 10
"""With fewer labelled nodes, a class can expect under two each in validation and test."""
_TOKEN_SAMPLE = 10_000


def graph_statistics(graph: TextGraph) -> Iterator[tuple[str, str]]:
    labelled = graph.labels != UNLABELLED
    sizes = np.bincount(graph.labels[labelled], minlength=len(graph.classes))
    degrees = np.bincount(graph.edges.ravel(), minlength=graph.num_nodes)
    ends = graph.labels[graph.edges[labelled[graph.edges].all(axis=1)]]

    yield "nodes", f"{graph.num_nodes:,}"
    yield "labelled nodes", f"{labelled.sum():,}"
    yield "edges (undirected)", f"{len(graph.edges):,}"
    yield "classes", f"{len(graph.classes):,}"
    yield "mean degree", f"{degrees.mean():.2f}"
    yield "isolated nodes", f"{(degrees == 0).sum():,}"
    if len(ends):
        chance = np.square(np.bincount(ends.ravel()) / ends.size).sum()
        yield "homophily", f"{(ends[:, 0] == ends[:, 1]).mean():.2f} ({chance:.2f} by chance)"
    rare = [f"{graph.classes[c]} ({sizes[c]})" for c in sizes.argsort() if sizes[c] < RARE_BELOW]
    more = f" and {len(rare) - 20:,} more" if len(rare) > 20 else ""
    yield f"rare classes (under {RARE_BELOW} nodes)", ", ".join(rare[:20]) + more or "none"
    if graph.own_splits is not None:
        parts = (f"{(graph.own_splits[0] == part).sum():,}" for part in (TRAIN, VAL, TEST))
        yield "own split (train / val / test)", " / ".join(parts)
    yield "empty texts", f"{graph.texts.count(''):,}"


def token_statistics(
    graph: TextGraph, lm: Checkpoint, max_tokens: int
) -> Iterator[tuple[str, str]]:
    from tagray.lm.frozen import load

    lm.fetch(weights=False)
    model = load(lm)
    sample = np.argsort(hash_each(graph.ids))[:_TOKEN_SAMPLE]
    rows = model.tokenizer([graph.texts[node] for node in sample], split_special_tokens=True)
    lengths = np.array([len(row) for row in rows["input_ids"]])
    limit = min(max_tokens, lm.context_tokens)
    lost = (lengths - limit).clip(min=0)
    sampled = f", on {len(sample):,} nodes" if len(sample) < graph.num_nodes else ""
    yield "mean tokens per node", f"{lengths.mean():.2f} ({lm.label}{sampled})"
    yield (
        f"cut at {limit} tokens",
        f"{(lost > 0).mean():.1%} of texts, {lost.sum() / (lengths.sum() or 1):.1%} of tokens",
    )
