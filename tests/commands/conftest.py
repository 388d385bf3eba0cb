"""Folders of made-up runs, for the report's tests."""

import json
from dataclasses import asdict

import pytest
from support import HEADER

from cleanrl_style.report.loading import load_results
from cleanrl_style.report.tables import Study
from cleanrl_style.runs import SCRIPTS


@pytest.fixture
def add_run(tmp_path):
    """Write a finished run whose one game, at its last step, has the given score."""
    made = []

    def add(score=1.0, algorithm="states_sql", config=None, episodes=None, **flags):
        args = asdict(SCRIPTS[algorithm].Args()) | flags
        made.append(directory := tmp_path / "runs" / f"{len(made):03}")
        directory.mkdir(parents=True)
        usual = {"format_version": 2, "algorithm": algorithm, "finished": True, "args": args}
        usual |= {"script": f"{algorithm}_atari.py", "script_hashes": ["aaaa"]}
        usual |= {"density": "CTS(size=42, levels=8)" if algorithm == "states_sql" else None}
        (directory / "config.json").write_text(json.dumps(usual | (config or {})))
        rows = [(args["total_timesteps"], score)] if episodes is None else episodes
        (directory / "episodes.csv").write_text(HEADER + "".join(f"{step},{value},1\n" for step, value in rows))
        return directory

    return add


@pytest.fixture
def study(tmp_path):
    """The study of the runs added so far, and its warnings as one text."""

    def load(baselines="standard"):
        results, notes = load_results(tmp_path / "runs")
        made = Study(results, baselines)
        return made, "\n".join(notes + made.notes())

    return load
