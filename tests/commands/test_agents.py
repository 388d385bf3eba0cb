import json
import random
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import SCRIPTS, config, edited_copy, small, spy, stop_at, tiny, weights

import rainbow_atari
import states_sql
import states_sql_atari
from cleanrl_style import agents
from cleanrl_style.errors import CommandError
from cleanrl_style.runs import load_script

ALL_OFF = dict.fromkeys(["double", "dueling", "noisy", "prioritized", "distributional"], False)


@pytest.mark.parametrize("script, changes", [*((script, {}) for script in SCRIPTS), (rainbow_atari, ALL_OFF)])
def test_an_atari_agent_has_its_saved_weights_and_no_noise(script, changes, tmp_path, capsys):
    args = tiny(script, tmp_path, env_id="Seaquest", total_timesteps=44, **changes)
    agent = agents.load(str(script.train(args)), cuda=False)
    network = script.QNetwork(args, 18).eval()
    network.load_state_dict(weights(tmp_path))
    obs, _ = agent.env.reset(seed=0)
    q = network.q_values(network(torch.from_numpy(obs[None])))[0]
    assert agent.q(obs).tolist() == q.tolist() and agent.act(obs) == q.argmax()
    assert not capsys.readouterr().err
    if script is not states_sql_atari:
        with pytest.raises(CommandError, match="counted no states"):
            agent.beta(obs)


def test_beta_is_that_of_training_and_asking_counts_nothing(tmp_path):
    density = states_sql_atari.cts.CTS(6)
    agent = agents.load(states_sql_atari.train(tiny(states_sql_atari, tmp_path, kappa=0.5), density), cuda=False)
    obs, _ = agent.env.reset(seed=0)
    count = density.pseudo_count(torch.from_numpy(obs[-1:])).item()
    assert agent.beta(obs) == agent.beta(obs) == pytest.approx(1e-7 + 0.5 * count) and count > 1


def test_beta_on_another_task_is_the_exact_count(tmp_path):
    agent = agents.load(states_sql.train(small(tmp_path, env_id="FrozenLake-v1", kappa=0.5)))
    betas = [agent.beta(state) for state in np.eye(16)]
    updates = 300 // agent.args.train_frequency - 100 // agent.args.train_frequency
    assert sum(betas) == pytest.approx(0.5 * 8 * updates) and betas[15] == pytest.approx(1e-7)


def test_a_counter_of_your_own_is_asked_for_and_filled(tmp_path):
    counter = states_sql.HashCounter(torch.randn(5, 4), 3)
    states_sql.train(small(tmp_path), counter)
    obs = np.zeros(4, np.float32)
    with pytest.raises(CommandError, match="counter="):
        agents.load(tmp_path).beta(obs)
    agent = agents.load(tmp_path, counter=states_sql.HashCounter(torch.randn(5, 4), 3))
    assert agent.beta(obs) > 0 and agent.counter.counts == counter.counts


@pytest.mark.parametrize(
    "changes, chance",
    [({"env_id": "ALE/Pong-v5"}, 0.25), ({"repeat_action_probability": 0.5}, 0.5), ({"env_id": "Surround"}, 0)],
)
def test_the_game_is_as_sticky_as_in_training(changes, chance, tmp_path):
    rainbow_atari.train(tiny(rainbow_atari, tmp_path, total_timesteps=44, **changes))
    layers = states_sql.layers(agents.load(tmp_path).env)
    assert sum(getattr(layer, "repeat_action_probability", 0) for layer in layers[:-1]) == chance


def test_a_live_run_gives_its_checkpoints_network_and_counter(tmp_path):
    stop_at(states_sql_atari, tiny(states_sql_atari, tmp_path, checkpoint_frequency=50), 100)
    agent, checkpoint = agents.load(tmp_path, cuda=False), torch.load(tmp_path / "checkpoint.pt")
    bias = agent.network.torso[0].bias
    assert torch.equal(bias, checkpoint["agent"]["online.torso.0.bias"]) and bias.any()
    assert agent.step == checkpoint["step"] and agent.counter.frames_seen == checkpoint["density"]["frames_seen"] > 0
    (tmp_path / "config.json").write_text(json.dumps(config(tmp_path) | {"script_hashes": ["another"]}))
    with pytest.raises(CommandError, match="from another run"):
        agents.load(tmp_path)


def test_a_copy_acts_and_sets_beta_by_its_own_rules(tmp_path, capsys):
    path = edited_copy(states_sql_atari, tmp_path / "mine.py", "(obs)).argmax(1)", "(obs)).argmin(1)")
    path.write_text(path.read_text("utf-8").replace("(beta_min + kappa * count)", "(7 + 0 * count)"), "utf-8")
    copy = load_script(path)
    agent = agents.load(copy.train(tiny(copy, tmp_path / "run", total_timesteps=44)), script=str(path))
    obs, _ = agent.env.reset(seed=0)
    assert agent.act(obs) == agent.q(obs).argmin() != agent.q(obs).argmax() and agent.beta(obs) == 7
    assert not capsys.readouterr().err
    with pytest.raises(CommandError, match="another kind of task"):
        agents.load(tmp_path / "run", script=states_sql.__file__)


def test_a_state_of_another_shape_is_named(tmp_path):
    agent = agents.load(states_sql.train(small(tmp_path)))
    with pytest.raises(CommandError, match=r"shape \(4,\).*not \(1, 4\)"):
        agent.act(np.zeros((1, 4)))


def test_loading_leaves_the_callers_generators_alone(tmp_path):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    states_sql.train(small(tmp_path))
    before = states()
    agents.load(tmp_path).beta(np.zeros(4))
    assert states() == before


def test_a_model_that_is_a_program_is_not_run(tmp_path):
    class Program:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    states_sql.train(small(tmp_path))
    torch.save(Program(), tmp_path / "model.pt")
    with pytest.raises(CommandError, match=r"model\.pt is missing or damaged"):
        agents.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_running_statistics_are_those_of_training_and_stay_so(own_task, tmp_path, monkeypatch):
    wrappers = ("gymnasium.wrappers:NormalizeObservation",)
    made = spy(monkeypatch, states_sql, "read_states", lambda env: env)
    states_sql.train(small(tmp_path / "run", env_id="mine:Corridor-v0", wrappers=wrappers))
    trained = made[0].obs_rms
    agent = agents.load(tmp_path / "run")
    for _ in "as loaded", "for a video":
        first, _ = agent.env.reset(seed=0)
        for _ in range(5):
            agent.env.step(1)
        assert agent.env.reset(seed=0)[0] == first == pytest.approx((20 - trained.mean) / np.sqrt(trained.var))
        agent.turn_on_screen()


@pytest.mark.parametrize("shape", [(12, 12, 3), (3, 12, 12), (12, 12)])
def test_a_model_of_the_release_reads_states_as_it_did(shape, own_task, tmp_path):
    """That release took any three axes as [H, W, C] and divided them by 255, and flattened two without scaling."""
    gym.register("Pictures-v0", sys.modules["mine"].Corridor, max_episode_steps=20, kwargs={"shape": shape})
    states_sql.train(small(tmp_path, env_id="Pictures-v0"))
    conv = torch.nn.Conv2d(shape[-1], 16, 3) if len(shape) == 3 else None
    layers = torch.nn.Sequential(torch.nn.LazyLinear(16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
    raw = torch.tensor(gym.make("Pictures-v0").reset()[0][None]).float()
    expected = layers((conv(raw.permute(0, 3, 1, 2) / 255).relu() if conv else raw).flatten(1))[0]
    torch.save(torch.nn.ModuleDict({"conv": conv, "layers": layers}).state_dict(), tmp_path / "model.pt")
    today = config(tmp_path)
    old = {name: today[name] for name in ("algorithm", "script", "script_hashes", "density", "finished")}
    flags = {name: x for name, x in today["args"].items() if name not in ("wrappers", "env_kwargs", "anneal_lr")}
    (tmp_path / "config.json").write_text(json.dumps(old | {"format_version": 2, "args": flags}))
    agent = agents.load(tmp_path)
    np.testing.assert_allclose(agent.q(agent.env.reset()[0]), expected.detach(), atol=1e-6)
