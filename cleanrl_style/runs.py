"""What the commands know about the scripts, their run directories and the thesis's games and methods.

This is the only module that imports a script. The others take from here what they need of one.
"""

import csv
import importlib.util
import re
import sys
from importlib.resources import files
from pathlib import Path
from types import ModuleType
from typing import Any

import rainbow_atari
import sql_atari
import states_sql_atari
from rainbow_atari import FORMAT_1_DEFAULTS as FORMAT_1_DEFAULTS
from rainbow_atari import NOT_SETTINGS as NOT_SETTINGS
from rainbow_atari import RunError as RunError
from rainbow_atari import find_game as find_game
from rainbow_atari import flag as flag
from rainbow_atari import has_sticky_actions as has_sticky_actions
from rainbow_atari import load as load
from rainbow_atari import read_config as read_config
from rainbow_atari import save as save

SCRIPTS: dict[str, ModuleType] = {script.ALGORITHM: script for script in (rainbow_atari, sql_atari, states_sql_atari)}

METHODS: dict[str, tuple[str, dict[str, Any]]] = {  # the columns of Table B.1: an algorithm, and the flags that make it
    "rainbow": ("rainbow", {}),
    "sql_beta_10": ("sql", {"beta": 10.0}),
    "sql_beta_100": ("sql", {"beta": 100.0}),
    "sql_beta_1000": ("sql", {"beta": 1000.0}),
    "sql_linear": ("sql", {"schedule": "linear"}),
    "states_sql": ("states_sql", {}),
}

DATA_EFFICIENT = {  # van Hasselt et al. (2019)
    "total_timesteps": 100_000,
    "learning_starts": 1_600,
    "train_frequency": 1,
    "target_network_frequency": 2_000,
    "n_step": 20,
    "learning_rate": 1e-4,
    "noise_std": 0.1,
    "channels": (32, 64),
    "kernels": (5, 5),
    "strides": (5, 5),
    "hidden_units": 256,
    "adam_eps": 1.5e-4,
    "pixel_scale": 1 / 255,  # the paper names none of these three; they are what we have checked against its scores
    "init": "torch",
    "fire": False,
}
QUICK: dict[str, Any] = {  # about ten minutes on two cores; tuned on Breakout
    "total_timesteps": 100_000,
    "checkpoint_frequency": 10_000,
    "n_step": 5,
    "learning_rate": 1.5e-4,
    "channels": (16, 32),
    "kernels": (8, 4),
    "strides": (4, 2),
    "hidden_units": 96,
}
STATES_QUICK: dict[str, Any] = {"density_size": 21}
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "rainbow_data_efficient": ("rainbow", DATA_EFFICIENT),
    "rainbow_quick": ("rainbow", QUICK),
    "states_sql_quick": ("states_sql", QUICK | STATES_QUICK),
}


FORMAT_1_NOTE = "Runs of format 1 have the earlier defaults: " + ", ".join(
    f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
    for name, value in FORMAT_1_DEFAULTS.items()
)


def read_table(name: str) -> list[dict[str, str]]:
    """One of the published tables in data/."""
    return list(csv.DictReader((files("cleanrl_style.data") / f"{name}.csv").read_text("utf-8").splitlines()))


THESIS_GAMES = tuple(dict.fromkeys(row["game"] for row in read_table("thesis_scores")))


def baselines(table: str = "human_random") -> dict[str, tuple[float, float]]:
    """Each game's random and human score."""
    return {row["game"]: (float(row["random"]), float(row["human"])) for row in read_table(table)}


def game_name(env_id: str) -> str:
    """A game as the tables name it: bank_heist for BankHeistNoFrameskip-v4."""
    return re.sub(r"(?<!^)(?=[A-Z])", "_", find_game(env_id)).lower()


def checked(script: ModuleType, args: Any) -> Any:
    """A script's own check of its flags. Each script has its own RunError, and this raises the commands' one."""
    try:
        return script.checked(args)
    except script.RunError as error:
        raise RunError(str(error)) from error


def load_script(path: Path) -> ModuleType:
    """Import a user's edited copy of one of the Atari scripts."""
    path = path.expanduser().absolute()
    spec = importlib.util.spec_from_file_location("edited_script", path)
    if not (path.is_file() and spec and spec.loader):
        raise RunError(f"--script {path} is not a Python file")
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as when it is run, it may import its neighbours
    spec.loader.exec_module(script)
    if missing := [name for name in ("ALGORITHM", "Args", "checked", "train") if not hasattr(script, name)]:
        raise RunError(f"--script {path} is not a copy of an Atari script: it has no {', '.join(missing)}")
    return script
