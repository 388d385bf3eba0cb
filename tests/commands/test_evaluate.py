import sys
from pathlib import Path

import cv2
import pytest
import torch
from PIL import Image
from support import SCRIPTS, rows, stop_at, tiny, weights

import rainbow_atari
from cleanrl_style.evaluate import Args, describe, evaluate, load_agent
from cleanrl_style.runs import RunError

ALL_OFF = dict.fromkeys(["double", "dueling", "noisy", "prioritized", "distributional"], False)


@pytest.fixture
def run_dir(tmp_path):
    return rainbow_atari.train(tiny(rainbow_atari, tmp_path / "run", total_timesteps=44))


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("changes", [{}, ALL_OFF])
def test_any_agent_plays_with_its_saved_weights(script, changes, tmp_path):
    script.train(tiny(script, tmp_path, env_id="Seaquest", total_timesteps=44, **changes))
    returns = evaluate(Args(tmp_path, episodes=2))
    assert [row["episodic_return"] for row in rows(tmp_path / "evaluation.csv")] == returns and len(returns) == 2
    agent = load_agent(Args(tmp_path, cuda=False))[0]
    torch.testing.assert_close(dict(agent.online.state_dict()), weights(tmp_path), rtol=0, atol=0)
    assert not any(module.training for module in agent.modules())


def test_a_policy_that_never_fires_stops_at_the_frame_limit(tmp_path, monkeypatch):
    run_dir = rainbow_atari.train(tiny(rainbow_atari, tmp_path, total_timesteps=44, fire=False))
    monkeypatch.setattr(rainbow_atari.Agent, "act", lambda *_: 0)
    assert evaluate(Args(run_dir, episodes=1, epsilon=0, max_episode_frames=2000)) == [0]
    assert 492 <= rows(run_dir / "evaluation.csv")[0]["episodic_length"] <= 500


def test_games_are_whole_unclipped_and_seeded(tmp_path):
    rainbow_atari.train(tiny(rainbow_atari, tmp_path, env_id="Asterix", total_timesteps=44))
    first, again, other = (
        (
            evaluate(Args(tmp_path, 1, epsilon=1, seed=seed, max_episode_frames=108_000)),
            rows(tmp_path / "evaluation.csv"),
        )
        for seed in (1, 1, 2)
    )
    assert first == again != other and first[0][0] >= 50 and first[1][0]["episodic_length"] > 200


def test_the_summary_by_hand():
    text = describe([10, 20, 30], "breakout")  # the standard error is 10/√3, and t(0.975, 2) is 4.303
    assert "20.00 (95% interval -4.84 to 44.84)" in text and "Human-normalised: 0.635" in text
    assert describe([1], "tetris") == "Mean return over 1 game(s): 1.00\nThere is no human baseline for tetris"


@pytest.mark.parametrize("name", ["a b/clip.webm", "clip.MP4", "clip.gif"])
def test_the_video_holds_the_first_game(name, run_dir):
    evaluate(Args(run_dir, episodes=2, epsilon=1, video=run_dir / name))
    if name.endswith("gif"):
        with Image.open(run_dir / name) as gif:
            assert gif.size == (320, 420) and gif.n_frames > 10
        return
    video = cv2.VideoCapture(str(run_dir / name))
    frames = [frame for _ in range(100) if (frame := video.read()[1]) is not None]
    assert len(frames) == rows(run_dir / "evaluation.csv")[0]["episodic_length"] and frames[0].shape == (420, 320, 3)
    blue, _, red = frames[0][120, 160]  # the top row of bricks
    assert red > 150 > blue


def test_an_edited_copy_plays_with_its_own_network(run_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "mine.py").write_text(Path(rainbow_atari.__file__).read_text().replace("nn.ReLU()", "nn.ELU()"))
    agent = load_agent(Args(run_dir, script=tmp_path / "mine.py"))[0]
    assert isinstance(agent.online.advantage[1], torch.nn.ELU)


@pytest.mark.parametrize(
    "changes", [{"episodes": 0}, {"epsilon": float("nan")}, {"seed": -1}, {"video": "a.avi"}, {"max_episode_frames": 0}]
)
def test_bad_flags_are_named(changes, tmp_path):
    with pytest.raises(RunError, match=rainbow_atari.flag(*changes)):
        evaluate(Args(tmp_path, **changes))


def test_runs_without_a_usable_model_are_named(run_dir, tmp_path):
    with pytest.raises(RunError, match=r"config\.json is missing"):
        evaluate(Args(tmp_path))
    stop_at(rainbow_atari, tiny(rainbow_atari, tmp_path), 5)
    with pytest.raises(RunError, match="has not finished"):
        evaluate(Args(tmp_path))
    torch.save({"other": torch.zeros(1)}, run_dir / "model.pt")
    with pytest.raises(RunError, match=r"model\.pt does not fit"):
        evaluate(Args(run_dir))
