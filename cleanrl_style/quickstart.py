"""`make train`: StaTeS-SQL with the quick settings, and then its score, a learning curve and a clip of its play.

python -m cleanrl_style.quickstart --env-id boxing --kappa 0.1    # any flag of states_sql_atari.py
"""

from pathlib import Path

import numpy as np
import tyro

from cleanrl_style import agents
from cleanrl_style.cli import run_command
from cleanrl_style.errors import errors_of
from cleanrl_style.playing import play, screens
from cleanrl_style.presets import PRESETS
from cleanrl_style.report import figures, tables
from cleanrl_style.report.loading import LeftOut, Result, read_run
from cleanrl_style.report.study import Study
from cleanrl_style.runs import SCRIPTS, baselines
from cleanrl_style.video import write_video

LAST_GAMES = 15


def verdict(result: Result) -> str:
    returns = result.games["episodic_return"][-LAST_GAMES:]
    text = f"The agent's last {len(returns)} game(s) averaged {returns.mean():.1f}."
    if result.game not in baselines():
        return text
    random, human = baselines()[result.game]
    return f"{text} Random play gets {random:g}, and a human {human:g}."


def draw_curve(result: Result, path: Path) -> None:
    study = Study([result])
    figure = figures.learning_curves(study, tables.learning_curves(study), width=7)
    if result.game in study.baselines:
        (ax,) = figure.axes
        line = ax.axhline(study.baselines[result.game][0], color="grey", linestyle=":")
        ax.legend([line], ["random play"], frameon=False)
    figure.savefig(path, dpi=120)


def record_clip(run_dir: Path, path: Path, cuda: bool) -> None:
    agent = agents.load(run_dir, cuda=cuda)
    with agent.env:
        steps = play(agent, 0.001, np.random.default_rng(0))
        write_video(screens(agent, steps), path, agent.steps_per_second())


def main() -> None:
    algorithm, settings = PRESETS["states_sql_quick"]
    script = SCRIPTS[algorithm]
    args = tyro.cli(script.Args, default=script.Args(**settings))
    with errors_of(script):
        run_dir = script.train(args)
    curve, clip = run_dir / "learning_curve.png", run_dir / "play.gif"
    if not clip.exists():
        record_clip(run_dir, clip, args.cuda)
    print(f"\nA clip of its play: {clip}")
    try:
        result = read_run(run_dir)
    except LeftOut:  # no episode ended
        return
    if not curve.exists():
        draw_curve(result, curve)
    print(f"Its learning curve: {curve}\n{verdict(result)}")


if __name__ == "__main__":
    run_command(main)
