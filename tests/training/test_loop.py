import numpy as np
import pytest
import torch
from helpers import opened, schedule, small_study, toy_graph, train_here
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from tagray.training import loop
from tagray.training.method import IGNORED, cross_entropy
from tagray.training.scores import scores


@given(st.integers(0, 999), st.integers(1, 30))
def test_scores_equal_scikit_learns(seed, count):
    torch.manual_seed(seed)
    logits, labels = torch.randn(count, 5), torch.randint(4, (count,))
    found, predicted = scores(logits, labels), logits.argmax(1)
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    assert found["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item())


def test_the_loss_equals_torchs():
    logits, labels = torch.randn(6, 4), torch.tensor([0, IGNORED, 3, 1, IGNORED, 1])
    expected = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.2)
    torch.testing.assert_close(cross_entropy(logits, labels, 0.2), expected)


def test_an_epoch_visits_each_training_node_once_in_its_own_order(lm):
    trial, _ = opened(small_study("gcn", lm, settings={"batch_size": 16}))
    run = schedule(trial, seed=0)
    first, second = run.epoch(0), run.epoch(1)
    real = first.outputs >= 0
    assert sorted(first.outputs[real].tolist()) == sorted(run.nodes)
    assert first.labels[real].tolist() == trial.graph.labels[first.outputs[real]].tolist()
    assert not first.outputs.equal(second.outputs)
    assert len({*first.noise.tolist(), *second.noise.tolist()}) == 2 * run.steps


@pytest.mark.parametrize("stop_on", ["loss", "accuracy", "macro-f1"])
def test_the_stored_run_is_that_of_its_best_epoch(lm, stop_on):
    settings = {"epochs": 80, "patience": 5, "lr": 0.1, "stop_on": stop_on}
    results, store = train_here(small_study("mlp", lm, toy_graph(noise=0.5), settings))
    run = results.runs.iloc[0]
    name = f"val_{stop_on.replace('-', '_')}"
    curve = store.outputs(run["run_id"])[f"curve.{name}"]
    assert run["epochs"] == len(curve) == run["best_epoch"] + 5
    assert run[name] == pytest.approx(curve.min() if stop_on == "loss" else curve.max())


def test_failures_are_recorded_and_retried_while_the_rest_finish(lm, monkeypatch):
    study, healthy = small_study("gcn", lm, settings={"lr": [0.01, 1e30]}, seeds=[0, 1]), loop.fit

    def short_of_memory(executor, *args):
        if executor.schedules[0].seed == 1:
            torch.empty(2**60, dtype=torch.int8)
        return healthy(executor, *args)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "fit", short_of_memory)
        results, _ = train_here(study)
    assert results.runs["status"].tolist() == ["done", "failed", "failed", "failed"]
    assert "allocate memory" in results.runs["error"][1]
    assert "Diverged" in results.runs["error"][2]

    again, _ = train_here(study)
    assert again.runs["status"].tolist() == ["done", "done", "failed", "failed"]
    assert again.runs["seconds"][0] == results.runs["seconds"][0]


def test_stored_scores_follow_from_the_stored_probabilities(lm):
    graph = toy_graph(noise=0.5)
    results, store = train_here(small_study("mlp", lm, graph))
    outputs = store.outputs(results.runs["run_id"][0])
    right = outputs["probabilities"].argmax(1) == graph.labels
    for part in ("val", "test"):
        assert results.runs[f"{part}_accuracy"][0] == pytest.approx(np.mean(right[outputs[part]]))
