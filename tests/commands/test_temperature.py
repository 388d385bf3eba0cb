import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from support import contents, small, stop_at, tiny

import cts
import rainbow_atari
import states_sql
import states_sql_atari
from cleanrl_style import agents
from cleanrl_style.errors import CommandError
from cleanrl_style.temperature import figures
from cleanrl_style.temperature.__main__ import Args, temperature
from cleanrl_style.temperature.trace import trace


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    density = cts.CTS(12)
    args = tiny(states_sql_atari, tmp_path_factory.mktemp("run"), kappa=0.5, env_id="Freeway", density_size=12)
    return states_sql_atari.train(args, density), density


def test_a_finished_run_keeps_its_counts_in_a_small_file(trained):
    run_dir, density = trained
    kept = agents.load(run_dir, cuda=False).counter
    torch.testing.assert_close(kept.state_dict(), density.state_dict(), rtol=0, atol=0)
    assert (run_dir / "density.pt.gz").stat().st_size < cts.CTS.table_bytes(12, 8) / 100


def test_the_trace_has_each_states_beta_and_the_extremes_are_drawn(trained):
    run_dir, density = trained
    played = trace(agents.load(run_dir, cuda=False), 60, epsilon=1, seed=0)
    beta = (1e-7 + 0.5 * density.pseudo_count(torch.from_numpy(played.states))).float().double()  # as in training
    np.testing.assert_allclose(played.table["beta"], beta, rtol=1e-9)
    np.testing.assert_allclose(played.policy, (beta[:, None] * torch.from_numpy(played.q)).softmax(1), atol=1e-9)
    highest, lowest = figures.extremes(played).axes[:: figures.SHOWN]
    assert (highest.get_title(), lowest.get_title()) == (f"β = {beta.max():.3g}", f"β = {beta.min():.3g}")
    assert beta.max() > beta.min() and played.table["game"].max() == 2


def test_the_command_writes_its_figures_and_video_and_leaves_the_run_alone(trained, tmp_path):
    before = contents(trained[0])
    temperature(Args(trained[0], tmp_path, video=True, steps=8))
    names = {"steps.csv", "extremes.png", "timeline.png", "gain.png", "play.webm", ".temperature.json"}
    assert contents(tmp_path).keys() == names and contents(trained[0]) == before
    video = cv2.VideoCapture(str(tmp_path / "play.webm"))
    frames = [frame for _ in range(20) if (frame := video.read()[1]) is not None]
    assert len(frames) == 8 and not np.array_equal(frames[0], frames[-1])


def test_a_live_run_is_read_from_its_checkpoint_and_labelled(tmp_path):
    stop_at(states_sql_atari, tiny(states_sql_atari, tmp_path, checkpoint_frequency=50), 100)
    step = torch.load(tmp_path / "checkpoint.pt")["step"]
    assert trace(agents.load(tmp_path, cuda=False), 2, 0, 0).title == f"breakout, unfinished run at step {step}"


def test_the_extremes_are_different_situations_and_not_one_with_a_pixel_moved():
    rng = np.random.default_rng(0)
    states = rng.integers(256, size=(20, 8, 8), dtype=np.uint8).repeat(10, 0)  # each situation lasts ten steps
    states[:, 0, 0] = np.arange(200)
    shown = figures.situations(states, np.arange(200))
    assert shown[0] == 0 and len({step // 10 for step in shown}) == 6
    assert figures.situations(np.zeros((5, 8, 8)), np.arange(5)) == [0]


def test_a_task_is_traced_with_its_options_and_wrappers(own_task):
    task = {"env_id": "mine:Corridor-v0", "env_kwargs": '{"prize": 100, "random_start": true}'}
    agent = agents.load(states_sql.train(small("run", wrappers=("mine:Tax",), **task)))
    first, again = (trace(agent, 100, epsilon=1, seed=0).table for _ in range(2))
    assert set(first["reward"]) == {-0.25, 99.75} and first.equals(again)


@pytest.mark.parametrize(
    "env_id, picture", [("CartPole-v1", "features"), ("FrozenLake-v1", "features"), ("MinAtar/Breakout-v1", "gain")]
)
def test_other_tasks_get_what_suits_their_states(env_id, picture, tmp_path):
    temperature(Args(states_sql.train(small(tmp_path / "run", env_id=env_id)), tmp_path, steps=20))
    assert (tmp_path / f"{picture}.png").exists() and pd.read_csv(tmp_path / "steps.csv")["pseudo_count"].max() > 1


def test_runs_with_no_counter_are_told_so(tmp_path):
    runs = {
        rainbow_atari.train(tiny(rainbow_atari, tmp_path / "rainbow", total_timesteps=44)): "counted no states",
        states_sql.train(small(tmp_path / "dqn", kappa=0)): "counted no states",
        states_sql.train(small(tmp_path / "own"), states_sql.HashCounter(torch.randn(5, 4), 3)): "From Python",
        states_sql.train(small(tmp_path / "lost")): r"has not kept its counter, density\.pt",
    }
    (tmp_path / "lost/density.pt").unlink()
    for run_dir, cause in runs.items():
        with pytest.raises(CommandError, match=cause):
            temperature(Args(run_dir, tmp_path / "out"))
    assert not (tmp_path / "out").exists()
