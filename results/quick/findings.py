"""The tables of README.md."""

from typing import Any

import numpy as np
import pandas as pd

from cleanrl_style.errors import require
from cleanrl_style.report.page import table
from cleanrl_style.report.result import Result
from cleanrl_style.runs import baselines
from results.factorial import effects

GAMES = {"breakout": "Breakout", "qbert": "Qbert", "ms_pacman": "Ms. Pac-Man", "road_runner": "Road Runner"}
CHANGES: dict[str, dict[str, Any]] = {  # a flag by which each shows in a run
    "Network": {"strides": [6, 2]},
    "Batch": {"batch_size": 16},
    "Period": {"train_frequency": 8},
    "n": {"n_step": 10},
    "Rate": {"learning_rate": 1e-3},
    "Dueling": {"dueling": True},
    "Support": {"v_max": 10},
    "γ": {"gamma": 0.99},
    "Noisy": {"noisy": True},
}


def changes(run: Result) -> list[bool]:
    return [flags.items() <= run.flags.items() for flags in CHANGES.values()]


def by_setting(runs: list[Result]) -> dict[tuple[int, str], list[Result]]:
    """For each seed and setting, which is its runs' folder, one run of each of GAMES."""
    found = {(run.seed, run.directory.parent.name, run.game): run for run in runs}
    settings = sorted({(seed, name) for seed, name, _ in found})
    for seed, name in settings:
        for game in GAMES:
            require((seed, name, game) in found, f"{name} lacks a run of {game} on seed {seed}")
    return {(seed, name): [found[seed, name, game] for game in GAMES] for seed, name in settings}


def normalised_area(run: Result) -> float:
    random, human = baselines()[run.game]
    return (run.area - random) / (human - random)


def area_cells(runs: list[Result]) -> list[str]:
    """Each game's area in points with its score in brackets, and the mean normalised area."""
    digits = {run.game: 1 if run.game == "breakout" else 0 for run in runs}
    points = [f"{run.area:,.{digits[run.game]}f} ({run.score:,.{digits[run.game]}f})" for run in runs]
    return [f"{runs[0].steps[-1]:,}", *points, f"{np.mean([normalised_area(run) for run in runs]):.3f}"]


def screen_table(runs: list[Result]) -> str:
    rows = [
        [str(seed), ", ".join(np.array(list(CHANGES))[changes(games[0])]) or "none", *area_cells(games)]
        for (seed, _), games in by_setting(runs).items()
    ]
    return table(["Seed", "Changes", "Steps", *GAMES.values(), "Mean"], rows)


def effects_table(runs: list[Result]) -> str:
    settings = by_setting(runs).values()
    changed = np.array([changes(games[0]) for games in settings])
    areas = pd.DataFrame([map(normalised_area, games) for games in settings], columns=list(GAMES.values()))
    measures = areas.assign(**{"Mean": areas.mean(axis=1), "In deviations": (areas / areas.std()).mean(axis=1)})
    columns = [effects(changed, measure.to_numpy()) for _, measure in measures.items()]
    rows = [[name, *(f"{added[i]:+z.3f}" for added, _ in columns)] for i, name in enumerate(CHANGES)]
    rows.append(["Standard error", *(f"{errors[0]:.3f}" for _, errors in columns)])  # the design makes them equal
    return table(["Change", *measures], rows)


def confirmation_table(runs: list[Result]) -> str:
    rows = [
        [name.replace("_", " ").capitalize(), str(seed), *area_cells(games)]
        for (seed, name), games in by_setting(runs).items()
    ]
    return table(["Settings", "Seed", "Steps", *GAMES.values(), "Mean"], rows)
