"""A script inside someone else's program, in a notebook, and where POSIX is missing."""

import re
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

import pytest
import torch
import wandb
from support import ROOT, SCRIPTS, TINY, config, python, read_wandb_records, stop_at, tiny, wandb_values

import rainbow_atari
import states_sql
import tabular_chainwalk


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train_briefly(script, **changes):
    if script is tabular_chainwalk or script.Args.__doc__ == tabular_chainwalk.Args.__doc__:
        return script.train(script.Args(chain_lengths=(2,), runs=2, episodes=2, betas=(), kappas=(), **changes))
    if hasattr(script.Args, "hash_bits"):
        return script.train(script.Args(run_dir="run", total_timesteps=48, learning_starts=40, **changes))
    return script.train(tiny(script, "run", total_timesteps=48, **changes))


@pytest.mark.parametrize("flushing", [False, True])
@pytest.mark.parametrize("stopped", [False, True])
def test_torch_is_left_as_it_was(flushing, stopped):
    torch.set_flush_denormal(flushing)
    random_state = torch.get_rng_state()
    if stopped:
        stop_at(rainbow_atari, tiny(rainbow_atari, "run"), 50)
    else:
        train_briefly(rainbow_atari)
    assert (torch.tensor(1e-30) * 1e-10 == 0) == flushing
    assert torch.equal(torch.get_rng_state(), random_state) and not torch.backends.cudnn.deterministic


def test_every_gpus_generator_is_given_back_though_cuda_was_not_yet_in_use(monkeypatch):
    states = {}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: f"the caller's on {device}")
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: states.update({device: state}))
    with ExitStack() as cleanup:
        rainbow_atari.set_up_torch(rainbow_atari.Args(), cleanup)
    assert states == {0: "the caller's on 0", 1: "the caller's on 1"}


@pytest.mark.parametrize("script", [rainbow_atari, states_sql, tabular_chainwalk])
def test_tracking_leaves_the_callers_run_open_and_says_nothing_of_the_machine(script, tmp_path):
    with wandb.init(dir=tmp_path / "mine", settings={"x_disable_stats": True}) as mine:
        train_briefly(script, track=True)
        assert wandb.run is mine
        mine.log({"still": "open"})
    (theirs,) = (tmp_path / "mine").rglob("*.wandb")
    (ours,) = set(tmp_path.rglob("*.wandb")) - {theirs}
    history = [wandb_values(record.history.item) for record in read_wandb_records(theirs) if record.HasField("history")]
    assert [[name for name in row if name[0] != "_"] for row in history] == [["still"]]
    records = list(read_wandb_records(ours))
    assert {record.WhichOneof("record_type") for record in records}.isdisjoint({"output", "output_raw", "stats"})
    sent = "".join(map(str, records))
    assert not re.search("|".join(map(re.escape, [f'"{socket.gethostname()}"', str(tmp_path), sys.prefix])), sent)
    assert not [path for path in (ours.parent / "files").iterdir() if path.is_file()]  # such as requirements.txt


@pytest.mark.parametrize("script", [*SCRIPTS, states_sql, tabular_chainwalk])
def test_a_script_pasted_into_a_notebook_cell_trains_in_the_next(script, monkeypatch):
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    exec(Path(script.__file__).read_text("utf-8"), vars(notebook))
    result = train_briefly(notebook)
    assert result["summary"] if script is tabular_chainwalk else config(result)["finished"]


def test_a_script_trains_without_wandb_or_what_windows_lacks():
    program = f"""
import os, sys
import filelock, torch._dynamo  # on Windows these take branches of their own
sys.modules["fcntl"] = sys.modules["wandb"] = None
del os.sysconf
sys.path.insert(0, {str(ROOT)!r})
sys.stdout.reconfigure(encoding="cp1252")
from states_sql_atari import Args, train
train(Args(run_dir="run", checkpoint_frequency=30, **{TINY}))
"""
    result = python("-c", program)
    assert (result.returncode, result.stderr) == (0, "") and config(Path("run"))["finished"]
