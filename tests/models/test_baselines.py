"""The part that makes each of SheaFormer's baselines itself."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    cache,
    opened,
    save_tiny_model,
    schedule,
    small_study,
    toy_graph,
    train_here,
    with_labels,
)
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tagray import TagrayError, label_nodes
from tagray.data.splits import draw_split
from tagray.models import REGISTRY
from tagray.models.glem import PseudoLabels
from tagray.models.nodeformer import linear_attention, random_features
from tagray.models.tape import Guesses
from tagray.stages.adjacency import Adjacency
from tagray.stages.writing import GivenRelations
from tagray.store.cache import in_build_order
from tagray.sweep.plan import plan_study
from tagray.training.batch import Batch
from tagray.training.loop import new_executor, new_model
from tagray.training.trained import Trained


@pytest.fixture(scope="module")
def models(lm, encoder, chat_lm, tmp_path_factory):
    deberta = save_tiny_model(tmp_path_factory.mktemp("models") / "tiny-deberta", "deberta")
    return {"llama": lm, "bert": encoder, "gpt2": chat_lm, "deberta": deberta}


def after_an_epoch(study):
    """The model, and the names of all of its parameters that changed."""
    trial, graph = opened(study, torch.float32)
    executor = new_executor(trial.method, trial.config, graph, [schedule(trial, 0)], False)
    before = {name: p.clone() for name, p in executor.model.named_parameters()}
    assert executor.train_epoch(0).isfinite()
    parameters = executor.model.named_parameters()
    return executor.model, {name for name, p in parameters if not p.equal(before[name])}


def trainings(study):
    stages = in_build_order(plan_study(study).work.stages)
    return [stage for stage in stages if isinstance(stage, Trained)]


def test_there_are_24_methods():
    assert len(REGISTRY) == 24


@pytest.mark.parametrize("kind", ["bert", "deberta"])
def test_full_fine_tuning_in_16_bits_keeps_its_weights_in_32(lm, models, kind):
    study = small_study(kind, lm, settings={"encoder": models[kind]}, precision="bf16")
    assert {p.dtype for p in after_an_epoch(study)[0].parameters()} == {torch.float32}


@pytest.mark.parametrize("kind", ["bert", "deberta"])
def test_full_fine_tuning_changes_every_matrix_even_in_a_quantised_study(lm, models, kind):
    study = small_study(kind, lm, settings={"encoder": models[kind]}, precision="nf4")
    model, changed = after_an_epoch(study)
    assert {name for name, p in model.named_parameters() if p.dim() > 1} <= changed
    assert model.checkpoint.precision == "fp32"


@pytest.mark.parametrize(
    ("method", "kind", "precision", "places"),
    [
        ("lora", "llama", "fp32", ["q_proj.lora", "v_proj.lora"]),
        ("lora", "llama", "nf4", ["q_proj.lora", "v_proj.lora"]),
        ("lora", "llama", "int8", ["q_proj.lora", "v_proj.lora"]),
        ("lora", "bert", "bf16", ["query.lora", "value.lora"]),
        ("lora", "deberta", "fp32", ["in_proj.lora"]),
        ("ia3", "llama", "nf4", ["k_proj.ia3", "v_proj.ia3", "down_proj.ia3"]),
        ("ia3", "bert", "fp32", ["key.ia3", "value.ia3", "0.output.dense.ia3", "1.output.dense"]),
        ("ia3", "gpt2", "fp32", ["c_attn.ia3", "mlp.c_proj.ia3"]),
        ("prompt-tuning", "llama", "nf4", ["prompt_encoder"]),
        ("prompt-tuning", "bert", "fp32", ["prompt_encoder"]),
        ("lst", "llama", "nf4", ["side.", "gates.", "down.", "up."]),
        ("lst", "deberta", "fp32", ["side.", "gates.", "down.", "up."]),
    ],
)
def test_an_adapter_learns_where_it_should_and_the_backbone_gets_no_gradient(
    lm, models, method, kind, precision, places
):
    settings = {"encoder": models[kind], "gradient_checkpointing": precision == "nf4"}
    model, changed = after_an_epoch(small_study(method, lm, settings=settings, precision=precision))
    places = [*places, "head."]
    assert all(any(place in name for name in changed) for place in places)
    with_gradient = {name for name, p in model.named_parameters() if p.grad is not None}
    assert with_gradient == model.learned().keys() >= changed
    assert all(any(place in name for place in places) for name in with_gradient)


def test_no_backward_pass_enters_lsts_backbone(lm):
    trial, graph = opened(small_study("lst", lm), torch.float32)
    model, tracked = new_model(trial.method, trial.config, graph, 0).train(), []
    for layer in model.language_model.layers:
        layer.register_forward_hook(lambda _, __, out: tracked.append(out.requires_grad))
    assert model(model.batch(graph, torch.arange(4))).requires_grad
    assert tracked == [False, False]
    assert model.side[0].linear1.in_features == 64 // 8


@pytest.mark.parametrize("method", ["sbert", "lora", "prompt-tuning", "lst", "graphformers"])
def test_a_nodes_embedding_does_not_depend_on_its_batch(lm, method):
    trial, graph = opened(small_study(method, lm), torch.float32)
    model, nodes = new_model(trial.method, trial.config, graph, 0).eval(), torch.arange(80, 90)
    alone = torch.cat([model.embed(model.batch(graph, node[None])) for node in nodes])
    assert_close(model.embed(model.batch(graph, nodes)), alone)


@pytest.mark.parametrize("kind", ["bert", "deberta"])
def test_graphformers_centre_hears_a_neighbours_text_through_the_inner_layers(lm, models, kind):
    def centres_cls(graph):
        study = small_study("graphformers", lm, graph, {"encoder": models[kind]})
        trial, tensors = opened(study, torch.float32)
        model, states = new_model(trial.method, trial.config, tensors, 0).eval(), []
        for layer in model.language_model.encoder.layer:
            layer.output.register_forward_hook(lambda _, __, out: states.append(out[0, 1]))
        model(model.batch(tensors, torch.tensor([0])))
        return states

    graph = replace(toy_graph(30), edges=np.array([[0, 1], [1, 2]]))
    first, second = centres_cls(graph)
    for node, is_heard in ((1, True), (2, False)):
        texts = [*graph.texts[:node], "oven loaf", *graph.texts[node + 1 :]]
        changed = centres_cls(replace(graph, texts=texts))
        assert_close(changed[0], first)
        assert torch.allclose(changed[1], second, atol=1e-5) != is_heard


def test_nodeformers_attention_approaches_softmax_as_features_grow():
    torch.manual_seed(0)
    q, k, v = (0.4 * torch.randn(50, 2, 8).double() for _ in range(3))
    weights = torch.rand(50, 2, 3).double()
    scores = torch.einsum("nhd,uhd->nuh", q, k)[..., None] + weights.log()
    exact = torch.einsum("nuhs,uhd->nhd", scores.softmax(1), v) / 3

    def error(count):
        features = random_features(q, k, torch.randn(8, count).double())
        return (linear_attention(*features, v, weights) - exact).norm() / exact.norm()

    errors = [error(count) for count in (16, 256, 16_384)]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 0.1 < errors[0]


def test_nodeformer_takes_linear_memory_and_has_noise_bias_and_edge_loss(lm):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    sizes = []
    for num_nodes in (300, 1200):
        trial, graph = opened(small_study("nodeformer", lm, toy_graph(num_nodes)), sparse=True)
        model, batch = new_model(trial.method, trial.config, graph, 0), Batch(graph, 1, None)
        with Largest() as largest:
            logits, edge_loss = model.logits_and_edge_loss(batch)
        sizes.append(largest.size)
    assert sizes[1] < 4.2 * sizes[0] < 1200**2
    assert torch.autograd.grad(edge_loss, model.layers[0].qkv.weight, retain_graph=True)[0].any()
    assert torch.autograd.grad(logits.sum(), model.layers[0].hop_bias)[0].all()
    assert not torch.allclose(model(batch), logits)
    assert_close(model.eval()(batch), model(batch))


def test_a_stage_that_saw_labels_serves_the_grid_but_no_other_split(lm):
    study = small_study("simteg", lm, settings={"lr": [0.1, 0.01]}, seeds=[0, 1], ratios=[0.3, 0.6])
    stages = trainings(study)
    assert len(stages) == 4
    assert {(stage.method.__name__, stage.config.rank) for stage in stages} == {("LoRA", 4)}

    graph, split = toy_graph(), draw_split(toy_graph(), "random", 0)
    [key] = [stage.key for stage in trainings(small_study("simteg", lm, graph))]
    for part, is_seen in ((split.train, True), (split.val, True), (split.test, False)):
        changed = with_labels(graph, part[:1], (graph.labels[part[:1]] + 1) % 3)
        assert (trainings(small_study("simteg", lm, changed))[0].key != key) == is_seen


def test_a_grids_runs_share_one_copy_of_their_lm_and_a_losers_is_deleted(lm):
    settings = {"lr": [0.1, 0.01], "lm_lr": [1e-3, 2e-3]}
    results, store = train_here(small_study("simteg", lm, settings=settings))
    [winner] = results.winners["run_id"]
    kept = {*store.root.glob("weights/*"), *store.root.glob("fitted/*")}
    assert kept == set(store.weight_files(winner))
    assert len(kept) == 3  # The GNN, the LM and the scaler.
    assert results.runs["lm_seconds"].gt(0).all()


def test_giant_learns_the_neighbours_coarse_to_fine_and_never_reads_a_label(lm):
    graph = toy_graph()
    settings = {"lm_epochs": 6}
    coarse, fine = trainings(small_study("giant", lm, graph, settings, seeds=[0, 1]))
    shuffled = replace(graph, labels=np.roll(graph.labels, 1))
    assert trainings(small_study("giant", lm, shuffled, settings))[1].key == fine.key
    assert (fine.supervision, fine.inputs.pretrained.key) == (None, coarse.key)
    assert (coarse.config.splits, fine.config.splits) == (2, 3)
    assert (fine.inputs.adjacency.graph.labels == -1).all()

    cache().build([fine])
    clusters = cache()[fine.inputs.tables["tree"]]["clusters"]
    assert (clusters[1:] // 2 == clusters[:-1]).all()
    assert set(np.bincount(clusters[3])) == {11, 12}
    tensors = fine._open(cache())
    model = new_model(fine.method, fine.config, tensors, 0).eval()
    batch = model.batch(tensors, torch.arange(90))
    untrained = model.loss(batch, None)
    model.load_learned(cache()[fine].arrays())
    assert model.loss(batch, None) < 0.9 * untrained


def test_glem_trains_in_both_directions(lm):
    study = small_study("glem", lm, toy_graph(noise=0.5), {"rounds": 2})
    lm0, gnn1, lm1, gnn2, lm2 = trainings(study)
    trial, graph = opened(study)

    def teacher(inputs):
        return inputs.tables["pseudo"].teacher.weights.key

    students = (lm1.inputs, gnn2.inputs, lm2.inputs, trial.inputs)
    assert list(map(teacher, students)) == [gnn1.key, lm1.key, gnn2.key, lm2.key]
    assert (lm1.inputs.pretrained.key, lm2.inputs.pretrained.key) == (lm0.key, lm1.key)

    stage, train = lm1.inputs.tables["pseudo"], lm0.supervision.train
    label, weight = cache()[stage]["label"], cache()[stage]["weight"]
    others = np.setdiff1d(np.arange(90), train)
    assert (label[train] == trial.graph.labels[train]).all()
    assert (label[others] == cache()[stage.teacher]["logits"].argmax(1)[others]).all()
    assert [weight[train].sum(), weight[others].sum()] == pytest.approx([45, 45])

    deaf = PseudoLabels(stage.teacher, stage.supervision, 0)
    alone = replace(lm1, inputs=replace(lm1.inputs, tables=lm1.inputs.tables | {"pseudo": deaf}))
    cache().build([alone])
    assert not np.allclose(cache()[alone]["head.weight"], cache()[lm1]["head.weight"])
    model, batch = new_model(trial.method, trial.config, graph, 0), Batch(graph, 2, None)
    before = model.loss(batch, None)
    graph.tables["pseudo"]["label"][others] = 0
    assert model.loss(batch, None) != before


def test_tape_averages_three_gnns_over_two_lms_and_the_guesses(lm):
    study = small_study("tape", lm)
    on_texts, on_explanations = (stage.inputs.tables["tokens"].source for stage in trainings(study))
    assert (on_texts.name, on_explanations.title) == ("toy", "explanations")
    trial, graph = opened(study)
    model, batch = new_model(trial.method, trial.config, graph, 0), Batch(graph, 2, None)
    inputs = [graph.nodes[name].requires_grad_() for name in ("x", "explanation", "guesses")]
    logits = model.each_gnn(batch)
    assert_close(model(batch), logits.mean(0))
    for own in range(3):
        gradients = torch.autograd.grad(logits[own].sum(), inputs, retain_graph=True)
        assert [bool(g.any()) for g in gradients] == [other == own for other in range(3)]


def test_tapes_guesses_are_the_classes_in_the_order_named():
    texts = ["C++, then baby products, c++ again, Baby and cars.", "Babylon", "Cars"]
    graph = replace(toy_graph(), edges=toy_graph().edges[:3], edge_texts=texts)
    stage = Guesses(GivenRelations(Adjacency(graph)), ("Baby", "Baby Products", "C++", "Cars"), 3)
    cache().build([stage])
    x = cache()[stage]["x"].reshape(3, 3, 4)
    assert [ranks.nonzero()[1].tolist() for ranks in x] == [[2, 1, 0], [], [3]]


@pytest.mark.parametrize("method", ["lora", "glem", "giant"])
def test_labels_a_larger_graph_and_refits(lm, method):
    train_here(small_study(method, lm))
    larger = toy_graph(150, seed=1)
    for options in ({"graph": larger}, {"graph": larger, "refit": True}):
        table = label_nodes(**options).table
        assert (table["label"] == table["given_label"]).mean() > 0.7


def test_a_causal_model_is_refused_where_the_first_token_must_see_the_text(lm):
    for method, message in (("bert", "first token sees no text"), ("graphformers", "an encoder")):
        with pytest.raises(TagrayError, match=message):
            plan_study(small_study(method, lm, settings={"encoder": lm}))
