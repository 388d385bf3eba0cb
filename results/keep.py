"""Copy a run into this folder, without its model and with its metrics thinned.

python -m results.keep runs/breakout results/breakout/states_sql COMMIT
"""

import json
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import tyro

from cleanrl_style.cli import run_command
from cleanrl_style.errors import require
from cleanrl_style.files import write_text
from cleanrl_style.report.logs import LOSS

ROWS = 100  # metrics.csv keeps about this many, one for each point of a report's curve


def full_commit(name: str) -> str:
    command = "git", "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"
    found = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True).stdout
    require(found, f"{name} is not a commit of this repository")
    return found


def thinned(path: Path, stride: int) -> str:
    """One in `stride` of the script's rows, and of any rows of the user's own."""
    rows = pd.read_csv(path, dtype=str, keep_default_na=False)
    is_scripts = rows.get(LOSS, rows["global_step"]) != ""
    return rows[rows.groupby(is_scripts).cumcount() % stride == stride - 1].to_csv(index=False, lineterminator="\n")


def keep(run_dir: Path, destination: Path, commit: str, /) -> None:
    """Copy the run that `commit` made. It may be under way, and can be copied again later."""
    commit, config = full_commit(commit), json.loads((run_dir / "config.json").read_bytes())
    require(run_dir.resolve() != destination.resolve(), f"{destination} is the run itself")
    destination.mkdir(parents=True, exist_ok=True)
    for path in *run_dir.glob("episodes.csv"), *run_dir.glob("evaluation*.csv"), *run_dir.glob("evaluation*.json"):
        shutil.copyfile(path, destination / path.name)
    stride = max(1, config["args"]["total_timesteps"] // 100 // ROWS)  # a script logs once in 100 steps
    write_text(destination / "metrics.csv", thinned(run_dir / "metrics.csv", stride))
    write_text(destination / "commit.txt", commit)
    if "run_dir" in config["args"]:
        config["args"]["run_dir"] = None
    write_text(destination / "config.json", json.dumps(config, indent=2) + "\n")  # last: it marks the copy as whole


if __name__ == "__main__":
    run_command(lambda: tyro.cli(keep))
