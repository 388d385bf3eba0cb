"""The report's statistics, after Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice".

A method's scores are one array for each game, with the seeds along the last axis. Games may differ in their seeds.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

RESAMPLES = 10_000

Games = Sequence[np.ndarray]


def mean_interval(scores: np.ndarray, confidence: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean over seeds, and the two ends of Student's t interval. One seed gives nan for both."""
    centre, seeds = scores.mean(-1), scores.shape[-1]
    if seeds == 1:
        return centre, centre * np.nan, centre * np.nan
    half_width = stats.t.ppf((1 + confidence) / 2, seeds - 1) * scores.std(-1, ddof=1) / np.sqrt(seeds)
    return centre, centre - half_width, centre + half_width


def mean(games: Games) -> np.ndarray:
    return np.mean([scores.mean(-1) for scores in games], axis=0)


def median(games: Games) -> np.ndarray:
    return np.median([scores.mean(-1) for scores in games], axis=0)


def interquartile_mean(games: Games) -> np.ndarray:
    """The mean of all runs but the lowest and the highest quarter."""
    return stats.trim_mean(np.concatenate(games, axis=-1), 0.25, axis=-1)


STATISTICS = {"mean": mean, "median": median, "iqm": interquartile_mean}


def probability_of_improvement(ours: Games, theirs: Games) -> np.ndarray:
    """The chance that a run of ours beats one of theirs on a random game. A tie counts half."""
    signs = [np.sign(x[..., :, None] - y[..., None, :]).mean((-2, -1)) for x, y in zip(ours, theirs, strict=True)]
    return (1 + np.mean(signs, axis=0)) / 2


def games_won(ours: Games, theirs: Games) -> tuple[int, int, int]:
    """The games won, tied and lost, by the mean over seeds."""
    x, y = (np.array([scores.mean() for scores in games]) for games in (ours, theirs))
    tied = np.isclose(x, y, rtol=1e-12, atol=1e-12)  # equal means can differ in their rounding
    return int((~tied & (x > y)).sum()), int(tied.sum()), int((~tied & (x < y)).sum())


def bootstrap(statistic: Callable[..., np.ndarray], *methods: Games, confidence: float) -> tuple[float, float, float]:
    """statistic(*methods), and its percentile interval when the seeds are resampled within each game of each method.

    A game with one seed has an unknown spread, so then both ends are nan.
    """
    value, games = float(statistic(*methods)), len(methods[0])
    strata = [scores for method in methods for scores in method]
    if min(map(len, strata)) == 1:
        return value, np.nan, np.nan

    def of_strata(*samples: np.ndarray, axis: int) -> np.ndarray:  # scipy always puts the seeds on axis -1
        return statistic(*(samples[first : first + games] for first in range(0, len(samples), games)))

    low, high = stats.bootstrap(
        strata, of_strata, n_resamples=RESAMPLES, batch=2_000, confidence_level=confidence, method="percentile", rng=0
    ).confidence_interval
    return value, float(low), float(high)
