"""The tuning of the quick settings: its design, its arithmetic, and that the preset is what it chose."""

import json
from statistics import mean

import numpy as np
import pytest
from support import ROOT, config

from cleanrl_style.errors import CommandError
from cleanrl_style.presets import QUICK
from cleanrl_style.report.loading import load_results
from results.quick import findings

TUNING = ROOT / "results/quick/tuning"
RANGES = {"breakout": (1.7, 30.5), "qbert": (163.9, 13455), "ms_pacman": (307.3, 6951.6), "road_runner": (11.5, 7845)}


@pytest.fixture(scope="module")
def screen():
    return load_results(TUNING / "screen")[0]


def test_every_change_is_in_six_settings_and_every_pair_in_three(screen):
    design = np.array([findings.changes(setting) for setting in findings.by_setting(screen).values()], int)
    assert design.shape == (12, 9) and (design.T @ design == 3 + 3 * np.eye(9)).all()


def test_an_effect_is_the_mean_normalised_area_with_a_change_less_that_without(screen):
    def mean_area(n_step):
        runs = [(run.area, *RANGES[run.game]) for run in screen if run.flags["n_step"] == n_step]
        return mean((area - random) / (human - random) for area, random, human in runs)

    (row,) = [line for line in findings.effects_table(screen).splitlines() if line.startswith("| n ")]
    assert row.split("|")[6].strip() == f"{mean_area(10) - mean_area(5):+.3f}"


def test_a_missing_or_repeated_run_is_refused(screen):
    for runs, cause in (screen[:-1], "lacks a run"), (screen + screen[:1], "not in the plan"):
        with pytest.raises(CommandError, match=cause):
            findings.effects_table(runs)


def test_the_preset_is_the_chosen_candidate():
    chosen = list(TUNING.glob("confirm/*/candidate_f/seed_*"))
    assert len(chosen) == 4
    for run in chosen:
        assert json.loads(json.dumps(QUICK)).items() <= config(run)["args"].items()
