"""Read a folder of runs, and settle which of them may be pooled."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from cleanrl_style.defaults import frozen
from cleanrl_style.errors import CommandError, NeedsUpgrade
from cleanrl_style.report.finding import find_runs
from cleanrl_style.report.methods import Method
from cleanrl_style.report.result import LeftOut, Result, read_run

LeftOutRuns = dict[str, list[str]]  # by the reason


def read_runs(runs_dir: Path, unfinished: bool, left_out: LeftOutRuns) -> list[Result]:
    found = []
    for place in tqdm(find_runs(runs_dir), unit="run", disable=None, leave=False):
        try:
            with place.opened() as directory:
                found.append(read_run(directory, unfinished))
        except LeftOut as error:
            left_out[error.reason].append(str(place))
        except NeedsUpgrade as error:
            raise NeedsUpgrade(place, within=runs_dir) from error
    return found


def tell_defaults_apart(results: list[Result]) -> list[Result]:
    """Equal settings get one name, the oldest. A name that two releases here mean differently gets its version."""
    oldest: dict[tuple[str, ...], Method] = {}
    for method in sorted((run.method for run in results), key=lambda method: method.defaults_version):
        oldest.setdefault(method.settings, method)
    versions = [frozen(version) for version in {method.defaults_version for method in oldest.values()}]
    for settings, method in oldest.items():
        own = frozen(method.defaults_version)
        alike = [other for other in versions if (method.base in other.methods) == (method.base in own.methods)]
        if any(
            other.of_method(method.stock, method.base) != own.of_method(method.stock, method.base) for other in alike
        ):
            oldest[settings] = method.marked("defaults", str(method.defaults_version))
    return [replace(run, method=oldest[run.method.settings]) for run in results]


def tell_apart(
    results: list[Result], name: str, version: Callable[[Result], str], within: Callable[[Result], Hashable]
) -> list[Result]:
    """Where the runs `within` a group are of several versions, each one's label gets name=version."""
    versions = defaultdict(set)
    for run in results:
        versions[within(run)].add(version(run))
    return [
        replace(run, method=run.method.marked(name, version(run))) if len(versions[within(run)]) > 1 else run
        for run in results
    ]


def tell_code_apart(results: list[Result]) -> list[Result]:
    """A method's script may have been edited between its runs, and a task between any two runs of it."""
    results = tell_apart(results, "code", lambda run: "+".join(code[:8] for code in run.code), lambda run: run.method)
    return tell_apart(results, "task_code", lambda run: run.task_code, lambda run: run.wrapped_task)


def each_seed_once(results: list[Result], left_out: LeftOutRuns) -> list[Result]:
    kept: dict[tuple[str, Method, int], Result] = {}
    for result in sorted(results, key=lambda result: not result.finished):
        first = kept.setdefault((result.game, result.method, result.seed), result)
        if first is result:
            continue
        if result.finished and not np.array_equal(first.returns, result.returns, equal_nan=True):
            raise CommandError(f"{first.directory} and {result.directory} are one seed with two results. Move one away")
        left_out["a repeated seed"].append(f"{result.directory} (as in {first.directory})")
    return list(kept.values())


def load_results(runs_dir: Path, unfinished: bool = False, mix_code: bool = False) -> tuple[list[Result], list[str]]:
    """The runs at any depth, with each seed of a cell once, and notes that name all that were left out."""
    left_out: LeftOutRuns = defaultdict(list)
    results = tell_defaults_apart(read_runs(runs_dir, unfinished, left_out))
    results = each_seed_once(results if mix_code else tell_code_apart(results), left_out)
    if not results:
        reasons = "".join(f"; {len(names)} {reason}" for reason, names in left_out.items())
        raise CommandError(f"{runs_dir} holds no finished run with a score{reasons}")
    notes = [f"Left out, {reason}: {', '.join(names)}." for reason, names in left_out.items()]
    return sorted(results, key=lambda result: (result.game, result.method.order, result.seed)), notes
