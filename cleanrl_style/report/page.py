"""A study as a page of Markdown, padded so that it reads well in a terminal too."""

import re
from collections.abc import Callable
from typing import Any

import pandas as pd

from cleanrl_style.report.figures import STATISTIC_NAMES, drawn_figures
from cleanrl_style.report.study import Study
from cleanrl_style.report.tables import Tables


def escaped(text: str) -> str:
    """Text that Markdown shows as it is. An underscore inside a word needs no escape."""
    special = r"[\\`*\[\]<>|&~$]|\b_+|_+\b"
    return re.sub(special, lambda match: "".join(f"\\{sign}" for sign in match[0]), " ".join(text.split()))


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [[escaped(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(cell.ljust(width) for cell, width in zip(line, widths))} |" for line in lines)


def with_interval(value: float, row: Any, one_seed: bool) -> str:
    reason = "one seed" if one_seed else "equal scores"
    return f"{value:z.3f} ({row.low:z.3f} to {row.high:z.3f})" if pd.notna(row.low) else f"{value:z.3f} ({reason})"


def beside(ours: str, thesis: float, digits: int) -> str:
    return f"{ours}; thesis {thesis:.{digits}f}" if pd.notna(thesis) else ours


def by_game(study: Study, rows: pd.DataFrame, cell: Callable[[Any], str]) -> str:
    cells = {(row.game, row.method): cell(row) for row in rows.itertuples()}
    lines = [[game, *(cells.get((game, label), "–") for label in study.names)] for game in study.games]
    return table(["Game", *study.names.values()], lines)


def scores(study: Study, tables: Tables) -> list[str]:
    def cell(row: Any) -> str:
        spread = f" ± {row.high - row.score:.2f}" if pd.notna(row.high) else ""
        seeds = row.seeds if spread or row.seeds == 1 else f"{row.seeds}, all equal"
        return beside(f"{row.score:z.2f}{spread} ({seeds})", row.thesis_score, 2)

    spread = f"its {study.confidence:.0%} t interval" if study.cell_confidence else "its standard error"
    caption = (
        "A run's score is the mean return of the games that ended in its last tenth. A cell is the mean over seeds, "
        f"± {spread}, and (the number of seeds). One seed, or equal scores, give no interval."
    )
    if tables["scores"]["thesis_score"].notna().any():
        caption += " The thesis's Table B.1 stands beside runs at the thesis's settings."
    return ["## Scores", caption, by_game(study, tables["scores"], cell)]


def seeds(study: Study, tables: Tables) -> list[str]:
    def of_run(run: Any) -> str:
        cut = f" ({run.cut_games_in_last_tenth:.0f} of {run.games_in_last_tenth} cut)"
        return f"{run.seed}: {run.score:z.2f}{cut if run.cut_games_in_last_tenth > 0 else ''}"

    rows = [
        [game, study.names[label], "; ".join(map(of_run, runs.itertuples()))]
        for (game, label), runs in tables["runs"].groupby(["game", "method"], sort=False)
    ]
    caption = "With the scored games that the time limit cut, if any."
    return ["## Each seed's score", caption, table(["Game", "Method", "Seed: score"], rows)]


def evaluations(study: Study, tables: Tables) -> list[str]:
    def known(value: float, form: str) -> str:
        return format(value, form) if pd.notna(value) else "–"

    rows = [
        [
            *(row.game, study.names[row.method], row.settings, f"{row.score:z.2f} ({row.seeds})"),
            *(known(count, ".0f") for count in (row.games, row.distinct_games, row.cut_games)),
            known(row.q_bias, "+.3f"),
        ]
        for row in tables["evaluations"].itertuples()
    ]
    caption = (
        "The mean return of the saved models, and (the number of seeds). No other table uses these. "
        "The bias is Q(s, a) less the discounted return that followed."
    )
    header = ["Game", "Method", "Settings", "Score", "Games", "Distinct", "Cut", "Bias of Q"]
    return ["## Evaluation scores", caption, table(header, rows)] if rows else []


def aggregates(study: Study, tables: Tables) -> list[str]:
    parts = ["## Human-normalised aggregates"]
    if tables["aggregates"].empty:
        return [*parts, "None: no game has both a human and a random score."]
    parts.append(
        f"(score − random)/(human − random) with the {study.view.baselines} baselines, and {study.confidence:.0%} "
        "intervals, or the reason for none."
    )
    for games, group in tables["aggregates"].groupby("game_names", sort=False):
        rows: dict[str, list[str]] = {}
        for row in group.itertuples():
            cell = beside(with_interval(row.value, row, row.fewest_seeds == 1), row.thesis_value, 3)
            rows.setdefault(row.method, [study.names[row.method]]).append(cell)
        parts.append(f"On {group['games'].iloc[0]} game(s): {games}.")
        parts.append(table(["Method", *STATISTIC_NAMES.values()], list(rows.values())))
    return parts


def comparisons(study: Study, tables: Tables) -> list[str]:
    if tables["comparisons"].empty:
        return ["## Comparisons", "None: no game has runs of both StaTeS-SQL, or the --reference, and another method."]
    caption = (
        "Each pair is compared on the games that both have. The higher mean score wins a game. "
        "The probability of improvement is the chance that a run of the first method beats a run of the second on a "
        f"random game, a tie counting half, with its {study.confidence:.0%} interval."
    )
    rows = [
        [
            *(study.names[label] for label in (row.method, row.against)),
            f"all {row.games}" if row.games == len(study.games) > 1 else row.game_names,
            *(beside(str(row.won), row.thesis_won, 0), str(row.tied), str(row.lost)),
            with_interval(row.probability_of_improvement, row, one_seed=True),
        ]
        for row in tables["comparisons"].itertuples()
    ]
    header = ["Method", "Against", "Games", "Won", "Tied", "Lost", "Probability of improvement"]
    return ["## Comparisons", caption, table(header, rows)]


def summary(study: Study, tables: Tables) -> str:
    """The tables."""
    games = len({result.game for result in study.results})
    scope = f"{len(study.results)} run(s) of {len(study.methods)} method(s) on {games} game(s)."
    scope += f" All runs have {escaped(', '.join(study.shared))}." if study.shared else ""
    if not study.cells:
        return f"# Results\n\n{scope} None has finished, so there is no score yet."
    sections = (
        part for section in (scores, aggregates, comparisons, evaluations, seeds) for part in section(study, tables)
    )
    return "\n\n".join(["# Results", scope, *sections])


def page(study: Study, tables: Tables, notes: list[str]) -> str:
    """The tables, the warnings and the figures."""
    warnings = ["## Warnings", "\n".join(f"- {escaped(note)}" for note in notes)] if notes else []
    figures = [f"![{name}]({name}.png)" for name in drawn_figures(study, tables)]
    return "\n\n".join([summary(study, tables), *warnings, "## Figures", *figures]) + "\n"
