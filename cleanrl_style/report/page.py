"""A study as a page of Markdown, padded so that it reads well in a terminal too."""

import re
from collections.abc import Callable
from typing import Any

import pandas as pd

from cleanrl_style.report.figures import FIGURES, STATISTIC_NAMES
from cleanrl_style.report.tables import Study

HEADING = "# Atari results"


def escaped(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word needs no escape."""
    special = r"[\\`*\[\]<>|&~$]|\b_+|_+\b"
    return re.sub(special, lambda match: "".join(f"\\{sign}" for sign in match[0]), " ".join(text.split()))


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [[escaped(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(cell.ljust(width) for cell, width in zip(line, widths))} |" for line in lines)


def with_interval(value: float, row: Any) -> str:
    return f"{value:z.3f}" + (f" ({row.low:z.3f} to {row.high:z.3f})" if pd.notna(row.low) else "")


def beside(ours: str, thesis: float, digits: int) -> str:
    return f"{ours}; thesis {thesis:.{digits}f}" if pd.notna(thesis) else ours


def by_game(study: Study, cell: Callable[[Any], str]) -> str:
    cells = {(row.game, row.method): cell(row) for row in study.tables["scores"].itertuples()}
    rows = [[game, *(cells.get((game, label), "–") for label in study.short_names)] for game in study.games]
    return table(["Game", *study.short_names.values()], rows)


def scores(study: Study) -> list[str]:
    def cell(row: Any) -> str:
        spread = f" ± {row.high - row.score:.2f}" if pd.notna(row.high) else ""
        return beside(f"{row.score:z.2f}{spread} ({row.seeds})", row.thesis_score, 2)

    caption = (
        "A run's score is the mean return of the games that ended in its last tenth. A cell is the mean over seeds, "
        f"± its {study.confidence:.0%} t interval, and (the number of seeds). One seed gives no interval. "
        "The thesis's Table B.1 stands beside runs at the thesis's settings only."
    )
    return ["## Scores", caption, by_game(study, cell)]


def evaluations(study: Study) -> list[str]:
    def cell(row: Any) -> str:
        return f"{row.evaluation_score:.2f} ({row.evaluation_seeds})" if row.evaluation_seeds else "–"

    if not study.tables["scores"]["evaluation_seeds"].any():
        return []
    caption = "The mean return of the saved models, and (the number of seeds evaluated). No other table uses these."
    return ["## Evaluation scores", caption, by_game(study, cell)]


def aggregates(study: Study) -> list[str]:
    heading = "## Human-normalised aggregates"
    if not study.aggregate_games:
        return [heading, "None: no game has both a human and a random score, and a run of every method."]
    rows = {label: [name] for label, name in study.short_names.items()}
    for row in study.tables["aggregates"].itertuples():
        rows[row.method].append(beside(with_interval(row.value, row), row.thesis_value, 3))
    caption = (
        f"(score − random)/(human − random) with the {study.baselines_name} baselines, and "
        f"{study.confidence:.0%} stratified bootstrap intervals where every game has two seeds or more. "
        f"All methods are on the same {len(study.aggregate_games)} game(s): {', '.join(study.aggregate_games)}."
    )
    return [heading, caption, table(["Method", *STATISTIC_NAMES.values()], list(rows.values()))]


def comparisons(study: Study) -> list[str]:
    heading = "## StaTeS-SQL against the other methods"
    if study.tables["comparisons"].empty:
        return [heading, "None: no game has runs of both StaTeS-SQL and another method."]
    caption = (
        "Each variant of StaTeS-SQL is compared with every other method, and each pair of variants once, on the games "
        "that both have. Variants are never pooled, and no best one is picked. The higher mean score wins a game. "
        "The probability of improvement is the chance that a run of the first method beats a run of the second on a "
        f"random game, a tie counting half, with its {study.confidence:.0%} stratified bootstrap interval."
    )
    rows = [
        [
            *(study.short_names[label] for label in (row.method, row.against)),
            *(str(row.games), beside(str(row.won), row.thesis_won, 0), str(row.tied), str(row.lost)),
            with_interval(row.probability_of_improvement, row),
        ]
        for row in study.tables["comparisons"].itertuples()
    ]
    header = ["Method", "Against", "Games", "Won", "Tied", "Lost", "Probability of improvement"]
    return [heading, caption, table(header, rows)]


def summary(study: Study) -> str:
    """The tables."""
    scope = f"{len(study.results)} run(s) of {len(study.methods)} method(s) on {len(study.games)} game(s)."
    scope += f" All runs have {escaped(', '.join(study.shared))}." if study.shared else ""
    return "\n\n".join([HEADING, scope, *scores(study), *evaluations(study), *aggregates(study), *comparisons(study)])


def page(study: Study, notes: list[str]) -> str:
    """The tables, the warnings and the figures."""
    warnings = ["## Warnings", "\n".join(f"- {escaped(note)}" for note in notes)] if notes else []
    figures = [f"![{name}]({name}.png)" for name in FIGURES if not study.tables[name].empty]
    return "\n\n".join([summary(study), *warnings, "## Figures", *figures]) + "\n"
