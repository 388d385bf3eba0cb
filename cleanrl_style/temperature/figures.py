"""Pictures of a trace. A state is a grey frame [H, W], an image [H, W, C] or a vector."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from cleanrl_style.temperature.trace import Trace

BLUE, ORANGE, GREEN = "#0072B2", "#D55E00", "#009E73"  # Okabe-Ito
SHOWN = 6  # states at each extreme


def titled(played: Trace, title: str, width: float, height: float) -> Figure:
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(f"{played.title}: {title}", parse_math=False)
    return figure


def as_picture(states: np.ndarray) -> np.ndarray:
    """[steps, H, W]. An image's pixel shows its last lit channel or its brightness, and a vector is one row."""
    if states.ndim == 2:
        return ((states - states.min(0)) / np.ptp(states.astype(float), axis=0).clip(min=1e-12))[:, None]
    if states.ndim == 4:
        return (states * np.arange(1, states.shape[3] + 1)).max(3) if states.dtype == bool else states.mean(3)
    return states


def show(ax: Axes, pictures: np.ndarray, step: int) -> Any:
    ax.set(xticks=[], yticks=[])
    aspect: Any = "auto" if pictures.shape[1] == 1 else "equal"
    return ax.imshow(pictures[step], "gray", vmin=pictures.min(), vmax=pictures.max(), aspect=aspect)


def situations(states: np.ndarray, order: np.ndarray) -> list[int]:
    """The first SHOWN steps of `order` whose states are unlike each other.

    Neighbouring steps, and the openings of all episodes, differ in a few pixels. So two states count as one situation
    if they are nearer than a tenth of all pairs are, or where that leaves too few, than a smaller share.
    """

    def distance(one: int, other: int) -> float:
        return np.abs(states[one].astype(float) - states[other]).sum()

    usual = [distance(*pair) for pair in np.random.default_rng(0).integers(len(states), size=(1_000, 2))]
    for least in *np.quantile(usual, [0.1, 0.02]), 0:
        chosen: list[int] = []
        for step in order:
            if all(distance(step, other) > least for other in chosen):
                chosen.append(step)
            if len(chosen) == SHOWN:
                return chosen
    return chosen


def extremes(played: Trace) -> Figure:
    figure = titled(played, "the situations with the highest and the lowest β", 10, 4.2)
    beta, pictures = played.table["beta"].to_numpy(), as_picture(played.states)
    orders = {"highest": (-beta).argsort(kind="stable"), "lowest": beta.argsort(kind="stable")}
    for axes, (label, order) in zip(figure.subplots(2, SHOWN), orders.items()):
        steps = situations(played.states, order)
        for ax, step in zip(axes, steps):
            show(ax, pictures, step)
            ax.set_title(f"β = {beta[step]:.3g}", fontsize=10)
        for ax in axes[len(steps) :]:
            ax.remove()
        axes[0].set_ylabel(label)
    return figure


def by_feature(played: Trace) -> Figure:
    """For vectors: β against each one-hot value, or against each of the first features that vary."""
    states, beta = played.states, played.table["beta"].to_numpy()
    if states.dtype.kind in "biu" and states.max() <= 1:
        figure = titled(played, "β in the states that were seen", 8, 3.5)
        step, place = states.nonzero()
        ax = figure.add_subplot(yscale="log", xlabel="place of a 1 in the flattened state", ylabel="β")
        ax.scatter(place, beta[step], 12, BLUE)
        return figure
    features = np.ptp(states, axis=0).nonzero()[0][:8] if np.ptp(states, axis=0).any() else np.array([0])
    across, down = min(4, len(features)), 1 + (len(features) > 4)
    figure = titled(played, "β against each feature of the state", max(6, 2.6 * across), 2.6 * down + 0.5)
    for index, feature in enumerate(features):
        ax = figure.add_subplot(down, across, index + 1, yscale="log", xlabel=f"feature {feature}")
        ax.scatter(states[:, feature], beta, 4, BLUE, alpha=0.3)
        ax.set_ylabel("" if index % across else "β")
    return figure


def draw_timeline(ax: Axes, played: Trace, length: int) -> None:
    table = played.table[:length]
    ax.plot(table["beta"], color=BLUE, linewidth=0.9, label="β")
    rewarded = table[table["reward"] != 0]
    if 0 < len(rewarded) < len(table) / 2:  # where most steps pay, marks would say nothing
        ax.plot(rewarded["beta"], "^", color=GREEN, markersize=5, label="reward")
    if len(lost := table.index[table["life_lost"] == 1]):
        ax.vlines(lost, 0, 1, ORANGE, ":", label="lost life", transform=ax.get_xaxis_transform())
    ax.set(yscale="log", xlabel="agent step", ylabel="inverse temperature β")


def timeline(played: Trace) -> Figure:
    figure = titled(played, "β along the first episode", 10, 3.4)
    draw_timeline(figure.add_subplot(), played, (played.table["game"] == 1).sum())
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def gain(played: Trace, gains: np.ndarray) -> Figure:
    figure = titled(played, "where the prediction gain comes from", 10, 3.6)
    pictures, order = as_picture(played.states), played.table["beta"].to_numpy().argsort()
    step = order[len(order) // 2]
    frame, own, mean = figure.subplots(1, 3)
    show(frame, pictures, step)
    frame.set_title("a state of median β", fontsize=10)
    top = max(gains[step].max(), gains.mean(0).max(), 1e-12)
    for ax, values, title in (own, gains[step], "its gain, by pixel"), (mean, gains.mean(0), "the mean over all steps"):
        image = ax.imshow(values.clip(min=top / 1e3), "viridis", LogNorm(top / 1e3, top))
        ax.set(xticks=[], yticks=[])
        ax.set_title(title, fontsize=10)
    figure.colorbar(image, label="nats; more gain, lower β")
    return figure


def draw_all(played: Trace) -> dict[str, Figure]:
    drawn = {"timeline": timeline(played)}
    drawn |= {"features": by_feature(played)} if played.states.ndim == 2 else {"extremes": extremes(played)}
    return drawn if played.pixel_gains is None else drawn | {"gain": gain(played, played.pixel_gains)}


def video_pictures(played: Trace, length: int) -> Iterator[np.ndarray]:
    """The state beside its β, Q and softmax(β·Q). Only what moves is drawn anew."""
    length, pictures = min(length, len(played.q)), as_picture(played.states)
    figure = titled(played, "β, Q and the target's policy", 9.6, 4.8)
    axes = figure.subplot_mosaic([["state", "beta", "beta"], ["state", "q", "policy"]], width_ratios=(1.7, 1, 1))
    image = show(axes["state"], pictures, 0)
    draw_timeline(axes["beta"], played, length)
    (now,) = axes["beta"].plot([], [], "o", color="black")
    places = np.arange(len(played.actions))
    (q,) = axes["q"].plot(played.q[0], places, "o", color=BLUE, markersize=4)
    axes["q"].update_datalim([(played.q[:length].min(), 0), (played.q[:length].max(), 0)])
    bars = axes["policy"].barh(places, played.policy[0], color=ORANGE)
    axes["q"].set(xlabel="Q", ylim=(len(places) - 0.5, -0.5))
    axes["q"].set_yticks(places, played.actions, fontsize=8 if len(places) < 10 else 5)
    axes["policy"].set(xlabel="softmax(β·Q)", xlim=(0, 1), ylim=axes["q"].get_ylim(), yticks=[])
    moving = [image, now, q, *bars]
    for artist in moving:
        artist.set_animated(True)
    image.set_visible(False)  # or the background would keep its first picture
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)
    image.set_visible(True)
    for step in range(length):
        image.set_data(pictures[step])
        now.set_data([step], [played.table["beta"][step]])
        q.set_xdata(played.q[step])
        for bar, share in zip(bars, played.policy[step]):
            bar.set_width(share)
        canvas.restore_region(background)
        for artist in moving:
            figure.draw_artist(artist)
        yield np.asarray(canvas.buffer_rgba())[..., :3].copy()
