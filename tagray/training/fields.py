"""Receptive fields: the nodes and arcs that a batch's outputs depend on, and no others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tagray.layers.dropout import scramble
from tagray.layers.sparse import Pattern, ragged_entries

PADDING = -1
Counts = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class Field:
    """Nodes and arcs in order of their distance from the outputs, so each layer takes a prefix.

    The tensors may have a leading dimension, for several fields of one shape.
    """

    nodes: Tensor
    """Numbers in the whole graph, or PADDING."""
    arcs: Tensor
    """Positions in the whole graph's adjacency, or PADDING."""
    source: Tensor
    """Each arc's ends, as positions in `nodes`."""
    target: Tensor
    node_counts: tuple[int, ...]
    """How many of `nodes` lie within 0, 1, ... hops."""
    arc_counts: tuple[int, ...]
    """How many of `arcs` end within 0, 1, ... hops."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.nodes, self.arcs, self.source, self.target

    @property
    def counts(self) -> Counts:
        return self.node_counts, self.arc_counts

    def __getitem__(self, index: int | slice) -> Field:
        """Index the leading dimension."""
        nodes, arcs, source, target = (tensor[index] for tensor in self.tensors)
        return Field(nodes, arcs, source, target, *self.counts)


Widths = Callable[[str, int], int]
"""Given a segment's name and the room that it needs, the room to give it."""


def exact_widths(segment: str, needed: int) -> int:
    return needed


class StableWidths:
    """Widths with room to spare that never shrink, so a fit sees only a few shapes."""

    def __init__(self) -> None:
        self.widths: dict[str, int] = {}

    def __call__(self, segment: str, needed: int) -> int:
        if needed >= self.widths.get(segment, 0):
            self.widths[segment] = needed + needed // 8 + 1
        return self.widths[segment]


def receptive_fields(
    graph: Pattern,
    outputs: Tensor,
    hops: int,
    widths: Widths = exact_widths,
    sample: tuple[Sequence[int], Tensor] | None = None,
) -> Field:
    """The field of each row of outputs [batches, size], all padded to one shape.

    A row holds distinct nodes, then any PADDING. All rows are expanded at once: a node of batch
    b goes by the key b * num_nodes + node.

    With sample = (fan-outs, noise [batches]), a node that is first reached after h hops keeps a
    sample of fanouts[h] of its arcs, which the batch's noise decides.
    """
    num_batches, num_nodes = len(outputs), graph.width
    batch, place = (outputs != PADDING).nonzero(as_tuple=True)
    node = outputs[batch, place]
    seen_keys, seen_places = batch * num_nodes + node, place
    nodes, arcs, sources, targets = [outputs], [outputs[:, :0]], [outputs[:, :0]], [outputs[:, :0]]
    node_counts, arc_counts = [outputs.size(1)], [0]

    for hop in range(hops):
        if sample:
            arc, owner = _sampled(graph.offsets, node, sample[0][hop], sample[1][batch])
        else:
            arc, owner = ragged_entries(graph.offsets, node)
        arc_batch, target = batch[owner], place[owner]
        keys = torch.cat([seen_keys, arc_batch * num_nodes + graph.columns[arc]])
        distinct, inverse = keys.unique(return_inverse=True)
        places = torch.full_like(distinct, PADDING)
        places[inverse[: len(seen_keys)]] = seen_places
        is_new = places == PADDING
        batch, node = distinct[is_new] // num_nodes, distinct[is_new] % num_nodes

        new_nodes = Segment(batch, num_batches, widths, f"nodes {hop}")
        places[is_new] = place = node_counts[-1] + new_nodes.rank
        nodes.append(new_nodes.pad(node, PADDING))
        node_counts.append(node_counts[-1] + new_nodes.width)

        new_arcs = Segment(arc_batch, num_batches, widths, f"arcs {hop}")
        arcs.append(new_arcs.pad(arc, PADDING))
        sources.append(new_arcs.pad(places[inverse[len(seen_keys) :]], 0))
        targets.append(new_arcs.pad(target, 0))
        arc_counts.append(arc_counts[-1] + new_arcs.width)
        seen_keys, seen_places = distinct, places

    node, arc, source, target = (torch.cat(parts, 1) for parts in (nodes, arcs, sources, targets))
    return Field(node, arc, source, target, tuple(node_counts), tuple(arc_counts[1:]))


def _sampled(offsets: Tensor, nodes: Tensor, fanout: int, noise: Tensor) -> tuple[Tensor, Tensor]:
    """As `ragged_entries`, in a time that does not grow with a hub's degree.

    A node's arcs lie in a shuffled order. That is turned by a random amount and cut into `fanout`
    stretches, of which each gives one arc, so all are equally likely.
    """
    degrees = offsets[nodes + 1] - offsets[nodes]
    counts = degrees.clamp(max=fanout)
    owner = torch.repeat_interleave(counts)
    stretch = torch.arange(len(owner), device=nodes.device) - (counts.cumsum(0) - counts)[owner]
    first, degree, count, noise = offsets[nodes][owner], degrees[owner], counts[owner], noise[owner]
    low, high = stretch * degree // count, (stretch + 1) * degree // count
    place = low + scramble(first + stretch + noise) % (high - low)
    return first + (place + scramble(~first + noise) % degree) % degree, owner


class Segment:
    """Lays out values that are sorted by batch as a [batches, width] table."""

    def __init__(self, batch: Tensor, num_batches: int, widths: Widths, name: str) -> None:
        counts = batch.bincount(minlength=num_batches)
        self.batch, self.num_batches = batch, num_batches
        self.width = widths(name, int(counts.max()))
        self.starts = counts.cumsum(0) - counts
        self.rank = torch.arange(len(batch), device=batch.device) - self.starts[batch]

    def pad(self, values: Tensor, fill: int) -> Tensor:
        table = values.new_full((self.num_batches, self.width), fill)
        return table.index_put_((self.batch, self.rank), values)
