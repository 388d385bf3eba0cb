"""Rebuild the tables and figures of docs/ and the READMEs from the files in this folder: `make results`.

A table goes below the line <!-- table: NAME --> of a page, in place of the one that is there.
"""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from cleanrl_style.cli import run_command
from cleanrl_style.errors import require
from cleanrl_style.quickstart import LAST_GAMES
from cleanrl_style.report import aggregates, figures, tables
from cleanrl_style.report.loading import load_results
from cleanrl_style.report.page import table
from cleanrl_style.report.result import Result
from cleanrl_style.report.study import Study
from cleanrl_style.runs import baselines, read_table
from results.coverage.simulate import DIFFERENCES
from results.defaults.choices import choices_table
from results.exploration import findings as exploration
from results.exploration.study import ExplorationStudy
from results.fixed_log.network import network_table
from results.fixed_log.tabular import fixed_log_table
from results.quick import findings as quick
from results.small_tasks import findings as small_findings
from results.twenty_games import findings as twenty_games

ROOT = Path(__file__).parents[1]
PAGES = [
    str(page.relative_to(ROOT))
    for pattern in ("README.md", "docs/*.md", "results/*/README.md")
    for page in sorted(ROOT.glob(pattern))
]


@cache
def runs(folder: Path) -> list[Result]:
    results, left_out = load_results(folder, mix_code=True)
    require(not left_out, " ".join(left_out))
    return results


def evaluated(run: Result) -> str:
    require(np.isfinite(run.evaluation_score), f"{run.directory} has no evaluation.csv at evaluate's defaults")
    return f"{run.evaluation_score:,.1f}"


def evaluation_interval(run: Result) -> str:
    returns = pd.read_csv(run.directory / "evaluation.csv")["episodic_return"].to_numpy()
    _, low, high = aggregates.mean_interval(returns, 0.95)
    return f"{evaluated(run)} ({low:,.0f} to {high:,.0f})"


def quick_table(folder: Path) -> str:
    rows = [
        [str(run.seed), f"{run.games['episodic_return'][-LAST_GAMES:].mean():.1f}", f"{run.score:.1f}", evaluated(run)]
        for run in runs(folder / "quick/test")
    ]
    return table(["Seed", f"Last {LAST_GAMES} episodes", "Last tenth", "Evaluation"], rows)


def probe_table(folder: Path) -> str:
    rows = [
        [
            setting,
            f"{seeds['auc'].mean():.2f}",
            ", ".join(f"{auc:.2f}" for auc in seeds["auc"]),
            f"{seeds['q_gap'].mean():z.3f}",
        ]
        for setting, seeds in pd.read_csv(folder / "defaults/probe.csv").groupby("setting", sort=False)
    ]
    return table(["Choices", "AUC", "By seed", "Q before a reward, less Q elsewhere"], rows)


def play_table(folder: Path) -> str:
    rows = [
        [run.game, f"{run.steps[-1]:,}", choices.name, str(run.seed), f"{run.score:,.1f}", f"{run.area:,.1f}"]
        for choices in sorted([*folder.glob("defaults/*/new"), *folder.glob("defaults/*/old")])
        for run in runs(choices)
    ]
    return table(["Game", "Steps", "Choices", "Seed", "Score", "Mean of the curve"], rows)


def full_length_table(game: Path) -> str:
    """One game's runs at the thesis's length, beside Table B.1."""
    study, rows = Study(runs(game)), []
    for run in study.results:
        thesis = study.thesis_score(run.game, run.method).item()
        ours = f"{run.score:,.1f}", evaluation_interval(run)
        rows.append([run.method.label(), *ours, "none" if np.isnan(thesis) else f"{thesis:,g}"])
    return table(["Method", "Ours: training", "Ours: evaluation", "Thesis: mean of 5 runs"], rows)


def data_efficient_table(folder: Path) -> str:
    published = {row["game"]: row["data_efficient_400k_frames"] for row in read_table("public_rainbow")}
    rows = [
        [
            run.game,
            str(run.seed),
            f"{run.score:,.1f}",
            evaluated(run),
            published[run.game],
            str(baselines()[run.game][0]),
        ]
        for run in runs(folder / "data_efficient")
    ]
    return table(["Game", "Seed", "Ours: training", "Ours: evaluation", "Published", "Random play"], rows)


def coverage_table(folder: Path) -> str:
    """The lowest share over the aggregates and the probability of improvement, and then over the differences."""
    shares = pd.read_csv(folder / "coverage/coverage.csv")
    shares["difference"] = shares["statistic"].isin(DIFFERENCES)
    held = shares.pivot_table("held", ["scores", "games"], ["seeds", "difference"], "min", sort=False)
    counts = shares["seeds"].unique()
    rows = [
        [shape, str(games), *(f"{row[seeds, False]:.0%}, {row[seeds, True]:.0%}" for seeds in counts)]
        for (shape, games), row in held.iterrows()
    ]
    return table(["Scores", "Tasks", *(f"{seeds} seeds" for seeds in counts)], rows)


TABLES: dict[str, Callable[[Path], str]] = {
    "verdicts": small_findings.verdict_table,
    "final_verdicts": lambda folder: small_findings.verdict_table(folder, "score"),
    "fixed_log": fixed_log_table,
    "fixed_log_network": network_table,
    "small_methods": small_findings.method_table,
    "small_grids": small_findings.grid_table,
    "caution": exploration.caution_table,
    "final_caution": lambda folder: exploration.caution_table(folder, "score"),
    "over_dqn": exploration.dqn_table,
    "evaluated_over_dqn": lambda folder: exploration.dqn_table(folder, in_evaluation=True),
    "exploration_methods": lambda folder: small_findings.method_table(folder, ExplorationStudy),
    "exploration_grids": lambda folder: small_findings.grid_table(folder, ExplorationStudy),
    "quick": quick_table,
    "quick_screen": lambda folder: quick.screen_table(runs(folder / "quick/tuning/screen")),
    "quick_effects": lambda folder: quick.effects_table(runs(folder / "quick/tuning/screen")),
    "quick_confirmation": lambda folder: quick.confirmation_table(runs(folder / "quick/tuning/confirm")),
    "twenty": lambda folder: twenty_games.aggregate_table(runs(folder / "twenty_games")),
    "twenty_evaluated": lambda folder: twenty_games.aggregate_table(runs(folder / "twenty_games"), "evaluation_score"),
    "fifteen": lambda folder: twenty_games.aggregate_table(runs(folder / "twenty_games"), with_data_efficient=True),
    "twenty_verdicts": lambda folder: twenty_games.verdict_table(runs(folder / "twenty_games")),
    "twenty_games": lambda folder: twenty_games.game_table(runs(folder / "twenty_games")),
    "probe": probe_table,
    "play": play_table,
    "choices": lambda folder: choices_table(runs(folder / "defaults/open_choices")),
    "breakout": lambda folder: full_length_table(folder / "breakout"),
    "boxing": lambda folder: full_length_table(folder / "two_games/boxing"),
    "crazy_climber": lambda folder: full_length_table(folder / "two_games/crazy_climber"),
    "data_efficient": data_efficient_table,
    "coverage": coverage_table,
}


def with_tables(page: str, folder: Path) -> str:
    marked = r"(<!-- table: (\w+) -->\n\n)(\|.*\n)*\n?"  # without an empty line after it, a table swallows the text
    return re.sub(marked, lambda found: f"{found[1]}{TABLES[found[2]](folder)}\n\n", page)


def game_figure(game: Path, title: str) -> Figure:
    """The report's curves of one game's return, β and entropy, side by side. Thin lines are single seeds."""
    study = Study(runs(game))
    made, figure = tables.make_tables(study), Figure(figsize=(10, 3.3), layout="constrained")
    returns, beta, entropy = figure.subplots(1, 3, sharex=True)
    for ax, name, columns, heading in (
        (returns, "learning_curves", ("score",), title),
        (beta, "beta", ("beta_p50", "beta_p10", "beta_p90"), "β: median, and 10th to 90th percentile"),
        (entropy, "entropy", ("entropy",), "Entropy of π (1: mean Q, 0: max Q)"),
    ):
        figures.draw_curves(ax, study, made[name], columns)
        ax.set_title(heading, fontsize=10)
        ax.set_xlabel("agent steps")
    for label, style in figures.styles(study).items():
        returns.plot([], [], label=label, **style)
        for run in (run for run in study.results if run.method.label() == label):
            returns.plot(run.steps, run.returns, linewidth=0.5, alpha=0.6, **style)
    random_play = baselines()[study.results[0].game][0]
    returns.axhline(random_play, color="grey", linestyle=":", linewidth=1, label="random play")
    figure.legend(*returns.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False, fontsize=9)
    returns.set(ylim=(min(0, returns.dataLim.ymin), None), ylabel="points an episode")
    beta.set(yscale="log", ylabel="inverse temperature β")
    entropy.set(ylim=(-0.03, 1.03), ylabel="entropy / log|A|")
    return figure


FIGURES: dict[str, Callable[[Path], Figure]] = {
    "small_tasks": lambda folder: small_findings.curves_figure(small_findings.finished(folder)),
    "exploration": exploration.untuned_figure,
    "twenty_games": lambda folder: twenty_games.games_figure(runs(folder / "twenty_games")),
    "breakout": lambda folder: game_figure(folder / "breakout", "Breakout: one seed"),
    "boxing": lambda folder: game_figure(folder / "two_games/boxing", "Boxing: one seed"),
    "crazy_climber": lambda folder: game_figure(folder / "two_games/crazy_climber", "Crazy Climber: one seed"),
    "quick": lambda folder: game_figure(folder / "quick/test", "Breakout: each seed, and their mean"),
}


def rebuild(root: Path = ROOT) -> None:
    folder = root / "results"
    for page in (root / name for name in PAGES):
        page.write_text(with_tables(page.read_text("utf-8"), folder), "utf-8")
    for name, draw in FIGURES.items():
        draw(folder).savefig(root / f"docs/figures/{name}.png", dpi=120)
    for study in folder / "small_tasks", folder / "exploration":
        small_findings.every_run(study).to_csv(study / "runs.csv", float_format="%.4g", index=False)


if __name__ == "__main__":
    run_command(rebuild)
