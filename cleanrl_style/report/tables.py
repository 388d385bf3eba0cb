"""Results arranged by game and method, and the tables that the report makes of them."""

from collections.abc import Callable, Iterable
from itertools import combinations

import numpy as np
import pandas as pd

from cleanrl_style.report import aggregates
from cleanrl_style.report.loading import BETA_COLUMNS, ENTROPY_COLUMNS, Result
from cleanrl_style.report.methods import Method, shared_changes
from cleanrl_style.runs import FORMAT_1_NOTE, baselines, read_table

BASELINES = {"standard": ("human_random", 0.95), "thesis": ("thesis_human_random", 0.80)}  # a table, and a confidence


class Study:
    def __init__(self, results: list[Result], baselines_name: str = "standard") -> None:
        self.results, self.baselines_name = results, baselines_name
        table, self.confidence = BASELINES[baselines_name]
        self.baselines = baselines(table)
        self.thesis = {(row["game"], row["method"]): row for row in read_table("thesis_scores")}

        self.cells: dict[tuple[str, Method], list[Result]] = {}
        for result in results:
            self.cells.setdefault((result.game, result.method), []).append(result)
        self.games = sorted({result.game for result in results})
        self.methods = sorted({result.method for result in results}, key=lambda method: method.order)
        self.aggregate_games = [game for game in self.common_games(*self.methods) if game in self.baselines]

        self.shared = shared_changes(self.methods)  # pages and figures say these once, and use the short names
        self.short_names = {method.label(): method.label(omit=self.shared) for method in self.methods}

        self.tables = {  # each becomes a CSV file, unless it is empty
            "scores": self._scores(),
            "runs": self._runs(),
            "aggregates": self._aggregates(),
            "comparisons": self._comparisons(),
            "learning_curves": self._learning_curves(),
            "beta": self._median_curves(lambda result: result.beta, BETA_COLUMNS.values()),
            "entropy": self._median_curves(lambda result: result.entropy, ENTROPY_COLUMNS.values()),
        }

    def common_games(self, *methods: Method) -> list[str]:
        return [game for game in self.games if all((game, method) in self.cells for method in methods)]

    def run_scores(self, game: str, method: Method) -> np.ndarray:
        return np.array([result.score for result in self.cells[game, method]])

    def thesis_score(self, game: str, method: Method, column: str = "score") -> np.ndarray:
        """Table B.1's number as if it were one seed, or nan where the table has none for these settings."""
        row = self.thesis.get((game, method.base)) if method.in_thesis else None
        return np.array([float(row[column]) if row else np.nan])

    def normalised(self, game: str, scores: np.ndarray) -> np.ndarray:
        random, human = self.baselines.get(game, (np.nan, np.nan))
        return (scores - random) / (human - random)

    def notes(self) -> list[str]:
        """What a reader must know before trusting the tables."""
        notes = [note for method in self.methods for note in self._notes_on(method)]
        early = [str(result.directory) for result in self.results if not result.games_in_last_tenth]
        lists = {
            "No game ended in the last tenth, so the score is the last game's": early,
            "Not in the aggregates, for lack of a human and a random score": [
                game for game in self.games if game not in self.baselines
            ],
            "Not in the aggregates, since some method lacks the game": [
                game for game in self.games if game in self.baselines and game not in self.aggregate_games
            ],
        }
        notes += [f"{title}: {', '.join(names)}." for title, names in lists.items() if names]
        if any("format=1" in method.changes for method in self.methods):
            notes.append(f"{FORMAT_1_NOTE}. They are never pooled with later runs.")
        if self.baselines_name == "thesis" and "pitfall" in self.games:
            notes.append("The thesis's human and random scores for pitfall are River Raid's. They are used as printed.")
        return notes

    def _notes_on(self, method: Method) -> list[str]:
        name, games, notes = self.short_names[method.label()], self.common_games(method), []
        if missing := [game for game in self.games if game not in games]:
            notes.append(f"Missing cells: {name} has no finished run of {', '.join(missing)}.")
        seeds = {game: len(self.cells[game, method]) for game in games}
        most = max(map(len, self.cells.values()))
        if few := [f"{game} ({count})" for game, count in seeds.items() if count < most]:
            notes.append(f"Fewer than {most} seeds: {name} on {', '.join(few)}.")
        versions: dict[str, Result] = {}
        for result in (result for game in games for result in self.cells[game, method]):
            versions = dict.fromkeys(result.script_hashes, result) | versions
        if len(versions) > 1:
            examples = ", ".join(f"{digest[:8]} (as in {versions[digest].directory})" for digest in sorted(versions))
            notes.append(f"{name} pools {len(versions)} versions of its script: {examples}.")
        return notes

    def _scores(self) -> pd.DataFrame:
        rows = []
        for (game, method), results in self.cells.items():
            score, low, high = aggregates.mean_interval(self.run_scores(game, method), self.confidence)
            evaluations = pd.Series([result.evaluation_score for result in results])
            rows.append(
                {"game": game, "method": method.label(), "score": score, "seeds": len(results)}
                | self._interval(low, high)
                | {"human_normalised": self.normalised(game, score)}
                | {"evaluation_score": evaluations.mean(), "evaluation_seeds": evaluations.count()}
                | {f"thesis_{name}": self.thesis_score(game, method, name).item() for name in ("score", "plus_minus")}
            )
        return pd.DataFrame(rows)

    def _runs(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"game": result.game, "method": result.method.label(), "seed": result.seed, "score": result.score}
            | {"games_in_last_tenth": result.games_in_last_tenth, "evaluation_score": result.evaluation_score}
            | {"directory": str(result.directory)}
            for result in self.results
        )

    def _aggregates(self) -> pd.DataFrame:
        rows, games = [], self.aggregate_games
        for method in self.methods if games else []:
            ours = [self.normalised(game, self.run_scores(game, method)) for game in games]
            thesis = [self.normalised(game, self.thesis_score(game, method)) for game in games]
            for name, statistic in aggregates.STATISTICS.items():
                value, low, high = aggregates.bootstrap(statistic, ours, confidence=self.confidence)
                rows.append(
                    {"method": method.label(), "statistic": name, "value": value}
                    | self._interval(low, high)
                    | {"games": len(games), "runs": sum(map(len, ours))}
                    | {"thesis_value": np.nan if name == "iqm" else float(statistic(thesis))}  # an IQM needs the runs
                )
        return pd.DataFrame(rows)

    def _comparisons(self) -> pd.DataFrame:
        """Each variant of StaTeS-SQL against each other method, and each pair of variants once."""
        variants = [method for method in self.methods if method.base in ("states_sql", "states_sql_quick")]
        pairs = [(variant, other) for variant in variants for other in self.methods if other not in variants]
        rows = []
        for pair in [*pairs, *combinations(variants, 2)]:
            if not (games := self.common_games(*pair)):
                continue
            scores = [[self.run_scores(game, method) for game in games] for method in pair]
            thesis = [[self.thesis_score(game, method) for game in games] for method in pair]
            in_thesis = np.isfinite(thesis).all() and pair[0].base != pair[1].base
            value, low, high = aggregates.bootstrap(
                aggregates.probability_of_improvement, *scores, confidence=self.confidence
            )
            rows.append(
                {"method": pair[0].label(), "against": pair[1].label(), "games": len(games)}
                | dict(zip(("won", "tied", "lost"), aggregates.games_won(*scores)))
                | {"probability_of_improvement": value}
                | self._interval(low, high)
                | {"thesis_won": aggregates.games_won(*thesis)[0] if in_thesis else np.nan}
            )
        return pd.DataFrame(rows)

    def _learning_curves(self) -> pd.DataFrame:
        curves = []
        for results in self.cells.values():
            returns = np.stack([result.returns for result in results], axis=-1)
            score, low, high = aggregates.mean_interval(returns, self.confidence)
            curves.append(self._curve(results, {"score": score} | self._interval(low, high)).dropna(subset="score"))
        return pd.concat(curves)

    def _median_curves(self, logged: Callable[[Result], np.ndarray | None], names: Iterable[str]) -> pd.DataFrame:
        """In each cell, the median over the seeds that logged these metrics."""
        curves = []
        for results in self.cells.values():
            if logs := [log for log in map(logged, results) if log is not None]:
                columns = dict(zip(names, np.median(logs, axis=0).T))
                curves.append(self._curve(results, columns | {"seeds": len(logs)}).dropna())
        return pd.concat(curves) if curves else pd.DataFrame()

    def _interval(self, low: float | np.ndarray, high: float | np.ndarray) -> dict:
        return {"low": low, "high": high, "confidence": self.confidence}

    @staticmethod
    def _curve(results: list[Result], columns: dict) -> pd.DataFrame:
        first = results[0]
        cell = {"game": first.game, "method": first.method.label(), "seeds": len(results), "global_step": first.steps}
        return pd.DataFrame(cell | columns)
