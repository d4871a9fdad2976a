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
from tagray.predict.calibration import fit_temperature, with_temperature
from tagray.predict.winners import find_winners
from tagray.store.records import Record
from tagray.store.runs import RunStore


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
    graphs = {key: runs.graph(key) for key in {winner.spec.graph for winner in winners}}
    other = _other_graph(graph, features)
    if other and features is None and any(w.spec.text.features == "file" for w in winners):
        raise TagrayError(
            f"The study read its node vectors from a file. Give those of {other.name} with "
            "--features FILE.npy."
        )
    target = other or graphs[winners[0].spec.graph]
    classes = target.classes if refit else graphs[winners[0].spec.graph].classes

    members = []
    with progress_bar("refitting", len(winners) if refit else 0) as advance:
        for winner in winners:
            trained_on, stored = graphs[winner.spec.graph], runs.outputs(winner.spec.run_id)
            probabilities, val = stored["probabilities"], stored["val"]
            temperature = fit_temperature(probabilities[val], trained_on.labels[val])
            if refit:
                from tagray.predict.models import refitted_probabilities

                probabilities = refitted_probabilities(
                    winner, other or trained_on, len(stored["train"])
                )
                advance(1)
            elif other:
                from tagray.predict.models import reloaded_probabilities

                probabilities = reloaded_probabilities(runs, winner, other)
            members.append(with_temperature(probabilities, temperature))

    mean = pd.DataFrame(np.mean(members, axis=0), pd.Index(target.ids, name="id"), list(classes))
    table = pd.DataFrame(
        {
            "id": target.ids,
            "label": mean.idxmax(axis=1).to_numpy(),
            "confidence": mean.max(axis=1).round(4).to_numpy(),
            "given_label": np.array([*target.classes, ""], dtype=object)[target.labels],
        }
    )
    return Prediction(table, mean, winners, manifest.metric)


def _other_graph(source: Any, features: str | Path | None) -> TextGraph | None:
    if source is None:
        if features is not None:
            raise TagrayError("--features gives the vectors of another --graph. Name that too.")
        return None
    graph = load_graph(source, need_labels=False)
    return graph if features is None else with_features(graph, features)
