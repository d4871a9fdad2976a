import numpy as np
import pytest
import torch
from helpers import opened, schedule, small_study
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.utils import k_hop_subgraph

from tagray.layers.sparse import Pattern
from tagray.training.batch import Batch
from tagray.training.fields import PADDING, StableWidths, receptive_fields
from tagray.training.loop import new_executor


@given(st.integers(0, 999), st.integers(0, 3), st.sampled_from([0, 0.05, 0.3]))
def test_fields_hold_what_pyg_finds(seed, hops, density):
    torch.manual_seed(seed)
    arcs = torch.rand(25, 25) < density
    target, source = arcs.nonzero().T
    graph = Pattern(torch.cat([torch.zeros(1).long(), arcs.sum(1).cumsum(0)]), source, 25)
    outputs = torch.stack([torch.randperm(25)[:4] for _ in range(3)])
    outputs[2, 2:] = PADDING
    fields = receptive_fields(graph, outputs, hops, StableWidths())
    for row, wanted in enumerate(outputs):
        field, real = fields[row], fields[row].arcs != PADDING
        edge_index = torch.stack([source, target])
        nodes, _, _, used = k_hop_subgraph(
            wanted[wanted >= 0], hops, edge_index, num_nodes=25, directed=True
        )
        assert field.nodes[:4].tolist() == wanted.tolist()
        assert sorted(field.nodes[field.nodes != PADDING].tolist()) == nodes.tolist()
        assert sorted(field.arcs[real].tolist()) == used.nonzero().flatten().tolist()
        assert field.nodes[field.source[real]].tolist() == source[field.arcs[real]].tolist()
        assert field.nodes[field.target[real]].tolist() == target[field.arcs[real]].tolist()


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("gcn", {"batch_size": 16}),
        ("sheaformer", {}),
        ("sheaformer", {"maps": "orthogonal", "fanout": None}),
        ("sheaformer", {"maps": "general", "num_layers": 3}),
    ],
)
def test_a_field_gives_the_whole_graphs_logits(lm, model, settings):
    trial, graph = opened(small_study(model, lm, settings=settings))
    executor = new_executor(trial.method, trial.config, graph, [schedule(trial, 0)], stacked=False)
    for epoch in range(5):
        executor.train_epoch(epoch)
    trained, outputs = executor.model, torch.tensor([40, 3, 89, 17])
    field = receptive_fields(graph.arcs, outputs[None], trained.hops)[0]
    assert len(field.nodes) < graph.num_nodes
    for noise in (None, torch.tensor(12345)):
        whole = trained(Batch(graph, trained.hops, None, noise))
        assert whole.std() > 0.05
        part = trained(Batch(graph, trained.hops, field, noise))
        assert_close(part, whole[outputs], rtol=0, atol=1e-12)


def test_fanout_caps_the_neighbours_and_the_relations(lm):
    trial, graph = opened(small_study("sheaformer", lm, settings={"fanout": 2}))
    degrees = np.bincount(trial.graph.edges.ravel(), minlength=graph.num_nodes)
    assert graph.arcs.offsets.diff().tolist() == degrees.clip(max=2).tolist()
    pairs = {
        frozenset(pair)
        for pair in zip(graph.arcs.rows.tolist(), graph.arcs.columns.tolist(), strict=True)
    }
    assert pairs < set(map(frozenset, trial.graph.edges.tolist()))
    assert len(graph.edges["relation"]) == len(pairs) + 1
