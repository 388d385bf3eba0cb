"""Turn games × methods × varied flags × seeds into runs, each with a command and a directory."""

import difflib
import functools
import itertools
import shlex
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import tyro

from cleanrl_style.errors import CommandError, flag, require
from cleanrl_style.runs import checked, code_hash, script_path
from cleanrl_style.sweep.flags import SWEEP_FLAGS, as_words, combinations
from cleanrl_style.sweep.folders import StoredRun, find_run, folder_name, settings_of
from cleanrl_style.sweep.games import Game, inspect_game
from cleanrl_style.sweep.job import Job
from cleanrl_style.sweep.methods import Method
from cleanrl_style.tuned import TUNED

Words = dict[str, list[str]]  # each flag's words, by the field that it sets


class Variant(NamedTuple):
    """The runs that differ only in their seed."""

    method: Method
    env_id: str  # as typed
    game: Game
    given: Words  # the method's own flags, the tuned ones and the user's
    chosen: set[str]  # the names of the last two kinds
    tuned: dict[str, Any]
    args: Any  # as the script will have them
    folder: str  # within the game's


def check_flags(names: Collection[str], methods: list[Method]) -> None:
    usable = {name for method in methods for name in vars(method.script.Args()) if method.takes(name)}
    for name in names:
        require(name not in SWEEP_FLAGS, f"{flag(name)} is the sweep's to set: use {SWEEP_FLAGS.get(name)}")
        hint = "".join(f". Did you mean {flag(near)}?" for near in difflib.get_close_matches(name, usable, 1))
        require(name in usable, f"none of {', '.join(dict.fromkeys(m.name for m in methods))} takes {flag(name)}{hint}")


def tuned_settings(env_id: str, method: Method) -> dict[str, Any]:
    require(env_id in TUNED, f"--tuned has no settings for {env_id}. It has them for {', '.join(TUNED)}")
    for name in TUNED[env_id]:
        require(method.takes(name), f"--tuned sets {flag(name)}, which {script_path(method.script).name} does not take")
    return TUNED[env_id]


def flat(given: Words) -> tuple[str, ...]:
    return tuple(itertools.chain(*given.values()))


@functools.cache
def parse(script: ModuleType, words: tuple[str, ...], name: str) -> Any:
    return tyro.cli(script.Args, args=words, prog=f"{name}'s flags")


def make_variant(env_id: str, method: Method, typed: Words, tuned: dict[str, Any]) -> Variant:
    """This checks the flags, and that the game can be played with them."""
    given = {name: as_words(name, value) for name, value in (tuned | method.flags).items()}
    typed = {name: words for name, words in typed.items() if method.takes(name)}
    given |= typed
    args = replace(parse(method.script, flat(given), method.name), env_id=env_id)
    try:
        args = checked(method.script, args)
        game = inspect_game(method, env_id, args)
    except CommandError as error:
        raise CommandError(str(error).replace("--env-id", "--games", 1)) from error
    return Variant(method, env_id, game, given, {*tuned, *typed}, tuned, args, folder_name(method, tuned, args))


def mismatch(stored: StoredRun, variant: Variant, differences: Words) -> str:
    """Why a run is not the one that the command would make now, if it is not."""
    if differences:
        return f"made with {shlex.join(flat(differences))}"
    if stored.config["script_hashes"][-1:] != [code_hash(variant.method.script)]:
        return "made by other code"
    if stored.config.get("task_code") not in (None, variant.game.code):
        return "made on other source code of the task or its wrappers"
    return ""


def locate(variant: Variant, settings: dict[str, Any], runs_dir: Path) -> tuple[Path, StoredRun | None]:
    """Where a new run would go, and the run to keep or continue in its place."""
    run_dir = runs_dir / variant.game.folder / variant.folder / f"seed_{settings['seed']}"
    chosen = {*variant.chosen, *SWEEP_FLAGS}
    stored = find_run(run_dir, variant.method, settings, chosen)
    if stored and (clashes := stored.differences(settings).keys() & variant.chosen):  # an earlier default has the name
        folder = folder_name(variant.method, variant.tuned, variant.args, also=clashes)
        run_dir = run_dir.parents[1] / folder / run_dir.name
        stored = find_run(run_dir, variant.method, settings, chosen)
    return run_dir, stored


def make_job(variant: Variant, seed: int, runs_dir: Path) -> Job:
    script, settings = variant.method.script, settings_of(replace(variant.args, seed=seed))
    run_dir, stored = locate(variant, settings, runs_dir)
    given, cause = variant.given, ""
    if stored:
        differences = {name: as_words(name, value) for name, value in stored.differences(settings).items()}
        run_dir, cause = stored.directory, mismatch(stored, variant, differences)
        given = given | {name: differences[name] for name in differences if name not in SWEEP_FLAGS}  # it keeps its own
    own_words = f"--env-id={variant.env_id}", "--seed", str(seed), f"--run-dir={run_dir}"
    return Job(
        command=(sys.executable, str(script_path(script)), *own_words, *flat(given)),
        run_dir=run_dir,
        group=f"{variant.game.folder}/{run_dir.parent.name}",
        gigabytes=variant.game.gigabytes,
        mismatch=cause,
        playing_flags=(
            f"--script={script_path(script)}",
            "--cuda" if getattr(variant.args, "cuda", False) else "--no-cuda",
        ),
    )


def plan(
    games: Sequence[str],
    methods: list[Method],
    seeds: Sequence[int],
    vary: Sequence[str],
    words: Sequence[str],
    runs_dir: Path,
    tuned: bool = False,
) -> list[Job]:
    """Every distinct run, checked as its script would check it. All first seeds come before any second."""
    variants: dict[tuple, Variant] = {}
    for env_id, method in itertools.product(games, methods):
        for typed in combinations(vary, words, vars(method.script.Args())):
            check_flags(typed, methods)
            variant = make_variant(env_id, method, typed, tuned_settings(env_id, method) if tuned else {})
            variants.setdefault((method.script, repr(variant.args)), variant)
    first = next(iter(variants.values()))
    for seed in seeds:
        checked(first.method.script, replace(first.args, seed=seed))  # a seed that suits one of them suits all
    jobs: dict[Path, Job] = {}
    for seed, variant in itertools.product(dict.fromkeys(seeds), variants.values()):
        job = make_job(variant, seed, runs_dir)
        if job.run_dir not in jobs or job.mismatch:
            jobs[job.run_dir] = job
    return list(jobs.values())
