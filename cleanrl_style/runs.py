"""What the commands know about the scripts, their run directories and the published scores."""

import csv
import hashlib
import importlib.util
import re
import sys
import zlib
from importlib.resources import files
from pathlib import Path
from types import ModuleType
from typing import Any

import rainbow_atari
import sql_atari
import states_sql
import states_sql_atari
from cleanrl_style.errors import CommandError, NeedsUpgrade, errors_of, require
from cleanrl_style.files import checksum, read_json, read_tensors
from rainbow_atari import NOT_SETTINGS as NOT_SETTINGS

FORMAT_VERSION, OLDEST_FINISHED_FORMAT = 3, 2
CONFIG_KEYS = {"algorithm": str, "script": str, "script_hashes": list, "finished": bool, "args": dict}

SCRIPTS: dict[str, ModuleType] = {
    script.ALGORITHM: script for script in (rainbow_atari, sql_atari, states_sql_atari, states_sql)
}


def read_table(name: str) -> list[dict[str, str]]:
    """One of the tables in data/."""
    return list(csv.DictReader((files("cleanrl_style.data") / f"{name}.csv").read_text("utf-8").splitlines()))


THESIS_GAMES = tuple(dict.fromkeys(row["game"] for row in read_table("thesis_scores")))


def baselines(table: str = "human_random") -> dict[str, tuple[float, float]]:
    """Each game's random and human score."""
    return {row["game"]: (float(row["random"]), float(row["human"])) for row in read_table(table)}


def find_game(env_id: str) -> str:
    """The emulator's name for a game, however it was typed: BankHeist."""
    with errors_of(rainbow_atari):
        stored_id, _ = rainbow_atari.find_game(env_id)
    return re.sub(r"^ALE/|(NoFrameskip)?-v\d$", "", stored_id)


def has_sticky_actions(env_id: str) -> bool:
    """Whether the id, as typed, asks for them."""
    with errors_of(rainbow_atari):
        stored_id, chance = rainbow_atari.find_game(env_id)
    return stored_id.endswith("-v5") and chance is None


def game_name(env_id: str) -> str:
    """An Atari game as the tables name it: bank_heist for BankHeistNoFrameskip-v4."""
    return re.sub(r"(?<!^)(?=[A-Z])", "_", find_game(env_id)).lower()


def script_path(script: ModuleType) -> Path:
    return Path(str(script.__file__))


def code_hash(script: ModuleType) -> str:
    """What a run of this script would record now. A copy imports the cts.py beside it, if there is one."""
    paths = [Path(source) for source in script.SOURCES]
    paths = [beside if (beside := script_path(script).with_name(path.name)).exists() else path for path in paths]
    return hashlib.sha256("".join(path.read_text("utf-8-sig") for path in paths).encode()).hexdigest()


def run_code(config: dict[str, Any]) -> tuple[str, ...]:
    """The versions of the code behind a run."""
    return tuple(dict.fromkeys(map(str, config["script_hashes"])))


def known_hashes(script: ModuleType) -> set[str]:
    """The versions whose models this script plays as they were trained. For ours, that is every release."""
    released = {row["hash"] for row in read_table("released_code")} if script in SCRIPTS.values() else set()
    return released | {code_hash(script)}


def read_config(run_dir: Path) -> dict[str, Any]:
    """A run's config.json. `run_dir` may be a zipfile.Path."""
    path = run_dir / "config.json"
    config = read_json(path)
    version: Any = config.get("format_version") if isinstance(config, dict) else None
    require(type(version) is int and version >= 1, f"{path} is damaged, or is not the config of a run")
    require(version <= FORMAT_VERSION, f"{path} has format {version}, and needs a later release than this one")
    for key, kind in CONFIG_KEYS.items():
        require(isinstance(config.get(key), kind), f"{path} is damaged: it lacks a valid {key}")
    if version < (OLDEST_FINISHED_FORMAT if config["finished"] else FORMAT_VERSION):
        raise NeedsUpgrade(run_dir)
    return config


def check_kept(run_dir: Path, config: dict[str, Any], name: str) -> None:
    """Check a file that a run wrote as it finished, if it recorded a checksum."""
    if name in config.get("checksums", {}):
        same = config["checksums"][name] == checksum(run_dir / name)
        require(same, f"{run_dir / name} is not the file that this run wrote")


def load_kept(run_dir: Path, config: dict[str, Any], name: str) -> Any:
    content = read_tensors(run_dir / name)
    check_kept(run_dir, config, name)
    return content


def checked(script: ModuleType, args: Any) -> Any:
    with errors_of(script):
        return script.checked(args)


def load_script(path: Path) -> ModuleType:
    """Import a user's edited copy of a script. The path of one of ours gives that script."""
    path = path.expanduser().absolute()
    spec = importlib.util.spec_from_file_location(f"edited_{zlib.crc32(bytes(path))}", path)
    if not (path.is_file() and spec and spec.loader):
        raise CommandError(f"--script {path} is not a Python file")
    for script in SCRIPTS.values():
        if path.samefile(script_path(script)):
            return script
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as when it is run, it may import its neighbours
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(script))  # a cached .pyc could hide an edit just made
    except (SyntaxError, ImportError) as error:
        raise CommandError(f"--script {path} cannot be imported: {error}") from error
    needed = "ALGORITHM", "SOURCES", "Args", "RunError", "checked", "train"
    if missing := [name for name in needed if not hasattr(script, name)]:
        raise CommandError(f"--script {path} is not a copy of one of the scripts: it has no {', '.join(missing)}")
    return script
