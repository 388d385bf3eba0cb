"""The commands' own error, and the way from a script's to it."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType


class CommandError(ValueError):
    """A fault that the user can mend. The command line shows it as one line."""


class NeedsUpgrade(CommandError):
    """A run of an earlier release, which `upgrade` must convert first."""

    def __init__(self, run: object, within: Path | None = None) -> None:
        """`within` is a folder of such runs, to convert all at once."""
        command = f"python -m cleanrl_style.upgrade {shlex.quote(str(within or run))}"
        super().__init__(f"{run} is a run of an earlier release. Convert it with: {command}")


def require(holds: object, message: str) -> None:
    if not holds:
        raise CommandError(message)


def flag(name: str) -> str:
    """A setting as it is typed."""
    return "--" + name.replace("_", "-")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(re.search("out of memory|can't allocate", str(error)))


@contextmanager
def errors_of(script: ModuleType) -> Iterator[None]:
    """Each script has a RunError of its own. This turns it into a CommandError."""
    try:
        yield
    except script.RunError as error:
        raise CommandError(" ".join(str(error).split())) from error
