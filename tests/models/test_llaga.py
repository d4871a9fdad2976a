from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import cache, opened, schedule, small_study, toy_graph, train_here
from torch.testing import assert_close

from tagray import TagrayError
from tagray.models.llaga.templates import laplacian_code
from tagray.sweep.plan import plan_study
from tagray.training.loop import new_executor, new_model

NAMES = ("birds", "old red boats", "old bread")
ROOTS = torch.tensor([4, 89, 31, 12])
THESIS = {"template": "nd", "prompt": "thesis", "centre_text": True}


def llaga(lm, causal=None, **settings):
    graph = replace(toy_graph(), class_names=NAMES)
    study = small_study("llaga", lm, graph, settings, lms=[causal or lm])
    trial, graph = opened(study, torch.float32)
    return trial, graph, new_model(trial.method, trial.config, graph, 0).eval()


def whole_prompt(model, graph, node):
    """One node's embeddings, with no padding and no cache."""
    question, _ = model.question(model.batch(graph, node[None]))
    return torch.cat([model._embed(graph.tables["prompt"]["before"]), question[0]])


def test_the_laplacian_code_is_the_eigenvectors_of_the_tree():
    tree = torch.zeros(111, 111)
    tree[0, 1:11] = 1
    for child in range(10):
        tree[1 + child, 11 + 10 * child : 21 + 10 * child] = 1
    tree = tree + tree.T
    scale = tree.sum(1).rsqrt().diag()
    laplacian, code = torch.eye(111) - scale @ tree @ scale, laplacian_code(10, 2)
    assert_close(code.T @ code, torch.eye(111))
    assert_close(code.T @ laplacian @ code, torch.linalg.eigvalsh(laplacian).diag())


def test_the_laplacian_code_does_not_depend_on_the_librarys_basis(monkeypatch):
    from scipy.linalg import eigh

    expected, result = laplacian_code(10, 2), type(np.linalg.eigh(np.eye(1)))
    monkeypatch.setattr(np.linalg, "eigh", lambda a: result(*eigh(a, driver="ev")))
    assert_close(laplacian_code(10, 2), expected)


def test_the_nd_sequence_is_the_padded_tree_in_level_order(lm):
    trial, graph, model = llaga(lm, template="nd")
    x, edges = graph.nodes["x"], trial.graph.edges
    sequences = model.graph_sequence(model.batch(graph, ROOTS))
    for root, sequence in zip(ROOTS, sequences, strict=True):
        assert_close(sequence[:, -13:], laplacian_code(3, 2))
        vectors = sequence[:, :-13]
        nodes = [int((x == v).all(1).nonzero()) if v.any() else None for v in vectors]
        assert nodes[0] == root
        for slot, node in enumerate(nodes[:4]):
            children = [child for child in nodes[3 * slot + 1 : 3 * slot + 4] if child is not None]
            neighbours = set(edges[(edges == node).any(1)].ravel()) - {node}
            assert set(children) <= neighbours
            assert len(set(children)) == min(3, len(neighbours))


def test_the_ho_sequence_is_the_mean_of_each_hop(lm):
    trial, graph, model = llaga(lm)
    mean = torch.nn.functional.normalize(graph.adjacency.to_dense(), p=1)
    x = torch.from_numpy(cache()[trial.inputs.nodes["x"].source]["x"])
    expected = torch.stack([x, mean @ x, mean @ mean @ x], 1)[ROOTS]
    assert_close(model.graph_sequence(model.batch(graph, ROOTS)), expected)


@pytest.mark.parametrize(("chat", "settings"), [(False, {}), (False, THESIS), (True, THESIS)])
def test_cached_scoring_equals_one_full_pass_per_label(lm, chat_lm, chat, settings):
    _, graph, model = llaga(lm, chat_lm if chat else lm, **settings)
    batch, expected = model.batch(graph, ROOTS), torch.zeros(4, 3)
    prompt, tokenizer = graph.tables["prompt"], model.tokenizer
    if chat:
        assert tokenizer.decode([prompt["before"][0], prompt["after"][-1]]) == "<user> <bot>"
    for row, node in enumerate(ROOTS):
        for column, name in enumerate(NAMES):
            answer = torch.tensor(tokenizer(f"{name} </s>").input_ids)
            embeddings = torch.cat([whole_prompt(model, graph, node), model._embed(answer[:-1])])
            logits = model.language_model(inputs_embeds=embeddings[None]).logits[0, -len(answer) :]
            expected[row, column] = logits.log_softmax(1).gather(1, answer[:, None]).sum()
    assert_close(model(batch), expected, atol=1e-4, rtol=0)

    labels = torch.tensor([0, 1, 2, 1])
    per_token = expected[range(4), labels] / torch.tensor([2, 4, 3])[labels]
    gradients = []
    for model.recomputes in (False, True):
        assert_close(loss := model.train().loss(batch, labels), -per_token.mean())
        gradients.append(torch.autograd.grad(loss, model.projector[0].weight))
    assert_close(*gradients)


def test_generation_equals_transformers(lm):
    _, graph, model = llaga(lm, **THESIS)
    batch = model.batch(graph, ROOTS)
    for node, ours in zip(ROOTS, model.generate(batch, *model.asked(batch)), strict=True):
        [ids] = model.language_model.generate(
            inputs_embeds=whole_prompt(model, graph, node)[None], max_new_tokens=4, do_sample=False
        )
        assert ours == model.tokenizer.decode(ids[ids != 2])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8", "nf4"])
def test_only_the_projector_learns(lm, precision):
    study = small_study("llaga", lm, settings={"projector": "mlp"}, precision=precision)
    trial, graph = opened(study, torch.float32)
    executor = new_executor(trial.method, trial.config, graph, [schedule(trial, 0, 0.2)], False)
    before = {name: value.clone() for name, value in executor.weights.items()}
    assert executor.train_epoch(0).isfinite()
    assert {name.split(".")[0] for name in before} == {"projector"}
    assert not [name for name, value in executor.weights.items() if value.equal(before[name])]
    assert all(p.grad is None for p in executor.model.language_model.parameters())


def test_strict_matching_keeps_the_answers_and_counts_an_invalid_one_as_wrong(lm):
    scorings = {"scoring": ["likelihood", "generation"]}
    results, store = train_here(small_study("llaga", lm, settings={"epochs": 1}, compare=scorings))
    run, graph = results.runs.iloc[1], toy_graph()
    test = store.outputs(run["run_id"])["test"]
    answers = pd.read_csv(store.notes_file(run["run_id"]), keep_default_na=False)["answer"][test]
    assert run["test_invalid"] == (~answers.isin(graph.classes)).mean() > 0
    assert run["test_accuracy"] == (answers == np.array(graph.classes)[graph.labels[test]]).mean()
    alone, _ = train_here(small_study("llaga", lm, settings={"epochs": 1}, out="alone"))
    assert alone.runs["test_loss"][0] == pytest.approx(results.runs["test_loss"][0])


def test_what_cannot_work_is_refused_before_training(lm, encoder):
    with pytest.raises(TagrayError, match="not a causal language model"):
        plan_study(small_study("llaga", lm, lms=[encoder]))
    with pytest.raises(TagrayError, match=r"reads 640 tokens.* 931 of them for the graph"):
        plan_study(small_study("llaga", lm, settings={"template": "nd", "fanout": 30}))


def test_a_long_text_is_cut_to_fit_the_context(lm, chat_lm):
    graph = toy_graph(20)
    graph = replace(graph, texts=["wing " * 2000, *graph.texts[1:]])
    options = {"lms": [chat_lm], "max_tokens": 2000, "compare": {"scoring": ["generation"]}}
    assert train_here(small_study("llaga", lm, graph, THESIS | {"epochs": 1}, **options))[
        0
    ].complete
