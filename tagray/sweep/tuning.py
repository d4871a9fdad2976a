"""Training a study's trials as a Ray Tune grid."""

import logging
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import ray
import torch
from ray import tune

from tagray.store.cache import StageCache
from tagray.store.runs import RunStore
from tagray.sweep.cluster import Machines
from tagray.sweep.plan import Plan, without
from tagray.sweep.resources import trial_resources
from tagray.training.trial import ExecutorKind, Trial, run_trial

_TUNE_SWITCHES = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner on stdout at every verbosity.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # The run store is the record.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Ctrl-C should stop the sweep, not end it as if done.
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",  # Sweeps resume from the store, not from Tune's state.
}
_CRASHES_ALLOWED = 1
OnRuns = Callable[[list[str]], None]


@dataclass(frozen=True)
class Sweep:
    """What every trainable needs. It travels once, through Ray's object store."""

    trials: Sequence[Trial]
    cache: StageCache
    store: RunStore
    executor: ExecutorKind


class GridPointTrainable(tune.Trainable):
    """Each step trains and stores one run, or one stack of runs, of a grid point."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([config["point"]["resources"]])

    def setup(self, config: dict[str, Any]) -> None:
        self.sweep: Sweep = ray.get(config["sweep"])
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Lets Tune keep the actor, which would otherwise spend seconds on imports per trial."""
        point, sweep = new_config["point"], self.sweep
        torch.set_num_threads(int(point["resources"]["CPU"]))
        trial = sweep.trials[point["number"]]
        self.groups = run_trial(trial, sweep.cache, sweep.store, sweep.executor)
        self.runs_left = len(trial.runs)
        return True

    def step(self) -> dict[str, Any]:
        runs = next(self.groups)
        self.runs_left -= len(runs)
        return {"runs": [run.run_id for run in runs], "done": not self.runs_left}


class Tuning(tune.Callback):
    """Sees that each run ends with a record, even if its worker dies."""

    def __init__(self, plan: Plan, cache: StageCache, machines: Machines, on_runs: OnRuns) -> None:
        self.plan, self.cache, self.machines, self.on_runs = plan, cache, machines, on_runs
        self.ended: set[str] = set()
        self.crashes: Counter[str] = Counter()

    def train(self, trials: Sequence[Trial]) -> None:
        while trials := without(trials, self.ended):
            self.trials = _scheduled(trials, self.machines.gpus or self.machines.cpus)
            before = len(self.ended) + self.crashes.total()
            self._fit()
            if len(self.ended) + self.crashes.total() == before:
                raise RuntimeError("Ray Tune stopped without training a run.")

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        self._end(result["runs"])

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        for left in without([self.trials[trial.config["point"]["number"]]], self.ended):
            run = left.runs[0]
            self.crashes[run.run_id] += 1
            if self.crashes[run.run_id] > _CRASHES_ALLOWED:
                cause = f"Its worker died twice, perhaps out of memory. {trial.get_error()}"
                self.plan.store.add_failures([run], cause)
                self._end([run.run_id])

    def _end(self, run_ids: list[str]) -> None:
        self.ended.update(run_ids)
        self.on_runs(run_ids)

    def _fit(self) -> None:
        plan = self.plan
        planned_runs = len(plan.manifest.run_ids)
        # The grid lists its points, since a product of axes cannot leave out finished ones.
        points = [
            {
                "number": number,
                "params": trial.config.model_dump(),
                "resources": trial_resources(trial, self.machines, self.cache, planned_runs),
            }
            for number, trial in enumerate(self.trials)
        ]
        sweep = ray.put(Sweep(self.trials, self.cache, plan.store, plan.study.executor))
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        with (
            tempfile.TemporaryDirectory(prefix=".tune-", dir=plan.store.root) as scratch,
            patch.dict(os.environ, _TUNE_SWITCHES),
        ):
            tune.Tuner(
                GridPointTrainable,
                param_space={"point": tune.grid_search(points), "sweep": sweep},
                tune_config=tune.TuneConfig(
                    reuse_actors=True, trial_dirname_creator=lambda trial: trial.trial_id
                ),
                run_config=tune.RunConfig(
                    storage_path=scratch,
                    callbacks=[self],
                    verbose=0,
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                ),
            ).fit()

    def __reduce__(self) -> tuple[type[tune.Callback], tuple[()]]:
        """Tune pickles its callbacks for `Tuner.restore`, which a sweep never uses."""
        return tune.Callback, ()


def _scheduled(trials: Sequence[Trial], workers: int) -> list[Trial]:
    """Enough trials to keep every worker busy, the smallest batches (the slowest) first."""
    parts = -(-workers // len(trials))
    cut = [
        replace(t, runs=t.runs[i::parts]) for t in trials for i in range(min(parts, len(t.runs)))
    ]
    return sorted(cut, key=lambda trial: trial.config.batch_size or trial.graph.num_nodes)
