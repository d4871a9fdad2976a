"""A trial: one grid point's runs, trained, scored and stored. It knows nothing of Ray."""

import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import batched, chain
from math import log2
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch

from tagray.data.graph import TextGraph
from tagray.data.splits import Split, draw_split
from tagray.devices import (
    PeakMemory,
    default_device,
    device_name,
    free_bytes,
    is_out_of_memory,
    keep_freed_memory,
)
from tagray.report.export import write_table
from tagray.stages.fitted import fitted_arrays
from tagray.store.cache import StageCache
from tagray.store.records import Costs, Record, RunSpec
from tagray.store.runs import RunStore
from tagray.training import loop
from tagray.training.checkpoints import Checkpointer
from tagray.training.evaluation import for_each_node
from tagray.training.executor import Executor
from tagray.training.loop import Fit
from tagray.training.method import Method, TrainConfig
from tagray.training.schedule import Schedule
from tagray.training.scores import scores
from tagray.training.stacked import bytes_per_run
from tagray.training.tensors import GraphTensors, Inputs

ExecutorKind = Literal["auto", "plain", "stacked"]


@dataclass(frozen=True)
class Trial:
    """Runs that read the same stages, and differ only in seed, ratio and `after_training`."""

    method: type[Method]
    config: TrainConfig
    graph: TextGraph
    inputs: Inputs
    runs: Sequence[RunSpec]

    @property
    def fits(self) -> list[list[RunSpec]]:
        """The runs, grouped by the model that they share."""
        return _by_fit(self.runs)


def _by_fit(runs: Sequence[RunSpec]) -> list[list[RunSpec]]:
    fits = defaultdict(list)
    for run in runs:
        fits[run.seed, run.ratio].append(run)
    return list(fits.values())


class Outcome(NamedTuple):
    run: RunSpec
    split: Split
    best: Fit
    outputs: dict[str, np.ndarray]
    """Every node's `logits`, and the method's notes."""
    costs: Costs


def run_trial(
    trial: Trial,
    cache: StageCache,
    store: RunStore,
    executor: ExecutorKind = "auto",
    check: Callable[[], None] = lambda: None,
    prunes: loop.Prunes | None = None,
) -> Iterator[Sequence[RunSpec]]:
    """Yield the trial's runs, a group at a time, once their records are stored.

    An error from `check`, or in opening the inputs, fails them all.
    """
    try:
        check()
        trainer = Trainer(trial, cache, executor, prunes)
        groups = trainer.groups()
    except Exception as error:
        store.add_failures(trial.runs, error)
        yield trial.runs
        return
    for group in groups:
        trainer.train(group, store)
        yield group


class Trainer:
    """Fits a trial's runs on this process's device."""

    def __init__(
        self,
        trial: Trial,
        cache: StageCache,
        executor: ExecutorKind = "auto",
        prunes: loop.Prunes | None = None,
    ) -> None:
        self.trial, self.prunes, device = trial, prunes, default_device()
        keep_freed_memory()
        wanted = executor == "stacked" or (executor == "auto" and device.type == "cuda")
        self.stacked = wanted and trial.method.can_stack(trial.config)
        # Sparse rows have no fixed shape, which the mini-batches of a stack need.
        sparse = trial.method.sparse_input and not (self.stacked and trial.config.batch_size)
        self.tensors = GraphTensors(trial.inputs, cache, device, sparse=sparse)
        self.fitted = fitted_arrays(trial.inputs.stages, cache)
        self.lm_seconds = cache.model_seconds(trial.inputs.stages)
        self.draw_split = lru_cache(partial(draw_split, trial.graph))

    def split(self, run: RunSpec) -> Split:
        return self.draw_split(run.split, run.seed).at(run.ratio)

    def schedule(self, run: RunSpec, nodes: np.ndarray) -> Schedule:
        graph = self.trial.graph
        batch_size = self.trial.config.batch_size
        return Schedule(run.seed, nodes, graph.labels[nodes], graph.num_nodes, batch_size)

    def executor(self, schedules: Sequence[Schedule]) -> Executor:
        method, config = self.trial.method, self.trial.config
        return loop.new_executor(method, config, self.tensors, schedules, self.stacked)

    def groups(self) -> list[list[RunSpec]]:
        """The runs, in the groups that are trained at once."""
        if not self.stacked:
            return self.trial.fits
        by_shape = defaultdict(list)
        for run in self.trial.runs:
            split = self.split(run)
            by_shape[self.schedule(run, split.train).steps, len(split.val)].append(run)
        return [stack for runs in by_shape.values() for stack in self._stacks(_by_fit(runs))]

    def _stacks(self, fits: list[list[RunSpec]]) -> list[list[RunSpec]]:
        """As few as fit in the trial's share of the free memory."""
        first, method, graph = fits[0][0], self.trial.method, self.tensors
        model = loop.new_model(method, self.trial.config, graph, first.seed)
        each = bytes_per_run(model, graph, self.schedule(first, self.split(first).train))
        fitting = method.gpu_share * free_bytes(graph.device) / each
        # A power of two, so that a restart is likely to find the same stacks' checkpoints.
        size = 2 ** int(log2(max(1, fitting)))
        return [list(chain(*stack)) for stack in batched(fits, size, strict=False)]

    def train(self, runs: Sequence[RunSpec], store: RunStore) -> None:
        """Store a record for each run of a group. A stack that does not fit is cut in two."""
        checkpoint = store.checkpoint_file([run.run_id for run in runs], self.stacked)
        too_large, fits = False, _by_fit(runs)
        try:
            results = list(self.fit(runs, Checkpointer(checkpoint)))
        except Exception as error:
            results, too_large = [], len(fits) > 1 and is_out_of_memory(error)
            if not too_large:
                store.add_failures(runs, error)
        for result in results:
            self._store(store, result)
        checkpoint.unlink(missing_ok=True)
        if too_large:  # Outside the handler, whose traceback would keep the stack in memory.
            for half in (fits[::2], fits[1::2]):
                self.train([run for fit in half for run in fit], store)

    def fit(
        self, runs: Sequence[RunSpec], checkpoints: Checkpointer | None = None
    ) -> Iterator[Outcome]:
        device, method, groups = self.tensors.device, self.trial.method, _by_fit(runs)
        started, memory = time.perf_counter(), PeakMemory(device)
        splits = [self.split(group[0]) for group in groups]
        executor = self.executor(
            [self.schedule(group[0], s.train) for group, s in zip(groups, splits, strict=True)]
        )
        val = np.stack([split.val for split in splits])
        fits = loop.fit(executor, val, self.trial.graph.labels[val], checkpoints, self.prunes)
        training_s = (time.perf_counter() - started) / len(groups)

        @cache
        def all_logits() -> tuple[np.ndarray, float]:
            started = time.perf_counter()
            return executor.all_logits().numpy(), (time.perf_counter() - started) / len(groups)

        special = {run.run_id for run in runs if method.has_read_out(method.Config(**run.params))}
        for place, (group, split, best) in enumerate(zip(groups, splits, fits, strict=True)):
            plain, also_plain = None, any(run.run_id not in special for run in group)
            for run in sorted(group, key=lambda run: run.run_id not in special):
                if best.pruned:
                    outputs, inference_s = dict[str, np.ndarray](), 0.0
                elif run.run_id in special:
                    outputs, inference_s = self.read_out(run, best.weights, also_plain)
                    plain = outputs.pop("plain_logits", plain)
                elif plain is None:
                    logits, inference_s = all_logits()
                    outputs = {"logits": logits[place]}
                else:
                    outputs = {"logits": plain}
                costs = Costs(
                    seconds=training_s + inference_s,
                    inference_seconds=inference_s,
                    lm_seconds=self.lm_seconds,
                    stack_size=len(groups),
                    device=device_name(device),
                    host=socket.gethostname(),
                    peak_memory_mb=memory.megabytes(),
                    trainable_parameters=sum(
                        p.numel() for p in executor.model.parameters() if p.requires_grad
                    ),
                )
                yield Outcome(run, split, best, outputs, costs)

    def read_out(
        self, run: RunSpec, weights: Mapping[str, Any], also_plain: bool = False
    ) -> tuple[dict[str, np.ndarray], float]:
        """What these weights say of every node under the run's settings, and the seconds taken."""
        method = self.trial.method
        model = loop.new_model(method, method.Config(**run.params), self.tensors, run.seed)
        model.load_learned(weights)
        started = time.perf_counter()
        function = model.read_out_and_forward if also_plain else model.read_out
        return for_each_node(model, self.tensors, function), time.perf_counter() - started

    def _store(self, store: RunStore, outcome: Outcome) -> None:
        run, split, best, outputs, costs = outcome
        curves = {f"curve.{name}": curve for name, curve in best.curves.items()}
        epochs = len(best.curves["train_loss"])
        ended = partial(Record, spec=run, epochs=epochs, best_epoch=best.best_epoch, costs=costs)
        if best.pruned:
            at_best = {name: curve[best.best_epoch - 1] for name, curve in best.curves.items()}
            del at_best["train_loss"]
            store.add_run(ended(status="pruned", scores=at_best), curves)
            return
        logits = torch.from_numpy(outputs["logits"])
        if best.diverged or not logits.isfinite().all():
            store.add_failures([run], f"Diverged: the loss was not finite in epoch {epochs}")
            return
        graph = self.trial.graph
        labels = torch.tensor(graph.labels)
        notes = {name: rows for name, rows in outputs.items() if rows.ndim == 1}
        results = {}
        for part, nodes in (("val", split.val), ("test", split.test)):
            means = {k: rows[nodes].mean() for k, rows in notes.items() if rows.dtype.kind in "bif"}
            # The only place that reads test labels.
            for name, value in (means | scores(logits[nodes], labels[nodes])).items():
                results[f"{part}_{name}"] = float(value)
        if notes:
            write_table(pd.DataFrame({"id": graph.ids} | notes), store.notes_file(run.run_id))
        store.add_run(
            ended(status="done", scores=results),
            outputs={
                "probabilities": logits.softmax(-1).numpy(),
                **{part: getattr(split, part) for part in ("train", "val", "test")},
                **curves,
            },
            weights=self.saved(best),
            fitted=self.fitted,
        )

    def saved(self, best: Fit) -> dict[str, np.ndarray]:
        return {f"model.{k}": v.numpy() for k, v in best.weights.items()}
