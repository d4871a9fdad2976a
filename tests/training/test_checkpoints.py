import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import opened, small_study, toy_graph, train_here

from tagray.models.mlp import MLP
from tagray.training import checkpoints
from tagray.training.schedule import Schedule


@pytest.mark.parametrize(
    ("model", "executor"), [("sheaformer", "plain"), ("sheaformer", "stacked"), ("mlp", "plain")]
)
def test_a_resumed_run_equals_an_uninterrupted_one(lm, model, executor, monkeypatch):
    forward = MLP.forward  # With torch's own dropout, so that its random state matters too.
    monkeypatch.setattr(MLP, "forward", lambda m, b: torch.dropout(forward(m, b), 0.3, m.training))
    settings = {"epochs": 14, "patience": 6}
    study = small_study(model, lm, toy_graph(noise=0.5), settings, seeds=[0, 1], executor=executor)
    whole, first_store = train_here(replace(study, out="whole"))

    trained, epoch = [], Schedule.epoch

    def ending_in_epoch_five(schedule, number):
        trained.append(number)
        if number == 5 and trained.count(5) == 1:
            raise KeyboardInterrupt
        return epoch(schedule, number)

    monkeypatch.setattr(Schedule, "epoch", ending_in_epoch_five)
    monkeypatch.setattr(checkpoints, "SAVE_EVERY_S", 0)
    with pytest.raises(KeyboardInterrupt):
        train_here(study)
    before = len(trained)
    _, store = train_here(study)
    assert trained[before] == 5
    for run_id in whole.runs["run_id"]:
        np.testing.assert_equal(store.outputs(run_id), first_store.outputs(run_id))
    assert list((store.root / "checkpoints").iterdir()) == []


def test_resumed_pretraining_equals_an_uninterrupted_one(lm, empty_cache, monkeypatch):
    study = small_study("sheaformer", lm, settings={"pretrain_epochs": 3})
    trial, whole = opened(study)
    shutil.rmtree(empty_cache / "stages" / trial.inputs.pretrained.key)
    trained, epoch = [], Schedule.epoch

    def ending_in_epoch_two(schedule, number):
        trained.append(number)
        if trained == [0, 1, 2]:
            raise KeyboardInterrupt
        return epoch(schedule, number)

    monkeypatch.setattr(Schedule, "epoch", ending_in_epoch_two)
    monkeypatch.setattr(checkpoints, "SAVE_EVERY_S", 0)
    with pytest.raises(KeyboardInterrupt):
        opened(study)
    torch.testing.assert_close(opened(study)[1].pretrained, whole.pretrained, rtol=0, atol=0)
    assert trained == [0, 1, 2, 2]
