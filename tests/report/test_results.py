import json
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import small_study, toy_graph, train_here

from tagray import Study, TagrayError
from tagray.cli.report import show
from tagray.report.analysis import Analysis
from tagray.report.export import to_csv
from tagray.report.results import Results
from tagray.report.splits import split_table
from tagray.store.records import Record
from tagray.store.runs import RunStore
from tagray.sweep.plan import plan_study


def scored(scores, **fields):
    """A study whose runs have these (validation, test) accuracies, by (lr, seed)."""
    study = Study(
        models="mlp", datasets=toy_graph(), seeds=[0, 1], **{"grid": {"lr": [1, 2]}} | fields
    )
    plan = plan_study(study)
    plan.store.add_study(plan.manifest, plan.graphs)
    for run in (run for trial in plan.work.trials for run in trial.runs):
        if (pair := scores.get((run.params["lr"], run.seed))) == "failed":
            plan.store.add_failures([run], "Diverged")
        elif pair:
            values = {"val_loss": 1 / run.params["lr"]}
            for part, value in zip(("val", "test"), pair, strict=True):
                values |= {f"{part}_accuracy": value, f"{part}_macro_f1": 1 - value}
            plan.store.add_run(Record(spec=run, status="done", scores=values), {}, {}, {})
    return Results.of(plan.store, plan.manifest)


SCORES = {(1, 0): (0.9, 0.5), (2, 0): (0.6, 0.99), (1, 1): (0.7, 0.98), (2, 1): (0.8, 0.6)}


def test_each_seed_chooses_on_its_own_validation_nodes():
    results = scored(SCORES)
    assert results.winners.set_index("seed")["tuned"].to_dict() == {0: "lr=1.0", 1: "lr=2.0"}
    [cell] = results.table.itertuples()
    assert (cell.n, cell.mean, cell.std) == pytest.approx((2, 55, statistics.stdev([50, 60])))


def test_macro_f1_selects_and_is_reported():
    assert scored(SCORES, metric="macro-f1").table["mean"][0] == pytest.approx(1.5)


def test_a_tie_goes_to_the_lower_validation_loss():
    assert scored({(1, 0): (0.9, 0.8), (2, 0): (0.9, 0.5)}).table["mean"][0] == 50


def test_compared_values_get_rows_and_other_studies_stay_out():
    scored(SCORES)
    table = scored(SCORES, grid={}, compare={"lr": [1, 2]}).table
    assert table.set_index("variant")["mean"].to_dict() == {"lr=1.0": 74, "lr=2.0": 79.5}
    assert scored({}, grid={"lr": [2]}).table["mean"].tolist() == [79.5]


def test_the_caption_says_what_a_reader_must_know(lm, capsys):
    study = small_study(
        "sheaformer", lm, replace(toy_graph(), name="[bold]toy"), {"gcn.lr": [0.1, 0.2]}
    )
    show(Analysis(train_here(replace(study, models=["sheaformer", "gcn"]))[0], "accuracy"))
    printed = capsys.readouterr().out
    for fact in ("[bold]toy", "random 60/20/20", "20% of labelled", "share one pre-training"):
        assert fact in printed
    assert "Tuning budgets differ: 1 setting for sheaformer; 2 settings for gcn" in printed


def test_starting_a_name_again_keeps_the_earlier_study():
    first, second = scored(SCORES).manifest, scored(SCORES, grid={"lr": [1]}).manifest
    store = RunStore.existing("results")
    assert store.studies("mlp") == [second, first]
    assert store.studies(first.id) == [first]


def test_a_damaged_record_is_trained_again_and_a_newer_store_is_refused(lm):
    results, store = train_here(study := small_study("mlp", lm))
    path = store.record_file(results.runs["run_id"][0])
    path.write_bytes(path.read_bytes()[:-9])
    assert len(plan_study(study).pending().trials) == 1
    Path("results/tagray-store.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(TagrayError, match="format 2"):
        plan_study(study)


def test_exported_splits_are_those_that_the_runs_used(lm):
    graph = toy_graph()
    results, store = train_here(small_study("mlp", lm, graph, seeds=[0, 1], ratios=[0.1, "all"]))
    exported = (
        split_table(store, results.manifest).groupby(["seed", "ratio", "split"])["id"].agg(set)
    )
    assert len(exported) == 12
    for run in results.runs.itertuples():
        for part in ("train", "val", "test"):
            used = np.array(graph.ids)[store.outputs(run.run_id)[part]]
            assert exported[run.seed, str(run.ratio), part] == set(used)


def test_formulas_stay_text_and_ordinary_ids_stay_as_they_are():
    texts = [
        "=1+1",
        " =A1",
        "@SUM(A1)",
        "-2+cmd|' x'!A0",
        "+A1",
        "-2+3",
        "@ada",
        "-3",
        "+44 20",
        "007",
    ]
    lines = to_csv(pd.DataFrame({"id": texts, "n": -1})).splitlines()[1:]
    assert lines == [f"'{text},-1" for text in texts[:6]] + [f"{text},-1" for text in texts[6:]]
