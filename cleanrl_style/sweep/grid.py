"""Turn games × methods × varied flags × seeds into runs, each with a command and a directory named by its settings."""

import difflib
import hashlib
import itertools
import json
import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import tyro

from cleanrl_style.errors import CommandError, errors_of, flag, require
from cleanrl_style.presets import FIXED_FLAGS, METHODS, PRESETS, THESIS_METHODS, Methods
from cleanrl_style.runs import (
    NOT_SETTINGS,
    SCRIPTS,
    checked,
    code_hash,
    game_name,
    has_sticky_actions,
    is_atari,
    script_path,
)
from cleanrl_style.sweep.flags import SWEEP_FLAGS, as_words, combinations
from cleanrl_style.sweep.job import Job
from cleanrl_style.sweep.needs import gigabytes


class Method(NamedTuple):
    name: str
    script: ModuleType
    flags: dict[str, Any]  # those that define it

    def takes(self, name: str) -> bool:
        return hasattr(self.script.Args, name) and name not in FIXED_FLAGS.get(self.name, ())

    @property
    def atari(self) -> bool:
        return is_atari(vars(self.script.Args()))


def choose_methods(
    names: Sequence[str] | None, copies: Sequence[ModuleType] = (), original: bool = False
) -> list[Method]:
    """Edited copies stand in for the script that they were copied from, or with `original` run beside it."""
    stems = [script_path(script).stem for script in copies if script not in SCRIPTS.values()]
    require(len(set(stems)) == len(stems), "--script names two files of one name, so their runs would share a folder")
    algorithms = {script.ALGORITHM for script in copies}
    known: Methods = METHODS | {algorithm: (algorithm, {}) for algorithm in sorted(algorithms - SCRIPTS.keys())}
    default = [name for name in known if known[name][0] in algorithms and name not in PRESETS] or list(THESIS_METHODS)
    spellings = {re.sub(r"[\W_]", "", name.lower()): name for name in known}
    chosen = []
    for typed in default if names is None else names:
        if (name := spellings.get(re.sub(r"[\W_]", "", typed.lower()))) is None:
            raise CommandError(f"--methods {typed!r} is not one of {', '.join(known)}")
        algorithm, flags = known[name]
        scripts = [script for script in copies if algorithm == script.ALGORITHM]
        if algorithm in SCRIPTS and (original or not scripts):
            scripts.insert(0, SCRIPTS[algorithm])
        chosen += [Method(name, script, flags) for script in scripts]
    for script in copies:
        unused = f"--script {script_path(script).name} is a copy of {script.ALGORITHM}, which none of --methods uses"
        require(script in [method.script for method in chosen], unused)
    require(len({method.atari for method in chosen}) == 1, "--methods mixes Atari's with those of states_sql.py")
    return chosen


def safe_name(name: str) -> str:
    safe = re.sub(r"[^\w.,=+-]", "_", name)[:90]  # W&B allows a group 128 characters
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def folder_name(method: Method, args: Any) -> str:
    """The method and every setting that differs from it, so that equal settings always find the same directory."""
    standard = asdict(method.script.Args(**method.flags))
    parts = [method.name] if method.script in SCRIPTS.values() else [method.name, script_path(method.script).stem]
    for name, value in asdict(args).items():
        if value != standard[name] and name not in NOT_SETTINGS | SWEEP_FLAGS.keys():
            parts.append(f"{name}={'x'.join(map(str, value)) if isinstance(value, tuple) else value}")
    return safe_name(",".join(parts))


def game_folder(method: Method, game: str) -> str:
    """This also checks that the game can be played."""
    try:
        if method.atari:
            return game_name(game) + "_sticky" * has_sticky_actions(game)
        with errors_of(method.script):
            method.script.make_env(method.script.Args(env_id=game)).close()
    except CommandError as error:
        raise CommandError(str(error).replace("--env-id", "--games", 1)) from error
    return safe_name(game.replace("MinAtar/", "MinAtar-"))


def check_flags(names: Collection[str], methods: list[Method]) -> None:
    usable = {name for method in methods for name in vars(method.script.Args()) if method.takes(name)}
    for name in names:
        require(name not in SWEEP_FLAGS, f"{flag(name)} is the sweep's to set: use {SWEEP_FLAGS.get(name)}")
        hint = "".join(f". Did you mean {flag(near)}?" for near in difflib.get_close_matches(name, usable, 1))
        require(name in usable, f"none of {', '.join(dict.fromkeys(m.name for m in methods))} takes {flag(name)}{hint}")


def plan(
    games: Sequence[str],
    methods: list[Method],
    seeds: Sequence[int],
    vary: Sequence[str],
    words: Sequence[str],
    runs_dir: Path,
) -> list[Job]:
    """Every distinct run, checked as its script would check it. All first seeds come before any second."""
    folders = {game: game_folder(methods[0], game) for game in games}
    distinct: dict[tuple, tuple] = {}
    for method in methods:
        for flags in combinations(vary, words, method.script.Args):
            check_flags(flags, methods)
            own = {name: as_words(name, value) for name, value in method.flags.items()}
            own |= {name: flags[name] for name in flags if method.takes(name)}
            script_words = list(itertools.chain(*own.values()))
            args = checked(
                method.script, tyro.cli(method.script.Args, args=script_words, prog=f"{method.name}'s flags")
            )
            names = folder_name(method, args)
            size = gigabytes(method.script, args)
            distinct.setdefault((method.script, repr(args)), (method.script, args, script_words, names, size))

    jobs: dict[Path, Job] = {}
    codes = {method.script: code_hash(method.script) for method in methods}
    for seed, game, (script, args, script_words, names, size) in itertools.product(seeds, games, distinct.values()):
        flags = asdict(checked(script, replace(args, env_id=game, seed=seed)))
        group = f"{folders[game]}/{names}"
        run_dir = runs_dir / group / f"seed_{seed}"
        command = (
            sys.executable,
            str(script_path(script)),
            f"--env-id={game}",
            "--seed",
            str(seed),
            f"--run-dir={run_dir}",
        )
        settings = json.loads(json.dumps({n: v for n, v in flags.items() if n not in NOT_SETTINGS}, default=str))
        stock = script in SCRIPTS.values()
        jobs[run_dir] = Job((*command, *script_words), run_dir, group, size, settings, codes[script], stock)
    return list(jobs.values())
