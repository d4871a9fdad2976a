from dataclasses import replace

import pytest
import torch
from helpers import cache, checkpoint, opened, schedule, small_study, toy_graph, train_here

from tagray import TagrayError
from tagray.lm.frozen import load
from tagray.models.sheaformer.pretraining import NextToken
from tagray.sweep.axes import parse_axes
from tagray.sweep.plan import plan_study
from tagray.training.batch import Batch
from tagray.training.loop import new_executor, new_model


def pretrainings(study):
    return {trial.inputs.pretrained.key for trial in plan_study(study).work.trials}


def test_one_pretraining_serves_the_grid_unless_asked_otherwise(lm):
    def study(**settings):
        grid = {"lr": [0.1, 0.01], "batch_size": [8, 16]} | settings
        return small_study("sheaformer", lm, settings=grid, seeds=[0, 1, 2], ratios=[0.1, 0.6])

    assert len(pretrainings(study())) == 1
    assert len(pretrainings(study(stalk=[2, 3]))) == 2
    assert len(pretrainings(study(pretrain_per_seed=True))) == 3


def test_pretraining_lowers_the_next_token_loss_through_a_frozen_head(lm):
    settings = {"pretrain_epochs": 20, "pretrain_lr": 0.01}
    trial, graph = opened(small_study("sheaformer", lm, settings=settings), torch.float32)
    language_model = load(checkpoint(lm)).model
    model = NextToken(trial.inputs.pretrained, graph.sizes, cache(), language_model.lm_head)
    before = model.loss(Batch(graph, model.hops, None), None)
    model.load_state_dict(model.state_dict() | graph.pretrained)
    after = model.loss(Batch(graph, model.hops, None), None)
    assert after < before - 1

    after.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    assert all(parameter.grad is None for parameter in language_model.parameters())


def test_fine_tuning_starts_from_pretraining_and_trains_every_part(lm):
    trial, graph = opened(
        small_study("sheaformer", lm, settings={"weight_decay": 0}), torch.float32
    )
    start = new_model(trial.method, trial.config, graph, seed=0).state_dict()
    assert {name for name in start if name.startswith("adapter.")} == graph.pretrained.keys()
    assert all(start[name].equal(value) for name, value in graph.pretrained.items())

    executor = new_executor(trial.method, trial.config, graph, [schedule(trial, 0)], stacked=False)
    executor.train_epoch(0)
    assert not [name for name, v in executor.model.state_dict().items() if v.equal(start[name])]


def test_logits_depend_on_the_relations_and_the_prompt(lm):
    trial, graph = opened(small_study("sheaformer", lm))
    model = new_model(trial.method, trial.config, graph, seed=0)
    torch.nn.init.normal_(model.head.weight)
    inputs = [graph.edges["relation"].requires_grad_(), graph.nodes["prompted"].requires_grad_()]
    logits = model(Batch(graph, model.hops, None))
    assert all(gradient.any() for gradient in torch.autograd.grad(logits.sum(), inputs))
    prompt = trial.inputs.pretrained.states.task.prompt
    assert "birds, boats, bread" in prompt


def test_a_writer_or_the_datasets_own_edge_texts_replace_the_lm(
    lm, chat_lm, model_work, empty_cache
):
    graph = toy_graph(30)
    with_texts = replace(graph, edge_texts=[f"edge {'red ' * i}" for i in range(len(graph.edges))])
    train_here(small_study("sheaformer", lm, with_texts, {"fanout": None}))
    assert model_work["Generate"] == []
    assert {(text,) for text in with_texts.edge_texts} < set(model_work["Encode"])

    results, _ = train_here(
        small_study("sheaformer", lm, with_texts, {"fanout": None}, writer=chat_lm)
    )
    assert len(model_work["Generate"]) == len(graph.edges)
    assert results.table["text_model"][0] == "tiny-llama, written by tiny-chat"


def test_without_edge_text_or_a_prompt_none_is_written_or_read(lm, model_work, empty_cache):
    graph = replace(toy_graph(), classes=("0", "1", "2"))
    study = small_study("sheaformer", lm, graph, {"edge_text": False, "prompt": None})
    assert train_here(study)[0].complete
    assert (model_work["Generate"], len(model_work["Encode"])) == ([], 90)


def test_a_prompt_is_a_name_or_the_users_own_text(lm):
    axes = parse_axes([r'prompt=topic,"Is {this} {node}, then,\n{classes}?"'])
    trials = plan_study(small_study("sheaformer", lm, compare=axes)).work.trials
    assert [trial.inputs.pretrained.states.task.prompt for trial in trials] == [
        "\nIn one word, the topic of this document is",
        "Is {this} document, then,\nbirds, boats, bread?",
    ]
    with pytest.raises(TagrayError, match="must be task, question, topic, none"):
        plan_study(small_study("sheaformer", lm, settings={"prompt": "tpoic"}))


def test_early_exit_leaves_the_last_layer_to_the_nodes_whose_heads_disagree(lm):
    models = []
    for early_exit in (False, True):
        study = small_study("sheaformer", lm, toy_graph(noise=0.5), {"early_exit": early_exit})
        trial, graph = opened(study)
        executor = new_executor(trial.method, trial.config, graph, [schedule(trial, 0)], False)
        executor.train_epoch(0)
        models.append(executor.model)
    (without, model), batch, reached = models, Batch(graph, 2, None), []
    torch.testing.assert_close(model(batch), without(batch))

    states = model.adapter.states(batch, 0)
    heads = zip([*model.exits, model.head], states, strict=True)
    first, second, last = (head(model.fused(batch, state)) for head, state in heads)
    early = first.argmax(1) == second.argmax(1)
    model.adapter.layers[1].register_forward_hook(lambda _, __, out: reached.append(len(out)))
    torch.testing.assert_close(model.read_out(batch)["logits"], second.where(early[:, None], last))
    assert 0 < 90 - early.sum() == reached[0] < 90


def test_bare_class_numbers_are_refused(lm):
    graph = replace(toy_graph(), classes=("0", "1", "2"))
    with pytest.raises(TagrayError, match="bare numbers"):
        plan_study(small_study("sheaformer", lm, graph))
