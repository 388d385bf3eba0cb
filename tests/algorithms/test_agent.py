import copy
import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import CPU, tiny, weights
from torch import nn

import rainbow_atari
import sql_atari
import states_sql_atari
from states_sql_atari import Batch, QNetwork, soft_target


def random_batch(size=8):
    obs, next_obs = torch.randint(256, (2, size, 4, 84, 84), dtype=torch.uint8)
    return Batch(obs, torch.randint(3, (size,)), torch.randn(size), torch.rand(size), next_obs, torch.rand(size))


def plain_forward(network, obs, args):
    """The network as the papers write it, with each noisy weight matrix built."""

    def linear(layer, x):
        if not args.noisy:
            return F.linear(x, layer.weight, layer.bias)
        weight = layer.weight + layer.weight_sigma * torch.outer(layer.noise_out, layer.noise_in)
        return F.linear(x, weight, layer.bias + layer.bias_sigma * layer.noise_out)

    def stream(layers, outputs):
        return linear(layers[2], linear(layers[0], features).relu()).view(len(obs), outputs, -1)

    features = network.torso(obs * args.pixel_scale).permute(0, 2, 3, 1).reshape(len(obs), -1)
    out = stream(network.advantage, 3)
    if args.dueling:
        out = stream(network.value, 1) + out - out.mean(1, keepdim=True)
    return (out.softmax(2), out.softmax(2) @ network.support) if args.distributional else (out[..., 0], out[..., 0])


@pytest.mark.parametrize("double, dueling, noisy, distributional", list(itertools.product([True, False], repeat=4)))
def test_updates_equal_a_plain_version(script, double, dueling, noisy, distributional):
    parts = {"double": double, "dueling": dueling, "noisy": noisy, "distributional": distributional}
    args = tiny(script, channels=(4, 5), kernels=(8, 4), strides=(8, 2), learning_rate=1e-3, **parts)
    args.pixel_scale, args.adam_eps = 0.002, 2e-4
    agent = script.Agent(args, 3, CPU)
    agent.target.load_state_dict(QNetwork(args, 3).state_dict())
    twin = copy.deepcopy(agent).to(memory_format=torch.contiguous_format)
    optimizer, norms = torch.optim.Adam(twin.online.parameters(), 1e-3, eps=2e-4), []
    for scale in 0.1, 1000, 0.1:
        batch, beta = random_batch(), torch.rand(8) * 30 if script is not rainbow_atari else torch.full((8,), 1e20)
        batch.weights.mul_(scale)
        agent.draw_noise()
        twin.load_state_dict(dict(agent.named_buffers()), strict=False)
        with torch.no_grad():
            next_values, next_q = plain_forward(twin.target, batch.next_obs, args)
            next_q = plain_forward(twin.online, batch.next_obs, args)[1] if double else next_q
            target = soft_target(next_q, next_values, batch.rewards, batch.discounts, twin.online.support, beta)
        value, q = (out[range(8), batch.actions] for out in plain_forward(twin.online, batch.obs, args))
        errors = (target.xlogy(target) - target * value.log()).sum(1) if distributional else (target - value).abs()
        loss = (batch.weights * (errors if distributional else errors**2)).mean()
        optimizer.zero_grad()
        loss.backward()
        norms.append(nn.utils.clip_grad_norm_(twin.online.parameters(), 10))
        optimizer.step()
        result = agent.update(batch) if script is rainbow_atari else agent.update(batch, beta)
        torch.testing.assert_close(result, (loss, errors, q, next_q), rtol=1e-4, atol=1e-5)
    assert norms[0] < 10 < norms[1]
    torch.testing.assert_close(agent.state_dict(), twin.state_dict(), rtol=0, atol=2e-6)
    assert agent.act(batch.obs[0].numpy()) == plain_forward(twin.online, batch.obs[:1], args)[1].argmax()


def test_noise_has_its_scale_and_is_off_in_eval_mode(script):
    layer, x = script.NoisyLinear(40_000, 3, 0.5), torch.randn(2, 40_000)
    layer.draw_noise()
    assert (layer.weight_sigma == 0.5 / 200).all() and (layer.bias_sigma == 0.5 / 200).all()
    assert layer.noise_in.square().mean().item() == pytest.approx(math.sqrt(2 / math.pi), abs=0.01)  # E|ε|
    assert abs(layer.noise_in.mean()) < 0.02
    assert not torch.allclose(layer(x), F.linear(x, layer.weight, layer.bias), atol=1e-3)
    torch.testing.assert_close(layer.eval()(x), F.linear(x, layer.weight, layer.bias))


def test_the_default_network_is_the_thesiss():
    shapes = {name: tuple(p.shape) for name, p in QNetwork(states_sql_atari.Args(), 4).named_parameters()}
    assert [shapes[f"torso.{i}.weight"] for i in (0, 2, 4)] == [(32, 4, 8, 8), (32, 32, 4, 4), (64, 32, 3, 3)]
    assert (shapes["value.0.weight"], shapes["advantage.2.weight"]) == ((512, 3136), (4 * 51, 512))


@pytest.mark.parametrize("noisy", [True, False])
@pytest.mark.parametrize("init", ["glorot", "torch"])
def test_the_first_weights_are_uniform_within_their_bound(init, noisy):
    network = QNetwork(states_sql_atari.Args(init=init, noisy=noisy), 4)
    layers = [layer for layer in network.modules() if hasattr(layer, "weight")]
    assert len(layers) == 7
    for layer in layers:
        fan_in, fan_out = layer.weight[0].numel(), layer.weight[:, 0].numel()
        bound = math.sqrt(6 / (fan_in + fan_out) if init == "glorot" else 1 / fan_in)
        assert layer.weight.abs().max().item() == pytest.approx(bound, rel=0.01)
        assert layer.weight.std().item() == pytest.approx(bound / math.sqrt(3), rel=0.03)
        assert layer.bias.any() == (init == "torch")


class TwoCorridors(gym.Env):
    """States 0, 1, 2 or states 3, 4, 5. The first two steps pay 0.5 each, and the last what its action earns."""

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)

    def __init__(self, last_rewards):
        self.last_rewards = last_rewards

    @staticmethod
    def picture(state):
        stack = np.zeros((4, 84, 84), np.uint8)
        for frame, shown in zip(stack, np.maximum(state + np.arange(-3, 1), state - state % 3)):
            frame[12 * shown : 12 * shown + 12] = 255
        return stack

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 3 * self.np_random.integers(2)
        return self.picture(self.state), {}

    def step(self, action):
        if self.state % 3 == 2:
            return self.picture(self.state), self.last_rewards[action], True, False, {"life_lost": False}
        self.state += 1
        return self.picture(self.state), 0.5, False, False, {"life_lost": False}


class CorridorCounts(nn.Module):
    """With κ = 0.01, β is 0.5 in state 2 and 3 in every other."""

    def update(self, frames):
        pass

    def pseudo_count(self, frames):
        return torch.where(frames[:, 24, 0] > 0, 50.0, 300.0)


@pytest.mark.parametrize(
    "script, settings, betas, distributional",
    [
        (rainbow_atari, {"n_step": 2}, None, True),
        (sql_atari, {"beta": 1.0}, [1, 1], False),
        (states_sql_atari, {}, [0.5, 3], True),
    ],
    ids=["rainbow_2_step", "sql", "states_sql"],
)
def test_each_agent_learns_the_known_values(script, settings, betas, distributional, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    last_rewards = [1, 1] if settings.get("n_step") == 2 else [1, -1]  # two steps would sum a random action's reward
    monkeypatch.setattr(script, "make_env", lambda *_: gym.wrappers.RecordEpisodeStatistics(TwoCorridors(last_rewards)))

    def act(agent, _obs):
        agent.optimizer.param_groups[0]["lr"] *= 0.997  # at a constant rate, Adam never comes to rest
        return int(rng.integers(2))

    monkeypatch.setattr(script.Agent, "act", act)
    settings = settings | {"gamma": 0.9, "distributional": distributional, "train_frequency": 1}
    settings |= {
        "total_timesteps": 900,
        "learning_rate": 6e-3 if distributional else 2e-3,
        "hidden_units": 64,
        "channels": (8,),
        "pixel_scale": 1 / 255,  # these two suit the large learning rate
        "adam_eps": 1.5e-4,
    }
    args = tiny(script, tmp_path, batch_size=16, n_atoms=21, v_min=-2.5, v_max=2.5, noise_std=0.01, **settings)
    script.train(args, CorridorCounts()) if script is states_sql_atari else script.train(args)

    network = script.QNetwork(args, 2).eval()
    network.load_state_dict(weights(tmp_path))
    states = torch.from_numpy(np.stack([TwoCorridors.picture(state) for state in range(6)]))
    q = network.q_values(network(states)).detach().view(2, 3, 2)
    last = np.array([math.log(math.cosh(beta)) / beta for beta in betas] if betas else [1, 1])[:, None].repeat(2, 1)
    np.testing.assert_allclose(q[:, 2], [last_rewards] * 2, atol=0.05)
    np.testing.assert_allclose(q[:, 0], 0.5 + 0.9 * (0.5 + 0.9 * last), atol=0.1)
    np.testing.assert_allclose(q[:, 1], 0.5 + 0.9 * last, atol=0.05)
