"""A study as a page of Markdown, padded so that it reads well in a terminal too."""

import re
from collections.abc import Callable
from typing import Any

import pandas as pd

from cleanrl_style.report.figures import STATISTIC_NAMES, drawn_figures
from cleanrl_style.report.study import Study
from cleanrl_style.report.tables import Tables

MEASURES = {
    "score": ("Scores", "A run's score is the mean return of the episodes that ended in its last tenth."),
    "area": ("Areas", "A run's area is the mean height of its learning curve."),
}


def escaped(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word needs no escape."""
    special = r"[\\`*\[\]<>|&~$]|\b_+|_+\b"
    return re.sub(special, lambda match: "".join(f"\\{sign}" for sign in match[0]), " ".join(text.split()))


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [[escaped(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(cell.ljust(width) for cell, width in zip(line, widths))} |" for line in lines)


def with_interval(value: float, low: float, high: float, one_seed: bool, form: str = "z.3f") -> str:
    reason = "one seed" if one_seed else "no spread"
    return f"{value:{form}} ({low:{form}} to {high:{form}})" if pd.notna(low) else f"{value:{form}} ({reason})"


def beside(ours: str, thesis: float, digits: int) -> str:
    return f"{ours}; thesis {thesis:.{digits}f}" if pd.notna(thesis) else ours


def by_game(study: Study, rows: pd.DataFrame, cell: Callable[[Any], str]) -> str:
    cells = {(row.game, row.method): cell(row) for row in rows.itertuples()}
    lines = [[game, *(cells.get((game, label), "–") for label in study.names)] for game in study.games]
    return table(["Task", *study.names.values()], lines)


def scores(study: Study, tables: Tables) -> list[str]:
    def cell(row: Any) -> str:
        spread = f" ± {row.high - row.score:.2f}" if pd.notna(row.high) else ""
        seeds = row.seeds if spread or row.seeds == 1 else f"{row.seeds}, all equal"
        return beside(f"{row.score:z.2f}{spread} ({seeds})", row.thesis_score, 2)

    spread = f"its {study.confidence:.0%} t interval" if study.cell_confidence else "its standard error"
    heading, definition = MEASURES[study.view.measure]
    caption = (
        f"{definition} A cell is the mean over seeds, ± {spread}, and (the number of seeds). "
        "One seed, or equal values, give no interval."
    )
    if tables["scores"]["thesis_score"].notna().any():
        caption += " The thesis's Table B.1 stands beside runs at the thesis's settings."
    return [f"## {heading}", caption, by_game(study, tables["scores"], cell)]


def seeds(study: Study, tables: Tables) -> list[str]:
    measure = study.view.measure

    def of_run(run: Any) -> str:
        cut = f" ({run.cut_games_in_last_tenth:.0f} of {run.games_in_last_tenth} cut)"
        return f"{run.seed}: {getattr(run, measure):z.2f}{cut if run.cut_games_in_last_tenth > 0 else ''}"

    rows = [
        [game, study.names[label], "; ".join(map(of_run, runs.itertuples()))]
        for (game, label), runs in tables["runs"].groupby(["game", "method"], sort=False)
    ]
    caption = "With the episodes of the last tenth that the time limit cut, if any."
    return [f"## Each seed's {measure}", caption, table(["Task", "Method", f"Seed: {measure}"], rows)]


def joint_names(study: Study, _tables: Tables) -> list[str]:
    rows = [
        [method.joint_name, game, study.own_methods[game, method].label(omit=study.shared)]
        for method in study.methods
        for game in study.common_games(method)
        if method.joint_name
    ]
    return ["## Names that stand for several methods", table(["Name", "Task", "Method"], rows)] if rows else []


def evaluations(study: Study, tables: Tables) -> list[str]:
    def known(value: float, form: str) -> str:
        return format(value, form) if pd.notna(value) else "–"

    rows = [
        [
            *(row.game, study.names[row.method], row.settings, f"{row.score:z.2f} ({row.seeds})"),
            *(known(count, ".0f") for count in (row.games, row.cut_games)),
            known(row.q_bias, "+.3f"),
        ]
        for row in tables["evaluations"].itertuples()
    ]
    caption = (
        "The mean return of the saved models, and (the number of seeds). No other table uses these. "
        "The bias is Q(s, a) less the discounted return that followed."
    )
    header = ["Task", "Method", "Settings", "Score", "Episodes", "Cut", "Bias of Q"]
    return ["## Evaluation scores", caption, table(header, rows)] if rows else []


def aggregates(study: Study, tables: Tables) -> list[str]:
    parts = [f"## {study.scale_name} aggregates"]
    if tables["aggregates"].empty:
        return [*parts, "None: no task has a 0 and a 1. --ranges gives them."]
    sources = [f"{escaped(game)} from {zero:.10g} to {one:.10g}" for game, (zero, one) in study.ranges.items()]
    if any(study.range_of(game, method) and game not in study.ranges for game, method in study.cells):
        sources.append(f"Atari games from random to human play, with the {study.view.baselines} baselines")
    parts.append(
        f"The {study.view.measure} as a share of a task's range: {'; '.join(sources)}. "
        f"With {study.confidence:.0%} intervals, or the reason for none."
    )
    for games, group in tables["aggregates"].groupby("game_names", sort=False):
        rows: dict[str, list[str]] = {}
        for row in group.itertuples():
            cell = beside(with_interval(row.value, row.low, row.high, row.fewest_seeds == 1), row.thesis_value, 3)
            rows.setdefault(row.method, [study.names[row.method]]).append(cell)
        parts.append(f"On {group['games'].iloc[0]} task(s): {escaped(games)}.")
        parts.append(table(["Method", *STATISTIC_NAMES.values()], list(rows.values())))
    return parts


def difference(row: Any, name: str, form: str) -> str:
    value, low, high = (getattr(row, name + end) for end in ("", "_low", "_high"))
    return with_interval(value, low, high, row.fewest_seeds == 1, form) if pd.notna(value) else "–"


def comparisons(study: Study, tables: Tables) -> list[str]:
    if tables["comparisons"].empty:
        return ["## Comparisons", "None: no task has runs of both StaTeS-SQL, or the --reference, and another method."]
    caption = (
        f"Each pair is compared on the tasks that both have, with {study.confidence:.0%} intervals. The difference is "
        f"the first method's normalised {study.view.measure} less the second's, averaged over the tasks. Its IQM is "
        "the interquartile mean of each seed's difference, where both have the same seeds. The higher mean wins a "
        "task. The probability of improvement is the chance that a run of the first method beats a run of the second "
        "on a random task, a tie counting half."
    )
    rows = [
        [
            *(study.names[label] for label in (row.method, row.against)),
            f"all {row.games}" if row.games == len(study.games) > 1 else row.game_names,
            difference(row, "normalised_difference", "+z.3f")
            + (f", on the {row.normalised_games} with a range" if 0 < row.normalised_games < row.games else ""),
            difference(row, "iqm_of_differences", "+z.3f"),
            *(beside(str(row.won), row.thesis_won, 0), str(row.tied), str(row.lost)),
            with_interval(row.probability_of_improvement, row.low, row.high, one_seed=True),
        ]
        for row in tables["comparisons"].itertuples()
    ]
    header = ["Method", "Against", "Tasks", "Difference", "Its IQM", "Won", "Tied", "Lost"]
    header += ["Probability of improvement"]
    return ["## Comparisons", caption, table(header, rows)]


def differences(study: Study, tables: Tables) -> list[str]:
    rows = [
        [
            *(study.names[row.method], study.names[row.against], row.game),
            *(difference(row, "difference", "+z.2f"), difference(row, "normalised_difference", "+z.3f")),
            "paired" if row.paired else "not paired",
        ]
        for row in tables["differences"].itertuples()
    ]
    caption = "Where two methods have the same seeds, their difference is taken seed by seed."
    header = ["Method", "Against", "Task", "In points", "Normalised", "Seeds"]
    return ["## Differences by task", caption, table(header, rows)] if rows else []


def summary(study: Study, tables: Tables) -> str:
    """The tables."""
    games = len({result.game for result in study.results})
    scope = f"{len(study.results)} run(s) of {len(study.methods)} method(s) on {games} task(s)."
    scope += f" All runs have {escaped(', '.join(study.shared))}." if study.shared else ""
    if not study.cells:
        return f"# Results\n\n{scope} None has finished, so there is no score yet."
    sections = scores, aggregates, comparisons, differences, evaluations, seeds, joint_names
    return "\n\n".join(["# Results", scope, *(part for section in sections for part in section(study, tables))])


def page(study: Study, tables: Tables, notes: list[str]) -> str:
    """The tables, the warnings and the figures."""
    warnings = ["## Warnings", "\n".join(f"- {escaped(note)}" for note in notes)] if notes else []
    figures = [f"![{name}]({name}.png)" for name in drawn_figures(study, tables)]
    return "\n\n".join([summary(study, tables), *warnings, "## Figures", *figures]) + "\n"
