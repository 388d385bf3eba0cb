import decimal
import math

import numpy as np
import pytest
import torch

from rainbow_atari import greedy_target
from states_sql_atari import inverse_temperature

BETAS = [10.0**power for power in range(-7, 8)]
SUPPORT = torch.linspace(-10, 10, 51)


def exact_mellowmax(q, beta):
    with decimal.localcontext(prec=60, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN):
        beta = decimal.Decimal(beta)
        return float((sum((beta * decimal.Decimal(value)).exp() for value in q) / len(q)).ln() / beta)


def slow_project(atoms, probs, support):
    result = np.zeros(len(support))
    for atom, mass in zip(np.clip(atoms, support[0], support[-1]), probs):
        upper = min(np.searchsorted(support, atom, side="right"), len(support) - 1)
        share = (atom - support[upper - 1]) / (support[upper] - support[upper - 1])
        result[upper] += mass * share
        result[upper - 1] += mass * (1 - share)
    return result


def next_state(batch=16, actions=6):
    """Distributions on [-4, 4], so that no target is clipped, with their means, rewards and discounts."""
    probs = (3 * torch.randn(batch, actions, 51)).masked_fill(SUPPORT.abs() > 4, -math.inf).softmax(2)
    return probs @ SUPPORT, probs, torch.rand(batch) * 2 - 1, torch.tensor([0.99, 0.9, 0.5, 0.0]).repeat(batch // 4)


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("actions", [2, 18])
def test_mellowmax_is_accurate_in_float32_and_obeys_lemma_2_3_1(soft, beta, actions):
    q = torch.randn(12, actions) * torch.tensor([1e-3, 1.0, 5.0]).repeat(4)[:, None] + torch.randn(12, 1)
    value = soft.mellowmax(q, torch.full((12,), beta))
    assert value.dtype == torch.float32
    np.testing.assert_allclose(value, [exact_mellowmax(row, beta) for row in q.tolist()], rtol=0, atol=5e-6)
    assert (value <= q.amax(1)).all() and (value >= q.amax(1) - math.log(actions) / beta - 2e-6).all()


def test_inverse_temperature():
    beta = inverse_temperature(torch.tensor([0, 100.0], dtype=torch.float64), 0.01, 1e-7)
    torch.testing.assert_close(beta, torch.tensor([1e-7, 1.0]), rtol=1e-6, atol=0)


@pytest.mark.parametrize("low, high, atoms", [(-10, 10, 51), (0, 1, 2), (-3, 7, 11), (100, 101, 21)])
def test_projection_matches_a_loop_and_keeps_all_mass(script, low, high, atoms):
    support = torch.linspace(low, high, atoms)
    rewards = torch.tensor([0, 0.4, 1, -1, 0.123, 10, -10, 1e7, -1e7, high])  # on atoms, between them, and out of range
    moved = torch.cat([rewards[:, None] + discount * support for discount in (0.0, 0.99, 1.0)])
    probs = torch.randn(len(moved), atoms).softmax(1)
    projected = script.project(moved, probs, support)
    np.testing.assert_allclose(projected.sum(1), 1, atol=1e-6)
    exact = np.linspace(low, high, atoms)
    np.testing.assert_allclose(
        projected, [slow_project(*row, exact) for row in zip(moved.numpy(), probs.numpy())], atol=1e-5
    )


def test_the_mean_of_the_target_is_reward_plus_mellowmax(soft):
    q, probs, rewards, discounts = next_state()
    beta = torch.logspace(-7, 7, 16)  # one for each state
    expected = rewards + discounts * torch.tensor([exact_mellowmax(*pair) for pair in zip(q.tolist(), beta.tolist())])
    torch.testing.assert_close(soft.soft_target(q, probs, rewards, discounts, SUPPORT, beta) @ SUPPORT, expected)
    torch.testing.assert_close(soft.soft_target(q, q, rewards, discounts, None, beta), expected)


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("relative", [True, False])
def test_the_shift_is_the_entropy_term(soft, beta, relative):
    q = torch.randn(16, 6)
    policy = (beta * q.double()).softmax(1)
    entropy = torch.special.entr(policy).sum(1)
    shift = soft.soft_target(
        q, torch.zeros(16, 6), torch.zeros(16), torch.ones(16), None, torch.full((16,), beta), relative
    )
    np.testing.assert_allclose(shift, (entropy - relative * math.log(6)) / beta, rtol=1e-5, atol=2e-6)
    assert not relative or ((shift <= 1e-6) & (shift >= -math.log(6) / beta - 1e-6)).all()


def test_double_q_mixes_the_target_network_under_the_online_policy(soft):
    _, probs, rewards, discounts = next_state()
    online = torch.randn(16, 6)
    target = soft.soft_target(online, probs, rewards, discounts, SUPPORT, torch.full((16,), 2.0))
    support = SUPPORT.double().numpy()
    for row, q, p, reward, discount in zip(
        target, online.double().numpy(), probs.numpy(), rewards.tolist(), discounts.tolist()
    ):
        policy = np.exp(2 * q) / np.exp(2 * q).sum()
        shift = (-(policy * np.log(policy)).sum() - math.log(6)) / 2
        np.testing.assert_allclose(
            row, slow_project(reward + discount * (support + shift), policy @ p, support), atol=1e-5
        )


@pytest.mark.parametrize("support", [SUPPORT, None])
def test_an_infinite_beta_gives_rainbows_target(soft, support):
    q, probs, rewards, discounts = next_state()
    inputs = torch.randn(16, 6), q if support is None else probs, rewards, discounts, support
    torch.testing.assert_close(soft.soft_target(*inputs, torch.full((16,), 1e20)), greedy_target(*inputs))


def test_the_printed_shift_puts_a_new_state_on_the_top_atom(soft):
    q, probs, rewards, _ = next_state()
    target = soft.soft_target(q, probs, rewards, torch.full((16,), 0.99), SUPPORT, torch.full((16,), 1e-7), False)
    np.testing.assert_allclose(target[:, -1], 1, atol=1e-6)


def test_temperature_metrics(soft):
    metrics = soft.temperature_metrics(torch.tensor([[0.0, 0.0, -1e9, -1e9]]).repeat(11, 1), torch.arange(1.0, 12))
    expected = {"beta_p10": 2, "beta_p50": 6, "beta_p90": 10, "entropy": 0.5}
    assert {name.removeprefix("temperature/"): value.item() for name, value in metrics.items()} == pytest.approx(
        expected
    )
