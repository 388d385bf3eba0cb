"""One run of a sweep or its evaluation, and the state of its directory."""

import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from cleanrl_style.errors import CommandError, require
from cleanrl_style.report.logs import read_episodes
from cleanrl_style.report.result import USUAL_PROTOCOL, read_evaluations
from cleanrl_style.runs import check_kept, read_config
from cleanrl_style.sweep.needs import Gigabytes


@dataclass(frozen=True, eq=False)
class Job:
    command: tuple[str, ...]
    run_dir: Path
    group: str  # the W&B group, which the runs that differ only in seed share
    gigabytes: Gigabytes
    mismatch: str  # why the run that is in `run_dir` is not the one that was asked for, if it is not
    playing_flags: tuple[str, ...] = ()  # what `evaluate` needs to play it

    def __str__(self) -> str:
        return f"WANDB_RUN_GROUP={shlex.quote(self.group)} {shlex.join(self.command)}"

    @property
    def log(self) -> Path:
        return self.run_dir / "log.txt"

    @property
    def slurm_id_file(self) -> Path:
        return self.run_dir / "slurm_job.txt"

    def finished(self) -> bool:
        try:
            return read_config(self.run_dir)["finished"]
        except CommandError:  # it has not begun, or is damaged: the script will say which
            return False

    def damage(self) -> str:
        """What a finished run has lost of its files, if anything."""
        config = read_config(self.run_dir)
        try:
            for name in {"model.pt", "metrics.csv", *config.get("checksums", {})}:
                require((self.run_dir / name).is_file(), f"{self.run_dir / name} is missing")
                check_kept(self.run_dir, config, name)
            read_episodes(self.run_dir / "episodes.csv", config, config["args"]["total_timesteps"])
            read_evaluations(self.run_dir, config)
        except CommandError as error:
            return str(error)
        return ""

    def start(self, environment: dict[str, str]) -> subprocess.Popen:
        self.run_dir.mkdir(parents=True, exist_ok=True)
        environment = {"WANDB_RUN_GROUP": self.group, **os.environ, **environment}
        for name in "WANDB_RUN_ID", "WANDB_RESUME":  # or all the runs would log to one
            environment.pop(name, None)
        with self.log.open("ab") as log:
            return subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)

    def evaluation(self, episodes: int) -> "EvaluationJob":
        words = *self.playing_flags, "--episodes", str(episodes), str(self.run_dir.absolute())
        command = sys.executable, "-m", "cleanrl_style.evaluate", *words
        return EvaluationJob(**vars(replace(self, command=command)), episodes=episodes)


@dataclass(frozen=True, eq=False, kw_only=True)
class EvaluationJob(Job):
    episodes: int

    @property
    def slurm_id_file(self) -> Path:
        return self.run_dir / f"slurm_evaluation_{self.episodes}.txt"

    def finished(self) -> bool:
        """Whether the finished model has played so many episodes, at `evaluate`'s own ε and time limit."""
        if not super().finished():
            return False
        played = read_evaluations(self.run_dir, read_config(self.run_dir))
        protocols = [USUAL_PROTOCOL, f"{USUAL_PROTOCOL}, other_code=True"] if self.mismatch else [USUAL_PROTOCOL]
        return any(played[name].games >= self.episodes for name in protocols if name in played)
