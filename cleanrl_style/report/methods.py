"""Which runs belong to one method, and what that method is called."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

from cleanrl_style.runs import FORMAT_1_DEFAULTS, METHODS, PRESETS, SCRIPTS, has_sticky_actions


@dataclass(frozen=True)
class Method:
    """Runs are pooled only if their methods are equal."""

    base: str  # a column of Table B.1 or a preset, or else the algorithm
    changes: tuple[str, ...]  # "name=value" for each further setting that differs from the script's default
    order: tuple = field(compare=False)  # Table B.1's order; then the plainest variant first, and numbers by size

    def label(self, omit: Collection[str] = ()) -> str:
        shown = ", ".join(change for change in self.changes if change not in omit)
        return f"{self.base} ({shown})" if shown else self.base

    @property
    def in_thesis(self) -> bool:
        """Whether Table B.1 has a column for exactly these settings. The thesis leaves a few choices open."""
        open_choices = "checkpoint_frequency=", "format="
        return self.base in METHODS and all(change.startswith(open_choices) for change in self.changes)


def text(value: Any) -> str:
    """A setting in a label. Numbers keep every digit, so that two methods never share a label."""
    if isinstance(value, list):
        return " ".join(map(text, value))
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def identify(config: dict[str, Any]) -> tuple[Method, dict[str, Any]]:
    """A run's method, and its flags, with its format's default for any that the config lacks."""
    algorithm = config["algorithm"]
    script = SCRIPTS.get(algorithm, SCRIPTS["states_sql"])  # a user's copy may name an algorithm of its own
    defaults = json.loads(json.dumps(asdict(script.Args())))
    if config["format_version"] == 1:
        defaults |= FORMAT_1_DEFAULTS
    flags = defaults | config["args"]

    built_in = f"CTS(size={flags.get('density_size')}, levels={flags.get('density_levels')})"
    defaults |= {"sticky_actions": False, "density": built_in, "script": f"{script.ALGORITHM}_atari.py"}
    settings = {name: value for name, value in flags.items() if name not in {*script.NOT_SETTINGS, "seed", "env_id"}}
    settings |= {"sticky_actions": has_sticky_actions(str(flags["env_id"])), "script": config["script"]}
    settings |= {"density": config.get("density") or built_in}
    changes = {name: settings[name] for name in sorted(settings) if settings[name] != defaults.get(name)}
    if config["format_version"] == 1:
        changes["format"] = 1

    known = json.loads(json.dumps(METHODS | PRESETS))
    columns = {name: own for name, (of, own) in known.items() if of == algorithm and own.items() <= settings.items()}
    # A linear schedule keeps the default --beta too, so the column that explains the most changes wins.
    base = max(columns, key=lambda name: len(columns[name].keys() & changes), default=algorithm)
    changes = {name: value for name, value in changes.items() if name not in columns.get(base, {})}

    labels = tuple(f"{name}={text(value)}" for name, value in changes.items())
    sizes = tuple((name, value if isinstance(value, int | float) else 0) for name, value in changes.items())
    place = [*METHODS, base].index(base)
    return Method(base, labels, (place, base, len(changes), sizes, labels)), flags


def shared_changes(methods: list[Method]) -> list[str]:
    """What all the methods have changed alike, which a table can say once."""
    return [change for change in methods[0].changes if all(change in method.changes for method in methods)]
