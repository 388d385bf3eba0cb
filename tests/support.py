"""Small settings and readers that several test files share."""

import csv
import json
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rainbow_atari
import sql_atari
import states_sql
import states_sql_atari
from cleanrl_style.sweep.flags import as_words

ROOT = Path(__file__).parents[1]
SCRIPTS = [rainbow_atari, sql_atari, states_sql_atari]
CPU = torch.device("cpu")
TINY = {
    "channels": (4,),
    "kernels": (12,),
    "strides": (12,),
    "hidden_units": 16,
    "total_timesteps": 120,
    "learning_starts": 40,
    "batch_size": 8,
    "target_network_frequency": 40,
    "max_episode_frames": 160,
    "density_size": 6,
    "cuda": False,
}


def tiny(script, run_dir=None, **changes):
    """Args for a run of a fraction of a second."""
    known = {name: value for name, value in TINY.items() if hasattr(script.Args, name)}
    return script.Args(**known | {"run_dir": run_dir and str(run_dir)} | changes)


def small(run_dir, **changes):
    """The same for states_sql.py."""
    settings = {"total_timesteps": 300, "learning_starts": 100, "hidden_units": (16,), "batch_size": 8}
    return states_sql.Args(run_dir=str(run_dir), **settings | changes)


def tiny_flags(script, **changes):
    """The same, as words for the command line."""
    settings = {name: value for name, value in TINY.items() if hasattr(script.Args, name)} | changes
    return [word for name, value in settings.items() for word in as_words(name, value)]


def python(*words, **options):
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, **options)


def run_main(script, monkeypatch, *words):
    """The script's command line, in this process."""
    monkeypatch.setattr(sys, "argv", ["script", *map(str, words)])
    monkeypatch.setattr(script.signal, "signal", lambda *_: None)
    script.main()


def weights(run_dir):
    return torch.load(run_dir / "model.pt")


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def rows(path):
    return [
        {name: float(value) for name, value in row.items() if value}
        for row in csv.DictReader(path.read_text().splitlines())
    ]


def cells(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def config(run_dir):
    return json.loads((run_dir / "config.json").read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.endswith(".lock")}


def wandb_values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_wandb_records(path):
    """A .wandb file is a 7-byte header, then LevelDB's log format: chunks that never cross a 32 KiB block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, payload = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left_in_block := -position % 32768) < 7:
            position += left_in_block
        _, length, kind = struct.unpack_from("<IHB", data, position)
        payload += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last chunk
            yield Record.FromString(payload)
            payload = b""


def stop_at(script, args, step):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        resume = script.Run.resume
        patch.setattr(script.Run, "resume", lambda run: (s if s < step else interrupt() for s in resume(run)))
        script.train(args)


def interrupt():
    raise KeyboardInterrupt


def spy(monkeypatch, owner, method, note):
    """Collect note(*arguments) at each call of a method."""
    notes, original = [], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: (notes.append(note(*arguments)), original(*arguments))[1])
    return notes


TRACED = {"channels": (4, 5), "kernels": (8, 4), "strides": (8, 2), "learning_rate": 1e-3}
TRACED |= {"pixel_scale": 1 / 255, "adam_eps": 1.5e-4}  # with these, rounding does not build up over a run


def traced_run(script, run_dir, **changes):
    """Each update's β, loss and priorities, and the last weights."""
    trace, update = [], script.Agent.update

    def recorded(agent, batch, *beta):
        result = update(agent, batch, *beta)
        trace.append([tensor.cpu().clone() for tensor in (*beta, *result[:3])])
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(script.Agent, "update", recorded)
        script.train(tiny(script, run_dir, env_id="Seaquest", **TRACED | changes))
    return trace, weights(run_dir)


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


HEADER = "global_step,episodic_return,episodic_length\n"


def write_metrics(run_dir, columns, row_at, every=2_500, total=500_000):
    """A whole metrics.csv, thinned evenly. `row_at(step)` gives the values."""
    lines = [",".join(map(str, (step, *row_at(step)))) for step in range(every, total + 1, every)]
    (run_dir / "metrics.csv").write_text("\n".join([",".join(["global_step", *columns]), *lines, ""]))


BETA = [f"temperature/beta_p{percent}" for percent in (10, 50, 90)]
TEMPERATURE = [*BETA, "temperature/entropy"]


def edited_copy(script, path, old="nn.ReLU()", new="nn.ELU()"):
    source = Path(script.__file__).read_text("utf-8")
    assert old in source
    path.parent.mkdir(exist_ok=True)
    path.write_text(source.replace(old, new), "utf-8")
    return path
