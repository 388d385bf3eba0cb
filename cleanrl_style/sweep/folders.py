"""Where a run goes, and which of the runs that are there already is the one that a command asks for."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from cleanrl_style.agents import stock_script
from cleanrl_style.defaults import defaults_version, frozen, stored_flags
from cleanrl_style.errors import CommandError, NeedsUpgrade
from cleanrl_style.runs import NOT_SETTINGS, SCRIPTS, known_hashes, read_config, script_path
from cleanrl_style.sweep.flags import SWEEP_FLAGS
from cleanrl_style.sweep.methods import Method


def safe_name(name: str) -> str:
    safe = re.sub(r"[^\w.,=+-]", "_", name)[:90]  # W&B allows a group 128 characters
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def settings_of(args: Any) -> dict[str, Any]:
    """The flags that make a run the experiment that it is, as its config.json has them."""
    return json.loads(json.dumps({name: x for name, x in vars(args).items() if name not in NOT_SETTINGS}, default=str))


def folder_name(method: Method, tuned: dict[str, Any], args: Any, also: Collection[str] = ()) -> str:
    """The method, every setting that differs from it, and `also` these."""
    standard = asdict(method.script.Args(**tuned | method.flags))
    parts = [method.name] if method.script in SCRIPTS.values() else [method.name, script_path(method.script).stem]
    if tuned:
        parts.append("tuned")
    for name, value in asdict(args).items():
        if (value != standard[name] or name in also) and name not in NOT_SETTINGS | SWEEP_FLAGS.keys():
            parts.append(f"{name}={'x'.join(map(str, value)) if isinstance(value, tuple) else value}")
    return safe_name(",".join(parts))


class StoredRun(NamedTuple):
    directory: Path
    config: dict[str, Any]

    def differences(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Its own values, where they are not those of `settings`."""
        flags = stored_flags(self.config, stock_script(self.config))
        return {name: flags[name] for name, value in settings.items() if flags.get(name, value) != value}

    def is_of_command(self, method: Method, settings: dict[str, Any], chosen: Collection[str]) -> bool:
        """Whether the command that chose these flags made it, under the defaults and presets of its own release."""
        release = frozen(defaults_version(self.config))
        _, preset = release.methods.get(method.name, ("", {}))
        defaults = release.scripts[stock_script(self.config).ALGORITHM] | self.config.get("old_defaults", {}) | preset
        todays = settings_of(method.script.Args(**method.flags))
        moved = {name: defaults[name] for name in todays if defaults.get(name, todays[name]) != todays[name]}
        return not self.differences(settings | {name: moved[name] for name in moved if name not in chosen})


def stored_runs(usual: Path, method: Method) -> Iterator[StoredRun]:
    """The runs of this game, method and seed. One that is damaged is left to its script, which will say so."""
    for directory in sorted(usual.parents[1].glob(f"*/{usual.name}")):
        if directory == usual or directory.parent.name.split(",")[0] == method.name:
            try:
                yield StoredRun(directory, read_config(directory))
            except NeedsUpgrade as error:
                raise NeedsUpgrade(directory, within=usual.parents[2]) from error
            except CommandError:
                continue


def find_run(usual: Path, method: Method, settings: dict[str, Any], chosen: Collection[str]) -> StoredRun | None:
    """The run to keep or continue in place of starting one in `usual`.

    A folder is named by how it differs from the defaults, which a release may change. So a run is known by its config.
    """
    found = {run.directory: run for run in stored_runs(usual, method)}
    in_place = [found.pop(usual)] if usual in found else []
    name, hashes = script_path(method.script).name, known_hashes(method.script)
    elsewhere = [
        run for run in found.values() if run.config["script"] == name and hashes & set(run.config["script_hashes"])
    ]
    equal = [run for run in in_place + elsewhere if not run.differences(settings)]
    earlier = [run for run in in_place + elsewhere if run.is_of_command(method, settings, chosen)]
    return next(iter(equal + earlier + in_place), None)
