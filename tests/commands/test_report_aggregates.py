"""The report's statistics, on cases worked out by hand."""

import numpy as np
import pytest
from scipy import stats

from cleanrl_style.report import aggregates


def games(*scores):
    return [np.array(seeds, float) for seeds in scores]


def test_mean_and_median_weigh_games_alike_and_the_iqm_weighs_runs_alike():
    scores = games([0, 2], [3, 4, 5, 8], [10, 110])  # the games' means are 1, 5 and 60
    assert aggregates.mean(scores) == 22
    assert aggregates.median(scores) == 5
    assert aggregates.interquartile_mean(scores) == 5  # 3, 4, 5 and 8 are left of the eight runs


def test_t_interval():
    # With one degree of freedom t is a Cauchy variable, so half of it lies within ±1. The standard error here is 2.
    assert aggregates.mean_interval(np.array([1.0, 5.0]), 0.5) == pytest.approx((3, 1, 5))
    half_width = 4.3027 / 3**0.5
    expected = 2, 2 - half_width, 2 + half_width
    assert aggregates.mean_interval(np.array([1.0, 2.0, 3.0]), 0.95) == pytest.approx(expected, abs=1e-4)


def test_one_seed_gives_no_interval():
    np.testing.assert_equal(aggregates.mean_interval(np.array([4.0]), 0.95), (4, np.nan, np.nan))
    np.testing.assert_equal(
        aggregates.bootstrap(aggregates.mean, games([1, 3], [4]), confidence=0.95), (3, np.nan, np.nan)
    )


def test_probability_of_improvement():
    # In the first game 1 ties 1, and 3 beats 1 and 2: 2.5 of 4 pairs. In the second, 5 wins 1 of 3.
    ours, theirs = games([1, 3], [5]), games([1, 2], [4, 6, 7])
    assert aggregates.probability_of_improvement(ours, theirs) == pytest.approx((2.5 / 4 + 1 / 3) / 2)


def test_probability_of_improvement_is_the_mann_whitney_statistic():
    ours, theirs = np.random.default_rng(0).integers(5, size=(2, 6, 7)).astype(float)
    expected = stats.mannwhitneyu(ours, theirs, axis=1).statistic.mean() / 49
    assert aggregates.probability_of_improvement(list(ours), list(theirs)) == pytest.approx(expected)


def test_games_won_go_by_the_mean_and_rounding_breaks_no_tie():
    ours = games([0, 0, 9], [0.1, 0.2], [0], [1], [-1])
    theirs = games([2, 2, 2], [0.15], [0], [2], [-2])
    assert aggregates.games_won(ours, theirs) == (2, 2, 1)


@pytest.mark.parametrize("confidence, expected", [(0.95, (5, 6)), (0.8, (5.25, 5.75))])
def test_bootstrap_of_the_mean(confidence, expected):
    # The mean of a resample is 5 + k/4, with k binomial: 0 to 4 have chances of 1, 4, 6, 4 and 1 in 16.
    assert aggregates.bootstrap(aggregates.mean, games([0, 1], [10, 11]), confidence=confidence) == (5.5, *expected)


@pytest.mark.parametrize("statistic", aggregates.STATISTICS.values())
def test_bootstrap_never_mixes_games(statistic):
    value, low, high = aggregates.bootstrap(statistic, games([0, 0], [1, 1, 1], [50, 50]), confidence=0.95)
    assert low == pytest.approx(value) == high


def test_bootstrap_resamples_both_methods_apart():
    # With a and b the shares of ones in the two resamples, the probability is (1 + a − b)/2: k/4 with k as above.
    same = games([0, 1])
    assert aggregates.bootstrap(aggregates.probability_of_improvement, same, same, confidence=0.8) == (0.5, 0.25, 0.75)


def test_bootstrap_repeats_itself():
    scores = list(np.random.default_rng(0).normal(size=(3, 5)))
    assert len({aggregates.bootstrap(aggregates.median, scores, confidence=0.95) for _ in range(2)}) == 1
