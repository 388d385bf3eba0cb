"""What a sweep asks of Slurm, with its commands stood in for. tests/slow has the real one."""

import os
import re
import shlex
import shutil
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import submitit
import torch
import tyro

from cleanrl_style.errors import CommandError
from cleanrl_style.sweep import __main__ as sweep
from cleanrl_style.sweep import slurm
from cleanrl_style.sweep.grid import plan
from cleanrl_style.sweep.methods import choose_methods


@pytest.fixture
def submitted(tmp_path, monkeypatch):
    """Run a sweep, and return each submitted script with the environment that sbatch had."""
    calls = []

    def sbatch(function):
        calls.append((Path(function.command[-1]).read_text(), dict(os.environ)))
        return f"Submitted batch job {40 + len(calls)}"

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(submitit.core.utils.CommandFunction, "__call__", sbatch)
    monkeypatch.setattr(slurm, "ask", lambda *command: "MaxArraySize = 25" if command[0] == "scontrol" else "")
    monkeypatch.setattr(time, "sleep", lambda _: None)

    def run(line):
        sweep.sweep(tyro.cli(sweep.Args, args=shlex.split(f"--slurm --methods rainbow {line}")))
        return calls

    return run


def options(script):
    return set(re.findall(r"#SBATCH --(.*)", script))


def test_the_array_asks_for_what_the_user_named(submitted):
    line = "--games pong --workers 2 --partition gpu --account 'my lab' --time 2-00:00 --gpus a100:1 --cpus 3"
    ((script, _),) = submitted(line)
    assert {"array=0-4%2", "partition=gpu", "account='my lab'", "time=2880", "gres=gpu:a100:1", "mem=11G"} <= options(
        script
    )
    assert re.search(r"^srun .* --cpus-per-task=3 ", script, re.MULTILINE) and "wckey" not in script


def test_any_option_can_be_added_or_dropped(submitted):
    ((script, _),) = submitted("--games pong --sbatch constraint=a100 exclusive mem= mem-per-cpu=4G job_name=x")
    assert {"constraint=a100", "exclusive", "mem-per-cpu=4G", "job-name=x"} <= options(script)
    assert "--mem=" not in script and script.count("job-name") == 1


def test_a_large_sweep_is_several_arrays_in_turn_with_a_safe_number_at_once(submitted):
    found = [
        sorted(option for option in options(script) if option.startswith(("array", "dependency")))
        for script, _ in submitted("--seeds 1 2 3")
    ]
    assert found == [
        ["array=0-24%20"],
        ["array=0-24%20", "dependency=afterany:41"],
        ["array=0-9%10", "dependency=afterany:41:42"],
    ]


def test_the_variables_of_a_surrounding_job_do_not_reach_sbatch(submitted, monkeypatch):
    for name in "SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SLURM_CONF", "SBATCH_QOS":
        monkeypatch.setenv(name, "1")
    ((_, environment),) = submitted("--games pong")
    assert {name for name in environment if re.match("SLURM|SBATCH", name)} == {"SLURM_CONF", "SBATCH_QOS"}
    assert os.environ["SLURM_JOB_ID"] == "1"


@pytest.mark.parametrize(
    "line",
    [
        *("--runs-dir 'a\nb'", "--runs-dir a%j", "--partition 'a\nb'", "--sbatch 'qos=a\nb'", "--sbatch 'a b'"),
        *("--sbatch array=1", "--time soon", "--time 0", "--cpus 0"),
    ],
)
def test_what_slurm_would_misread_is_refused(submitted, line, tmp_path):
    with pytest.raises(CommandError, match=line.split()[0]):
        submitted(f"--games pong {line}")
    assert not list(tmp_path.iterdir())


def test_each_form_of_a_time_limit():
    forms = {"90": 90, "90:30": 91, "12:00:00": 720, "2-3": 3060, "2-3:04": 3064, "1-00:00:01": 1441}
    assert {form: slurm.minutes(form) for form in forms} == forms


@pytest.fixture
def job(tmp_path):
    (planned,) = plan(["pong"], choose_methods(["rainbow"]), [1], [], [], tmp_path)
    planned.run_dir.mkdir(parents=True)
    return planned


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_job_that_cannot_use_its_gpu_fails_at_once_with_the_cause(job):
    with pytest.raises(RuntimeError):
        slurm.Task()(job, needs_gpu=True)
    assert re.fullmatch(r"error: the job asked for a GPU.*(CUDA|NVIDIA).*\n", job.log.read_text())


def test_a_signal_to_the_task_alone_reaches_the_script_and_is_waited_for(job, monkeypatch):
    script = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), print("stopped"), sys.exit(143)))
time.sleep(0.2)
os.kill(os.getppid(), signal.SIGTERM)
time.sleep(20)
"""
    monkeypatch.setattr(time, "sleep", lambda _: None)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(RuntimeError, match="status 143"):
            slurm.Task()(replace(job, command=(sys.executable, "-c", script)), needs_gpu=False)
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert job.log.read_text() == "stopped\n"
