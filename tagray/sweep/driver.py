"""A study from start to end: plan, stages, trials, mirror."""

import time
from dataclasses import replace
from math import inf

from tagray.console import console, progress_bar
from tagray.errors import DiskFull, TagrayError
from tagray.files import cache_root
from tagray.report.page import with_page
from tagray.report.results import Results, prune_weights
from tagray.store.cache import Stage, StageCache, in_build_order
from tagray.store.upkeep import lease
from tagray.sweep.ensemble import build_ensembles
from tagray.sweep.estimate import show_estimate
from tagray.sweep.mirror import Mirror
from tagray.sweep.overview import show_plan
from tagray.sweep.plan import Plan, Work, plan_study
from tagray.sweep.remote import find_cluster, on_login_node, run_on_cluster
from tagray.sweep.study import Study
from tagray.sweep.writing import ask_endpoints, export_texts, show_estimates

_PRUNE_EVERY_S = 300
"""A grid of fine-tuned models would otherwise fill the disk before it ends."""


def run_study(study: Study) -> Results:
    with lease(cache_root()):
        plan = show(study)
        mirror = Mirror(plan.store, plan.manifest)
        _carry_out(plan, mirror, prepare=False)
    return _concluded(plan, mirror)


def prepare_study(study: Study) -> None:
    with lease(cache_root()):
        plan = show(study)
        _carry_out(plan, Mirror(plan.store, plan.manifest), prepare=True)


def show(study: Study) -> Plan:
    plan = plan_study(study)
    show_plan(plan, _cache())
    return plan


def estimate(plan: Plan) -> None:
    show_estimates(plan.pending().stages, _cache())
    show_estimate(plan, _cache())


def fetch_all(study: Study) -> None:
    """A login node cannot tell how much of the portfolio a batch job will have time for."""
    fetch(show(replace(study, portfolio_minutes=study.portfolio_minutes and inf)).work)


def fetch(work: Work) -> None:
    needed = {stage.checkpoint for stage in _cache().missing(work.stages)}
    for checkpoint in needed | {trial.inputs.lm for trial in work.examples}:
        if checkpoint:
            checkpoint.fetch()


def _carry_out(plan: Plan, mirror: Mirror, prepare: bool) -> None:
    """Train what is missing, or only build its stages: on the cluster if one is up, or here."""
    pending = plan.pending()
    fetch(pending)
    plan.store.add_study(plan.manifest, plan.graphs)
    # From here, since compute nodes may have no route out, and the key should not travel.
    asked = ask_endpoints(pending.stages, _cache())
    if _cache().missing(_label_free(pending)) if prepare else pending:
        if cluster := find_cluster():
            run_on_cluster(cluster, plan, prepare)
        elif prepare and asked and on_login_node():
            console.print("The answers are in. The other stages are left to the job.")
        else:
            _work(plan, mirror, prepare)
    export_texts(plan, _cache())


def work_here(study: Study, study_id: str, prepare: bool) -> None:
    """A head's part. It also writes the report and the mirror, since the user may have gone."""
    with lease(cache_root()):
        if (plan := plan_study(study)).manifest.id != study_id:
            raise TagrayError(
                "The head planned other runs than the login node did. A dataset, a model or a "
                "method's file has changed meanwhile, or is not on a disk that they share."
            )
        _work(plan, mirror := Mirror(plan.store, plan.manifest), prepare)
    if not prepare:
        _concluded(plan, mirror)


def _concluded(plan: Plan, mirror: Mirror) -> Results:
    build_ensembles(plan.store, plan.manifest)
    prune_weights(plan.store, plan.manifest)
    results = with_page(Results.of(plan.store, plan.manifest))
    return replace(results, mlflow_url=mirror.try_finish(results))


def _work(plan: Plan, mirror: Mirror, prepare: bool) -> None:
    # Imported here, so that a finished study prints its table without waiting for Ray.
    from tagray.sweep.cluster import connected
    from tagray.sweep.stages import StageBuilder
    from tagray.sweep.tuning import Tuning

    work, cache = plan.pending(), _cache()
    stages = _label_free(work) if prepare else work.stages
    with connected() as machines, mirror.live() as ended:
        console.print(f"Ray has {machines}.")
        failures = StageBuilder(stages, cache, machines).build()
        for cause in failures.values():
            if prepare or isinstance(cause, DiskFull):
                raise cause
        if prepare:
            return
        ready, pruned_at = [], time.monotonic()
        for trial in work.trials:
            needed = in_build_order(trial.inputs.stages)
            if causes := [failures[stage.key] for stage in needed if stage.key in failures]:
                plan.store.add_failures(trial.runs, causes[0])
            else:
                ready.append(trial)
        work = replace(work, trials=ready)
        with progress_bar("runs", work.num_runs) as advance:

            def on_runs(run_ids: list[str]) -> None:
                nonlocal pruned_at
                ended.extend(run_ids)
                advance(len(run_ids))
                if time.monotonic() - pruned_at > _PRUNE_EVERY_S:
                    prune_weights(plan.store, plan.manifest)
                    pruned_at = time.monotonic()

            Tuning(plan, cache, machines, on_runs).train(work)


def _label_free(work: Work) -> list[Stage]:
    free: dict[str, Stage] = {}
    for stage in in_build_order(work.stages):
        if not stage.sees_labels and all(other.key in free for other in stage.dependencies):
            free[stage.key] = stage
    return list(free.values())


def _cache() -> StageCache:
    return StageCache(cache_root())
