"""The study of a fixed log, against slow and obvious versions."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import ROOT, cells

from results.fixed_log import tabular
from results.fixed_log.mdps import GAMMA, Log, greedy, random_log, random_mdps

# A log of three states and two actions, as (s, a, r, s′).
SAMPLES = [(0, 0, 1.0, 1), (0, 0, 0.0, 2), (0, 0, -0.4, 1), (0, 1, 0.5, 0), (0, 1, 0.1, 1)]
SAMPLES += [(1, 0, -1.0, 2), (1, 1, 2.0, 1), (1, 1, -1.0, 0), (2, 0, 0.3, 1), (2, 1, -0.6, 2)]


def small_log():
    counts, sums = np.zeros((1, 3, 2, 3)), np.zeros((1, 3, 2))
    for s, a, r, after in SAMPLES:
        counts[0, s, a, after] += 1
        sums[0, s, a] += r
    return Log(counts, sums / counts.sum(3))


@pytest.mark.parametrize("method", tabular.METHODS)
def test_each_method_ends_where_repeated_passes_over_the_samples_do(method):
    def mellowmax(q, beta):
        return math.log(sum(math.exp(beta * value) for value in q) / len(q)) / beta

    def beta(state):
        return 1e-7 + 0.3 * sum(s == state for s, *_ in SAMPLES)

    value = {
        "Maximum": lambda q, s: max(q),
        "Fixed β": lambda q, s: mellowmax(q, 0.3),
        "Shuffled": lambda q, s: sum(mellowmax(q, beta(other)) for *_, other in SAMPLES) / len(SAMPLES),
        "StaTeS-SQL": lambda q, s: mellowmax(q, beta(s)),
    }[method.replace("Tuned shuffle", "Shuffled")]
    q = np.zeros((3, 2))
    for _ in range(100):
        targets = [(s, a, r + GAMMA * value(q[after], after)) for s, a, r, after in SAMPLES]
        q = np.array([[np.mean([y for *pair, y in targets if pair == [s, a]]) for a in (0, 1)] for s in (0, 1, 2)])
    (learned,) = tabular.learn(method, 0.3, small_log())
    assert learned - learned.mean() == pytest.approx(q - q.mean(), abs=1e-4)


def test_a_score_is_the_discounted_return_between_the_uniform_policys_and_the_best_of_all():
    model = small_log().model()

    def mean_return(policy):
        there, total = np.full(3, 1 / 3), 0
        for step in range(600):
            total += GAMMA**step * (there[:, None] * policy * model.rewards[0]).sum()
            there = ((there[:, None] * policy)[..., None] * model.moves[0]).sum((0, 1))
        return total

    policies = [np.eye(2)[list(actions)] for actions in itertools.product((0, 1), repeat=3)]
    returns, uniform = np.array([*map(mean_return, policies)]), mean_return(np.full((3, 2), 0.5))
    scores = [model.score(policy[None]).item() for policy in policies]
    assert scores == pytest.approx((returns - uniform) / (returns.max() - uniform))


@pytest.mark.parametrize("even", [True, False])
def test_a_log_has_its_samples_every_action_and_the_planned_noise(even):
    rng = np.random.default_rng(0)
    mdps = random_mdps(30, rng)
    log = random_log(mdps, 100_000, 3, even, rng)
    tries = log.counts.sum(3)
    assert ((mdps.moves == 0.5).sum(3) == 2).all() and not log.counts[mdps.moves == 0].any()
    assert (tries.sum((1, 2)) == 100_000).all() and tries.min() >= 1
    assert mdps.rewards.std() == pytest.approx(0.3, rel=0.03)
    assert ((log.mean_rewards - mdps.rewards) * np.sqrt(tries)).std() == pytest.approx(3, rel=0.03)
    assert np.log(tries.sum(2)).std(1).mean() == pytest.approx(0 if even else 1.5, abs=0.1)


def test_the_maximum_finds_the_optimum_from_a_log_without_error():
    mdps = random_mdps(5, np.random.default_rng(0))
    q = tabular.learn("Maximum", np.inf, Log(2 * mdps.moves, mdps.rewards))
    assert mdps.score(q) == pytest.approx(1)
    assert (greedy(q) != greedy(mdps.rewards)).any()  # looking ahead matters


def test_the_constants_are_the_best_in_tuning_and_a_lead_is_a_paired_t_interval():
    tuning, scores = (pd.read_csv(ROOT / "results/fixed_log" / name) for name in ("tuning.csv", "scores.csv"))
    best = tuning.loc[tuning.groupby(["log", "method"])["score"].idxmax()].set_index(["log", "method"])["constant"]
    for name, *row in cells(tabular.fixed_log_table(ROOT / "results")):
        mine = scores[scores["log"] == name]
        assert [*mine[["beta", "kappa"]].iloc[0]] == [best[name, "Fixed β"], best[name, "StaTeS-SQL"]]
        low, high = stats.ttest_rel(mine["StaTeS-SQL"], mine["Shuffled"]).confidence_interval()
        assert row[5].endswith(f"({low:+.3f} to {high:+.3f})")


def test_the_stored_scores_are_what_the_code_gives():
    name = "Uneven, 1,000, σ 1"
    stored = pd.read_csv(ROOT / "results/fixed_log/scores.csv").query("log == @name")
    mdps, log = tabular.draw(name, 2, tabular.MDPS)
    scores = mdps.score(tabular.learn("StaTeS-SQL", stored["kappa"].iloc[0], log))
    assert scores.mean() == pytest.approx(stored["StaTeS-SQL"].mean(), abs=1e-3)
