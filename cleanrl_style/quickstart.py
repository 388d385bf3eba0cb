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
from cleanrl_style.report.result import LeftOut, Result, read_run
from cleanrl_style.report.study import Study
from cleanrl_style.runs import SCRIPTS, baselines
from cleanrl_style.video import write_video

LAST_GAMES = 15
Baseline = tuple[float, float] | None  # the scores of random play and of a human


def verdict(result: Result, baseline: Baseline) -> str:
    returns = result.games["episodic_return"][-LAST_GAMES:]
    text = f"The agent's last {len(returns)} episode(s) averaged {returns.mean():.1f}."
    return f"{text} Random play gets {baseline[0]:g}, and a human {baseline[1]:g}." if baseline else text


def draw_curve(result: Result, baseline: Baseline, path: Path) -> None:
    study = Study([result])
    figure = figures.learning_curves(study, tables.learning_curves(study), width=7)
    if baseline:
        (ax,) = figure.axes
        line = ax.axhline(baseline[0], color="grey", linestyle=":")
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
    baseline = None if agents.AtariAgent.cut_short(vars(args)) else baselines().get(result.game)  # of whole episodes
    if not curve.exists():
        draw_curve(result, baseline, curve)
    print(f"Its learning curve: {curve}\n{verdict(result, baseline)}")


if __name__ == "__main__":
    run_command(main)
