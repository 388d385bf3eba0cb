"""One run's result: its method, score, curves and evaluations."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cleanrl_style.agents import AtariAgent, kind_of
from cleanrl_style.defaults import Flags
from cleanrl_style.errors import CommandError, NeedsUpgrade, require
from cleanrl_style.report.logs import read_episodes, read_evaluation, read_metrics
from cleanrl_style.report.methods import Method, identify, text
from cleanrl_style.runs import read_config, run_code

PERCENTS = np.arange(1, 101)  # the points of a curve, in percent of the run
PROTOCOL = "epsilon", "max_episode_frames", "other_code"  # what makes an evaluation one of another kind
TASK_FLAGS = "env_kwargs", "wrappers", "max_episode_steps", "max_episode_frames", "total_timesteps"
USUAL_PROTOCOL, UNRECORDED = "epsilon=0.001", "not recorded"


class LeftOut(CommandError):
    """A folder that gives no result, though nothing in it is damaged."""

    def __init__(self, directory: Path, reason: str) -> None:
        super().__init__(f"{directory} is left out: {reason}")
        self.reason = reason


class Evaluation(NamedTuple):
    score: float
    games: int
    cut_games: float  # nan where it was not recorded
    q_bias: float  # likewise


@dataclass(frozen=True)
class Result:
    """One run. If it is unfinished, its curves are nan after its last episode, and so are its score and area."""

    directory: Path
    game: str
    method: Method
    seed: int
    flags: Flags
    script: str
    code: tuple[str, ...]  # the hash of each version of the script that trained it
    task_code: str  # the start of the hash of the source of `wrapped_task`
    finished: bool
    games: pd.DataFrame  # episodes.csv
    steps: np.ndarray  # [100]: the step at each of PERCENTS
    returns: np.ndarray  # [100]: the learning curve, nan until an episode has ended
    metrics: pd.DataFrame  # [100, columns]: the medians of metrics.csv since the last point, or nan
    evaluations: dict[str, Evaluation]  # by the protocol that they were played with
    floor: np.ndarray | float = np.inf  # [100]: the lowest `backfilled` curve of the runs that it is compared with

    @property
    def score(self) -> float:
        """The mean return of the episodes that ended in the last tenth of the run, or else the last episode's."""
        return float(self.returns[-1]) if self.finished else np.nan

    @property
    def backfilled(self) -> np.ndarray:
        """[100]: the learning curve, with its first value in the points before that."""
        return pd.Series(self.returns).bfill().to_numpy()

    @property
    def area(self) -> float:
        """The mean height of the learning curve. Until its first episode ends, a run is level with the lowest."""
        before_any = np.minimum(self.backfilled, self.floor)
        return float(np.where(np.isnan(self.returns), before_any, self.returns).mean()) if self.finished else np.nan

    @property
    def evaluation_score(self) -> float:
        """At `evaluate`'s defaults. An evaluation with no record of its protocol counts where there is no such."""
        usual = self.evaluations.get(USUAL_PROTOCOL) or self.evaluations.get(UNRECORDED)
        return usual.score if usual else np.nan

    @property
    def wrapped_task(self) -> str:
        wrappers = self.flags.get("wrappers")
        return f"{self.game} in {text(wrappers)}" if wrappers else self.game

    @property
    def last_tenth(self) -> pd.DataFrame:
        return self.games[10 * self.games["global_step"] > 9 * self.steps[-1]]

    @property
    def reached(self) -> np.ndarray:
        """[100]: the points that the run has got to."""
        return self.finished | (self.steps <= self.games["global_step"].max())

    @property
    def whole_atari_games(self) -> bool:
        """Whether it can stand beside the human and random scores: no lower time limit than theirs cut an episode."""
        any_cut = "cut" not in self.games or self.games["cut"].any()
        return kind_of(self.flags) is AtariAgent and not (AtariAgent.cut_short(self.flags) and any_cut)

    def rescored(self, returns: pd.Series) -> "Result":
        """The run, had its episodes had these returns."""
        games = self.games.assign(episodic_return=returns)
        curve = np.where(self.reached, learning_curve(games, self.steps[-1]), np.nan)
        return replace(self, games=games, returns=curve, floor=np.inf)


def with_floors(results: list[Result]) -> list[Result]:
    """For its area, give each run the lowest of these finished curves that are of the very same task and length.

    Its own first return would not do: an episode that lasts long has the benefit of all that was learned meanwhile.
    """

    def conditions(run: Result) -> tuple:
        stickiness = kind_of(run.flags).stickiness(run.flags)
        return run.game, run.task_code, stickiness, *(text(run.flags.get(name)) for name in TASK_FLAGS)

    floors: dict[tuple, np.ndarray | float] = defaultdict(lambda: np.inf)
    for run in results:
        if run.finished:
            floors[conditions(run)] = np.minimum(floors[conditions(run)], run.backfilled)
    return [replace(run, floor=np.minimum(run.floor, floors[conditions(run)])) for run in results]


def learning_curve(games: pd.DataFrame, total: int) -> np.ndarray:
    """At each of PERCENTS, the mean return of the episodes that ended in the tenth before, or else the last one's."""
    ends, returns = games["global_step"].to_numpy(), games["episodic_return"].to_numpy()
    starts, stops = np.searchsorted(ends, np.array([PERCENTS - 10, PERCENTS]) * total // 100, side="right")
    return np.array(
        [returns[min(start, stop - 1) : stop].mean() if stop else np.nan for start, stop in zip(starts, stops)]
    )


def read_evaluations(directory: Path, config: dict[str, Any]) -> dict[str, Evaluation]:
    """For each protocol that the finished model was played with, the evaluation with the most episodes."""
    names = [path.name for path in directory.iterdir() if re.fullmatch(r"evaluation(\.\d+)?\.csv", path.name)]
    found: dict[str, Evaluation] = {}
    for name in sorted(names, reverse=True):
        games, settings = read_evaluation(directory, name, config)
        protocol = ", ".join(f"{key}={text(settings[key])}" for key in PROTOCOL if key in settings) or UNRECORDED
        if protocol not in found or len(games) > found[protocol].games:
            found[protocol] = Evaluation(
                score=games["episodic_return"].mean(),
                games=len(games),
                cut_games=games["cut"].sum() if "cut" in games else np.nan,
                q_bias=np.average(games["q_bias"], weights=games["episodic_length"]) if "q_bias" in games else np.nan,
            )
    return found


def config_of(directory: Path) -> dict[str, Any]:
    if not (directory / "config.json").exists():
        raise LeftOut(directory, "without a config.json")
    try:
        return read_config(directory)
    except CommandError as error:
        if isinstance(error, NeedsUpgrade) or (directory / "episodes.csv").exists():
            raise
        raise LeftOut(directory, "not a run") from error  # some other program's config.json


def read_run(directory: Path, unfinished: bool = False) -> Result:
    """A run's result. With `unfinished`, a run that is part way has one too. `directory` may be a zipfile.Path."""
    config = config_of(directory)
    if not (config["finished"] or unfinished):
        raise LeftOut(directory, "unfinished (--unfinished draws them)")
    try:
        method, flags = identify(config)
        game, seed, total = kind_of(flags).task_name(flags), flags["seed"], flags["total_timesteps"]
        require(isinstance(seed, int), "seed must be a whole number")
        require(isinstance(total, int) and total > 0, "total_timesteps must be a positive whole number")
    except CommandError as error:
        raise CommandError(f"{directory / 'config.json'}: {error}") from error
    games = read_episodes(directory / "episodes.csv", config, total)
    if games.empty:
        raise LeftOut(directory, "with no episode that ended")
    metrics = read_metrics(directory / "metrics.csv", config, flags)
    result = Result(
        directory=Path(str(directory)),
        game=game,
        method=method,
        seed=seed,
        flags=flags,
        script=config["script"],
        code=run_code(config),
        task_code=str(config.get("task_code") or "")[:10] or "unrecorded",
        finished=config["finished"],
        games=games,
        steps=PERCENTS * total // 100,
        returns=learning_curve(games, total),
        metrics=metrics.groupby(np.ceil(metrics.index * 100 / total)).median().reindex(PERCENTS),
        evaluations=read_evaluations(directory, config) if config["finished"] else {},
    )
    result.returns[~result.reached] = np.nan
    return replace(result, metrics=result.metrics[result.reached].reindex(PERCENTS))
