"""From a study to its runs. Every mistake that can be seen beforehand is refused here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from tagray.data.graph import SplitKind, TextGraph
from tagray.data.load import load_graph
from tagray.data.splits import Ratio
from tagray.errors import TagrayError
from tagray.files import cache_root
from tagray.hashing import digest
from tagray.limits import MAX_RUNS
from tagray.lm.checkpoint import Precision
from tagray.models import find_method, method_names
from tagray.store.cache import Stage, StageCache
from tagray.store.records import GridPoint, Manifest, Metric
from tagray.store.runs import RunStore
from tagray.sweep import portfolio
from tagray.sweep.axes import Axes, Choice, check_axes, choices, for_method, go_together
from tagray.sweep.ensemble import ensemble_point
from tagray.sweep.rows import Draws, Row, grid_point
from tagray.sweep.search import Search
from tagray.sweep.spaces import Space, as_axis
from tagray.sweep.study import Study
from tagray.sweep.text_models import TextModels
from tagray.training.method import Method
from tagray.training.trial import ExecutorKind, Trial

_FIELD_TYPES: dict[str, Any] = {
    "seeds": Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1)],
    "ratios": Annotated[list[Ratio], Field(min_length=1)],
    "models": list[str],
    "datasets": Annotated[list[Any], Field(min_length=1)],
    "name": Annotated[str, Field(min_length=1, max_length=200)] | None,
    "max_tokens": Annotated[int, Field(ge=4)] | None,
    "samples": Annotated[int, Field(ge=1, le=MAX_RUNS)] | None,
    "portfolio_minutes": Annotated[float, Field(gt=0)] | None,
    "split": SplitKind | None,
    "precision": Precision | None,
    "metric": Metric,
    "executor": ExecutorKind,
}
_SETTINGS_CHECKED = 64


@dataclass(frozen=True)
class Work:
    trials: list[Trial]
    searches: list[Search]

    def __bool__(self) -> bool:
        return bool(self.trials or self.searches)

    @property
    def examples(self) -> list[Trial]:
        """The trials, and one that stands for each search."""
        return [*self.trials, *(search.example for search in self.searches)]

    @property
    def stages(self) -> list[Stage]:
        return [stage for trial in self.examples for stage in trial.inputs.stages]

    @property
    def num_runs(self) -> int:
        listed = len({run.run_id for trial in self.trials for run in trial.runs})
        return listed + sum(search.space.budget for search in self.searches)


@dataclass(frozen=True)
class Plan:
    study: Study
    store: RunStore
    manifest: Manifest
    work: Work

    @property
    def graphs(self) -> list[TextGraph]:
        return list({trial.graph.key: trial.graph for trial in self.work.examples}.values())

    def pending(self) -> Work:
        """The work, cut down to what the store lacks."""
        todo = {run.run_id for trial in self.work.trials for run in trial.runs}
        todo -= {run_id for run_id, r in self.store.records(todo).items() if r.status == "done"}
        trials = []
        for trial in self.work.trials:
            if runs := [run for run in trial.runs if run.run_id in todo]:
                todo -= {run.run_id for run in runs}  # Two rows may be one run, under two names.
                trials.append(replace(trial, runs=runs))
        return Work(trials, [s for s in self.work.searches if not s.has_ended(self.store)])


def plan_study(study: Study) -> Plan:
    study = _validated(study)
    names = method_names([*study.models, *portfolio.METHODS * bool(study.portfolio_minutes)])
    methods = {name: find_method(given) for given, name in names.items()}
    for axes in (study.grid, study.compare, study.ablate):
        check_axes(axes, methods, tuned=axes is study.grid)
    if both := study.grid.keys() & study.compare.keys():
        raise TagrayError(f"{min(both)} cannot be both tuned (--set) and compared (--compare).")
    store = RunStore.at(study.out)
    earlier = {name: pin for m in reversed(store.manifests()) for name, pin in m.pins.items()}
    planner, validation_shares = _Planner(study, TextModels(study, earlier)), {}

    for graph in _graphs(study):
        draws, first = Draws.of(study, graph), len(planner.points)
        validation_shares[graph.name] = draws.validation_share
        for given in study.models:
            planner.add(names[given], methods[names[given]], draws, study.features)
        for member in portfolio.members(study, graph) if study.portfolio_minutes else ():
            planner.add(member.model, methods[member.model], draws, [member.features], member)
        if study.ensemble:
            planner.points.append(ensemble_point(planner.points[first:], study.metric))

    work = Work(list(planner.trials.values()), list(planner.searches.values()))
    for stage in StageCache(cache_root()).missing(work.stages):
        stage.check()
    name = study.name or ("portfolio" if study.portfolio_minutes else "+".join(methods))
    manifest = Manifest(
        id=digest(name, study.metric, planner.points)[:8],
        name=name,
        started_at=datetime.now(UTC),
        metric=study.metric,
        pins=planner.text_models.pins,
        sources={name: method.location for name, method in methods.items() if method.location},
        validation_shares=validation_shares,
        points=planner.points,
    )
    return Plan(study, store, manifest, work)


@dataclass
class _Planner:
    study: Study
    text_models: TextModels
    points: list[GridPoint] = field(default_factory=list)
    trials: dict[tuple[str, ...], Trial] = field(default_factory=dict)
    searches: dict[str, Search] = field(default_factory=dict)
    num_runs: int = 0

    def add(
        self,
        name: str,
        method: type[Method],
        draws: Draws,
        features: Sequence[str],
        member: portfolio.Member | None = None,
    ) -> None:
        """A method's rows on one graph."""
        study, defaults = self.study, for_method(draws.graph.defaults, name, method)
        defaults |= member.settings if member else {}
        if study.metric != "accuracy":
            defaults["stop_on"] = study.metric
        for space, compared in _axes(study, name, method):
            space = replace(space, allows=partial(go_together, name, method, defaults, compared))
            found = list(choices(name, method, defaults, space, compared))
            for choice in islice(found, _SETTINGS_CHECKED):
                method.check(choice.config, len(draws.graph.classes))
            is_search = space.varying and (study.searcher or study.scheduler)
            if is_search:  # One for each row.
                found = list(choices(name, method, defaults, replace(space, samples=1), compared))
            rows = [
                (choice, Row(name, method, text_model, draws))
                for choice in found
                for text_model in self.text_models.of(method, choice.config, draws.graph, features)
            ]
            self.num_runs += len(rows) * len(draws.pairs) * (space.budget if is_search else 1)
            if self.num_runs > MAX_RUNS:
                raise TagrayError(f"A study holds at most {MAX_RUNS:,} runs. Split this one.")
            for choice, row in rows:
                if member:
                    shown = {key: getattr(choice.config, key) for key in member.own}
                    apart = {"portfolio": True} if name in study.models else {}
                    choice = Choice(choice.config, shown | choice.tuned, choice.compared | apart)
                if is_search:
                    self._add_searches(row, choice, space)
                else:
                    self._add_point(row, choice)

    def _add_point(self, row: Row, choice: Choice) -> None:
        own = list(row.trials(choice.config))
        self.points.append(grid_point(choice, own))
        for trial in own:  # Points that differ only after training join in one trial.
            named = trial.graph.name, row.name, row.text_model.label
            key = *named, digest(trial.config, trial.inputs)
            before = self.trials[key].runs if key in self.trials else []
            runs = {run.run_id: run for run in (*before, *trial.runs)}
            self.trials[key] = replace(trial, runs=list(runs.values()))

    def _add_searches(self, row: Row, choice: Choice, space: Space) -> None:
        study, fixed, slots = self.study, choice.config.model_dump(), []
        allows = partial(go_together, row.name, row.method, fixed, {})
        score = f"val_{study.metric.replace('-', '_')}"
        space = replace(space, axes={key: space.axes[key] for key in space.varying}, allows=allows)
        for seed, ratio in row.draws.pairs:
            own = replace(row, draws=replace(row.draws, seeds=[seed], ratios=[ratio]))
            search = Search(own, fixed, space, study.searcher, study.scheduler, score)
            self.searches.setdefault(search.key, search)
            slots.append((search.key, seed, ratio))
        search.deciders()  # For its errors.
        decided = {"tuned": {}, "undecided": space.budget, "runs": slots}
        self.points.append(grid_point(choice, [search.example]).model_copy(update=decided))


def _axes(study: Study, name: str, method: type[Method]) -> Iterator[tuple[Space, Axes]]:
    """The tuned and the compared axes of the unchanged method, and then of each ablation."""
    own = {key: as_axis(values) for key, values in method.grid.items()}
    check_axes(own, {name: method}, tuned=True)
    tuned = (own if study.tune else {}) | for_method(study.grid, name, method)
    compared = for_method(study.compare, name, method)
    for key in tuned.keys() & compared.keys():
        del (compared if f"{name}.{key}" in study.grid else tuned)[key]
    if "encoder" in tuned and not method.location:  # Each text model has its own row.
        compared["encoder"] = tuned.pop("encoder")
    yield Space(tuned, study.samples), compared
    for key, values in for_method(study.ablate, name, method).items():
        others = {other: tuned[other] for other in tuned if other != key}
        yield Space(others, study.samples), compared | {key: values}


def _validated(study: Study) -> Study:
    values = {}
    for name, kind in _FIELD_TYPES.items():
        try:
            values[name] = TypeAdapter(kind).validate_python(getattr(study, name))
        except ValidationError as error:
            first = error.errors()[0]
            raise TagrayError(f"{name} cannot be {first['input']!r}. {first['msg']}.") from None
    for name in ("models", "seeds", "ratios", "lms", "features"):
        values[name] = list(dict.fromkeys(values.get(name, getattr(study, name))))
    if not study.models and not study.portfolio_minutes:
        raise TagrayError("Name a method with --model. `tagray models` lists them.")
    return replace(study, **values)


def _graphs(study: Study) -> list[TextGraph]:
    """Each under a name of its own, since tables tell datasets apart by name."""
    graphs: dict[str, TextGraph] = {}
    for place, graph in enumerate(map(load_graph, study.datasets), start=1):
        if graph.name in graphs and graphs[graph.name].key != graph.key:
            graph = replace(graph, name=f"{graph.name} ({place})")
        graphs[graph.name] = graph
    return list(graphs.values())
