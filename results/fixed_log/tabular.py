"""The study of README.md, and its table.

python -m results.fixed_log.tabular    # writes tuning.csv and scores.csv
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from cleanrl_style.cli import run_command
from cleanrl_style.report import aggregates
from cleanrl_style.report.page import table
from results.fixed_log.mdps import Log, Model, random_log, random_mdps
from results.small_tasks.findings import CONFIDENCE, verdict, with_interval
from tabular_chainwalk import mellowmax, states_beta

LOGS = {  # the samples, the rewards' noise, and whether it is even
    "Even, 1,000 samples, σ 1": (1_000, 1.0, True),
    "Uneven, 1,000, σ 1": (1_000, 1.0, False),
    "Uneven, 4,000, σ 1": (4_000, 1.0, False),
    "Uneven, 1,000, σ 0.2": (1_000, 0.2, False),
    "Uneven, 4,000, σ 3": (4_000, 3.0, False),
}
KAPPAS = np.logspace(-3, 2, 11)
GRIDS = {"Fixed β": np.logspace(-1, 3, 9), "StaTeS-SQL": KAPPAS, "Tuned shuffle": KAPPAS}
METHODS = "Maximum", "Fixed β", "Shuffled", "Tuned shuffle", "StaTeS-SQL"  # "Shuffled" has StaTeS-SQL's κ
CONTROLS = "Shuffled", "Tuned shuffle", "Fixed β"
MDPS, BETA_MIN = 200, 1e-7
SETTLED = 1e-6  # iterate until no gap between two states' values moves by more

Value = Callable[[np.ndarray], np.ndarray]  # Q [M, S, A] → V [M, S]


def soft(q: np.ndarray, beta: np.ndarray | float) -> np.ndarray:
    """Over the last axis, with a β that broadcasts to the others."""
    return mellowmax(q.reshape(-1, q.shape[-1]), np.broadcast_to(beta, q.shape[:-1]).ravel()).reshape(q.shape[:-1])


def value_of(method: str, constant: float, log: Log) -> Value:
    beta = states_beta(log.counts.sum((2, 3)), constant, BETA_MIN)
    arrivals = log.counts.sum((1, 2))
    chances = arrivals / arrivals.sum(1, keepdims=True)  # that a random transition lends each state's β
    values: dict[str, Value] = {
        "Maximum": lambda q: q.max(2),
        "Fixed β": lambda q: soft(q, constant),
        "Shuffled": lambda q: np.sum([chances[:, [s]] * soft(q, beta[:, [s]]) for s in range(q.shape[1])], axis=0),
        "StaTeS-SQL": lambda q: soft(q, beta),
    }
    return values["Shuffled" if method == "Tuned shuffle" else method]


def learn(method: str, constant: float, log: Log) -> np.ndarray:
    """The target's fixed point, up to a constant in each MDP, which no greedy policy sees."""
    model, value = log.model(), value_of(method, constant, log)
    q, change = model.rewards, np.inf
    while change > SETTLED:
        new = model.backup(value(q))
        q, change = new, np.ptp(new - q, axis=(1, 2)).max()
    return q


def draw(name: str, seed: int, count: int) -> tuple[Model, Log]:
    rng = np.random.default_rng(seed)
    mdps = random_mdps(count, rng)
    return mdps, random_log(mdps, *LOGS[name], rng)


def study(folder: Path, count: int = MDPS) -> None:
    tried, scores = [], []
    for name in LOGS:
        (mdps, log), best = draw(name, 1, count), {"Maximum": np.inf}
        for method, grid in GRIDS.items():
            means = [mdps.score(learn(method, constant, log)).mean() for constant in grid]
            tried.append(pd.DataFrame({"log": name, "method": method, "constant": grid, "score": means}))
            best[method] = grid[np.argmax(means)]
        best["Shuffled"] = best["StaTeS-SQL"]
        mdps, log = draw(name, 2, count)
        columns = {method: mdps.score(learn(method, best[method], log)) for method in METHODS}
        scores.append(pd.DataFrame({"log": name, "beta": best["Fixed β"], "kappa": best["StaTeS-SQL"]} | columns))
    for file, parts in ("tuning.csv", tried), ("scores.csv", scores):
        pd.concat(parts).to_csv(folder / file, float_format="%.5g", index=False)


def leads_table(tests: dict[str, pd.DataFrame]) -> str:
    """Each log's test has a row for each MDP, and a column for each method."""
    rows = []
    for name, scores in tests.items():
        gaps = [(scores["StaTeS-SQL"] - scores[other]).to_numpy() for other in CONTROLS]
        leads = [aggregates.estimate(aggregates.mean, [gap], CONFIDENCE) for gap in gaps]
        means = [f"{scores[method].mean():.3f}" for method in METHODS]
        rows.append([name, *means, *map(with_interval, leads), verdict(*leads)])
    over = "Lead over shuffled", "Over tuned shuffle", "Over fixed β"
    return table(["Log, and the rewards' noise", *METHODS, *over, "Verdict"], rows)


def fixed_log_table(folder: Path) -> str:
    return leads_table(dict(iter(pd.read_csv(folder / "fixed_log/scores.csv").groupby("log", sort=False))))


if __name__ == "__main__":
    run_command(lambda: study(Path(__file__).parent))
