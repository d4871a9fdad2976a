"""What every method in the registry must do."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import small_study, toy_graph, train_here, with_labels

from tagray import label_nodes
from tagray.data.splits import draw_split
from tagray.models import REGISTRY, find_method
from tagray.sweep.plan import plan_study
from tagray.training import loop

pytestmark = pytest.mark.parametrize("model", REGISTRY)

# (loop version, method version, training loss in epoch 3). Where the loss changes, stored runs no
# longer match the code: raise the version of whichever changed, then the figure.
GOLDEN = {
    "appnp": (1, 1, 1.04841),
    "gprgnn": (1, 1, 1.03861),
    "sign": (1, 1, 1.01312),
    "bert": (1, 1, 0.73356),
    "sbert": (1, 1, 0.68633),
    "deberta": (1, 1, 0.73356),
    "lora": (1, 1, 0.66926),
    "ia3": (1, 1, 0.67540),
    "prompt-tuning": (1, 1, 0.68308),
    "lst": (1, 1, 0.77523),
    "gat": (1, 1, 0.91462),
    "sage": (1, 2, 0.92308),
    "nodeformer": (1, 1, 2.12960),
    "graphformers": (1, 1, 0.68908),
    "simteg": (1, 2, 0.81904),
    "giant": (1, 2, 0.78794),
    "glem": (1, 2, 0.75017),
    "tape": (1, 2, 2.88831),
    "hybrid": (1, 1, 1.00737),
    "engine": (1, 1, 0.75455),
    "llaga": (1, 1, 2.39618),
    "mlp": (1, 1, 1.01985),
    "gcn": (1, 1, 0.97672),
    "sheaformer": (1, 1, 0.55044),
}


def outputs(study):
    results, store = train_here(study)
    assert results.complete, results.runs["error"].tolist()
    return [store.outputs(run_id) for run_id in results.runs["run_id"]]


def test_learns_a_small_graph(model, lm):
    results, _ = train_here(small_study(model, lm, settings={"epochs": 30, "patience": 8}))
    assert results.table["mean"][0] > 85


def test_a_seed_decides_the_run(model, lm):
    first, other = outputs(small_study(model, lm, seeds=[0, 1], split="fixed"))
    [again] = outputs(small_study(model, lm, split="fixed", out="elsewhere"))
    assert np.array_equal(first["probabilities"], again["probabilities"])
    assert not np.allclose(first["probabilities"], other["probabilities"])


def test_labels_outside_training_and_validation_change_no_prediction(model, lm):
    graph = toy_graph()
    outputs(small_study(model, lm, graph, seeds=[1], ratios=[0.3]))  # It warms the cache.
    split = draw_split(graph, "random", 0)
    unseen = np.setdiff1d(np.arange(graph.num_nodes), [*split.at(0.3).train, *split.val])
    changed = with_labels(graph, unseen, (graph.labels[unseen] + 1) % 3)
    [before], [after] = (outputs(small_study(model, lm, g, ratios=[0.3])) for g in (graph, changed))
    assert np.array_equal(before["probabilities"], after["probabilities"])


def test_resumes_and_extends(model, lm):
    study = small_study(model, lm)
    train_here(study)
    assert plan_study(study).pending().trials == []
    [trial] = plan_study(replace(study, seeds=[0, 7])).pending().trials
    assert [run.seed for run in trial.runs] == [7]


def test_reloaded_weights_give_the_stored_probabilities(model, lm, empty_cache):
    graph = toy_graph()
    train_here(small_study(model, lm, graph))
    empty_cache.rename("lost")
    stored, reloaded = label_nodes(), label_nodes(graph=graph)
    np.testing.assert_allclose(reloaded.probabilities, stored.probabilities, atol=1e-5)


@pytest.mark.parametrize("executor", ["plain", "stacked"])
def test_copes_with_awkward_graphs(model, lm, executor):
    graph = toy_graph(30)
    graph = replace(
        with_labels(graph, [0, 1, 2, 3], [-1, -1, -1, 3]),
        classes=(*graph.classes, "lonely"),
        texts=["", "wing", *graph.texts[2:-1], ""],
        edges=graph.edges[:0],
    )
    [run] = outputs(small_study(model, lm, graph, {"epochs": 2}, executor=executor))
    assert run["probabilities"].shape == (30, 4)
    np.testing.assert_allclose(run["probabilities"].sum(1), 1, rtol=1e-5)


def test_golden_loss(model, lm):
    [run] = outputs(small_study(model, lm, settings={"epochs": 3}))
    found = (loop.VERSION, find_method(model).version, float(run["curve.train_loss"][-1]))
    assert found == pytest.approx(GOLDEN[model], rel=1e-3)
