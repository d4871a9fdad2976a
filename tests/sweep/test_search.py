import base64
import os
import pickle
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from helpers import cache, toy_graph, train_here, with_labels
from optuna.samplers import TPESampler
from ray import tune
from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule
from ray.tune.search.optuna import OptunaSearch

from tagray import Study, TagrayError
from tagray.data.splits import draw_split
from tagray.report.analysis import Analysis
from tagray.report.page import html
from tagray.report.results import Results
from tagray.sweep.axes import parse_axes
from tagray.sweep.plan import plan_study
from tagray.sweep.searchers import described, packed, unpacked

SPACE = {"lr": tune.loguniform(1e-5, 1e-1), "hidden": [4, 16], "epochs": 20}


def study(**fields):
    graph = toy_graph(noise=0.4)
    return Study(
        **{"models": "mlp", "datasets": graph, "seeds": [0, 1], "grid": SPACE, "samples": 6}
        | fields
    )


def tried(results, seed=0):
    return results.runs.loc[results.runs["seed"] == seed, "tuned"].tolist()


def test_random_draws_are_an_ordinary_grid_that_a_larger_budget_extends():
    results, _ = train_here(study())
    assert tried(results, 0) == tried(results, 1)
    assert results.table[["n", "candidates"]].to_numpy().tolist() == [[2, 6]]
    assert plan_study(study(samples=8)).pending().num_runs == 4
    as_text = parse_axes(["lr=loguniform(1e-5, 1e-1)", "hidden=4,16", "epochs=20"])
    assert not plan_study(study(grid=as_text)).pending()


def test_samples_make_budgets_equal():
    points = plan_study(
        study(models=["gcn", "gprgnn"], grid={}, tune=True, samples=4)
    ).manifest.points
    assert [point.model for point in points] == ["gcn"] * 4 + ["gprgnn"] * 4


@pytest.mark.parametrize("searcher", ["optuna", OptunaSearch(seed=1)], ids=["name", "object"])
def test_a_seeds_search_ignores_its_test_labels(searcher):
    """They are among the other seed's validation labels."""
    declared = study(searcher=searcher, scheduler="asha", samples=13)
    [graph] = declared.datasets
    test = draw_split(graph, "random", 0).test
    changed = with_labels(graph, test, (graph.labels[test] + 1) % 3)
    before, after = (train_here(replace(declared, datasets=g))[0] for g in (graph, changed))
    assert len(tried(before)) == 13
    assert tried(before, 0) == tried(after, 0)
    assert tried(before, 1) != tried(after, 1)
    own = before.runs["seed"] == 0
    assert before.runs["status"][own].tolist() == after.runs["status"][own].tolist()


def test_a_pruned_run_never_counts_as_finished():
    rates = {"lr": [0.03, 1e-5, 2e-5], "epochs": 20}
    asha = ASHAScheduler(max_t=12, grace_period=6, reduction_factor=2, metric="val_loss")
    results, store = train_here(study(grid=rates, seeds=[0], scheduler=asha))
    assert results.complete
    assert results.runs["status"].tolist() == ["done", "pruned", "pruned"]
    assert results.runs["epochs"].tolist() == [12, 6, 6]
    assert results.runs["test_accuracy"].isna().tolist() == [False, True, True]
    assert results.table[["n", "candidates", "pruned"]].to_numpy().tolist() == [[1, 3, 2]]
    assert "pruned 2 runs" in html(Analysis(results, "accuracy"))

    whole = plan_study(study(grid=rates | {"epochs": 12}, seeds=[0]))
    assert whole.pending().num_runs == 2
    assert Results.of(store, whole.manifest).runs["status"].tolist() == ["done", *["missing"] * 2]


@pytest.mark.parametrize("searcher", ["optuna", OptunaSearch()], ids=["seeded", "unseeded"])
def test_an_interrupted_search_continues(searcher):
    declared = study(searcher=searcher, scheduler="asha", seeds=[0])
    plan = plan_study(declared)
    plan.store.add_study(plan.manifest, plan.graphs)
    list(islice(plan.work.searches[0].steps(cache(), plan.store), 4))
    early = Results.of(plan.store, plan.manifest)
    assert early.table["missing"].tolist() == [2]
    records = plan.store.records()

    results, store = train_here(declared)
    assert results.complete
    assert tried(results)[:4] == tried(early)[:4]
    assert len(store.records()) == 6
    assert store.records(records) == records
    assert not plan_study(declared).pending()
    if searcher == "optuna":
        unbroken, _ = train_here(replace(declared, out="unbroken"))
        assert unbroken.runs[["tuned", "status"]].equals(results.runs[["tuned", "status"]])


def test_a_searcher_learns_where_the_good_settings_are():
    space = {"lr": tune.loguniform(1e-9, 1e-1), "epochs": 8}
    results, _ = train_here(study(grid=space, searcher="optuna", samples=15, seeds=[0, 1, 2]))
    late = results.runs.groupby("seed").tail(5)["tuned"].str.removeprefix("lr=").astype(float)
    assert np.median(late) > 1e-3  # That of random draws is 1e-5.


def test_a_space_smaller_than_the_budget_ends():
    results, _ = train_here(
        study(grid={"hidden": tune.choice([4, 8]), "epochs": 2}, searcher="optuna")
    )
    assert results.complete
    assert sorted(tried(results)) == ["hidden=4", "hidden=8"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"searcher": "optnua"}, "Give 'optuna'"),
        ({"scheduler": MedianStoppingRule()}, "Give 'asha'"),
        ({"scheduler": ASHAScheduler(time_attr="time_total_s")}, "counts epochs"),
        ({"searcher": OptunaSearch(metric="test_accuracy", mode="max")}, "cannot go by test_acc"),
        ({"compare": {"dropout": tune.uniform(0, 1)}}, "list them"),
        ({"grid": {"dropout": tune.uniform(0, 9)}, "searcher": "optuna"}, "dropout cannot be"),
        ({"grid": {"lr": tune.sample_from(lambda _: 1)}}, "sample_from"),
    ],
)
def test_mistakes_are_refused_in_the_plan(fields, message):
    with pytest.raises(TagrayError, match=message):
        plan_study(study(**fields))


def test_drawn_settings_that_do_not_go_together_are_passed_over():
    grid = {"hidden": tune.choice(np.arange(4, 20)), "heads": 4, "epochs": [2, 40]}
    for searcher in (None, "optuna"):
        declared = study(models="gat", grid=grid, seeds=[0], samples=3, searcher=searcher)
        results, _ = train_here(declared)
        assert results.runs["status"].tolist() == ["done"] * 3


def test_a_samplers_seed_names_the_search():
    seeds = [described(OptunaSearch(sampler=TPESampler(seed=seed))) for seed in (1, 1, 2)]
    assert seeds[0] == seeds[1] != seeds[2]


def test_only_tunes_own_objects_reach_a_head():
    for value in (
        *SPACE.values(),
        tune.qrandint(2, 8, 2),
        OptunaSearch(sampler=TPESampler(seed=3)),
        ASHAScheduler(),
    ):
        assert described(unpacked(packed(value))) == described(value)
    with pytest.raises(pickle.UnpicklingError):
        unpacked(base64.b64encode(pickle.dumps(os.getcwd)).decode())
