"""states_sql.py as a user meets it: its commands, its errors and its run directory."""

import re
import shlex
import shutil
import sys
from dataclasses import fields

import pytest
import torch
import tyro
from support import config, contents, python, same_weights, small

import states_sql
from cleanrl_style.presets import SMALL_METHODS, small_method
from cleanrl_style.report.loading import read_run
from states_sql import Args, RunError, train

CHANGES = {"env_id": "Acrobot-v1", "seed": 2, "total_timesteps": 304, "kappa": 9, "beta_min": 9, "shuffle_beta": True}
CHANGES |= {"counter": "clock", "hash_bits": 3, "learning_rate": 0.1, "gamma": 0.5, "hidden_units": (8,)}
CHANGES |= {"buffer_size": 50, "batch_size": 9, "learning_starts": 50, "train_frequency": 3, "start_e": 0.1}
CHANGES |= {"target_network_frequency": 150, "end_e": 0.9, "exploration_fraction": 0.9, "max_episode_steps": 5}
CHANGES |= {"anneal_lr": True}


def test_it_runs_pasted_into_an_empty_folder(tmp_path):
    for source in states_sql.SOURCES:
        shutil.copy(source, tmp_path)
    result = python("states_sql.py", "--total-timesteps", 1100, cwd=tmp_path, check=True)
    (run_dir,) = (tmp_path / "runs").iterdir()
    assert config(run_dir)["finished"] and config(run_dir)["algorithm"] == "states_sql_small"
    assert "game(s) averaged" in result.stdout


def test_the_docstrings_commands_are_the_five_methods():
    commands = [
        shlex.split(line, comments=True) for line in re.findall(r"python states_sql.py (.*)", states_sql.__doc__)
    ]
    assert {small_method(vars(tyro.cli(Args, args=words))) for words in commands} == SMALL_METHODS.keys()


def test_every_setting_changes_the_run(tmp_path):
    plain = train(small(tmp_path / "plain"))
    names = [field.name for field in fields(Args) if field.name not in states_sql.NOT_SETTINGS]
    assert [name for name in names if same_weights(plain, train(small(tmp_path / name, **{name: CHANGES[name]})))] == []


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--env-id Pendulum-v1", "needs Discrete"),
        ("--env-id CartPol-v1", "Did you mean"),
        ("--env-id nowhere:Env-v0", "nowhere"),
        ("--env-id ALE/Breakout-v5", "states_sql_atari.py"),
        ("--gamma 2", "less than or equal to 1"),
        ("--kappa nan", ""),
        ("--learning-starts 100000", "no update"),
    ],
)
def test_what_cannot_work_gets_one_line(flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["script", *flags.split()])
    with pytest.raises(SystemExit, match=rf"^error: {flags.split()[0]} .*{cause}.*$"):
        states_sql.main()
    assert not list(tmp_path.iterdir())


def test_an_unfinished_run_starts_again_and_no_other_is_written_over(tmp_path, monkeypatch):
    run_dir, random_state = tmp_path / "run", torch.get_rng_state()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(states_sql.Run, "finish", None)
        train(small(run_dir))
    for finished in False, True:
        before = contents(run_dir)
        with pytest.raises(RunError, match="other flags or code"):
            train(small(run_dir, seed=2))
        assert contents(run_dir) == before and config(run_dir)["finished"] == finished
        train(small(run_dir))
    assert contents(run_dir) == before == contents(train(small(tmp_path / "whole")))
    assert torch.equal(torch.get_rng_state(), random_state)

    (run_dir / "model.pt").write_bytes(b"")
    with pytest.raises(RunError, match=r"model\.pt is damaged"):
        train(small(run_dir))
    monkeypatch.setattr(states_sql, "CODE", "edited")
    with pytest.raises(RunError, match="other flags or code"):
        train(small(tmp_path / "whole"))


@pytest.mark.parametrize("name", ["metrics.csv", "config.json"])
def test_a_users_own_file_is_left_alone(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(RunError, match="--run-dir"):
        train(small(tmp_path))
    assert contents(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize("env_id, total", [("CartPole-v1", 350), ("MountainCar-v0", 150)])
def test_the_report_takes_a_short_run_as_whole(env_id, total, tmp_path):
    result = read_run(train(small(tmp_path, env_id=env_id, total_timesteps=total)))
    assert result == "with no game that ended" if total == 150 else len(result.metrics.dropna()) == 3


def test_a_task_of_your_own_is_found_in_the_current_folder(tmp_path, monkeypatch):
    entry = "gymnasium.envs.classic_control:CartPoleEnv"
    (tmp_path / "my_task.py").write_text(f"import gymnasium\ngymnasium.register('MyTask-v0', {entry!r})")
    monkeypatch.chdir(tmp_path)
    flags = "--env-id my_task:MyTask-v0 --total-timesteps 1100 --run-dir run"
    monkeypatch.setattr(sys, "argv", ["script", *flags.split()])
    states_sql.main()
    assert read_run(tmp_path / "run").game == "my_task:MyTask-v0"
