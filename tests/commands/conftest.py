"""Folders of made-up runs, for the report's tests, and a task of the user's own."""

import importlib
import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import gymnasium as gym
import pytest
from support import HEADER

from cleanrl_style.cli import run_command
from cleanrl_style.report import __main__ as report
from cleanrl_style.report.loading import load_results
from cleanrl_style.report.notes import study_notes
from cleanrl_style.report.study import Study, View
from cleanrl_style.report.tables import make_tables
from cleanrl_style.runs import SCRIPTS


@pytest.fixture
def own_task(tmp_path, monkeypatch):
    """The path of mine.py, a copy of own_task.py in the current directory."""
    path, known = Path(shutil.copy(Path(__file__).with_name("own_task.py"), tmp_path / "mine.py")), set(gym.registry)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("mine")
    yield path
    del sys.modules["mine"]
    for env_id in {"Corridor-v0", "Coin-v0", "Pictures-v0"} & (gym.registry.keys() - known):
        del gym.registry[env_id]


@pytest.fixture
def add_run(tmp_path):
    """Write a finished run whose one episode, at its last step, has the given score."""
    made = []

    def add(score=1.0, algorithm="states_sql", config=None, episodes=None, **flags):
        args = asdict(SCRIPTS[algorithm].Args()) | flags
        made.append(directory := tmp_path / "runs" / f"{len(made):03}")
        directory.mkdir(parents=True)
        usual = {"format_version": 3, "defaults_version": 3, "algorithm": algorithm, "finished": True, "args": args}
        usual |= {"script": f"{SCRIPTS[algorithm].__name__}.py", "script_hashes": ["aaaa"]}
        usual |= {"density": "CTS(size=42, levels=8)" if algorithm == "states_sql" else None}
        (directory / "config.json").write_text(json.dumps(usual | (config or {})))
        rows = [(args["total_timesteps"], score)] if episodes is None else episodes
        starts = [0, *(step for step, _ in rows)]
        lines = [f"{step},{value},{step - start}\n" for (step, value), start in zip(rows, starts)]
        (directory / "episodes.csv").write_text(HEADER + "".join(lines))
        return directory

    return add


@pytest.fixture
def study(tmp_path):
    """The study of the runs added so far, with its `tables`, and its warnings as one text."""

    def load(baselines="standard", unfinished=False, mix_code=False, **view):
        results, notes = load_results(tmp_path / "runs", unfinished, mix_code)
        made = Study(results, View(baselines, **view))
        made.tables = make_tables(made)
        return made, "\n".join(notes + study_notes(made))

    return load


@pytest.fixture
def command(tmp_path, monkeypatch):
    def run(*argv):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["report", *argv])
        run_command(report.main)

    return run


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(report, "save_figures", lambda *_: None)
