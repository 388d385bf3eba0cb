"""A study's tables. Each becomes a CSV file, unless it is empty."""

import re
from itertools import combinations

import numpy as np
import pandas as pd

from cleanrl_style.presets import PER_STATE
from cleanrl_style.report import aggregates
from cleanrl_style.report.loading import Result
from cleanrl_style.report.study import Study

Tables = dict[str, pd.DataFrame]
BETA_COLUMNS = {f"temperature/beta_p{percent}": f"beta_p{percent}" for percent in (10, 50, 90)}


def make_tables(study: Study) -> Tables:
    played = evaluations(study)
    return {
        "scores": scores(study, played),
        "runs": runs(study),
        "evaluations": played,
        "aggregates": aggregate_scores(study),
        "comparisons": comparisons(study),
        "learning_curves": learning_curves(study),
        "beta": median_curves(study, BETA_COLUMNS),
        "entropy": median_curves(study, {"temperature/entropy": "entropy"}),
        **{table: median_curves(study, {name: "value"}) for table, name in metric_tables(study).items()},
    }


def metric_tables(study: Study) -> dict[str, str]:
    """The name of each chosen metric's table and figure."""
    names: dict[str, str] = {}
    for metric in study.metrics:
        name = "metric_" + re.sub(r"\W", "_", metric)[:100]
        names[f"{name}_{len(names)}" if name in names else name] = metric
    return names


def interval(low: float | np.ndarray, high: float | np.ndarray, confidence: float | None) -> dict:
    return {"low": low, "high": high, "confidence": confidence or "one standard error"}


def scores(study: Study, played: pd.DataFrame) -> pd.DataFrame:
    fullest = {}  # of a cell's evaluations
    for row in played.sort_values(["seeds", "games"]).itertuples() if len(played) else []:
        fullest[row.game, row.method] = {"evaluation_score": row.score, "evaluation_seeds": row.seeds}
    rows = []
    for (game, method), results in study.cells.items():
        score, low, high = map(float, aggregates.mean_interval(study.run_scores(game, method), study.cell_confidence))
        rows.append(
            {"game": game, "method": method.label(), "score": score, "seeds": len(results)}
            | interval(low, high, study.cell_confidence)
            | {"human_normalised": study.normalised(game, np.array(score)).item()}
            | fullest.get((game, method.label()), {"evaluation_score": np.nan, "evaluation_seeds": 0})
            | {f"thesis_{name}": study.thesis_score(game, method, name).item() for name in ("score", "plus_minus")}
        )
    return pd.DataFrame(rows)


def runs(study: Study) -> pd.DataFrame:
    def row(run: Result) -> dict:
        fullest = max(run.evaluations.values(), key=lambda evaluation: evaluation.games, default=None)
        return {
            "game": run.game,
            "method": run.method.label(),
            "seed": run.seed,
            "score": run.score,
            "area": run.area,
            "games_in_last_tenth": len(run.last_tenth),
            "cut_games_in_last_tenth": run.last_tenth["cut"].sum() if "cut" in run.games else np.nan,
            "evaluation_score": fullest.score if fullest else np.nan,
            "directory": str(run.directory),
        }

    return pd.DataFrame(row(run) for run in study.results if run.finished)


def evaluations(study: Study) -> pd.DataFrame:
    """A row for each cell and each way that it was played: means over the seeds, and sums of their games."""
    rows = []
    for (game, method), results in study.cells.items():
        for settings in sorted({settings for run in results for settings in run.evaluations}):
            seeds = pd.DataFrame(run.evaluations[settings] for run in results if settings in run.evaluations)
            rows.append(
                {"game": game, "method": method.label(), "settings": settings, "seeds": len(seeds)}
                | seeds[["score", "q_bias"]].mean(skipna=False).to_dict()
                | seeds[["games", "distinct_games", "cut_games"]].sum(skipna=False).to_dict()
            )
    return pd.DataFrame(rows)


def aggregate_scores(study: Study) -> pd.DataFrame:
    rows = []
    for games, methods in study.aggregate_groups().items():
        for method in methods:
            ours = [study.normalised(game, study.run_scores(game, method)) for game in games]
            thesis = [study.normalised(game, study.thesis_score(game, method)) for game in games]
            for name, statistic in aggregates.STATISTICS.items():
                value, low, high = aggregates.estimate(statistic, ours, study.confidence)
                rows.append(
                    {"method": method.label(), "statistic": name, "value": value}
                    | interval(low, high, study.confidence)
                    | {"games": len(games), "runs": sum(map(len, ours)), "fewest_seeds": min(map(len, ours))}
                    | {"thesis_value": np.nan if name == "iqm" else float(statistic(thesis))}  # an IQM needs the runs
                    | {"game_names": ", ".join(games)}
                )
    return pd.DataFrame(rows)


def comparisons(study: Study) -> pd.DataFrame:
    """Each method against the reference. Or else each variant of StaTeS-SQL against each other method, once."""
    if study.reference:
        pairs = [(method, study.reference) for method in study.methods if method != study.reference]
    else:
        variants = [method for method in study.methods if method.base in PER_STATE]
        pairs = [(variant, other) for variant in variants for other in study.methods if other not in variants]
        pairs += combinations(variants, 2)
    rows = []
    for pair in pairs:
        if not (games := study.common_games(*pair)):
            continue
        ours, theirs = ([study.run_scores(game, method) for game in games] for method in pair)
        thesis = [[study.thesis_score(game, method) for game in games] for method in pair]
        in_thesis = np.isfinite(thesis).all() and pair[0].base != pair[1].base
        value, low, high = aggregates.probability_of_improvement(ours, theirs, study.confidence)
        rows.append(
            {"method": pair[0].label(), "against": pair[1].label(), "games": len(games)}
            | dict(zip(("won", "tied", "lost"), aggregates.games_won(ours, theirs)))
            | {"probability_of_improvement": value}
            | interval(low, high, study.confidence)
            | {"thesis_won": aggregates.games_won(*thesis)[0] if in_thesis else np.nan, "game_names": ", ".join(games)}
        )
    return pd.DataFrame(rows)


def curve(results: list[Result], columns: dict) -> pd.DataFrame:
    first = results[0]
    cell = {"game": first.game, "method": first.method.label(), "seeds": len(results), "global_step": first.steps}
    return pd.DataFrame(cell | columns)


def learning_curves(study: Study) -> pd.DataFrame:
    """At each point, the mean over the seeds that have got that far."""
    curves = []
    for results in study.curve_cells.values():
        reached = np.stack([result.reached for result in results], axis=-1)
        for there in np.unique(reached[reached.any(1)], axis=0)[::-1]:
            seeds = [result for result, is_there in zip(results, there) if is_there]
            returns = np.stack([result.returns for result in seeds], axis=-1)
            score, low, high = aggregates.mean_interval(returns, study.cell_confidence)
            points = curve(seeds, {"score": score} | interval(low, high, study.cell_confidence))
            curves.append(points[(reached == there).all(1)].dropna(subset="score"))
    return pd.concat(curves) if curves else pd.DataFrame()


def median_curves(study: Study, columns: dict[str, str]) -> pd.DataFrame:
    """At each point, the median over the seeds that logged these metrics there."""
    curves = []
    for results in study.curve_cells.values():
        if logs := [result.metrics[list(columns)] for result in results if set(columns) <= set(result.metrics)]:
            points = pd.concat(logs).rename(columns=columns).groupby(level=0)
            seeds = points.count().min(axis=1).to_numpy()
            medians = {name: values.to_numpy() for name, values in points.median().items()}
            curves.append(curve(results, medians | {"seeds": seeds}).dropna())
    return pd.concat(curves) if curves else pd.DataFrame()
