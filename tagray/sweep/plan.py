"""From a study to its runs. Every mistake that can be seen beforehand is refused here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from itertools import product
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from tagray.data.graph import SplitKind, TextGraph
from tagray.data.load import load_graph
from tagray.data.splits import Ratio, Supervision, draw_split
from tagray.errors import TagrayError
from tagray.files import cache_root
from tagray.hashing import digest
from tagray.lm.checkpoint import Precision
from tagray.models import find_method
from tagray.stages.context import Context
from tagray.store.cache import Stage, StageCache, in_build_order
from tagray.store.records import GridPoint, Manifest, Metric, RunSpec
from tagray.store.runs import RunStore
from tagray.sweep.axes import MAX_RUNS, Choice, check_axes, choices, for_method
from tagray.sweep.study import Study
from tagray.sweep.text_models import TextModel, TextModels
from tagray.training import loop
from tagray.training.method import Method
from tagray.training.trial import ExecutorKind, Trial

_FIELD_TYPES: dict[str, Any] = {
    "seeds": Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1)],
    "ratios": Annotated[list[Ratio], Field(min_length=1)],
    "models": Annotated[list[str], Field(min_length=1)],
    "datasets": Annotated[list[Any], Field(min_length=1)],
    "name": Annotated[str, Field(min_length=1, max_length=200)] | None,
    "max_tokens": Annotated[int, Field(ge=4)] | None,
    "split": SplitKind | None,
    "precision": Precision | None,
    "metric": Metric,
    "executor": ExecutorKind,
}


@dataclass(frozen=True)
class Plan:
    study: Study
    store: RunStore
    manifest: Manifest
    trials: list[Trial]

    @property
    def graphs(self) -> list[TextGraph]:
        return list({trial.graph.key: trial.graph for trial in self.trials}.values())

    def pending(self) -> list[Trial]:
        """The trials cut down to the runs that are absent or failed."""
        todo = {run_id for run_id in self.manifest.run_ids if not self.store.is_done(run_id)}
        trials = []
        for trial in self.trials:
            if runs := [run for run in trial.runs if run.run_id in todo]:
                todo -= {run.run_id for run in runs}  # Two rows may be one run, under two names.
                trials.append(replace(trial, runs=runs))
        return trials


def stages_of(trials: Sequence[Trial]) -> list[Stage]:
    return [stage for trial in trials for stage in trial.inputs.stages]


def plan_study(study: Study) -> Plan:
    study = _validated(study)
    methods = {name: find_method(name) for name in study.models}
    for axes in (study.grid, study.compare, study.ablate):
        check_axes(axes, methods)
    if both := study.grid.keys() & study.compare.keys():
        raise TagrayError(f"{min(both)} cannot be both tuned (--set) and compared (--compare).")
    store = RunStore.at(study.out)
    earlier = {name: pin for m in reversed(store.manifests()) for name, pin in m.pins.items()}
    text_models = TextModels(study, earlier)

    points: list[GridPoint] = []
    trials: dict[tuple[str, ...], Trial] = {}
    validation_shares = {}
    num_runs = 0
    for graph in _graphs(study):
        draws = _Draws.of(study, graph)
        validation_shares[graph.name] = draws.validation_share
        for name, method in methods.items():
            rows = [
                (choice, text_model)
                for choice in _choices(study, name, method, graph)
                for text_model in text_models.of(method, choice.config, graph)
            ]
            num_runs += len(rows) * len(draws.seeds) * len(draws.ratios)
            if num_runs > MAX_RUNS:
                raise TagrayError(f"A study holds at most {MAX_RUNS:,} runs. Split this one.")
            for choice, text_model in rows:
                own = list(_trials(name, method, choice, text_model, draws))
                points.append(_point(choice, own))
                for trial in own:  # Points that differ only after training join in one trial.
                    key = graph.name, name, text_model.label, digest(trial.config, trial.inputs)
                    before = trials[key].runs if key in trials else []
                    runs = {run.run_id: run for run in (*before, *trial.runs)}
                    trials[key] = replace(trial, runs=list(runs.values()))
    for stage in StageCache(cache_root()).missing(stages_of(list(trials.values()))):
        stage.check()
    manifest = Manifest(
        name=study.name or "+".join(methods),
        started_at=datetime.now(UTC),
        metric=study.metric,
        pins=text_models.pins,
        validation_shares=validation_shares,
        points=points,
    )
    return Plan(study, store, manifest, list(trials.values()))


def _validated(study: Study) -> Study:
    values = {}
    for name, kind in _FIELD_TYPES.items():
        try:
            values[name] = TypeAdapter(kind).validate_python(getattr(study, name))
        except ValidationError as error:
            first = error.errors()[0]
            raise TagrayError(f"{name} cannot be {first['input']!r}. {first['msg']}.") from None
    for name in ("seeds", "ratios", "lms", "features"):
        values[name] = list(dict.fromkeys(values.get(name, getattr(study, name))))
    return replace(study, **values)


def _graphs(study: Study) -> list[TextGraph]:
    """Each under a name of its own, since tables tell datasets apart by name."""
    graphs: dict[str, TextGraph] = {}
    for place, graph in enumerate(map(load_graph, study.datasets), start=1):
        if graph.name in graphs and graphs[graph.name].key != graph.key:
            graph = replace(graph, name=f"{graph.name} ({place})")
        graphs[graph.name] = graph
    return list(graphs.values())


@dataclass(frozen=True)
class _Draws:
    split: SplitKind
    seeds: Sequence[int]
    ratios: Sequence[Ratio]
    validation_share: float
    supervision: Callable[[int, Ratio], Supervision]

    @classmethod
    def of(cls, study: Study, graph: TextGraph) -> "_Draws":
        split = study.split or graph.default_split
        ratios: Sequence[Ratio] = study.ratios
        if split == "own" and not study.ratios_on_own_split:
            ratios = ["all"]
        if len(graph.classes) < 2:
            raise TagrayError(
                f"{graph.name} needs labelled nodes of at least two classes, and has "
                f"{len(graph.classes)}."
            )
        # Only a dataset's own splits can differ in size from seed to seed.
        for seed in study.seeds if split == "own" else study.seeds[:1]:
            drawn = draw_split(graph, split, seed)
            for ratio in ratios:
                drawn.at(ratio)

        @cache
        def supervision(seed: int, ratio: Ratio) -> Supervision:
            nodes = draw_split(graph, split, seed).at(ratio)
            return Supervision.of(graph, nodes.train, nodes.val)

        return cls(split, study.seeds, ratios, len(drawn.val) / drawn.num_labelled, supervision)


def _choices(study: Study, name: str, method: type[Method], graph: TextGraph) -> Iterator[Choice]:
    defaults = for_method(graph.defaults, name, method)
    if study.metric != "accuracy":
        defaults["stop_on"] = study.metric
    tuned = {**(method.grid if study.tune else {}), **for_method(study.grid, name, method)}
    compared = for_method(study.compare, name, method)
    for key in tuned.keys() & compared.keys():
        del (compared if f"{name}.{key}" in study.grid else tuned)[key]
    yield from choices(name, method, defaults, tuned, compared)
    for key, values in for_method(study.ablate, name, method).items():
        others = {other: tuned[other] for other in tuned if other != key}
        yield from choices(name, method, defaults, others, compared | {key: values})


def _trials(
    name: str, method: type[Method], choice: Choice, text_model: TextModel, draws: _Draws
) -> Iterator[Trial]:
    """One trial for each set of stages that the runs read."""
    config, (label, text, graph) = method.for_training(choice.config), text_model
    params, dependence = choice.config.model_dump(), method.inputs_depend_on(config)
    # The inputs hold the encoder's revision. Its name may be a folder's, which can move.
    named_by = {key: value for key, value in params.items() if key != "encoder"}
    all_draws = list(product(draws.ratios, draws.seeds))
    groups = {
        "graph": [all_draws],
        "seed": [[(ratio, seed) for ratio in draws.ratios] for seed in draws.seeds],
        "split": [[draw] for draw in all_draws],
    }
    for group in groups[dependence]:
        ratio, seed = group[0]
        context = Context(graph.unlabelled, text)
        context = context.of_run(dependence, seed, draws.supervision(seed, ratio))
        inputs = method.inputs(config, context)
        point = digest(name, method.version, loop.VERSION, named_by, graph, inputs, draws.split)
        runs = [
            RunSpec(
                run_id=digest(point, seed, ratio),
                dataset=graph.name,
                graph=graph.key,
                model=name,
                model_version=method.version,
                text_model=label,
                text=text,
                params=params,
                split=draws.split,
                seed=seed,
                ratio=ratio,
            )
            for ratio, seed in group
        ]
        yield Trial(method, config, graph, inputs, runs)


def _point(choice: Choice, trials: list[Trial]) -> GridPoint:
    trial, first = trials[0], trials[0].runs[0]
    per_graph = trial.method.inputs_depend_on(trial.config) == "graph"
    shared = [s.title for s in in_build_order(trial.inputs.stages) if s.trains and per_graph]
    return GridPoint(
        dataset=first.dataset,
        graph=first.graph,
        model=first.model,
        text_model=first.text_model,
        split=first.split,
        compared=choice.compared,
        tuned=choice.tuned,
        shared_stage=shared[0] if shared else None,
        runs=[(run.run_id, run.seed, run.ratio) for trial in trials for run in trial.runs],
    )
