"""A study from start to end: plan, stages, trials, mirror."""

from collections.abc import Sequence
from dataclasses import replace

from tagray.console import console, progress_bar
from tagray.files import cache_root
from tagray.report.results import Results, prune_weights
from tagray.store.cache import StageCache, in_build_order
from tagray.sweep.overview import show_plan
from tagray.sweep.plan import Plan, plan_study, stages_of
from tagray.sweep.relations import export_relations
from tagray.sweep.study import Study
from tagray.training.trial import Trial


def run_study(study: Study) -> Results:
    plan, cache, pending = start(study)
    fetch(pending, cache)
    plan.store.add_study(plan.manifest, plan.graphs)

    from tagray.sweep.mirror import Mirror

    mirror = Mirror(plan.store, plan.manifest)
    if pending:
        with mirror.live() as ended:
            _train(plan, cache, pending, ended)
        prune_weights(plan.store, plan.manifest)
    export_relations(plan, cache)
    results = Results.of(plan.store, plan.manifest)
    mirrored = mirror.try_sync(plan.manifest.run_ids, results.winners["run_id"])
    return replace(results, mlflow_url=mirror.url if mirrored else None)


def start(study: Study) -> tuple[Plan, StageCache, list[Trial]]:
    """Plan the study and show the plan. Also returns the trials that are still to train."""
    plan, cache = plan_study(study), StageCache(cache_root())
    pending = plan.pending()
    show_plan(plan, pending, cache)
    return plan, cache, pending


def fetch(trials: Sequence[Trial], cache: StageCache) -> None:
    for checkpoint in {stage.checkpoint for stage in cache.missing(stages_of(trials))}:
        if checkpoint:
            checkpoint.fetch()


def prepare(plan: Plan, cache: StageCache) -> None:
    """Build the stages, and train nothing."""
    from tagray.sweep.cluster import connected
    from tagray.sweep.stages import StageBuilder

    plan.store.add_study(plan.manifest, plan.graphs)  # Pins the models that the stages are for.
    if cache.missing(stages_of(plan.trials)):
        with connected() as machines:
            for cause in StageBuilder(stages_of(plan.trials), cache, machines).build().values():
                raise cause
    export_relations(plan, cache)


def _train(plan: Plan, cache: StageCache, trials: list[Trial], ended: list[str]) -> None:
    # Imported here, so that a finished study prints its table without waiting for Ray.
    from tagray.sweep.cluster import connected
    from tagray.sweep.stages import StageBuilder
    from tagray.sweep.tuning import Tuning

    with connected() as machines:
        console.print(f"Ray has {machines}.")
        failures = StageBuilder(stages_of(trials), cache, machines).build()
        ready = []
        for trial in trials:
            stages = in_build_order(trial.inputs.stages)
            if causes := [failures[stage.key] for stage in stages if stage.key in failures]:
                plan.store.add_failures(trial.runs, causes[0])
            else:
                ready.append(trial)
        with progress_bar("runs", sum(len(trial.runs) for trial in ready)) as advance:

            def on_runs(run_ids: list[str]) -> None:
                ended.extend(run_ids)
                advance(len(run_ids))

            Tuning(plan, cache, machines, on_runs).train(ready)
