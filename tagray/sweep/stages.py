"""Building a study's stages, with the language-model work spread over Ray."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from tagray.console import progress_bar
from tagray.stages.text import ModelStage
from tagray.store.cache import Stage, StageCache
from tagray.sweep.cluster import Machines
from tagray.sweep.resources import stage_workers

Job = Callable[[], None]


@ray.remote(max_restarts=2, max_task_retries=2)
class _Worker:
    """An actor, so that the model is loaded once and its memory is freed before training."""

    def run(self, job: Job) -> None:
        job()


class StageBuilder:
    def __init__(self, stages: Sequence[Stage], cache: StageCache, machines: Machines) -> None:
        self.waiting, self.cache, self.machines = cache.missing(stages), cache, machines
        self.checkpoints = {stage.checkpoint for stage in self.waiting if stage.checkpoint}
        self.failures: dict[str, BaseException] = {}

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
            for worker in self.__dict__.get("workers", []):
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

    @cached_property
    def workers(self) -> list[Any]:
        largest = max((checkpoint.weight_bytes() for checkpoint in self.checkpoints), default=0)
        number, options = stage_workers(self.machines, largest)
        return [_Worker.options(**options).remote() for _ in range(number)]  # type: ignore[attr-defined]

    def _spread(self, jobs: Sequence[Job]) -> Iterator[tuple[int, BaseException | None]]:
        """Yield each job's index and error as it ends. A worker gets a job only once it is up."""
        if not jobs:
            return
        queue = list(enumerate(jobs))[::-1]
        busy = {worker.__ray_ready__.remote(): (worker, -1) for worker in self.workers}
        for _ in jobs:
            index = -1
            while index < 0:
                [ended], _ = ray.wait(list(busy))
                worker, index = busy.pop(ended)
                if queue:
                    following, job = queue.pop()
                    busy[worker.run.remote(job)] = worker, following
            yield index, _error_of(ended)


def _most_outputs(stage: Stage) -> int:
    """A pass with more outputs goes first, since it may leave the others nothing to do."""
    return -len(stage.task.outputs()) if isinstance(stage, ModelStage) else 0


def _error_of(task: Any) -> BaseException | None:
    try:
        ray.get(task)
    except RayError as error:
        return error.cause if isinstance(error, RayTaskError) else error
    return None
