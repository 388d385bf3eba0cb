"""The copy of states_sql.py that learns from a fixed log, and its study."""

import numpy as np
import pandas as pd
import pytest
from support import cells

from results.fixed_log import network, tabular
from results.fixed_log.mdps import Log, random_log, random_mdps, transitions


def test_the_rows_hold_the_tables_counts_and_means_and_have_the_planned_noise():
    rng = np.random.default_rng(0)
    log = random_log(random_mdps(1, rng), 20_000, 3, False, rng)
    rows = transitions(log.counts[0], log.mean_rewards[0], 3, rng)
    counts, sums = np.zeros(log.counts.shape[1:]), np.zeros(log.mean_rewards.shape[1:])
    for obs, action, reward, next_obs, terminal in rows:
        assert obs.sum() == next_obs.sum() == 1 and not terminal
        counts[obs.argmax(), action, next_obs.argmax()] += 1
        sums[obs.argmax(), action] += reward
    assert np.array_equal(counts, log.counts[0]) and sums / counts.sum(2) == pytest.approx(log.mean_rewards[0])
    errors = rows["reward"] - log.mean_rewards[0, rows["obs"].argmax(1), rows["action"]]
    assert errors.std() == pytest.approx(3, rel=0.02)


def test_the_copy_learns_the_tables_values_from_the_log_alone(tmp_path):
    rng = np.random.default_rng(0)
    mdps = random_mdps(1, rng)
    log = Log((2 * mdps.moves).astype(int), mdps.rewards)
    rows = transitions(log.counts[0], log.mean_rewards[0], 0, rng)
    q = network.learn(network.load_copy(tmp_path), rows, **network.flags("Fixed β", 1))
    errors = {beta: (q - tabular.learn("Fixed β", beta, log)[0]).std() for beta in (1, 10)}
    assert errors[1] < 0.05 < errors[10]


def test_the_test_takes_the_best_constants_and_a_stopped_study_repeats_no_run(tmp_path, monkeypatch):
    made, path = [], tmp_path / "fixed_log/network/uneven_1000.csv"

    def scores(_script, _name, stage, method, constant):
        if len(made) == stop:
            raise KeyboardInterrupt
        made.append((stage, method, constant))
        if stage == "tuning":
            return np.array([0.1, 0.3]) - abs(np.log10(constant) - {"Fixed β": 1, "Tuned shuffle": -3}.get(method, -5))
        return np.array([0.1, 0.2, 0.3]) * (1 + tabular.METHODS.index(method))

    monkeypatch.setattr(network, "scores", scores)
    path.parent.mkdir(parents=True)
    for stop in 7, 20:  # noqa: B007
        with pytest.raises(KeyboardInterrupt):
            network.study(None, "", path)
        assert cells(network.network_table(tmp_path)) == []
    stop = None
    network.study(None, "", path)
    assert len(made) == len(set(made)) == 5 + 6 + 6 + 5
    tested = pd.read_csv(path).query("stage == 'test'").groupby("method")["constant"].first()
    assert dict(tested) == dict(zip(tabular.METHODS, [np.inf, 10, 1e-5, 1e-3, 1e-5]))
    (row,) = cells(network.network_table(tmp_path))
    assert row[:6] == ["Uneven, 1,000, σ 1", "0.200", "0.400", "0.600", "0.800", "1.000"]
    assert row[7] == "+0.200 (-0.048 to +0.448)"  # 4.303 · 0.1 / √3 = 0.248
