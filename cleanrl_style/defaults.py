"""The scripts' defaults and the presets as each version had them, so that a stored run keeps its settings and its name.

    python -m cleanrl_style.defaults > cleanrl_style/data/defaults_4.json    # today's, as a new version

A run's config.json gives its `defaults_version`. data/README.md says when to add one.
"""

import json
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from types import ModuleType
from typing import Any, NamedTuple

from cleanrl_style.errors import require
from cleanrl_style.presets import PRESETS, SMALL_METHODS, THESIS_METHODS, Methods
from cleanrl_style.runs import NOT_SETTINGS, SCRIPTS

Flags = dict[str, Any]


class Defaults(NamedTuple):
    scripts: dict[str, Flags]  # by algorithm
    thesis_methods: Methods
    presets: Methods
    small_methods: Methods

    @property
    def methods(self) -> Methods:
        return self.thesis_methods | self.presets | self.small_methods

    def of_method(self, algorithm: str, name: str) -> Flags:
        """All of a method's settings. A name that is no method's has the script's own."""
        _, own = self.methods.get(name, (algorithm, {}))
        return self.scripts[algorithm] | own


def todays() -> str:
    """The text of a file in data/."""
    scripts = {
        algorithm: {name: value for name, value in asdict(script.Args()).items() if name not in NOT_SETTINGS}
        for algorithm, script in SCRIPTS.items()
    }
    defaults = Defaults(scripts, THESIS_METHODS, PRESETS, SMALL_METHODS)
    return json.dumps(defaults._asdict(), indent=2)


@cache
def frozen(version: int) -> Defaults:
    path = files("cleanrl_style.data") / f"defaults_{version}.json"
    require(path.is_file(), f"defaults_version {version} needs a later release than this one")
    return Defaults(**json.loads(path.read_bytes()))


def defaults_version(config: dict[str, Any]) -> int:
    version = config.get("defaults_version", 1)
    require(type(version) is int, "defaults_version must be a whole number")
    return version


def stored_flags(config: dict[str, Any], stock: ModuleType) -> Flags:
    """The flags of a run of the script `stock`, or of its copy. One that the run lacks is as its release had it."""
    return frozen(defaults_version(config)).scripts[stock.ALGORITHM] | config["args"]


if __name__ == "__main__":
    print(todays())
