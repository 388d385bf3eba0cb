"""One run of a sweep, and whether what is in its directory is that run."""

import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cleanrl_style.errors import CommandError, NeedsUpgrade, flag
from cleanrl_style.runs import read_config
from cleanrl_style.sweep.needs import Gigabytes


def stored_config(run_dir: Path) -> dict[str, Any]:
    """Empty if the run has not begun, or is damaged: the script will say which."""
    try:
        return read_config(run_dir)
    except NeedsUpgrade:
        raise
    except CommandError:
        return {}


@dataclass(frozen=True, eq=False)
class Job:
    command: tuple[str, ...]
    run_dir: Path
    group: str  # the W&B group, which the runs that differ only in seed share
    gigabytes: Gigabytes
    settings: dict[str, Any]  # as config.json will hold them
    code: str  # the script's hash
    stock: bool  # whether the script is one of ours

    def __str__(self) -> str:
        return f"WANDB_RUN_GROUP={shlex.quote(self.group)} {shlex.join(self.command)}"

    @property
    def log(self) -> Path:
        return self.run_dir / "log.txt"

    def finished(self) -> bool:
        model = self.run_dir / "model.pt"
        return stored_config(self.run_dir).get("finished", False) and model.exists() and model.stat().st_size > 0

    def mismatch(self) -> str:
        """Why the run that is there is not this job's, if it is not."""
        config = stored_config(self.run_dir)
        if not config:
            return ""
        changed = [flag(name) for name, value in self.settings.items() if config["args"].get(name, value) != value]
        if changed:
            return f"another {', '.join(changed)}"
        return "other code" if config["script_hashes"][-1:] != [self.code] else ""

    def start(self, environment: dict[str, str]) -> subprocess.Popen:
        self.run_dir.mkdir(parents=True, exist_ok=True)
        environment = {"WANDB_RUN_GROUP": self.group, **os.environ, **environment}
        for name in "WANDB_RUN_ID", "WANDB_RESUME":  # or all the runs would log to one
            environment.pop(name, None)
        with self.log.open("ab") as log:
            return subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
