"""The agent that comes with the repository, and that `make play` shows."""

import shutil

import numpy as np
import pytest
from support import ROOT, config, rows

from cleanrl_style.evaluate import Args, evaluate
from cleanrl_style.playing import Player
from cleanrl_style.presets import PRESETS
from cleanrl_style.temperature.trace import load_counter

AGENT, RECORD = ROOT / "trained/breakout", ROOT / "results/quick/test/seed_1"


def test_it_is_the_first_seed_of_the_quick_settings():
    assert config(AGENT) == config(RECORD)
    assert rows(AGENT / "episodes.csv") == rows(RECORD / "episodes.csv")
    for name, value in PRESETS["states_sql_quick"][1].items():
        assert config(AGENT)["args"][name] == pytest.approx(value)


def test_todays_code_plays_it_well_and_without_a_warning(tmp_path, capsys):
    (score,) = evaluate(Args(shutil.copytree(AGENT, tmp_path / "agent"), episodes=1, cuda=False))
    assert score >= 7  # random play gets 1.7. The exact game depends on the processor's rounding
    assert "warning" not in capsys.readouterr().err


def test_its_counter_has_counted_every_update_and_knows_the_first_frame():
    player = Player(AGENT, cuda=False)
    counter, args = load_counter(player), player.args
    updates = (args.total_timesteps - args.learning_starts) // args.train_frequency
    assert counter.frames_seen == updates * args.batch_size
    frame = next(player.play(0, np.random.default_rng(0))).obs[-1:]
    assert counter.pseudo_count(player.tensor(frame)) > 1 > counter.pseudo_count(player.tensor(255 - frame))
