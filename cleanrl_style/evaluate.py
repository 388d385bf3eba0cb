"""Play a finished run's model on whole games, with its noise off, and write evaluation.csv in the run's directory.

python -m cleanrl_style.evaluate runs/breakout --episodes 30 --video breakout.webm
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
import torch
import tyro
from PIL import Image
from scipy import stats
from tqdm import trange

from cleanrl_style.cli import run_command
from cleanrl_style.runs import (
    FORMAT_1_NOTE,
    SCRIPTS,
    RunError,
    baselines,
    game_name,
    load,
    load_script,
    read_config,
    save,
)

STEPS_PER_SECOND = 15
CODECS = {".webm": "VP80", ".mp4": "vp09"}  # OpenCV's wheels have no H.264, and browsers do not play its mp4v
GIF_STEPS = 30 * STEPS_PER_SECOND


@dataclass
class Args:
    """Play a finished run's model on whole games, and write evaluation.csv in the run's directory."""

    run_dir: tyro.conf.Positional[Path]  # a directory with config.json and model.pt
    episodes: int = 30  # games to play
    video: Path | None = None  # record the first game: a .webm or .mp4 file, or a .gif of its first 30 seconds
    epsilon: float = 0.001  # the chance of a random action
    seed: int = 0  # seeds the emulator and the random actions
    max_episode_frames: int | None = None  # cut a game after this many frames; by default, as the run did
    script: Path | None = None  # the edited copy of a script that trained the model
    cuda: bool = True  # use a GPU if there is one


def load_agent(args: Args) -> tuple[Any, gym.Env, str]:
    """The run's agent with its noise off, its environment, and its game."""
    config = read_config(args.run_dir)
    if not config["finished"]:
        raise RunError(f"{args.run_dir} has not finished, so it has no model.pt yet")
    script = load_script(args.script) if args.script else SCRIPTS.get(config["algorithm"])
    if script is None:
        raise RunError(f"{args.run_dir} was trained by {config['script']}: name that file with --script")
    if not args.script and config["script"] != Path(str(script.__file__)).name:
        print(f"warning: if {config['script']} changes the network or the game, pass --script", file=sys.stderr)
    if config["format_version"] == 1:
        print(f"{FORMAT_1_NOTE}. This run is one, and plays as it was trained.")
    known = {name: value for name, value in config["args"].items() if hasattr(script.Args, name)}
    run_args = replace(script.Args(**known), compile=False)
    serve = [known["fire"]] if "fire" in known else []  # a user's copy of a format-1 script has no such setting
    env = script.make_env(run_args.env_id, args.max_episode_frames or run_args.max_episode_frames, *serve)
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    agent = script.Agent(run_args, int(env.action_space.n), device).eval()
    try:
        agent.online.load_state_dict(load(args.run_dir / "model.pt"))
    except (RuntimeError, TypeError) as error:
        raise RunError(f"{args.run_dir / 'model.pt'} does not fit the network that config.json describes") from error
    return agent, env, game_name(run_args.env_id)


@contextmanager
def recording(path: Path, env: gym.Env) -> Iterator[Callable[[], object]]:
    """Gives a function that adds the screen to the video, at twice its size."""

    def screen() -> np.ndarray:
        return env.get_wrapper_attr("ale").getScreenRGB().repeat(2, 0).repeat(2, 1)

    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()  # a file that cannot be written stops the command before it plays
    if path.suffix.lower() == ".gif":
        frames: list[Image.Image] = []
        yield lambda: frames.append(Image.fromarray(screen())) if len(frames) < GIF_STEPS else None
        frames[0].save(path, save_all=True, append_images=frames[1:], duration=70, loop=0)  # GIF counts in 10 ms
        return
    codec = cv2.VideoWriter.fourcc(*CODECS[path.suffix.lower()])
    writer = cv2.VideoWriter(str(path.absolute()), codec, STEPS_PER_SECOND, screen().shape[1::-1])
    if not writer.isOpened():
        raise RunError(f"--video {path}: this build of OpenCV cannot write that format. Try a .gif")
    try:
        yield lambda: writer.write(cv2.cvtColor(screen(), cv2.COLOR_RGB2BGR))
    finally:
        writer.release()


def play(agent: Any, env: gym.Env, epsilon: float, rng: np.random.Generator, video: Path | None) -> tuple[float, int]:
    """One whole game: its unclipped return, and its length in agent steps."""
    obs, info = env.reset(seed=int(rng.integers(2**63)))
    with ExitStack() as stack:
        record = stack.enter_context(recording(video, env)) if video else lambda: None
        while "episode" not in info:
            action = rng.integers(gym.spaces.flatdim(env.action_space)) if rng.random() < epsilon else agent.act(obs)
            obs, *_, info = env.step(action)
            record()
    return float(info["episode"]["r"]), int(info["episode"]["l"])


def describe(returns: list[float], game: str) -> str:
    mean = np.mean(returns)
    text = f"Mean return over {len(returns)} game(s): {mean:.2f}"
    if len(returns) > 1:
        margin = stats.t.ppf(0.975, len(returns) - 1) * stats.sem(returns)
        text += f" (95% interval {mean - margin:.2f} to {mean + margin:.2f})"
    if game not in baselines():
        return f"{text}\nThere is no human baseline for {game}"
    random, human = baselines()[game]
    return f"{text}\nHuman-normalised: {(mean - random) / (human - random):.3f} (random {random:g}, human {human:g})"


def evaluate(args: Args) -> list[float]:
    """Play, write evaluation.csv in place of any earlier one, and return the games' returns."""
    args = replace(args, run_dir=Path(args.run_dir).expanduser(), video=args.video and Path(args.video).expanduser())
    frames = args.max_episode_frames
    for holds, message in (
        (args.episodes >= 1, "--episodes must be at least 1"),
        (0 <= args.epsilon <= 1, "--epsilon must be from 0 to 1"),
        (args.seed >= 0, "--seed must not be negative"),
        (frames is None or 30 < frames < 2**31, "--max-episode-frames must be from 31 to 2³¹ − 1"),
        (not args.video or args.video.suffix.lower() in (*CODECS, ".gif"), "--video must end in .webm, .mp4 or .gif"),
    ):
        if not holds:
            raise RunError(message)
    agent, env, game = load_agent(args)
    rng = np.random.default_rng(args.seed)
    with env:
        games = [
            play(agent, env, args.epsilon, rng, args.video if episode == 0 else None)
            for episode in trange(args.episodes, unit="game", disable=None, leave=False)
        ]
    returns = [score for score, _ in games]
    print(describe(returns, game))
    table = "episodic_return,episodic_length\n" + "".join(f"{score},{length}\n" for score, length in games)
    save(table, args.run_dir / "evaluation.csv")
    print(f"Wrote {args.run_dir / 'evaluation.csv'}" + (f" and {args.video}" if args.video else ""))
    return returns


def main() -> None:
    evaluate(tyro.cli(Args))


if __name__ == "__main__":
    run_command(main)
