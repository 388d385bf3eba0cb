"""Play a StaTeS-SQL run's agent, and draw which states get which β.

python -m cleanrl_style.temperature runs/breakout --out-dir temperature/breakout --video
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from cleanrl_style import agents
from cleanrl_style.cli import run_command
from cleanrl_style.errors import require
from cleanrl_style.outputs import output_folder
from cleanrl_style.temperature import figures
from cleanrl_style.temperature.trace import trace
from cleanrl_style.video import CLIP_SECONDS, write_video


@dataclass
class Args:
    """Play a StaTeS-SQL run's agent, and draw which states get which β."""

    run_dir: tyro.conf.Positional[Path]  # a finished run, or one under way that has a checkpoint
    out_dir: Path = Path("temperature")  # where the figures go
    video: bool = False  # also show the first 30 seconds beside their β, Q and softmax(β·Q)
    steps: int = 3_000  # agent steps to play, over as many episodes as they last
    epsilon: float = 0.01  # the chance of a random action
    seed: int = 0  # seeds the task and the random actions
    script: Path | None = None  # the edited copy of a script that trained the model
    cuda: bool = True  # use a GPU if there is one


def temperature(args: Args, counter: Any = None) -> None:
    """`counter` is a new instance of your own density model, if the run had one."""
    require(1 <= args.steps <= 100_000, "--steps must be from 1 to 100,000")
    require(0 <= args.epsilon <= 1, "--epsilon must be from 0 to 1")
    require(args.seed >= 0, "--seed must not be negative")
    out_dir = Path(args.out_dir).expanduser()
    agent = agents.load(args.run_dir, args.script, args.cuda, counter)
    _ = agent.counter  # a run without one is refused before any folder is made
    with output_folder(out_dir, "temperature") as draft:
        played = trace(agent, args.steps, args.epsilon, args.seed)
        played.table.to_csv(draft / "steps.csv", index=False)
        for name, figure in figures.draw_all(played).items():
            figure.savefig(draft / f"{name}.png", dpi=120)
        if args.video:
            rate = agent.steps_per_second()
            write_video(figures.video_pictures(played, round(CLIP_SECONDS * rate)), draft / "play.webm", rate)
    low, median, high = played.table["beta"].quantile([0.1, 0.5, 0.9])
    print(f"{played.title}: β has a median of {median:.3g}, and is from {low:.3g} to {high:.3g} in four steps of five.")
    print(f"The figures and steps.csv are in {out_dir}")


def main() -> None:
    temperature(tyro.cli(Args))


if __name__ == "__main__":
    run_command(main)
