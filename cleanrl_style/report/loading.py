"""Read a folder of runs: each run's method, score, curves and evaluations."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm import tqdm

from cleanrl_style.errors import CommandError
from cleanrl_style.report.logs import count_distinct, read_episodes, read_evaluation, read_metrics
from cleanrl_style.report.methods import Method, identify, text
from cleanrl_style.runs import is_atari, read_config, run_code, task_name

PERCENTS = np.arange(1, 101)  # the points of a curve, in percent of the run


class LeftOut(CommandError):
    """A folder that gives no result, though nothing in it is damaged."""

    def __init__(self, directory: Path, reason: str) -> None:
        super().__init__(f"{directory} is left out: {reason}")
        self.reason = reason


class Evaluation(NamedTuple):
    score: float
    games: int
    distinct_games: int
    cut_games: float  # nan where it was not recorded
    q_bias: float  # likewise


@dataclass(frozen=True)
class Result:
    """One run. If it is unfinished, its curves are nan after its last game, and so is its score."""

    directory: Path
    game: str
    method: Method
    seed: int
    script: str
    code: tuple[str, ...]  # the hash of each version of the script that trained it
    finished: bool
    games: pd.DataFrame  # episodes.csv
    steps: np.ndarray  # [100]: the step at each of PERCENTS
    returns: np.ndarray  # [100]: the learning curve, nan until a game has ended
    metrics: pd.DataFrame  # [100, columns]: the medians of metrics.csv since the last point, or nan
    evaluations: dict[str, Evaluation]  # by the settings that they were played with

    @property
    def score(self) -> float:
        """The mean return of the games that ended in the last tenth of the run, or else the last game's."""
        return float(self.returns[-1]) if self.finished else np.nan

    @property
    def area(self) -> float:
        """The mean height of the learning curve."""
        return float(np.nanmean(self.returns)) if self.finished else np.nan

    @property
    def last_tenth(self) -> pd.DataFrame:
        return self.games[self.games["global_step"] > 0.9 * self.steps[-1]]

    @property
    def reached(self) -> np.ndarray:
        """[100]: the points that the run has got to."""
        return self.finished | (self.steps <= self.games["global_step"].max())


def learning_curve(ends: np.ndarray, returns: np.ndarray, total: int) -> np.ndarray:
    """At each of PERCENTS, the mean return of the games that ended in the tenth of the run before, or else the last."""
    starts, stops = np.searchsorted(ends, np.array([PERCENTS - 10, PERCENTS]) / 100 * total, side="right")
    return np.array(
        [returns[min(start, stop - 1) : stop].mean() if stop else np.nan for start, stop in zip(starts, stops)]
    )


def read_evaluations(directory: Path, config: dict[str, Any]) -> dict[str, Evaluation]:
    """For each way that the finished model was played, the evaluation with the most games."""
    found: dict[str, Evaluation] = {}
    for path in sorted(directory.glob("evaluation*.csv"), reverse=True):
        if not re.fullmatch(r"evaluation(\.\d+)?\.csv", path.name):
            continue
        games, settings = read_evaluation(path, config)
        shown = [name for name in ("epsilon", "max_episode_frames", "other_code") if name in (settings or {})]
        label = ", ".join(f"{name}={text(settings[name])}" for name in shown) if settings else "not recorded"
        if label not in found or len(games) > found[label].games:
            found[label] = Evaluation(
                score=games["episodic_return"].mean(),
                games=len(games),
                distinct_games=count_distinct(games, is_atari(config["args"])),
                cut_games=games["cut"].sum() if "cut" in games else np.nan,
                q_bias=np.average(games["q_bias"], weights=games["episodic_length"]) if "q_bias" in games else np.nan,
            )
    return found


def read_run(directory: Path, unfinished: bool = False) -> Result:
    """A run's result. With `unfinished`, a run that is part way has one too."""
    if not (directory / "config.json").exists():
        raise LeftOut(directory, "without a config.json")
    try:
        config = read_config(directory)
    except CommandError as error:
        if (directory / "episodes.csv").exists():
            raise
        raise LeftOut(directory, "not a run") from error  # some other program's config.json
    if not (config["finished"] or unfinished):
        raise LeftOut(directory, "unfinished (--unfinished draws them)")
    try:
        method, flags = identify(config)
        game, seed, total = task_name(flags), flags["seed"], flags["total_timesteps"]
        if not (isinstance(seed, int) and isinstance(total, int) and total > 0):
            raise CommandError("seed must be a whole number, and total_timesteps a positive one")
    except CommandError as error:
        raise CommandError(f"{directory / 'config.json'}: {error}") from error
    games = read_episodes(directory / "episodes.csv", config, total)
    if games.empty:
        raise LeftOut(directory, "with no game that ended")
    metrics = read_metrics(directory / "metrics.csv", config, flags)
    result = Result(
        directory=directory,
        game=game,
        method=method,
        seed=seed,
        script=config["script"],
        code=run_code(config),
        finished=config["finished"],
        games=games,
        steps=PERCENTS * total // 100,
        returns=learning_curve(games["global_step"].to_numpy(), games["episodic_return"].to_numpy(), total),
        metrics=metrics.groupby(np.ceil(metrics.index * 100 / total)).median().reindex(PERCENTS),
        evaluations=read_evaluations(directory, config) if config["finished"] else {},
    )
    result.returns[~result.reached] = np.nan
    return replace(result, metrics=result.metrics[result.reached].reindex(PERCENTS))


def find_runs(runs_dir: Path) -> list[Path]:
    """The folders with a run's files. Links are followed, to each folder once, and hidden folders are skipped."""
    found, seen = [], set()
    for folder, inner, names in os.walk(runs_dir, followlinks=True):
        if os.path.realpath(folder) in seen:
            inner.clear()
            continue
        seen.add(os.path.realpath(folder))
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        if {"config.json", "episodes.csv"} & set(names):
            found.append(Path(folder))
    return found


def tell_code_apart(results: list[Result]) -> list[Result]:
    """Where a method's runs come from several versions of a script, each version becomes a method."""
    versions = defaultdict(set)
    for result in results:
        versions[result.method].add(result.code)
    return [
        replace(run, method=run.method.of_code(run.code)) if len(versions[run.method]) > 1 else run for run in results
    ]


def load_results(runs_dir: Path, unfinished: bool = False, mix_code: bool = False) -> tuple[list[Result], list[str]]:
    """The runs at any depth, with each seed of a cell once, and notes that name all that were left out."""
    if not runs_dir.is_dir():
        raise CommandError(f"{runs_dir} is not a folder")
    found, left_out = [], defaultdict(list)
    for directory in tqdm(find_runs(runs_dir), unit="run", disable=None, leave=False):
        try:
            found.append(read_run(directory, unfinished))
        except LeftOut as error:
            left_out[error.reason].append(str(directory))
    results: dict[tuple[str, Method, int], Result] = {}
    for result in sorted(found if mix_code else tell_code_apart(found), key=lambda result: not result.finished):
        first = results.setdefault((result.game, result.method, result.seed), result)
        if first is result:
            continue
        if result.finished and not np.array_equal(first.returns, result.returns, equal_nan=True):
            raise CommandError(f"{first.directory} and {result.directory} are one seed with two results. Move one away")
        left_out["a repeated seed"].append(f"{result.directory} (as in {first.directory})")
    if not results:
        reasons = "".join(f"; {len(names)} {reason}" for reason, names in left_out.items())
        raise CommandError(f"{runs_dir} holds no finished run with a score{reasons}")
    notes = [f"Left out, {reason}: {', '.join(names)}." for reason, names in left_out.items()]
    return sorted(results.values(), key=lambda result: (result.game, result.method.order, result.seed)), notes
