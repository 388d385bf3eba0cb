"""That the benchmark runs and adds up. No test judges a speed."""

import multiprocessing
import re
import sys

import pytest
from support import ROOT, python, tiny

import sql_atari
from cleanrl_style import benchmark
from cleanrl_style.errors import CommandError


def test_it_times_each_part_of_the_real_loop():
    network = ["--channels", 4, "--kernels", 12, "--strides", 12, "--hidden-units", 8]
    flags = ["--agents", "states_sql", "--repeats", 1, "--steps", 8, "--", *network]
    output = python("-m", "cleanrl_style.benchmark", *flags, cwd=ROOT, check=True).stdout
    speed, _, memory, *parts = re.search(r"^states_sql +(\d.*)", output, re.M)[1].split()
    assert sum(map(float, parts)) == pytest.approx(4000 / float(speed), rel=0.01, abs=0.4) and float(memory) > 0
    assert all(float(part) > 0 for part in parts[:5]) and "matrix products" in output


def test_an_agent_that_fails_gets_one_line(monkeypatch):
    monkeypatch.setattr(benchmark.Probe, "clock", lambda *_: None)
    monkeypatch.setattr(sql_atari.Run, "steps", sql_atari.Run.steps)  # put back afterwards
    ours, theirs = multiprocessing.Pipe()
    benchmark.train_in_turns("sql", tiny(sql_atari, learning_rate=1e20), benchmark.Args(), theirs)
    with pytest.raises(CommandError, match=r"^sql failed: the loss is not finite"):
        benchmark.receive(ours)
    theirs.close()
    with pytest.raises(CommandError, match="killed"):
        benchmark.receive(ours)


def test_it_times_full_replays(capsys):
    benchmark.measure_replay(benchmark.Args(repeats=2, steps=3), capacities=(300, 500))
    assert re.search(r"full at 500: .*\nfull at 300: .*\nratio: ", capsys.readouterr().out)


@pytest.mark.parametrize(
    "flags", ["--repeats 0", "--agents sql sql", "--replay --compile", "--env-id x", "--steps 999996", "--steps 1"]
)
def test_bad_flags_are_named(flags, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["benchmark", *flags.split()])
    with pytest.raises(CommandError, match=flags.split()[0]):
        benchmark.main()


@pytest.mark.parametrize("flag", ["--learning-starts", "--run-dir"])
def test_a_script_flag_that_the_benchmark_would_overwrite_is_refused(flag, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["benchmark", "--", flag, "7"])
    with pytest.raises(CommandError, match=flag):
        benchmark.main()
