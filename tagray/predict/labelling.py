"""Labels for every node, from the mean of each seed's winner."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tagray.console import count, progress_bar
from tagray.data.graph import TextGraph
from tagray.data.load import load_graph, with_features
from tagray.errors import TagrayError
from tagray.files import cache_root
from tagray.predict.calibration import fit_temperature, with_temperature
from tagray.predict.winners import find_winners, relocated
from tagray.store.records import Manifest, Member, Record
from tagray.store.runs import RunStore
from tagray.store.upkeep import lease


@dataclass(frozen=True)
class Prediction:
    table: pd.DataFrame
    """id, label, confidence and given_label, a row per node."""
    probabilities: pd.DataFrame
    """A column per class, indexed by id."""
    winners: list[Record]
    metric: str

    def held_out(self, metric: str = "accuracy") -> pd.Series:
        """Each winner's score on its own test nodes."""
        return pd.Series([w.scores[f"test_{metric.replace('-', '_')}"] for w in self.winners])

    def summary(self) -> str:
        first = self.winners[0].spec
        methods = Counter(f"{w.spec.model} on {w.spec.text_model}" for w in self.winners)
        listed = ", ".join(f"{method} ({count(n, 'seed')})" for method, n in methods.items())
        lines = [f"Winners on {first.dataset} at ratio {first.ratio}: {listed}"]
        for metric in dict.fromkeys(["accuracy", self.metric]):
            percent = 100 * self.held_out(metric)
            spread = f" ± {percent.std():.2f}" if len(percent) > 1 else ""
            lines.append(
                f"Held-out {metric}: {percent.mean():.2f}{spread}% (on test nodes, per winner)"
            )
        return "\n".join(lines)


def label_nodes(
    store: str | Path = "results",
    *,
    study: str | None = None,
    dataset: str | None = None,
    model: str | None = None,
    graph: Any = None,
    features: str | Path | None = None,
    refit: bool = False,
) -> Prediction:
    """Label the graph that a study was trained on, or `graph`. See docs/own-data.md."""
    runs = RunStore.existing(store)
    manifest, winners = find_winners(runs, study, dataset, model)
    members = [each for winner in winners for each in _members(runs, manifest, winner)]
    graphs = {key: runs.graph(key) for key in {record.spec.graph for record, _ in members}}
    other = _other_graph(graph, features)
    if other and features is None and any(r.spec.text.features == "file" for r, _ in members):
        raise TagrayError(
            f"The study read its node vectors from a file. Give those of {other.name} with "
            "--features FILE.npy."
        )
    first = next(iter(graphs.values()))
    target = other or first
    classes = target.classes if refit else first.classes

    def own_probabilities(record: Record) -> np.ndarray:
        stored = runs.outputs(record.spec.run_id)
        if not refit and not other:
            return stored["probabilities"]
        from tagray.predict import models  # It needs torch.

        advance(1)
        if other and not refit:
            return models.reloaded_probabilities(runs, record, other)
        trained_on = other or graphs[record.spec.graph]
        return models.refitted_probabilities(record, trained_on, len(stored["train"]))

    total = np.zeros((target.num_nodes, len(classes)))
    with (
        lease(cache_root()),
        progress_bar(
            "refitting" if refit else "labelling", len(members) * bool(refit or other)
        ) as advance,
    ):
        for winner in winners:
            mixed = sum(
                member.weight * with_temperature(own_probabilities(record), member.temperature)
                for record, member in _members(runs, manifest, winner)
            )
            stored = runs.outputs(winner.spec.run_id)
            val = stored["val"]
            temperature = fit_temperature(stored["probabilities"][val], first.labels[val])
            total += with_temperature(np.asarray(mixed), temperature)

    mean = pd.DataFrame(total / len(winners), pd.Index(target.ids, name="id"), list(classes))
    table = pd.DataFrame(
        {
            "id": target.ids,
            "label": mean.idxmax(axis=1).to_numpy(),
            "confidence": mean.max(axis=1).round(4).to_numpy(),
            "given_label": np.array([*target.classes, ""], dtype=object)[target.labels],
        }
    )
    return Prediction(table, mean, winners, manifest.metric)


def _members(runs: RunStore, manifest: Manifest, winner: Record) -> list[tuple[Record, Member]]:
    """A run that is no ensemble is its own only member."""
    members = winner.members or [Member(run_id=winner.spec.run_id, weight=1, temperature=1)]
    records = runs.records(member.run_id for member in members)
    if len(records) < len(members):
        raise TagrayError(
            f"A member of the ensemble {winner.spec.run_id} is lost. Start the study again."
        )
    return [(relocated(records[member.run_id], manifest), member) for member in members]


def _other_graph(source: Any, features: str | Path | None) -> TextGraph | None:
    if source is None:
        if features is not None:
            raise TagrayError("--features gives the vectors of another --graph. Name that too.")
        return None
    graph = load_graph(source, need_labels=False)
    return graph if features is None else with_features(graph, features)
