"""The tables of README.md. A method enters an aggregate with each seed that it has on all 20 games."""

from collections.abc import Callable
from operator import attrgetter

import numpy as np
from matplotlib.figure import Figure

from cleanrl_style.errors import require
from cleanrl_style.report import aggregates
from cleanrl_style.report.notes import AS_MEAN, entropy_stays
from cleanrl_style.report.page import table, with_interval
from cleanrl_style.report.result import Result, with_floors
from cleanrl_style.runs import THESIS_GAMES, baselines, read_table
from results.small_tasks.findings import CONFIDENCE, softness, verdict

NAMES = {
    "states_sql_quick": "StaTeS-SQL",
    "states_sql_quick (shuffle_beta=True)": "Shuffled",
    "rainbow_quick": "Rainbow",
}
SEEDS = 1, 2
STATISTICS = {"Median": aggregates.median, "Mean": aggregates.mean, "IQM": aggregates.interquartile_mean}

Runs = dict[tuple[str, str, int], Result]  # by method, game and seed
Scores = dict[str, np.ndarray]  # by game, with one value for each seed


def arranged(results: list[Result]) -> Runs:
    runs: Runs = {}
    for run in with_floors(results):
        key = NAMES.get(run.method.label(), ""), run.game, run.seed
        planned = key[0] and run.game in THESIS_GAMES and run.seed in SEEDS and key not in runs
        require(planned, f"{run.directory} is not in the plan")
        runs[key] = run
    return runs


def whole_seeds(runs: Runs, *methods: str) -> list[int]:
    """The seeds that each of these methods has on every game."""
    return [seed for seed in SEEDS if all((name, game, seed) in runs for name in methods for game in THESIS_GAMES)]


def measured(runs: Runs, method: str, seeds: list[int], measure: Callable[[Result], float]) -> Scores:
    return {game: np.array([measure(runs[method, game, seed]) for seed in seeds]) for game in THESIS_GAMES}


def normalised(scores: Scores, games: list[str]) -> list[np.ndarray]:
    ranges = baselines()
    return [(scores[game] - ranges[game][0]) / (ranges[game][1] - ranges[game][0]) for game in games]


def thesis(method: str) -> Scores:
    rows = read_table("thesis_scores")
    return {row["game"]: np.array([float(row["score"])]) for row in rows if row["method"] == method}


def data_efficient() -> Scores:
    scores = {row["game"]: row["data_efficient_400k_frames"] for row in read_table("public_rainbow")}
    return {game: np.array([float(scores[game])]) for game in THESIS_GAMES if scores.get(game)}


def estimated(statistic: Callable, games: list[np.ndarray], form: str = "z.3f") -> str:
    """With its interval, where there are seeds for one."""
    value, low, high = aggregates.estimate(statistic, games, CONFIDENCE)
    return f"{value:{form}}" if len(games[0]) == 1 else with_interval(value, low, high, False, form)


def summary(games: list[np.ndarray]) -> list[str]:
    """STATISTICS, and each seed's own median where there are several."""
    by_seed = np.median(games, axis=0).tolist() if len(games[0]) > 1 else []
    return [*(estimated(of, games) for of in STATISTICS.values()), ", ".join(f"{median:z.3f}" for median in by_seed)]


def aggregate_table(results: list[Result], measure: str = "score", with_data_efficient: bool = False) -> str:
    """Ours beside the published scores. Those have no runs, so their IQM is of the games' means."""
    runs, rows = arranged(results), []
    for name in NAMES.values():
        if seeds := whole_seeds(runs, name):
            flags = runs[name, THESIS_GAMES[0], seeds[0]].flags
            steps = flags["total_timesteps"]
            updates = (steps - flags["learning_starts"]) // flags["train_frequency"]
            scores = measured(runs, name, seeds, attrgetter(measure))
            rows.append(([f"Ours: {name}", str(len(seeds)), f"{steps:,}", f"{updates:,}"], scores))
    for name, method in ("StaTeS-SQL", "states_sql"), ("Rainbow", "rainbow"):
        rows.append(([f"Thesis: {name}", "5", "500,000", "not stated"], thesis(method)))
    if with_data_efficient:
        rows.append((["Data-efficient Rainbow", "", "100,000", "98,400"], data_efficient()))
    games = [game for game in THESIS_GAMES if all(game in scores for _, scores in rows)]
    cells = [[*head, *summary(normalised(scores, games))] for head, scores in rows]
    return table([f"On {len(games)} games", "Seeds", "Steps", "Updates", *STATISTICS, "Median by seed"], cells)


def verdict_table(results: list[Result]) -> str:
    """StaTeS-SQL's lead in human-normalised area, seed by seed."""
    runs, rows, games = arranged(results), [], list(THESIS_GAMES)
    for other in "Shuffled", "Rainbow":
        if not (seeds := whole_seeds(runs, "StaTeS-SQL", other)):
            rows.append([other, "0", "", "", "", "not run"])
            continue
        ours, theirs = (
            normalised(measured(runs, name, seeds, attrgetter("area")), games) for name in ("StaTeS-SQL", other)
        )
        leads = [x - y for x, y in zip(ours, theirs, strict=True)]
        sizes = [estimated(of, leads, "+z.3f") for of in (aggregates.interquartile_mean, aggregates.mean)]
        won = ", ".join(map(str, aggregates.games_won(ours, theirs)))
        said = verdict(aggregates.estimate(aggregates.interquartile_mean, leads, CONFIDENCE))
        rows.append([other, str(len(seeds)), *sizes, won, said])
    return table(["Lead over", "Seeds", "IQM", "Mean", "Games won, tied, lost", "Verdict"], rows)


def game_table(results: list[Result]) -> str:
    """Every run's training score, with its evaluation in brackets, and how soft StaTeS-SQL's target was."""
    runs, rows = arranged(results), []
    published = thesis("states_sql"), thesis("rainbow")
    for game, seed in sorted({(game, seed) for _, game, seed in runs}):
        ours = [runs.get((name, game, seed)) for name in NAMES.values()]
        scores = [f"{run.score:,.1f} ({run.evaluation_score:,.1f})" if run else "not run" for run in ours]
        entropy, beta = softness([ours[0]]) if ours[0] else ("", "")
        if ours[0] and entropy_stays(AS_MEAN, [ours[0]]):
            entropy += ", the mean of Q"
        known = [f"{baselines()[game][0]:,g}", *(f"{scores[game].item():,g}" for scores in published)]
        rows.append([game.replace("_", " ").title(), str(seed), *scores, entropy, beta, *known])
    known_heads = "Random play", "Thesis: StaTeS-SQL", "Thesis: Rainbow"
    return table(["Game", "Seed", *NAMES.values(), "Entropy", "β in a batch", *known_heads], rows)


def games_figure(results: list[Result]) -> Figure:
    """Each game's training score, for the methods in the aggregates."""
    runs, games = arranged(results), list(THESIS_GAMES)
    series = {"Thesis: StaTeS-SQL": (thesis("states_sql"), "_k"), "Thesis: Rainbow": (thesis("rainbow"), "xk")}
    for name, style in zip(NAMES.values(), ("oC0", "sC1", "^C2"), strict=True):
        if seeds := whole_seeds(runs, name):
            series[f"Ours: {name}"] = measured(runs, name, seeds, attrgetter("score")), style
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    ax = figure.subplots()
    titles = [game.replace("_", " ").title() for game in games]
    for label, (scores, style) in series.items():
        ax.plot(titles, np.mean(normalised(scores, games), axis=1), style, label=label, fillstyle="none", markersize=7)
    ax.set_yscale("symlog", linthresh=0.1)
    ax.set_yticks([-0.1, 0, 0.1, 0.3, 1, 3], ["−0.1", "random: 0", "0.1", "0.3", "human: 1", "3"])
    ax.set_xticks(titles, titles, rotation=40, ha="right")
    ax.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(series), frameon=False)
    return figure
