"""The scripts' flags as words: those after --, and the combinations of --vary."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from cleanrl_style.errors import flag, require
from cleanrl_style.runs import NOT_SETTINGS

SWEEP_FLAGS = {"env_id": "--games", "seed": "--seeds", "run_dir": "--runs-dir"}  # a script's flag, and ours for it


def field_of(option: str) -> str:
    """n_step for --n-step=3, and double for --no-double."""
    return option.split("=")[0].lstrip("-").replace("-", "_").removeprefix("no_")


def group_flags(words: Sequence[str]) -> dict[str, list[str]]:
    """Each flag's words, by the field that it sets."""
    flags: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            current = flags[field_of(word)] = []
        require(flags, f"{word!r} after -- belongs to no flag")
        current.append(word)
    return flags


def as_words(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [flag(name), *map(str, value if isinstance(value, tuple | list) else [value])]


def varied_words(option: str, value: str, default: Any) -> list[str]:
    """A value reaches the script as typed, except that a switch is read from true or false."""
    name = field_of(option)
    if isinstance(default, bool):
        require(value.lower() in ("true", "false"), f"--vary {option} takes true or false, not {value!r}")
        return as_words(name, value.lower() == ("false" if re.match(r"-*no[-_]", option) else "true"))
    return as_words(name, value if isinstance(default, str) else tuple(value.split()))


def split_values(text: str) -> list[str]:
    """At the commas that lie outside any JSON object."""
    values, depth = [""], 0
    for piece in re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.DOTALL):  # a string in quotes, or one character
        depth += {"{": 1, "}": -1}.get(piece, 0)
        if piece == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def combinations(vary: Sequence[str], words: Sequence[str], defaults: dict[str, Any]) -> Iterator[dict[str, list[str]]]:
    """The flags for each combination of values in `vary`, whose entries read kappa=0.1,1 or double=true,false."""
    flags, axes = group_flags(words), {}
    for entry in vary:
        option, _, text = (part.strip() for part in entry.partition("="))
        name, values = field_of(option), split_values(text)
        may_be_empty = defaults.get(name) == ()  # as --wrappers may
        require(text and (all(values) or may_be_empty), f"--vary {entry!r} must have the form FLAG=VALUE,VALUE")
        require(name not in NOT_SETTINGS - SWEEP_FLAGS.keys(), f"--vary {option}: that does not change the experiment")
        require(name not in flags and name not in axes, f"--vary {option}: that flag is given twice")
        axes[name] = [varied_words(option, value, defaults.get(name)) for value in values]
    for combination in itertools.product(*axes.values()):
        yield flags | dict(zip(axes, combination))
