"""The chain walk's flags, files and tracking."""

import io
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import read_csv, read_wandb_records, wandb_values

import tabular_chainwalk as chainwalk
from tabular_chainwalk import Args, train

TINY = Args(chain_lengths=(3,), runs=4, episodes=12, betas=(10,), kappas=(0.1,))
TINY_FLAGS = ["--chain-lengths", "3", "--runs", "4", "--episodes", "12"]


def test_the_smallest_study_with_the_horizon_ending(tmp_path):
    train(Args(chain_lengths=(1,), runs=2, episodes=1, betas=(), kappas=(), ending="horizon", out_dir=tmp_path))
    assert [float(row["mean_return"]) for row in read_csv(tmp_path / "summary.csv")] == pytest.approx([0.45, 0.45])
    assert (tmp_path / "diagnostics.png").exists() and not (tmp_path / "value_error.csv").exists()


def test_earlier_results_are_replaced_only_by_the_same_study(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    args = replace(TINY, out_dir=Path("~/my study"), ending="horizon")
    train(args)
    before = {path: path.read_bytes() for path in (tmp_path / "my study").iterdir()}
    train(args)
    with pytest.raises(chainwalk.StudyError, match=r"--out-dir .* holds results of other flags"):
        train(replace(args, seed=2))
    assert {path: path.read_bytes() for path in (tmp_path / "my study").iterdir()} == before


@pytest.mark.parametrize(
    "flags",
    [
        "--chain-lengths",
        "--chain-lengths 3 0",
        "--runs 1",
        "--episodes 0",
        "--betas 10 0",
        "--betas inf",
        "--kappas -1",
        "--kappa nan",
        "--kappa 1e308",
        "--runs 10000000000000000000",
        "--beta-min 0",
        "--gamma 1.1",
        "--learning-rate 0",
        "--epsilon -0.1",
        "--reward-noise -1",
        "--seed -1",
        "--out-dir summary.csv",
        "--out-dir .",
    ],
)
def test_impossible_values_are_refused_in_one_line(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("summary.csv").write_text("mine")
    monkeypatch.setattr(sys, "argv", ["tabular_chainwalk.py", *flags.split()])
    with pytest.raises(SystemExit, match=rf"^error: {flags.split()[0]} [^\n]+$"):
        chainwalk.main()
    assert os.listdir() == ["summary.csv"] and Path("summary.csv").read_text() == "mine"


def test_help_can_go_into_a_pipe_that_has_no_greek_letters(monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", pipe)
    monkeypatch.setattr(sys, "argv", ["tabular_chainwalk.py", "--help"])
    with pytest.raises(SystemExit, match=r"^0$"):
        chainwalk.main()
    assert "the discount factor" in pipe.buffer.getvalue().decode("cp1252")


def run_tracked(directory, **variables):
    """Run the script with --track, as a user with an empty home directory."""
    env = {"PATH": os.environ["PATH"], "HOME": str(directory), "WANDB_ERROR_REPORTING": "false", **variables}
    command = [sys.executable, chainwalk.__file__, *TINY_FLAGS, "--track", "--wandb-project-name", "chains"]
    return subprocess.run(command, cwd=directory, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def test_track_logs_the_study(tmp_path):
    result = run_tracked(tmp_path, WANDB_MODE="offline")
    assert result.returncode == 0, result.stderr
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(read_wandb_records(path))
    run = next(record.run for record in records if record.HasField("run"))
    assert run.project == "chains" and wandb_values(run.config.update)["episodes"] == 12
    history = [wandb_values(record.history.item) for record in records if record.HasField("history")]
    logged = {row["episode"]: row for row in history if "chain_3/states_sql/expected_return" in row}
    for row in read_csv(tmp_path / "chainwalk/learning_curves.csv"):
        assert logged[int(row["episode"])][f"chain_3/{row['method']}/expected_return"] == float(row["mean_return"])
    summary = wandb_values(item for record in records for item in record.summary.update)
    for row in read_csv(tmp_path / "chainwalk/summary.csv"):
        assert summary[f"chain_3/{row['method']}/mean_return"] == float(row["mean_return"])
    assert len(list(path.parent.glob("files/media/images/*.png"))) == 2


def test_track_without_a_login_says_what_to_do_before_the_study(tmp_path):
    result = run_tracked(tmp_path)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()  # so no progress bar either
    assert "--track" in line and "wandb login" in line and "WANDB_MODE=offline" in line
