"""Convert the runs of earlier releases, in place. No other code knows their formats.

    python -m cleanrl_style.upgrade runs    # a run's folder or .zip, or a folder with any number of them

Format 1 (release 0.1) had other defaults, some with no flag, and its config gets them. Formats 1 and 2 (release 0.2)
kept replay's frames in files beside the checkpoint, from which its transitions are rebuilt. Finished runs of format 2
need nothing. Each file is replaced whole, and config.json last, so the command can be killed and repeated.
"""

import csv
import glob
import io
import json
import os
import re
import shlex
import sys
import tempfile
import zipfile
import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pyzstd
import torch
import tyro
from tqdm import tqdm

from cleanrl_style import runs, tasks
from cleanrl_style.agents import kind_of, stock_script
from cleanrl_style.cli import run_command
from cleanrl_style.errors import CommandError, NeedsUpgrade, errors_of, require
from cleanrl_style.files import read_json, read_tensors, replacing, write_text
from cleanrl_style.sweep.flags import as_words

Config = dict[str, Any]
State = dict[str, Any]  # of a checkpoint, or of one of its parts
ATARI = runs.SCRIPTS["rainbow"]  # the three scripts have one replay, and one way to name a game
SMALL = runs.SCRIPTS["states_sql_small"]

FORMAT_1_DEFAULTS = {  # those that have changed since. The first four had no flag
    "pixel_scale": 1 / 255,
    "init": "torch",
    "adam_eps": 1.5e-4,
    "fire": False,
    "learning_starts": 20_000,
    "target_network_frequency": 8_000,
}
FORMAT_1_SETTINGS = FORMAT_1_DEFAULTS | {"noisy_epsilon": False, "repeat_action_probability": None, "mix_code": False}
ROW = np.dtype(  # a transition in formats 1 and 2. Its states are named by the steps of their newest frames
    [(name, np.int64) for name in ("game_start", "step", "next_step", "action")]
    + [("reward", np.float64), ("discount", np.float64), ("ends_game", np.bool_)]
)
REPLACED = {"files", "frames", "arrays", "rows", "owner"}  # an old checkpoint's keys that a new one does not have


@dataclass
class Args:
    """Convert the runs of earlier releases, in place, and print the commands that continue the unfinished ones."""

    paths: tyro.conf.Positional[tuple[Path, ...]]  # runs, as folders or .zip files, or folders that hold them
    mix_code: bool = False  # convert an edited script's unfinished runs too; that script can then not continue them


# ---- The config ----


def new_config(old: Config) -> Config:
    config = old | {"format_version": runs.FORMAT_VERSION, "upgraded_from": old["format_version"]}
    if old["format_version"] == 1:
        lacking = {name: value for name, value in FORMAT_1_SETTINGS.items() if name not in old["args"]}
        flags = config["args"] = old["args"] | lacking
        with errors_of(ATARI):  # format 1 made up a v4 id for the games that have none
            game = ATARI.find_game(flags["env_id"], flags["repeat_action_probability"])
        flags["env_id"], flags["repeat_action_probability"] = game
        config.setdefault("devices", [])
        config["old_defaults"] = FORMAT_1_DEFAULTS  # by which a sweep that is repeated knows the run for its own
    if stock_script(old) is SMALL:  # it has no checkpoint, and will start again
        with errors_of(SMALL):
            config["args"] = old["args"] | tasks.release_settings(old["args"]["env_id"])
    return config


def as_flags(settings: dict[str, Any], defaults: Any) -> list[str]:
    """The words for the settings that differ from today's defaults."""
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}
    changed = {name: value for name, value in values.items() if value != getattr(defaults, name, None)}
    return [word for name, value in changed.items() for word in as_words(name, value)]


def continuing_command(run_dir: Path, config: Config) -> str:
    script, settings = stock_script(config), config["args"] | {"run_dir": str(run_dir)}
    if script is not SMALL:
        settings["mix_code"] = True
    return shlex.join(["python", config["script"], *as_flags(settings, script.Args())])


def caveats(config: Config) -> Iterator[str]:
    """Where today's code would not do what the run's own did."""
    flags = config["args"]
    if config["upgraded_from"] == 1 and flags.get("shuffle_beta"):
        yield "Its --shuffle-beta handed terminal transitions' β to the others, so it is no control. Make it again."
    if not config["finished"] and kind_of(flags).stickiness(flags):
        yield "Sticky actions are now drawn another way, and spare the serve, so its episodes will differ."


# ---- An Atari run's checkpoint ----


def frame_reader(run_dir: Path, old: State) -> Callable[[int], np.ndarray]:
    """Gives a step's frame. A file has up to 10,000, so only the last few that were asked for stay in memory."""
    firsts = sorted(old["frames"])

    @lru_cache(maxsize=3)
    def read(first: int) -> np.ndarray:
        path = run_dir / f"checkpoint.{first}.frames"
        frames = read_tensors(path).numpy()
        checksum = old["replay"].get("checksums", {}).get(first)  # format 1 has none
        fits = len(frames) == old["frames"][first] - first and checksum in (None, zlib.crc32(frames.data))
        require(fits, f"{path} is from another run. Nothing was changed")
        return frames

    def frame(step: int) -> np.ndarray:
        first = firsts[bisect_right(firsts, step) - 1]
        return read(first)[step - first]

    return frame


def new_replay(run_dir: Path, old: State, flags: dict[str, Any]) -> State:
    """Each transition goes into the slot that it had, so that the run goes on to sample what it would have."""
    rows, frame = old["arrays"]["rows"].numpy().view(ROW), frame_reader(run_dir, old)
    replay = ATARI.Replay(len(rows), flags["n_step"], flags["gamma"], alpha=0.0, device=torch.device("cpu"))
    replay.steps, replay.max_priority = old["step"], old["replay"]["max_priority"]
    replay.priorities[: len(rows)] = old["arrays"]["priorities"].numpy().view(np.float64).ravel()[: len(rows)]

    def earlier_frames(newest: int, game_start: int) -> list[np.ndarray]:
        """A state's three older frames. A game's first frame pads its start."""
        return [frame(max(step, game_start)) for step in range(newest - 3, newest)]

    for step in tqdm(range(max(0, replay.steps - len(rows)), replay.steps), unit="step", disable=None, leave=False):
        game_start, _, next_step, action, reward, discount, ends_game = rows[step % len(rows)].item()
        obs = [*earlier_frames(step, game_start), frame(step)]
        last_frame = old["replay"]["last_frames"][next_step].numpy() if ends_game else frame(next_step)
        next_obs = [*earlier_frames(next_step, game_start), last_frame]
        record = np.array((obs, action, reward, discount, next_obs), replay.RECORD)
        replay.records[step % len(rows)] = pyzstd.compress(record.tobytes(), level_or_option=1)
    return replay.state_dict()


def as_csv(rows: list[dict[str, Any]], empty: str) -> str:
    """`empty` is the file before its first row."""
    columns = dict.fromkeys([*empty.strip().split(","), *(column for row in rows for column in row)])
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def new_checkpoint(run_dir: Path, old: State, config: Config) -> State:
    """The networks, the optimiser, the counter, the generator and the step carry over as they are."""
    flags, games = config["args"], old["rows"]["episodes"]
    identity = flags | {"first_code": config["script_hashes"][:1]}
    is_ours = old.get("owner", {}).items() <= identity.items()  # format 1 has no owner
    require(is_ours, f"{run_dir / 'checkpoint.pt'} is from another run. Nothing was changed")
    for game in games:  # format 1 did not record which games were cut, but their length tells
        most_frames = ATARI.FRAME_SKIP * game["episodic_length"] + ATARI.MAX_NOOPS
        game.setdefault("cut", int(most_frames >= flags["max_episode_frames"]))
    return {name: value for name, value in old.items() if name not in REPLACED} | {
        "replay": new_replay(run_dir, old, flags),
        "returns": {game["global_step"]: game["episodic_return"] for game in games},
        "logs": {name: as_csv(old["rows"][Path(name).stem], empty) for name, empty in ATARI.EMPTY_LOGS.items()},
        "args": flags,
        "first_code": config["script_hashes"][0],
    }


def upgrade_checkpoint(run_dir: Path, config: Config) -> None:
    path = run_dir / "checkpoint.pt"
    state = read_tensors(path)
    if "arrays" in state:
        state = new_checkpoint(run_dir, state, config)
        with replacing(path) as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:
                raise error.__context__ or error from None  # torch wraps the system's error in its own
    else:  # an upgrade that was stopped got this far
        require(state["args"] == config["args"], f"{path} is from another run. Nothing was changed")
    with suppress(OSError):  # Windows cannot open a folder
        folder = os.open(run_dir, os.O_RDONLY)
        try:
            os.fsync(folder)  # or a power cut could undo the replacing and keep the deleting
        finally:
            os.close(folder)
    for frames in list(run_dir.iterdir()):
        if re.fullmatch(r"\.?checkpoint\.\d+\.frames(\.partial)?", frames.name):
            frames.unlink()


# ---- Runs, and where they are ----


def is_outdated(run_dir: Any) -> bool:
    """`run_dir` may be a zipfile.Path."""
    try:
        runs.read_config(run_dir)
    except NeedsUpgrade:
        return True
    return False


def convert(run_dir: Path, mix_code: bool) -> None:
    old = read_json(run_dir / "config.json")
    if not (old["finished"] or mix_code):  # the copy that began it could not read what it becomes
        released = old["script_hashes"][-1] in {row["hash"] for row in runs.read_table("released_code")}
        way_on = f"Finish it with that {old['script']}, or make your edits in today's script and add --mix-code"
        require(released, f"{run_dir} is an unfinished run of an edited script. {way_on}")
    config = new_config(old)
    if not config["finished"] and (run_dir / "checkpoint.pt").exists():
        upgrade_checkpoint(run_dir, config)
    write_text(run_dir / "config.json", json.dumps(config, indent=2))


def upgrade_folder(run_dir: Path, mix_code: bool) -> bool:
    """Returns whether there was anything to do."""
    if not is_outdated(run_dir):
        return False
    try:
        with filelock.FileLock(run_dir / ".lock", timeout=0):
            if not is_outdated(run_dir):  # it has just finished
                return False
            convert(run_dir, mix_code)
    except filelock.Timeout as error:
        raise CommandError(f"{run_dir}: another process is writing this run. Stop it first") from error
    except CommandError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CommandError(f"{run_dir}: its files are not as a release wrote them ({error!r})") from error
    return True


def upgrade_archive(path: Path, mix_code: bool) -> bool:
    """The same for a zipped run. Its other files keep their dates and their order."""
    packed = io.BytesIO()
    with zipfile.ZipFile(path) as old, tempfile.TemporaryDirectory() as unpacked:
        outdated = [name for name in zipped_runs(old) if is_outdated(zipfile.Path(old, name))]
        if not outdated:
            return False
        files = {member: Path(old.extract(member, unpacked)) for member in old.infolist()}
        for name in outdated:
            try:
                upgrade_folder(files[old.getinfo(f"{name}config.json")].parent, mix_code)
            except CommandError as error:
                raise CommandError(str(error).replace(unpacked, str(path))) from error
        with zipfile.ZipFile(packed, "w") as new:
            for member, file in files.items():
                if file.exists():
                    new.writestr(member, b"" if member.is_dir() else file.read_bytes())
    with replacing(path) as draft:
        draft.write(packed.getbuffer())
    return True


def is_run(folder: Any) -> bool:
    """Other programs write a config.json too. A run's may be damaged, or have no logs beside it yet."""
    config = folder / "config.json"
    return config.is_file() and ((folder / "episodes.csv").exists() or b'"script_hashes"' in config.read_bytes())


def zipped_runs(archive: zipfile.ZipFile) -> list[str]:
    folders = [name.removesuffix("config.json") for name in archive.namelist() if Path(name).name == "config.json"]
    return [name for name in folders if is_run(zipfile.Path(archive, name))]


def find_runs(top: Path) -> Iterator[Path]:
    """Folders and .zip files, at any depth. Links are followed, and hidden folders skipped."""
    below = sorted(glob.glob("**", root_dir=top, recursive=True))
    for path in top, *(top / name for name in below):
        if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if zipped_runs(archive):
                    yield path
        elif is_run(path):
            yield path


def upgrade_run(path: Path, mix_code: bool) -> bool:
    """Convert one run, and say how to continue it. Returns whether there was anything to do."""
    converted = upgrade_archive(path.resolve(), mix_code) if path.is_file() else upgrade_folder(path, mix_code)
    if converted:
        print(f"Converted {path}", flush=True)
    config = runs.read_config(path) if path.is_dir() else {}
    if "upgraded_from" in config and (converted or not config["finished"]):
        for caveat in caveats(config):
            print(f"Note on {path}: {caveat}")
        if not config["finished"]:
            print(f"To continue it: {continuing_command(path, config)}", flush=True)
    return converted


def upgrade(args: Args) -> Counter[str]:
    """Convert all that can be. Returns how many runs were "converted", "current" already, or "failed"."""
    require(args.paths, "name a run, or a folder of runs")
    found: dict[Path, Path] = {}
    for top in (Path(path).expanduser() for path in args.paths):
        require(top.exists(), f"{top} does not exist")
        here = list(find_runs(top))
        require(here, f"{top} holds no run")
        for path in here:
            found.setdefault(path.resolve(), path)
    outcomes: Counter[str] = Counter()
    for path in found.values():
        try:
            outcomes["converted" if upgrade_run(path, args.mix_code) else "current"] += 1
        except CommandError as error:
            outcomes["failed"] += 1
            print(f"error: {error}", file=sys.stderr)
        except (OSError, zipfile.BadZipFile, zlib.error) as error:
            outcomes["failed"] += 1
            print(f"error: {path}: {error}", file=sys.stderr)
    print(f"Runs converted: {outcomes['converted']}. Up to date: {outcomes['current']}. Failed: {outcomes['failed']}.")
    return outcomes


def main() -> None:
    if upgrade(tyro.cli(Args))["failed"]:
        sys.exit(1)


if __name__ == "__main__":
    run_command(main)
