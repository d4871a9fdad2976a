"""`--dry-run`: how long the missing work will take, and how much disk.

Earlier runs in the store come first. The rest is rehearsed in a scratch cache: a language model
reads a few items, whose results stand in for all, and a method takes a few steps.
"""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from textwrap import shorten
from typing import NamedTuple

import numpy as np
import torch
from rich.filesize import decimal

from tagray.console import console, count
from tagray.devices import default_device
from tagray.files import atomic
from tagray.lm.checkpoint import Checkpoint
from tagray.stages.text import ModelStage
from tagray.store.cache import Stage, StageCache, StageFolder
from tagray.store.records import Record, RunSpec
from tagray.sweep.capacity import Capacity, capacity
from tagray.sweep.plan import Plan
from tagray.training.trial import Trainer, Trial

_ITEMS, _STEPS, _NODES = 12, 3, 48
_CALLS = 5
"""Only the last is timed. The first warm up, and capture any CUDA graph."""
_MOST_BYTES = 1 << 31
"""Of a model that is loaded on a CPU, and of a stand-in."""
_RECORD_BYTES = 8000


class Part(NamedTuple):
    name: str
    seconds: float | None = None
    disk_bytes: float = 0
    basis: str = "not estimated"


def show_estimate(plan: Plan, cache: StageCache) -> None:
    parts = estimate(plan, cache)
    for part in parts:
        size = "" if part.seconds is None else f"{_said(part.seconds, part.disk_bytes)}, "
        console.print(f"  {part.name}: {size}{part.basis}")
    if known := [part for part in parts if part.seconds is not None]:
        total = _said(sum(p.seconds or 0 for p in known), sum(p.disk_bytes for p in known))
        rest = ", plus what is not estimated" * (len(known) < len(parts))
        console.print(f"Estimate: {total}{rest}", style="bold")


def estimate(plan: Plan, cache: StageCache) -> list[Part]:
    work, machines = plan.pending(), capacity()
    rows: dict[tuple[str, ...], list[tuple[Trial, int]]] = defaultdict(list)
    for trial in work.trials:
        rows[_row(trial.runs[0])].append((trial, len(trial.fits)))
    for search in work.searches:
        rows[_row(search.example.runs[0])].append((search.example, search.space.budget))
    earlier: dict[tuple[str, ...], list[Record]] = defaultdict(list)
    for record in plan.store.records().values():
        if record.status == "done":
            earlier[_row(record.spec)].append(record)
    with tempfile.TemporaryDirectory() as folder:
        scratch = _Scratch(Path(folder), cache)
        parts = _stage_parts(cache.missing(work.stages), scratch, machines)
        for row, trials in rows.items():
            name = f"{count(sum(runs for _, runs in trials), 'run')} of {row[1]} on {row[2]}"
            rehearse = partial(_run_part, name, trials, earlier[row], scratch, machines)
            parts.append(_attempted(name, rehearse))
    return parts


@dataclass(frozen=True)
class _Scratch(StageCache):
    """Reads through to the real cache, and writes nothing there."""

    real: StageCache

    def __getitem__(self, stage: Stage) -> StageFolder:
        return self.real[stage] if self.real.has(stage) else super().__getitem__(stage)


def _stage_parts(stages: Sequence[Stage], scratch: _Scratch, machines: Capacity) -> list[Part]:
    """Stages of one name are added up."""
    parts: dict[tuple[str, str], Part] = {}
    for stage in stages:
        part = _attempted(stage.title, partial(_stage_part, stage, scratch, machines))
        if (before := parts.get(key := (part.name, part.basis))) and before.seconds is not None:
            seconds = before.seconds + (part.seconds or 0)
            part = part._replace(seconds=seconds, disk_bytes=before.disk_bytes + part.disk_bytes)
        parts[key] = part
    return list(parts.values())


def _attempted(name: str, rehearse: Callable[[], Part | None]) -> Part:
    try:
        return rehearse() or Part(name)
    except Exception as error:  # The sweep may have the memory that this process lacks.
        return Part(name, basis=f"not estimated ({shorten(str(error), 200)})")


def _stage_part(stage: Stage, scratch: _Scratch, machines: Capacity) -> Part | None:
    asks_endpoint = stage.sharded and not stage.checkpoint
    if stage.trains or asks_endpoint or machines.is_remote or not _can_load(stage.checkpoint):
        return None
    if not all(map(scratch.has, stage.dependencies)):
        return None
    if isinstance(stage, ModelStage):
        return _rehearsed(stage, scratch, machines)
    if sum(scratch[other].size_bytes() for other in stage.dependencies) > _MOST_BYTES:
        return None
    started = time.perf_counter()
    scratch.write(stage)
    seconds = time.perf_counter() - started
    return Part("other stages", seconds, scratch[stage].size_bytes(), "measured")


def _can_load(model: Checkpoint | None) -> bool:
    """Without a download, and without filling a laptop's memory."""
    most = np.inf if default_device().type == "cuda" else _MOST_BYTES
    return model is None or 0 < model.weight_bytes() < most


def _rehearsed(stage: ModelStage, scratch: _Scratch, machines: Capacity) -> Part:
    items = stage.items(scratch)
    left = [
        item
        for shard in scratch.real.shards.missing(stage.task, items, 512)
        for item in shard.items
    ]
    if not (pool := left or items):
        scratch.write(stage)
        return Part("other stages", 0, 0, "measured")
    # The items are in order of length, so these are spread over the lengths.
    size = min(len(pool), _ITEMS * (16 if machines.gpus else 1))
    sample = [pool[(2 * place + 1) * len(pool) // (2 * size)] for place in range(size)]
    stage.task(sample[-1:])  # Loads the model.
    started = time.perf_counter()
    results = {name: np.asarray(rows) for name, rows in stage.task(sample).items()}
    # A stand-in's few texts hide how many different ones there will be.
    is_known = all(scratch.real.has(d) or not d.sharded for d in stage.dependencies)
    number = len(left) if is_known else len(items)
    seconds = (time.perf_counter() - started) / size * number / max(1, machines.gpus)
    item_bytes = sum(rows.nbytes for rows in results.values()) / size
    if item_bytes * len(items) < _MOST_BYTES:
        with atomic(scratch[stage].path) as path:
            path.mkdir()
            for name, rows in results.items():
                repeated = rows[np.arange(len(items)) % size]
                if name == "text":
                    StageFolder(path).write_texts(repeated.tolist())
                else:
                    StageFolder(path)[name] = repeated
    return Part(stage.title, seconds, item_bytes * (number + len(items)), "from a sample")


def _run_part(
    name: str,
    trials: list[tuple[Trial, int]],
    earlier: list[Record],
    scratch: _Scratch,
    machines: Capacity,
) -> Part | None:
    middle, runs = trials[len(trials) // 2][0], sum(number for _, number in trials)
    inputs = replace(middle.inputs, pretrained=None)  # Starting weights change no step's time.
    epochs = {trial.config.epochs for trial, _ in trials}
    costs = [r.costs for r in earlier if r.costs and r.spec.params["epochs"] in epochs]
    if costs := [own for own in costs if (own.device != "cpu") == bool(machines.gpus)]:
        each, parameters = fmean(own.seconds for own in costs), costs[0].trainable_parameters
        basis = f"from {count(len(costs), 'earlier run')}"
    elif machines.is_remote or scratch.missing(inputs.stages) or not _can_load(inputs.lm):
        return None
    else:
        each, parameters = _timed_steps(replace(middle, inputs=inputs), scratch)
        basis = "from a few steps, if no run stops early"
    run_bytes = 4 * (middle.graph.num_nodes * (len(middle.graph.classes) + 2) + parameters)
    workers = min(runs, machines.gpus or machines.cpus)
    return Part(name, each * runs / workers, (run_bytes + _RECORD_BYTES) * runs, basis)


def _timed_steps(trial: Trial, scratch: _Scratch) -> tuple[float, int]:
    """A run's seconds on one worker, and its number of parameters."""
    trainer, config, is_slow = Trainer(trial, scratch), trial.config, bool(trial.inputs.lm)
    steps = fmean(trainer.schedule(run, trainer.split(run).train).steps for run in trial.runs)
    group = trainer.groups()[-1][: None if trainer.stacked else 1]
    split = trainer.split(group[0])
    train = split.train[: config.batch_size and config.batch_size * (1 if is_slow else _STEPS)]
    executor = trainer.executor([trainer.schedule(run, train) for run in group])
    val = split.val[: _NODES if is_slow else 100 * _NODES]
    evaluate = executor.evaluator(np.tile(val, (len(group), 1)))

    def seconds(function: Callable[[], torch.Tensor]) -> float:
        for _ in range(1 if is_slow else _CALLS):
            started = time.perf_counter()
            function().cpu()
        return (time.perf_counter() - started) / len(group)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        step = seconds(partial(executor.train_epoch, 0)) / executor.schedules[0].steps
        validation = seconds(evaluate)
    finally:
        torch.set_num_threads(threads)
    passes = config.epochs + 1.0
    if not executor.model.evaluates_whole_graph:
        passes = (config.epochs * len(split.val) + trial.graph.num_nodes) / len(val)
    parameters = sum(weight[0].numel() for weight in executor.weights.values())
    return config.epochs * steps * step + passes * validation, parameters


def _row(run: RunSpec) -> tuple[str, ...]:
    return run.graph, run.model, run.text_model


def _said(seconds: float, disk_bytes: float) -> str:
    unit, name = (1, "s") if seconds < 100 else (60, "min") if seconds < 6000 else (3600, "h")
    return f"{seconds / unit:,.{int(seconds < 10 * unit)}f} {name} and {decimal(int(disk_bytes))}"
