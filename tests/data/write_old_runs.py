"""Write format_1.tar.xz or format_2.tar.xz with the code of an earlier commit. README.md says how to run this."""

import importlib
import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import tyro
from old_flags import ATARI_FLAGS, SMALL_FLAGS, SMALL_TASKS, STATES, STOPPED, SWEEP

import states_sql_atari

FORMAT = states_sql_atari.FORMAT_VERSION


def transitions(replay):
    """Every slot's transition, as `sample` gives it."""
    found, rng = {}, np.random.default_rng(0)
    while len(found) < min(replay.steps, replay.capacity):
        slots, batch = replay.sample(64, 1.0, rng)
        found |= {int(slot): [field[row] for field in batch[:5]] for row, slot in enumerate(slots)}
    return [torch.stack(field).contiguous() for field in zip(*(found[slot] for slot in sorted(found)))]


def write_stopped(script, flags, run_dir):
    """Train to the end, but copy the folder at the last checkpoint, and note what the run then held in memory."""
    name = "save_if_due" if FORMAT == 1 else "save_checkpoint"
    save = getattr(script.Run, name)

    def save_and_copy(run, step):
        result = save(run, step)
        if run.saved_step == step:
            shutil.rmtree(run_dir, ignore_errors=True)
            shutil.copytree(run.dir, run_dir)
            held = {name: part.state_dict() for name, part in run.parts.items()}
            held |= {"step": step, "rng": run.rng.bit_generator.state, "transitions": transitions(run.replay)}
            held["priorities"] = torch.tensor(run.replay.priorities.ravel()[: run.replay.capacity])
            torch.save(held | {"max_priority": run.replay.max_priority}, run_dir.with_suffix(".pt"))
        return result

    with patch.object(script.Run, name, save_and_copy):
        script.train(tyro.cli(script.Args, args=[*flags, "--run-dir", f"unbroken/{run_dir.name}"]))


def write_atari():
    sweep = [sys.executable, "-m", "cleanrl_style.sweep", *SWEEP, "--", *ATARI_FLAGS, *STOPPED["states_sql"]]
    subprocess.run(sweep, check=True)
    for algorithm, flags in STOPPED.items():
        write_stopped(importlib.import_module(f"{algorithm}_atari"), ATARI_FLAGS + flags, Path("stopped", algorithm))
    [finished] = Path("runs").glob("*/*/seed_1")
    (finished / "log.txt").unlink()
    args = tyro.cli(states_sql_atari.Args, args=ATARI_FLAGS)
    network = states_sql_atari.QNetwork(args, 4).eval()
    network.load_state_dict(torch.load(finished / "model.pt"))
    q = network.q_values(network(states_sql_atari.to_pixels(STATES) if FORMAT == 1 else STATES))
    return {"Breakout": q.tolist()}


def write_small():
    """A finished run for each way that states_sql.py read a state, and an unfinished one."""
    import states_sql

    values = {}
    for name, env_id in SMALL_TASKS.items():
        args = tyro.cli(states_sql.Args, args=[*SMALL_FLAGS, "--env-id", env_id, "--run-dir", f"small/{name}"])
        env = states_sql.make_env(args)
        network = states_sql.QNetwork(args, env.observation_space, env.action_space.n)
        network.load_state_dict(torch.load(states_sql.train(args) / "model.pt"))
        states = [env.reset(seed=0)[0], env.step(1)[0]]
        values[name] = network(torch.tensor(np.array(states), dtype=torch.float32)).tolist()
    with patch.object(states_sql.Run, "finish"):
        states_sql.train(tyro.cli(states_sql.Args, args=[*SMALL_FLAGS, "--run-dir", "stopped/small"]))
    return values


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("q.json").write_text(json.dumps(write_atari() | (write_small() if FORMAT == 2 else {})))
        shutil.make_archive(str(Path(__file__).with_name(f"format_{FORMAT}")), "xztar")
