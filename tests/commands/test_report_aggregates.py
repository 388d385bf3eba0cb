"""The report's statistics, on cases worked out by hand and in simulated studies."""

import numpy as np
import pytest
from scipy import stats

from cleanrl_style.report import aggregates
from results.coverage.simulate import simulate


def games(*scores):
    return [np.array(seeds, float) for seeds in scores]


def test_mean_and_median_weigh_tasks_alike():
    scores = games([0, 2], [3, 4, 5, 8], [10, 110])  # the tasks' means are 1, 5 and 60
    assert aggregates.mean(scores) == 22
    assert aggregates.median(scores) == 5


def test_the_interquartile_mean_weighs_tasks_alike():
    assert aggregates.interquartile_mean(games([1] * 10, [0, 0], [0, 0])) == pytest.approx(1 / 6)


@pytest.mark.parametrize("seeds", [(1,), (3,), (4, 4), (5, 5, 5), (10, 2, 3), (1, 6)])
def test_the_interquartile_mean_is_the_trimmed_mean_once_each_tasks_runs_are_repeated_to_one_number(seeds):
    rng = np.random.default_rng(0)
    draws = [rng.normal(size=(3, count)) for count in seeds]
    repeated = np.concatenate([scores.repeat(120 // scores.shape[1], axis=1) for scores in draws], axis=1)
    assert aggregates.interquartile_mean(draws) == pytest.approx(stats.trim_mean(repeated, 0.25, axis=1))


def test_t_interval():
    # With one degree of freedom t is a Cauchy variable, so half of it lies within ±1. The standard error here is 2.
    assert aggregates.mean_interval(np.array([1.0, 5.0]), 0.5) == pytest.approx((3, 1, 5))
    half_width = 4.3027 / 3**0.5
    expected = 2, 2 - half_width, 2 + half_width
    assert aggregates.mean_interval(np.array([1.0, 2.0, 3.0]), 0.95) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("scores", [[4.0], [0.1, 0.1, 0.1]])
def test_one_seed_or_equal_scores_give_no_interval(scores):
    assert np.isnan(aggregates.mean_interval(np.array(scores), 0.95)[1:]).all()
    for statistic in aggregates.STATISTICS.values():
        assert np.isnan(aggregates.estimate(statistic, games([2, 2], scores), 0.95)[1:]).all()


def test_the_standard_error_on_request():
    assert aggregates.mean_interval(np.array([1.0, 5.0]), None) == pytest.approx((3, 1, 5))


def test_probability_of_improvement():
    # In the first game 1 ties 1, and 3 beats 1 and 2: 2.5 of 4 pairs. In the second, 5 wins 1 of 3.
    ours, theirs = games([1, 3], [5]), games([1, 2], [4, 6, 7])
    expected = (2.5 / 4 + 1 / 3) / 2, np.nan, np.nan
    np.testing.assert_allclose(aggregates.probability_of_improvement(ours, theirs, 0.95), expected)


def test_probability_of_improvement_is_the_mann_whitney_statistic():
    ours, theirs = np.random.default_rng(0).integers(5, size=(2, 6, 7)).astype(float)
    expected = stats.mannwhitneyu(ours, theirs, axis=1).statistic.mean() / 49
    assert aggregates.probability_of_improvement(list(ours), list(theirs), 0.95)[0] == pytest.approx(expected)


def test_its_interval_is_wilsons_for_a_trial_a_seed():
    ours, theirs = games([0, 9, 9, 9], [9, 9, 9, 9]), games([1, 2, 3, 4], [1, 2, 3, 4, 5])
    expected = 7 / 8, *stats.binomtest(7, 8).proportion_ci(0.8, "wilson")
    assert aggregates.probability_of_improvement(ours, theirs, 0.8) == pytest.approx(expected)


def test_games_won_go_by_the_mean_and_rounding_breaks_no_tie():
    ours = games([0, 0, 9], [0.1, 0.2], [0], [1], [-1])
    theirs = games([2, 2, 2], [0.15], [0], [2], [-2])
    assert aggregates.games_won(ours, theirs) == (2, 2, 1)


def test_the_means_interval_is_welchs():
    first, second = games([1, 2, 6], [10, 14, 11, 30])
    low, high = stats.ttest_ind(first, -second, equal_var=False).confidence_interval(0.9)
    assert aggregates.estimate(aggregates.mean, [first, second], 0.9)[1:] == pytest.approx((low / 2, high / 2))


@pytest.mark.parametrize("statistic", aggregates.STATISTICS.values())
def test_on_one_task_every_interval_is_as_wide_as_students_and_repeats_itself(statistic):
    scores = games([1, 2, 6])
    found, student = aggregates.estimate(statistic, scores, 0.95), aggregates.mean_interval(scores[0], 0.95)
    assert np.subtract(found, statistic(scores)) == pytest.approx(np.subtract(student, 3), abs=0.3)
    assert found == aggregates.estimate(statistic, scores, 0.95)


def test_a_difference_on_one_task_has_the_paired_t_interval_or_welchs():
    ours, theirs = np.random.default_rng(0).normal(5, [[1], [3]], (2, 6))
    for paired, test in (True, stats.ttest_rel(ours, theirs)), (False, stats.ttest_ind(ours, theirs, equal_var=False)):
        expected = ours.mean() - theirs.mean(), *test.confidence_interval(0.9)
        assert aggregates.difference([ours], [theirs], [paired], 0.9) == pytest.approx(expected)


def test_a_difference_over_a_paired_task_and_an_unpaired_one():
    # The paired gaps are 1 and 3, and the other task has 0 and 2 against 4 and 6. Each of the three samples has a
    # standard error of 1 and one degree of freedom, so the sum has √3 and three.
    ours, theirs = games([11, 53], [0, 2]), games([10, 50], [4, 6])
    margin = stats.t.ppf(0.975, 3) * 3**0.5 / 2
    assert aggregates.difference(ours, theirs, [True, False], 0.95) == pytest.approx((-1, -1 - margin, -1 + margin))


@pytest.mark.parametrize("ours, theirs", [([3], [1]), ([0.3, 0.4], [0.1, 0.2]), ([0.1 + 0.2, 1], [0.3, 1])])
def test_one_seed_or_the_same_gap_in_every_seed_gives_a_difference_no_interval(ours, theirs):
    assert np.isnan(aggregates.difference(games(ours), games(theirs), [True], 0.95)[1:]).all()


@pytest.mark.parametrize("shape, n_games", [("normal", 1), ("normal", 8), ("normal, clustered", 8)])
@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_on_normal_scores_every_study_gets_intervals_that_hold_the_truth(shape, n_games, seeds):
    shares = simulate(shape, n_games, seeds, studies=200)
    assert shares["given"].eq(1).all() and shares["held"].ge(0.9).all()
