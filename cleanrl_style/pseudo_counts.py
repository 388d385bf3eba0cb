"""Compare the pseudo-counts of CTS and a PixelCNN that learn online from one random trajectory (Figure 5.1).

    python -m cleanrl_style.pseudo_counts
    python -m cleanrl_style.pseudo_counts --env-id Freeway --out-dir pseudo_counts/freeway

At each step both models count the current state and the run's first state, and then learn from the current one.
"""

import csv
import hashlib
import io
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm

import cts
from cleanrl_style import pixelcnn
from cleanrl_style.cli import run_command
from cleanrl_style.errors import CommandError, require
from cleanrl_style.files import replacing, write_text
from cleanrl_style.runs import SCRIPTS, find_game, has_sticky_actions, script_path

LABELS = {"cts": "CTS", "pixelcnn": "PixelCNN"}
COLOURS = {"cts": "#0072B2", "pixelcnn": "#E69F00"}  # Okabe and Ito's
RESULTS = "counts.csv", "summary.csv", "pseudo_counts.png"

Row = dict[str, Any]
Series = dict[tuple[str, str], list[Row]]  # by model and state: a row for each step


@dataclass
class Args:
    """Compare the pseudo-counts of CTS and a PixelCNN under a random policy."""

    env_id: str = "BreakoutNoFrameskip-v4"  # the game: Breakout, bank_heist, or ALE/Breakout-v5 for sticky actions
    steps: int = 5_000  # agent steps of four frames
    seed: int = 1  # seeds the actions, the emulator and the PixelCNN's weights
    momentum: float = 0.9  # the PixelCNN's; with 0, its trial step carries nothing over from earlier steps
    out_dir: str = "pseudo_counts"  # where the figure and its data go


def play(env_id: str, steps: int, seed: int) -> Iterator[tuple[int, Tensor]]:
    """A random policy's states: the game's number, from 1, and the newest frame as uint8 [1, 84, 84]."""
    with SCRIPTS["rainbow"].make_env(env_id, fire=False) as env:
        env.action_space.seed(seed)
        game, obs = 1, env.reset(seed=seed)[0]
        for _ in range(steps):
            yield game, torch.from_numpy(obs[-1:])
            obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
            if terminated or truncated:
                game, obs = game + 1, env.reset()[0]


def run_study(args: Args) -> tuple[Tensor, Series]:
    """The first state, and what each model says at each step. At step t a model has learnt from t frames."""
    torch.manual_seed(args.seed)
    models: dict[str, Any] = {"cts": cts.CTS(), "pixelcnn": pixelcnn.PixelCNN(momentum=args.momentum)}
    series: Series = defaultdict(list)
    trajectory = tqdm(play(args.env_id, args.steps, args.seed), total=args.steps, unit="step", disable=None)
    for step, (game, frame) in enumerate(trajectory):
        if step == 0:
            first = frame
        for name, model in models.items():
            for state, queried in {"current": frame, "first": first}.items():
                row = {"model": name, "state": state, "step": step, "game": game}
                for query in "pseudo_count", "prediction_gain", "log_prob":
                    row[query] = getattr(model, query)(queried).item()
                series[name, state].append(row)
            model.update(frame)
    return first[0], series


def column(rows: list[Row], name: str) -> np.ndarray:
    return np.array([row[name] for row in rows])


def summarise(rows: list[Row]) -> Row:
    """How steady one model's count of one state is. Step 0, where every count is 0, is left out."""
    counts, steps = column(rows[1:], "pseudo_count"), column(rows[1:], "step")
    return {
        "model": rows[0]["model"],
        "state": rows[0]["state"],
        "median_count": np.median(counts),
        "fluctuation": np.abs(np.diff(np.log1p(counts))).mean(),  # about the relative change from step to step
        "share_at_limit": (counts >= steps).mean(),  # a count that is held at its limit looks steadier than it is
    }


def draw(game: str, first: Tensor, series: Series) -> Figure:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    axes = figure.subplot_mosaic([["frame", "cts"], ["pixelcnn", "first"]])
    figure.suptitle(f"{game}, random policy")
    axes["frame"].imshow(first.numpy(), cmap="gray", vmin=0, vmax=255)
    axes["frame"].set(title="(a) the first state", xlabel="pixel column", ylabel="pixel row")
    axes["cts"].set_title("(b) CTS's count of the current state")
    axes["pixelcnn"].set_title("(c) PixelCNN's count of the current state")
    axes["first"].set_title("(d) both models' count of the first state")
    for model, label in LABELS.items():
        style: dict[str, Any] = {"color": COLOURS[model], "linewidth": 0.7, "label": label}
        axes[model].plot(column(series[model, "current"], "pseudo_count"), **style)
        axes["first"].plot(column(series[model, "first"], "pseudo_count"), **style)
    steps = column(series["cts", "first"], "step")
    for name in "cts", "pixelcnn", "first":
        axes[name].plot(steps, "k:", linewidth=1, label="the limit: frames seen")
        axes[name].set(xlabel="step", ylabel="pseudo-count", yscale="symlog", ylim=(0, 2 * len(steps)))
        axes[name].grid(alpha=0.3)
    figure.legend(*axes["first"].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def check_flags(args: Args) -> None:
    require(3 <= args.steps < 2**31, f"--steps must be from 3 to 2³¹ − 1, not {args.steps}")
    require(0 <= args.seed < 2**63, f"--seed must be from 0 to 2⁶³ − 1, not {args.seed}")
    require(0 <= args.momentum < 1, f"--momentum must be at least 0 and below 1, not {args.momentum}")


def describe(args: Args) -> str:
    """config.json: the flags, code and packages that decide the results."""
    game, sticky = find_game(args.env_id), has_sticky_actions(args.env_id)
    flags = {name: value for name, value in asdict(args).items() if name not in ("env_id", "out_dir")}
    sources = __file__, pixelcnn.__file__, cts.__file__, script_path(SCRIPTS["rainbow"])
    code = hashlib.sha256(b"".join(Path(source).read_bytes() for source in sources)).hexdigest()
    versions = {package: version(package) for package in ("torch", "gymnasium", "ale-py", "numpy")}
    return json.dumps({"game": game, "sticky_actions": sticky, **flags, "code": code, "versions": versions}, indent=2)


def check_out_dir(out_dir: Path, config: str) -> None:
    """Refuse a directory that cannot be written, or that holds anything of another study."""
    try:
        out_dir.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out_dir).close()
    except OSError as error:
        raise CommandError(f"--out-dir {out_dir} cannot be written: {error.strerror}") from error
    saved = out_dir / "config.json"
    if saved.exists():
        ours = saved.read_bytes() == config.encode()
    else:
        ours = not any((out_dir / name).exists() for name in RESULTS)
    require(ours, f"--out-dir {out_dir} holds results of other flags or code. Choose another, or delete them")


def write_csv(path: Path, rows: list[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())


def main() -> None:
    args = tyro.cli(Args)
    check_flags(args)
    config, out_dir = describe(args), Path(args.out_dir).expanduser()
    check_out_dir(out_dir, config)
    torch.set_num_threads(1)  # one frame is too little work to share
    torch.set_flush_denormal(True)  # RMSProp's state for a dead unit decays to denormals, which are slow
    first, series = run_study(args)
    summary = [summarise(rows) for rows in series.values()]

    check_out_dir(out_dir, config)  # another study may have finished there meanwhile
    write_text(out_dir / "config.json", config)
    write_csv(out_dir / "counts.csv", [row for rows in series.values() for row in rows])
    write_csv(out_dir / "summary.csv", summary)
    with replacing(out_dir / "pseudo_counts.png") as file:
        draw(find_game(args.env_id), first, series).savefig(file, format="png")
    print(f"{'model':10}{'state':9}{'median count':>14}{'fluctuation':>13}{'at the limit':>14}")
    for row in summary:
        print("{model:10}{state:9}{median_count:14.4g}{fluctuation:13.4f}{share_at_limit:14.1%}".format(**row))
    print(f"The figure and its data are in {out_dir}")


if __name__ == "__main__":
    run_command(main)
