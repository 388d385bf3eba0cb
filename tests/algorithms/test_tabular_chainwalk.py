import math
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support import read_csv

import tabular_chainwalk as chainwalk
from tabular_chainwalk import Args, expected_return, learn, make_methods, mellowmax, optimal_values, run_study, train

TINY = Args(chain_lengths=(3,), runs=4, episodes=12, betas=(10,), kappas=(0.1,))


def scalar_run(beta_of, m, args, run):
    """One run in plain Python, on that run's share of the study's random numbers. Returns Q, n before each episode."""
    rng = np.random.default_rng([args.seed, m])
    q, n, t, history = [[0.0, 0.0] for _ in range(m)], [0] * m, 0, []
    for _ in range(args.episodes):
        history.append((np.array(q), np.array(n)))
        s = 0
        for step in range(m):
            t += 1
            uniform, normal = rng.random(args.runs)[run], rng.standard_normal(args.runs)[run]
            greedy = [a for a in (0, 1) if q[s][a] == max(q[s])]
            a = int(uniform < args.epsilon / 2 + (1 - args.epsilon) * greedy.count(1) / len(greedy))
            won = s == m - 1 and a == 1
            s_next = min(s + 1, m - 1) if a else max(s - 1, 0)
            target = (1 if won else -0.1) + args.reward_noise * normal
            if not (won if args.ending == "goal" else step == m - 1):
                beta = beta_of(n[s_next], t)
                if beta == math.inf:
                    target += args.gamma * max(q[s_next])
                else:
                    target += args.gamma * math.log(sum(math.exp(beta * value) for value in q[s_next]) / 2) / beta
            q[s][a] = (1 - args.learning_rate) * q[s][a] + args.learning_rate * target
            n[s] += 1
            s = s_next
    return history


@pytest.mark.parametrize("ending", ["goal", "horizon"])
@pytest.mark.parametrize(("m", "learning_rate"), [(1, 1.0), (4, 1.0), (4, 0.5)])
@pytest.mark.parametrize(
    ("method", "beta_of"),
    [
        ("q_learning", lambda n, t: math.inf),
        ("sql_beta_10", lambda n, t: 10),
        ("sql_linear_0.1", lambda n, t: 0.1 * t),
        ("states_sql", lambda n, t: 0.02 + 0.3 * n),
    ],
)
def test_matches_a_scalar_version(method, beta_of, m, learning_rate, ending):
    settings = {"kappa": 0.3, "beta_min": 0.02, "gamma": 0.9, "epsilon": 0.2, "reward_noise": 0.7, "seed": 5}
    args = replace(TINY, episodes=30, ending=ending, learning_rate=learning_rate, **settings)
    history = [(q.copy(), n.copy()) for q, n in learn(make_methods(args)[method], m, args)]
    for run in range(args.runs):
        for (q, n), (scalar_q, scalar_n) in zip(history, scalar_run(beta_of, m, args, run), strict=True):
            np.testing.assert_allclose(q[run], scalar_q, atol=1e-10)
            assert n[run].tolist() == scalar_n.tolist()


def test_mellowmax_runs_from_the_mean_to_the_maximum():
    q = np.random.default_rng(0).normal(size=(6, 4))
    beta = np.linspace(0.1, 5, 6)
    np.testing.assert_allclose(mellowmax(q, beta), np.log(np.exp(beta[:, None] * q).mean(axis=1)) / beta)
    np.testing.assert_allclose(mellowmax(q, 1e-14), q.mean(axis=1), atol=1e-12)
    np.testing.assert_allclose(mellowmax(q, 1e14), q.max(axis=1), atol=1e-12)


@pytest.mark.parametrize(
    ("table", "epsilon"),
    [([[0, 1], [0, 1], [0, 1]], 0.3), ([[0, 0], [-1, 2], [3, 3]], 0.001), ([[0, 1], [1, 0]], 0.5), ([[0, 0]], 0)],
)
def test_expected_return_matches_rollouts(table, epsilon):
    rng = np.random.default_rng(0)
    q, m, episodes = np.array(table, dtype=float), len(table), 200_000
    s, returns = np.zeros(episodes, dtype=int), np.zeros(episodes)
    for _ in range(m):
        greedy = (q[s] + rng.uniform(0, 1e-6, (episodes, 2))).argmax(axis=1)
        a = np.where(rng.random(episodes) < epsilon, rng.integers(2, size=episodes), greedy)
        returns += np.where((s == m - 1) & (a == 1), 1, -0.1) + rng.normal(size=episodes)
        s = np.clip(s + 2 * a - 1, 0, m - 1)
    assert expected_return(q[None], epsilon)[0] == pytest.approx(returns.mean(), abs=4 * returns.std() / episodes**0.5)


@pytest.mark.parametrize(("m", "gamma"), [(1, 0.99), (25, 0.99), (5, 0.5), (5, 1.0)])
def test_optimal_values_match_value_iteration(m, gamma):
    v = np.zeros(m)
    for _ in range(200):
        left = -0.1 + gamma * np.append(v[0], v[:-1])
        right = np.append(-0.1 + gamma * v[1:], 1)
        v = np.maximum(left, right)
    np.testing.assert_allclose(optimal_values(m, gamma), v)


def bellman_iterates(seed, betas, gamma, soft_value=mellowmax):
    """Hard and soft value iteration from one start, on a random MDP of 6 states and 3 actions."""
    rng = np.random.default_rng(seed)
    transitions, rewards = rng.dirichlet(np.ones(6), size=(6, 3)), rng.normal(size=(6, 3))
    hard = soft = rng.normal(size=(6, 3))
    for beta in betas:
        hard = rewards + gamma * transitions @ hard.max(axis=1)
        soft = rewards + gamma * transitions @ soft_value(soft, beta)
        yield hard, soft


@pytest.mark.parametrize("seed", range(5))
def test_lemma_4_2_1_soft_values_stay_just_below_hard_ones(seed):
    betas, gamma = 10 ** np.random.default_rng(seed).uniform(-1, 3, 60), 0.9
    for k, (hard, soft) in enumerate(bellman_iterates(seed, betas, gamma), start=1):
        gap = math.log(3) * sum(gamma ** (k - i) / betas[i - 1] for i in range(1, k + 1))
        assert np.all(hard - gap <= soft) and np.all(soft <= hard)


def test_lemma_4_2_1_fails_for_log_sum_exp():
    hard, soft = next(bellman_iterates(0, [1.0], 0.9, lambda q, beta: np.log(np.exp(beta * q).sum(axis=1)) / beta))
    assert np.all(soft > hard)


@pytest.mark.parametrize("seed", range(3))
def test_lemma_4_2_2_a_growing_beta_reaches_the_optimum_and_a_fixed_one_does_not(seed):
    def errors(betas):
        iterates = list(bellman_iterates(seed, betas, gamma=0.8))
        return [abs(soft - iterates[-1][0]).max() for _, soft in iterates]

    growing = errors(chainwalk.states_beta(np.arange(3000), kappa=1, beta_min=1e-7))
    assert growing[-1] < growing[300] / 9 and growing[-1] < 2e-3  # the error falls as 1/β
    assert errors(np.ones(300))[-1] > 0.1


def test_means_agree_with_an_independent_implementation():
    reference = {"q_learning": 0.717, "sql_beta_10": 0.741, "sql_linear_0.01": 0.762, "states_sql": 0.770}
    summary = run_study(Args(chain_lengths=(3,), betas=(10,), kappas=(0.01,)))["summary"]
    assert [row["method"] for row in summary] == list(reference)
    for row in summary:  # both sides have a sampling error, and the reference is rounded
        tolerance = 3 * math.sqrt(2) * row["standard_error"] + 0.0005
        assert row["mean_return"] == pytest.approx(reference[row["method"]], abs=tolerance)


def test_files_hold_the_statistics_of_the_runs(tmp_path):
    args = replace(TINY, out_dir=tmp_path, kappa=0.5, beta_min=0.1)
    train(args)
    histories = [scalar_run(lambda n, t: 0.1 + 0.5 * n, 3, args, run) for run in range(args.runs)]
    q, n = (np.array([[tables[i] for tables in history] for history in histories]) for i in (0, 1))
    returns = np.array([expected_return(run, args.epsilon) for run in q])  # [runs, episodes]
    error = q.max(axis=-1) - optimal_values(3, args.gamma)  # [runs, episodes, states]

    for name, mean, standard_error, per_run in [
        ("summary", "mean_return", "standard_error", returns.mean(axis=1)),
        ("learning_curves", "mean_return", "standard_error", returns),
        ("value_error", "bias", "bias_standard_error", error.mean(axis=2)),
        ("value_error", "absolute_error", "absolute_standard_error", abs(error).mean(axis=2)),
        ("beta_by_state", "mean_beta", "standard_error", 0.1 + 0.5 * n[:, [9, 11]].reshape(args.runs, -1)),
    ]:
        rows = [row for row in read_csv(tmp_path / f"{name}.csv") if row["method"] == "states_sql"]
        written = np.array([[float(row[mean]), float(row[standard_error])] for row in rows])
        np.testing.assert_allclose(written[:, 0], per_run.mean(axis=0), atol=1e-10)
        np.testing.assert_allclose(written[:, 1], per_run.std(axis=0, ddof=1) / math.sqrt(args.runs), atol=1e-10)
    assert list(read_csv(tmp_path / "summary.csv")[0]) == ["chain_length", "method", "mean_return", "standard_error"]
    for name in ("learning_curves", "diagnostics"):
        with Image.open(tmp_path / f"{name}.png") as picture:
            assert (0xD5, 0x5E, 0x00) in {colour for _, colour in picture.convert("RGB").getcolors(2**24)}


def test_a_result_depends_on_the_seed_but_not_on_the_rest_of_the_study():
    alone = run_study(TINY)["summary"]
    among_others = run_study(replace(TINY, chain_lengths=(2, 3, 3), betas=(1, 10, 10.0)))["summary"]
    assert len(among_others) == 2 * 5 and all(row in among_others for row in alone)
    assert run_study(replace(TINY, seed=2))["summary"] != alone
