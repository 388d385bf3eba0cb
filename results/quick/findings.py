"""The tables of README.md."""

from collections import defaultdict
from itertools import compress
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

Setting = dict[str, Result]  # its run on each game


def changes(setting: Setting) -> list[bool]:
    return [flags.items() <= setting["breakout"].flags.items() for flags in CHANGES.values()]


def by_setting(runs: list[Result]) -> dict[str, Setting]:
    """By the name of their folder, in the order of their seeds."""
    settings: dict[str, Setting] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: (run.seed, run.directory.parent.name)):
        games = settings[run.directory.parent.name]
        require(run.game in GAMES.keys() - games.keys(), f"{run.directory} is not in the plan")
        games[run.game] = run
    return settings


def normalised_areas(setting: Setting) -> pd.Series:
    """With nan for a game that was not run."""
    areas = pd.Series({game: run.area for game, run in setting.items()})
    random, human = (pd.Series({game: baselines()[game][end] for game in GAMES}) for end in (0, 1))
    return ((areas - random) / (human - random)).reindex(list(GAMES))


def cells(setting: Setting) -> list[str]:
    """The steps, each game's area in points with its score in brackets, and the mean normalised area."""
    points = dict.fromkeys(GAMES, "")
    for game, run in setting.items():
        form = ".1f" if game == "breakout" else ",.0f"
        points[game] = f"{run.area:{form}} ({run.score:{form}})"
    mean = f"{normalised_areas(setting).mean():.3f}" if len(setting) == len(GAMES) else ""
    return [f"{setting['breakout'].steps[-1]:,}", *points.values(), mean]


def screen_table(runs: list[Result]) -> str:
    rows = [
        [str(setting["breakout"].seed), ", ".join(compress(CHANGES, changes(setting))) or "none", *cells(setting)]
        for setting in by_setting(runs).values()
    ]
    return table(["Seed", "Changes", "Steps", *GAMES.values(), "Mean"], rows)


def effects_table(runs: list[Result]) -> str:
    settings = by_setting(runs).values()
    changed = np.array([changes(setting) for setting in settings])
    areas = pd.DataFrame(map(normalised_areas, settings)).rename(columns=GAMES)
    require(areas.notna().all(axis=None), "the screen lacks a run")
    measures = areas.assign(**{"Mean": areas.mean(axis=1), "In deviations": (areas / areas.std()).mean(axis=1)})
    columns = [effects(changed, measure.to_numpy()) for _, measure in measures.items()]
    rows = [[name, *(f"{added[i]:+z.3f}" for added, _ in columns)] for i, name in enumerate(CHANGES)]
    rows.append(["Standard error", *(f"{errors[0]:.3f}" for _, errors in columns)])  # the design makes them equal
    return table(["Change", *map(str, measures)], rows)


def confirmation_table(runs: list[Result]) -> str:
    rows = [[name.replace("_", " ").title(), *cells(setting)] for name, setting in sorted(by_setting(runs).items())]
    return table(["Settings", "Steps", *GAMES.values(), "Mean"], rows)
