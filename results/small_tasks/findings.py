"""The tables and the figure of the study in study.py, for the tasks whose runs are all there."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cleanrl_style.errors import require
from cleanrl_style.report import aggregates, figures, tables
from cleanrl_style.report.aggregates import Estimate
from cleanrl_style.report.comparisons import normalised_difference
from cleanrl_style.report.page import table
from cleanrl_style.report.result import Result
from cleanrl_style.report.study import Study, View
from results.small_tasks.study import (
    CONSTANTS,
    FOLDER,
    TASKS,
    NotRun,
    SmallStudy,
    Task,
    at_mid_run,
    mean_area,
    read_archive,
)

CONFIDENCE = 0.95
RANGES = FOLDER / "ranges.csv"
NAMES = {
    "dqn": "DQN",
    "double_dqn": "Double DQN",
    "dqn_fixed_beta": "Fixed β",
    "dqn_linear_beta": "Linear β",
    "dqn_reversed": "Reversed",
    "dqn_shuffled": "Shuffled",
    "dqn_states": "StaTeS-SQL",
}

Measure = Literal["score", "area"]
Tests = dict[str, dict[str, list[Result]]]  # by task and method, in the order of the seeds


def require_one_version(tests: Tests) -> None:
    codes = {(run.script, run.code) for runs in tests.values() for seeds in runs.values() for run in seeds}
    for script, versions in Counter(script for script, _ in codes).items():
        require(versions == 1, f"the test runs are from more than one version of {script}")


def finished(folder: Path, study: type[SmallStudy] = SmallStudy) -> Tests:
    tests = {}
    for task in study.tasks:
        with suppress(NotRun):
            runs = study(folder / study.name, task).test()
            tests[task] = {method: runs[method] for method in NAMES if method in runs}
    require_one_version(tests)
    return tests


def as_study(tests: Tests, ranges: Path, measure: Measure = "area") -> Study:
    """As `report --measure area --ranges …` sees the runs, with one name for a method on all the tasks."""
    runs = [(name, run) for methods in tests.values() for name, seeds in methods.items() for run in seeds]
    names = {run.method.label(): name for name, run in runs}
    view = View(ranges=ranges, measure=measure, methods=tuple(names), names=tuple(names.values()), spread="sem")
    return Study([run for _, run in runs], view)


def lead(tests: Tests, ours: str, *others: str, ranges: Path = RANGES, measure: Measure = "area") -> Estimate:
    """Our normalised measure less that of each task's best of `others` by area, over the tasks."""
    rivals = {
        task: {"ours": runs[ours], "rival": max((runs[other] for other in others), key=mean_area)}
        for task, runs in tests.items()
    }
    study = as_study(rivals, ranges, measure)
    return normalised_difference(study, study.games, *study.methods)


def verdict(over_shuffle: Estimate, *over_other_controls: Estimate) -> str:
    if all(low > 0 for _, low, _ in (over_shuffle, *over_other_controls)):
        return "helps"
    return "hurts" if over_shuffle[2] < 0 else "cannot tell"


def with_interval(estimate: Estimate) -> str:
    return "{:+.3f} ({:+.3f} to {:+.3f})".format(*estimate)


def verdict_table(folder: Path, measure: Measure = "area") -> str:
    tests, rows = finished(folder), []
    groups = {"All four": tests} if len(tests) == len(TASKS) else {}
    for title, group in (groups | {TASKS[task].title: {task: runs} for task, runs in tests.items()}).items():
        rivals = ["dqn_shuffled"], ["dqn_fixed_beta", "dqn_linear_beta"], ["dqn"]
        leads = [lead(group, "dqn_states", *others, measure=measure) for others in rivals]
        rows.append([title, verdict(*leads[:2]), *map(with_interval, leads)])
    return table(["Task", "Verdict", "Lead over shuffled", "Over the better of fixed and linear β", "Over DQN"], rows)


def digits(value: float) -> int:
    return 1 if abs(value) >= 10 else 2


def with_margin(values: list[float]) -> str:
    centre, low, _ = map(float, aggregates.mean_interval(np.array(values), CONFIDENCE))
    return f"{centre:.{digits(centre)}f} ± {centre - low:.{digits(centre)}f}"


def softness(runs: list[Result]) -> list[str]:
    """The entropy, and β's 10th to 90th percentile in a batch: medians at mid-run."""
    entropy, low, high = (
        np.median([at_mid_run(run, f"temperature/{column}") for run in runs])
        for column in ("entropy", "beta_p10", "beta_p90")
    )
    return [f"{entropy:.2f}", f"{low:.2g} to {high:.2g}"]


def method_table(folder: Path, study: type[SmallStudy] = SmallStudy) -> str:
    rows = []
    for task in finished(folder, study):
        plan = study(folder / study.name, task)
        for method, power in sorted(plan.tested(), key=lambda tested: list(NAMES).index(tested[0])):
            runs = plan.test_runs(method, power)
            biases = [evaluation.q_bias for run in runs for evaluation in run.evaluations.values()]
            measures = [run.area for run in runs], [run.score for run in runs], biases
            constant, soft = ("", ["", ""]) if power is None else (f"1e{power}", softness(runs))
            rows.append([study.tasks[task].title, NAMES[method], constant, *map(with_margin, measures), *soft])
    return table(["Task", "Method", "β or κ", "Area", "Final score", "Bias of Q", "Entropy", "β in a batch"], rows)


def grid_table(folder: Path, study: type[SmallStudy] = SmallStudy) -> str:
    rows = []
    for task, tests in finished(folder, study).items():
        for method in (method for method in CONSTANTS if method in tests):
            grid = study(folder / study.name, task).grid(method)
            areas = ", ".join(f"{area:.{digits(area)}f}" for area in map(mean_area, grid.values()))
            rows.append([study.tasks[task].title, NAMES[method], f"1e{min(grid)} to 1e{max(grid)}", areas])
    return table(["Task", "Method", "β or κ", "Area at each decade"], rows)


def every_run(study_folder: Path) -> pd.DataFrame:
    """With the pilots, and the runs that only helped to centre a grid."""
    archives = sorted(study_folder.rglob("*.zip"))
    rows = [
        (*archive.parts[-4:-1], run.seed, run.area, run.score, at_mid_run(run, "temperature/entropy"))
        for archive, run in zip(archives, map(read_archive, archives))
    ]
    return pd.DataFrame(rows, columns=["stage", "task", "method", "seed", "area", "score", "entropy"])


def curves_figure(tests: Tests, tasks: dict[str, Task] = TASKS, ranges: Path = RANGES) -> Figure:
    study = as_study(tests, ranges)
    curves = tables.learning_curves(study)
    figure = Figure(figsize=(1.6 + 2.6 * len(tests), 3), layout="constrained")
    for ax, task in zip(figure.subplots(1, len(tests), squeeze=False)[0], tests):
        figures.draw_curves(ax, study, curves[curves["game"] == tasks[task].env_id], ("score", "low", "high"))
        ax.set_title(tasks[task].title, fontsize=10)
        ax.set_xlabel("steps")
    figure.supylabel("return: mean ± standard error", fontsize=10)
    handles = [Line2D([], [], **style) for style in figures.styles(study).values()]
    figure.legend(handles, [NAMES[name] for name in study.named], loc="outside right center", frameon=False)
    return figure
