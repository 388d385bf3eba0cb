"""Which runs belong to one method, and what that method is called."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from cleanrl_style.errors import CommandError
from cleanrl_style.presets import METHODS, PRESETS, SMALL, THESIS_METHODS, small_method
from cleanrl_style.runs import NOT_SETTINGS, is_atari, script_path, stickiness, stock_script


@dataclass(frozen=True)
class Method:
    """Runs are pooled only if their methods are equal."""

    base: str  # one of METHODS, or else the algorithm
    changes: tuple[str, ...]  # "name=value" for each further setting
    order: tuple = field(compare=False)  # that of METHODS; then the plainest variant first, and numbers by size

    def label(self, omit: Collection[str] = ()) -> str:
        shown = ", ".join(change for change in self.changes if change not in omit)
        return f"{self.base} ({shown})" if shown else self.base

    def of_code(self, code: Sequence[str]) -> "Method":
        version = "+".join(digest[:8] for digest in code)
        return Method(self.base, (*self.changes, f"code={version}"), (*self.order, version))

    @property
    def in_thesis(self) -> bool:
        """Whether Table B.1 has a column for exactly these settings. The thesis leaves a few choices open."""
        open_choices = "checkpoint_frequency=", "code="
        return self.base in THESIS_METHODS and all(change.startswith(open_choices) for change in self.changes)


def text(value: Any) -> str:
    """A setting in a label. Numbers keep every digit, so that two methods never share a label."""
    if isinstance(value, list):
        return " ".join(map(text, value))
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def as_stored(settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(settings))


def identify(config: dict[str, Any]) -> tuple[Method, dict[str, Any]]:
    """A run's method, and its flags."""
    algorithm, script = config["algorithm"], stock_script(config)
    defaults = as_stored(asdict(script.Args()))
    flags = defaults | config["args"]
    settings = {name: value for name, value in flags.items() if name not in {*NOT_SETTINGS, "seed", "env_id"}}
    settings["script"], defaults["script"] = config["script"], script_path(script).name
    if config.get("density") not in (
        None,
        f"CTS(size={flags.get('density_size')}, levels={flags.get('density_levels')})",
    ):
        settings["density"] = config["density"]
    settings |= {f"density.{name}": value for name, value in config.get("density_settings", {}).items()}
    if is_atari(flags):
        del settings["repeat_action_probability"]
        if chance := stickiness(flags):
            settings["sticky_actions"] = True if chance == 0.25 else chance

    def changes_from(name: str) -> dict[str, Any]:
        standard = defaults | as_stored(METHODS[name][1] if name in METHODS else {})
        return {key: settings[key] for key in sorted(settings) if settings[key] != standard.get(key)}

    if algorithm == SMALL:
        base = small_method(flags)
    else:  # a column of Table B.1 must match in its own flags, and a preset need only be the nearest
        names = [name for name, (of, own) in THESIS_METHODS.items() if of == algorithm and own.items() <= flags.items()]
        names = (names or [algorithm]) + [name for name, (of, _) in PRESETS.items() if of == algorithm]
        base = min(names, key=lambda name: len(changes_from(name)))
    changes = changes_from(base)

    labels = tuple(f"{name}={text(value)}" for name, value in changes.items())
    sizes = tuple((name, value if isinstance(value, int | float) else 0) for name, value in changes.items())
    place = [*METHODS, base].index(base)
    return Method(base, labels, (place, base, len(changes), sizes, labels)), flags


def shared_changes(methods: Sequence[Method]) -> list[str]:
    """What all the methods have changed alike, which a table can say once."""
    return [change for change in methods[0].changes if all(change in method.changes for method in methods)]


def find_method(typed: str, methods: Sequence[Method], option: str) -> Method:
    """The method that a user means, by its whole label or by its label on the page."""

    def letters(label: str) -> str:
        return re.sub(r"[\s(),]|(?<=[a-z\d])[-_](?=[a-z])|_", "", label.lower())

    shared = shared_changes(methods)
    for method in methods:
        if letters(typed) in (letters(method.label()), letters(method.label(omit=shared))):
            return method
    known = ", ".join(repr(method.label(omit=shared)) for method in methods)
    raise CommandError(f"{option} {typed!r} is not one of {known}")
