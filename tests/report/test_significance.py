import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import f1_score

from tagray.report.significance import (
    corrected_t,
    holm,
    node_resamples,
    paired_bootstrap,
    resampled_scores,
)


def test_the_corrected_t_test_on_a_worked_case():
    # Mean 3 and variance 2.5, so the error is sqrt(2.5 (1/5 + 1/3)) = 1.1547 and t(4) = 2.598.
    found = corrected_t(np.array([[1, 2, np.nan, 3, 4, 5]]), 1 / 3)
    assert [found.mean, found.error, found.freedom] == pytest.approx([3, 1.1547, 4], abs=1e-4)
    assert (found.p, found.margin) == pytest.approx((0.0602, 2.7764 * 1.1547), abs=1e-4)


def test_without_the_correction_it_is_the_paired_t_test():
    a, b = np.random.RandomState(0).randn(2, 3, 7)
    assert corrected_t(a - b, 0).p == pytest.approx(stats.ttest_rel(a, b, axis=1).pvalue)


def test_equal_rows_are_tied_and_one_seed_is_no_test():
    found = corrected_t(np.array([[0, 0, 0], [2, np.nan, np.nan], [np.nan] * 3]), 1 / 3)
    np.testing.assert_equal([found.mean, found.p], [[0, 2, np.nan], [1, np.nan, np.nan]])


def test_seeds_that_agree_by_one_node_prove_nothing():
    assert corrected_t(np.array([[0.2, 0.2, 0.2]]), 1 / 3, step=0.2).p > 0.3


def test_holm_on_a_worked_case():
    found = holm(np.array([0.01, 0.04, np.nan, 0.03, 0.005, 0.6]))
    np.testing.assert_allclose(found, [0.04, 0.09, np.nan, 0.09, 0.025, 0.6])


@given(st.integers(0, 999))
def test_resampled_scores_equal_scikit_learns(seed):
    random = np.random.RandomState(seed)
    labels, predicted = random.randint(4, size=12), random.randint(-1, 5, size=12)
    counts = random.multinomial(12, [1 / 12] * 12, size=1).T.astype(np.float32)
    drawn = np.repeat(np.arange(12), counts[:, 0].astype(int))
    classes = sorted({*labels[drawn], *predicted[drawn]} - {-1})
    expected = {
        "accuracy": np.mean(labels[drawn] == predicted[drawn]),
        "macro-f1": f1_score(labels[drawn], predicted[drawn], labels=classes, average="macro"),
    }
    for metric, score in expected.items():
        assert resampled_scores(labels, predicted, counts, metric) == pytest.approx([100 * score])


def bootstrap(gains, counts):
    """From each seed's and node's gain in correctness, [seeds, nodes]."""
    return paired_bootstrap(gains.mean(1)[None], (gains @ counts / len(counts)).T[None])


def test_the_bootstrap_on_worked_cases():
    counts = node_resamples(400)
    # Every seed wins 40 nodes and loses 20. Only the nodes vary: sqrt((0.15 - 0.05²) / 400).
    found = bootstrap(np.tile([1] * 40 + [-1] * 20 + [0] * 340, (5, 1)), counts)
    assert (found.mean, found.error) == pytest.approx((0.05, 0.0192), rel=0.06)
    # Every node gains alike. Only the seeds vary, which is the paired t-test.
    gains = np.array([0.1, 0.3, 0.2, -0.1, 0.4])
    found = bootstrap(np.tile(gains[:, None], 400), counts)
    assert found.p == pytest.approx(stats.ttest_1samp(gains, 0).pvalue)


def test_the_bootstraps_variance_is_that_of_drawing_nodes_and_seeds():
    random = np.random.RandomState(0)
    gains = random.randn(5, 60) + random.randn(60) + 0.2 * random.randn(5, 1)
    drawn = [
        gains[np.ix_(random.randint(5, size=5), random.randint(60, size=60))].mean()
        for _ in range(5000)
    ]
    unbiasing = gains.mean(1).var(ddof=1) / 25
    found = bootstrap(gains, node_resamples(60))
    assert found.error**2 == pytest.approx(np.var(drawn) + unbiasing, rel=0.12)


@pytest.mark.parametrize(("of_nodes", "of_seeds"), [(0, 0), (2, 0), (0, 1), (1, 0.3)])
def test_equal_methods_on_a_fixed_split_are_rarely_told_apart(of_nodes, of_seeds):
    random, counts = np.random.RandomState(0), node_resamples(300)

    def difference(advantage):
        skill = 1 + random.randn(300) + of_nodes * random.randn(2, 1, 300)
        skill = skill + of_seeds * random.randn(2, 5, 1) + random.randn(2, 5, 300)
        return bootstrap((skill[0] + advantage > 0) * 1.0 - (skill[1] > 0), counts)

    assert np.mean([difference(0).p < 0.05 for _ in range(1000)]) < 0.065
    assert np.mean([difference(4).p < 0.05 for _ in range(50)]) > 0.6


def test_equal_methods_on_random_splits_are_rarely_told_apart():
    """Each classifies by the nearest class mean, on its own one of two equally good views."""
    random, differences = np.random.RandomState(0), np.empty((1000, 5))
    labels = np.arange(300) % 2
    for graph, seed in np.ndindex(differences.shape):
        if seed == 0:
            views = random.randn(2, 300, 10) + 0.4 * labels[:, None]
        train, _, test = np.split(random.permutation(300), [180, 240])
        means = np.stack([views[:, train[labels[train] == c]].mean(1) for c in (0, 1)], 1)
        nearest = np.square(views[:, test, None] - means[:, None]).sum(-1).argmin(-1)
        differences[graph, seed] = np.subtract(*(nearest == labels[test]).mean(1))
    assert np.mean(corrected_t(differences, 60 / 180).p < 0.05) < 0.065
    assert np.mean(corrected_t(differences, 0).p < 0.05) > 0.1  # The ordinary test is fooled.
