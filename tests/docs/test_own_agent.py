"""These tests run the code on the page docs/own-agent.md."""

import re
from types import ModuleType

import pytest
import torch
from support import ROOT

import cts
import states_sql
import states_sql_atari

CODE = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-agent.md").read_text("utf-8"), re.DOTALL))


@pytest.fixture
def page():
    module = ModuleType("page")
    exec(CODE, vars(module))
    return module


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


def test_the_temperature_is_what_the_scripts_log(page):
    q, beta = torch.randn(9, 4), torch.rand(9) * 5
    for logged in states_sql_atari.temperature_metrics(q, beta), states_sql.metrics(torch.ones(()), q, q, beta):
        expected = logged["temperature/beta_p50"].item(), logged["temperature/entropy"].item()
        assert page.temperature(q, beta) == pytest.approx(expected)


def test_the_typical_count_grows_with_the_updates(page):
    assert 0 < page.typical_count("Breakout", steps=20, batches=1) < page.typical_count("Breakout", 20, 8) <= 8 * 32
