from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import opened, small_study, toy_graph
from torch.testing import assert_close
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_dense_adj, to_undirected

from tagray import TagrayError
from tagray.sweep.plan import plan_study
from tagray.training.batch import Batch
from tagray.training.loop import new_model

SWITCHES = ["attention", "cosine", "gate", "position", "label_offsets"]
SWITCHES += ["node_head", "label_head", "fused_head"]


def random_model(lm, **settings):
    trial, graph = opened(small_study("hybrid", lm, settings=settings))
    model = new_model(trial.method, trial.config, graph, seed=0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return trial, graph, model


def test_follows_the_thesiss_equations(lm):
    trial, graph, m = random_model(lm)
    edges = to_undirected(torch.from_numpy(trial.graph.edges).T)
    index, weight = gcn_norm(edges, num_nodes=90, dtype=torch.float64)
    a, (first, second) = to_dense_adj(index, edge_attr=weight)[0], m.convolutions
    text = a @ second.lin(16 * (a @ first.lin(graph.nodes["x"]) + first.bias).relu()) + second.bias
    position = m.position(graph.nodes["topology"])
    v = torch.cat([m.text_projection(text), m.position_projection(position)], 1)
    q = m.label_projection(F.normalize(F.normalize(graph.tables["labels"]["mean"]) + m.offsets))

    attention, ours = torch.nn.MultiheadAttention(16, 4).double(), m.attention
    for name in ("weight", "bias"):
        parts = [getattr(layer, name) for layer in (ours.query, ours.key, ours.value)]
        getattr(attention, f"in_proj_{name}").data = torch.cat(parts)
    attention.out_proj = ours.out
    alpha = (F.cosine_similarity(v[:, None], q, dim=-1) / 0.1).softmax(1)
    u = m.norm(attention(v, q, q)[0] + alpha @ q)
    g = m.gate(torch.cat([v, u], 1)).sigmoid()
    branches = zip(m.mixture.softmax(0), m.heads, (v, u, g * u + (1 - g) * v), strict=True)
    assert_close(m(Batch(graph, 2, None)), sum(pi * head(x) for pi, head, x in branches))


@pytest.mark.parametrize("off", [[name] for name in SWITCHES] + [["attention", "cosine"]])
def test_a_switch_changes_the_model_and_leaves_no_idle_weights(lm, off):
    _, graph, whole = random_model(lm)
    _, _, model = random_model(lm, **dict.fromkeys(off, False))
    logits = model(Batch(graph, 2, None))
    assert not torch.allclose(logits, whole(Batch(graph, 2, None)))
    logits.sum().backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == []


def test_an_ablation_changes_one_thing_a_row(lm):
    points = plan_study(small_study("hybrid", lm, ablate=dict.fromkeys(SWITCHES, False))).manifest
    assert [p.compared for p in points.points] == [{}, *({name: False} for name in SWITCHES)]
    [trial] = plan_study(small_study("hybrid", lm, ablate={"gate": True})).pending().trials
    assert len(trial.runs) == 1  # Two rows, of one run.
    with pytest.raises(TagrayError, match="no head is left"):
        plan_study(small_study("hybrid", lm, settings=dict.fromkeys(SWITCHES[5:], False)))


def test_class_descriptions_reach_the_label_tokens(lm):
    graph = replace(toy_graph(), class_descriptions=("wing nest", "", ""))
    [trial] = plan_study(small_study("hybrid", lm, graph)).work.trials
    assert trial.inputs.tables["labels"].texts[:2] == (
        "This node belongs to category: birds (wing nest).",
        "This node belongs to category: boats.",
    )


def test_the_topology_equals_networkxs(lm):
    trial, graph, _ = random_model(lm)
    network = nx.empty_graph(90)
    network.add_edges_from(trial.graph.edges.tolist())
    rank, expected = nx.pagerank(network, tol=1e-10, max_iter=500), []
    for node, degree in network.degree:
        around = [network.degree[other] for other in network[node]] or [0]
        spread = [min(around), max(around), np.mean(around), np.std(around)]
        expected.append([degree, *spread, 90 * rank[node]])
    np.testing.assert_allclose(graph.nodes["topology"].expm1(), expected, rtol=1e-4, atol=1e-5)
