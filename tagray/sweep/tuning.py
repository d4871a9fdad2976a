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

from tagray.errors import TagrayError
from tagray.store.cache import StageCache
from tagray.store.records import RunSpec
from tagray.store.runs import RunStore
from tagray.sweep.cluster import Machines, check_gpu
from tagray.sweep.plan import Plan
from tagray.sweep.resources import trial_resources
from tagray.training.trial import ExecutorKind, Trial, run_trial

_TUNE_SWITCHES = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner on stdout at every verbosity.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # The run store is the record.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Ctrl-C should stop the sweep, not end it as if done.
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",  # Workers may be queued for days.
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",  # Sweeps resume from the store, not from Tune's state.
}
_CRASHES_ALLOWED = 2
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
        # After a worker's death, some of the trial's runs may have ended already.
        left = [run for run in trial.runs if not sweep.store.record(run.run_id)]
        trial, self.runs_left = replace(trial, runs=left), len(left)
        self.groups = run_trial(trial, sweep.cache, sweep.store, sweep.executor, check_gpu)
        return True

    def step(self) -> dict[str, Any]:
        if self.runs_left:
            self.runs_left -= len(next(self.groups))
        return {"done": not self.runs_left}


class Tuning(tune.Callback):
    """Sees that each run ends with a record, even if its worker dies."""

    def __init__(self, plan: Plan, cache: StageCache, machines: Machines, on_runs: OnRuns) -> None:
        self.plan, self.cache, self.machines, self.on_runs = plan, cache, machines, on_runs
        self.crashes: Counter[tuple[str, int]] = Counter()

    def train(self, trials: Sequence[Trial]) -> None:
        if trials:
            self.trials = _scheduled(trials, self.machines.gpus or self.machines.cpus)
            self.waiting = [list(trial.runs) for trial in self.trials]
            self.plan.store.forget_failures(run.run_id for runs in self.waiting for run in runs)
            self._fit()

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, *_: Any, **__: Any) -> None:
        self._still_waiting(trial)

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        """Tune is about to start the trial again, on another worker."""
        waiting, store = self._still_waiting(trial), self.plan.store
        run_id = waiting[0].run_id if waiting else trial.trial_id
        # A long run may outlast many workers, so only deaths without progress count.
        attempt = run_id, store.last_checkpoint_ns(run_id)
        self.crashes[attempt] += 1
        if self.crashes[attempt] > _CRASHES_ALLOWED:
            cause = f"worker died three times, perhaps out of memory. {trial.get_error()}"
            if not waiting:
                raise TagrayError(f"With nothing left to train, a {cause}")
            store.add_failures(waiting[:1], f"Its {cause}")

    def _still_waiting(self, trial: Any) -> list[RunSpec]:
        """The trial's runs that have no record. Those that have just got one are reported."""
        number = trial.config["point"]["number"]
        ended = self.plan.store.records(run.run_id for run in self.waiting[number])
        self.on_runs(list(ended))
        self.waiting[number] = [run for run in self.waiting[number] if run.run_id not in ended]
        return self.waiting[number]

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
                    failure_config=tune.FailureConfig(max_failures=-1),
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
        replace(trial, runs=[run for fit in trial.fits[i::parts] for run in fit])
        for trial in trials
        for i in range(min(parts, len(trial.fits)))
    ]
    return sorted(cut, key=lambda trial: trial.config.batch_size or trial.graph.num_nodes)
