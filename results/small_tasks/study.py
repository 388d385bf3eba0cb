"""Carry out the plan in README.md. Each run is zipped as it ends, so it goes on where it stopped.

python -m results.small_tasks.study --tasks cartpole noisy_grid    # one run at a time; start one for each core
"""

import json
import shutil
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro

import states_sql
from cleanrl_style import evaluate
from cleanrl_style.cli import run_command
from cleanrl_style.defaults import frozen, todays
from cleanrl_style.errors import CommandError, flag, require
from cleanrl_style.presets import COUNTING
from cleanrl_style.report.loading import load_results
from cleanrl_style.report.result import Result
from cleanrl_style.runs import script_path
from cleanrl_style.sweep import __main__ as sweep
from cleanrl_style.sweep.flags import as_words
from results.keep import keep


class Task(NamedTuple):
    title: str
    env_id: str
    steps: int
    tuning_seeds: tuple[int, ...]
    evaluation_games: int = 30


TASKS = {
    "breakout": Task("MinAtar Breakout", "MinAtar/Breakout-v1", 200_000, (101, 102)),
    "space_invaders": Task("MinAtar Space Invaders", "MinAtar/SpaceInvaders-v1", 200_000, (101, 102)),
    "cartpole": Task("CartPole", "CartPole-v1", 100_000, (101, 102, 103)),
    "noisy_grid": Task("Noisy grid", "results.noisy_grid:NoisyGrid-v0", 50_000, (101, 102, 103), 300),
}
FOLDER = Path(__file__).parent
DEFAULTS_VERSION = 1  # the study's runs have these defaults, whatever today's are
PILOT_SEED, TEST_SEEDS = 100, range(1, 11)
CONSTANTS = {  # each tuned method's flag, and the power of ten that it has in the preset
    "dqn_fixed_beta": ("beta_min", 1),
    "dqn_linear_beta": ("kappa", -4),
    "dqn_states": ("kappa", -2),
}
TUNED_AS = {method: method for method in CONSTANTS} | {"dqn_shuffled": "dqn_states"}


def methods(task: str) -> list[str]:
    return ["dqn", *TUNED_AS] + ["double_dqn"] * (task == "noisy_grid")


def pinned_flags() -> list[str]:
    """The flags that give DQN's settings as the study has them."""
    then, now = (
        frozen(DEFAULTS_VERSION).scripts[states_sql.ALGORITHM],
        json.loads(todays())["scripts"][states_sql.ALGORITHM],
    )
    chosen_by_the_plan = {"env_id", "seed", "total_timesteps", "kappa", "beta_min", *COUNTING}
    changed = [name for name in now if then[name] != now[name] and name not in chosen_by_the_plan]
    values = {name: tuple(then[name]) if isinstance(then[name], list) else then[name] for name in changed}
    return [word for name, value in values.items() for word in as_words(name, value)]


def write_double_dqn(folder: Path) -> Path:
    """A copy of states_sql.py in which the online network chooses the next action (van Hasselt et al., 2016)."""
    before, after = script_path(states_sql).read_text("utf-8").split("* mellowmax(next_q, beta)")
    path = folder / "double_dqn.py"
    chosen_q = 'next_q.gather(1, online(batch["next_obs"]).argmax(1, keepdim=True)).squeeze(1)'
    path.write_text(f"{before}* {chosen_q}{after}", "utf-8")
    return path


@cache
def read_archive(archive: Path) -> Result:
    """The noisy grid is scored without its noise, which leaves −1 for each step."""
    (run,), _ = load_results(archive)
    return run.rescored(-run.games["episodic_length"]) if run.game == TASKS["noisy_grid"].env_id else run


def at_mid_run(run: Result, column: str) -> float:
    """A metric's median from 45% to 55% of the run."""
    return float(run.metrics.loc[46:55, column].median())


def mean_area(runs: list[Result]) -> float:
    return float(np.mean([run.area for run in runs]))


class NotRun(CommandError):
    """The plan needs a run that is not in the folder."""


@dataclass(frozen=True)
class SmallStudy:
    """The plan's steps on one task. A constant is given as its power of ten."""

    folder: Path
    task: str
    may_train: bool = False

    def run(self, method: str, power: int | None, seed: int) -> Result:
        name = method if power is None else f"{method},{CONSTANTS[TUNED_AS[method]][0]}=1e{power}"
        archive = self.folder / ("test" if seed in TEST_SEEDS else "tuning") / self.task / name / f"seed_{seed}.zip"
        if not archive.exists():
            if not self.may_train:
                raise NotRun(f"{archive} has not been run")
            self.train(method, power, seed, archive)
        return read_archive(archive)

    def train(self, method: str, power: int | None, seed: int, archive: Path) -> None:
        task = TASKS[self.task]
        flags = [*pinned_flags(), "--total-timesteps", str(task.steps)]
        if power is not None:
            flags += [flag(CONSTANTS[TUNED_AS[method]][0]), f"1e{power}"]
        with tempfile.TemporaryDirectory() as name:
            args = sweep.Args(games=(task.env_id,), methods=(method,), seeds=(seed,), runs_dir=Path(name))
            copy = write_double_dqn(args.runs_dir) if method == "double_dqn" else None
            if copy:
                args = replace(args, methods=("dqn",), script=[(copy,)])
            require(not sweep.sweep(args, flags), f"the run for {archive} failed")
            (run_dir,) = args.runs_dir.glob("*/*/seed_*")
            if seed in TEST_SEEDS:
                evaluate.evaluate(evaluate.Args(run_dir, task.evaluation_games, seed=seed, script=copy))
            kept = args.runs_dir / "kept"
            keep(run_dir, kept, "HEAD")
            archive.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(shutil.make_archive(str(kept), "zip", kept), archive)

    def centre(self, method: str) -> int:
        def excess(power: int) -> float:
            return at_mid_run(self.run(method, power, TASKS[self.task].tuning_seeds[0]), "temperature/entropy") - 0.5

        power = CONSTANTS[method][1]
        step = 1 if excess(power) > 0 else -1  # a larger β lowers the entropy
        while excess(power + step) * step > 0:
            power += step
        return min(power, power + step, key=lambda power: abs(excess(power)))

    def grid(self, method: str) -> dict[int, list[Result]]:
        centre, seeds = self.centre(method), TASKS[self.task].tuning_seeds
        low, high = centre - 2, centre + 2
        while True:
            grid = {power: [self.run(method, power, seed) for seed in seeds] for power in range(low, high + 1)}
            best = self.best(grid)
            if low < best < high:
                return grid
            low, high = min(low, best - 1), max(high, best + 1)

    @staticmethod
    def best(grid: dict[int, list[Result]]) -> int:
        """Of equal areas, as where every β is a hard maximum, the one nearest to the grid's middle."""
        return max(grid, key=lambda power: (mean_area(grid[power]), -abs(power - np.mean(list(grid)))))

    def power(self, method: str) -> int | None:
        return self.best(self.grid(TUNED_AS[method])) if method in TUNED_AS else None

    def test(self) -> dict[str, list[Result]]:
        self.run("dqn", None, PILOT_SEED)
        powers = {method: self.power(method) for method in methods(self.task)}
        return {method: [self.run(method, power, seed) for seed in TEST_SEEDS] for method, power in powers.items()}


def main(tasks: tuple[str, ...] = tuple(TASKS), folder: Path = FOLDER) -> None:
    """Make the runs that the plan needs and `folder` lacks. Start it in the repository's root, with nothing edited."""
    require(set(tasks) <= TASKS.keys(), f"--tasks must be among {', '.join(TASKS)}")
    for task in tasks:
        SmallStudy(folder, task, may_train=True).test()


if __name__ == "__main__":
    run_command(lambda: tyro.cli(main))
