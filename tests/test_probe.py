from statistics import median

import pytest
import torch
from support import SCRIPTS, rows, tiny, weights
from test_resume import stop_at

import rainbow_atari
from results import probe
from results.probe import NO_REWARD, REVERSED, random_play


def test_states_are_sorted_by_the_steps_to_their_next_reward():
    env, played = rainbow_atari.make_env("Breakout"), []
    env.action_space.seed(1)
    obs = env.reset(seed=1)[0]
    for _ in range(600):
        next_obs, reward, terminated, _, info = env.step(env.action_space.sample())
        played.append((obs.tobytes(), reward, info["life_lost"]))
        obs = env.reset()[0] if terminated else next_obs
    expected = []
    for now, (state, _, _) in enumerate(played):
        for delay, (_, reward, life_lost) in enumerate(played[now:]):
            if reward or life_lost:
                expected.append((delay if reward else NO_REWARD, state))
                break
    found = [(delay, state.numpy().tobytes()) for delay, states in random_play(env, 600).items() for state in states]
    assert sorted(found) == sorted(expected) and {0, 25, NO_REWARD} <= {delay for delay, _ in found}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_checkpoint_and_the_final_model_each_add_their_rows_once(script, tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "STEPS", 300)
    args = tiny(script, tmp_path, total_timesteps=260, max_episode_frames=800, checkpoint_frequency=100)
    stop_at(script, args, 250)
    saved_step = torch.load(tmp_path / "checkpoint.pt")["step"]
    probe.probe(tmp_path)
    script.train(args)
    probe.probe(tmp_path)
    probe.probe(tmp_path)

    found = rows(tmp_path / "probe.csv")
    assert [row["global_step"] for row in found if row["delay"] == NO_REWARD] == [saved_step, 260]
    network = script.QNetwork(args, 4).eval()
    network.load_state_dict(weights(tmp_path))
    states = random_play(script.make_env("Breakout", 800), 300)[NO_REWARD]
    best = [network.q_values(network(state[None] / 255)).max().item() for state in states]
    assert found[-1]["states"] == len(best) and found[-1]["max_q"] == pytest.approx(median(best), abs=1e-4)


def test_the_reversed_row_shows_the_network_the_oldest_frame_last(tmp_path, monkeypatch):
    rainbow_atari.train(tiny(rainbow_atari, tmp_path))
    state = torch.arange(4, dtype=torch.uint8)[:, None, None].expand(4, 84, 84)
    monkeypatch.setattr(probe, "random_play", lambda env, steps: {5: [state]})
    monkeypatch.setattr(rainbow_atari.QNetwork, "forward", lambda self, pixels: 255 * pixels[:, -1, 0])
    monkeypatch.setattr(rainbow_atari.QNetwork, "q_values", lambda self, out: out)
    probe.probe(tmp_path)
    assert {row["delay"]: row["max_q"] for row in rows(tmp_path / "probe.csv")} == {5: 3, REVERSED: 0}
