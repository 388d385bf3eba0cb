"""The scripts as a user meets them: files to read, copy and run."""

import io
import os
import pty
import re
import shutil
import subprocess
import sys
import termios
from dataclasses import asdict, fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import SCRIPTS, config, python, rows, run_main, stop_at, tiny, tiny_flags

import rainbow_atari
import sql_atari
import states_sql_atari
from cleanrl_style.report.result import read_run


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_defaults_are_the_thesiss(script):
    expected = {"total_timesteps": 500_000, "gamma": 0.99, "learning_rate": 6.25e-5, "buffer_size": 1_000_000}
    expected |= {"batch_size": 32, "noise_std": 0.5, "n_atoms": 51, "v_min": -10, "v_max": 10, "strides": (4, 2, 1)}
    expected |= {"train_frequency": 4, "channels": (32, 32, 64), "kernels": (8, 4, 3), "hidden_units": 512}
    expected |= {"n_step": 4 if script is rainbow_atari else 1, "max_episode_frames": 108_000}
    expected |= {"kappa": 0.01, "beta_min": 1e-7, "density_size": 42} if script is states_sql_atari else {}
    assert expected.items() <= asdict(script.Args()).items()


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_runs_alone_in_an_empty_folder(script, tmp_path):
    for source in script.SOURCES:
        shutil.copy(source, tmp_path)
    name = Path(script.__file__).name
    result = python(name, *tiny_flags(script, exp_name="../my try", total_timesteps=400, env_id="Pong"), cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    (run_dir,) = (tmp_path / "runs").iterdir()
    games = [game["episodic_return"] for game in rows(run_dir / "episodes.csv") if game["global_step"] > 360]
    *_, progress, score, place = result.stdout.splitlines()
    assert re.search(r"400/400 \[.*<.*step/s, return ", progress) and result.stdout.count("step/s") < 5
    assert score.startswith(f"Score: {np.mean(games):.2f}") and place.endswith(f"runs/{run_dir.name}")
    saved = config(run_dir)
    assert (saved["finished"], saved["algorithm"], saved["script"]) == (True, script.ALGORITHM, name)
    assert list(saved["args"]) == [field.name for field in fields(script.Args)]
    assert [row["global_step"] for row in rows(run_dir / "metrics.csv")] == [100, 200, 300, 400]


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_is_text_in_a_pipe_that_has_no_greek_letters(script, monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", pipe)
    with pytest.raises(SystemExit, match="0"):
        run_main(script, monkeypatch, "--help")
    pipe.flush()
    assert "--adam-eps" in pipe.buffer.getvalue().decode("cp1252")


def test_a_terminal_gets_a_bar(tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    command = [sys.executable, sql_atari.__file__, *tiny_flags(sql_atari, run_dir=tmp_path)]
    subprocess.run(command, stdout=terminal, stderr=terminal, check=True)
    assert re.search(r"\r100%\|.*120/120 .*step/s, return ", os.read(screen, 100_000).decode())


BAD_FLAGS = """
    --gamma 1.1 | --gamma nan | --learning-rate 0 | --learning-rate inf | --seed -1 | --total-timesteps 0 | --n-step 0
    --batch-size 0 | --train-frequency 0 | --target-network-frequency 0 | --checkpoint-frequency -5 | --n-atoms 1
    --v-min 10 | --v-max nan | --noise-std -1 | --prioritized-replay-alpha -1 | --prioritized-replay-beta 2
    --start-e 0.5 | --end-e 2 --no-noisy | --exploration-fraction nan --no-noisy
    --learning-starts 500000 | --total-timesteps 43 | --learning-starts 3 --n-step 5 | --repeat-action-probability 1
    --buffer-size 20 --n-step 30 | --channels 32 64 | --channels 0 | --strides 0 | --kernels 85
    --strides 20 20 --kernels 8 5 --channels 4 4 | --channels --kernels --strides
    --hidden-units 0 | --max-episode-frames 30
    --buffer-size 900000000000 --total-timesteps 900000000000 | --seed 99999999999999999999999 | --env-id CartPole-v1
    --hidden-units 16000 --strides 1 --channels 16000 | --adam-eps 0 | --pixel-scale 0 | --pixel-scale nan
"""
BAD_SQL = "--beta 0 | --beta 1e39 | --kappa 0 --schedule linear | --kappa 1 | --beta 1 --schedule linear"
BAD_STATES = """--kappa -1 | --kappa nan | --beta-min 0 | --density-size 0 | --density-size 85 | --density-levels 1
    --density-levels 200 | --total-timesteps 300000000 --batch-size 32"""


@pytest.mark.parametrize(
    "script, flags",
    [
        (script, flags.strip())
        for script, table in ((rainbow_atari, BAD_FLAGS), (sql_atari, BAD_SQL), (states_sql_atari, BAD_STATES))
        for flags in re.split(r"[|\n]", table.strip())
    ],
)
def test_a_value_that_cannot_work_is_refused_in_one_line(script, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=rf"^error: .*{flags.split()[0]}\b.*$"):
        run_main(script, monkeypatch, *tiny_flags(script), *flags.split())  # tiny, in case a rule is lost
    assert not list(tmp_path.iterdir())


def test_numbers_may_be_given_as_people_type_them_in_python(tmp_path):
    args = tiny(sql_atari, total_timesteps=4.8e1, seed=np.int64(3), channels=[4], beta=np.float32(2))
    saved = config(sql_atari.train(replace(args, run_dir=tmp_path)))["args"]
    assert repr([saved[name] for name in ("total_timesteps", "seed", "channels", "beta")]) == "[48, 3, [4], 2.0]"


def test_a_run_dir_that_is_a_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(SystemExit, match=r"^error: .*File exists.*notes'$"):
        run_main(sql_atari, monkeypatch, *tiny_flags(sql_atari, run_dir=tmp_path / "notes"))
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize("error, text", [(torch.OutOfMemoryError, "CUDA out of memory."), (MemoryError, "")])
@pytest.mark.parametrize("owner, step", [(torch, "load"), (torch.optim.Adam, "load_state_dict"), (torch, "save")])
def test_lack_of_memory_is_named_and_the_checkpoint_never_blamed(error, text, owner, step, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise error(text)

    stop_at(sql_atari, tiny(sql_atari, tmp_path, checkpoint_frequency=30), 50)
    before = (tmp_path / "checkpoint.pt").read_bytes()
    monkeypatch.setattr(owner, step, fail)
    with pytest.raises(SystemExit, match=r"^error: out of memory\. Lower --buffer-size"):
        run_main(sql_atari, monkeypatch, *tiny_flags(sql_atari, run_dir=tmp_path, checkpoint_frequency=30))
    assert (tmp_path / "checkpoint.pt").read_bytes() == before and not list(tmp_path.glob("*.partial"))


def test_a_fault_in_the_code_keeps_its_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr(sql_atari, "mellowmax", lambda q, _: q[99])
    with pytest.raises(IndexError):
        run_main(sql_atari, monkeypatch, *tiny_flags(sql_atari, run_dir=tmp_path))


def test_a_compiler_that_fails_gets_one_line(tmp_path, monkeypatch):
    def broken(*_):
        raise OSError("no C++ compiler")

    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_with(function, backend=broken))
    with pytest.raises(SystemExit, match=r"^error: --compile failed.*no C\+\+ compiler$"):
        run_main(sql_atari, monkeypatch, *tiny_flags(sql_atari, run_dir=tmp_path, compile=True))


def test_a_metric_of_your_own_gets_its_own_column_across_a_resume(tmp_path, monkeypatch):
    def log_game(run, step, *rest, **more):
        original(run, step, *rest, **more)
        run.log_metrics(step, {"mine": 2 * step})

    original, args = sql_atari.Run.log_game, tiny(sql_atari, tmp_path, checkpoint_frequency=30)
    monkeypatch.setattr(sql_atari.Run, "log_game", log_game)
    stop_at(sql_atari, args, 110)
    logged = rows(sql_atari.train(args) / "metrics.csv")
    ends = [game["global_step"] for game in rows(tmp_path / "episodes.csv")]
    assert [row for row in logged if "mine" in row] == [{"global_step": end, "mine": 2 * end} for end in ends]
    assert [row["global_step"] for row in logged if "losses/td_loss" in row] == [100, 120]
    assert read_run(tmp_path).metrics["mine"].dropna().tolist() == [2 * end for end in ends]
