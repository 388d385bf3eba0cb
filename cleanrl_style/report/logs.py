"""A run's logs and evaluations. Rows that were lost, added or spoiled are an error."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cleanrl_style.errors import CommandError, require
from cleanrl_style.files import read_json
from cleanrl_style.report.csv_files import finite_numbers, numbers, read_csv

LOSS, ENTROPY = "losses/td_loss", "temperature/entropy"
BETAS = [f"temperature/beta_p{percent}" for percent in (10, 50, 90)]


def sums_to(values: pd.Series, total: float | None) -> bool:
    return total is None or abs(values.sum() - total) <= 1e-6 * values.abs().sum()


def check_totals(path: Path, returns: pd.Series, record: dict[str, Any]) -> None:
    """Against what the writer of the file recorded, if it did."""
    played, total = record.get("games", len(returns)), record.get("total_return")
    require(
        len(returns) == played, f"{path} has {len(returns)} episodes, and {played} were played: rows were lost or added"
    )
    if not sums_to(returns, total):
        raise CommandError(f"{path}: its returns sum to {returns.sum():.10g}, not {total:.10g} as played")


def is_blank(path: Path) -> bool:
    return not (path.exists() and path.read_bytes())


def read_episodes(path: Path, config: dict[str, Any], total: int) -> pd.DataFrame:
    """The episodes, in order."""
    needed = ["global_step", "episodic_return", "episodic_length"]
    if config.get("games", 1 if config["finished"] else 0) == 0 and is_blank(path):
        return pd.DataFrame(columns=needed)
    games = read_csv(path, needed, not config["finished"]).sort_values("global_step", kind="stable")
    ends = games["global_step"]
    odd = ends[ends.duplicated() | ~ends.between(1, total) | (ends % 1 != 0)]
    require(odd.empty, f"{path}: global_step {odd.min():.15g} is repeated, or is not a whole step from 1 to {total}")
    odd = ends[games["episodic_length"].cumsum() != ends]
    require(odd.empty, f"{path}: the lengths do not sum to global_step {odd.min():.0f}, so rows were lost or changed")
    check_totals(path, games["episodic_return"], config)
    in_order = sums_to(ends * games["episodic_return"], config.get("step_weighted_return"))
    require(
        in_order, f"{path} was changed: its returns are not at the steps where they were played. Was one column sorted?"
    )
    longest = config["args"].get("max_episode_frames", np.inf) / 4
    if config["finished"] and total - max(ends, default=0) > longest:
        raise CommandError(f"{path} stops more than a whole episode before the run's end, so rows were lost")
    return games


def read_metrics(path: Path, config: dict[str, Any], flags: dict[str, Any]) -> pd.DataFrame:
    """The numeric columns, by step. The script's own rows must be evenly spread over the run, however few they are."""
    if not path.exists() or (not config["finished"] and is_blank(path)):
        return pd.DataFrame()
    table = read_csv(path, ["global_step"], growing=not config["finished"])
    losses, temperature = (
        [name for name in table if name == LOSS],
        [name for name in table if name in (*BETAS, ENTROPY)],
    )
    updates = table.dropna(subset=losses + temperature, how="all") if losses + temperature else table
    soft = updates[temperature].dropna(how="all")  # a batch in which nothing bootstraps has no β
    for _, cells in *updates[losses].items(), *soft.items():
        numbers(path, cells)
    steps, total = np.sort(updates["global_step"]), flags["total_timesteps"]
    if len(steps) and (steps[0] < 1 or steps[-1] > total or (np.diff(steps) == 0).any()):
        raise CommandError(f"{path} has a global_step that is repeated, or is not from 1 to {total}")
    usual = max(100, np.median(np.diff(steps))) if len(steps) > 2 else 100
    edges = np.array([flags["learning_starts"], *steps, *([total] if config["finished"] else [])])
    for start, end in pairwise(edges):
        if end - start > usual + flags["train_frequency"]:
            raise CommandError(f"{path} has lost the rows from step {start:.0f} to {end:.0f}")
    return finite_numbers(table.set_index("global_step"))


def read_evaluation(directory: Path, name: str, config: dict[str, Any]) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The episodes, and whatever was recorded of how they were played."""
    path, record = directory / name, directory / name.replace(".csv", ".json")
    needed = "episodic_return", "episodic_length"
    games = read_csv(path, needed)
    settings = read_json(record) if record.exists() else {}
    require(isinstance(settings, dict), f"{record} is damaged")
    if settings and settings.get("checksums") != config.get("checksums"):
        raise CommandError(f"{path} is the evaluation of another run's model")
    check_totals(path, games["episodic_return"], settings)
    lengths, last, rest = games["episodic_length"], games[-1:], games[:-1]
    is_sum = len(rest) > 1 and all(np.isclose(last[column].sum(), rest[column].sum()) for column in needed)
    if games.empty or (lengths % 1 != 0).any() or (is_sum and not settings):
        raise CommandError(f"{path} has no episodes, or a row that is a sum or a mean and not an episode")
    extra = {column: numbers(path, games[column]) for column in ("cut", "q_bias") if column in games}
    return games.assign(**extra), settings
