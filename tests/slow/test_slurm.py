"""The sweep on a real Slurm. `make test-slurm` starts one."""

import re
import subprocess
import sys
import time

import pytest
from support import ROOT, python, same_weights, tiny_flags

import rainbow_atari

pytestmark = pytest.mark.slurm
LONG = {"total_timesteps": 9_000, "checkpoint_frequency": 500}


def sweep_words(runs_dir, *words, **changes):
    own = ["--games", "pong", "--methods", "rainbow", "--seeds", "1", "--runs-dir", str(runs_dir), *map(str, words)]
    return ["-m", "cleanrl_style.sweep", *own, "--", *tiny_flags(rainbow_atari, **changes)]


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


def test_more_runs_than_fit_in_one_array_all_run_and_a_failure_is_listed(tmp_path):
    words = sweep_words(tmp_path / "my runs", "--slurm", "--cpus", 1, "--vary", "learning-rate=1e20,1e-4,1e-3")
    result = python(*words, cwd=ROOT)
    assert result.returncode == 1 and "2 of 3 run(s) have finished" in result.stdout
    assert re.search(r"FAILED, see .*log.txt: error: the loss is not finite", result.stdout)
    assert "Submitted 1 job(s)" in python(*words, cwd=ROOT).stdout


def test_a_partition_that_does_not_exist_is_named(tmp_path):
    result = python(*sweep_words(tmp_path, "--slurm", "--partition", "$(touch ran)"), cwd=ROOT)
    assert re.match(r"error: Slurm refused the jobs: .*partition", result.stderr.splitlines()[-1])
    assert "Traceback" not in result.stderr
    assert not (ROOT / "ran").exists()


def test_a_job_resumes_after_preemption_and_after_its_time_limit(tmp_path):
    options = "--slurm", "--partition", "main", "--account", "lab", "--time", "1:30:00", "--mem", "1500M", "--cpus", 1
    command = [sys.executable, *sweep_words(tmp_path / "cluster", *options, **LONG)]
    with subprocess.Popen(command, cwd=ROOT) as first:
        run_dir = wait_for(lambda: next(tmp_path.rglob("checkpoint.pt"), None)).parent
        first.terminate()  # the job goes on, and the next sweep waits for it
    job = (run_dir / "slurm_job.txt").read_text()
    asked = {"Partition=main", "Account=lab", "TimeLimit=01:30:00", "MinMemoryNode=1500M"}
    assert asked <= set(slurm("scontrol", "show", "job", job).split())

    def starts():
        return [int(step) for step in re.findall(r"Training on cpu from step (\d+)", (run_dir / "log.txt").read_text())]

    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as second:
        slurm("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=sleep 1")
        wait_for(lambda: len(starts()) == 2)
        slurm("scancel", "--signal=USR2", job)  # what Slurm sends shortly before the time limit
        assert "Submitted 0 job(s); 1 were queued already" in second.stdout.read()
    assert second.returncode == 0 and len(starts()) == 3 and starts()[0] == 0 < starts()[1] <= starts()[2]

    python(*sweep_words(tmp_path / "here", **LONG), cwd=ROOT, check=True)
    assert same_weights(run_dir, next((tmp_path / "here").rglob("model.pt")).parent)
