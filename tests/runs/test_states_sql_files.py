"""states_sql.py as a user meets it: its commands, its errors and its run directory."""

import io
import re
import resource
import shlex
import shutil
import sys
from contextlib import ExitStack
from dataclasses import fields

import pytest
import torch
import tyro
from support import config, contents, python, rows, same_weights, small, spy
from torch import nn

import states_sql
import states_sql_atari
from cleanrl_style.presets import SMALL_METHODS, small_method
from cleanrl_style.report.result import read_run
from states_sql import Args, RunError, train

CHANGES = {"env_id": "Acrobot-v1", "seed": 2, "total_timesteps": 304, "kappa": 9, "beta_min": 9, "shuffle_beta": True}
CHANGES |= {"counter": "clock", "hash_bits": 3, "learning_rate": 0.1, "gamma": 0.5, "hidden_units": (8,)}
CHANGES |= {"buffer_size": 50, "batch_size": 9, "learning_starts": 50, "train_frequency": 3, "start_e": 0.1}
CHANGES |= {"target_network_frequency": 150, "end_e": 0.9, "exploration_fraction": 0.9, "max_episode_steps": 5}
CHANGES |= {"anneal_lr": not Args.anneal_lr, "env_kwargs": '{"sutton_barto_reward": true}'}
CHANGES |= {"wrappers": ("gymnasium.wrappers:NormalizeObservation",)}


def main(monkeypatch, flags):
    monkeypatch.setattr(sys, "argv", ["script", *shlex.split(flags)])
    states_sql.main()


def test_it_runs_pasted_into_an_empty_folder(tmp_path):
    for source in states_sql.SOURCES:
        shutil.copy(source, tmp_path)
    result = python("states_sql.py", "--total-timesteps", 1100, cwd=tmp_path, check=True)
    (run_dir,) = (tmp_path / "runs").iterdir()
    assert config(run_dir)["finished"] and config(run_dir)["algorithm"] == "states_sql_small"
    assert run_dir.name in result.stdout and re.search(r"return \d+\.\d\d, entropy [01]\.\d\d", result.stderr)


def test_the_help_fits_a_pipe_on_windows(monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", pipe)
    with pytest.raises(SystemExit, match="0"):
        main(monkeypatch, "--help")
    assert b"--env-kwargs" in pipe.buffer.getvalue()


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
        ("--env-id Pendulum-v1", "needs Discrete.*--wrappers"),
        ("--env-id CartPol-v1", "Did you mean"),
        ("--env-id Taxi-v1", "deprecated"),
        ("--env-id nowhere:Env-v0", "No module named 'nowhere'"),
        ("--env-id ALE/Breakout-v5", "for Atari, use states_sql_atari.py"),
        ("--env-id ale_py:PongNoFrameskip-v4", "4096.*for Atari, use states_sql_atari.py"),
        ("--env-id minigrid:MiniGrid-Empty-5x5-v0", "mission.*--wrappers"),
        ("""--env-id CartPole-v1 --env-kwargs '{"slippery": 1}'""", "unexpected keyword argument 'slippery'"),
        ("--env-id CartPole-v1 --wrappers nowhere:Wrapper", "--wrappers nowhere:Wrapper: No module named"),
        ("--env-id CartPole-v1 --wrappers gymnasium.wrappers:Flaten", "--wrappers .*Flaten"),
        ("--env-id CartPole-v1 --wrappers gymnasium.wrappers:TimeLimit", "--wrappers .*missing 1 required"),
        ("--env-id CartPole-v1 --wrappers builtins:print", "is not a gymnasium.Wrapper"),
        ("--env-id CartPole-v1 --wrappers builtins:dict", "is not a gymnasium.Wrapper"),
        ("--wrappers FlattenObservation", "module:Class|pattern"),
        ("--env-kwargs is_slippery=False", "Invalid JSON"),
        ("--env-kwargs [1]", "valid dictionary"),
        ("--gamma 2", "less than or equal to 1"),
        ("--kappa nan", ""),
        ("--learning-starts 1000000", "no update"),
    ],
)
def test_what_cannot_work_gets_one_line(flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=rf"^error: {flags.split()[0]} .*({cause}).*$") as stopped:
        main(monkeypatch, flags)
    assert not list(tmp_path.iterdir()) and ("Atari" in str(stopped.value)) == ("Atari" in cause)


def test_an_unfinished_run_starts_again_and_no_other_is_written_over(tmp_path, monkeypatch):
    run_dir, random_state = tmp_path / "run", torch.get_rng_state()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(states_sql.Run, "finish", None)
        train(small(run_dir))
    for finished in False, True:
        before = contents(run_dir)
        with pytest.raises(RunError, match=r"another experiment: --seed was 1; --kappa was 0\.01$"):
            train(small(run_dir, seed=2, kappa=0.1))
        assert contents(run_dir) == before and config(run_dir)["finished"] == finished
        train(small(run_dir))
    assert contents(run_dir) == before == contents(train(small(tmp_path / "whole")))
    assert torch.equal(torch.get_rng_state(), random_state)

    monkeypatch.setattr(states_sql, "CODE", "edited")
    with pytest.raises(RunError, match="the script's code was"):
        train(small(run_dir))


def test_an_unfinished_run_of_other_code_starts_again(tmp_path, monkeypatch):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(states_sql, "CODE", "before a fault was mended")
        patch.setattr(states_sql.Run, "finish", None)
        train(small(tmp_path / "run"))
    assert contents(train(small(tmp_path / "run"))) == contents(train(small(tmp_path / "whole")))


class Constant(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def pseudo_count(self, obs):
        return torch.full((len(obs),), self.count)

    def update(self, obs):
        pass


def test_a_counter_with_other_settings_is_another_experiment(tmp_path):
    assert train(small(tmp_path), Constant(1.0)) == train(small(tmp_path), Constant(1.0))
    for counter in Constant(1000.0), None:
        with pytest.raises(RunError, match="another experiment: the counter"):
            train(small(tmp_path), counter)


def test_a_hash_of_other_bits_or_with_earlier_counts_is_another_experiment(tmp_path):
    used = states_sql.HashCounter(torch.zeros(1, 4), 2)
    train(small(tmp_path), used)
    for counter in states_sql.HashCounter(torch.zeros(1, 4), 32), used:
        with pytest.raises(RunError, match="another experiment: the counter"):
            train(small(tmp_path), counter)


def test_options_are_one_setting_however_they_are_spelt(tmp_path):
    for options in '{"map_name":"8x8","is_slippery":false}', '{ "is_slippery": false, "map_name": "8x8" }':
        train(small(tmp_path, env_id="FrozenLake-v1", env_kwargs=options))
    assert config(tmp_path)["args"]["env_kwargs"] == '{"is_slippery": false, "map_name": "8x8"}'


def test_the_same_command_works_once_a_full_disk_has_room(tmp_path, monkeypatch):
    flags = f"--total-timesteps 1100 --run-dir {tmp_path}"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(SystemExit, match=r"^error: .*File too large$"), ExitStack() as cleanup:
        cleanup.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
        main(monkeypatch, flags)
    main(monkeypatch, flags)
    assert config(tmp_path)["finished"]


def test_a_metric_of_your_own_gets_a_column(tmp_path, monkeypatch):
    plain = rows(train(small(tmp_path / "plain")) / "metrics.csv")
    spy(
        monkeypatch,
        states_sql.Run,
        "log_update",
        lambda run, step, *_: step > 200 and run.log_metrics(step, {"a,β": 7}),
    )
    logged = rows(train(small(tmp_path / "mine")) / "metrics.csv")
    assert logged == [*plain[:-1], {"global_step": 300, "a,β": 7}, plain[-1]]
    assert read_run(tmp_path / "mine").metrics["a,β"].max() == 7


def test_the_temperature_is_logged_as_on_atari(tmp_path, monkeypatch):
    seen = spy(monkeypatch, states_sql.Run, "log_update", lambda *arguments: arguments[-2:])
    logged = rows(train(small(tmp_path, kappa=0.3)) / "metrics.csv")[-1]
    expected = {name: value.item() for name, value in states_sql_atari.temperature_metrics(*seen[-1]).items()}
    assert {name: logged[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_the_config_holds_the_totals_of_the_episodes(tmp_path):
    episodes, stored = rows(train(small(tmp_path)) / "episodes.csv"), config(tmp_path)
    assert (stored["format_version"], stored["defaults_version"], stored["games"]) == (3, 3, len(episodes))
    assert stored["total_return"] == sum(row["episodic_length"] for row in episodes) == episodes[-1]["global_step"]
    assert stored["step_weighted_return"] == sum(row["global_step"] * row["episodic_return"] for row in episodes)


@pytest.mark.parametrize("name", ["metrics.csv", "config.json"])
def test_a_users_own_file_is_left_alone(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(RunError, match="--run-dir"):
        train(small(tmp_path))
    assert contents(tmp_path) == {name: b"mine"}


def test_the_report_takes_a_short_run_as_whole(tmp_path):
    assert len(read_run(train(small(tmp_path, total_timesteps=350))).metrics.dropna()) == 3


def test_a_run_in_which_no_episode_ended_has_a_log_with_no_rows(tmp_path):
    train(small(tmp_path, env_id="MountainCar-v0", total_timesteps=150))
    assert rows(tmp_path / "episodes.csv") == [] and config(tmp_path)["games"] == 0
    with pytest.raises(ValueError, match=r"no (game|episode) that ended"):
        read_run(tmp_path)
