"""Paired tests between methods on shared splits. docs/reports.md gives the reasons."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import stdtr, stdtrit

LEVEL = 0.05
_RESAMPLES = 500


class Differences(NamedTuple):
    """Of one method from each of several others."""

    mean: np.ndarray
    error: np.ndarray
    """The mean's standard error."""
    freedom: np.ndarray
    """Degrees of freedom."""

    @property
    def p(self) -> np.ndarray:
        """Two-sided."""
        with np.errstate(divide="ignore", invalid="ignore"):
            t = np.where(np.abs(self.mean) < 1e-12, 0, np.abs(self.mean) / self.error)
        return 2 * stdtr(self.freedom, -t)

    @property
    def margin(self) -> np.ndarray:
        """Half the width of the confidence interval."""
        return stdtrit(self.freedom, 1 - LEVEL / 2) * self.error


def corrected_t(differences: np.ndarray, test_per_train: float, step: float = 0) -> Differences:
    """The corrected resampled t-test (Nadeau and Bengio, 2003), on differences [others, seeds].

    Random splits of one graph overlap, so the variance of their mean is not s² / n but about
    s² (1 / n + test nodes / training nodes). Scores move in steps of one node, so a few seeds may
    agree exactly by chance: s is taken to be at least that `step`.
    """
    mean, variance, n = _over_seeds(differences)
    variance = np.maximum(variance, step**2)
    return Differences(mean, np.sqrt(variance * (1 / n + test_per_train)), n - 1)


def paired_bootstrap(differences: np.ndarray, resampled: np.ndarray) -> Differences:
    """From differences [others, seeds], and those on resampled nodes [others, resamples, seeds].

    The variance is that of resampling both the nodes and the seeds, the latter worked out exactly.
    A few seeds understate their own spread, so that part is made unbiased, and it decides the
    degrees of freedom (Satterthwaite).
    """
    mean, variance, n = _over_seeds(differences)
    means, variances, _ = _over_seeds(resampled)
    of_seeds = variance / n
    total = means.var(-1) + variances.mean(-1) * (n - 1) / n**2 + of_seeds / n
    freedom = (n - 1) * np.maximum(total / np.maximum(of_seeds, 1e-30), 1).clip(max=1e3) ** 2
    return Differences(mean, np.sqrt(total), freedom)


def node_resamples(num_nodes: int) -> np.ndarray:
    """[nodes, resamples]: how often each is drawn. It is seeded, so that a report repeats."""
    random = np.random.RandomState(0)
    draws = (random.randint(num_nodes, size=num_nodes) for _ in range(_RESAMPLES))
    return np.stack([np.bincount(d, minlength=num_nodes).astype(np.float32) for d in draws], axis=1)


def resampled_scores(
    labels: np.ndarray, predicted: np.ndarray, counts: np.ndarray, metric: str
) -> np.ndarray:
    """[resamples], in percent. A prediction of -1 is no answer."""
    right = labels == predicted
    if metric == "accuracy":
        return 100 * (right.astype(np.float32) @ counts).astype(float) / len(labels)
    shape, nodes = (max(labels.max(), predicted.max()) + 1, len(labels)), np.arange(len(labels))

    def per_class(classes: np.ndarray, counted: np.ndarray) -> np.ndarray:
        return sparse.csr_array((counted.astype(np.float32), (classes, nodes)), shape) @ counts

    mentions = per_class(labels, labels >= 0) + per_class(predicted.clip(min=0), predicted >= 0)
    f1 = 2 * per_class(labels, right).astype(float) / mentions.clip(min=1)
    return 100 * f1.sum(0) / (mentions > 0).sum(0)


def holm(p: np.ndarray) -> np.ndarray:
    """Holm's step-down correction. A NaN is no test, and stays."""
    order, corrected = np.argsort(p)[: np.count_nonzero(~np.isnan(p))], np.full(len(p), np.nan)
    corrected[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected


def _over_seeds(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, the sample variance and the count, without the NaN of seeds that one side lacks.

    The count is NaN below two, where there is no test.
    """
    n = np.count_nonzero(~np.isnan(values), axis=-1)
    mean = np.nansum(values, -1) / np.where(n, n, np.nan)
    enough = np.where(n > 1, n, np.nan)
    return mean, np.nansum((values - mean[..., None]) ** 2, -1) / (enough - 1), enough
