"""An adaptive search: one row's settings for one seed and ratio, each chosen after the last.

A seed's validation nodes are another's test nodes, so searches share nothing. Each runs on one
worker, a setting at a time, which also makes it repeatable.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from types import SimpleNamespace
from typing import Any

import numpy as np

from tagray.devices import default_device
from tagray.errors import TagrayError
from tagray.hashing import digest
from tagray.store.cache import StageCache
from tagray.store.records import Decided, Record, RunSpec, Tried
from tagray.store.runs import RunStore, under
from tagray.sweep.axes import configured
from tagray.sweep.rows import Row
from tagray.sweep.searchers import described, new_scheduler, new_searcher
from tagray.sweep.spaces import DRAWS_PER_SAMPLE, Space
from tagray.training.checkpoints import History
from tagray.training.trial import Trial, run_trial


@dataclass(frozen=True)
class Search:
    row: Row
    """With a single seed and ratio."""
    fixed: Mapping[str, Any]
    space: Space
    searcher: Any
    scheduler: Any
    score: str

    def trial(self, setting: Mapping[str, Any]) -> Trial:
        config = configured(self.row.name, self.row.method, {**self.fixed, **setting})
        # A run that ASHA ends at its limit is finished, so the limit belongs in the run's id.
        if (limit := getattr(self.scheduler, "_max_t", config.epochs)) < config.epochs:
            config = config.model_copy(update={"epochs": limit})
        [trial] = self.row.trials(config)
        return trial

    @cached_property
    def example(self) -> Trial:
        """Its stages are built beforehand. A setting that needs others builds them itself."""
        return self.trial({})

    @cached_property
    def key(self) -> str:
        how = described([self.space.axes, self.searcher, self.scheduler])
        return digest(self.example.runs[0].run_id, how, self.space.budget, self.score)

    def runs(self, store: RunStore) -> list[RunSpec]:
        """Those that it has chosen so far."""
        tried = {each.run_id: each.setting for each in store.decided(self.key).tried}
        return [self.trial(setting).runs[0] for setting in tried.values()]

    def has_ended(self, store: RunStore) -> bool:
        decided = store.decided(self.key)
        records = (store.record(each.run_id) for each in decided.tried)
        return decided.ended and all(r and r.status != "failed" for r in records)

    def deciders(self) -> tuple[Any, Any]:
        seed, epochs = self.example.runs[0].seed, self.example.config.epochs
        return (
            self.searcher and new_searcher(self.searcher, self.space, self.score, seed),
            self.scheduler and new_scheduler(self.scheduler, self.score, epochs),
        )

    def steps(
        self, cache: StageCache, store: RunStore, check: Callable[[], None] = lambda: None
    ) -> Iterator[RunSpec]:
        """Yield each run once it has a record. What an earlier start tried is replayed."""
        (searcher, scheduler), earlier = self.deciders(), store.decided(self.key).tried
        np.random.seed(self.example.runs[0].seed)  # ASHA draws its brackets from this.
        listed, tried = iter(self.space.settings()), list[Tried]()
        for number in map(str, range(DRAWS_PER_SAMPLE * self.space.budget)):
            if len({each.run_id for each in tried}) == self.space.budget:
                break
            suggestion = searcher.suggest(number) if searcher else next(listed, None)
            if not isinstance(suggestion, dict):
                break
            try:
                self.trial(suggestion := self.space.tidied(suggestion))
            except TagrayError:  # Such as a width that the heads do not divide.
                searcher.on_trial_complete(number, error=True)
                continue
            is_replay = len(tried) < len(earlier)
            setting = earlier[len(tried)].setting if is_replay else suggestion
            [run] = (trial := self.trial(setting)).runs
            is_new = run.run_id not in {each.run_id for each in tried}
            tuned = {key: run.params[key] for key in self.space.varying}
            tried.append(Tried(run_id=run.run_id, setting=setting, tuned=tuned))
            if not is_replay:
                if is_new:  # Another search's verdict is not this one's.
                    store.forget([run.run_id], "failed", "pruned")
                store.decide(self.key, Decided(tried=tried))
            if is_new:
                _carry_out(trial, cache, store, check, _Pruner(scheduler, run))
                yield run
            if searcher:
                self._tell(
                    searcher, number, setting, setting == suggestion, store.record(run.run_id)
                )
        store.decide(self.key, Decided(tried=tried, ended=True))

    def _tell(
        self, searcher: Any, number: str, setting: Any, was_suggested: bool, record: Record | None
    ) -> None:
        scores = {
            k: v for k, v in (record.scores if record else {}).items() if k.startswith("val_")
        }
        if was_suggested and scores:
            searcher.on_trial_complete(number, scores)
            return
        searcher.on_trial_complete(number, error=True)
        if scores:  # A searcher without a seed suggests something else after a restart.
            with suppress(NotImplementedError, ValueError):
                searcher.add_evaluated_point(setting, scores[searcher.metric or self.score])


class _Pruner:
    """Tells ASHA of each of a run's epochs once."""

    def __init__(self, scheduler: Any, run: RunSpec) -> None:
        self.scheduler, self.trial = scheduler, SimpleNamespace(trial_id=run.run_id)
        self.epochs = 0
        if scheduler:
            scheduler.on_trial_add(None, self.trial)

    def __call__(self, history: History | list[dict[str, Any]]) -> bool:
        """Whether the run should stop."""
        verdicts = [
            self.scheduler.on_trial_result(
                None,
                self.trial,
                {"training_iteration": epoch, "epoch": epoch}
                | {name: value.item() for name, value in scores.items()},
            )
            for epoch, scores in zip(count(self.epochs + 1), history[self.epochs :])
            if self.scheduler
        ]
        self.epochs = len(history)
        return "STOP" in verdicts


def _carry_out(
    trial: Trial, cache: StageCache, store: RunStore, check: Callable[[], None], pruner: _Pruner
) -> None:
    def prepare() -> None:
        check()
        cache.build(trial.inputs.stages, on_gpu=default_device().type == "cuda")

    run_id = trial.runs[0].run_id
    if store.record(run_id) is None:
        list(run_trial(trial, cache, store, "plain", prepare, pruner))
    if (record := store.record(run_id)) and record.status != "failed":
        curves = under("curve.", store.outputs(run_id))
        pruner([dict(zip(curves, row, strict=True)) for row in zip(*curves.values(), strict=True)])
