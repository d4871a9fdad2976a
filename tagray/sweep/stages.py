"""Building a study's stages, with the language-model work spread over Ray."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from tagray.console import progress_bar
from tagray.devices import keep_freed_memory
from tagray.stages.text import ModelStage
from tagray.store.cache import Stage, StageCache
from tagray.sweep.cluster import Machines, check_gpu
from tagray.sweep.resources import stage_workers

Job = Callable[[], None]
_LOSSES_ALLOWED = 3


class _Worker:
    """An actor, so that the model is loaded once and its memory is freed before training."""

    def run(self, job: Job | None) -> None:
        if job is not None:
            check_gpu()
            keep_freed_memory()
            job()


class StageBuilder:
    def __init__(self, stages: Sequence[Stage], cache: StageCache, machines: Machines) -> None:
        self.waiting, self.cache, self.machines = cache.missing(stages), cache, machines
        self.checkpoints = {stage.checkpoint for stage in self.waiting if stage.checkpoint}
        self.failures: dict[str, BaseException] = {}
        self.workers: list[Any] = []
        self.up: set[Any] = set()

    def build(self) -> dict[str, BaseException]:
        """Return the cause for each stage that failed, by key. The others are still built."""
        try:
            while self.waiting:
                unbuilt = {stage.key for stage in self.waiting}
                ready = [
                    s for s in self.waiting if not any(d.key in unbuilt for d in s.dependencies)
                ]
                self.waiting = [stage for stage in self.waiting if stage not in ready]
                self._build_together(ready)
        finally:
            for worker in self.workers:
                ray.kill(worker)
        return self.failures

    def _build_together(self, stages: list[Stage]) -> None:
        for stage in stages:
            causes = [self.failures[d.key] for d in stage.dependencies if d.key in self.failures]
            if causes:
                self.failures[stage.key] = causes[0]
        stages = sorted((s for s in stages if s.key not in self.failures), key=_most_outputs)
        for stage in stages:
            if not stage.trains:
                try:
                    self._compute_shards(stage)
                    self.cache.write(stage)
                except Exception as error:
                    self.failures[stage.key] = error
        if trained := [stage for stage in stages if stage.trains]:
            with progress_bar(trained[0].title, len(trained)) as advance:
                for index, cause in self._spread([partial(self.cache.write, s) for s in trained]):
                    if cause:
                        self.failures[trained[index].key] = cause
                    advance(1)

    def _compute_shards(self, stage: Stage) -> None:
        shards = stage.shards(self.cache, on_gpu=self.machines.gpus > 0)
        with progress_bar(stage.title, sum(map(len, shards))) as advance:
            for index, cause in self._spread(shards):
                if cause:
                    raise cause
                advance(len(shards[index]))

    def _spread(self, jobs: Sequence[Job]) -> Iterator[tuple[int, BaseException | None]]:
        """Yield each job's index and error as it ends.

        A worker gets a job only once it is up, so none waits on one that is still queued. A lost
        worker is replaced, and its job goes to the next that is free.
        """
        largest = max((checkpoint.weight_bytes() for checkpoint in self.checkpoints), default=0)
        most, options = stage_workers(self.machines, largest)
        queue, left, losses = deque(range(len(jobs))), len(jobs), Counter[int | None]()
        tasks: dict[Any, tuple[Any, int | None]] = {}
        while left:
            while len(self.workers) < min(most, left):
                self.workers.append(ray.remote(**options)(_Worker).remote())
            busy = [worker for worker, _ in tasks.values()]
            for worker in self.workers:
                if queue and worker not in busy:
                    index = queue.popleft() if worker in self.up else None
                    tasks[worker.run.remote(None if index is None else jobs[index])] = worker, index
            [ended], _ = ray.wait(list(tasks))
            worker, index = tasks.pop(ended)
            error = _error_of(ended)
            if isinstance(error, RayError):
                self.workers.remove(worker)
                losses[index] += 1
                if index is not None and losses[index] <= _LOSSES_ALLOWED:
                    queue.appendleft(index)
                    continue
                if losses[None] > _LOSSES_ALLOWED * most:
                    raise error
            else:
                self.up.add(worker)
            if index is not None:
                left -= 1
                yield index, error


def _most_outputs(stage: Stage) -> int:
    """A pass with more outputs goes first, since it may leave the others nothing to do."""
    return -len(stage.task.outputs()) if isinstance(stage, ModelStage) else 0


def _error_of(task: Any) -> BaseException | None:
    try:
        ray.get(task)
    except RayError as error:
        return error.cause if isinstance(error, RayTaskError) else error
    return None
