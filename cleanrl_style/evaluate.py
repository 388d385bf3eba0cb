"""Play a run's model on whole episodes, with its noise off, and write evaluation.csv in the run's directory.

python -m cleanrl_style.evaluate runs/breakout --episodes 30 --video breakout.webm
"""

import itertools
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tyro
from filelock import FileLock
from scipy import stats
from tqdm import tqdm

from cleanrl_style import agents
from cleanrl_style.cli import run_command
from cleanrl_style.errors import CommandError, require
from cleanrl_style.files import write_text
from cleanrl_style.playing import Step, play, screens, value_errors
from cleanrl_style.runs import baselines, read_config
from cleanrl_style.video import CODECS, write_video


@dataclass
class Args:
    """Play a run's model on whole episodes, and write evaluation.csv in the run's directory."""

    run_dir: tyro.conf.Positional[Path]  # a finished run, or one under way that has a checkpoint
    episodes: int = 30  # episodes to play
    video: Path | None = None  # record the first episode in a new .webm or .mp4 file, or 30 seconds of it in a .gif
    epsilon: float = 0.001  # the chance of a random action; 0.05 makes Atari's episodes differ more
    seed: int = 0  # seeds the task and the random actions
    max_episode_frames: int | None = None  # Atari: cut an episode after this many frames; by default, as the run did
    script: Path | None = None  # the edited copy of a script that trained the model
    cuda: bool = True  # use a GPU if there is one


def play_episodes(agent: agents.TrainedAgent, args: Args) -> pd.DataFrame:
    rng, rows = np.random.default_rng(args.seed), []
    bar = tqdm(unit="step", mininterval=0.1 if sys.stderr.isatty() else 30, delay=1, leave=False)

    def watch(steps: Iterator[Step], episode: list[Step]) -> Iterator[None]:
        for step in steps:
            episode.append(step._replace(obs=np.empty(0)))  # a long episode's frames would take a gigabyte
            bar.update()
            yield

    with bar, agent.env, agents.seeded(args.seed):
        for number in range(1, args.episodes + 1):
            bar.set_description(f"episode {number} of {args.episodes}", refresh=False)
            episode: list[Step] = []
            steps = watch(play(agent, args.epsilon, rng), episode)
            if args.video and number == 1:
                write_video(screens(agent, steps), args.video, agent.steps_per_second())
            for _ in steps:
                pass
            row = {"episodic_return": agent.episode_return(), "episodic_length": len(episode)}
            bias = value_errors(episode, agent.args.gamma, agent.trained_reward).mean()
            rows.append(row | {"cut": int(not episode[-1].terminated), "q_bias": bias})
    return pd.DataFrame(rows)


def describe(episodes: pd.DataFrame, task: str, cut_short: bool = False) -> str:
    """`cut_short` says that the time limit was below that of the published scores."""
    returns = episodes["episodic_return"]
    mean = returns.mean()
    lines = [f"Mean return over {len(returns)} episode(s): {mean:.2f}"]
    if returns.nunique() > 1:  # each episode has its own seed, so equal ones are independent draws too
        low, high = stats.t.interval(0.95, len(returns) - 1, mean, returns.sem())
        lines[0] += f" (95% interval {low:.2f} to {high:.2f})"
    elif len(returns) > 1:
        lines[0] += " (no interval, as all scored the same)"
    lines.append(f"The time limit cut {episodes['cut'].sum()} episode(s)")
    bias = np.average(episodes["q_bias"], weights=episodes["episodic_length"])
    lines.append(f"Q(s, a) less the discounted return that followed: {bias:+.3f} on average")
    if task in baselines() and cut_short and episodes["cut"].any():
        lines.append("Human-normalised: none, as the baselines are for whole episodes")
    elif task in baselines():
        random, human = baselines()[task]
        lines.append(f"Human-normalised: {(mean - random) / (human - random):.3f} (random {random:g}, human {human:g})")
    return "\n".join(lines)


def store(episodes: pd.DataFrame, settings: dict[str, Any], path: Path) -> None:
    """Write the episodes, and their settings beside them. An earlier evaluation is kept under a numbered name."""
    with FileLock(path.with_name(".evaluation.lock")):
        earlier = [file for file in (path, path.with_suffix(".json")) if file.exists()]
        number = next(n for n in itertools.count(1) if not list(path.parent.glob(f"{path.stem}.{n}.*")))
        for file in earlier:
            file.rename(file.with_suffix(f".{number}{file.suffix}"))
        totals = {"games": len(episodes), "total_return": episodes["episodic_return"].sum()}
        write_text(path.with_suffix(".json"), json.dumps(settings | totals, indent=2))
        write_text(path, episodes.to_csv(index=False, lineterminator="\n"))
    print(f"Wrote {path}" + (f". The earlier evaluation is now {path.stem}.{number}.csv" if earlier else ""))


def evaluate(args: Args) -> list[float]:
    """Play, write the episodes to the run's directory, and return their returns."""
    args = replace(args, run_dir=Path(args.run_dir).expanduser(), video=args.video and Path(args.video).expanduser())
    frames, video = args.max_episode_frames, args.video
    require(args.episodes >= 1, "--episodes must be at least 1")
    require(0 <= args.epsilon <= 1, "--epsilon must be from 0 to 1")
    require(args.seed >= 0, "--seed must not be negative")
    require(frames is None or 30 < frames < 2**31, "--max-episode-frames must be from 31 to 2³¹ − 1")
    require(not video or video.suffix.lower() in (*CODECS, ".gif"), "--video must end in .webm, .mp4 or .gif")
    require(not (video and video.exists()), f"--video {video} exists already. Choose another name")
    flags = read_config(args.run_dir)["args"]
    require(frames is None or "max_episode_frames" in flags, "--max-episode-frames is for Atari runs")
    try:
        tempfile.TemporaryFile(dir=args.run_dir).close()
    except OSError as error:
        raise CommandError(f"cannot write to {args.run_dir}: {error.strerror}. Evaluate a copy of it") from error

    changes = {"max_episode_frames": frames} if frames and frames != flags["max_episode_frames"] else {}
    agent = agents.load(args.run_dir, args.script, args.cuda, **changes)
    if video:
        agent.turn_on_screen()
    episodes = play_episodes(agent, args)
    print(describe(episodes, agent.task, agent.cut_short(vars(agent.args))))
    settings: dict[str, Any] = changes | ({"other_code": True} if agent.other_code else {})
    settings |= {"epsilon": args.epsilon, "seed": args.seed, "checksums": agent.config.get("checksums")}
    name = "evaluation" if agent.step is None else f"checkpoint_{agent.step}_evaluation"
    store(episodes, settings, args.run_dir / f"{name}.csv")
    return episodes["episodic_return"].tolist()


def main() -> None:
    evaluate(tyro.cli(Args))


if __name__ == "__main__":
    run_command(main)
