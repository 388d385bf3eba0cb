"""The methods that a sweep runs: ours by name, and the user's edited copies in their place."""

import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from cleanrl_style.agents import TrainedAgent, kind_of
from cleanrl_style.errors import CommandError, require
from cleanrl_style.presets import FIXED_FLAGS, METHODS, PRESETS, THESIS_METHODS, Methods
from cleanrl_style.runs import SCRIPTS, script_path


class Method(NamedTuple):
    name: str
    script: ModuleType
    flags: dict[str, Any]  # those that define it

    def takes(self, name: str) -> bool:
        return name in vars(self.script.Args()) and name not in FIXED_FLAGS.get(self.name, ())

    @property
    def kind(self) -> type[TrainedAgent]:
        return kind_of(vars(self.script.Args()))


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
    require(len({method.kind for method in chosen}) == 1, "--methods mixes Atari's with those of states_sql.py")
    return chosen
