"""Turn a folder of runs into the thesis's table and figures, with intervals and comparisons beyond them.

    python -m cleanrl_style.report runs    # writes report/
    python -m cleanrl_style.report runs --methods states_sql rainbow --names StaTeS-SQL Rainbow --spread sem
    python -m cleanrl_style.report runs --measure area --ranges ranges.csv    # any tasks, by how fast they are learned

A run needs only its config.json and episodes.csv. Runs with different settings or code are different methods.
"""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import tyro

from cleanrl_style.cli import run_command
from cleanrl_style.outputs import output_folder
from cleanrl_style.report import latex
from cleanrl_style.report.figures import save_figures
from cleanrl_style.report.loading import load_results
from cleanrl_style.report.notes import study_notes
from cleanrl_style.report.page import page, summary
from cleanrl_style.report.study import Study, View
from cleanrl_style.report.tables import make_tables


@dataclass
class Args:
    """Turn a folder of runs into tables and figures."""

    runs_dir: tyro.conf.Positional[Path]  # the folder that holds the runs, at any depth, zipped or not
    out_dir: Path = Path("report")  # where the report goes; it replaces an earlier one there
    unfinished: bool = False  # draw the curves of runs under way too; they enter no score
    mix_code: bool = False  # pool runs with the same settings, though different versions of a script or task made them
    view: tyro.conf.OmitArgPrefixes[View] = field(default_factory=View)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """A spreadsheet would run text that starts like a formula, so an apostrophe goes before it."""
    table.replace(re.compile(r"^(?=[=+\-@\t\r])"), "'").to_csv(path, index=False)


def main() -> None:
    args = tyro.cli(Args)
    results, notes = load_results(args.runs_dir.expanduser(), args.unfinished, args.mix_code)
    study, out_dir = Study(results, args.view), args.out_dir.expanduser()
    tables, notes = make_tables(study), notes + study_notes(study)
    with output_folder(out_dir, "report") as draft:
        (draft / "report.md").write_text(page(study, tables, notes), "utf-8")
        if study.cells:
            (draft / "scores.tex").write_text(latex.document(study, tables["scores"]), "utf-8")
        for name, table in tables.items():
            if not table.empty:
                write_csv(table, draft / f"{name}.csv")
        save_figures(study, tables, draft)
    print(f"{summary(study, tables)}\n", flush=True)
    for note in notes:
        print(f"warning: {note}", file=sys.stderr)
    print(f"The report is {out_dir / 'report.md'}")


if __name__ == "__main__":
    run_command(main)
