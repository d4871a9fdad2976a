from dataclasses import replace

import numpy as np
import pytest
from helpers import toy_graph, train_here, with_labels
from scipy.special import softmax

from tagray import Study, label_nodes
from tagray.data.splits import draw_split
from tagray.predict.calibration import with_temperature
from tagray.predict.mixing import cross_validated, mixture
from tagray.report.analysis import Analysis
from tagray.report.page import html
from tagray.report.results import Results
from tagray.sweep import portfolio
from tagray.sweep.capacity import Capacity
from tagray.sweep.ensemble import build_ensembles

GRAPH = toy_graph(150, noise=0.5)
STUDY = Study(
    models=["mlp", "gcn", "appnp"],
    datasets=GRAPH,
    seeds=[0, 1],
    grid={"epochs": 15, "lr": [0.02, 0.05], "label_hops": 2},
    ensemble=True,
)


def ensembles(results):
    return list(results.store.records(results.runs.query("model == 'ensemble'")["run_id"]).values())


def test_selection_joins_independent_evidence_and_ignores_noise():
    random = np.random.RandomState(0)
    labels = random.randint(4, size=3000)
    signal = np.array([1.5, 1.5, 0, 0])[:, None, None] * np.eye(4)[labels]
    candidates = softmax(signal + random.randn(4, 3000, 4), axis=-1)
    weights, _ = mixture(candidates, labels)
    np.testing.assert_allclose(weights, [0.5, 0.5, 0, 0], atol=0.1)


def test_its_validation_score_is_not_the_one_that_it_was_fitted_to():
    random = np.random.RandomState(0)
    fitted, held_out = [], []
    for _ in range(5):
        labels, noise = random.randint(2, size=60), softmax(random.randn(40, 60, 2), axis=-1)
        members = zip(noise, *mixture(noise, labels), strict=True)
        fitted += [sum(w * with_temperature(p, t) for p, w, t in members).argmax(1) == labels]
        held_out += [cross_validated(noise, labels).argmax(1) == labels]
    assert np.mean(held_out) < 0.56 < 0.6 < np.mean(fitted)


def test_the_row_is_the_mixture_of_its_own_seeds_runs():
    results, store = train_here(STUDY)
    assert results.table["candidates"].tolist() == [2, 2, 2, 6]
    for record in ensembles(results):
        members = store.records(member.run_id for member in record.members).values()
        assert {member.spec.seed for member in members} == {record.spec.seed}
        mixed = sum(
            m.weight * with_temperature(store.outputs(m.run_id)["probabilities"], m.temperature)
            for m in record.members
        )
        test = draw_split(GRAPH, "random", record.spec.seed).test
        assert record.scores["test_accuracy"] == np.mean(
            mixed[test].argmax(1) == GRAPH.labels[test]
        )
        assert all(store.weight_files(member.run_id) for member in record.members)
    assert "the ensemble&#39;s members" in html(Analysis(results, "accuracy"))


def test_test_labels_change_no_prediction():
    test = draw_split(GRAPH, "random", 0).test
    changed = with_labels(GRAPH, test, (GRAPH.labels[test] + 1) % 3)
    both = [train_here(replace(STUDY, datasets=graph, seeds=[0])) for graph in (GRAPH, changed)]
    before, after = (s.outputs(ensembles(r)[0].spec.run_id)["probabilities"] for r, s in both)
    np.testing.assert_allclose(before, after, atol=1e-6)


def test_predict_uses_it_on_any_graph():
    train_here(STUDY)
    stored = label_nodes()
    assert [winner.spec.model for winner in stored.winners] == ["ensemble"] * 2
    np.testing.assert_allclose(
        label_nodes(graph=GRAPH).probabilities, stored.probabilities, atol=1e-4
    )
    for other in (label_nodes(refit=True), label_nodes(graph=toy_graph(150, seed=1))):
        assert (other.table["label"] == other.table["given_label"]).mean() > 0.8
    assert label_nodes(model="gcn").winners[0].spec.model == "gcn"


@pytest.mark.parametrize("lost", ["failed", "missing"])
def test_it_is_marked_while_a_candidate_is_lacking_and_then_built_again(lost):
    results, store = train_here(STUDY)
    spec = store.record(results.runs["run_id"][0]).spec
    store.record_file(spec.run_id).unlink()
    if lost == "failed":
        store.add_failures([spec], "Diverged")
    [manifest] = store.manifests()
    build_ensembles(store, manifest)
    lacking = Results.of(store, manifest)
    assert lacking.table.iloc[-1][["n", lost]].tolist() == [2, 1]
    assert ensembles(lacking)[0].spec.run_id != ensembles(results)[0].spec.run_id
    assert ensembles(train_here(STUDY)[0]) == ensembles(results)


@pytest.mark.parametrize(
    ("nodes", "machines", "text_models"),
    [
        (2700, (2, 0), 3),
        (2700, (1, 0), 2),
        (2700, (4, 1), 4),
        (170_000, (2, 0), 1),
        (170_000, (16, 4), 4),
    ],
)
def test_the_portfolio_suits_the_graph_and_the_machine(nodes, machines, text_models, monkeypatch):
    monkeypatch.setattr(portfolio, "capacity", lambda: Capacity(*machines))
    graph = replace(GRAPH, ids=[*map(str, range(nodes))], texts=["word " * 200] * nodes)
    study = Study(portfolio_minutes=20)
    members = portfolio.members(study, graph)
    assert len({member.features for member in members}) == text_models
    assert {"mlp", "appnp", "gprgnn"} <= {member.model for member in members}
    assert portfolio.members(replace(study, seeds=range(50)), graph) == members
