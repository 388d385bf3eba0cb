"""A run's score and curves."""

import numpy as np
import pytest
from support import BETA_HEADER, ENTROPY_HEADER

from cleanrl_style.report import figures, page
from cleanrl_style.report.loading import load_results
from cleanrl_style.runs import SCRIPTS


def test_a_real_run_has_the_score_that_its_script_printed(tmp_path, study, capsys):
    script = SCRIPTS["sql"]
    small = {"channels": (2,), "kernels": (8,), "strides": (8,), "hidden_units": 8, "cuda": False}
    short = {"total_timesteps": 1000, "learning_starts": 980, "max_episode_frames": 160}
    script.train(script.Args(env_id="Assault", beta=10.0, run_dir=str(tmp_path / "runs"), **small, **short))
    made, notes = study()
    (result,) = made.results
    assert f"Score: {result.score:.2f}, over the last {result.games_in_last_tenth} game(s)" in capsys.readouterr().out
    assert (result.game, result.method.base, notes) == ("assault", "sql_beta_10", "")
    assert made.tables["beta"][["global_step", "beta_p50"]].values.tolist() == [[1000, 10]]


@pytest.mark.parametrize("total", [1000, 1234, 500_000])
def test_the_curve_is_the_scripts_rule_at_every_point(add_run, study, total):
    rng = np.random.default_rng(total)
    steps = sorted({int(0.9 * total), total, *rng.integers(total // 20, total, 15).tolist()})
    episodes = list(zip(steps, rng.integers(-20, 900, len(steps)).tolist()))
    add_run(episodes=episodes, total_timesteps=total)
    expected = []
    for percent in range(1, 101):
        played = [(step, value) for step, value in episodes if 100 * step <= percent * total]
        recent = [game for game in played if 100 * game[0] > (percent - 10) * total] or played[-1:]
        expected.append(np.mean([value for _, value in recent]) if recent else np.nan)
    (result,) = study()[0].results
    np.testing.assert_equal(result.returns, expected)
    assert result.score == np.mean([value for step, value in episodes if step > 0.9 * total])


def test_with_no_game_in_the_last_tenth_the_last_game_counts_and_the_run_is_named(add_run, study):
    directory = add_run(episodes=[(100, 1), (450_000, 7)])
    made, notes = study()
    assert made.results[0].score == 7
    assert f"the last game's: {directory}" in notes


def test_an_unfinished_run_is_read_on_request_and_its_curves_stop_at_its_last_game(add_run, tmp_path):
    directory = add_run(episodes=[(4_000, 1), (9_000, 3), (12_000, 8)], config={"finished": False})
    (directory / "metrics.csv").write_text(ENTROPY_HEADER + "5000,1,2,3,1\n10000,4,5,6,0.5\n12500,7,8,9,0\n")
    empty = add_run(episodes=[], config={"finished": False}, seed=2)
    (result,), notes = load_results(tmp_path / "runs", unfinished=True)
    for curve, expected in (result.returns, [1, 2]), (result.beta[:, 1], [2, 5]), (result.entropy[:, 0], [1, 0.5]):
        np.testing.assert_equal(curve, expected + [np.nan] * 98)
    assert np.isnan(result.score) and notes == [f"Left out, unfinished: {empty}."]


def test_a_mean_curve_starts_when_every_seed_has_ended_a_game(add_run, study):
    add_run(episodes=[(5_000, 1), (500_000, 3)], seed=1)
    add_run(episodes=[(20_000, 3), (500_000, 7)], seed=2)
    curve = study()[0].tables["learning_curves"]
    assert curve[["global_step", "score"]].values[[0, -1]].tolist() == [[20_000, 2], [500_000, 5]]


def test_beta_is_the_median_within_a_hundredth_and_then_over_the_seeds_that_logged_it(add_run, study):
    for seed, scale in enumerate([1, 2, 9]):
        rows = [(100, 1), (200, 2), (5_000, 30), (5_100, 5)]
        lines = "".join(f"{step},{beta * scale / 2},{beta * scale},{beta * scale * 2}\n" for step, beta in rows)
        (add_run(seed=seed) / "metrics.csv").write_text(BETA_HEADER + lines)
    add_run(seed=3)
    (add_run(algorithm="rainbow") / "metrics.csv").write_text("global_step,charts/SPS\n100,5\n")
    assert study()[0].tables["beta"].values.tolist() == [
        ["breakout", "states_sql", 3, 5_000, 2, 4, 8],
        ["breakout", "states_sql", 3, 10_000, 5, 10, 20],
    ]


def test_the_entropy_has_the_same_two_medians_and_its_figure_draws_them(add_run, study):
    for seed, scale in enumerate([0.25, 0.5, 1]):
        rows = [(100, 1), (200, 0.5), (5_000, 0.125), (5_100, 0.25)]
        lines = "".join(f"{step},1,2,3,{entropy * scale}\n" for step, entropy in rows)
        (add_run(seed=seed) / "metrics.csv").write_text(ENTROPY_HEADER + lines)
    (add_run(seed=3) / "metrics.csv").write_text(BETA_HEADER + "100,1,2,3\n")
    made, _ = study()
    table = made.tables["entropy"]
    assert table[["seeds", "global_step", "entropy"]].values.tolist() == [[3, 5_000, 0.25], [3, 10_000, 0.125]]
    assert figures.entropy(made, table).axes[0].lines[0].get_xydata().tolist() == [[5_000, 0.25], [10_000, 0.125]]


def test_an_evaluation_adds_a_column_and_leaves_the_score(add_run, study):
    for seed, returns in enumerate([[10, 20, 30], [40]]):
        lines = "".join(f"{value},5\n" for value in returns)
        (add_run(seed=seed) / "evaluation.csv").write_text("episodic_return,episodic_length\n" + lines)
    add_run(4.0, seed=2)
    made, _ = study()
    row = made.tables["scores"].iloc[0]
    assert (row.score, row.seeds, row.evaluation_score, row.evaluation_seeds) == (2, 3, 30, 2)
    assert "| breakout | 30.00 (2)" in page.summary(made)
