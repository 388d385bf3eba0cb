"""The agent that comes with the repository, and the recipes of docs/trained-agents.md, which load it."""

import re
import shutil

import pytest
from support import ROOT, config, rows

from cleanrl_style import agents
from cleanrl_style.evaluate import Args, evaluate
from cleanrl_style.presets import PRESETS

AGENT, RECORD = ROOT / "trained/breakout", ROOT / "results/quick/test/seed_61"


def test_it_is_the_first_test_seed_of_the_quick_settings():
    assert config(AGENT) == config(RECORD)
    assert rows(AGENT / "episodes.csv") == rows(RECORD / "episodes.csv")
    for name, value in PRESETS["states_sql_quick"][1].items():
        assert config(AGENT)["args"][name] == pytest.approx(value)


def test_todays_code_plays_it_well_and_without_a_warning(tmp_path, capsys):
    (score,) = evaluate(Args(shutil.copytree(AGENT, tmp_path / "agent"), episodes=1, cuda=False))
    assert score >= 7  # random play gets 1.7. The exact game depends on the processor's rounding
    assert "warning" not in capsys.readouterr().err


def test_its_counter_has_counted_every_update_and_knows_the_first_frame():
    agent = agents.load(AGENT, cuda=False)
    counter, args = agent.counter, agent.args
    updates = (args.total_timesteps - args.learning_starts) // args.train_frequency
    assert counter.frames_seen == updates * args.batch_size
    obs, _ = agent.env.reset(seed=0)
    assert agent.beta(obs) > args.kappa > agent.beta(255 - obs)


def test_the_recipes_play_it_and_agree(monkeypatch):
    monkeypatch.chdir(ROOT)
    recipes = re.findall(r"```python\n(.*?)```", (ROOT / "docs/trained-agents.md").read_text("utf-8"), re.DOTALL)
    loaded, by_hand = {}, {}
    for recipe, names in zip(recipes, (loaded, by_hand), strict=True):
        exec(recipe, names)
    agent = loaded["agent"]
    assert agent.env.get_wrapper_attr("episode_returns") >= 1  # a brick, in a hundred steps
    assert agent.q(agent.env.reset(seed=0)[0]).tolist() == pytest.approx(by_hand["q"][0].tolist(), abs=1e-5)
