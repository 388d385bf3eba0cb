"""Stored runs keep their settings and their labels when a default or a preset changes."""

import copy
import json
import re

import pytest
from support import ROOT

from cleanrl_style import defaults, presets
from cleanrl_style.defaults import frozen, stored_flags
from cleanrl_style.errors import CommandError
from cleanrl_style.report import loading, methods
from cleanrl_style.runs import SCRIPTS, script_path

VERSIONS = sorted(int(path.stem.split("_")[1]) for path in (ROOT / "cleanrl_style/data").glob("defaults_*.json"))


@pytest.fixture
def next_release(monkeypatch):
    """Version 99, which starts as a copy of today's."""
    release = copy.deepcopy(frozen(VERSIONS[-1]))
    for module in defaults, loading, methods:
        monkeypatch.setattr(module, "frozen", lambda version: release if version == 99 else frozen(version))
    return release


def test_todays_defaults_and_presets_are_those_of_the_version_that_the_scripts_record():
    way_on = "A default or a preset has changed. Add a version, as cleanrl_style/data/README.md says"
    assert json.loads(defaults.todays()) == frozen(VERSIONS[-1])._asdict(), way_on
    for script in SCRIPTS.values():
        assert re.findall(r'"defaults_version": (\d+)', script_path(script).read_text("utf-8")) == [str(VERSIONS[-1])]


@pytest.mark.parametrize("version", VERSIONS)
def test_every_version_says_what_its_runs_had_for_each_of_todays_settings(version):
    for algorithm, settings in json.loads(defaults.todays())["scripts"].items():
        assert settings.keys() <= frozen(version).scripts[algorithm].keys()


def test_a_run_of_the_release_keeps_its_label_and_a_setting_that_it_lacks_is_the_releases(add_run, study):
    args = {"env_id": "CartPole-v1", "seed": 1, "total_timesteps": 100_000, "learning_rate": 5e-4, "batch_size": 32}
    path = add_run(algorithm=presets.SMALL, total_timesteps=100_000, config={"args": args}) / "config.json"
    config = json.loads(path.read_text()) | {"format_version": 2}
    del config["defaults_version"]
    path.write_text(json.dumps(config))
    assert list(study()[0].names) == ["dqn_states"]
    flags = stored_flags(config, SCRIPTS[presets.SMALL])
    assert (flags["train_frequency"], flags["anneal_lr"], flags["wrappers"]) == (4, False, [])


def test_a_later_preset_names_only_later_runs(add_run, study, next_release):
    next_release.presets["rainbow_one_step"] = "rainbow", {"n_step": 1}
    add_run(algorithm="rainbow", n_step=1)
    add_run(algorithm="rainbow", n_step=1, gamma=0.5, config={"defaults_version": 99})
    assert list(study()[0].names) == ["rainbow (n_step=1)", "rainbow_one_step (gamma=0.5)"]


def test_only_equal_settings_are_pooled_across_releases_whatever_their_names(add_run, study, next_release):
    next_release.scripts["rainbow"]["n_step"] = 7
    add_run(1.0, "rainbow")
    add_run(3.0, "rainbow", {"defaults_version": 99}, seed=2)  # with the old default as a flag
    assert study()[0].tables["scores"][["method", "score"]].values.tolist() == [["rainbow", 2]]
    add_run(10.0, "rainbow", {"defaults_version": 99}, seed=3, n_step=7)
    add_run(20.0, "states_sql")
    made, notes = study(mix_code=True)
    expected = [["rainbow (defaults=3)", 2], ["rainbow (defaults=99)", 10], ["states_sql", 20]]
    assert made.tables["scores"][["method", "score"]].values.tolist() == expected and "different defaults" in notes


@pytest.mark.parametrize("version, cause", [(99, "a later release"), ("../x", "a whole number")])
def test_an_unknown_version_is_named(add_run, study, version, cause):
    add_run(config={"defaults_version": version})
    with pytest.raises(CommandError, match=rf"config\.json: defaults_version .*{cause}"):
        study()
