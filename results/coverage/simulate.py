"""How often the report's 95% intervals hold the truth, in simulated studies. It takes about four minutes.

python -m results.coverage.simulate coverage.csv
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
    "normal, clustered": lambda rng, size: rng.normal(size=size),  # with the tasks' levels as in `simulate`
    "skewed": lambda rng, size: rng.lognormal(size=size),
    "two peaks": lambda rng, size: (rng.random(size) < 0.8) * rng.normal(3, 0.1, size),  # as Freeway's 28.7 or 0
}
DIFFERENCES = "paired difference", "unpaired difference"
HANDICAP = 0.5  # by how many of a task's spreads the other method is worse


def simulate(shape: str, games: int, seeds: int, studies: int = 1_000, draws: int = 1_000) -> pd.DataFrame:
    """For each statistic, the share of studies that are `given` an interval, and the share of those that `held`.

    The tasks differ in their level, and up to tenfold in their spread. In a paired difference, the other method has
    its seed's luck in our run, and as much again of its own. In an unpaired one, it has twice our spread, and a seed
    more.
    """
    rng = np.random.default_rng([games, seeds])
    level, spread = rng.normal(size=(games, 1)), 10 ** rng.uniform(-1, 0, (games, 1))
    if "clustered" in shape:  # just over half the tasks are at random play, and the rest far above it
        level[:, 0] = 10.0 * (np.arange(games) > games // 2)

    def luck(runs: int) -> np.ndarray:
        return SHAPES[shape](rng, (games, runs))

    def scores(lucks: np.ndarray, handicap: float = 0) -> list[np.ndarray]:
        return list(level + spread * (lucks - handicap))

    many = luck(100_000)
    usual = many.mean()
    truth = {name: float(statistic(scores(many))) for name, statistic in aggregates.STATISTICS.items()}
    truth["probability of improvement"] = float(np.mean(many > luck(100_000) - HANDICAP))
    truth |= dict.fromkeys(DIFFERENCES, HANDICAP * spread.mean())
    ends = []
    for _ in range(studies):
        our_luck = luck(seeds)
        ours = scores(our_luck)
        found = [aggregates.estimate(statistic, ours, 0.95, draws) for statistic in aggregates.STATISTICS.values()]
        found.append(aggregates.probability_of_improvement(ours, scores(luck(seeds), HANDICAP), 0.95))
        for paired, their_luck in (True, our_luck + luck(seeds)), (False, 2 * luck(seeds + 1)):
            found.append(aggregates.difference(ours, scores(their_luck - usual, HANDICAP), [paired] * games, 0.95))
        ends.append(found)
    _, low, high = np.moveaxis(np.array(ends), 2, 0)
    true, given = np.array(list(truth.values())), np.isfinite(low)
    held = ((low <= true) & (true <= high)).sum(0) / given.sum(0)
    return pd.DataFrame({"statistic": list(truth), "given": given.mean(0), "held": held})


def main(out: Path, /) -> None:
    """Simulate 1,000 studies of each kind, and write a new CSV file."""
    cases = list(itertools.product(SHAPES, (1, 20), (2, 3, 5, 10)))
    cases = [case for case in cases if case[:2] != ("normal, clustered", 1)]  # one task cannot cluster
    with out.open("x") as file:
        tables = {case: simulate(*case).set_index("statistic") for case in tqdm(cases, disable=None)}
        pd.concat(tables, names=["scores", "games", "seeds"]).to_csv(file, float_format="%.3f")


if __name__ == "__main__":
    run_command(lambda: tyro.cli(main))
