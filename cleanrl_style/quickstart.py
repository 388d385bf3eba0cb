"""`make train`: StaTeS-SQL with the quick settings, and then its score, a learning curve and a clip of its play.

python -m cleanrl_style.quickstart --env-id boxing --kappa 0.1    # any flag of states_sql_atari.py
"""

import signal
from pathlib import Path

import numpy as np
import tyro

from cleanrl_style import evaluate
from cleanrl_style.cli import run_command
from cleanrl_style.report import figures
from cleanrl_style.report.loading import Result, read_episodes, read_run
from cleanrl_style.report.tables import Study
from cleanrl_style.runs import PRESETS, SCRIPTS, RunError, baselines

LAST_GAMES = 15


def verdict(result: Result) -> str:
    returns = read_episodes(result.directory / "episodes.csv", result.steps[-1])[1][-LAST_GAMES:]
    text = f"The agent's last {len(returns)} game(s) averaged {returns.mean():.1f}."
    if result.game not in baselines():
        return text
    random, human = baselines()[result.game]
    return f"{text} Random play gets {random:g}, and a human {human:g}."


def draw_curve(result: Result, path: Path) -> None:
    study = Study([result])
    figure = figures.learning_curves(study, study.tables["learning_curves"])
    if result.game in study.baselines:
        (ax,) = figure.axes
        line = ax.axhline(study.baselines[result.game][0], color="grey", linestyle=":")
        ax.legend([line], ["random play"], frameon=False)
    figure.savefig(path, dpi=120)


def record_clip(run_dir: Path, path: Path, cuda: bool) -> None:
    args = evaluate.Args(run_dir, max_episode_frames=4 * evaluate.GIF_STEPS, cuda=cuda)
    agent, env, _ = evaluate.load_agent(args)
    with env:
        evaluate.play(agent, env, args.epsilon, np.random.default_rng(args.seed), path)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    algorithm, settings = PRESETS["states_sql_quick"]
    script = SCRIPTS[algorithm]
    args = tyro.cli(script.Args, default=script.Args(**settings))
    try:
        run_dir = script.train(args)
    except script.RunError as error:
        raise RunError(str(error)) from error
    result, curve, clip = read_run(run_dir), run_dir / "learning_curve.png", run_dir / "play.gif"
    if not clip.exists() or not clip.stat().st_size:
        record_clip(run_dir, clip, args.cuda)
    print(f"\nA clip of its play: {clip}")
    if isinstance(result, Result):  # or else no game ended
        if not curve.exists():
            draw_curve(result, curve)
        print(f"Its learning curve: {curve}\n{verdict(result)}")


if __name__ == "__main__":
    run_command(main)
