"""On Breakout, does a high β just mark dull frames? This sets the extremes of β against the game's own memory.

python -m results.quick.dull_frames RUN_DIR
"""

from pathlib import Path

import numpy as np
import pandas as pd
import tyro

from cleanrl_style import agents
from cleanrl_style.cli import run_command
from cleanrl_style.errors import require
from cleanrl_style.playing import play

BALL_HEIGHT = 101  # its address in the game's memory
OPEN_PLAY = 90, 175  # the heights below the bricks and above the paddle


def main(run_dir: Path, /, games: int = 10, epsilon: float = 0.01) -> None:
    """Print what the tenths of the steps with the highest and the lowest β are like."""
    agent = agents.load(run_dir, cuda=False)
    require(agent.task == "breakout", f"{run_dir} is not a run of Breakout")
    rng, rows = np.random.default_rng(0), []
    for _ in range(games):
        height, points = 0, 0.0
        for step in play(agent, epsilon, rng):
            beta = agent.beta(step.obs)
            rows.append({"beta": beta, "ball in open play": OPEN_PLAY[0] < height < OPEN_PLAY[1], "points": points})
            height, points = agent.env.get_wrapper_attr("ale").getRAM()[BALL_HEIGHT], points + step.reward
    steps = pd.DataFrame(rows).sort_values("beta")
    tenth = len(steps) // 10
    parts = {"highest β": steps[-tenth:], "all": steps, "lowest β": steps[:tenth]}
    summary = {name: part.mean().to_dict() | {"beta": part["beta"].median()} for name, part in parts.items()}
    print(f"{len(steps)} steps. β is the median, and the others are means.\n{pd.DataFrame(summary).T.round(2)}")
    print(f"Rank correlation with β:\n{steps.corr('spearman')['beta'][1:].round(2).to_string()}")


if __name__ == "__main__":
    run_command(lambda: tyro.cli(main))
