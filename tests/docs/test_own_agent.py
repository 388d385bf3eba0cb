"""These tests run the code on the page docs/own-agent.md."""

import re
from collections import Counter
from types import ModuleType

import numpy as np
import pytest
import torch
from support import ROOT

import cts
import states_sql_atari

TEXT = (ROOT / "docs" / "own-agent.md").read_text("utf-8")
CODE = "\n".join(re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL))


@pytest.fixture
def page():
    module = ModuleType("page")
    exec(CODE, vars(module))
    torch.manual_seed(0)
    return module


def test_the_diff_shows_lines_of_the_agent():
    [diff] = re.findall(r"```diff\n(.*?)```", TEXT, re.DOTALL)
    assert {line[1:] for line in diff.splitlines()} <= {line.strip() for line in CODE.splitlines()}


@pytest.mark.parametrize("counter", ["SimHash", "CTS"])
def test_the_value_is_soft_until_the_next_state_has_been_trained(page, counter):
    if counter == "SimHash":
        density, a, b = page.SimHash([1.0, 1.0]), torch.full((1, 2), 3.0), torch.full((1, 2), -3.0)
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
    _, beta = page.soft_value(torch.randn(4, 2), obs, obs, page.SimHash([1.0]))
    assert beta.tolist() == pytest.approx([1e-7] * 4)


def test_the_temperature_is_what_the_script_logs(page):
    q, beta = torch.randn(9, 4), torch.rand(9) * 5
    logged = states_sql_atari.temperature_metrics(q, beta)
    expected = logged["temperature/beta_p50"].item(), logged["temperature/entropy"].item()
    assert page.temperature(q, beta) == pytest.approx(expected)


def test_simhash_counts_like_a_dictionary_of_signs(page):
    density, seen, queried = page.SimHash([1.0, 0.1, 5.0], bits=5), torch.randn(200, 3), torch.randn(50, 3)

    def signs(x):
        return tuple(bool(x.dot(plane) > offset) for plane, offset in zip(density.planes.T, density.offsets))

    for batch in seen.split(64):
        density.update(batch)
    counts = Counter(signs(x) for x in seen)
    assert 1 < len(counts) < len(seen)
    assert density.pseudo_count(queried.double()).tolist() == [counts[signs(x)] for x in queried]


def test_the_typical_count_grows_with_the_updates(page):
    assert 0 < page.typical_count("Breakout", steps=20, batches=1) < page.typical_count("Breakout", 20, 8) <= 8 * 32


def test_the_agent_learns_cartpole_and_its_target_hardens(page):
    returns, temperatures = page.train(seed=1, steps=9_000)
    assert np.mean([value for step, value in returns.items() if step > 7_500]) > 50  # a random policy gets about 22
    (first_beta, first_entropy), *_, (last_beta, last_entropy) = temperatures.values()
    assert first_beta < last_beta and first_entropy > last_entropy


def test_a_seed_decides_a_run_of_the_plain_dqn(page):
    dqn, temperatures = page.train(seed=1, kappa=None, steps=1_200)
    assert not temperatures
    assert page.train(seed=1, kappa=None, steps=1_200)[0] == dqn != page.train(seed=2, kappa=None, steps=1_200)[0]
