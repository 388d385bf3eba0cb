"""Results arranged by task and method, as the user has chosen to see them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from cleanrl_style.errors import require
from cleanrl_style.report.csv_files import column_name
from cleanrl_style.report.methods import Method, shared_changes
from cleanrl_style.report.naming import find_methods, joined, named_methods
from cleanrl_style.report.ranges import read_ranges
from cleanrl_style.report.result import Result, with_floors
from cleanrl_style.runs import baselines, read_table

BASELINES = {"standard": ("human_random", 0.95), "thesis": ("thesis_human_random", 0.80)}  # a table, and a confidence


@dataclass
class View:
    """What the report shows."""

    baselines: Literal["standard", "thesis"] = "standard"
    """whose human and random scores: standard (57 games; 95% intervals) or thesis (18 games; 80% intervals)"""
    ranges: Path | None = None
    """a CSV file of game,random,human: for any task, the returns that are 0 and 1"""
    measure: Literal["score", "area"] = "score"
    """what the tables compare: the return in a run's last tenth, or the area under its learning curve"""
    methods: tuple[str, ...] = ()
    """the methods to show, in this order, by their labels in a report without this flag"""
    names: tuple[str, ...] = ()
    """a new name for each of --methods; those that share no task may have the same one"""
    reference: str | None = None
    """compare every other method with this one; by default, StaTeS-SQL is compared with every other"""
    spread: Literal["interval", "sem"] = "interval"
    """around a task's score and curve: a confidence interval, or one standard error"""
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
        tasks = sorted({result.game for result in results})
        self.ranges, self.unknown_ranges = read_ranges(view.ranges.expanduser(), tasks) if view.ranges else ({}, [])

        named = named_methods(results, view.methods, view.names)
        self.named = {name: joined(name, methods) for name, methods in named.items()}
        self.methods = list(self.named.values())
        self.names = {method.label(): name for name, method in self.named.items()}
        require(len(self.names) == len(self.methods), "--names gives several methods the label of another one")
        shown_as = {method: self.named[name] for name, methods in named.items() for method in methods}
        self.shared = shared_changes(list(shown_as))  # the page says these once
        self.own_methods = {(run.game, shown_as[run.method]): run.method for run in results if run.method in shown_as}
        self.reference = None if view.reference is None else self._find_reference(view.reference, results, shown_as)

        shown = with_floors([run for run in results if run.method in shown_as])
        self.results = [replace(run, method=shown_as[run.method]) for run in shown]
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

    def _find_reference(self, typed: str, results: list[Result], shown_as: dict[Method, Method]) -> Method:
        if typed in self.named:
            return self.named[typed]
        found = sorted({result.method for result in results}, key=lambda method: method.order)
        meant = {shown_as[method] for method in find_methods(typed, found, "--reference") if method in shown_as}
        require(len(meant) == 1, f"--reference must be one of {', '.join(map(repr, self.named))}")
        return meant.pop()

    @property
    def scale_name(self) -> str:
        return "Normalised" if self.ranges else "Human-normalised"

    def common_games(self, *methods: Method) -> list[str]:
        return [game for game in self.games if all((game, method) in self.cells for method in methods)]

    def range_of(self, game: str, method: Method) -> tuple[float, float] | None:
        """The returns that are 0 and 1: the user's own, or else those of random and human play in whole games."""
        whole = all(result.whole_atari_games for result in self.cells[game, method])
        return self.ranges.get(game) or (self.baselines.get(game) if whole else None)

    def ranged_games(self, *methods: Method) -> list[str]:
        """The tasks on which all these methods have runs that can be normalised."""
        return [game for game in self.common_games(*methods) if all(self.range_of(game, method) for method in methods)]

    def aggregate_groups(self) -> dict[tuple[str, ...], list[Method]]:
        """Each method's tasks that have a range, with the methods that have them all. The fullest group is first."""
        own = {method: self.ranged_games(method) for method in self.methods}
        groups = {
            tuple(games): [method for method in self.methods if set(games) <= set(own[method])]
            for games in (self.ranged_games(*self.methods), *own.values())
            if games
        }
        return dict(sorted(groups.items(), key=lambda group: -len(group[0]) * len(group[1])))

    def measured(self, result: Result) -> float:
        return result.area if self.view.measure == "area" else result.score

    def run_scores(self, game: str, method: Method) -> np.ndarray:
        """The chosen measure, in the order of the seeds."""
        return np.array([self.measured(result) for result in self.cells[game, method]])

    def seeds(self, game: str, method: Method) -> list[int]:
        return [result.seed for result in self.cells[game, method]]

    def thesis_score(self, game: str, method: Method, column: str = "score") -> np.ndarray:
        """Table B.1's number as if it were one seed, or nan where the table has none for these settings."""
        comparable = method.in_thesis and self.view.measure == "score"
        row = self.thesis.get((game, method.base)) if comparable else None
        return np.array([float(row[column]) if row else np.nan])

    def normalised(self, game: str, method: Method, scores: np.ndarray) -> np.ndarray:
        zero, one = self.range_of(game, method) or (np.nan, np.nan)
        return (scores - zero) / (one - zero)
