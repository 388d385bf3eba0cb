import sys

import pytest
from PIL import Image
from support import config, contents, rows, tiny_flags

import states_sql_atari
from cleanrl_style import quickstart, video
from cleanrl_style.errors import CommandError
from cleanrl_style.presets import PRESETS


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    def run(**changes):
        flags = tiny_flags(states_sql_atari, run_dir=tmp_path, **changes)
        monkeypatch.setattr(sys, "argv", ["quickstart", *flags])
        monkeypatch.setattr(video, "CLIP_SECONDS", 1)
        quickstart.main()
        return capsys.readouterr().out.splitlines()[-1]

    return run


def test_it_ends_with_the_last_episodes_a_curve_and_a_clip(command, tmp_path):
    last_line = command(env_id="Asterix", total_timesteps=1000, learning_starts=990, max_episode_frames=240)
    returns = [game["episodic_return"] for game in rows(tmp_path / "episodes.csv")]
    assert len(returns) > 15 and sum(returns) > 0
    assert last_line.endswith(f"last 15 episode(s) averaged {sum(returns[-15:]) / 15:.1f}.")  # they were cut short
    assert config(tmp_path)["args"]["n_step"] == PRESETS["states_sql_quick"][1]["n_step"]
    with Image.open(tmp_path / "play.gif") as clip, Image.open(tmp_path / "learning_curve.png") as curve:
        assert clip.n_frames > 1 and curve.width > 500
    before = contents(tmp_path)
    assert command(env_id="Asterix", total_timesteps=1000, learning_starts=990, max_episode_frames=240) == last_line
    assert contents(tmp_path) == before


def test_whole_episodes_are_set_against_random_play(command):
    last_line = command(total_timesteps=400, learning_starts=390, max_episode_frames=108_000)
    assert last_line.endswith("Random play gets 1.7, and a human 30.5.")


def test_a_game_with_no_baseline_and_a_run_with_no_game(command, tmp_path):
    assert command(env_id="Tetris", total_timesteps=700, learning_starts=690, max_episode_frames=108_000).endswith(
        "averaged 0.0."
    )
    for path in tmp_path.iterdir():
        path.unlink()
    assert "play.gif" in command(env_id="Freeway", max_episode_frames=108_000)


def test_a_bad_flag_is_the_commands_error(command):
    with pytest.raises(CommandError, match="--gamma"):
        command(gamma=2)
