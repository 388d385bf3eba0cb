"""A run goes on only with its own code and its own files."""

import os
import shutil

import pytest
import torch
from support import config, contents, stop_at, tiny

import states_sql_atari
from states_sql_atari import RunError, train


def settings(run_dir, **changes):
    return tiny(states_sql_atari, run_dir, checkpoint_frequency=30, **changes)


@pytest.mark.parametrize("finished", [False, True])
def test_other_code_neither_continues_a_run_nor_takes_it_as_finished_unless_told(finished, tmp_path, monkeypatch):
    train(settings(tmp_path)) if finished else stop_at(states_sql_atari, settings(tmp_path), 100)
    before = contents(tmp_path)
    monkeypatch.setattr(states_sql_atari, "CODE", "edited")
    monkeypatch.setattr(states_sql_atari.metadata, "version", lambda _: "99")
    with pytest.raises(RunError, match=r"other code.*--mix-code"):
        train(settings(tmp_path))
    assert contents(tmp_path) == before
    saved = config(train(settings(tmp_path, mix_code=True)))
    assert saved["finished"] and len(saved["script_hashes"]) == (1 if finished else 2)
    assert saved["versions"]["torch"] == torch.__version__ + ", 99" * (not finished)


def test_another_seeds_checkpoint_is_refused(tmp_path):
    for seed in 1, 2:
        stop_at(states_sql_atari, settings(tmp_path / str(seed), seed=seed), 100)
    shutil.copy(tmp_path / "1/checkpoint.pt", tmp_path / "2")
    before = contents(tmp_path / "2")
    with pytest.raises(RunError, match=r"checkpoint\.pt is from another run"):
        train(settings(tmp_path / "2", seed=2))
    assert contents(tmp_path / "2") == before


def test_a_read_only_run_that_has_finished_says_so(tmp_path, monkeypatch, capsys):
    args = settings(tmp_path, total_timesteps=48)
    train(args)
    (tmp_path / ".lock").unlink(missing_ok=True)
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    train(args)
    assert "already finished" in capsys.readouterr().out and set(tmp_path.iterdir()) == before
