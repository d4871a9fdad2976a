import gc
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import opened, schedule, small_study, toy_graph, train_here
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tagray.data.splits import draw_split
from tagray.training import loop
from tagray.training.checkpoints import Checkpointer
from tagray.training.loop import fit, new_executor
from tagray.training.stacked import bytes_per_run

CASES = [
    ("gcn", {"epochs": 20}, True),
    ("gcn", {"batch_size": 16, "max_grad_norm": 0.1}, False),
    ("mlp", {"epochs": 20, "max_grad_norm": 0.1}, True),
    ("sheaformer", {}, False),
    ("sheaformer", {"maps": "orthogonal"}, False),
    ("sheaformer", {"maps": "general", "batch_size": None}, False),
    ("sheaformer", {"layer": "gnn", "edge_text": False, "early_exit": True}, False),
    ("gat", {"residual": True, "norm": "layer"}, True),
    ("gat", {"batch_size": 16}, False),
    ("sage", {"batch_size": 16, "fanout": 2, "outer_fanout": 1}, False),
    ("sage", {"batch_size": 16, "aggregator": "pool"}, False),
    ("hybrid", {}, False),
    ("engine", {"sampler": "walk", "gnn": "gcn"}, False),
    ("engine", {"mix": "after"}, False),
]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def fitted(trial, graph, seeds, stacked):
    schedules = [schedule(trial, seed) for seed in seeds]
    val = np.stack([draw_split(trial.graph, "random", seed).val for seed in seeds])
    executor = new_executor(trial.method, trial.config, graph, schedules, stacked)
    fits = fit(executor, val, trial.graph.labels[val])
    pairs = zip(fits, executor.all_logits(), strict=True)
    return [SimpleNamespace(**vars(run), logits=logits) for run, logits in pairs]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(("model", "settings", "sparse"), CASES)
def test_a_stacked_run_equals_the_plain_one(lm, model, settings, sparse, device):
    study = small_study(model, lm, settings={"epochs": 6, "dropout": 0.5} | settings)
    trial, graph = opened(study, device=device, sparse=sparse)
    # Fused Adam keeps its step count in float32 on a GPU.
    tolerance = {"rtol": 0, "atol": 1e-9 if device == "cpu" else 1e-6}
    for seed, stacked in enumerate(fitted(trial, graph, [0, 1, 2], stacked=True)):
        [plain] = fitted(trial, graph, [seed], stacked=False)
        assert_close(stacked.curves, plain.curves, **tolerance)
        assert_close(stacked.weights, plain.weights, **tolerance)
        assert_close(stacked.logits, plain.logits, **tolerance)


def test_each_run_stops_on_its_own(lm):
    settings = {"epochs": 60, "patience": 2, "lr": 0.1}
    trial, graph = opened(small_study("gcn", lm, toy_graph(noise=0.6), settings))
    stack = fitted(trial, graph, range(4), stacked=True)
    assert len({run.best_epoch for run in stack}) > 1
    for seed, run in enumerate(stack):
        [plain] = fitted(trial, graph, [seed], stacked=False)
        assert len(run.curves["val_loss"]) == plain.best_epoch + 2
        assert_close(run.logits, plain.logits)


def test_a_diverged_run_leaves_the_others_alone(lm, monkeypatch):
    trial, graph = opened(small_study("gcn", lm, settings={"max_grad_norm": 0.1}), sparse=True)
    [expected], healthy = fitted(trial, graph, [1], stacked=False), loop.new_model

    def poisoned(method, config, graph, seed):
        model = healthy(method, config, graph, seed)
        if seed == 0:
            model.layers[0].bias.data.fill_(torch.nan)
        return model

    monkeypatch.setattr(loop, "new_model", poisoned)
    broken, other = fitted(trial, graph, [0, 1], stacked=True)
    assert (broken.diverged, other.diverged) == (True, False)
    assert_close(other.logits, expected.logits)


class Kernels(TorchDispatchMode):
    """Each operator called, with its shapes and constants: all that a CUDA graph would record."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "profiler" not in str(function):
            shapes = tree_map_only(torch.Tensor, lambda t: tuple(t.shape), (args, kwargs))
            self.calls.append((str(function), shapes))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("model", "settings", "sparse"), CASES)
def test_steps_and_validation_can_be_captured(lm, model, settings, sparse):
    """Calls of one shape launch the same kernels, and none of them involves the host."""
    trial, graph = opened(small_study(model, lm, settings=settings), sparse=sparse)
    schedules = [schedule(trial, seed) for seed in range(3)]
    executor = new_executor(trial.method, trial.config, graph, schedules, stacked=True)
    val = np.stack([draw_split(trial.graph, "random", seed).val for seed in range(3)])
    stopper, by_shape = loop.EarlyStopper(executor, val, trial.graph.labels[val]), {}
    stopper.update(executor.train_epoch(0))

    def recorded(function, counts, *tensors):
        with Kernels() as kernels:
            result = function(counts, *tensors)
        assert by_shape.setdefault((function, counts), kernels.calls) == kernels.calls
        return result

    for captured in (executor.step, stopper.judge):
        captured.function = partial(recorded, captured.function)
    for epoch in range(1, 6):
        stopper.update(executor.train_epoch(epoch))
    assert 2 <= len(by_shape) <= 4
    on_host = ("_local_scalar_dense", "nonzero", "unique", "repeat_interleave", "bincount", "lift")
    names = {name for calls in by_shape.values() for name, _ in calls}
    assert not [name for name in names if any(part in name for part in on_host)]


def test_a_stack_that_does_not_fit_is_split(lm, monkeypatch):
    study = small_study("gcn", lm, seeds=range(4), ratios=[0.3, 0.6], executor="stacked")
    whole = train_here(study)[0].runs
    assert set(whole["stack_size"]) == {8}

    def fit_three(executor, *args):
        if len(executor.schedules) > 3:
            raise torch.OutOfMemoryError
        return fit(executor, *args)

    monkeypatch.setattr(loop, "fit", fit_three)
    split = train_here(replace(study, out="split"))[0].runs
    assert set(split["stack_size"]) == {2}
    assert split["val_loss"].tolist() == pytest.approx(whole["val_loss"].tolist(), abs=1e-4)


def test_free_memory_decides_the_size_of_a_stack(lm, monkeypatch):
    study = small_study("gcn", lm, seeds=range(5), executor="stacked")
    trial, graph = opened(study, torch.float32, sparse=True)
    model = loop.new_model(trial.method, trial.config, graph, 0)
    each = bytes_per_run(model, graph, schedule(trial, 0))
    assert each > 5 * 4 * sum(p.numel() for p in model.parameters())
    for room, sizes in ((100, [5] * 5), (2.5, [1, 2, 2, 2, 2]), (0, [1] * 5)):
        free = room * each / trial.method.gpu_share
        monkeypatch.setattr("tagray.training.trial.free_bytes", lambda _, free=free: free)
        runs = train_here(replace(study, out=f"room-{room}"))[0].runs
        assert sorted(runs["stack_size"]) == sizes


def test_a_finished_stack_is_freed_at_once(lm):
    """Its CUDA graphs hold memory that the next stack is counting on."""
    trial, graph = opened(small_study("gcn", lm, settings={"epochs": 3}))
    fitted(trial, graph, [0], stacked=True)  # torch's first optimiser leaves cycles of frames.
    executor = new_executor(trial.method, trial.config, graph, [schedule(trial, 0)], stacked=True)
    val, alive = draw_split(trial.graph, "random", 0).val[None], weakref.ref(executor)
    gc.disable()
    try:
        fit(executor, val, trial.graph.labels[val], Checkpointer(Path("checkpoint")))
        del executor
        assert alive() is None
    finally:
        gc.enable()
