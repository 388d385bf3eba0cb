"""Turn a folder of runs into the thesis's table and figures, with intervals and comparisons beyond them.

    python -m cleanrl_style.report runs    # writes report/
    python -m cleanrl_style.report runs --baselines thesis --out-dir report/thesis

A run needs only its config.json and episodes.csv. Runs with different settings are different methods.
"""

import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pandas as pd
import tyro

from cleanrl_style.cli import run_command
from cleanrl_style.report.figures import FIGURES, FORMATS, save_figures
from cleanrl_style.report.loading import load_results
from cleanrl_style.report.page import HEADING, page, summary
from cleanrl_style.report.tables import Study
from cleanrl_style.runs import RunError


@dataclass
class Args:
    """Turn a folder of runs into tables and figures."""

    runs_dir: tyro.conf.Positional[Path]  # the folder that holds the runs, at any depth
    out_dir: Path = Path("report")  # where the report goes; it replaces an earlier one there
    baselines: Literal["standard", "thesis"] = "standard"
    """whose human and random scores: standard (57 games; 95% intervals) or thesis (18 games; 80% intervals)"""


def earlier_report(study: Study, out_dir: Path) -> list[Path]:
    """The files that this report replaces. Files of the same names that no report wrote are refused."""
    names = ["report.md", *(f"{name}.csv" for name in study.tables)]
    names += [f"{name}.{suffix}" for name in FIGURES for suffix in FORMATS]
    found, front = [out_dir / name for name in names if (out_dir / name).exists()], out_dir / "report.md"
    if found and not (front in found and front.read_bytes().startswith(HEADING.encode())):
        raise RunError(f"--out-dir {out_dir} holds a {found[0].name} that is not part of a report. Choose another")
    return found


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """A spreadsheet would run text that starts like a formula, so an apostrophe goes before it."""
    table.replace(re.compile(r"^(?=[=+\-@\t\r])"), "'").to_csv(path, index=False)


def write_report(study: Study, notes: list[str], out_dir: Path) -> None:
    """An earlier report stays as it is until the new one is whole."""
    earlier = earlier_report(study, out_dir)
    try:
        out_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out_dir) as name:
            draft = Path(name)
            (draft / "report.md").write_text(page(study, notes), "utf-8")
            for table_name, table in study.tables.items():
                if not table.empty:
                    write_csv(table, draft / f"{table_name}.csv")
            save_figures(study, draft)
            for path in earlier:
                path.unlink()
            for path in list(draft.iterdir()):
                path.replace(out_dir / path.name)
    except OSError as error:
        raise RunError(f"cannot write to --out-dir {out_dir}: {error.strerror}") from error
    print(f"{summary(study)}\n", flush=True)
    for note in notes:
        print(f"warning: {note}", file=sys.stderr)
    print(f"The report is {out_dir / 'report.md'}" + (". It replaced the earlier one there" if earlier else ""))


def main() -> None:
    args = tyro.cli(Args)
    results, notes = load_results(args.runs_dir.expanduser())
    study = Study(results, args.baselines)
    write_report(study, notes + study.notes(), args.out_dir.expanduser())


if __name__ == "__main__":
    run_command(main)
