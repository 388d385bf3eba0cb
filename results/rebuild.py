"""Rebuild the Atari tables and figures of README.md and docs/results.md from the runs in this folder: `make results`.

A table goes below the line <!-- table: NAME --> of a page, in place of the one that is there.
"""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cleanrl_style.cli import run_command
from cleanrl_style.report import figures
from cleanrl_style.report.loading import Result, load_results, read_csv
from cleanrl_style.report.page import table
from cleanrl_style.report.tables import Study
from cleanrl_style.runs import RunError, read_table
from rainbow_atari import Args
from results.probe import DELAYS, NO_REWARD, REVERSED

ROOT = Path(__file__).parents[1]
PAGES = "README.md", "docs/results.md"
OURS = ["Steps run", "Ours: training", "Ours: evaluation"]
TEMPERATURE_STEPS = 25_000, 100_000, 250_000, 500_000


def load_studies(folder: Path) -> tuple[Study, Study]:
    """The Breakout runs, each as far as it has got, and the data-efficient ones."""
    results, left_out = load_results(folder, unfinished=True)
    finished = [run for run in results if np.isfinite(run.score)]
    efficient = [run for run in results if run.method.base == "rainbow_data_efficient"]
    others = [run for run in results if run.method.base != "rainbow_data_efficient"]
    left_out += [f"No table here has a place for {run.directory}." for run in others if run.game != "breakout"]
    left_out += [f"{run.directory} has no evaluation.csv." for run in finished if np.isnan(run.evaluation_score)]
    if left_out:
        raise RunError(" ".join(left_out))
    return Study(others), Study(efficient)


def scores(run: Result) -> list[str]:
    """The seed, and OURS."""
    last = np.flatnonzero(np.isfinite(run.returns))[-1]
    evaluation = "unfinished" if np.isnan(run.score) else f"{run.evaluation_score:.1f}"
    return [str(run.seed), f"{run.steps[last]:,}", f"{run.returns[last]:.1f}", evaluation]


def breakout_table(study: Study) -> str:
    rows = []
    for run in study.results:
        thesis = study.thesis_score(run.game, run.method).item()
        rows.append([run.method.label(), *scores(run), "none" if np.isnan(thesis) else f"{thesis:g}"])
    return table(["Method", "Seed", *OURS, "Thesis: at 500,000, mean of 5 runs"], rows)


def temperature_table(study: Study) -> str:
    curves, rows = study.tables["beta"].merge(study.tables["entropy"]), []
    for row in curves[curves["global_step"].isin(TEMPERATURE_STEPS)].itertuples():
        betas = row.beta_p10, row.beta_p50, row.beta_p90
        rounded = (np.format_float_positional(beta, 3, fractional=False, trim="-") for beta in betas)
        rows.append([row.method, f"{row.global_step:,}", *rounded, f"{row.entropy:.2f}"])
    return table(["Method", "Step", "β: 10th percentile", "β: median", "β: 90th percentile", "Entropy"], rows)


def probe_table(study: Study) -> str:
    rows = [["The least true value, γᵏ", "", *(f"{Args.gamma**delay:.2f}" for delay in DELAYS), "", ""]]
    for run in study.results:
        probes = read_csv(run.directory / "probe.csv", ["global_step", "delay", "max_q"])
        for step, values in probes.pivot(index="global_step", columns="delay", values="max_q").iterrows():
            medians = values.reindex([*DELAYS, NO_REWARD, REVERSED])
            cells = ("not measured" if np.isnan(median) else f"{median:z.2f}" for median in medians)
            rows.append([run.method.label(), f"{step:,.0f}", *cells])
    delays = (f"k = {delay}" for delay in DELAYS)
    return table(["Method", "Step", *delays, "No reward", f"k = {-REVERSED}, reversed"], rows)


def data_efficient_table(study: Study) -> str:
    published = {row["game"]: row["data_efficient_400k_frames"] for row in read_table("public_rainbow")}
    rows = [[run.game, *scores(run), published[run.game], str(study.baselines[run.game][0])] for run in study.results]
    return table(["Game", "Seed", *OURS, "Published", "Random play"], rows)


def with_tables(page: str, breakout: Study, efficient: Study) -> str:
    tables = {
        "breakout": lambda: breakout_table(breakout),
        "temperature": lambda: temperature_table(breakout),
        "probe": lambda: probe_table(breakout),
        "data_efficient": lambda: data_efficient_table(efficient),
    }
    marked = r"(<!-- table: (\w+) -->\n\n)(\|.*\n)*\n?"  # without an empty line after it, a table swallows the text
    return re.sub(marked, lambda found: f"{found[1]}{tables[found[2]]()}\n\n", page)


def breakout_figure(study: Study) -> Figure:
    """The report's three curves side by side, with the thesis's final scores."""
    figure, style = Figure(figsize=(10, 3.7), layout="constrained"), figures.styles(study)
    title = f"Breakout, {figures.counted(study.tables['scores']['seeds'], 'seed')} of each method"
    title += ". A curve that ends early is an unfinished run" if study.tables["scores"]["score"].isna().any() else ""
    figure.suptitle(title, fontsize=11)
    returns, beta, entropy = figure.subplots(1, 3, sharex=True)
    for ax, name, columns, title in (
        (returns, "learning_curves", ("score",), "Return, over the last 50k steps"),
        (beta, "beta", ("beta_p50", "beta_p10", "beta_p90"), "β: median, and 10th to 90th percentile"),
        (entropy, "entropy", ("entropy",), "Entropy of π (1: mean Q, 0: max Q)"),
    ):
        figures.draw_curves(ax, study, study.tables[name], columns)
        ax.set_title(title, fontsize=10)
        ax.set_xlabel("agent steps")
    end = study.results[0].steps[-1]
    for row in study.tables["scores"].itertuples():
        returns.plot(1.03 * end, row.thesis_score, "<", color=style[row.method]["color"], markersize=5)
    random = returns.axhline(study.baselines["breakout"][0], color="grey", linestyle=":", linewidth=1)
    returns.set(xlim=(0, 1.06 * end), ylim=(0, None), ylabel="points a game")
    beta.set(yscale="log", ylabel="inverse temperature β")
    entropy.set(ylim=(-0.03, 1.03), ylabel="entropy / log|A|")
    legend = {label: Line2D([], [], **line) for label, line in style.items()}
    legend |= {"the thesis's score": Line2D([], [], marker="<", linestyle="", color="grey"), "random play": random}
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def rebuild(root: Path = ROOT) -> None:
    breakout, efficient = load_studies(root / "results")
    for page in (root / name for name in PAGES):
        page.write_text(with_tables(page.read_text("utf-8"), breakout, efficient), "utf-8")
    curves = figures.learning_curves(efficient, efficient.tables["learning_curves"])
    for name, figure in ("breakout", breakout_figure(breakout)), ("data_efficient", curves):
        figure.savefig(root / "docs" / "figures" / f"{name}.png", dpi=120)


if __name__ == "__main__":
    run_command(rebuild)
