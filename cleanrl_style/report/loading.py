"""Read a folder of runs: each run's method, score, learning curve, β and entropy."""

import glob
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from cleanrl_style.report.methods import Method, identify
from cleanrl_style.runs import RunError, game_name, read_config

PERCENTS = np.arange(1, 101)  # the points of a curve, in percent of the run
BETA_COLUMNS = {f"temperature/beta_p{percent}": f"beta_p{percent}" for percent in (10, 50, 90)}
ENTROPY_COLUMNS = {"temperature/entropy": "entropy"}


@dataclass(frozen=True)
class Result:
    """One run. If it is unfinished, its curves are nan after its last game, and so is its score."""

    directory: Path
    game: str
    method: Method
    seed: int
    script_hashes: list[str]
    steps: np.ndarray  # [100]: the step at each of PERCENTS
    returns: np.ndarray  # [100]: the learning curve, nan until a game has ended
    games_in_last_tenth: int
    beta: np.ndarray | None  # [100, 3]: the median of each of BETA_COLUMNS since the last point, or nan
    evaluation_score: float  # nan without an evaluation.csv
    entropy: np.ndarray | None = None  # [100, 1]: as `beta`, for ENTROPY_COLUMNS

    @property
    def score(self) -> float:
        """What the script printed at its end."""
        return float(self.returns[-1])


def read_csv(path: Path, columns: Sequence[str], optional: Collection[str] = ()) -> pd.DataFrame:
    """`columns`, and those of `optional` that the file has, as finite numbers."""
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            table = pd.read_csv(path, index_col=False, skipinitialspace=True, low_memory=False).rename(
                columns=str.strip
            )
    except pd.errors.ParserWarning as error:  # pandas would drop the surplus
        raise RunError(f"{path} has more fields between commas in its rows than in its header") from error
    except ValueError as error:
        raise RunError(f"{path} is not comma-separated UTF-8 text: {' '.join(str(error).split())}") from error
    if missing := [column for column in columns if column not in table]:
        raise RunError(f"{path} lacks {', '.join(missing)} in its first line, which must be a comma-separated header")
    columns = [*columns, *(column for column in optional if column in table)]
    table = table.dropna(how="all")[columns]
    numbers = table.apply(pd.to_numeric, errors="coerce").astype(float)
    for row, column in np.argwhere(~np.isfinite(numbers.to_numpy()))[:1]:
        found = "nothing" if pd.isna(cell := table.iat[row, column]) else repr(str(cell))
        raise RunError(f"{path}: {columns[column]} in data row {row + 1} must be a plain number, and holds {found}")
    return numbers


def read_episodes(path: Path, total: int) -> tuple[np.ndarray, np.ndarray]:
    """The step at which each game ended, in order, and its return."""
    games = read_csv(path, ["global_step", "episodic_return", "episodic_length"]).sort_values("global_step")
    ends = games["global_step"]
    for step in ends[ends.duplicated() | ~ends.between(1, total) | (ends % 1 != 0)][:1]:
        raise RunError(f"{path}: global_step {step:.15g} is repeated, or is not a whole step from 1 to {total}")
    return ends.to_numpy(), games["episodic_return"].to_numpy()


def learning_curve(ends: np.ndarray, returns: np.ndarray, total: int) -> np.ndarray:
    """At each of PERCENTS, the mean return of the games that ended in the tenth of the run before, or else the last."""
    starts, stops = np.searchsorted(ends, np.array([PERCENTS - 10, PERCENTS]) / 100 * total, side="right")
    return np.array(
        [returns[min(start, stop - 1) : stop].mean() if stop else np.nan for start, stop in zip(starts, stops)]
    )


def read_metrics(path: Path, total: int, *groups: Collection[str]) -> list[np.ndarray | None]:
    """For each group, [100, its columns]: their medians in each hundredth of the run, or None if any is not logged."""
    if not path.exists():
        return [None] * len(groups)
    metrics = read_csv(path, ["global_step"], optional=[column for group in groups for column in group])
    percent = np.ceil(metrics.pop("global_step") * 100 / total)
    medians = metrics.groupby(percent).median().reindex(PERCENTS)
    return [medians[list(group)].to_numpy(copy=True) if set(group) <= set(medians) else None for group in groups]


def read_beta(path: Path, total: int) -> np.ndarray | None:
    return read_metrics(path, total, BETA_COLUMNS)[0]


def read_evaluation(path: Path) -> float:
    return read_csv(path, ["episodic_return", "episodic_length"])["episodic_return"].mean() if path.exists() else np.nan


def read_run(directory: Path, unfinished: bool = False) -> Result | str:
    """A run's result, or the reason why it has none. With `unfinished`, a run that is part way has one too."""
    if not (directory / "config.json").exists():
        return "without a config.json"
    try:
        config = read_config(directory)
    except RunError:
        if (directory / "episodes.csv").exists():
            raise
        return "not a run"  # some other program's config.json
    if not (config["finished"] or unfinished):
        return "unfinished"
    try:
        method, flags = identify(config)
        game, seed, total = game_name(str(flags["env_id"])), flags["seed"], flags["total_timesteps"]
        if not (isinstance(seed, int) and isinstance(total, int) and total > 0):
            raise RunError("seed must be a whole number, and total_timesteps a positive one")
    except RunError as error:
        raise RunError(f"{directory / 'config.json'}: {error}") from error
    ends, returns = read_episodes(directory / "episodes.csv", total)
    if not len(ends):
        return "finished before any game ended" if config["finished"] else "unfinished"
    beta, entropy = read_metrics(directory / "metrics.csv", total, BETA_COLUMNS, ENTROPY_COLUMNS)
    result = Result(
        directory=directory,
        game=game,
        method=method,
        seed=seed,
        script_hashes=[str(digest) for digest in config["script_hashes"]],
        steps=PERCENTS * total // 100,
        returns=learning_curve(ends, returns, total),
        games_in_last_tenth=int((ends > 0.9 * total).sum()),
        beta=beta,
        evaluation_score=read_evaluation(directory / "evaluation.csv"),
        entropy=entropy,
    )
    for curve in result.returns, beta, entropy:
        if curve is not None and not config["finished"]:
            curve[result.steps > ends[-1]] = np.nan
    return result


def load_results(runs_dir: Path, unfinished: bool = False) -> tuple[list[Result], list[str]]:
    """The runs at any depth that have a score, with each seed of a cell once, and notes that name all the others."""
    if not runs_dir.is_dir():
        raise RunError(f"{runs_dir} is not a folder")
    paths = (runs_dir / path for path in glob.iglob("**", root_dir=runs_dir, recursive=True))  # follows links too
    directories = sorted({path.parent for path in paths if path.name in ("config.json", "episodes.csv")})
    results: dict[tuple[str, Method, int], Result] = {}
    left_out: dict[str, list[str]] = {}
    for directory in tqdm(directories, unit="run", disable=None, leave=False):
        result = read_run(directory, unfinished)
        if isinstance(result, str):
            left_out.setdefault(result, []).append(str(directory))
        elif (first := results.setdefault((result.game, result.method, result.seed), result)) is not result:
            left_out.setdefault("a repeated seed", []).append(f"{directory} (the same as {first.directory})")
    if not results:
        found = "".join(f"; {len(names)} {reason}" for reason, names in left_out.items())
        raise RunError(f"{runs_dir} holds no finished run with a score{found}")
    notes = [f"Left out, {reason}: {', '.join(names)}." for reason, names in left_out.items()]
    return sorted(results.values(), key=lambda result: (result.game, result.method.order, result.seed)), notes
