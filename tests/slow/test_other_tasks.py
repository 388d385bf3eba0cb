"""states_sql.py learns tasks that others wrote, from the command line's flags to `evaluate`."""

import re
import shlex
from dataclasses import replace

import numpy as np
import tyro
from support import ROOT

import states_sql
from cleanrl_style import evaluate
from cleanrl_style.tuned import TUNED


def score(args, run_dir):
    return np.mean(evaluate.evaluate(evaluate.Args(states_sql.train(replace(args, run_dir=run_dir)), episodes=10)))


def test_the_documented_command_solves_minigrid(tmp_path):
    (flags,) = re.findall(r"^states-sql (--env-id minigrid:.*)", (ROOT / "docs/own-agent.md").read_text("utf-8"), re.M)
    assert score(tyro.cli(states_sql.Args, args=shlex.split(flags)), tmp_path) > 0.9  # the shortest way pays 0.955


def test_the_tuned_dqn_lands_the_lunar_lander(tmp_path):
    """It takes about five minutes."""
    args = states_sql.Args(env_id="LunarLander-v3", seed=11, kappa=0, beta_min=1e9, **TUNED["LunarLander-v3"])
    assert score(args, tmp_path) > 200  # the task's own mark for solved
