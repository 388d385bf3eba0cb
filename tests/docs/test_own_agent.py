"""These tests run the code on the page docs/own-agent.md."""

import re
import shlex
import sys
from dataclasses import asdict
from textwrap import indent
from types import ModuleType

import gymnasium as gym
import numpy as np
import pytest
import torch
import tyro
from gymnasium.spaces import Dict, Discrete, MultiBinary
from support import ROOT, rows, same_weights, small, weights

import cts
import states_sql
from results.fixed_log.network import EDITS

PAGE = (ROOT / "docs/own-agent.md").read_text("utf-8")
RECIPES, SOFT_VALUE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
WARM_START, EVALUATION = RECIPES.split("\n\n")
MASKS, FIXED_LOG = (
    dict(re.findall(rf"^\| {use} \| `(.*)` \| (?:`(.*)`|nothing) \|$", PAGE, re.MULTILINE))
    for use in ("masks", "a log")
)


@pytest.fixture
def page():
    module = ModuleType("page")
    exec(SOFT_VALUE, vars(module))
    return module


@pytest.fixture
def edited(monkeypatch):
    """Makes a copy of states_sql.py with some replacements."""

    def edit(replacements):
        code = states_sql.SOURCES[0].read_text("utf-8")
        for old, new in replacements.items():
            assert code.count(old) == 1
            code = code.replace(old, new)
        monkeypatch.setitem(sys.modules, "edited", script := ModuleType("edited"))
        exec(code, vars(script))
        return script

    return edit


def test_the_commands_for_other_peoples_tasks_train(tmp_path):
    commands = [shlex.split(flags, comments=True) for flags in re.findall(r"^states-sql (.*)", PAGE, re.MULTILINE)]
    own, *others = (tyro.cli(states_sql.Args, args=words) for words in commands)
    assert states_sql.checked(own).env_kwargs == '{"size": 8}' and len(others) == 2
    for number, args in enumerate(others):
        run_dir = states_sql.train(small(tmp_path / str(number), env_id=args.env_id, wrappers=args.wrappers))
        assert rows(run_dir / "episodes.csv")


class Masked(gym.Env):
    """Two steps. In the second, action 0 pays 1 and action 1 pays 2. No other is allowed, nor any at the end."""

    action_space = Discrete(4)
    observation_space = Dict({"observation": Discrete(3), "action_mask": MultiBinary(4)})
    MASKS = np.int8([[0, 0, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return {"observation": 0, "action_mask": self.MASKS[0]}, {}

    def step(self, action):
        assert self.MASKS[self.time, action]
        self.time += 1
        reward = action + 1 if self.time == 2 else 0
        return {"observation": self.time, "action_mask": self.MASKS[self.time]}, reward, self.time == 2, False, {}


gym.register("Masked-v0", Masked, disable_env_checker=True)


def test_with_masks_only_allowed_actions_are_taken_and_averaged(edited, tmp_path):
    script = edited(MASKS)
    assert script.mellowmax(torch.tensor([[1, 2, -torch.inf, -torch.inf]]), torch.tensor([1e-7])) == pytest.approx(1.5)
    quick = {"total_timesteps": 700, "train_frequency": 1, "target_network_frequency": 50, "learning_rate": 1e-2}
    args = script.Args(**asdict(small(tmp_path, env_id="Masked-v0", kappa=0, gamma=1, end_e=0.9, **quick)))
    env = script.make_env(args)
    network = script.QNetwork(args, env.observation_space, 4)
    network.load_state_dict(weights(script.train(args)))
    q = network(torch.tensor(env.reset()[0][None]))
    torch.testing.assert_close(q, torch.tensor([[-torch.inf, -torch.inf, 1.5, 1.5]]), atol=0.02, rtol=0)
    assert all(np.isfinite(list(row.values())).all() for row in rows(tmp_path / "metrics.csv"))


def test_the_copy_for_a_fixed_log_is_the_studys_and_learns_the_logs_rewards(edited, tmp_path, monkeypatch):
    assert FIXED_LOG == EDITS
    monkeypatch.chdir(tmp_path)
    state = np.full(4, 0.1)
    fields = [("obs", float, 4), ("action", int), ("reward", float), ("next_obs", float, 4), ("terminal", bool)]
    np.save("log.npy", np.array([(state, 0, -2, state, True), (state, 1, 3, state, True)], fields))
    script = edited(FIXED_LOG)
    args = script.Args(total_timesteps=300, learning_starts=1, train_frequency=1, run_dir=tmp_path / "run")
    network = script.QNetwork(args, script.make_env(args).observation_space, 2)
    network.load_state_dict(weights(script.train(args)))
    assert network(torch.tensor(state[None]).float())[0].tolist() == pytest.approx([-2, 3], abs=0.02)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "LunarLander-v3"])
def test_evaluating_during_training_logs_returns_and_changes_nothing(env_id, edited, tmp_path):
    end = "        run.finish("
    script = edited({end: indent(EVALUATION.replace("5_000", "100"), " " * 12) + end})
    args = small(tmp_path / "plain", env_id=env_id, wrappers=("gymnasium.wrappers:NormalizeObservation",))
    run_dir = script.train(script.Args(**asdict(args) | {"run_dir": tmp_path / "evaluated"}))
    assert [row["global_step"] for row in rows(run_dir / "metrics.csv") if row.get("eval/return")] == [100, 200, 300]
    assert same_weights(run_dir, states_sql.train(args))


def test_a_run_starts_from_a_trained_model_and_its_counts(edited, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, start = states_sql.train(small("runs/first")), "        target = copy"
    script = edited({start: f"{indent(WARM_START, ' ' * 8)}\n{start}"})
    second = script.train(script.Args(**asdict(small("runs/second", seed=2, learning_rate=1e-9))))
    torch.testing.assert_close(weights(second), weights(first))
    counted = [sum(torch.load(run / "density.pt")["_extra_state"].values()) for run in (first, second)]
    assert counted == [50 * 8, 100 * 8]


@pytest.mark.parametrize("counter", ["hash", "CTS"])
def test_the_value_is_soft_until_the_next_state_has_been_trained(page, counter):
    if counter == "hash":
        density, a, b = states_sql.HashCounter(torch.randn(9, 2), 16), torch.full((1, 2), 3.0), torch.full((1, 2), -3.0)
    else:
        density, a, b = cts.CTS(size=6), *torch.tensor([0, 255], dtype=torch.uint8).view(2, 1, 1, 1)
    q = torch.tensor([[1.0, 2.0, 6.0]])
    for _ in range(20):  # a → b trains Q(a), and never Q(b)
        value, _ = page.soft_value(q, a, b, density, kappa=1.0)
        assert value.item() == pytest.approx(q.mean().item(), abs=1e-3)
    count = density.pseudo_count(a).item()
    value, beta = page.soft_value(q, b, a, density, kappa=0.1)
    assert count > 0.1 and beta.item() == pytest.approx(0.1 * count, abs=1e-6)
    assert value.item() == pytest.approx((beta * q.double()).exp().mean().log().item() / beta.item())


def test_the_query_comes_before_the_update(page):
    obs = torch.zeros(4, 1)
    _, beta = page.soft_value(torch.randn(4, 2), obs, obs, states_sql.HashCounter(obs, 16))
    assert beta.tolist() == pytest.approx([1e-7] * 4)
