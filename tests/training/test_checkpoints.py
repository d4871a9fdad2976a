from dataclasses import replace

import numpy as np
import pytest
from helpers import small_study, toy_graph, train_here

from tagray.files import write_arrays
from tagray.training import checkpoints


def interrupt_at(save, monkeypatch):
    """Save at every chance, and stop after this many saves. Return the list of all of them."""
    saves = []

    def counted(path, arrays):
        write_arrays(path, arrays)
        saves.append(path)
        if len(saves) == save:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "write_arrays", counted)
    monkeypatch.setattr(checkpoints, "SAVE_EVERY_S", 0)
    return saves


@pytest.mark.parametrize(
    ("model", "executor", "settings", "save"),
    [
        ("sheaformer", "plain", {"epochs": 14, "patience": 6}, 5),
        ("sheaformer", "stacked", {"epochs": 14, "patience": 6}, 5),
        ("nodeformer", "plain", {}, 5),  # Its noise comes from torch's own random state.
        ("bert", "plain", {}, 1),  # Within the first epoch.
        ("lora", "plain", {}, 4),
        ("sheaformer", "plain", {"pretrain_epochs": 3}, 2),  # Within a stage.
        ("simteg", "plain", {}, 4),
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(
    lm, empty_cache, model, executor, settings, save, monkeypatch
):
    study = small_study(model, lm, toy_graph(noise=0.5), settings, seeds=[0, 1], executor=executor)
    uninterrupted = interrupt_at(None, monkeypatch)
    whole, first_store = train_here(replace(study, out="whole"))

    monkeypatch.setenv("TAGRAY_CACHE", "second cache")
    saves = interrupt_at(save, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train_here(study)
    _, store = train_here(study)
    assert len(saves) == len(uninterrupted)
    for run_id in whole.runs["run_id"]:
        np.testing.assert_equal(store.outputs(run_id), first_store.outputs(run_id))
    assert not any(path.exists() for path in saves)
