from dataclasses import replace

import numpy as np
import pytest
from helpers import cache, small_study, toy_graph, train_here, with_labels

from tagray import Study, TagrayError
from tagray.sweep import resources, text_models
from tagray.sweep.axes import parse_axes
from tagray.sweep.cluster import Machines
from tagray.sweep.estimate import estimate
from tagray.sweep.plan import plan_study


def points(study):
    return [(p.model, p.compared, p.tuned) for p in plan_study(study).manifest.points]


def ids(study):
    return set(plan_study(study).manifest.run_ids)


def test_axes_apply_to_the_methods_that_have_them(lm):
    study = Study(
        models=["gcn", "sheaformer"],
        datasets=toy_graph(),
        lms=lm,
        grid=parse_axes(["lr=0.1,1e-1,0.2", "sheaformer.lr=0.3", "hidden=8,8"]),
        compare=parse_axes(["fanout=none,5"]),
    )
    assert points(study) == [
        ("gcn", {}, {"lr": 0.1}),
        ("gcn", {}, {"lr": 0.2}),
        ("sheaformer", {"fanout": None}, {}),
        ("sheaformer", {"fanout": 5}, {}),
    ]
    configs = [trial.config for trial in plan_study(study).work.trials]
    assert (configs[0].hidden, configs[-1].lr) == (8, 0.3)


def test_tune_adds_the_default_grid_under_the_users_axes():
    study = Study(models="gcn", datasets=toy_graph(), tune=True, compare={"lr": [0.5]})
    assert points(study) == [("gcn", {"lr": 0.5}, {"weight_decay": d}) for d in (5e-5, 5e-4)]


def test_options_replace_a_scripts_axes_key_by_key():
    declared = Study(models="gcn", grid={"gcn.lr": [1, 2], "gcn.hidden": [3], "epochs": [4]})
    assert declared.overridden(grid={"lr": [5]}).grid == {
        "gcn.hidden": [3],
        "epochs": [4],
        "lr": [5],
    }
    assert "epochs" not in declared.overridden(compare={"epochs": [1, 2]}).grid
    assert declared.overridden(models=["mlp"]).grid == {"epochs": [4]}


def test_a_scripts_ratios_do_not_apply_to_an_own_split():
    graph = replace(toy_graph(), own_splits=np.resize([1, 2, 3], (1, 90)), default_split="own")
    declared = Study(
        models="gcn", datasets=graph, seeds=0, ratios=[0.1, 0.6], ratios_on_own_split=False
    )

    def ratios(**options):
        return [run.ratio for run in plan_study(declared.overridden(**options)).work.trials[0].runs]

    assert (ratios(), ratios(ratios=[0.2]), ratios(split="random")) == (["all"], [0.2], [0.1, 0.6])


def test_small_sizes_belong_to_the_built_in_graph_alone(lm):
    def sizes(dataset):
        [trial] = plan_study(Study(models="sheaformer", datasets=dataset, lms=lm)).work.trials
        return trial.runs[0].text.max_tokens, trial.config.relation_tokens, trial.config.epochs

    assert (sizes("scipy"), sizes(toy_graph())) == ((48, 16, 30), (512, 50, 100))


def test_a_run_is_named_by_its_content(lm, chat_lm):
    study, graph = small_study("sheaformer", lm), toy_graph()
    for same in (
        {"name": "other"},
        {"executor": "stacked"},
        {"datasets": replace(graph, name="x")},
    ):
        assert ids(replace(study, **same)) == ids(study)
    changes = [
        *({"seeds": 1}, {"ratios": 0.3}, {"split": "fixed"}, {"metric": "macro-f1"}),
        *({"lms": chat_lm}, {"writer": chat_lm}, {"precision": "nf4"}, {"max_tokens": 9}),
        *({"grid": study.grid | {"dropout": 0.1}}, {"datasets": with_labels(graph, 0, 1)}),
    ]
    assert len(ids(study).union(*(ids(replace(study, **c)) for c in changes))) == len(changes) + 1


def test_another_machine_keeps_the_stores_precision(lm, monkeypatch):
    study = small_study("mlp", lm, features=lm)
    train_here(study)
    monkeypatch.setattr(text_models, "native_precision", lambda: "bf16")
    assert plan_study(study).pending().trials == []
    assert ids(replace(study, out="fresh")) != ids(study)


def test_graphs_of_one_name_keep_rows_of_their_own():
    study = Study(models="mlp", datasets=[toy_graph(), toy_graph(seed=1), toy_graph()])
    assert [point.dataset for point in plan_study(study).manifest.points] == ["toy", "toy (2)"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"models": "sheafformer"}, "Unknown method 'sheafformer'. Did you mean sheaformer"),
        ({"datasets": "corra"}, "Unknown dataset 'corra'. Did you mean cora"),
        ({"grid": {"batchsize": 3}}, "Did you mean batch_size"),
        ({"grid": {"mlp.lr": 3}}, "Unknown method 'mlp'"),
        ({"grid": {"lr": -1}}, "gcn.lr cannot be -1"),
        ({"grid": {"lr": "nan"}}, "gcn.lr cannot be 'nan'"),
        ({"grid": {"lr": []}}, "has no values"),
        ({"grid": {"lr": 1}, "compare": {"lr": 2}}, "both tuned"),
        ({"grid": dict.fromkeys(["lr", "hidden", "epochs"], range(1, 99))}, "100,000 runs"),
        ({"features": "tf-idf"}, "Did you mean tfidf"),
        ({"features": "given"}, "comes with no node vectors"),
        ({"features": "lost.npy"}, "Cannot use lost.npy"),
        ({"features": "./lost"}, "folder ./lost does not exist"),
        ({"out": "/dev/null/results"}, "/dev/null is not a folder"),
        ({"ratios": 0.7}, "pool allows 1 to 54"),
        ({"ratios": 0.001}, "asks for 0 of 90"),
        ({"ratios": 60}, "ratios cannot be 60"),
        ({"seeds": "a"}, "seeds cannot be 'a'"),
        ({"split": "own"}, "no split of its own"),
    ],
)
def test_mistakes_are_refused_while_planning(fields, message):
    with pytest.raises(TagrayError, match=message):
        plan_study(Study(**{"models": "gcn", "datasets": toy_graph()} | fields))


def test_a_misspelt_or_unsuitable_model_is_refused(encoder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(TagrayError, match="Did you mean HuggingFaceTB/SmolLM2-135M-Instruct"):
        plan_study(small_study("sheaformer", "HuggingFaceTB/SmolLM2-135-Instruct"))
    with pytest.raises(TagrayError, match="not a causal language model"):
        plan_study(small_study("sheaformer", encoder))


@pytest.mark.parametrize("option", ["lr", "lr=", "=1", "lr=1,,2"])
def test_unreadable_axes(option):
    with pytest.raises(TagrayError, match="KEY=V1,V2"):
        parse_axes([option])


def test_a_dry_run_estimates_from_a_rehearsal_and_then_from_earlier_runs(lm, empty_cache):
    study = small_study("sheaformer", lm, seeds=[0, 1])
    parts = {part.name: part for part in estimate(plan_study(study), cache())}
    assert [name for name, part in parts.items() if part.seconds is None] == ["pre-training"]
    assert parts["relations"].seconds > 0
    assert "few steps" in parts["2 runs of sheaformer on tiny-llama"].basis
    assert not list(empty_cache.glob("s*/*"))

    results, store = train_here(study)
    written = [path for root in (empty_cache, store.root) for path in root.rglob("*")]
    size = sum(path.stat().st_size for path in written if path.is_file())
    assert 0.5 < sum(part.disk_bytes for part in parts.values()) / size < 2
    [more] = estimate(plan_study(replace(study, seeds=[0, 1, 2])), cache())
    assert more.seconds == pytest.approx(results.runs["seconds"].mean())


@pytest.mark.parametrize(("model_gib", "workers", "cards"), [(1, 8, 1), (14, 8, 1), (140, 2, 3)])
def test_a_model_gets_as_many_cards_as_it_needs(model_gib, workers, cards, monkeypatch):
    monkeypatch.setattr(resources, "card_bytes", lambda: 80 << 30)
    machines = Machines(cpus=32, gpus=8, node_cpus=16, node_memory=1 << 40, node_gpus=4)
    found, options = resources.stage_workers(machines, model_gib << 30)
    assert (found, options["num_gpus"]) == (workers, cards)
