"""Carry out the plan in README.md. Each run is zipped as it ends, so it goes on where it stopped.

python -m results.small_tasks.study --tasks cartpole noisy_grid    # one run at a time; start one for each core
"""

import json
import shutil
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import ClassVar, NamedTuple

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
PILOT_SEED = 100
CONSTANTS = {  # each tuned method's flag, and the power of ten that it has in the preset
    "dqn_fixed_beta": ("beta_min", 1),
    "dqn_linear_beta": ("kappa", -4),
    "dqn_states": ("kappa", -2),
}
TUNED_AS = {method: method for method in CONSTANTS} | {"dqn_shuffled": "dqn_states", "dqn_reversed": "dqn_states"}
COPIES = {  # methods that are edited copies of states_sql.py: the preset that each runs as, the old code and the new
    "double_dqn": (  # the online network chooses the next action (van Hasselt et al., 2016)
        "dqn",
        "* mellowmax(next_q, beta)",
        '* next_q.gather(1, online(batch["next_obs"]).argmax(1, keepdim=True)).squeeze(1)',
    ),
    "dqn_reversed": (  # a batch's highest β goes to its lowest count, and so on
        "dqn_shuffled",
        "beta[live][torch.randperm(int(live.sum()))]",
        "beta[live].sort(descending=True).values[beta[live].argsort(stable=True).argsort()]",
    ),
}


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


def write_copy(method: str, folder: Path) -> Path:
    _, old, new = COPIES[method]
    before, after = script_path(states_sql).read_text("utf-8").split(old)
    path = folder / f"{method}.py"
    path.write_text(before + new + after, "utf-8")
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

    name: ClassVar = FOLDER.name
    tasks: ClassVar = TASKS
    test_seeds: ClassVar = range(1, 11)
    tuned_dqn: ClassVar = False  # whether DQN's settings are those of `sweep --tuned`

    folder: Path
    task: str
    may_train: bool = False

    def methods(self) -> list[str]:
        return ["dqn", *CONSTANTS, "dqn_shuffled"] + ["double_dqn"] * (self.task == "noisy_grid")

    def run(self, method: str, power: int | None, seed: int) -> Result:
        name = method if power is None else f"{method},{CONSTANTS[TUNED_AS[method]][0]}=1e{power}"
        stage = "test" if seed in self.test_seeds else "tuning"
        archive = self.folder / stage / self.task / name / f"seed_{seed}.zip"
        if not archive.exists():
            if not self.may_train:
                raise NotRun(f"{archive} has not been run")
            self.train(method, power, seed, archive)
        return read_archive(archive)

    def train(self, method: str, power: int | None, seed: int, archive: Path) -> None:
        task = self.tasks[self.task]
        flags = [*([] if self.tuned_dqn else pinned_flags()), "--total-timesteps", str(task.steps)]
        if power is not None:
            flags += [flag(CONSTANTS[TUNED_AS[method]][0]), f"1e{power}"]
        with tempfile.TemporaryDirectory() as name:
            args = sweep.Args((task.env_id,), (method,), (seed,), tuned=self.tuned_dqn, runs_dir=Path(name))
            copy = write_copy(method, args.runs_dir) if method in COPIES else None
            if copy:
                args = replace(args, methods=COPIES[method][:1], script=[(copy,)])
            require(not sweep.sweep(args, flags), f"the run for {archive} failed")
            (run_dir,) = args.runs_dir.glob("*/*/seed_*")
            if seed in self.test_seeds:
                evaluate.evaluate(evaluate.Args(run_dir, task.evaluation_games, seed=seed, script=copy))
            kept = args.runs_dir / "kept"
            keep(run_dir, kept, "HEAD")
            archive.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(shutil.make_archive(str(kept), "zip", kept), archive)

    def centre(self, method: str) -> int:
        seed = self.tasks[self.task].tuning_seeds[0]

        def excess(power: int) -> float:
            return at_mid_run(self.run(method, power, seed), "temperature/entropy") - 0.5

        power = CONSTANTS[method][1]
        step = 1 if excess(power) > 0 else -1  # a larger β lowers the entropy
        while excess(power + step) * step > 0:
            power += step
        return min(power, power + step, key=lambda power: abs(excess(power)))

    def grid(self, method: str) -> dict[int, list[Result]]:
        centre, seeds = self.centre(method), self.tasks[self.task].tuning_seeds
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

    def test_runs(self, method: str, power: int | None) -> list[Result]:
        return [self.run(method, power, seed) for seed in self.test_seeds]

    def tested(self) -> list[tuple[str, int | None]]:
        """Each method and constant that the test runs."""
        return [(method, self.power(method)) for method in self.methods()]

    def test(self) -> dict[str, list[Result]]:
        """Each method's runs at its tuned constant, once all of the task's runs are there."""
        self.run("dqn", None, PILOT_SEED)
        runs = {tested: self.test_runs(*tested) for tested in self.tested()}
        return {method: runs[method, self.power(method)] for method in self.methods()}


def command(study: type[SmallStudy]) -> None:
    own_folder = FOLDER.with_name(study.name)

    def main(tasks: tuple[str, ...] = tuple(study.tasks), folder: Path = own_folder) -> None:
        """Make the planned runs that `folder` lacks. Start it in the repository's root, with nothing edited."""
        require(set(tasks) <= study.tasks.keys(), f"--tasks must be among {', '.join(study.tasks)}")
        for task in tasks:
            study(folder, task, may_train=True).test()

    run_command(lambda: tyro.cli(main))


if __name__ == "__main__":
    command(SmallStudy)
