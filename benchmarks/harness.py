"""What the benchmarks' rows share."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from generated import generated_graph, random_model

from tagray import Study, load_graph
from tagray.data.graph import TextGraph
from tagray.files import cache_root
from tagray.store.cache import StageCache
from tagray.sweep.plan import plan_study
from tagray.training.trial import Trial

CACHE = StageCache(cache_root())
ON_GPU = torch.cuda.is_available()


class Setting(NamedTuple):
    folder: Path
    cora_source: str
    toy: bool
    baseline_share: float = 1
    """Of its runs or unsorted batches, how many a baseline does. Its time is scaled up."""

    def cora(self) -> TextGraph:
        return generated_graph(300, 600, 3) if self.toy else load_graph(self.cora_source)

    def model(self, name: str, kind: str = "llama") -> str:
        return random_model(self.folder / kind, kind) if self.toy else name


class Agreement(NamedTuple):
    holds: bool
    evidence: str

    @classmethod
    def of_accuracy(cls, ours: float, theirs: float, toy: bool) -> Agreement:
        """The two sides draw different batches and dropout masks."""
        tolerance = 0.15 if toy else 0.03
        return cls(abs(ours - theirs) <= tolerance, f"validation {ours:.1%} and {theirs:.1%}")


class Result(NamedTuple):
    work: str
    baseline: str
    target: float
    ours_s: float
    theirs_s: float
    agreement: Agreement

    def line(self, toy: bool) -> str:
        ratio = self.theirs_s / self.ours_s
        verdict = "toy size" if toy else "met" if ratio >= self.target else "MISSED"
        return (
            f"{self.work}: {self.ours_s:.1f} s against {self.theirs_s:.1f} s for {self.baseline}, "
            f"{ratio:.1f}x (target {self.target:g}x, {verdict}); "
            f"{'agree' if self.agreement.holds else 'DISAGREE'}: {self.agreement.evidence}"
        )


def located(dataset: str) -> str:
    """Commands run in a scratch folder."""
    return str(Path(dataset).resolve()) if Path(dataset).exists() else dataset


def clocked(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = function(*arguments)
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def prepared(setting: Setting, epochs: int, grid: dict[str, Any], **fields: Any) -> list[Trial]:
    """A study's trials with their stages built. No run stops early."""
    grid = grid | {"epochs": epochs, "patience": epochs}
    work = plan_study(Study(grid=grid, out=setting.folder / "store", **fields)).work
    for trial in work.trials:
        if trial.inputs.lm:
            trial.inputs.lm.fetch()
    CACHE.build(work.stages, ON_GPU)
    return work.trials
