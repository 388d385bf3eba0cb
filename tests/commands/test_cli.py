"""What all the commands share."""

import signal

import pytest

from cleanrl_style.cli import run_command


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
