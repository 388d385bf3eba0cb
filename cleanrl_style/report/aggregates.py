"""The report's statistics. The measures follow Agarwal et al. (2021), and the intervals are made for few seeds.

A method's scores are one array for each task, with the seeds along the last axis. Tasks may differ in their seeds.
An interval that cannot be had is (nan, nan): a task has one seed, or no scores differ.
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
    """The mean of the middle half of the runs, by weight. Each task weighs the same, and its runs share that."""
    scores = np.concatenate(games, axis=-1)
    weights = np.concatenate([np.full(seeds.shape[-1], 1 / (seeds.shape[-1] * len(games))) for seeds in games])
    order = scores.argsort(-1)
    inside = np.diff(
        weights[order].cumsum(-1).clip(0.25, 0.75), prepend=0.25
    )  # each run's weight between the quartiles
    return 2 * (inside * np.take_along_axis(scores, order, -1)).sum(-1)


STATISTICS = {"mean": mean, "median": median, "iqm": interquartile_mean}


def with_margin(value: float, half_width: float) -> Estimate:
    if not half_width > 1e-12 * max(abs(value), 1e-3):  # none, or only rounding
        return value, np.nan, np.nan
    return value, value - half_width, value + half_width


def welch_margin(samples: Games, confidence: float) -> float:
    """Half the width of Welch's interval for the sum of the means of independent samples."""
    errors = np.array([standard_error(sample) for sample in samples])
    if not errors.sum() > 0:
        return np.nan
    shares, freedom = (errors / errors.max()) ** 2, np.array([len(sample) - 1 for sample in samples])
    pooled_freedom = shares.sum() ** 2 / (shares**2 / freedom).sum()
    return stats.t.ppf((1 + confidence) / 2, pooled_freedom) * np.linalg.norm(errors)


def estimate(statistic: Callable[[Games], np.ndarray], games: Games, confidence: float, draws: int = DRAWS) -> Estimate:
    """One of STATISTICS, with its interval.

    The mean's is Welch's. The median's ends are the medians of the tasks' own ends, at a level at which those of half
    the tasks hold together. For the interquartile mean, each task's scores are shifted at random by Student's t times
    their standard error. On one task, all three are as wide as the t interval.
    """
    value = float(statistic(games))
    if statistic is mean:
        return with_margin(value, welch_margin(games, confidence) / len(games))
    errors = np.array([standard_error(scores) for scores in games])
    freedom = np.array([len(scores) - 1 for scores in games])
    if not errors.sum() > 0:
        return value, np.nan, np.nan
    if statistic is median:
        reach = errors * stats.t.ppf(((1 + confidence) / 2) ** (1 / (len(games) // 2 + 1)), freedom)
        means = np.array([scores.mean() for scores in games])
        low, high = float(np.median(means - reach)), float(np.median(means + reach))
        return (value, low, high) if low < high else (value, np.nan, np.nan)
    shifts = errors * np.random.default_rng(0).standard_t(freedom, (draws, len(games)))
    shifted = statistic([scores + shift[:, None] for scores, shift in zip(games, shifts.T)])
    return with_margin(value, np.quantile(abs(shifted - value), confidence))


def difference(ours: Games, theirs: Games, paired: Sequence[bool], confidence: float) -> Estimate:
    """Our mean less theirs, with Welch's interval. A task that is `paired` is one sample, of each seed's difference."""
    samples = []
    for x, y, by_seed in zip(ours, theirs, paired, strict=True):
        samples += [x - y] if by_seed else [x, y]
    return with_margin(float(mean(ours) - mean(theirs)), welch_margin(samples, confidence) / len(ours))


def probability_of_improvement(ours: Games, theirs: Games, confidence: float) -> Estimate:
    """The chance that a run of ours beats one of theirs on a random task, with a tie counting half.

    In a task, its variance is at most that of a share of min(n, m) trials, whatever the scores' distribution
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
    """The tasks won, tied and lost, by the mean over seeds."""
    x, y = (np.array([scores.mean() for scores in games]) for games in (ours, theirs))
    tied = np.isclose(x, y, rtol=1e-12, atol=1e-12)  # equal means can differ in their rounding
    return int((~tied & (x > y)).sum()), int(tied.sum()), int((~tied & (x < y)).sum())
