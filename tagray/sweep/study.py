"""A study as the user declares it."""

# So that `inspect.signature(Study)` works, although some of its types are not imported.
from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tagray.models import method_names
from tagray.sweep.spaces import as_axis, as_list

if TYPE_CHECKING:
    from tagray.data.graph import SplitKind
    from tagray.data.splits import Ratio
    from tagray.lm.checkpoint import Precision
    from tagray.report.results import Results
    from tagray.store.records import Metric
    from tagray.training.trial import ExecutorKind

_LISTS = ("models", "datasets", "lms", "features", "seeds", "ratios")
_AXES = ("grid", "compare", "ablate")


@dataclass(frozen=True, kw_only=True)
class Study:
    """Methods x datasets x text models x grid points x seeds x ratios.

    The fields mirror the options of `tagray run`, which docs/studies.md describes. A single value
    may stand for a list of one.
    """

    models: Sequence[str] = ()
    """Names, or `FILE.py:Class`."""
    name: str | None = None
    datasets: Sequence[Any] = ("scipy",)
    """Names, paths, or whatever `tagray.load_graph` takes."""
    lms: Sequence[str] = ()
    features: Sequence[str] = ()
    writer: str | None = None
    precision: Precision | None = None
    max_tokens: int | None = None
    seeds: Sequence[int] = (0, 1, 2, 3, 4)
    ratios: Sequence[Ratio] = ("all",)
    split: SplitKind | None = None
    grid: Mapping[str, Any] = field(default_factory=dict)
    """Tuned axes, as `--set` gives them: lists, or Tune's search spaces."""
    compare: Mapping[str, Any] = field(default_factory=dict)
    ablate: Mapping[str, Any] = field(default_factory=dict)
    """Changes that each get a row of their own, beside the unchanged method's."""
    tune: bool = False
    samples: int | None = None
    """The most settings that a row tries. Default: a whole grid, or 20 from a range."""
    searcher: Any = None
    """A Tune Searcher, or the name optuna."""
    scheduler: Any = None
    """Tune's ASHAScheduler, or the name asha."""
    portfolio_minutes: float | None = None
    """Adds as many of the portfolio's members as are expected to fit in this time."""
    ensemble: bool = False
    metric: Metric = "accuracy"
    executor: ExecutorKind = "auto"
    out: str | Path = "results"
    ratios_on_own_split: bool = True
    """A script's ratios were meant for random splits, so `main` turns this off for them."""

    def __post_init__(self) -> None:
        for name in _LISTS:
            object.__setattr__(self, name, as_list(getattr(self, name)))
        for name in _AXES:
            axes = {key: as_axis(values) for key, values in getattr(self, name).items()}
            object.__setattr__(self, name, axes)

    def run(self) -> Results:
        """Train what the store lacks, and return the runs and the table."""
        from tagray.sweep.driver import run_study

        return run_study(self)

    def main(self) -> None:
        """Run as a script, whose command-line options override this declaration."""
        from tagray.cli.run import run_script

        run_script(replace(self, ratios_on_own_split=False))

    def overridden(self, **options: Any) -> Study:
        """With these fields replaced. Axes replace those of the same key, and keep the rest."""
        study = replace(self, **options)
        given = {axis for name in _AXES for axis in options.get(name, {})}

        dropped = {*method_names(self.models).values()} - {*method_names(study.models).values()}

        def stands(axis: str) -> bool:
            owner, _, key = axis.rpartition(".")
            return axis not in given and key not in given and owner not in dropped

        def merged(name: str) -> Any:
            kept = {axis: values for axis, values in getattr(self, name).items() if stands(axis)}
            return kept | options.get(name, {})

        return replace(
            study,
            **{name: merged(name) for name in _AXES},
            ratios_on_own_split=self.ratios_on_own_split or "ratios" in options,
        )
