"""Batches of disjoint subgraphs, one around each output."""

import torch
from torch import Tensor

from tagray.layers.sparse import ragged_entries
from tagray.training.fields import PADDING, Field, Segment, Widths, exact_widths
from tagray.training.tensors import GraphTensors


class OnSubgraphs:
    """Makes a method's batches of the table "subgraphs"."""

    def fields(
        self,
        graph: GraphTensors,
        outputs: Tensor,
        noise: Tensor | None = None,
        widths: Widths = exact_widths,
    ) -> Field:
        return subgraph_fields(graph.tables["subgraphs"], outputs, widths)


def subgraph_fields(subgraphs: dict[str, Tensor], outputs: Tensor, widths: Widths) -> Field:
    """For `Batch.subgraphs`, from a `Subgraphs` stage. A node has a copy in each subgraph.

    The roots come first, then each one's other members in turn. The first arcs lead from those
    members to their roots, and the rest are the subgraphs' own.
    """
    batch, place = (outputs != PADDING).nonzero(as_tuple=True)
    root, size = outputs[batch, place], outputs.size(1)

    entry, owner = ragged_entries(subgraphs["member_offsets"], root)
    members = Segment(batch[owner], len(outputs), widths, "members")
    counts = owner.bincount(minlength=len(root))
    before_first = size + counts.cumsum(0) - counts - members.starts[batch] - 1

    arc, arc_owner = ragged_entries(subgraphs["arc_offsets"], root)
    inside = Segment(batch[arc_owner], len(outputs), widths, "arcs")

    def ends(name: str) -> Tensor:
        number = subgraphs[name][arc]
        return inside.pad(place[arc_owner].where(number == 0, before_first[arc_owner] + number), 0)

    return Field(
        nodes=torch.cat([outputs, members.pad(subgraphs["members"][entry], PADDING)], 1),
        arcs=torch.cat([members.pad(entry, PADDING), inside.pad(arc, PADDING)], 1),
        source=torch.cat([members.pad(size + members.rank, 0), ends("source")], 1),
        target=torch.cat([members.pad(place[owner], 0), ends("target")], 1),
        node_counts=(size, size + members.width),
        arc_counts=(members.width, members.width + inside.width),
    )
