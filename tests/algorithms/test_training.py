"""What the training loop does, seen through short runs on the real emulator."""

import itertools
from dataclasses import fields

import numpy as np
import pytest
import torch
from support import config, rows, same_weights, spy, tiny, weights
from torch import nn

import rainbow_atari
import sql_atari
import states_sql_atari
from states_sql_atari import Agent, train

PARTS = "double", "dueling", "noisy", "prioritized", "distributional"
CHANGES = {  # another value for every setting
    "env_id": "Pong",
    "seed": 2,
    "total_timesteps": 124,
    "n_step": 2,
    "learning_rate": 1e-3,
    "adam_eps": 1e-4,
    "pixel_scale": 0.1,
    "init": "torch",
    "fire": False,
    "repeat_action_probability": 0.9,
    "noisy_epsilon": True,
    "gamma": 0.5,
    "buffer_size": 50,
    "batch_size": 9,
    "learning_starts": 60,
    "train_frequency": 3,
    "target_network_frequency": 50,
    "channels": (5,),
    "kernels": (10,),
    "strides": (10,),
    "hidden_units": 17,
    "noise_std": 0.1,
    "n_atoms": 11,
    "v_min": -5.0,
    "v_max": 5.0,
    "prioritized_replay_alpha": 1.0,
    "prioritized_replay_beta": 0.0,
    "start_e": 0.1,
    "end_e": 0.9,
    "exploration_fraction": 0.9,
    "max_episode_frames": 100,
    "checkpoint_frequency": 30,
    "kappa": 10.0,
    "beta_min": 10.0,
    "shuffle_beta": True,
    "density_size": 12,
    "density_levels": 3,
    "relative_entropy": False,
} | dict.fromkeys(PARTS, False)


@pytest.fixture(scope="module")
def baselines(tmp_path_factory):
    return {
        noisy: train(tiny(states_sql_atari, tmp_path_factory.mktemp("run"), noisy=noisy)) for noisy in (True, False)
    }


@pytest.mark.parametrize(
    "name", [f.name for f in fields(states_sql_atari.Args) if f.name not in sql_atari.NOT_SETTINGS]
)
def test_every_setting_changes_the_run(name, baselines, tmp_path):
    noisy = name not in ("start_e", "end_e", "exploration_fraction")
    train(tiny(states_sql_atari, tmp_path, **{"noisy": noisy, name: CHANGES[name]}))
    assert not same_weights(tmp_path, baselines[noisy])


def test_one_seed_gives_one_run_and_another_seed_another(script, tmp_path):
    first, again, other = (
        script.train(tiny(script, tmp_path / name, seed=seed, env_id="ALE/Breakout-v5"))
        for name, seed in (("a", 1), ("b", np.int64(1)), ("c", 2))
    )
    assert same_weights(first, again) and rows(first / "episodes.csv") == rows(again / "episodes.csv")
    assert not same_weights(first, other) and rows(first / "episodes.csv") != rows(other / "episodes.csv")
    assert config(again)["args"]["seed"] == 1


@pytest.mark.parametrize("switches", list(itertools.product([True, False], repeat=5)))
def test_any_parts_of_rainbow_can_be_off(switches, tmp_path):
    parts = dict(zip(PARTS, switches))
    rainbow_atari.train(tiny(rainbow_atari, tmp_path, total_timesteps=48, **parts))
    names = weights(tmp_path).keys()
    found = ["value.0.weight" in names, "advantage.0.weight_sigma" in names, "support" in names]
    assert found == [parts["dueling"], parts["noisy"], parts["distributional"]]
    assert rows(tmp_path / "metrics.csv")[0]["losses/td_loss"] > 0


def test_a_constant_beta_makes_states_sql_equal_to_sql(tmp_path):
    states = train(tiny(states_sql_atari, tmp_path / "states", kappa=0, beta_min=100))
    assert same_weights(states, sql_atari.train(tiny(sql_atari, tmp_path / "100", beta=100)))
    assert not same_weights(states, sql_atari.train(tiny(sql_atari, tmp_path / "10", beta=10)))


def test_the_linear_schedule_is_kappa_times_the_step(tmp_path, monkeypatch):
    betas = spy(monkeypatch, sql_atari.Agent, "update", lambda _agent, _batch, beta: beta.tolist())
    sql_atari.train(tiny(sql_atari, tmp_path, schedule="linear", kappa=0.5))
    assert betas == [[0.5 * step] * 8 for step in range(44, 121, 4)]


class Recorder(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = []

    def update(self, frames):
        self.calls.append(("update", frames))

    def pseudo_count(self, frames):
        self.calls.append(("pseudo_count", frames))
        return torch.arange(len(frames)) * 100


@pytest.mark.parametrize("shuffle", [False, True])
def test_counts_are_queried_on_the_next_state_and_then_updated_on_the_state(shuffle, tmp_path, monkeypatch):
    updates, density = spy(monkeypatch, Agent, "update", lambda _, *inputs: inputs), Recorder()
    train(tiny(states_sql_atari, tmp_path, env_id="Freeway", shuffle_beta=shuffle), density)
    assert [name for name, _ in density.calls] == ["pseudo_count", "update"] * 20
    for (batch, beta), (_, queried), (_, counted) in zip(updates, density.calls[::2], density.calls[1::2]):
        assert torch.equal(queried, batch.next_obs[:, -1]) and torch.equal(counted, batch.obs[:, -1])
        assert not torch.equal(queried, counted)
        torch.testing.assert_close(beta.sort().values, 1e-7 + torch.arange(8.0))
        assert torch.equal(beta, beta.sort().values) != shuffle
    assert config(tmp_path)["density"] == "Recorder()"
    assert rows(tmp_path / "metrics.csv")[0]["temperature/pseudo_count"] == 350


def test_the_shuffle_keeps_the_betas_that_the_targets_use(tmp_path, monkeypatch):
    updates = spy(monkeypatch, Agent, "update", lambda _, batch, beta: (batch.discounts > 0, beta))
    train(tiny(states_sql_atari, tmp_path, shuffle_beta=True, n_step=10, max_episode_frames=1000), Recorder())
    plain, mixed = 1e-7 + torch.arange(8.0), [(live, beta) for live, beta in updates if not live.all()]
    assert any(not torch.allclose(beta, plain) for _, beta in mixed)
    for live, beta in mixed:
        torch.testing.assert_close(beta[live].sort().values, plain[live])


@pytest.mark.parametrize("ending", [3, 8])
def test_the_logged_temperatures_are_those_that_the_targets_use(ending, tmp_path, monkeypatch):
    def sample(*arguments):
        slots, batch = real(*arguments)
        return slots, batch._replace(discounts=0.9 * (torch.arange(8) >= ending))

    real = states_sql_atari.Replay.sample
    monkeypatch.setattr(states_sql_atari.Replay, "sample", sample)
    next_q = spy(monkeypatch, states_sql_atari, "soft_target", lambda q, *_: q.double())
    logged = rows(train(tiny(states_sql_atari, tmp_path), Recorder()) / "metrics.csv")[-1]
    policy = (torch.arange(3, 8)[:, None] * next_q[-1][3:]).softmax(1)  # Recorder makes β 0 to 7
    expected = {"beta_p10": 3.4, "beta_p50": 5, "beta_p90": 6.6, "pseudo_count": 500}
    expected["entropy"] = -(policy * policy.log()).sum(1).mean().item() / np.log(4)
    found = {name.split("/")[1]: value for name, value in logged.items() if name.startswith("temperature/")}
    assert found == (pytest.approx(expected, rel=1e-5) if ending == 3 else {})


def test_both_networks_get_fresh_noise_at_each_update_and_acting_from_the_start(script, tmp_path, monkeypatch):
    def noise(agent, *_):
        return [buffer.clone() for name, buffer in agent.named_buffers() if "noise" in name]

    updates, actions = spy(monkeypatch, script.Agent, "update", noise), spy(monkeypatch, script.Agent, "act", noise)
    script.train(tiny(script, tmp_path))
    draws = [tuple(buffer.tolist()) for buffers in updates for buffer in buffers]
    assert len(draws) == len(set(draws)) == 20 * 2 * 4 * 2  # updates, networks, layers, sides
    assert actions[0][0].any()
    assert [not torch.equal(a[0], b[0]) for a, b in itertools.pairwise(actions[:13])] == [False, False, False, True] * 3


def test_the_target_network_is_copied_on_time(script, tmp_path, monkeypatch):
    def biases(agent, *_):
        return [network.torso[0].bias.tolist() for network in (agent.online, agent.target)]

    notes = spy(monkeypatch, script.Agent, "update", biases)
    script.train(tiny(script, tmp_path))
    seen = dict(zip(range(44, 121, 4), notes))
    assert all(target == seen[44 if step <= 80 else 84][0] for step, (_, target) in seen.items())
    assert seen[44][0] != seen[84][0]


def test_the_importance_exponent_grows_to_one_and_priorities_are_the_errors(script, tmp_path, monkeypatch):
    exponents = spy(
        monkeypatch, script.Replay, "sample", lambda replay, _, importance, rng: (replay.capacity, importance)
    )
    errors = spy(monkeypatch, script.Agent, "update", lambda agent, *inputs: agent.loss(*inputs)[1].tolist())
    priorities = spy(monkeypatch, script.Replay, "update_priorities", lambda _replay, _slots, errors: errors.tolist())
    script.train(tiny(script, tmp_path))
    np.testing.assert_allclose(exponents, [(120, 0.4 + 0.6 * step / 120) for step in range(44, 121, 4)])
    assert priorities == errors


@pytest.mark.parametrize("exploring", [{"noisy": False}, {"noisy_epsilon": True}])
def test_epsilon_falls_over_its_share_of_the_run(script, exploring, tmp_path, monkeypatch):
    steps = spy(monkeypatch, script.Replay, "add", lambda *_: None)
    greedy = spy(monkeypatch, script.Agent, "act", lambda *_: len(steps))
    settings = {"total_timesteps": 800, "learning_starts": 796, "exploration_fraction": 0.5, "end_e": 0.0}
    script.train(tiny(script, tmp_path, **exploring, **settings))
    np.testing.assert_allclose(np.bincount(np.array(greedy) // 200), [50, 150, 200, 200], atol=20)
    assert greedy[-400:] == list(range(400, 800))


def test_replay_gets_clipped_rewards_and_lost_lives_and_the_log_whole_games(script, tmp_path, monkeypatch):
    added = spy(monkeypatch, script.Replay, "add", lambda _replay, _obs, _action, reward, _next, *ends: (reward, *ends))
    settings = {"total_timesteps": 1200, "learning_starts": 1196, "noisy": False, "end_e": 1.0}
    script.train(tiny(script, tmp_path, env_id="Asterix", max_episode_frames=108_000, **settings))
    game = rows(tmp_path / "episodes.csv")[0]
    rewards, terminal, cut = np.array(added[: int(game["global_step"])]).T
    assert game["episodic_length"] == game["global_step"] and game["episodic_return"] == 50 * rewards.sum() > 0
    assert (terminal.sum(), terminal[-1], cut.sum()) == (3, 1, 0) and not game["cut"]


def test_cut_games_are_logged_and_bootstrap(script, tmp_path, monkeypatch):
    added = spy(monkeypatch, script.Replay, "add", lambda *arguments: arguments[-2:])
    script.train(tiny(script, tmp_path, env_id="Freeway"))
    ends = [game["global_step"] for game in rows(tmp_path / "episodes.csv")]
    assert len(ends) == 3 and added == [(False, step in ends) for step in range(1, 121)]
    assert all(game["cut"] for game in rows(tmp_path / "episodes.csv"))


@pytest.mark.parametrize("distributional", [True, False])
def test_a_loss_that_is_not_finite_stops_the_run(distributional, tmp_path):
    with pytest.raises(states_sql_atari.RunError, match=r"not finite at step \d+"):
        train(tiny(states_sql_atari, tmp_path, learning_rate=1e20, distributional=distributional))
    assert not config(tmp_path)["finished"] and not (tmp_path / "model.pt").exists()
