import itertools
import json
import re
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageSequence
from support import SCRIPTS, config, contents, edited_copy, rows, same_weights, small, stop_at, tiny, weights

import rainbow_atari
import states_sql
from cleanrl_style import agents
from cleanrl_style.errors import CommandError
from cleanrl_style.evaluate import Args, describe, evaluate
from cleanrl_style.playing import Step, value_errors
from cleanrl_style.report.result import read_run
from cleanrl_style.runs import load_script
from cleanrl_style.temperature import __main__ as temperature
from cleanrl_style.video import write_video


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return rainbow_atari.train(tiny(rainbow_atari, tmp_path_factory.mktemp("run"), total_timesteps=44))


@pytest.fixture
def run_dir(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "run"))


@pytest.mark.parametrize("script", SCRIPTS)
def test_any_agent_plays(script, tmp_path, capsys):
    script.train(tiny(script, tmp_path, env_id="Seaquest", total_timesteps=44))
    returns = evaluate(Args(tmp_path, episodes=2))
    assert [row["episodic_return"] for row in rows(tmp_path / "evaluation.csv")] == returns and len(returns) == 2
    assert "warning" not in capsys.readouterr().err


def settings(run_dir):
    return json.loads((run_dir / "evaluation.json").read_text())


@pytest.mark.parametrize("env_id", ["CartPole-v1", "MinAtar/Breakout-v1"])
def test_an_agent_of_another_task_plays(env_id, tmp_path):
    states_sql.train(small(tmp_path, env_id=env_id))
    video = tmp_path / "clip.gif" if "MinAtar" in env_id else None
    returns = evaluate(Args(tmp_path, episodes=3, video=video))
    (found,) = read_run(tmp_path).evaluations.values()
    assert (found.score, found.games) == (np.mean(returns), 3)
    assert not video or Image.open(video).size == (320, 320)


def test_a_policy_that_never_fires_stops_at_the_frame_limit_and_the_cut_is_shown(tmp_path, monkeypatch, capsys):
    run_dir = rainbow_atari.train(tiny(rainbow_atari, tmp_path, total_timesteps=44, fire=False))
    monkeypatch.setattr(agents.AtariAgent, "q", lambda *_: np.zeros(4))
    assert evaluate(Args(run_dir, episodes=1, epsilon=0, max_episode_frames=2000)) == [0]
    assert 492 <= rows(run_dir / "evaluation.csv")[0]["episodic_length"] <= 500
    output = capsys.readouterr().out
    assert "The time limit cut 1 episode(s)" in output and "Human-normalised: none" in output
    assert {"epsilon": 0, "max_episode_frames": 2000}.items() <= settings(run_dir).items()


def test_games_are_whole_unclipped_and_seeded(tmp_path):
    def play(seed):
        evaluate(Args(tmp_path, 1, epsilon=1, seed=seed, max_episode_frames=108_000))
        return rows(tmp_path / "evaluation.csv")[0]

    rainbow_atari.train(tiny(rainbow_atari, tmp_path, env_id="Asterix", total_timesteps=44))
    first, again, other = map(play, (1, 1, 2))
    assert first == again != other and first["episodic_return"] >= 50 and first["episodic_length"] > 200


def summary(returns, task="breakout"):
    return describe(pd.DataFrame({"episodic_return": returns, "episodic_length": 9, "cut": 0, "q_bias": 0.5}), task)


def test_the_summary_by_hand():
    text = summary([10, 20, 30])  # the standard error is 10/√3, and t(0.975, 2) is 4.303
    assert "20.00 (95% interval -4.84 to 44.84)" in text and "Human-normalised: 0.635" in text and "+0.500" in text
    assert "Human" not in summary([1], "tetris") and "no interval" in summary([1, 1])


@pytest.mark.parametrize("episodes, margin", [(30, 0.17), (1000, 0.03)])
def test_equal_outcomes_of_independent_episodes_are_evidence(episodes, margin, own_task, tmp_path, capsys):
    states_sql.train(small(tmp_path / "run", env_id="mine:Coin-v0"))
    evaluate(Args(tmp_path / "run", episodes))
    low, high = map(float, re.search(r"interval (\S+) to (\S+)\)", capsys.readouterr().out).groups())
    assert low < 0.7 < high and (high - low) / 2 == pytest.approx(margin, rel=0.2)


def test_a_task_is_played_with_its_options_and_wrappers_and_a_change_to_its_source_is_recorded(own_task, capsys):
    task = {"env_id": "mine:Corridor-v0", "env_kwargs": '{"prize": 100}', "wrappers": ("mine:Tax",)}
    run_dir = states_sql.train(small("run", **task))
    evaluate(Args(run_dir, episodes=10, epsilon=1))
    played = rows(run_dir / "evaluation.csv")
    assert {row["episodic_return"] + row["episodic_length"] / 4 for row in played} == {0, 100}
    assert "other_code" not in settings(run_dir) and "warning" not in capsys.readouterr().err
    own_task.write_text(own_task.read_text().replace("0.25", "0.5"))
    evaluate(Args(run_dir, episodes=1))
    assert settings(run_dir)["other_code"] and "source" in capsys.readouterr().err


def test_the_score_is_the_one_that_training_logged(own_task):
    wrappers = "gymnasium.wrappers:RecordEpisodeStatistics", "mine:Tax"
    run_dir = states_sql.train(small("run", env_id="mine:Corridor-v0", wrappers=wrappers, end_e=1))
    logged = {row["episodic_return"] for row in rows(run_dir / "episodes.csv")}
    assert set(evaluate(Args(run_dir, episodes=10, epsilon=1))) == logged == {0, 1}


def test_the_seed_reaches_a_task_that_draws_from_numpys_own_generator(own_task):
    def play(seed):
        evaluate(Args(run_dir, episodes=10, epsilon=1, seed=seed))
        return rows(run_dir / "evaluation.csv")

    run_dir = states_sql.train(small("run", env_id="mine:Corridor-v0", env_kwargs='{"random_start": true}'))
    first, before = play(1), np.random.seed(5) or np.random.get_state()[1].tolist()
    assert first == play(1) != play(2) and np.random.get_state()[1].tolist() == before


def test_a_video_has_the_tasks_own_rate_and_starts_at_the_reset(own_task, monkeypatch):
    run_dir = states_sql.train(small("run", env_id="mine:Corridor-v0"))
    monkeypatch.setattr(agents.GymAgent, "choose", lambda *_: 1)
    for name in "clip.webm", "clip.gif":
        evaluate(Args(run_dir, episodes=1, video=Path(name)))
    video = cv2.VideoCapture("clip.webm")
    cells = [round(frame.mean() / 40) for _ in range(9) if (frame := video.read()[1]) is not None]
    assert cells == [0, 1, 2, 3, 4, 5] and video.get(cv2.CAP_PROP_FPS) == 4
    with Image.open("clip.gif") as gif:
        assert [frame.info["duration"] for frame in ImageSequence.Iterator(gif)] == [250] * 6


@pytest.mark.parametrize("rate", [15, 50, 125])
def test_a_gif_holds_30_seconds_at_any_rate(rate, tmp_path):
    write_video((np.full((2, 2, 3), n % 251, np.uint8) for n in itertools.count()), tmp_path / "clip.gif", rate)
    with Image.open(tmp_path / "clip.gif") as gif:
        durations = [frame.info["duration"] for frame in ImageSequence.Iterator(gif)]
    assert sum(durations) == 30_000 and min(durations) >= 20


@pytest.mark.parametrize(
    "terminated, kind, returns", [(True, agents.AtariAgent, [1.5, 1, -0.5, -1]), (False, agents.GymAgent, [6, 2, 1, 2])]
)
def test_the_bias_uses_the_rewards_and_endings_of_training(terminated, kind, returns):
    game = [
        Step(None, np.array([7.0, 3.0]), 1, reward, life_lost=t == 1, terminated=terminated and t == 3, next_value=8)
        for t, reward in enumerate([5, 2, 0, -2])
    ]
    np.testing.assert_allclose(value_errors(game, 0.5, kind.trained_reward), 3 - np.array(returns))


@pytest.mark.parametrize("name", ["a b/clip.webm", "clip.MP4", "clip.gif"])
def test_the_video_holds_the_first_game(name, run_dir):
    evaluate(Args(run_dir, episodes=2, epsilon=1, video=run_dir / name))
    if name.endswith("gif"):
        with Image.open(run_dir / name) as gif:
            assert gif.size == (320, 420) and gif.n_frames > 10
        return
    video = cv2.VideoCapture(str(run_dir / name))
    frames = [frame for _ in range(100) if (frame := video.read()[1]) is not None]
    assert len(frames) == rows(run_dir / "evaluation.csv")[0]["episodic_length"] + 1
    assert frames[0].shape == (420, 320, 3) and video.get(cv2.CAP_PROP_FPS) == 15
    blue, _, red = frames[0][120, 160]  # the top row of bricks
    assert red > 150 > blue


def test_no_earlier_evaluation_or_video_is_lost_and_the_report_takes_the_fullest(run_dir):
    evaluate(Args(run_dir, episodes=3))
    three = (run_dir / "evaluation.csv").read_bytes()
    (run_dir / "keep.gif").write_text("mine")
    with pytest.raises(CommandError, match=r"keep\.gif exists"):
        evaluate(Args(run_dir, episodes=1, video=run_dir / "keep.gif"))
    evaluate(Args(run_dir, episodes=1))
    evaluate(Args(run_dir, episodes=2, epsilon=0.5))
    assert (run_dir / "evaluation.1.csv").read_bytes() == three and (run_dir / "keep.gif").read_text() == "mine"
    found = {protocol: each.games for protocol, each in read_run(run_dir).evaluations.items()}
    assert found == {"epsilon=0.001": 3, "epsilon=0.5": 2}


def test_an_evaluation_with_an_added_row_or_of_another_model_is_named(run_dir):
    evaluate(Args(run_dir, episodes=1))
    path = run_dir / "evaluation.csv"
    path.write_text(path.read_text() + "0,9,0,0\n")
    with pytest.raises(CommandError, match=r"evaluation\.csv has 2 \w+, and 1 were played"):
        read_run(run_dir)
    (run_dir / "evaluation.json").write_text(json.dumps(settings(run_dir) | {"checksums": {"model.pt": 1}}))
    with pytest.raises(CommandError, match="another run's model"):
        read_run(run_dir)


def test_a_live_run_plays_from_its_checkpoint_and_is_not_disturbed(tmp_path, capsys):
    live, whole = (tiny(rainbow_atari, tmp_path / name, checkpoint_frequency=50) for name in ("live", "whole"))
    stop_at(rainbow_atari, live, 100)
    before, checkpoint = contents(tmp_path / "live"), torch.load(tmp_path / "live/checkpoint.pt")
    evaluate(Args(tmp_path / "live", episodes=1))
    assert f"checkpoint is from step {checkpoint['step']} of 120" in capsys.readouterr().out
    after = contents(tmp_path / "live")
    assert before.items() <= after.items() and f"checkpoint_{checkpoint['step']}_evaluation.csv" in after
    assert same_weights(rainbow_atari.train(live), rainbow_atari.train(whole))
    assert read_run(tmp_path / "live").evaluations == {}


def test_an_edited_copy_with_our_file_name_gets_a_warning_and_with_script_its_own_network(tmp_path, capsys):
    path = edited_copy(rainbow_atari, tmp_path / "mine/rainbow_atari.py")
    run_dir = load_script(path).train(tiny(load_script(path), tmp_path / "run", total_timesteps=44))
    assert isinstance(agents.load(run_dir, path).network.advantage[1], torch.nn.ELU) and not capsys.readouterr().err
    evaluate(Args(run_dir, episodes=1))
    assert "--script" in capsys.readouterr().err and settings(run_dir)["other_code"]


@pytest.mark.parametrize(
    "changes", [{"episodes": 0}, {"epsilon": float("nan")}, {"seed": -1}, {"video": "a.avi"}, {"max_episode_frames": 0}]
)
def test_bad_flags_are_named(changes, tmp_path):
    with pytest.raises(CommandError, match=rainbow_atari.flag(*changes)):
        evaluate(Args(tmp_path, **changes))


def test_runs_without_a_usable_model_are_named(run_dir, tmp_path):
    with pytest.raises(CommandError, match=r"config\.json is missing"):
        evaluate(Args(tmp_path))
    stop_at(rainbow_atari, tiny(rainbow_atari, tmp_path), 5)
    with pytest.raises(CommandError, match="has no checkpoint"):
        evaluate(Args(tmp_path))
    torch.save({name: 2 * value for name, value in weights(run_dir).items()}, run_dir / "model.pt")
    with pytest.raises(CommandError, match=r"model\.pt is not the file that this run wrote"):
        evaluate(Args(run_dir))


def test_a_read_only_run_gets_the_true_cause_before_any_game(run_dir, monkeypatch):
    def refuse(**_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # root may write anywhere
    monkeypatch.setattr(agents, "load", None)
    with pytest.raises(CommandError, match="Permission denied"):
        evaluate(Args(run_dir))


@pytest.mark.parametrize("changes", [{"format_version": 1}, {"format_version": 2, "finished": False}])
def test_a_run_of_an_earlier_format_gets_the_upgrade_command(changes, run_dir):
    run_dir = run_dir.rename(run_dir.with_name("my run"))
    (run_dir / "config.json").write_text(json.dumps(config(run_dir) | changes))
    for command in lambda: evaluate(Args(run_dir)), lambda: temperature.temperature(temperature.Args(run_dir)):
        with pytest.raises(CommandError, match=rf"^.*: python -m cleanrl_style\.upgrade '{run_dir}'$"):
            command()
