"""Training a study's trials as a Ray Tune grid."""

import logging
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn
from unittest.mock import patch

import ray
import torch
from ray import tune

from tagray.errors import DiskFull, TagrayError
from tagray.store.cache import StageCache
from tagray.store.records import RunSpec
from tagray.store.runs import RunStore
from tagray.sweep.cluster import Machines, check_gpu
from tagray.sweep.plan import Plan, Work
from tagray.sweep.resources import trial_resources
from tagray.sweep.search import Search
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

    jobs: Sequence[Trial | Search]
    cache: StageCache
    store: RunStore
    executor: ExecutorKind


class GridPointTrainable(tune.Trainable):
    """Each step trains and stores one run, or one stack of runs, of a grid point or a search."""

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
        job, cache, store = sweep.jobs[point["number"]], sweep.cache, sweep.store
        self.steps: Iterator[object]
        if isinstance(job, Search):
            self.steps = job.steps(cache, store, check_gpu)
        else:  # After a worker's death, some of the trial's runs may have ended already.
            left = replace(job, runs=[run for run in job.runs if not store.record(run.run_id)])
            self.steps = run_trial(left, cache, store, sweep.executor, check_gpu)
        return True

    def step(self) -> dict[str, Any]:
        try:
            return {"done": next(self.steps, None) is None}
        except DiskFull as error:  # As a result, since Tune would try a failed step again.
            return {"done": False, "disk_full": str(error)}


class Tuning(tune.Callback):
    """Sees that each run ends with a record, even if its worker dies."""

    def __init__(self, plan: Plan, cache: StageCache, machines: Machines, on_runs: OnRuns) -> None:
        self.plan, self.cache, self.machines, self.on_runs = plan, cache, machines, on_runs
        self.planned_runs = plan.work.num_runs
        self.crashes: Counter[tuple[str, int]] = Counter()
        self.error: TagrayError | None = None
        self.reported: set[str] = set()

    def train(self, work: Work) -> None:
        store, workers = self.plan.store, self.machines.gpus or self.machines.cpus
        store.forget((r.run_id for trial in work.trials for r in trial.runs), "failed", "pruned")
        for search in work.searches:
            store.forget((each.run_id for each in store.decided(search.key).tried), "failed")
        self.jobs: list[Trial | Search] = [*work.searches, *_scheduled(work.trials, workers)]
        try:
            if self.jobs:
                self._fit()
            if self._keep_crowded_out():
                self._fit(alone=True)
        except tune.TuneError:  # It wraps what a callback raises.
            if self.error:
                raise self.error from None
            raise

    def _keep_crowded_out(self) -> bool:
        """Of the jobs, keep those with a run that may have failed for sharing its GPU."""
        store, crowded = self.plan.store, []
        for job in self.jobs if self.machines.gpus else ():
            records = store.records(run.run_id for run in self._runs(job))
            ids = [key for key, r in records.items() if "OutOfMemoryError" in (r.error or "")]
            if ids and self._resources(job)["GPU"] < 1:
                store.forget(ids, "failed")
                self.reported.difference_update(ids)
                crowded.append(job)
        self.jobs = crowded
        return bool(crowded)

    def _runs(self, job: Trial | Search) -> Sequence[RunSpec]:
        return job.runs(self.plan.store) if isinstance(job, Search) else job.runs

    def _resources(self, job: Trial | Search) -> dict[str, float]:
        return trial_resources(_example(job), self.machines, self.cache, self.planned_runs)

    def _abort(self, error: TagrayError) -> NoReturn:
        self.error = error
        raise error

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        if "disk_full" in result:
            self._abort(DiskFull(result["disk_full"]))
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
                self._abort(TagrayError(f"With nothing left to train, a {cause}"))
            store.add_failures(waiting[:1], f"Its {cause}")

    def _still_waiting(self, trial: Any) -> list[RunSpec]:
        """The trial's runs that have no record. Those that have just got one are reported."""
        runs, store = self._runs(self.jobs[trial.config["point"]["number"]]), self.plan.store
        ended = store.records(run.run_id for run in runs if run.run_id not in self.reported)
        self.reported.update(ended)
        self.on_runs(list(ended))
        return [run for run in runs if run.run_id not in self.reported]

    def _fit(self, alone: bool = False) -> None:
        plan = self.plan
        # The grid lists its points, since a product of axes cannot leave out finished ones.
        points = [
            {
                "number": number,
                "params": _example(job).config.model_dump(),
                "resources": self._resources(job) | ({"GPU": 1} if alone else {}),
            }
            for number, job in enumerate(self.jobs)
        ]
        sweep = ray.put(Sweep(self.jobs, self.cache, plan.store, plan.study.executor))
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        with (
            tempfile.TemporaryDirectory(
                prefix=".tune-", dir=plan.store.root, ignore_cleanup_errors=True
            ) as scratch,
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


def _example(job: Trial | Search) -> Trial:
    return job.example if isinstance(job, Search) else job


def _scheduled(trials: Sequence[Trial], workers: int) -> list[Trial]:
    """Enough trials to keep every worker busy, the smallest batches (the slowest) first."""
    parts = -(-workers // max(1, len(trials)))
    cut = [
        replace(trial, runs=[run for fit in trial.fits[i::parts] for run in fit])
        for trial in trials
        for i in range(min(parts, len(trial.fits)))
    ]
    return sorted(cut, key=lambda trial: trial.config.batch_size or trial.graph.num_nodes)
