"""The file of --ranges, which gives tasks the returns that are 0 and 1."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from cleanrl_style.errors import CommandError, require
from cleanrl_style.report.csv_files import read_csv
from cleanrl_style.runs import game_name

Ranges = dict[str, tuple[float, float]]


def letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def meant_tasks(typed: str, tasks: Collection[str]) -> list[str]:
    """Case and punctuation do not matter. A task may go without its module, and an Atari game by any of its ids."""
    if typed in tasks:
        return [typed]
    if found := [task for task in tasks if letters(typed) in (letters(task), letters(task.rpartition(":")[2]))]:
        return found
    with suppress(CommandError):
        return [task for task in tasks if task == game_name(typed)]
    return []


def read_ranges(path: Path, tasks: Collection[str]) -> tuple[Ranges, list[str]]:
    """The ranges of those `tasks` that the file has, and its names that are none of them."""
    table = read_csv(path, ["random", "human"], by_hand=True)
    require("game" in table, f"{path} lacks game in its header, which must be game,random,human")
    ranges: Ranges = {}
    unknown = []
    for row, (name, zero, one) in enumerate(zip(table["game"].fillna(""), table["random"], table["human"]), 1):
        typed = str(name).strip()
        require(typed, f"{path}: data row {row} names no task")
        require(zero < one, f"{path}: {typed} has random {zero:g} and human {one:g}, but its 1 must be above its 0")
        found = meant_tasks(typed, tasks)
        require(len(found) <= 1, f"{path}: {typed} could be any of {', '.join(found)}")
        if found:
            require(ranges.setdefault(found[0], (zero, one)) == (zero, one), f"{path} gives {found[0]} two ranges")
        else:
            unknown.append(typed)
    require(ranges, f"{path} names none of the tasks of these runs: {', '.join(tasks)}")
    return ranges, unknown
