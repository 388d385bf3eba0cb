"""A run's CSV files, as a script wrote them or a spreadsheet saved them. Lost, added or spoiled rows are an error."""

import io
import json
import re
import warnings
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cleanrl_style.errors import CommandError, require
from cleanrl_style.files import read_json


def read_csv(path: Path, needed: Sequence[str], growing: bool = False) -> pd.DataFrame:
    """The file's columns, with `needed` as finite numbers. A file that is `growing` may end within a line."""
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), "replace")
    text = text[: text.rfind("\n") + 1] if growing else text
    header = re.search(rf"[^\r\n]*{needed[0].replace('_', '[_ ]')}[^\r\n]*", text, re.IGNORECASE)
    if not header:
        raise CommandError(f"{path} lacks {needed[0]} in its header")
    separator = max(",;\t", key=header[0].count)
    body = text[header.start() :]
    decimal = "," if separator != "," and "," in body else "."
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            options = {"index_col": False, "skipinitialspace": True, "keep_default_na": False, "na_values": [""]}
            table = pd.read_csv(io.StringIO(body), sep=separator, decimal=decimal, low_memory=False, **options)
    except (ValueError, pd.errors.ParserWarning) as error:
        raise CommandError(f"{path} has a row with more fields than its header, or an unclosed quote") from error
    table.columns = [column_name(name) for name in table.columns]
    if missing := [name for name in needed if list(table.columns).count(name) != 1]:
        raise CommandError(f"{path} lacks {', '.join(missing)} in its header, or has it twice")
    table = table.loc[:, ~table.columns.duplicated()].dropna(how="all").reset_index(drop=True)
    return table.assign(**{name: numbers(path, table[name]) for name in needed})


def column_name(typed: str) -> str:
    return re.sub(r"\s+", "_", typed.strip().lower())


def numbers(path: Path, cells: pd.Series) -> pd.Series:
    values = pd.to_numeric(cells, errors="coerce").astype(float)
    if not np.isfinite(values).all():
        texts = cells[~np.isfinite(values)]
        row = next((row for row, text in texts.items() if not re.fullmatch(r"-?\d+,\d+", str(text))), texts.index[0])
        found = "nothing" if pd.isna(cells[row]) else repr(str(cells[row]))
        raise CommandError(f"{path}: {cells.name} in data row {row + 1} must be a plain number, and holds {found}")
    return values


def check_totals(path: Path, returns: pd.Series, record: dict[str, Any]) -> None:
    """Against what the writer of the file recorded, if it did."""
    if len(returns) != record.get("games", len(returns)):
        raise CommandError(
            f"{path} has {len(returns)} games, and {record['games']} were played: rows were lost or added"
        )
    if abs(returns.sum() - record.get("total_return", returns.sum())) > 1e-6 * returns.abs().sum():
        raise CommandError(
            f"{path}: its returns sum to {returns.sum():.10g}, not {record['total_return']:.10g} as played"
        )


def read_episodes(path: Path, config: dict[str, Any], total: int) -> pd.DataFrame:
    """The games, in order."""
    if config.get("games", 1 if config["finished"] else 0) == 0 and not (path.exists() and path.stat().st_size):
        return pd.DataFrame(columns=["global_step", "episodic_return", "episodic_length"])
    games = read_csv(path, ["global_step", "episodic_return", "episodic_length"], not config["finished"])
    games = games.sort_values("global_step", kind="stable")
    ends = games["global_step"]
    odd = ends[ends.duplicated() | ~ends.between(1, total) | (ends % 1 != 0)]
    require(odd.empty, f"{path}: global_step {odd.min():.15g} is repeated, or is not a whole step from 1 to {total}")
    odd = ends[games["episodic_length"].cumsum() != ends]
    require(odd.empty, f"{path}: the lengths do not sum to global_step {odd.min():.0f}, so rows were lost or changed")
    check_totals(path, games["episodic_return"], config)
    longest = config["args"].get("max_episode_frames", np.inf) / 4
    if config["finished"] and total - max(ends, default=0) > longest:
        raise CommandError(f"{path} stops more than a whole game before the run's end, so rows were lost")
    return games


def read_metrics(path: Path, config: dict[str, Any], flags: dict[str, Any]) -> pd.DataFrame:
    """The numeric columns, by step. The script's own rows must be evenly spread over the run, however few they are."""
    if not path.exists() or not (config["finished"] or path.stat().st_size):
        return pd.DataFrame()
    table = read_csv(path, ["global_step"], growing=not config["finished"])
    losses = [name for name in table if name == "losses/td_loss"]
    temperature = [name for name in table if name.startswith(("temperature/beta_p", "temperature/entropy"))]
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
    return table.set_index("global_step").apply(pd.to_numeric, errors="coerce")


def read_evaluation(path: Path, config: dict[str, Any]) -> tuple[pd.DataFrame, dict[str, Any] | None]:
    """The games, and the settings that they were played with, if those were recorded."""
    needed = "episodic_return", "episodic_length"
    games = read_csv(path, needed)
    settings = read_json(path.with_suffix(".json")) if path.with_suffix(".json").exists() else None
    if not isinstance(settings, dict | None):
        raise CommandError(f"{path.with_suffix('.json')} is damaged")
    if settings and settings.get("checksums") != config.get("checksums"):
        raise CommandError(f"{path} is the evaluation of another run's model")
    check_totals(path, games["episodic_return"], settings or {})
    lengths, last, rest = games["episodic_length"], games[-1:], games[:-1]
    is_sum = len(rest) > 1 and all(np.isclose(last[name].sum(), rest[name].sum()) for name in needed)
    if games.empty or (lengths % 1 != 0).any() or (is_sum and not settings):
        raise CommandError(f"{path} has no games, or a row that is a sum or a mean and not a game")
    extra = {name: numbers(path, games[name]) for name in ("cut", "q_bias") if name in games}
    return games.assign(**extra), settings


def count_distinct(games: pd.DataFrame, atari: bool) -> int:
    """Atari's starts often lead into one and the same game. Elsewhere, the values met tell equal scores apart."""
    columns = ["episodic_return", "episodic_length"] + ([] if atari else ["q_bias"])
    return len(games.drop_duplicates(games.columns.intersection(columns)))
