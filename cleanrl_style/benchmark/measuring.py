"""What the measurements share."""

import io
import resource
import statistics
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import torch

from cleanrl_style.errors import errors_of
from cleanrl_style.runs import SCRIPTS

KILLED = "an agent's process was killed, as happens when memory runs out"


def train_quietly(agent: str, script_args: Any, threads: int) -> None:
    torch.set_num_threads(threads)
    with errors_of(SCRIPTS[agent]), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        SCRIPTS[agent].train(script_args)


def peak_gigabytes() -> float:
    """The most memory that this process has held, Python and torch included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def spread(values: list[float], digits: int = 1) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"
