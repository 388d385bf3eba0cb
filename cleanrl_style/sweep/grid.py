"""Turn games × methods × varied flags × seeds into runs, each with a command and a directory named by its settings."""

import difflib
import hashlib
import itertools
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import tyro

from cleanrl_style.runs import (
    FORMAT_1_DEFAULTS,
    METHODS,
    NOT_SETTINGS,
    PRESETS,
    SCRIPTS,
    RunError,
    checked,
    flag,
    game_name,
    has_sticky_actions,
    read_config,
)
from cleanrl_style.sweep.needs import Gigabytes, gigabytes

OWN_FLAGS = {"env_id": "--games", "seed": "--seeds", "run_dir": "--runs-dir"}


@dataclass(frozen=True)
class Job:
    """One run of a sweep."""

    command: tuple[str, ...]
    run_dir: Path
    group: str  # the W&B group, which the runs that differ only in seed share
    gigabytes: Gigabytes

    def __str__(self) -> str:
        return f"WANDB_RUN_GROUP={shlex.quote(self.group)} {shlex.join(self.command)}"

    @property
    def log(self) -> Path:
        return self.run_dir / "log.txt"

    def finished(self) -> bool:
        try:
            return read_config(self.run_dir)["finished"]
        except RunError:  # not begun, or damaged: the script will say which
            return False

    def start(self, environment: dict[str, str]) -> subprocess.Popen:
        self.run_dir.mkdir(parents=True, exist_ok=True)
        environment = {**os.environ, "WANDB_RUN_GROUP": self.group, **environment}
        with self.log.open("ab") as log:
            return subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)


def is_format_1(run_dir: Path) -> bool:
    try:
        return read_config(run_dir)["format_version"] == 1
    except RunError:
        return False


def field_of(option: str) -> str:
    """n_step for --n-step=3, and double for --no-double."""
    return option.split("=")[0].lstrip("-").replace("-", "_").removeprefix("no_")


def group_flags(words: Sequence[str]) -> dict[str, list[str]]:
    """Each flag's words, by the field that it sets."""
    flags: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            current = flags[field_of(word)] = []
        elif not flags:
            raise RunError(f"{word!r} after -- belongs to no flag")
        current.append(word)
    return flags


def as_words(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [flag(name), *map(str, value if isinstance(value, tuple) else [value])]


def variants(vary: Sequence[str], flags: dict[str, list[str]]) -> Iterator[dict[str, list[str]]]:
    """The flags for each combination of values in `vary`, whose entries read kappa=0.1,1 or double=true,false."""
    axes: dict[str, list[list[str]]] = {}
    for entry in vary:
        option, _, text = (part.strip() for part in entry.partition("="))
        name, values = field_of(option), [value.strip().lower() for value in text.split(",")]
        if not all(values):
            raise RunError(f"--vary {entry!r} must have the form FLAG=VALUE,VALUE")
        if name in NOT_SETTINGS - OWN_FLAGS.keys():
            raise RunError(f"--vary {option}: that flag does not change the experiment")
        if name in flags or name in axes:
            raise RunError(f"--vary {option}: that flag is given twice")
        on = "false" if re.match(r"-*no[-_]", option) else "true"
        axes[name] = [as_words(name, v == on if v in ("true", "false") else tuple(v.split())) for v in values]
    for combination in itertools.product(*axes.values()):
        yield flags | dict(zip(axes, combination))


def choose_methods(names: Sequence[str] | None, edited: ModuleType | None) -> dict[str, tuple[ModuleType, dict]]:
    """Each method's script and the flags that define it. An edited copy stands in for the script it was copied from."""
    known, scripts = METHODS | PRESETS, SCRIPTS | ({edited.ALGORITHM: edited} if edited else {})
    default = list(METHODS)
    if edited:
        known |= {} if edited.ALGORITHM in SCRIPTS else {edited.ALGORITHM: (edited.ALGORITHM, {})}
        default = [name for name in known if known[name][0] == edited.ALGORITHM and name not in PRESETS]
    spellings = {re.sub(r"[\W_]", "", name.lower()): name for name in known}
    chosen = {}
    for typed in default if names is None else names:
        if (name := spellings.get(re.sub(r"[\W_]", "", typed.lower()))) is None:
            raise RunError(f"--methods {typed!r} is not one of {', '.join(known)}")
        script, defining = scripts[known[name][0]], known[name][1]
        # A user's copy of a format-1 script has these values built in, with no flags for them.
        built_in = [item for item in FORMAT_1_DEFAULTS.items() if not hasattr(script.Args, item[0])]
        chosen[name] = script, dict(item for item in defining.items() if item not in built_in)
    if edited and edited not in [script for script, _ in chosen.values()]:
        raise RunError(f"--script is a copy of {edited.ALGORITHM}, which none of --methods uses")
    return chosen


def takes(script: ModuleType, defining: dict, name: str) -> bool:
    """Whether a method has a use for a flag. SQL's β belongs to its fixed schedule, and κ to its linear one."""
    if hasattr(script.Args, "schedule") and name in ("beta", "kappa", "schedule"):
        return name == ("kappa" if defining.get("schedule") == "linear" else "beta")
    return hasattr(script.Args, name)


def folder_name(method: str, script: ModuleType, defining: dict, args: Any) -> str:
    """The method and every setting that differs from it, so that equal settings always find the same directory."""
    standard = asdict(script.Args(**defining))
    parts = [method] if script in SCRIPTS.values() else [method, Path(str(script.__file__)).stem]
    for name, value in asdict(args).items():
        if value != standard[name] and name not in NOT_SETTINGS | OWN_FLAGS.keys():
            parts.append(f"{name}={'x'.join(map(str, value)) if isinstance(value, tuple) else value}")
    name = ",".join(parts)
    safe = re.sub(r"[^\w.,=+-]", "_", name)[:90]  # W&B allows a group 128 characters
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def format_1_folder(method: str, script: ModuleType, defining: dict, args: Any, typed: Collection[str]) -> str:
    """The folder that the same command used in format 1, when other settings were the defaults."""
    old = {name: value for name, value in getattr(script, "FORMAT_1_DEFAULTS", {}).items() if name not in defining}
    args = replace(args, **{name: value for name, value in old.items() if name not in typed})
    return folder_name(method, script, defining | old, args)


def choose_folder(game_dir: Path, folders: tuple[str, str], seed: int) -> str:
    """A run of format 1 stays with the command that began it, and is never taken for another command's."""
    folder, old_folder = folders
    if is_format_1(game_dir / old_folder / f"seed_{seed}"):
        return old_folder
    if is_format_1(taken := game_dir / folder / f"seed_{seed}"):
        raise RunError(f"{taken} holds a run of format 1, whose settings differ from these. Choose another --runs-dir")
    return folder


def plan(
    games: Sequence[str],
    methods: dict[str, tuple[ModuleType, dict]],
    seeds: Sequence[int],
    vary: Sequence[str],
    words: Sequence[str],
    runs_dir: Path,
) -> list[Job]:
    """Every distinct run, checked as its script would check it. All first seeds come before any second."""
    flag_sets = list(variants(vary, group_flags(words)))
    for name in flag_sets[0]:
        if name in OWN_FLAGS:
            raise RunError(f"{flag(name)} is the sweep's to set: use {OWN_FLAGS[name]}")
        if not any(takes(*method, name) for method in methods.values()):
            usable = {field for method in methods.values() for field in vars(method[0].Args()) if takes(*method, field)}
            hint = "".join(f". Did you mean {flag(near)}?" for near in difflib.get_close_matches(name, usable, 1))
            raise RunError(f"none of {', '.join(methods)} takes {flag(name)}{hint}")

    configurations: dict[tuple, tuple] = {}
    for (method, (script, defining)), flags in itertools.product(methods.items(), flag_sets):
        own = {name: as_words(name, value) for name, value in defining.items()}
        own |= {name: flags[name] for name in flags if takes(script, defining, name)}
        script_words = list(itertools.chain(*own.values()))
        args = checked(script, tyro.cli(script.Args, args=script_words, prog=f"{method}'s flags"))
        folders = folder_name(method, script, defining, args), format_1_folder(method, script, defining, args, own)
        configurations.setdefault((script, repr(args)), (script, args, script_words, folders, gigabytes(script, args)))

    jobs: dict[Path, Job] = {}
    for seed, game, (script, args, script_words, folders, size) in itertools.product(
        seeds, games, configurations.values()
    ):
        env_id = checked(script, replace(args, env_id=game, seed=seed)).env_id
        game_folder = game_name(env_id) + "_sticky" * has_sticky_actions(env_id)
        group = f"{game_folder}/{choose_folder(runs_dir / game_folder, folders, seed)}"
        run_dir = runs_dir / group / f"seed_{seed}"
        path = Path(str(script.__file__))
        command = (sys.executable, str(path), "--env-id", env_id, "--seed", str(seed), f"--run-dir={run_dir}")
        jobs[run_dir] = Job((*command, *script_words), run_dir, group, size)
    return list(jobs.values())
