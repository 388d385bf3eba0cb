"""The report's figures. Each is drawn from the table of the same name: wide as a PNG, and for a column as a PDF."""

import math
import textwrap
from collections.abc import Callable
from functools import partial
from itertools import cycle, product
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from cleanrl_style.report.result import Result
from cleanrl_style.report.study import Study
from cleanrl_style.report.tables import Tables, metric_tables

BLACK, SKY, BLUE, GREEN, PINK, RED, ORANGE = "#000000", "#56B4E9", "#0072B2", "#009E73", "#CC79A7", "#D55E00", "#E69F00"
COLOURS = BLUE, GREEN, PINK, ORANGE, SKY, RED, BLACK  # Okabe and Ito's, which colour-blind readers can tell apart
OWN_COLOURS = {"rainbow": BLACK, "sql_beta_10": SKY, "sql_beta_100": BLUE, "sql_beta_1000": GREEN, "sql_linear": PINK}
OWN_COLOURS |= {"states_sql": RED, "rainbow_quick": BLACK, "states_sql_quick": RED, "dqn": BLACK, "dqn_states": RED}
OWN_COLOURS |= {"dqn_fixed_beta": BLUE, "dqn_linear_beta": PINK, "dqn_shuffled": ORANGE}
STATISTIC_NAMES = {"mean": "Mean", "median": "Median", "iqm": "Interquartile mean"}
PNG_POINTS, PDF_POINTS = 10, 7  # the size of the type


def styles(study: Study) -> dict[str, dict[str, Any]]:
    """A named method has its colour in every report. Variants get the other colours, and then dashes."""
    chosen: dict[str, tuple[str, str]] = {}
    for method in sorted(study.methods, key=lambda method: method.order):
        own = OWN_COLOURS.get(method.base), "-"
        if own[0] and own not in chosen.values():
            chosen[method.label()] = own[0], "-"
    every = [(colour, dashes) for dashes, colour in product(("-", "--", ":", "-."), COLOURS)]
    spare = cycle([style for style in every if style not in chosen.values()])
    chosen = {label: chosen.get(label) or next(spare) for label in study.names}
    return {label: {"color": colour, "linestyle": dashes} for label, (colour, dashes) in chosen.items()}


def line_inches() -> float:
    return matplotlib.rcParams["font.size"] * 1.35 / 72


def wrapped(text: str, inches: float) -> str:
    """Text on lines that fit a width. A dollar sign in it does not start a formula."""
    return textwrap.fill(text, max(8, int(inches * 2.35 / line_inches()))).replace("$", r"\$")


def counted(counts: pd.Series, noun: str) -> str:
    low, high = counts.min(), counts.max()
    return f"{low} to {high} {noun}s" if low < high else f"{low} {noun}{'s' * int(low > 1)}"


def titled_figure(title: str, width: float, height: float) -> Figure:
    """A figure with room for a title above `height` inches of content."""
    title = wrapped(title, width)
    figure = Figure(figsize=(width, height + line_inches() * len(title.splitlines())), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    return figure


def draw_curves(ax: Axes, study: Study, curves: pd.DataFrame, columns: tuple[str, ...]) -> None:
    """One task's curves. `columns` are each method's line, and then the two ends of its band, if it has one."""
    style = styles(study)
    for label, curve in curves.groupby("method", sort=False):
        steps, line, *band = (curve[column].to_numpy() for column in ("global_step", *columns))
        ax.plot(steps, line, linewidth=9 * line_inches() - 0.35, marker="o" if len(steps) == 1 else "", **style[label])
        if band:
            ax.fill_between(steps, *band, color=style[label]["color"], alpha=0.13, linewidth=0)
    ax.set_xlim(left=0)
    ax.tick_params(labelsize="small", pad=1.5, length=2.5)
    ax.xaxis.set(major_locator=MaxNLocator("auto", steps=(1, 2, 2.5, 5)), major_formatter=EngFormatter(sep=""))


def per_game(study: Study, table: pd.DataFrame, columns: tuple[str, ...], title: str, y: str, width: float) -> Figure:
    """A panel of curves for each task."""
    games, style, drawn = table["game"].unique(), styles(study), set(table["method"])
    across = min(len(games) if len(games) <= 3 else math.ceil(math.sqrt(len(games))), int(width / 1.1))
    across = min(across, 2) if width < 4 and len(games) <= 8 else across
    down = math.ceil(len(games) / across)
    names = {label: wrapped(name, width - 0.6) for label, name in study.names.items() if label in drawn}
    letters = max(len(line) for name in names.values() for line in name.splitlines())
    legend_columns = min(len(names), max(1, int(width / (line_inches() * (letters / 2.35 + 3.5)))))
    legend_lines = math.ceil(sum(len(name.splitlines()) for name in names.values()) / legend_columns)
    panels = down * min(0.8 * width / across, 0.55 * width)
    figure = titled_figure(title, width, panels + line_inches() * (1.15 * legend_lines + 2.5))

    for index, (game, curves) in enumerate(table.groupby("game")):
        ax = figure.add_subplot(down, across, index + 1)
        ax.set_title(game, fontsize="medium", pad=2.5, parse_math=False)
        draw_curves(ax, study, curves, columns)
        ax.set_xlabel("agent steps" if index + across >= len(games) else "", labelpad=1.5)
    figure.supylabel(y, fontsize="medium", parse_math=False)
    handles = [Line2D([], [], **style[label]) for label in names]
    figure.legend(handles, names.values(), loc="outside lower center", ncols=legend_columns, frameon=False)
    return figure


def follow_curves(ax: Axes, results: list[Result]) -> None:
    """Show a band only as far as some run's own curve goes. That of a few seeds would flatten the curves."""
    curves = pd.Series(np.concatenate([result.returns for result in results]))
    low, high = max(ax.dataLim.ymin, curves.min()), min(ax.dataLim.ymax, curves.max())
    if low < high:
        ax.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))


def learning_curves(study: Study, table: pd.DataFrame, width: float) -> Figure:
    """A 95% interval from two seeds is 13 times as wide as their gap, and hides the curves. Both are drawn instead."""
    pairs = (table["seeds"] == 2) & (study.view.spread == "interval")
    table = table.assign(low=table["low"].mask(pairs), high=table["high"].mask(pairs))
    title = f"Mean of {counted(table['seeds'], 'seed')}"
    spread = f"{study.confidence:.0%} intervals" if study.view.spread == "interval" else "standard errors"
    title += f", with {spread}" if table["low"].notna().any() else ""
    title += ". Thin lines are single seeds" if pairs.any() else ""
    title += "" if all(result.finished for result in study.results) else ". Some runs are unfinished"
    figure = per_game(study, table, ("score", "low", "high"), title, "return of an episode", width)
    panels, style = {ax.get_title(): ax for ax in figure.axes}, styles(study)
    paired = set(zip(table["game"][pairs], table["method"][pairs]))
    for result in study.results:
        if (result.game, result.method.label()) in paired:
            panels[result.game].plot(result.steps, result.returns, lw=0.5, alpha=0.6, **style[result.method.label()])
    for game, ax in panels.items():
        follow_curves(ax, [result for result in study.results if result.game == game])
    return figure


def beta(study: Study, table: pd.DataFrame, width: float) -> Figure:
    title = f"β in a batch: its median, and its 10th to 90th percentile (median of {counted(table['seeds'], 'seed')})"
    figure = per_game(study, table, ("beta_p50", "beta_p10", "beta_p90"), title, "inverse temperature β", width)
    for ax in figure.axes:
        ax.set_yscale("log")
        low, high = ax.get_ylim()
        if high > 100 * low:  # the decades are enough to read by, and minor ticks are slow to draw
            ax.yaxis.set(major_locator=LogLocator(numticks=5), minor_locator=NullLocator())
    return figure


def entropy(study: Study, table: pd.DataFrame, width: float) -> Figure:
    title = f"Entropy of the target's policy (median of {counted(table['seeds'], 'seed')}): 1 is mean Q, 0 is max Q"
    figure = per_game(study, table, ("entropy",), title, "entropy / log|A|", width)
    for ax in figure.axes:
        ax.set_ylim(-0.03, 1.03)
    return figure


def metric(name: str, study: Study, table: pd.DataFrame, width: float) -> Figure:
    return per_game(study, table, ("value",), f"Median of {counted(table['seeds'], 'seed')}", name, width)


def aggregates(study: Study, table: pd.DataFrame, width: float) -> Figure:
    """The fullest group of tasks and methods."""
    table = table[table["game_names"] == table["game_names"].iloc[0]]
    labels, style = table["method"].unique(), styles(study)
    names = [wrapped(study.names[label], min(3.5, width / 2.3)) for label in labels]
    title = f"{study.scale_name} {study.view.measure} on {counted(table['games'], 'task')}"
    title += f", {counted(table['runs'], 'run')} a method"
    title += f", with {study.confidence:.0%} intervals" if table["low"].notna().any() else ""
    panel = line_inches() * (3 + len(names) * (0.4 + max(len(name.splitlines()) for name in names)))
    down, across = (1, 3) if width >= 7 else (3, 1)
    figure = titled_figure(title, width, panel * down + 2 * line_inches())
    axes = figure.subplots(down, across, sharey=True)
    for ax, (statistic, heading) in zip(axes, STATISTIC_NAMES.items()):
        rows, places = table[table["statistic"] == statistic], range(len(names))
        ax.barh(places, rows["value"], 0.6, color=[style[label]["color"] for label in labels], alpha=0.7)
        for place, low, high in zip(places, rows["low"], rows["high"]):
            ax.plot([low, high], [place, place], color="black", marker="|", linewidth=1)
        ax.axvline(0, color="grey", linewidth=0.8)
        ax.set_title(heading, fontsize="medium")
        ax.set_yticks(places, names)
        ax.set_ylim(len(names) - 0.4, -0.6)
        ax.xaxis.set_major_locator(MaxNLocator(4, steps=(1, 2, 5)))
    figure.supxlabel(
        f"{study.view.measure} ({'a share of the range' if study.ranges else '0 random, 1 human'})", fontsize="medium"
    )
    return figure


def drawn_figures(study: Study, tables: Tables) -> dict[str, Callable[[Study, pd.DataFrame, float], Figure]]:
    every: dict[str, Any] = {"learning_curves": learning_curves, "aggregates": aggregates, "beta": beta}
    every |= {"entropy": entropy} | {table: partial(metric, name) for table, name in metric_tables(study).items()}
    return {name: draw for name, draw in every.items() if not tables[name].empty}


def save_figures(study: Study, tables: Tables, out_dir: Path) -> None:
    games = len({result.game for result in study.results})
    for name, draw in drawn_figures(study, tables).items():
        screen_width = 11 if name == "aggregates" else max(7, 3 * min(games, max(3, math.ceil(math.sqrt(games)))))
        for suffix, width, points in ("png", screen_width, PNG_POINTS), ("pdf", study.view.pdf_width, PDF_POINTS):
            with matplotlib.rc_context({"font.size": points, "pdf.fonttype": 42}):  # publishers refuse Type 3 fonts
                draw(study, tables[name], width).savefig(out_dir / f"{name}.{suffix}", dpi=120)
