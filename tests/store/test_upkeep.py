import os
import time
from pathlib import Path

import pytest
from helpers import cache, small_study, tagray, toy_graph, train_here

from tagray.store.upkeep import entries, lease, prune
from tagray.sweep.plan import plan_study

DAY_S = 24 * 3600


def age(root, days):
    for path in root.rglob("*"):
        os.utime(path, (time.time() - days * DAY_S,) * 2)


@pytest.fixture
def studies(lm, encoder, empty_cache):
    both = small_study("gcn", lm, features=encoder), small_study("gcn", lm, toy_graph(40, seed=1))
    for study in both:
        train_here(study)
    age(empty_cache, 40)
    return [plan_study(study).work.stages for study in both]


def test_pruning_spares_what_a_sweep_holds(studies, empty_cache):
    age(empty_cache, 40)
    with lease(empty_cache):
        assert not cache().missing(studies[0])
        assert {entry.title for entry in prune(empty_cache, days=0)} == {
            "adjacency",
            "vocabulary",
            "word features",
        }
        assert all(entry.in_use for entry in entries(empty_cache))
        assert "tiny-bert: mean" in tagray("cache", "--prune", "--days=0").stdout
        assert not cache().missing(studies[0])
    prune(empty_cache, days=0)
    assert not list(entries(empty_cache))


def test_by_default_it_takes_only_what_is_old_and_can_be_made_again(studies, empty_cache):
    kept = [empty_cache / "answers/paid.jsonl", empty_cache / "datasets/cora/cora.pt"]
    kept += [empty_cache / "checkpoints/my_model/weights.bin"]
    left_by_kills = [empty_cache / "stages/.partial-1/x.npy", empty_cache / "leases/1/began"]
    for path in (*kept, *left_by_kills):
        path.parent.mkdir(parents=True)
        path.write_text("1")
    age(empty_cache, 40)
    assert not cache().missing(studies[1])
    Path(empty_cache, "stages/.partial-2").mkdir()
    assert "Freed" in tagray("cache", "--prune").stdout
    assert [bool(cache().missing(stages)) for stages in studies] == [True, False]
    assert all(path.exists() for path in kept)
    assert [path.name for path in empty_cache.glob("stages/.partial-*")] == [".partial-2"]
