"""The tables of the quick settings on three games."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import ROOT, cells

from cleanrl_style.errors import CommandError
from cleanrl_style.report.loading import load_results
from results.quick_games.findings import GAMES, NAMES, SEEDS, arranged, method_table, verdict_table
from results.small_tasks.findings import lead

RANGES = {"breakout": 30.5 - 1.7, "boxing": 12.1 - 0.1, "crazy_climber": 35_829.4 - 10_780.5}  # human less random


STORED = {run.method.label(): run for run in load_results(ROOT / "results/quick_games/boxing")[0]}


def made_up(game, label, seed, area, **changes):
    columns = {"entropy": 0.5, "beta_p10": 2, "beta_p90": 30}
    metrics = pd.DataFrame({f"temperature/{name}": {10: 0, 50: value} for name, value in columns.items()})
    base, _, change = label.removesuffix(")").partition(" (")
    method = STORED[base].method.marked(*change.split("=")) if change else STORED[base].method
    returns = np.array([(100 * area - 1_000 - seed) / 99] * 99 + [1_000 + seed])  # its score is 1,000 + seed
    fields = {"returns": returns, "metrics": metrics, "directory": f"{game}/seed_{seed}"}
    return replace(STORED[base], game=game, method=method, seed=seed, **fields | changes)


def study(areas):
    """`areas` is by game, method and seed, with the methods Rainbow, shuffled and StaTeS-SQL."""
    return [made_up(*run, area) for run, area in zip(itertools.product(GAMES, NAMES, SEEDS), np.ravel(areas))]


def test_a_lead_is_the_paired_t_interval_of_human_normalised_areas_in_any_order_of_runs():
    rng = np.random.default_rng(0)
    areas = rng.normal(20, 5, (3, 3, 3))
    tests = arranged(list(rng.permutation(study(areas))))
    normalised = areas / np.array([*RANGES.values()])[:, None, None]
    for game, (_, theirs, ours) in zip(RANGES, normalised):
        expected = (ours - theirs).mean(), *stats.ttest_rel(ours, theirs).confidence_interval()
        assert lead({game: tests[game]}, "StaTeS-SQL", "Shuffled", ranges=None) == pytest.approx(expected)
    assert lead(tests, "StaTeS-SQL", "Rainbow", ranges=None)[0] == pytest.approx(
        (normalised[:, 2] - normalised[:, 0]).mean()
    )


def test_a_verdict_rests_on_the_shuffle_and_waits_for_all_of_a_games_runs():
    runs = study([[[99, 98, 97], [0, 0, 0], ours] for ours in ([9, 10, 11], [-9, -10, -11], [-1, 0, 2])])
    verdicts = [["Breakout", "helps"], ["Boxing", "hurts"], ["Crazy Climber", "cannot tell"]]
    assert [row[:2] for row in cells(verdict_table(runs))] == [["All three", "hurts"], *verdicts]
    assert [row[:2] for row in cells(verdict_table(runs[1:]))] == verdicts[1:]
    # On Boxing, the gaps are -10 ± 2.484 and -108 in every seed, of a range of 12.
    assert cells(verdict_table(runs))[2][2] == "-0.833 (-1.040 to -0.626)"
    assert cells(verdict_table(runs))[2][3].startswith("-9.000 ")


def test_each_score_stands_under_its_seed():
    runs = [made_up("boxing", "states_sql_quick", seed, seed) for seed in (6, 4)]
    assert cells(method_table([*runs, made_up("boxing", "rainbow_quick", 5, 7)])) == [
        ["Boxing (0.1)", "Rainbow", "7.0", "not run", "1,005.0", "not run", "", ""],
        ["Boxing (0.1)", "StaTeS-SQL", "5.0", "1,004.0", "not run", "1,006.0", "0.50", "2 to 30"],
    ]


@pytest.mark.parametrize(
    "run", [("pong", "rainbow_quick", 4), ("boxing", "rainbow_quick (gamma=0.9)", 4), ("boxing", "rainbow_quick", 1)]
)
def test_a_run_outside_the_plan_is_refused(run):
    with pytest.raises(CommandError, match=f"{run[0]}/seed_{run[2]} is not in the plan"):
        arranged([made_up(*run, 0)])


@pytest.mark.parametrize(("change", "cause"), [({"finished": False}, "unfinished"), ({"code": ("two",)}, "version")])
def test_a_run_that_cannot_be_paired_is_refused(change, cause):
    with pytest.raises(CommandError, match=cause):
        arranged([made_up("boxing", "states_sql_quick", 4, 0), made_up("boxing", "states_sql_quick", 5, 0, **change)])
