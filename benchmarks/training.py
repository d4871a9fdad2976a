"""Grids of graph methods: whole fits, with validation after each of equally many epochs."""

import multiprocessing
import os
import tempfile
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import ceil
from statistics import mean
from typing import Any

import joblib
import torch
import torch.nn.functional as F
from generated import generated_graph, random_model
from harness import CACHE, ON_GPU, Agreement, Result, Setting, clocked, prepared
from pyg_loop import Network, fit
from torch import Tensor

from tagray.data.splits import draw_split
from tagray.devices import default_device
from tagray.lm.checkpoint import DEFAULT_LM
from tagray.models.sheaformer.adapter import standardised
from tagray.store.runs import RunStore
from tagray.training.batch import Batch
from tagray.training.loop import new_model
from tagray.training.tensors import GraphTensors
from tagray.training.trial import Trial, run_trial

Accuracies = dict[str, float]
"""On validation, by run id."""
Train = Callable[[Trial], Accuracies]
CORES = joblib.cpu_count()
SIDE_BY_SIDE = 8 if ON_GPU else CORES


def gcn_grid(setting: Setting) -> Iterator[Result]:
    graph = setting.cora() if setting.toy else generated_graph(2708, 5278, 7, 1433)
    trials = _grid(setting, "gcn", 200, datasets=graph, features="given")
    yield from _against_plain_loops(setting, trials, 30, 8)


def wikics_grids(setting: Setting) -> Iterator[Result]:
    graph = setting.cora() if setting.toy else generated_graph(11_701, 216_123, 10, 384)
    lm = random_model(setting.folder / "lm", "llama", 64 if setting.toy else 1024, 6)
    for method, epochs, grid in (
        ("gcn", 100, {}),
        ("gat", 100, {}),
        ("sage", 100, {"batch_size": None}),  # PyG's sampler needs a compiled package.
        ("hybrid", 100, {"encoder": lm}),
        ("engine", 3, {"sampler": "ego"}),
    ):
        trials = _grid(setting, method, epochs, grid, datasets=graph, features="given", lms=lm)
        yield min(_against_plain_loops(setting, trials, 5, 5), key=lambda row: row.theirs_s)


def wide_sheaformer_grid(setting: Setting) -> Iterator[Result]:
    graph = setting.cora() if setting.toy else generated_graph(2708, 5278, 7)
    lm = random_model(setting.folder / "lm", "llama", 64 if setting.toy else 4096, 1)
    trials = _grid(setting, "sheaformer", 5, {"pretrain_epochs": 0}, datasets=graph, lms=lm)
    yield from _against_plain_loops(setting, trials, 15, 5)


def sheaformer_grid(setting: Setting) -> Iterator[Result]:
    """Short texts and relations and no pre-training, which change neither side's steps."""
    if ON_GPU:
        print("cpu-sheaformer  skipped: run it with CUDA_VISIBLE_DEVICES empty")
        return
    grid = {"relation_context": 8, "relation_tokens": 4, "pretrain_epochs": 0}
    fields = {"datasets": setting.cora(), "lms": setting.model(DEFAULT_LM), "max_tokens": 64}
    trials = _grid(setting, "sheaformer", 3, grid, seeds=[0], ratios=[0.1, 0.6], **fields)
    yield from _against_plain_loops(setting, trials, 5, 5)


def _grid(setting: Setting, method: str, epochs: int, grid: Any = (), **fields: Any) -> list[Trial]:
    """The method's default grid, for five seeds and four ratios."""
    fields = {"tune": True, "ratios": [0.1, 0.2, 0.3, 0.6]} | fields
    if setting.toy:
        epochs, fields = min(epochs, 60), fields | {"samples": 2, "seeds": [0, 1], "ratios": [0.6]}
    trials = prepared(setting, epochs, dict(grid, stop_on="accuracy"), models=method, **fields)
    return sorted(trials, key=lambda trial: trial.config.batch_size or 0)


def _against_plain_loops(
    setting: Setting, trials: list[Trial], target: float, target_at_once: float
) -> Iterator[Result]:
    first = trials[0]
    runs = sum(len(trial.runs) for trial in trials)
    work = f"{first.runs[0].model}, {runs} runs of {first.config.epochs} epochs"
    workers = round(1 / first.method.gpu_share) if ON_GPU else CORES
    ours_s, _, ours = _timed(setting, _with_tagray, trials, workers, 1)
    seeds = sorted({run.seed for run in first.runs})
    seeds = seeds[: ceil(setting.baseline_share * len(seeds))]
    alone = [replace(t, runs=[run]) for t in trials for run in t.runs if run.seed in seeds]
    for name, goal, processes, threads in (
        ("a plain loop", target, 1, CORES),
        (f"{SIDE_BY_SIDE} plain loops at once", target_at_once, SIDE_BY_SIDE, 1),
    ):
        seconds, busy_s, theirs = _timed(setting, _with_plain_loop, alone, processes, threads)
        if len(alone) < runs:  # Without the wait for the last run, which would be scaled up too.
            seconds = busy_s * runs / len(alone)
        means = (mean(side[run_id] for run_id in theirs) for side in (ours, theirs))
        agreement = Agreement.of_accuracy(*means, setting.toy)
        yield Result(work, name, goal, ours_s, seconds, agreement)


def _timed(
    setting: Setting, train: Train, trials: list[Trial], processes: int, threads: int
) -> tuple[float, float, Accuracies]:
    """Seconds in all, and those that a process was busy for. Imports are not timed."""
    if setting.toy:
        processes = 1
        seconds, results = clocked(lambda: [clocked(train, trial) for trial in trials])
    else:
        # The usual check for a GPU would keep the server's children from using it.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch_geometric.nn", "tagray.training.trial"])
        ready = context.Barrier(processes + 1)
        with context.Pool(processes, partial(_warm_up, train, trials[-1], threads, ready)) as pool:
            ready.wait()
            seconds, results = clocked(pool.map, partial(clocked, train), trials, 1)
    each_s, accuracies = zip(*results, strict=True)
    return seconds, sum(each_s) / processes, dict(ChainMap(*accuracies))


def _warm_up(train: Train, trial: Trial, threads: int, ready: Any) -> None:
    torch.set_num_threads(threads)
    config = trial.config.model_copy(update={"epochs": 1})
    try:
        train(replace(trial, runs=trial.runs[:1], config=config))
    except Exception:
        ready.abort()
        raise
    ready.wait()


def _with_tagray(trial: Trial) -> Accuracies:
    """The time includes writing the run store."""
    with tempfile.TemporaryDirectory() as folder:
        list(run_trial(trial, CACHE, store := RunStore.at(folder)))
        records = store.records()
    if errors := [record.error for record in records.values() if record.error]:
        raise RuntimeError(errors[0])
    return {run_id: record.scores["val_accuracy"] for run_id, record in records.items()}


_opened: dict[str, GraphTensors] = {}


def _with_plain_loop(trial: Trial) -> Accuracies:
    """On PyG's layers where it has the method, or else on tagray's own module."""
    torch.backends.cuda.matmul.allow_tf32 = True
    if trial.inputs.key not in _opened:
        _opened[trial.inputs.key] = GraphTensors(trial.inputs, CACHE, default_device())
    [run], config, graph = trial.runs, trial.config, _opened[trial.inputs.key]
    drawn = draw_split(trial.graph, run.split, run.seed).at(run.ratio)
    train, val, labels = (
        torch.tensor(array, device=graph.device)
        for array in (drawn.train, drawn.val, trial.graph.labels)
    )
    torch.manual_seed(run.seed)
    if run.model in ("gcn", "gat", "sage"):
        model = Network(run.model, graph.sizes.widths["x"], graph.sizes.num_classes)
        optimizer = model.to(graph.device).optimizer(config.lr, config.weight_decay)
    else:
        model = new_model(trial.method, config, graph, run.seed)
        optimizer = torch.optim.AdamW(
            model.parameters(), config.lr, weight_decay=config.weight_decay, fused=True
        )

    def logits(nodes: Tensor) -> Tensor:
        if isinstance(model, Network):
            return model(graph.nodes["x"], graph.edge_index)[nodes]
        if run.model == "engine":
            return model(_WithTorchDropout.of(model, graph, nodes))
        whole = _WithTorchDropout.of(model, graph)
        return _sheaf(model, whole, nodes) if run.model == "sheaformer" else model(whole)[nodes]

    def loss(nodes: Tensor) -> Tensor:
        if run.model == "engine":
            return model.loss(_WithTorchDropout.of(model, graph, nodes), labels[nodes])
        return F.cross_entropy(logits(nodes), labels[nodes], label_smoothing=config.label_smoothing)

    schedule = config.epochs, config.batch_size
    return {run.run_id: fit(model, optimizer, logits, labels, (train, val), *schedule, loss)}


class _WithTorchDropout(Batch):
    training: bool

    @classmethod
    def of(cls, model: Any, graph: GraphTensors, nodes: Tensor | None = None) -> Batch:
        batch = cls(
            graph, model.hops, None if nodes is None else model.fields(graph, nodes[None])[0]
        )
        batch.training = model.training
        return batch

    def dropout(self, x: Any, p: float) -> Any:
        return F.dropout(x, p, self.training)


def _sheaf(model: Any, whole: Batch, nodes: Tensor) -> Tensor:
    """The sheaf runs over the whole graph, and the fusion over the batch alone."""
    *_, x = model.adapter.states(whole, model.config.dropout)
    z = model.config.prompt_scale * whole.node("prompted")[nodes]
    return model.head(standardised(model.adapter.fuse(model.adapter.widened(x[nodes]), z)))
