"""Which runs are pooled, and how methods are compared."""

import numpy as np
import pandas as pd
import pytest

from cleanrl_style.report import aggregates, page
from cleanrl_style.runs import METHODS, read_table


@pytest.mark.parametrize(
    "run, label, thesis",
    [
        ({}, "states_sql", True),
        ({"algorithm": "sql"}, "sql_beta_100", True),
        ({"algorithm": "sql", "beta": 10}, "sql_beta_10", True),
        ({"algorithm": "sql", "beta": 30.0}, "sql (beta=30)", False),
        ({"algorithm": "sql", "schedule": "linear", "kappa": 0.1}, "sql_linear (kappa=0.1)", False),
        ({"algorithm": "rainbow", "n_step": 1}, "rainbow (n_step=1)", False),
        ({"kappa": 0.0100000001}, "states_sql (kappa=0.0100000001)", False),
        ({"noisy": False, "channels": [32, 64, 64]}, "states_sql (channels=32 64 64, noisy=False)", False),
        ({"total_timesteps": 100_000}, "states_sql (total_timesteps=100000)", False),
        ({"checkpoint_frequency": 5}, "states_sql (checkpoint_frequency=5)", True),
        ({"env_id": "ALE/Breakout-v5"}, "states_sql (sticky_actions=True)", False),
        ({"config": {"density": "Mine()"}}, "states_sql (density=Mine())", False),
        ({"config": {"density": "CTS(size=6, levels=8)"}}, "states_sql (density=CTS(size=6, levels=8))", False),
        ({"config": {"script": "mine.py"}, "extra": 2}, "states_sql (extra=2, script=mine.py)", False),
        ({"config": {"algorithm": "mine", "script": "mine.py"}}, "mine (script=mine.py)", False),
        ({"config": {"args": {"env_id": "Breakout", "seed": 1}}}, "states_sql", True),
        ({"seed": 9, "cuda": False, "compile": True, "track": True, "exp_name": "x"}, "states_sql", True),
    ],
)
def test_labels_and_where_the_thesis_stands_beside_them(add_run, study, run, label, thesis):
    add_run(**run)
    made, _ = study()
    row = made.tables["scores"].iloc[0]
    assert (row.game, row.method, pd.notna(row.thesis_score)) == ("breakout", label, thesis)
    assert ("; thesis" in page.summary(made)) == thesis


def test_only_equal_settings_are_pooled(add_run, study):
    add_run(1.0, seed=1)
    add_run(3.0, seed=2, cuda=False)
    add_run(10.0, seed=3, checkpoint_frequency=5)
    add_run(20.0, seed=4, kappa=10.0)
    add_run(30.0, seed=5, kappa=2.0)
    assert study()[0].tables["scores"][["method", "score", "seeds"]].values.tolist() == [
        ["states_sql", 2, 2],
        ["states_sql (checkpoint_frequency=5)", 10, 1],
        ["states_sql (kappa=2)", 30, 1],
        ["states_sql (kappa=10)", 20, 1],
    ]


def test_a_repeated_seed_counts_once(add_run, study):
    first, second = add_run(1.0), add_run(9.0, exp_name="again")
    made, notes = study()
    row = made.tables["scores"].iloc[0]
    assert (row.score, row.seeds, pd.isna(row.low)) == (1, 1, True)
    assert f"{second} (the same as {first})" in notes


@pytest.mark.parametrize(
    "second, warned",
    [
        ({"seed": 2, "config": {"script_hashes": ["bbbb"]}}, True),
        ({"env_id": "Pong", "config": {"script_hashes": ["bbbb"]}}, True),  # the aggregates pool games
        ({"kappa": 1.0, "config": {"script_hashes": ["aaaa", "bbbb"]}}, True),  # resumed after an edit
        ({"kappa": 1.0, "config": {"script_hashes": ["bbbb"]}}, False),
        ({"seed": 2}, False),
    ],
)
def test_pooling_script_versions_gets_a_warning(add_run, study, second, warned):
    add_run()
    add_run(**second)
    assert ("pools 2 versions of its script" in study()[1]) == warned


def test_aggregates_use_the_games_that_every_method_has(add_run, study):
    for seed, (breakout, freeway) in enumerate([(1.7, 29.6), (30.5, 29.6)]):  # random or human, and human
        add_run(breakout, seed=seed)
        add_run(freeway, seed=seed, env_id="Freeway")
        add_run(1e6, seed=seed, env_id="Alien")
    add_run(1.7, "rainbow")
    add_run(14.8, "rainbow", env_id="Freeway")
    for algorithm in "states_sql", "rainbow":
        add_run(5.0, algorithm, env_id="Adventure")
    made, notes = study()
    means = made.tables["aggregates"].query("statistic == 'mean'")[["value", "low", "high", "games"]]
    np.testing.assert_allclose(means, [[0.25, np.nan, np.nan, 2], [0.75, 0.5, 1, 2]])
    comparison = made.tables["comparisons"].iloc[0]
    assert comparison[["games", "won", "tied", "lost"]].tolist() == [3, 2, 1, 0]
    assert comparison.probability_of_improvement == pytest.approx((0.5 + 0.75 + 1) / 3)
    assert "rainbow has no finished run of alien." in notes
    assert "Fewer than 2 seeds: states_sql on adventure (1)." in notes
    assert "a human and a random score: adventure." in notes
    assert "some method lacks the game: alien." in notes


def test_methods_with_no_game_in_common_are_not_compared(add_run, study):
    add_run()
    add_run(algorithm="rainbow", env_id="Pong")
    made, _ = study()
    assert made.tables["aggregates"].empty and made.tables["comparisons"].empty
    assert page.summary(made).count("None: no game has") == 2


def test_each_variant_is_compared_by_itself(add_run, study):
    add_run(2.0, "rainbow", total_timesteps=100_000)
    add_run(1.0, total_timesteps=100_000, shuffle_beta=True)
    add_run(3.0, total_timesteps=100_000)
    made, _ = study()
    rows = made.tables["comparisons"].replace(made.short_names)
    assert rows[["method", "against", "won", "probability_of_improvement"]].values.tolist() == [
        ["states_sql", "rainbow", 1, 1],
        ["states_sql (shuffle_beta=True)", "rainbow", 0, 0],
        ["states_sql", "states_sql (shuffle_beta=True)", 1, 1],
    ]
    assert page.summary(made).count("total_timesteps=100000") == 1
    assert "; thesis" not in page.summary(made)


def test_table_b1_as_runs_gives_the_thesis_figures(add_run, study):
    for row in read_table("thesis_scores"):
        algorithm, flags = METHODS[row["method"]]
        add_run(float(row["score"]), algorithm, env_id=row["game"], **flags)
    made, notes = study("thesis")
    scores = made.tables["scores"]
    assert len(scores) == 120 and scores.score.equals(scores.thesis_score)
    means = made.tables["aggregates"].query("statistic == 'mean'").set_index("method")
    assert list(means.index) == list(METHODS)
    expected = [[0.533, 0.533, 18, 0.8], [0.267, 0.267, 18, 0.8]]
    columns = ["value", "thesis_value", "games", "confidence"]
    np.testing.assert_allclose(means.loc[["states_sql", "rainbow"], columns], expected, atol=5e-4)
    first = made.tables["comparisons"].iloc[0]
    assert first[["against", "games", "won", "thesis_won"]].tolist() == ["rainbow", 20, 18, 18]
    assert "riverraid, solaris." in notes and "River Raid's" in notes


def test_the_thesis_baselines_narrow_every_interval_to_80_percent(add_run, study):
    scores = np.array([3.0, 4.0, 9.0, 20.0])
    for seed, score in enumerate(scores):
        add_run(score, seed=seed)
    tables = study("thesis")[0].tables
    half_width = 1.6377 * scores.std(ddof=1) / 2  # t's 90th percentile with 3 degrees of freedom
    assert (
        tables["scores"].high[0] == pytest.approx(9 + half_width, abs=1e-3) == tables["learning_curves"].high.iloc[-1]
    )
    expected = aggregates.bootstrap(aggregates.mean, [(scores - 1.7) / (31.8 - 1.7)], confidence=0.8)
    assert tuple(tables["aggregates"].loc[0, ["value", "low", "high"]]) == pytest.approx(expected)
