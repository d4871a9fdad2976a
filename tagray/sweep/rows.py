"""From a method's settings to its runs, each named by its content."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

from tagray.data.graph import SplitKind, TextGraph
from tagray.data.splits import Ratio, Supervision, draw_split
from tagray.errors import TagrayError
from tagray.hashing import digest
from tagray.stages.context import Context
from tagray.store.cache import in_build_order
from tagray.store.records import GridPoint, RunSpec
from tagray.sweep.axes import Choice
from tagray.sweep.study import Study
from tagray.sweep.text_models import TextModel
from tagray.training import loop
from tagray.training.method import Method, TrainConfig
from tagray.training.trial import Trial


@dataclass(frozen=True)
class Draws:
    """The splits of one graph that a study trains on."""

    graph: TextGraph
    split: SplitKind
    seeds: Sequence[int]
    ratios: Sequence[Ratio]
    validation_share: float
    _drawn: dict[tuple[int, Ratio], Supervision] = field(default_factory=dict)

    @classmethod
    def of(cls, study: Study, graph: TextGraph) -> Draws:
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
        return cls(graph, split, study.seeds, ratios, len(drawn.val) / drawn.num_labelled)

    @property
    def pairs(self) -> list[tuple[int, Ratio]]:
        return [(seed, ratio) for ratio, seed in product(self.ratios, self.seeds)]

    def supervision(self, seed: int, ratio: Ratio) -> Supervision:
        if (seed, ratio) not in self._drawn:
            nodes = draw_split(self.graph, self.split, seed).at(ratio)
            self._drawn[seed, ratio] = Supervision.of(self.graph, nodes.train, nodes.val)
        return self._drawn[seed, ratio]


@dataclass(frozen=True)
class Row:
    """One method on one text model and graph."""

    name: str
    method: type[Method]
    text_model: TextModel
    draws: Draws

    def trials(self, chosen: TrainConfig) -> Iterator[Trial]:
        """One trial for each set of stages that the runs read."""
        method, draws, (label, text, graph) = self.method, self.draws, self.text_model
        config, params = method.for_training(chosen), chosen.model_dump()
        dependence = method.inputs_depend_on(config)
        # The inputs hold the encoder's revision. Its name may be a folder's, which can move.
        named_by = {k: v for k, v in params.items() if k != "encoder" or not text.encoder}
        groups = {
            "graph": [draws.pairs],
            "seed": [[(seed, ratio) for ratio in draws.ratios] for seed in draws.seeds],
            "split": [[pair] for pair in draws.pairs],
        }
        for group in groups[dependence]:
            known = draws.supervision(*group[0]) if dependence == "split" else None
            context = Context(graph.unlabelled, text).of_run(dependence, group[0][0], known)
            inputs = method.inputs(config, context)
            # A user's method goes by its source, since its name depends on the study's others.
            code = None if method.location else self.name, method.version, loop.VERSION
            point = digest(*code, named_by, graph, inputs, draws.split)
            runs = [
                RunSpec(
                    run_id=digest(point, seed, ratio),
                    dataset=graph.name,
                    graph=graph.key,
                    model=self.name,
                    model_version=method.version,
                    source=method.location,
                    text_model=label,
                    text=text,
                    params=params,
                    split=draws.split,
                    seed=seed,
                    ratio=ratio,
                )
                for seed, ratio in group
            ]
            yield Trial(method, config, graph, inputs, runs)


def grid_point(choice: Choice, trials: list[Trial]) -> GridPoint:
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
