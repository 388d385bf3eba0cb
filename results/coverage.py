"""How often the report's 95% intervals hold the truth, in simulated studies.

python -m results.coverage results/coverage.csv
"""

import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import tyro
from tqdm import tqdm

from cleanrl_style.cli import run_command
from cleanrl_style.report import aggregates

SHAPES: dict[str, Callable[[np.random.Generator, tuple[int, int]], np.ndarray]] = {
    "normal": lambda rng, size: rng.normal(size=size),
    "normal, clustered": lambda rng, size: rng.normal(size=size),  # with the games' levels as in `simulate`
    "skewed": lambda rng, size: rng.lognormal(size=size),
    "two peaks": lambda rng, size: (rng.random(size) < 0.8) * rng.normal(3, 0.1, size),  # as Freeway's 28.7 or 0
}


def simulate(shape: str, games: int, seeds: int, studies: int = 1_000, draws: int = 1_000) -> pd.DataFrame:
    """For each statistic, the share of studies that are `given` an interval, and the share of those that `held`.

    The games differ in their level, and up to tenfold in their spread. The other method is worse by half a spread.
    """
    rng = np.random.default_rng([games, seeds])
    level, spread = rng.normal(size=(games, 1)), 10 ** rng.uniform(-1, 0, (games, 1))
    if "clustered" in shape:  # just over half the games are at random play, and the rest far above it
        level[:, 0] = 10.0 * (np.arange(games) > games // 2)

    def scores(runs: int, handicap: float = 0) -> np.ndarray:
        return level + spread * (SHAPES[shape](rng, (games, runs)) - handicap)

    many, others = scores(100_000), scores(100_000, 0.5)
    truth = {name: float(statistic(list(many))) for name, statistic in aggregates.STATISTICS.items()}
    truth["probability of improvement"] = float(np.mean(many > others))
    ends = []
    for _ in range(studies):
        ours, theirs = list(scores(seeds)), list(scores(seeds, 0.5))
        found = [aggregates.estimate(statistic, ours, 0.95, draws) for statistic in aggregates.STATISTICS.values()]
        ends.append([*found, aggregates.probability_of_improvement(ours, theirs, 0.95)])
    _, low, high = np.moveaxis(np.array(ends), 2, 0)
    true, given = np.array(list(truth.values())), np.isfinite(low)
    held = ((low <= true) & (true <= high)).sum(0) / given.sum(0)
    return pd.DataFrame({"statistic": list(truth), "given": given.mean(0), "held": held})


def main(out: Path, /) -> None:
    """Simulate 1,000 studies of each kind, and write a new CSV file."""
    cases = list(itertools.product(SHAPES, (1, 20), (2, 3, 5, 10)))
    with out.open("x") as file:
        tables = {case: simulate(*case).set_index("statistic") for case in tqdm(cases, disable=None)}
        pd.concat(tables, names=["scores", "games", "seeds"]).to_csv(file, float_format="%.3f")


if __name__ == "__main__":
    run_command(lambda: tyro.cli(main))
