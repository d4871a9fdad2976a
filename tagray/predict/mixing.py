"""Greedy ensemble selection with replacement (Caruana et al., 2004), on calibrated members."""

import numpy as np

from tagray.predict.calibration import fit_temperature, with_temperature

_ROUNDS, _FOLDS = 25, 5
_NODES_FOR_TEMPERATURE = 2000


def mixture(
    probabilities: np.ndarray, labels: np.ndarray, balanced: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Each candidate's weight and temperature, from probabilities [candidates, nodes, classes].

    Each round adds the candidate that most raises the labels' likelihood, which is far less noisy
    than accuracy. With `balanced`, every class counts alike.
    """
    some = slice(None, None, -(-len(labels) // _NODES_FOR_TEMPERATURE))
    temperatures = np.array([fit_temperature(own[some], labels[some]) for own in probabilities])
    nodes = np.arange(len(labels))
    likelihoods = np.stack(
        [
            with_temperature(own, temperature)[nodes, labels]
            for own, temperature in zip(probabilities, temperatures, strict=True)
        ]
    )
    importance = 1 / np.bincount(labels)[labels] if balanced else np.ones(len(labels))
    counts = np.zeros(len(probabilities))
    for _ in range(_ROUNDS):
        counts[(np.log(counts @ likelihoods + likelihoods + 1e-12) @ importance).argmax()] += 1
    return counts / _ROUNDS, temperatures


def cross_validated(
    probabilities: np.ndarray, labels: np.ndarray, balanced: bool = False
) -> np.ndarray:
    """Each node's probabilities under a mixture that was fitted without its label."""
    mixed, folds = probabilities.mean(0), np.arange(len(labels)) % _FOLDS
    for fold in np.unique(folds) if len(labels) > 1 else ():
        held = folds == fold
        fitted = mixture(probabilities[:, ~held], labels[~held], balanced)
        mixed[held] = sum(
            weight * with_temperature(own[held], temperature)
            for own, weight, temperature in zip(probabilities, *fitted, strict=True)
            if weight
        )
    return mixed
