"""A run's method: its settings, and what they are called."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cleanrl_style.agents import kind_of, stock_script
from cleanrl_style.defaults import Defaults, Flags, defaults_version, frozen, stored_flags
from cleanrl_style.presets import METHODS, SMALL, THESIS_METHODS, small_method
from cleanrl_style.runs import NOT_SETTINGS, script_path


@dataclass(frozen=True)
class Method:
    """Runs are pooled only if their methods are equal."""

    base: str  # a preset, or else the algorithm
    changes: tuple[str, ...]  # "name=value" for each setting that is not the base's
    settings: tuple[str, ...] = field(repr=False)  # the same for every setting
    stock: str = field(compare=False)  # the algorithm of our script that made it, or that was copied
    defaults_version: int = field(compare=False)  # whose defaults and presets name it
    order: tuple = field(compare=False, repr=False)  # that of METHODS; then the plainest first, and numbers by size
    joint_name: str = ""  # where it stands for several methods that share no task

    def label(self, omit: Collection[str] = ()) -> str:
        shown = ", ".join(change for change in self.changes if change not in omit)
        return self.joint_name or (f"{self.base} ({shown})" if shown else self.base)

    def marked(self, name: str, value: str) -> "Method":
        """With one more thing in its label, to tell it from another."""
        return replace(self, changes=(*self.changes, f"{name}={value}"), order=(*self.order, value))

    def has(self, name: str) -> bool:
        return any(change.startswith(f"{name}=") for change in self.changes)

    @property
    def in_thesis(self) -> bool:
        """Whether Table B.1 has a column for exactly these settings. The thesis leaves a few choices open."""
        open_choices = "checkpoint_frequency=", "code=", "defaults="
        plain = all(change.startswith(open_choices) for change in self.changes)
        return self.base in THESIS_METHODS and plain and not self.joint_name


def text(value: Any) -> str:
    """A setting in a label. Numbers keep every digit, so that two methods never share a label."""
    if isinstance(value, list):
        return " ".join(map(text, value))
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def as_labels(settings: Flags) -> tuple[str, ...]:
    return tuple(f"{name}={text(settings[name])}" for name in sorted(settings))


def run_settings(config: dict[str, Any], flags: Flags) -> Flags:
    """All that makes a run another experiment, but for its task, its seed and its code."""
    aside = {*NOT_SETTINGS, "seed", "env_id", "repeat_action_probability"}
    settings = {name: value for name, value in flags.items() if name not in aside} | {"script": config["script"]}
    usual_density = f"CTS(size={flags.get('density_size')}, levels={flags.get('density_levels')})"
    if config.get("density") not in (None, usual_density):
        settings["density"] = config["density"]
    settings |= {f"density.{name}": value for name, value in (config.get("density_settings") or {}).items()}
    if chance := kind_of(flags).stickiness(flags):
        settings["sticky_actions"] = True if chance == 0.25 else chance
    return settings


def possible_names(algorithm: str, flags: Flags, defaults: Defaults) -> list[str]:
    """A column of Table B.1 must match in its own flags, and a preset need only be of the algorithm."""
    if algorithm == SMALL:
        return [small_method(flags)]
    columns = [name for name, (of, own) in defaults.thesis_methods.items() if of == algorithm]
    columns = [name for name in columns if defaults.thesis_methods[name][1].items() <= flags.items()]
    return (columns or [algorithm]) + [name for name, (of, _) in defaults.presets.items() if of == algorithm]


def identify(config: dict[str, Any]) -> tuple[Method, Flags]:
    """A run's method, named after the nearest preset of its own release, and its flags."""
    algorithm, script, version = config["algorithm"], stock_script(config), defaults_version(config)
    defaults, flags = frozen(version), stored_flags(config, script)
    settings = run_settings(config, flags)

    def changes_from(name: str) -> Flags:
        standard = defaults.of_method(script.ALGORITHM, name) | {"script": script_path(script).name}
        return {key: value for key, value in sorted(settings.items()) if value != standard.get(key)}

    base = min(possible_names(algorithm, flags, defaults), key=lambda name: len(changes_from(name)))
    changes = changes_from(base)
    sizes = tuple((name, value if isinstance(value, int | float) else 0) for name, value in changes.items())
    method = Method(
        base=base,
        changes=as_labels(changes),
        settings=(algorithm, *as_labels(settings)),
        stock=script.ALGORITHM,
        defaults_version=version,
        order=([*METHODS, base].index(base), base, len(changes), sizes, as_labels(changes)),
    )
    return method, flags


def shared_changes(methods: Sequence[Method]) -> list[str]:
    """What all the methods have changed alike, which a table can say once."""
    return [change for change in methods[0].changes if all(change in method.changes for method in methods)]
