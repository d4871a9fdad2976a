"""The `ensemble` row: for each seed and ratio, a mixture of the study's runs."""

from collections.abc import Sequence

import numpy as np
import torch

from tagray.data.splits import Ratio
from tagray.hashing import digest
from tagray.predict.calibration import with_temperature
from tagray.predict.mixing import cross_validated, mixture
from tagray.store.records import (
    ENSEMBLE,
    Costs,
    Decided,
    GridPoint,
    Manifest,
    Member,
    Metric,
    Record,
    TextSetup,
    Tried,
)
from tagray.store.runs import RunStore
from tagray.training.scores import scores

VERSION = 1


def ensemble_point(points: Sequence[GridPoint], metric: Metric) -> GridPoint:
    """Of one dataset's points."""
    candidates: dict[tuple[int, Ratio], list[str]] = {}
    for run_id, seed, ratio in (run for point in points for run in point.runs):
        candidates.setdefault((seed, ratio), []).append(run_id)
    return points[0].model_copy(
        update={
            "model": ENSEMBLE,
            "text_model": ", ".join(dict.fromkeys(point.text_model for point in points)),
            "compared": {},
            "tuned": {},
            "shared_stage": None,
            "undecided": 1,
            "runs": [(digest(ENSEMBLE, metric, ids), *pair) for pair, ids in candidates.items()],
        }
    )


def build_ensembles(store: RunStore, manifest: Manifest) -> None:
    """From the runs that have finished. When more have, the result is another run."""
    points = store.resolved(manifest).points
    for point in (point for point in manifest.points if point.model == ENSEMBLE):
        own = [p for p in points if p.dataset == point.dataset and p.model != ENSEMBLE]
        for key, seed, ratio in point.runs:
            ids = [run[0] for p in own for run in p.runs if run[1:] == (seed, ratio)]
            done = [r for r in store.records(sorted({*ids})).values() if r.status == "done"]
            if done:
                run_id = digest(ENSEMBLE, VERSION, manifest.metric, [r.spec.run_id for r in done])
                if not store.is_done(run_id):
                    _build(store, run_id, point, done, manifest.metric)
                store.decide(key, Decided(tried=[Tried(run_id=run_id)], ended=True))


def _build(
    store: RunStore, run_id: str, point: GridPoint, candidates: list[Record], metric: Metric
) -> None:
    def probabilities(record: Record) -> np.ndarray:
        return store.outputs(record.spec.run_id)["probabilities"]

    first, labels = store.outputs(candidates[0].spec.run_id), store.graph(point.graph).labels
    val, test, balanced = first["val"], first["test"], metric == "macro-f1"
    on_val = np.stack([probabilities(record)[val] for record in candidates])
    weights, temperatures = mixture(on_val, labels[val], balanced)
    chosen = [place for place in np.argsort(-weights, kind="stable") if weights[place]]
    mixed = np.zeros_like(first["probabilities"])
    for place in chosen:
        calibrated = with_temperature(probabilities(candidates[place]), temperatures[place])
        mixed += weights[place] * calibrated

    judged = {"val": (cross_validated(on_val, labels[val], balanced), val)}
    judged["test"] = mixed[test], test
    results = {
        f"{part}_{name}": float(value)
        for part, (p, nodes) in judged.items()
        for name, value in scores(
            torch.from_numpy(p).clamp(min=1e-30).log(), torch.from_numpy(labels[nodes])
        ).items()
    }
    members = [
        Member(run_id=candidates[i].spec.run_id, weight=weights[i], temperature=temperatures[i])
        for i in chosen
    ]
    named = {"run_id": run_id, "model": ENSEMBLE, "model_version": VERSION, "source": None}
    named |= point.model_dump(include={"dataset", "graph", "text_model"})
    spec = candidates[0].spec.model_copy(update=named | {"text": TextSetup(), "params": {}})
    costs = _summed([candidates[place] for place in chosen])
    record = Record(spec=spec, status="done", scores=results, costs=costs, members=members)
    split = {part: first[part] for part in ("train", "val", "test")}
    store.add_run(record, {"probabilities": mixed, **split})


def _summed(members: list[Record]) -> Costs:
    costs = [member.costs for member in members if member.costs]
    by_text = {m.spec.text: m.costs.lm_seconds or 0 for m in members if m.costs}
    added = ("seconds", "inference_seconds", "trainable_parameters")
    totals = {name: sum(getattr(own, name) for own in costs) for name in added}
    totals["peak_memory_mb"] = max(own.peak_memory_mb for own in costs)
    return costs[0].model_copy(update=totals | {"lm_seconds": sum(by_text.values())})
