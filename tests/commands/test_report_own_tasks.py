"""Comparing methods on any tasks: --measure, --ranges and the differences."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from cleanrl_style.errors import CommandError
from cleanrl_style.presets import SMALL
from cleanrl_style.report import latex, page

DQN = {"kappa": 0.0, "beta_min": 1e9}
RANGES = "game,random,human\nCartPole-v1,0,500\nmine:Grid-v0,-100.5,-0.5\n"


@pytest.fixture
def ranges(tmp_path):
    def write(content=RANGES):
        path = tmp_path / "ranges.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def test_the_area_takes_the_scores_place_in_every_table(add_run, study):
    for seed in 1, 2:
        add_run(episodes=[(1, 30), (500_000, seed)], seed=seed)  # early, and then lost
        add_run(algorithm="rainbow", episodes=[(1, 0), (500_000, 100 * seed)], seed=seed)
    assert study()[0].tables["comparisons"].won.tolist() == [0]
    made, _ = study(measure="area")
    tables, text = made.tables, page.summary(made, made.tables)
    assert tables["scores"].score.tolist() == pytest.approx([1.5, 29.715])
    assert tables["aggregates"].value.tolist() == pytest.approx([-0.2 / 28.8] * 3 + [28.015 / 28.8] * 3)
    assert tables["comparisons"][["won", "probability_of_improvement"]].values.tolist() == [[1, 1]]
    assert tables["differences"].difference.tolist() == pytest.approx([28.215])
    assert "## Areas" in text and "1: 29.71; 2: 29.72" in text and "thesis" not in text
    assert "height of the learning curve" in latex.document(made, tables["scores"])


def test_the_command_compares_by_task_and_over_all_and_pairs_equal_seeds(
    tmp_path, add_run, command, ranges, no_figures
):
    pole, grid = np.random.default_rng(0).normal([[[300]], [[-40]]], 9, (2, 2, 4))
    for seed in range(4):
        add_run(pole[0, seed], SMALL, seed=seed)
        add_run(pole[1, 3 - seed], SMALL, seed=3 - seed, **DQN)
        add_run(grid[0, seed], SMALL, env_id="mine:Grid-v0", seed=seed)
        add_run(grid[1, seed], SMALL, env_id="mine:Grid-v0", seed=seed + 1, **DQN)
    add_run(1.0, SMALL, env_id="Other-v0")
    add_run(0.0, SMALL, env_id="Other-v0", **DQN)
    command("runs", "--ranges", str(ranges()))

    by_task = pd.read_csv(tmp_path / "report/differences.csv").set_index("game")
    assert by_task.paired.to_dict() == {"CartPole-v1": True, "Other-v0": True, "mine:Grid-v0": False}
    tests = {
        "CartPole-v1": (stats.ttest_rel(*pole), 500),
        "mine:Grid-v0": (stats.ttest_ind(*grid, equal_var=False), 100),
    }
    for task, (test, size) in tests.items():
        row, (low, high) = by_task.loc[task], test.confidence_interval()
        assert (row.difference_low, row.difference, row.difference_high) == pytest.approx((low, (low + high) / 2, high))
        assert (row.normalised_difference_low, row.normalised_difference_high) == pytest.approx(
            (low / size, high / size)
        )

    (over_all,) = pd.read_csv(tmp_path / "report/comparisons.csv").itertuples()
    variances = np.array([np.var(x, ddof=1) / 4 for x in ((pole[0] - pole[1]) / 500, *grid / 100)])
    margin = stats.t.ppf(0.975, 3 * variances.sum() ** 2 / (variances**2).sum()) * variances.sum() ** 0.5 / 2
    centre = by_task.normalised_difference.mean()
    assert (over_all.normalised_difference, over_all.normalised_difference_high) == pytest.approx(
        (centre, centre + margin)
    )
    text = (tmp_path / "report/report.md").read_text("utf-8")
    assert f"{centre:+.3f} ({centre - margin:+.3f} to {centre + margin:+.3f}), on the 2 with a range" in text
    assert "+1.00 (one seed)" in text and "a 0 and a 1: Other-v0." in text and "uman-normalised" not in text


def test_ranges_add_to_the_human_scores_and_override_them(add_run, study, ranges):
    add_run(250.0, SMALL)
    add_run(30.5)
    add_run(5.0, env_id="BankHeist", max_episode_frames=400, total_timesteps=100)
    made, notes = study(ranges=ranges(RANGES + "ALE/BankHeist-v5,0,20\n"))
    assert made.tables["scores"].human_normalised.tolist() == [0.5, 0.25, 1]
    assert "no task of these runs: mine:Grid-v0." in notes


@pytest.mark.parametrize(
    "content",
    [
        RANGES,
        ("\ufeff" + RANGES + ",,\n").replace("\n", "\r\n"),
        RANGES.replace(",", ";").replace(".", ","),
        RANGES.replace(",", "\t").encode("utf-16"),
        "Random and human scores,,\n\nHuman,Note, Game ,Random\n500,café, cartpole v1,0\n-0.5,,Grid-v0,-100.5\n",
        RANGES + "CartPole-v1,0,500\n",
        RANGES.replace(",-", ",−"),
    ],
)
def test_a_file_of_ranges_may_come_from_a_spreadsheet(add_run, study, ranges, content):
    add_run(100.0, SMALL)
    add_run(-40.5, SMALL, env_id="mine:Grid-v0")
    made, _ = study(ranges=ranges(content))
    assert made.tables["aggregates"].value.tolist() == pytest.approx([0.4] * 3)


@pytest.mark.parametrize(
    "content, cause",
    [
        ("game,low,high\nCartPole-v1,0,500\n", "lacks random"),
        ("name,random,human\nCartPole-v1,0,500\n", "lacks game"),
        (RANGES + "Other-v0,,5\n", "random in data row 3 must be a plain number"),
        (RANGES + 'Other-v0,0,"1,000"\n', "holds '1,000'"),
        ("game;random;human\nCartPole-v1;0,125;25.000\n", "25.000 could be thousands or decimals"),
        ("game\trandom\thuman\nCartPole-v1\t0\t1,000\n", "1,000 could be thousands or decimals"),
        (RANGES + ",0,5\n", "row 3 names no task"),
        (RANGES + "cartpole-v1,0,200\n", "gives CartPole-v1 two ranges"),
        (RANGES + "Other-v0,5,5\n", "must be above"),
        (RANGES + "Grid-v0,0,5\n", "could be any of mine:Grid-v0, yours:Grid-v0"),
        ("game,random,human\nCartPole-v0,0,200\n", "none of the tasks of these runs: CartPole-v1"),
    ],
)
def test_a_bad_file_of_ranges_is_named_with_its_fault(add_run, study, ranges, content, cause):
    for task in "CartPole-v1", "mine:Grid-v0", "yours:Grid-v0":
        add_run(1.0, SMALL, env_id=task)
    with pytest.raises(CommandError, match=rf"ranges\.csv.*{cause}"):
        study(ranges=ranges(content))
