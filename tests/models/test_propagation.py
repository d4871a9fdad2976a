from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import cache, opened, small_study, toy_graph, train_here, with_labels
from torch_geometric.nn import APPNP

from tagray.data.graph import undirected
from tagray.data.splits import draw_split
from tagray.stages.adjacency import Adjacency
from tagray.stages.labels import KnownLabels, PropagatedLabels
from tagray.training.batch import Batch
from tagray.training.loop import new_model


@pytest.mark.parametrize("method", ["appnp", "gprgnn"])
def test_propagation_starts_as_pygs_appnp(method, lm):
    trial, graph = opened(small_study(method, lm, settings={"steps": 4, "alpha": 0.3}))
    model = new_model(trial.method, trial.config, graph, 0)
    batch = Batch(graph, model.hops, None)
    expected = APPNP(4, 0.3)(model.perceptron(batch.node("x"), batch), graph.edge_index)
    torch.testing.assert_close(model(batch), expected, atol=1e-6, rtol=0)
    some = torch.tensor([5, 88, 2])
    torch.testing.assert_close(model(model.batch(graph, some)), model(batch)[some])
    assert model.gamma.requires_grad == (method == "gprgnn")


def propagated(graph, train, onto=None):
    known = KnownLabels("labels", graph.unlabelled, train, graph.labels[train])
    cache().build([stage := PropagatedLabels(Adjacency((onto or graph).unlabelled), known, 3)])
    return cache()[stage]["x"]


def test_propagated_labels_follow_the_dense_formula():
    graph = toy_graph()
    split = draw_split(graph, "random", 0)
    step = np.zeros((90, 90))
    step[tuple(graph.edges.T)] = 1
    step = (step + step.T) / (step + step.T).sum(1, keepdims=True).clip(min=1)
    known = np.eye(3)[graph.labels] * np.isin(np.arange(90), split.train)[:, None]
    masses = [np.linalg.matrix_power(step, hops) @ known for hops in (1, 2, 3)]
    expected = np.hstack([mass / (mass.sum(1, keepdims=True) + 0.3) for mass in masses])
    found = propagated(graph, split.train)
    np.testing.assert_allclose(found[split.test], expected[split.test], atol=1e-6)


def test_a_node_never_sees_its_own_label():
    graph = toy_graph()
    train = draw_split(graph, "random", 0).train
    before = propagated(graph, train)
    for node in train[:10]:
        after = propagated(with_labels(graph, node, (graph.labels[node] + 1) % 3), train)
        assert np.array_equal(before[node], after[node])
        assert not np.array_equal(before, after) or node >= 87


def test_another_graph_with_the_same_ids_inherits_no_label():
    assert not propagated(toy_graph(), np.arange(50), onto=toy_graph(seed=1)).any()


@pytest.mark.parametrize(("method", "settings"), [("gprgnn", {}), ("sign", {"label_hops": 2})])
def test_they_use_neighbours_that_disagree(method, settings, lm):
    graph = toy_graph(400, noise=0.6)
    pairs = np.random.RandomState(0).randint(400, size=(6000, 2))
    graph = replace(graph, edges=undirected(pairs[np.ptp(graph.labels[pairs], axis=1) > 0]))
    study = small_study(method, lm, graph, settings | {"epochs": 150}, features="tfidf")
    results, _ = train_here(replace(study, models=["mlp", method]))
    alone, with_edges = results.table["mean"]
    assert with_edges > alone + 10
