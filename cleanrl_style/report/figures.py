"""The report's figures. Each is drawn from the study's table of the same name."""

import math
import textwrap
from itertools import cycle, product
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from cleanrl_style.report.tables import Study
from cleanrl_style.runs import METHODS

FORMATS = "png", "pdf"
COLOURS = "#000000", "#56B4E9", "#0072B2", "#009E73", "#CC79A7", "#D55E00", "#E69F00"  # Okabe-Ito, in METHODS' order
STATISTIC_NAMES = {"mean": "Mean", "median": "Median", "iqm": "Interquartile mean"}
LETTERS_PER_INCH = 12


def styles(study: Study) -> dict[str, dict[str, Any]]:
    """The thesis's methods keep their colours in every report. Variants get the other colours, and then dashes."""
    fixed = {name: (colour, "-") for name, colour in zip(METHODS, COLOURS) if name in study.short_names.values()}
    every = [(colour, dashes) for dashes, colour in product(("-", "--", ":", "-."), COLOURS)]
    spare = cycle(style for style in every if style not in fixed.values())
    chosen = {label: fixed.get(name) or next(spare) for label, name in study.short_names.items()}
    return {label: {"color": colour, "linestyle": dashes} for label, (colour, dashes) in chosen.items()}


def wrapped(text: str, inches: float) -> str:
    """Text on lines that fit a width. A dollar sign in it does not start a formula."""
    return textwrap.fill(text, int(inches * LETTERS_PER_INCH)).replace("$", r"\$")


def counted(counts: pd.Series, noun: str) -> str:
    low, high = counts.min(), counts.max()
    return f"{low} to {high} {noun}s" if low < high else f"{low} {noun}{'s' * int(low > 1)}"


def titled_figure(study: Study, title: str, width: float, height: float) -> Figure:
    """A figure with room for a title above `height` inches of content."""
    lines = [title, f"All runs: {', '.join(study.shared)}"] if study.shared else [title]
    title = "\n".join(wrapped(line, width) for line in lines)
    figure = Figure(figsize=(width, height + 0.2 * len(title.splitlines())), layout="constrained")
    figure.suptitle(title, fontsize=10)
    return figure


def draw_curves(ax: Axes, study: Study, curves: pd.DataFrame, columns: tuple[str, ...]) -> None:
    """One game's curves. `columns` are each method's line, and then the two ends of its band, if it has one."""
    style = styles(study)
    for label, curve in curves.groupby("method", sort=False):
        steps, line, *band = (curve[column].to_numpy() for column in ("global_step", *columns))
        ax.plot(steps, line, linewidth=1.3, marker="o" if len(steps) == 1 else "", **style[label])
        if band:
            ax.fill_between(steps, *band, color=style[label]["color"], alpha=0.13, linewidth=0)
    ax.set_xlim(left=0)
    ax.tick_params(labelsize=9)
    ax.xaxis.set(major_locator=MaxNLocator(6, steps=(1, 2, 5)), major_formatter=EngFormatter(sep=""))


def per_game(study: Study, table: pd.DataFrame, columns: tuple[str, ...], title: str, y_label: str) -> Figure:
    """A panel of curves for each game."""
    games, style = table["game"].unique(), styles(study)
    across = len(games) if len(games) <= 3 else math.ceil(math.sqrt(len(games)))
    down, width = math.ceil(len(games) / across), max(7, 3 * across)
    drawn = set(table["method"])
    names = {label: wrapped(name, width - 1) for label, name in study.short_names.items() if label in drawn}
    name_inches = max(map(len, names.values())) / LETTERS_PER_INCH + 0.7
    legend_columns = min(len(names), max(1, int(width / name_inches)))
    legend_lines = math.ceil(sum(len(name.splitlines()) for name in names.values()) / legend_columns)
    figure = titled_figure(study, title, width, 2.3 * down + 0.22 * legend_lines + (1.2 if down == 1 else 0.4))

    for index, (game, curves) in enumerate(table.groupby("game")):
        ax = figure.add_subplot(down, across, index + 1, title=game)
        draw_curves(ax, study, curves, columns)
        ax.set_xlabel("agent steps" if index + across >= len(games) else "")
        ax.set_ylabel(y_label if index % across == 0 else "")
    handles = [Line2D([], [], **style[label]) for label in names]
    figure.legend(handles, names.values(), loc="outside lower center", ncols=legend_columns, frameon=False)
    return figure


def learning_curves(study: Study, table: pd.DataFrame) -> Figure:
    """A 95% interval from two seeds is 13 times as wide as their gap, and hides the curves. Both are drawn instead."""
    pairs = table["seeds"] == 2
    table = table.assign(low=table["low"].mask(pairs), high=table["high"].mask(pairs))
    title = f"Return over the preceding tenth of the run: mean of {counted(table['seeds'], 'seed')}"
    title += f", with {study.confidence:.0%} intervals" if table["low"].notna().any() else ""
    title += ". Thin lines are single seeds" if pairs.any() else ""
    figure = per_game(study, table, ("score", "low", "high"), title, "return of a game")
    panels, style = {ax.get_title(): ax for ax in figure.axes}, styles(study)
    for (game, method), results in study.cells.items():
        for result in results if len(results) == 2 else []:
            panels[game].plot(result.steps, result.returns, linewidth=0.6, alpha=0.6, **style[method.label()])
    return figure


def beta(study: Study, table: pd.DataFrame) -> Figure:
    title = f"β in a batch: its median, and its 10th to 90th percentile (median of {counted(table['seeds'], 'seed')})"
    figure = per_game(study, table, ("beta_p50", "beta_p10", "beta_p90"), title, "inverse temperature β")
    for ax in figure.axes:
        ax.set_yscale("log")
        low, high = ax.get_ylim()
        if high > 100 * low:  # the decades are enough to read by, and minor ticks are slow to draw
            ax.yaxis.set_minor_locator(NullLocator())
    return figure


def entropy(study: Study, table: pd.DataFrame) -> Figure:
    title = f"The entropy of the target's policy π (median of {counted(table['seeds'], 'seed')}). "
    title += "At 1 the target takes the mean of Q, and at 0 its maximum"
    figure = per_game(study, table, ("entropy",), title, "entropy / log|A|")
    for ax in figure.axes:
        ax.set_ylim(-0.03, 1.03)
    return figure


def aggregates(study: Study, table: pd.DataFrame) -> Figure:
    style, names = styles(study), [wrapped(name, 3.5) for name in study.short_names.values()]
    title = f"Human-normalised score on {counted(table['games'], 'game')}, {counted(table['runs'], 'run')} a method"
    title += f", with {study.confidence:.0%} stratified bootstrap intervals" if table["low"].notna().any() else ""
    row_inches = 0.2 + 0.17 * max(len(name.splitlines()) for name in names)
    figure = titled_figure(study, title, 11, 1.1 + row_inches * len(names))
    axes = figure.subplots(1, len(STATISTIC_NAMES), sharey=True)
    for ax, (statistic, heading) in zip(axes, STATISTIC_NAMES.items()):
        rows, places = table[table["statistic"] == statistic], range(len(names))
        ax.barh(places, rows["value"], 0.6, color=[style[label]["color"] for label in rows["method"]], alpha=0.6)
        for place, low, high in zip(places, rows["low"], rows["high"]):
            ax.plot([low, high], [place, place], color="black", marker="|", linewidth=1.2)
        ax.axvline(0, color="grey", linewidth=0.8)
        ax.set(title=heading, xlabel="score (0 random, 1 human)", ylim=(len(names) - 0.4, -0.6))
        ax.set_yticks(places, names)
        ax.xaxis.set_major_locator(MaxNLocator(5, steps=(1, 2, 5)))
    return figure


FIGURES = {"learning_curves": learning_curves, "aggregates": aggregates, "beta": beta, "entropy": entropy}


def save_figures(study: Study, out_dir: Path) -> None:
    for name, draw in FIGURES.items():
        if not study.tables[name].empty:
            figure = draw(study, study.tables[name])
            for suffix in FORMATS:
                with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse the default Type 3 fonts
                    figure.savefig(out_dir / f"{name}.{suffix}", dpi=120)
                figure.set_layout_engine("none")  # the first file's layout serves the second
