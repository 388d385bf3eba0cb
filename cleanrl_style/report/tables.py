"""A study's tables. Each becomes a CSV file, unless it is empty."""

import re

import numpy as np
import pandas as pd

from cleanrl_style.report import aggregates
from cleanrl_style.report.comparisons import comparisons, differences
from cleanrl_style.report.logs import BETAS, ENTROPY
from cleanrl_style.report.result import Result
from cleanrl_style.report.study import Study

Tables = dict[str, pd.DataFrame]
BETA_COLUMNS = {name: name.removeprefix("temperature/") for name in BETAS}


def make_tables(study: Study) -> Tables:
    return {
        "scores": scores(study),
        "runs": runs(study),
        "evaluations": evaluations(study),
        "aggregates": aggregate_scores(study),
        "comparisons": comparisons(study),
        "differences": differences(study),
        "learning_curves": learning_curves(study),
        "beta": median_curves(study, BETA_COLUMNS),
        "entropy": median_curves(study, {ENTROPY: "entropy"}),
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


def scores(study: Study) -> pd.DataFrame:
    rows = []
    for (game, method), results in study.cells.items():
        score, low, high = map(float, aggregates.mean_interval(study.run_scores(game, method), study.cell_confidence))
        played = pd.Series([run.evaluation_score for run in results])
        rows.append(
            {"game": game, "method": method.label(), "score": score, "seeds": len(results)}
            | interval(low, high, study.cell_confidence)
            | {"human_normalised": study.normalised(game, method, np.array(score)).item()}
            | {"evaluation_score": played.mean(), "evaluation_seeds": played.count()}
            | {f"thesis_{name}": study.thesis_score(game, method, name).item() for name in ("score", "plus_minus")}
            | {"measure": study.view.measure}
        )
    return pd.DataFrame(rows)


def runs(study: Study) -> pd.DataFrame:
    def row(run: Result) -> dict:
        return {
            "game": run.game,
            "method": run.method.label(),
            "seed": run.seed,
            "score": run.score,
            "area": run.area,
            "games_in_last_tenth": len(run.last_tenth),
            "cut_games_in_last_tenth": run.last_tenth["cut"].sum() if "cut" in run.games else np.nan,
            "evaluation_score": run.evaluation_score,
            "directory": str(run.directory),
        }

    return pd.DataFrame(row(run) for run in study.results if run.finished)


def evaluations(study: Study) -> pd.DataFrame:
    """A row for each cell and each way that it was played: means over the seeds, and sums of their episodes."""
    rows = []
    for (game, method), results in study.cells.items():
        for settings in sorted({settings for run in results for settings in run.evaluations}):
            seeds = pd.DataFrame(run.evaluations[settings] for run in results if settings in run.evaluations)
            rows.append(
                {"game": game, "method": method.label(), "settings": settings, "seeds": len(seeds)}
                | seeds[["score", "q_bias"]].mean(skipna=False).to_dict()
                | seeds[["games", "cut_games"]].sum(skipna=False).to_dict()
            )
    return pd.DataFrame(rows)


def aggregate_scores(study: Study) -> pd.DataFrame:
    rows = []
    for games, methods in study.aggregate_groups().items():
        for method in methods:
            ours = [study.normalised(game, method, study.run_scores(game, method)) for game in games]
            thesis = [study.normalised(game, method, study.thesis_score(game, method)) for game in games]
            for name, statistic in aggregates.STATISTICS.items():
                value, low, high = aggregates.estimate(statistic, ours, study.confidence)
                rows.append(
                    {"method": method.label(), "statistic": name, "value": value}
                    | interval(low, high, study.confidence)
                    | {"games": len(games), "runs": sum(map(len, ours)), "fewest_seeds": min(map(len, ours))}
                    | {"thesis_value": np.nan if name == "iqm" else float(statistic(thesis))}  # an IQM needs the runs
                    | {"game_names": ", ".join(games), "measure": study.view.measure}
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
