"""The report's statistics. The measures follow Agarwal et al. (2021), and the intervals are made for few seeds.

A method's scores are one array for each game, with the seeds along the last axis. Games may differ in their seeds.
An interval that cannot be had is (nan, nan): a game has one seed, or no scores differ.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

DRAWS = 10_000

Games = Sequence[np.ndarray]
Estimate = tuple[float, float, float]  # a value, and the two ends of its interval


def standard_error(scores: np.ndarray) -> np.ndarray:
    """Of the mean over seeds. It is exactly 0 for equal scores, and nan for one seed."""
    if scores.shape[-1] == 1:
        return scores[..., 0] * np.nan
    return scores.std(-1, ddof=1) / np.sqrt(scores.shape[-1]) * (np.ptp(scores, axis=-1) > 0)


def mean_interval(scores: np.ndarray, confidence: float | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean over seeds, and the ends of Student's t interval. With no confidence, ± one standard error."""
    centre, half_width = scores.mean(-1), standard_error(scores)
    if confidence is not None:
        t = stats.t.ppf((1 + confidence) / 2, scores.shape[-1] - 1)
        half_width = np.where(half_width > 0, t * half_width, np.nan)
    return centre, centre - half_width, centre + half_width


def mean(games: Games) -> np.ndarray:
    return np.mean([scores.mean(-1) for scores in games], axis=0)


def median(games: Games) -> np.ndarray:
    return np.median([scores.mean(-1) for scores in games], axis=0)


def interquartile_mean(games: Games) -> np.ndarray:
    """The mean of all runs but the lowest and the highest quarter."""
    return stats.trim_mean(np.concatenate(games, axis=-1), 0.25, axis=-1)


STATISTICS = {"mean": mean, "median": median, "iqm": interquartile_mean}


def estimate(statistic: Callable[[Games], np.ndarray], games: Games, confidence: float, draws: int = DRAWS) -> Estimate:
    """One of STATISTICS, with its interval.

    The mean's is Welch's. The median's ends are the medians of the games' own ends, at a level at which those of half
    the games hold together. For the interquartile mean, each game's scores are shifted at random by Student's t times
    their standard error. On one game, all three are the t interval.
    """
    value = float(statistic(games))
    errors = np.array([standard_error(scores) for scores in games])
    freedom = np.array([len(scores) - 1 for scores in games])
    if not errors.sum() > 0:
        return value, np.nan, np.nan
    if statistic is median:
        reach = errors * stats.t.ppf(((1 + confidence) / 2) ** (1 / (len(games) // 2 + 1)), freedom)
        means = np.array([scores.mean() for scores in games])
        low, high = float(np.median(means - reach)), float(np.median(means + reach))
        return (value, low, high) if low < high else (value, np.nan, np.nan)
    if statistic is mean:
        shares = (errors / errors.max()) ** 2
        pooled_freedom = shares.sum() ** 2 / (shares**2 / freedom).sum()
        half_width = stats.t.ppf((1 + confidence) / 2, pooled_freedom) * np.linalg.norm(errors) / len(games)
    else:
        shifts = errors * np.random.default_rng(0).standard_t(freedom, (draws, len(games)))
        shifted = statistic([scores + shift[:, None] for scores, shift in zip(games, shifts.T)])
        half_width = np.quantile(abs(shifted - value), confidence)
    if half_width <= 1e-12 * abs(value):
        return value, np.nan, np.nan
    return value, value - half_width, value + half_width


def probability_of_improvement(ours: Games, theirs: Games, confidence: float) -> Estimate:
    """The chance that a run of ours beats one of theirs on a random game, with a tie counting half.

    In a game, its variance is at most that of a share of min(n, m) trials, whatever the scores' distribution
    (Birnbaum and Klose, 1957). The interval is Wilson's for that many trials.
    """
    signs = [np.sign(x[:, None] - y).mean() for x, y in zip(ours, theirs, strict=True)]
    p, seeds = (1 + float(np.mean(signs))) / 2, np.array([min(len(x), len(y)) for x, y in zip(ours, theirs)])
    if seeds.min() == 1:
        return p, np.nan, np.nan
    trials = len(seeds) ** 2 / (1 / seeds).sum()
    pull = stats.norm.ppf((1 + confidence) / 2) ** 2 / trials
    centre, half_width = p + pull / 2, np.sqrt(pull * p * (1 - p) + pull**2 / 4)
    return p, max(0, (centre - half_width) / (1 + pull)), min(1, (centre + half_width) / (1 + pull))


def games_won(ours: Games, theirs: Games) -> tuple[int, int, int]:
    """The games won, tied and lost, by the mean over seeds."""
    x, y = (np.array([scores.mean() for scores in games]) for games in (ours, theirs))
    tied = np.isclose(x, y, rtol=1e-12, atol=1e-12)  # equal means can differ in their rounding
    return int((~tied & (x > y)).sum()), int(tied.sum()), int((~tied & (x < y)).sum())
