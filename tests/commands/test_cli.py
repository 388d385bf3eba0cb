"""What all the commands share."""

import io
import runpy
import signal
import sys

import pytest

from cleanrl_style.cli import run_command


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("command", ["evaluate", "temperature", "sweep", "quickstart"])
def test_help_goes_into_a_pipe_that_has_no_greek_letters(command, monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", pipe)
    monkeypatch.setattr(sys, "argv", [command, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(f"cleanrl_style.{command}", run_name="__main__")
    assert b"--seed" in pipe.buffer.getvalue()


def test_sigterm_unwinds_a_command_and_then_has_its_former_handler():
    def former(*_):
        pytest.fail("the command left SIGTERM to its caller")

    handler = signal.signal(signal.SIGTERM, former)
    try:
        with pytest.raises(SystemExit, match="130"):
            run_command(lambda: signal.raise_signal(signal.SIGTERM))
        assert signal.getsignal(signal.SIGTERM) is former
    finally:
        signal.signal(signal.SIGTERM, handler)
