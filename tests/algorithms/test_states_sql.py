"""states_sql.py: its target, its counters and its loop."""

import math
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, Tuple
from support import rows, same_weights, small, spy, weights
from torch import nn

import cts
import states_sql
from states_sql import Args, HashCounter, QNetwork, make_counter, make_env, mellowmax, train


class Corridor(gym.Env):
    """State 0 pays 0.5 and leads to state 1 or 2. There, action 0 pays 1 and action 1 pays −1."""

    action_space, observation_space = Discrete(2), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        if self.state:
            return self.state, 1 - 2 * action, True, False, {}
        self.state = 1 + action
        return self.state, 0.5, False, False, {}


class ResettingCorridor(Corridor):
    """The same, but an episode's last step shows state 0."""

    def step(self, action):
        state, reward, terminated, *rest = super().step(action)
        return 0 if terminated else state, reward, terminated, *rest


class Endless(gym.Env):
    """Pays 1 for ever, and writes each state into the same array."""

    action_space, observation_space = Discrete(2), Box(-np.inf, np.inf, (1,))

    def __init__(self, moves=False):
        self.state, self.moves = np.zeros(1, np.float32), moves

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.state, {}

    def step(self, action):
        self.state += self.moves
        return self.state, 1.0, False, False, {}


gym.register("TwoSteps-v0", Corridor)
gym.register("ResettingCorridor-v0", ResettingCorridor)
gym.register("Endless-v0", Endless, disable_env_checker=True)
gym.register("Moving-v0", Endless, disable_env_checker=True, kwargs={"moves": True})
LEARNING = {"total_timesteps": 1200, "train_frequency": 1, "target_network_frequency": 50, "learning_rate": 5e-3}


def learned_values(args, states, counter=None):
    network = QNetwork(args, make_env(args).observation_space, 2)
    network.load_state_dict(weights(train(args, counter)))
    return network(states).detach()


@pytest.mark.parametrize("beta", [1e-10, 1e-7, 0.01, 1, 30, 1e9, 1e20])
def test_mellowmax_of_plus_and_minus_one_is_log_cosh(beta):
    exact = 1 + math.log1p(math.expm1(-2 * beta) / 2) / beta
    assert mellowmax(torch.tensor([[4.0, 2.0]]), torch.tensor([beta])).item() == pytest.approx(3 + exact, abs=1e-6)


class FixedCounts(nn.Module):
    def pseudo_count(self, obs):
        return obs @ torch.tensor([1e4, 50, 300])

    def update(self, obs):
        pass


@pytest.mark.parametrize("settings, betas", [({}, [0.5, 3]), ({"kappa": 0, "beta_min": 1e9}, None)])
def test_the_soft_values_of_a_tiny_problem_are_learned(settings, betas, tmp_path):
    args = small(tmp_path, env_id="TwoSteps-v0", gamma=0.9, end_e=1.0, **LEARNING | settings)
    soft = [math.log(math.cosh(beta)) / beta for beta in betas] if betas else [1, 1]
    expected = [[0.5 + 0.9 * value for value in soft], [1, -1], [1, -1]]
    np.testing.assert_allclose(learned_values(args, torch.eye(3), FixedCounts()), expected, atol=0.02)


def test_a_time_limit_bootstraps(tmp_path):
    args = small(tmp_path, env_id="Endless-v0", gamma=0.5, max_episode_steps=2, end_e=1.0, **LEARNING)
    np.testing.assert_allclose(learned_values(args, torch.zeros(1, 1)), [[2, 2]], atol=0.02)
    assert all(game["cut"] for game in rows(tmp_path / "episodes.csv"))


def test_a_task_with_no_time_limit_is_cut_and_logged(tmp_path):
    train(small(tmp_path, env_id=f"{__name__}:Endless-v0"))
    assert rows(tmp_path / "episodes.csv") == [
        {"global_step": 300, "episodic_return": 300, "episodic_length": 300, "cut": 1}
    ]
    assert make_env(Args(env_id="Endless-v0")).spec.max_episode_steps == 10_000


class Recorder(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = []

    def pseudo_count(self, obs):
        self.calls.append(("query", obs))
        return torch.arange(len(obs)) * 100

    def update(self, obs):
        self.calls.append(("update", obs))


@pytest.mark.parametrize("shuffle", [False, True])
def test_counts_are_queried_on_the_next_state_and_then_updated_on_the_state(shuffle, tmp_path, monkeypatch):
    counter, betas = Recorder(), spy(monkeypatch, states_sql, "mellowmax", lambda _, beta: beta)
    train(small(tmp_path, env_id="Moving-v0", shuffle_beta=shuffle, buffer_size=50), counter)
    assert [name for name, _ in counter.calls] == ["query", "update"] * 50
    for step, (_, queried), (_, counted) in zip(range(104, 301, 4), counter.calls[::2], counter.calls[1::2]):
        assert torch.equal(queried, counted + 1) and step - 50 < queried.min() <= queried.max() <= step
    torch.testing.assert_close(torch.stack(betas).sort().values, 1e-7 + torch.arange(8.0).expand(50, 8))
    assert all(torch.equal(beta, beta.sort().values) != shuffle for beta in betas)


class GoalUnseen(FixedCounts):
    def pseudo_count(self, obs):
        return obs @ torch.tensor([0.0, 1e6, 1e6])


def test_the_shuffle_never_hands_on_a_terminal_states_beta(tmp_path):
    args = small(tmp_path, env_id="ResettingCorridor-v0", gamma=0.9, end_e=1.0, shuffle_beta=True, **LEARNING)
    np.testing.assert_allclose(learned_values(args, torch.eye(3)[:1], GoalUnseen()), [[1.4, 1.4]], atol=0.02)


def test_the_clock_gives_the_linear_beta(tmp_path, monkeypatch):
    betas = spy(monkeypatch, states_sql, "mellowmax", lambda _, beta: beta.tolist())
    train(small(tmp_path, counter="clock", kappa=0.5))
    np.testing.assert_allclose(betas, [[1e-7 + 0.5 * 8 * updates] * 8 for updates in range(50)], rtol=1e-6)
    last = rows(tmp_path / "metrics.csv")[-1]
    assert last["temperature/beta_p10"] == last["temperature/beta_p90"] == 196 and 0 <= last["temperature/entropy"] < 1


def test_with_no_kappa_no_counter_is_built(tmp_path, monkeypatch):
    monkeypatch.setattr(states_sql, "make_counter", None)
    assert not (train(small(tmp_path, kappa=0)) / "density.pt").exists()


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Blackjack-v1", "MinAtar/SpaceInvaders-v1"])
def test_one_seed_gives_one_run_and_another_seed_another(env_id, tmp_path):
    first, again, other = (train(small(tmp_path / name, env_id=env_id, seed=int(name[0]))) for name in ("1", "1b", "2"))
    assert same_weights(first, again) and rows(first / "episodes.csv") == rows(again / "episodes.csv")
    assert not same_weights(first, other)


def test_discrete_states_are_counted_exactly():
    space = Tuple([Discrete(30), Discrete(11, start=-5), Discrete(2)], seed=0)
    states = [space.sample() for _ in range(2000)]
    obs = torch.tensor(np.array([gym.spaces.flatten(space, state) for state in states]), dtype=torch.float32)
    counter = make_counter(Args(), gym.spaces.flatten_space(space), obs[:3])
    counter.update(obs[:1000])
    exact = Counter(states[:1000])
    assert counter.pseudo_count(obs).tolist() == [exact[state] for state in states]


def test_vectors_are_counted_alike_at_any_scale_and_with_a_constant_feature():
    plain = torch.randn(500, 3) * torch.tensor([1, 1, 0])
    counts = []
    for obs in plain, plain * torch.tensor([2.0**20, 2.0**-20, 1]) + torch.tensor([0, 0, 7]):
        torch.manual_seed(1)
        counter = make_counter(Args(), Box(-np.inf, np.inf, (3,)), obs[:100])
        counter.update(obs)
        counts.append(counter.pseudo_count(obs))
    assert torch.equal(*counts) and 20 < len(counter.counts) < 200 and counts[0].min() == 1
    loaded = HashCounter(torch.zeros(1, 3), 16)
    loaded.load_state_dict(counter.state_dict())
    assert torch.equal(loaded.pseudo_count(obs), counts[0])


@pytest.mark.parametrize(
    "space, counter, kind",
    [
        (Box(0, 1, (10, 10, 4), bool), "cts", cts.ChannelCTS),
        (Box(0, 1, (10, 10, 4), bool), "auto", HashCounter),
        (Box(0, 1, (6, 6, 2), np.int8), "cts", cts.ChannelCTS),
        (Box(0, 255, (7, 7, 3), np.uint8), "auto", HashCounter),
    ],
)
def test_images_get_a_counter_that_tells_them_apart(space, counter, kind):
    space.seed(0)
    obs = torch.tensor(np.array([space.sample() for _ in range(20)]), dtype=torch.float32)
    model = make_counter(Args(counter=counter), space, obs)
    model.update(obs[:1].expand(30, *space.shape))
    counts = model.pseudo_count(obs)
    assert type(model) is kind and counts[0] > counts[1:].max() and QNetwork(Args(), space, 3)(obs).shape == (20, 3)


@pytest.mark.parametrize("rows_lit", [6, 5])
def test_a_plane_that_hides_the_others_does_not_give_all_states_one_count(rows_lit):
    obs = torch.zeros(20, 6, 6, 2)
    obs.view(20, 36, 2)[range(20), range(20), 0] = 1
    obs[:, :rows_lit, :, 1] = 1
    counter = make_counter(Args(), Box(0, 1, (6, 6, 2), bool), obs)
    counter.update(obs[:1].expand(30, 6, 6, 2))
    counts = counter.pseudo_count(obs)
    assert counts[0] == 30 and counts[1:].median() == 0


@pytest.mark.parametrize("game", ["Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"])
@pytest.mark.parametrize("counter, kind", [("auto", cts.ChannelCTS), ("hash", HashCounter)])
def test_minatar_is_counted_by_cts_unless_you_ask_for_the_hash(game, counter, kind):
    args = Args(env_id=f"MinAtar/{game}-v1", counter=counter)
    space = make_env(args).observation_space
    assert type(make_counter(args, space, torch.zeros(1, *space.shape))) is kind


@pytest.mark.parametrize("space", [Box(0, 1, (4,)), Box(0, 255, (6, 6, 3), np.uint8), Box(0, 1, (6, 7, 2), bool)])
def test_cts_refuses_what_it_cannot_count(space):
    with pytest.raises(states_sql.RunError, match="--counter cts needs"):
        make_counter(Args(counter="cts"), space, torch.zeros(1, *space.shape))


def test_beta_and_entropy_are_logged_over_the_transitions_that_bootstrap(tmp_path):
    train(small(tmp_path, env_id="ResettingCorridor-v0", batch_size=2, total_timesteps=1500), GoalUnseen())
    logged = rows(tmp_path / "metrics.csv")
    soft = [row for row in logged if "temperature/entropy" in row]
    assert 0 < len(soft) < len(logged)  # some batches hold nothing that bootstraps
    assert all(row["temperature/beta_p10"] == 1e4 and row["temperature/entropy"] < 1e-6 for row in soft)


@pytest.mark.parametrize("anneal", [False, True])
def test_the_step_size_falls_linearly_or_stays(anneal, tmp_path, monkeypatch):
    rates = spy(monkeypatch, torch.optim.Adam, "zero_grad", lambda adam: adam.param_groups[0]["lr"])
    train(small(tmp_path, learning_rate=0.3, anneal_lr=anneal))
    assert rates == pytest.approx([(300 - step) / 1000 if anneal else 0.3 for step in range(104, 301, 4)])


def test_the_target_comes_from_a_copy_that_is_renewed_on_time(tmp_path, monkeypatch):
    values = spy(monkeypatch, states_sql, "mellowmax", lambda next_q, _: next_q[0, 0].item())
    train(small(tmp_path, env_id="Endless-v0", target_network_frequency=80))
    assert [step for step, old, new in zip(range(108, 301, 4), values, values[1:]) if old != new] == [164, 244]
