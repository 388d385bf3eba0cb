"""Results arranged by game and method, as the user has chosen to see them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from cleanrl_style.errors import require
from cleanrl_style.report.loading import Result
from cleanrl_style.report.logs import column_name
from cleanrl_style.report.methods import Method, find_method, shared_changes
from cleanrl_style.runs import baselines, read_table

BASELINES = {"standard": ("human_random", 0.95), "thesis": ("thesis_human_random", 0.80)}  # a table, and a confidence


@dataclass
class View:
    """What the report shows."""

    baselines: Literal["standard", "thesis"] = "standard"
    """whose human and random scores: standard (57 games; 95% intervals) or thesis (18 games; 80% intervals)"""
    methods: tuple[str, ...] = ()
    """the methods to show, in this order, by their labels in a report without this flag"""
    names: tuple[str, ...] = ()
    """a new name for each of --methods"""
    reference: str | None = None
    """compare every other method with this one; by default, StaTeS-SQL is compared with every other"""
    spread: Literal["interval", "sem"] = "interval"
    """around a game's score and curve: a confidence interval, or one standard error"""
    metrics: tuple[str, ...] = ()
    """columns of metrics.csv to plot too, such as losses/q_values or your own"""
    pdf_width: float = 3.4
    """the PDF figures' width in inches; the default is a column's"""


class Study:
    def __init__(self, results: list[Result], view: View | None = None) -> None:
        self.view = view = view or View()
        require(2 <= view.pdf_width <= 20, "--pdf-width must be from 2 to 20 inches")
        table, self.confidence = BASELINES[view.baselines]
        self.cell_confidence = self.confidence if view.spread == "interval" else None
        self.baselines = baselines(table)
        self.thesis = {(row["game"], row["method"]): row for row in read_table("thesis_scores")}

        found = sorted({result.method for result in results}, key=lambda method: method.order)
        self.methods = [find_method(typed, found, "--methods") for typed in view.methods] or found
        require(len(set(self.methods)) == len(self.methods), "--methods names a method twice")
        self.shared = shared_changes(self.methods)  # the page says these once
        names = view.names or [method.label(omit=self.shared) for method in self.methods]
        require(not view.names or len(names) == len(view.methods), "--names needs one name for each of --methods")
        require(len(set(names)) == len(names) and all(map(str.strip, names)), "--names must differ, and not be empty")
        self.names = {method.label(): name for method, name in zip(self.methods, names)}
        self.reference = None
        if view.reference is not None:
            renamed = dict(zip(names, self.methods))
            self.reference = renamed.get(view.reference) or find_method(view.reference, found, "--reference")
            require(self.reference in self.methods, "--reference must be one of --methods")

        self.results = [result for result in results if result.method in self.methods]
        self.results.sort(key=lambda result: (result.game, self.methods.index(result.method), result.seed))
        self.curve_cells: dict[tuple[str, Method], list[Result]] = {}  # with any unfinished runs
        self.cells: dict[tuple[str, Method], list[Result]] = {}  # without
        for result in self.results:
            self.curve_cells.setdefault((result.game, result.method), []).append(result)
            if result.finished:
                self.cells.setdefault((result.game, result.method), []).append(result)
        self.games = sorted({game for game, _ in self.cells})

        self.metrics = list(dict.fromkeys(map(column_name, view.metrics)))
        logged = sorted({name for result in self.results for name in result.metrics.dropna(axis=1, how="all")})
        for name in self.metrics:
            require(name in logged, f"--metrics {name}: no run has logged it. They have {', '.join(logged) or 'none'}")

    def common_games(self, *methods: Method) -> list[str]:
        return [game for game in self.games if all((game, method) in self.cells for method in methods)]

    def aggregate_groups(self) -> dict[tuple[str, ...], list[Method]]:
        """Each method's games that have baselines, with the methods that have them all. The fullest group is first."""
        choices = [self.common_games(*self.methods), *map(self.common_games, self.methods)]
        groups = {
            games: [method for method in self.methods if set(games) <= set(self.common_games(method))]
            for games in (tuple(game for game in choice if game in self.baselines) for choice in choices)
            if games
        }
        return dict(sorted(groups.items(), key=lambda group: -len(group[0]) * len(group[1])))

    def run_scores(self, game: str, method: Method) -> np.ndarray:
        return np.array([result.score for result in self.cells[game, method]])

    def thesis_score(self, game: str, method: Method, column: str = "score") -> np.ndarray:
        """Table B.1's number as if it were one seed, or nan where the table has none for these settings."""
        row = self.thesis.get((game, method.base)) if method.in_thesis else None
        return np.array([float(row[column]) if row else np.nan])

    def normalised(self, game: str, scores: np.ndarray) -> np.ndarray:
        random, human = self.baselines.get(game, (np.nan, np.nan))
        return (scores - random) / (human - random)
