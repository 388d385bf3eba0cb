"""That the benchmark runs and adds up. No test judges a speed."""

import re
import sys

import pytest
from support import ROOT, python

from cleanrl_style import benchmark
from cleanrl_style.runs import RunError


def test_it_times_each_part_of_the_real_loop():
    network = ["--channels", 4, "--kernels", 12, "--strides", 12, "--hidden-units", 8]
    flags = ["--agents", "sql", "states_sql", "--repeats", 1, "--steps", 8, "--", *network]
    output = python("-m", "cleanrl_style.benchmark", *flags, cwd=ROOT, check=True).stdout
    for agent in "sql", "states_sql":
        speed, _, memory, *parts = re.search(rf"^{agent} +(\d.*)", output, re.M)[1].split()
        assert sum(map(float, parts)) == pytest.approx(4000 / float(speed), rel=0.01, abs=0.4) and float(memory) > 0
        assert [float(part) > 0 for part in parts[:5]] == [True] * 4 + [agent == "states_sql"]
    assert "states_sql / sql" in output and "matrix products" in output


def test_it_times_full_replays(capsys):
    benchmark.measure_replay(benchmark.Args(repeats=2, steps=3), capacities=(300, 500))
    assert re.match(r"full at 500: .*\nfull at 300: .*\nratio: ", capsys.readouterr().out)


@pytest.mark.parametrize(
    "flags", ["--repeats 0", "--agents sql sql", "--replay --compile", "--env-id x", "--steps 999999"]
)
def test_bad_flags_are_named(flags, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["benchmark", *flags.split()])
    with pytest.raises(RunError, match=flags.split()[0]):
        benchmark.main()


@pytest.mark.parametrize("flag", ["--learning-starts", "--run-dir"])
def test_a_script_flag_that_the_benchmark_would_overwrite_is_refused(flag, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["benchmark", "--", flag, "7"])
    with pytest.raises(RunError, match=flag):
        benchmark.main()
