"""The verdicts of the study in study.py, for the tasks whose runs are all there."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from cleanrl_style.report.aggregates import Estimate
from cleanrl_style.report.page import table
from results.exploration.study import SPARSE, THESIS_POWER, TIES, ExplorationStudy
from results.small_tasks.findings import (
    Measure,
    Tests,
    curves_figure,
    finished,
    lead,
    require_one_version,
    with_interval,
)

RANGES = Path(__file__).with_name("ranges.csv")


def at_thesis_kappa(folder: Path) -> Tests:
    """The tasks with a sparse goal, with the thesis's κ in place of the tuned one."""
    tests = {}
    for task, runs in finished(folder, ExplorationStudy).items():
        if task in SPARSE:
            study = ExplorationStudy(folder / ExplorationStudy.name, task)
            tests[task] = runs | {method: study.test_runs(method, THESIS_POWER) for method in TIES}
    require_one_version(tests)
    return tests


def untuned_figure(folder: Path) -> Figure:
    return curves_figure(at_thesis_kappa(folder), SPARSE, RANGES)


def evaluated(tests: Tests) -> Tests:
    """Each curve is flat, at the run's score in evaluation."""
    return {
        task: {
            method: [replace(run, returns=np.full_like(run.returns, run.evaluation_score)) for run in seeds]
            for method, seeds in runs.items()
        }
        for task, runs in tests.items()
    }


def groups(tests: Tests) -> dict[str, Tests]:
    """The tasks with a sparse goal together, and then each task."""
    together = {"All three": {task: tests[task] for task in SPARSE}} if SPARSE.keys() <= tests.keys() else {}
    return together | {ExplorationStudy.tasks[task].title: {task: runs} for task, runs in tests.items()}


def verdict(*leads: Estimate) -> str:
    """Caution predicts that every lead is negative."""
    if all(high < 0 for _, _, high in leads):
        return "caution"
    return "against" if any(low > 0 for _, low, _ in leads) else "cannot tell"


def caution_table(folder: Path, measure: Measure = "area") -> str:
    tuned = {task: runs for task, runs in finished(folder, ExplorationStudy).items() if task in SPARSE}
    rows = []
    for kappa, tests in ("0.01", at_thesis_kappa(folder)), ("tuned", tuned):
        for title, group in groups(tests).items():
            leads = [lead(group, *pair, ranges=RANGES, measure=measure) for pair in pairwise(TIES)]
            rows.append([kappa, title, verdict(*leads), *map(with_interval, leads)])
    return table(["κ", "Task", "Verdict", "StaTeS-SQL less shuffled", "Shuffled less reversed"], rows)


def dqn_table(folder: Path, in_evaluation: bool = False) -> str:
    def over_dqn(group: Tests, method: str) -> str:
        group = evaluated(group) if in_evaluation else group
        was_run = group and all(method in runs for runs in group.values())
        return with_interval(lead(group, method, "dqn", ranges=RANGES)) if was_run else ""

    rows, untuned = [], groups(at_thesis_kappa(folder))
    for title, group in groups(finished(folder, ExplorationStudy)).items():
        cells = (group, "dqn_fixed_beta"), (group, "dqn_states"), (untuned.get(title, {}), "dqn_states")
        rows.append([title, *(over_dqn(*cell) for cell in cells)])
    return table(["Lead over DQN", "Fixed β, tuned", "StaTeS-SQL, tuned", "StaTeS-SQL, κ = 0.01"], rows)
