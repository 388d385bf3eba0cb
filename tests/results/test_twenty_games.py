"""The tables of the thesis's 20 games."""

import csv
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import ROOT, cells

from cleanrl_style.errors import CommandError
from cleanrl_style.report.loading import load_results
from cleanrl_style.report.result import Evaluation
from cleanrl_style.runs import THESIS_GAMES
from results.twenty_games.findings import aggregate_table, game_table, verdict_table

with (ROOT / "cleanrl_style/data/human_random.csv").open() as file:
    RANGES = {row["game"]: (float(row["random"]), float(row["human"])) for row in csv.DictReader(file)}
STATES = load_results(ROOT / "results/quick/test/seed_61")[0][0]
METHODS = {
    "ours": STATES.method,
    "shuffled": STATES.method.marked("shuffle_beta", "True"),
    "rainbow": load_results(ROOT / "results/quick/tuning/confirm/qbert/candidate_f")[0][0].method,
}


def made_up(method, game, seed, level, entropy=0.5):
    """A run whose curve is flat at a human-normalised `level`, and which is 0.5 higher in evaluation."""
    random, human = RANGES[game]
    points, played = random + np.array([level, level + 0.5]) * (human - random)
    columns = {"temperature/entropy": entropy, "temperature/beta_p10": 2, "temperature/beta_p90": 30}
    return replace(
        STATES,
        directory=f"{game}/seed_{seed}",
        game=game,
        method=METHODS[method],
        seed=seed,
        returns=np.full(100, points),
        metrics=pd.DataFrame(columns, range(1, 101)),
        evaluations={"epsilon=0.001": Evaluation(played, 10, 0, 0)},
    )


def study(method, levels):
    """`levels` is by game and seed."""
    return [made_up(method, THESIS_GAMES[game], seed + 1, level) for (game, seed), level in np.ndenumerate(levels)]


def values(row):
    return [float(cell.split()[0]) for cell in row]


def test_the_published_rows_have_their_known_median_and_mean():
    assert [row[4:6] for row in cells(aggregate_table([]))] == [["0.116", "0.401"], ["0.054", "0.228"]]
    fifteen = aggregate_table([], with_data_efficient=True)
    assert "On 15 games" in fifteen and cells(fifteen)[-1][4:6] == ["0.107", "0.182"]


@pytest.mark.parametrize(("measure", "offset"), [("score", 0), ("evaluation_score", 0.5)])
def test_our_row_has_the_obvious_statistics_in_any_order_of_runs(measure, offset):
    rng = np.random.default_rng(0)
    levels = rng.lognormal(-2, 1, (20, 2))
    row = cells(aggregate_table(list(rng.permutation(study("ours", levels))), measure))[0]
    expected = np.median(levels.mean(1)), levels.mean(), stats.trim_mean(levels.ravel(), 0.25)
    assert row[:4] == ["Ours: StaTeS-SQL", "2", "190,000", "23,250"]
    assert values(row[4:7]) == pytest.approx(np.array(expected) + offset, abs=5e-4)
    by_seed = [np.median(levels[:, seed]) + offset for seed in (0, 1)]
    assert values(row[7].split(",")) == pytest.approx(by_seed, abs=5e-4)


def test_a_seed_counts_once_it_has_every_game():
    runs = study("ours", [[0.1, 0.9]] * 20)[:-1] + study("rainbow", [[0.1]] * 19)
    ours, *others = cells(aggregate_table(runs))
    assert ours[1] == "1" and ours[4:] == ["0.100"] * 3 + [""]
    assert all(row[0].startswith("Thesis") for row in others)
    assert [row[-1] for row in cells(verdict_table(runs))] == ["not run"] * 2


def test_one_game_cannot_rule_the_verdict_and_seeds_are_paired():
    rng = np.random.default_rng(1)
    levels, leads = rng.normal(0, 1, (20, 2)), rng.normal(-0.1, 0.01, (20, 2))
    leads[3] += 10
    runs = study("ours", levels) + study("shuffled", levels - leads) + study("rainbow", levels + leads)
    shuffled, rainbow = cells(verdict_table(runs))
    assert values(shuffled[2:4]) == pytest.approx([stats.trim_mean(leads.ravel(), 0.25), leads.mean()], abs=5e-4)
    assert leads.mean() > 0 and shuffled[4:] == ["1, 0, 19", "hurts"] and rainbow[4:] == ["19, 0, 1", "helps"]


def test_one_seed_gives_no_verdict():
    runs = study("ours", [[0.9]] * 20) + study("shuffled", [[0.1]] * 20)
    assert cells(verdict_table(runs))[0] == ["Shuffled", "1", "+0.800", "+0.800", "20, 0, 0", "cannot tell"]


def test_each_run_stands_under_its_method_and_a_target_at_the_mean_is_named():
    runs = [made_up("ours", "boxing", 2, 1, entropy=0.99), made_up("rainbow", "boxing", 1, 0)]
    known = ["0.1", "14.32", "5.1"]
    assert cells(game_table(runs)) == [
        ["Boxing", "1", "not run", "not run", "0.1 (6.1)", "", "", *known],
        ["Boxing", "2", "12.1 (18.1)", "not run", "not run", "0.99, the mean of Q", "2 to 30", *known],
    ]


@pytest.mark.parametrize(("game", "seed"), [("pong", 1), ("boxing", 3), ("boxing", 1)])
def test_a_run_outside_the_plan_or_a_second_try_is_refused(game, seed):
    with pytest.raises(CommandError, match=f"{game}/seed_{seed} is not in the plan"):
        game_table([made_up("ours", "boxing", 1, 0), made_up("ours", game, seed, 0)])
