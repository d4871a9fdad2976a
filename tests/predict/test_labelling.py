import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import small_study, toy_graph, train_here, with_labels, write_folder
from scipy.special import softmax

from tagray import TagrayError, label_nodes
from tagray.predict.calibration import fit_temperature, with_temperature
from tagray.training.schedule import Schedule


def grown(graph, count):
    """The graph with `count` unlabelled nodes put first, each linked to an old one of its topic."""
    new = toy_graph(count, seed=5)
    links = np.stack([np.arange(count), np.arange(count) + count], axis=1)
    return replace(
        graph,
        ids=[f"new{node}" for node in range(count)] + graph.ids,
        texts=new.texts + graph.texts,
        labels=np.concatenate([np.full(count, -1), graph.labels]),
        edges=np.concatenate([links, graph.edges + count]),
    ), np.array(new.classes)[new.labels]


def test_labels_are_the_mean_of_each_seeds_winner_at_the_largest_ratio(lm):
    graph = with_labels(toy_graph(noise=0.3), range(9), -1)
    study = small_study("gcn", lm, graph, {"lr": [1e-6, 0.05]}, seeds=[0, 1], ratios=[0.6, 0.1])
    results, store = train_here(study)
    winners = results.winners[results.winners["ratio"] == 0.6]
    members = []
    for run in map(store.outputs, winners["run_id"]):
        temperature = fit_temperature(run["probabilities"][run["val"]], graph.labels[run["val"]])
        members.append(with_temperature(run["probabilities"], temperature))
    expected, prediction = np.mean(members, axis=0), label_nodes()

    table = prediction.table
    assert table["id"].tolist() == graph.ids
    assert table["label"].tolist() == [graph.classes[c] for c in expected.argmax(1)]
    np.testing.assert_allclose(table["confidence"], expected.max(1), atol=1e-4)
    assert table["given_label"].tolist()[7:11] == ["", "", "birds", "boats"]
    assert f"Held-out accuracy: {100 * winners['test_accuracy'].mean():.2f}" in prediction.summary()


@pytest.mark.parametrize("distortion", [0.01, 1, 5])
def test_calibration_undoes_a_known_distortion(distortion):
    random = np.random.RandomState(0)
    logits = 2 * random.randn(4000, 4)
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    temperature = fit_temperature(softmax(distortion * logits, axis=1).astype(np.float32), labels)
    assert temperature == pytest.approx(distortion, rel=0.05)


def test_a_few_right_answers_do_not_give_certainty():
    probabilities = np.array([[0.6, 0.4], [0.4, 0.6]] * 4)
    temperature = fit_temperature(probabilities, np.array([0, 1] * 4))
    assert with_temperature(probabilities, temperature).max() == pytest.approx(0.9, abs=1e-3)


def test_new_nodes_cost_only_their_own_model_work(lm, empty_cache, model_work):
    graph = toy_graph()
    train_here(small_study("sheaformer", lm, graph, {"fanout": None}, seeds=[0, 1]))
    before = label_nodes().probabilities
    model_work["Encode"].clear()
    model_work["Generate"].clear()

    larger, truth = grown(graph, 12)
    prediction = label_nodes(graph=larger)
    assert len(model_work["Generate"]) == 12
    assert {(text,) for text in larger.texts} & set(model_work["Encode"]) == {
        (t,) for t in larger.texts[:12]
    }
    assert len(model_work["Encode"]) <= 24  # The new nodes and the new relations.
    assert np.mean(prediction.table["label"][:12] == truth) > 0.8
    # The scalers are the saved ones, so a node that the new ones cannot reach is unchanged.
    np.testing.assert_allclose(prediction.probabilities.loc["n89"], before.loc["n89"], atol=1e-5)


def test_a_new_graph_may_have_other_words_and_classes(lm):
    graph = toy_graph()
    train_here(small_study("mlp", lm, graph))
    other = replace(graph, texts=[f"{t} aardvark" for t in graph.texts], classes=("x", "y", "z"))
    prediction = label_nodes(graph=other)
    np.testing.assert_allclose(prediction.probabilities, label_nodes().probabilities, atol=1e-6)
    assert prediction.table["given_label"][0] == "x"


def test_only_winners_keep_weights_and_a_former_loser_gets_them_back(lm):
    results, store = train_here(small_study("gcn", lm, settings={"lr": [1e-6, 0.05]}))
    assert [store.weights_file(run_id).exists() for run_id in results.runs["run_id"]] == [
        False,
        True,
    ]
    train_here(small_study("gcn", lm, settings={"lr": 1e-6}))
    reloaded = label_nodes(graph=toy_graph())
    np.testing.assert_allclose(reloaded.probabilities, label_nodes().probabilities, atol=1e-2)
    train_here(small_study("gcn", lm, settings={"lr": [1e-6, 0.05, 0.04]}))
    assert all(store.weights_file(run_id).exists() for run_id in results.runs["run_id"])


def test_refit_trains_on_every_known_label(lm, monkeypatch):
    graph = with_labels(toy_graph(), range(9), -1)
    train_here(small_study("sheaformer", lm, graph, ratios=0.3))
    trained_on, epoch = set(), Schedule.epoch

    def recorded(schedule, number):
        trained_on.update(schedule.nodes.tolist())
        return epoch(schedule, number)

    monkeypatch.setattr(Schedule, "epoch", recorded)
    table = label_nodes(refit=True).table
    assert trained_on == set(range(9, 90))
    assert table["label"][:9].tolist() == list(graph.classes) * 3


def test_given_vectors_must_come_with_the_new_graph(lm):
    graph = toy_graph()
    np.save("x.npy", np.eye(3)[graph.labels])
    train_here(small_study("mlp", lm, graph, features="x.npy"))
    with pytest.raises(TagrayError, match=r"--features FILE\.npy"):
        label_nodes(graph=replace(graph, features=np.ones((90, 3))))
    assert label_nodes(graph=graph, features="x.npy").table.equals(label_nodes().table)


def test_choosing_among_datasets_and_methods(lm):
    graphs = [toy_graph(noise=0.7), replace(toy_graph(60), name="small")]
    train_here(small_study("gcn", lm, models=["mlp", "gcn"], datasets=graphs))
    with pytest.raises(TagrayError, match="--dataset: small, toy"):
        label_nodes()
    with pytest.raises(TagrayError, match="Did you mean gcn"):
        label_nodes(dataset="toy", model="gnc")
    assert len(label_nodes(dataset="small").table) == 60
    assert label_nodes(dataset="toy").winners[0].spec.model == "gcn"
    assert label_nodes(dataset="toy", model="mlp").winners[0].spec.model == "mlp"


def test_a_dataset_path_goes_by_its_content(lm):
    for folder, size in (("x/data", 60), ("y/data", 90)):
        train_here(small_study("mlp", lm, write_folder(toy_graph(size), Path(folder))))
    assert [len(label_nodes(dataset=path).table) for path in ("x/data", "y/data")] == [60, 90]
    write_folder(toy_graph(63), Path("x/data"))
    with pytest.raises(TagrayError, match="use --graph"):
        label_nodes(dataset="x/data")


def test_a_moved_model_is_found_once_the_study_has_seen_it(lm, encoder):
    train_here(
        small_study("mlp", lm, features=str(shutil.copytree(encoder, Path("old").resolve())))
    )
    Path("old").rename("new")
    with pytest.raises(TagrayError, match="If it has moved"):
        label_nodes(graph=toy_graph(seed=9))
    train_here(small_study("mlp", lm, features="./new"))
    assert len(label_nodes(graph=toy_graph(seed=9)).table) == 90
