"""The scores that we report for the defaults and the tuned settings are those of runs with these settings."""

import numpy as np
import pandas as pd
import pytest
from support import ROOT

from cleanrl_style.tuned import TUNED
from states_sql import Args

FOLDER = ROOT / "results/tuned_dqn"


def scores(env_id, method, settings):
    runs = pd.read_csv(FOLDER / "test.csv", dtype={"hidden_units": str})
    wanted = settings | {"env_id": env_id, "method": method}
    wanted["hidden_units"] = " ".join(map(str, settings["hidden_units"]))
    same = np.all([runs[name] == wanted[name] for name in runs.columns.intersection(list(wanted))], axis=0)
    assert runs["seed"][same].tolist() == ([11, 12, 13, 14, 15] if env_id == "LunarLander-v3" else [1, 2, 3, 4, 5])
    return runs["score"][same]


@pytest.mark.parametrize("env_id", TUNED)
def test_the_table_gives_the_tuned_settings_scores(env_id):
    tested = scores(env_id, "dqn", TUNED[env_id])
    mean = f"| {tested.mean():.3g} |"
    assert f"{mean} {tested.min():.3g} to {tested.max():.3g} |" in (FOLDER / "README.md").read_text("utf-8")


@pytest.mark.parametrize("method", ["dqn", "dqn_states"])
def test_todays_defaults_are_those_that_solved_cartpole(method):
    defaults = {name: value for name, value in vars(Args()).items() if name not in ("seed", "wrappers")}
    assert (scores("CartPole-v1", method, defaults) == 500).all()
