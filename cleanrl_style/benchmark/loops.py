"""Time the scripts' training loops, part by part.

Each agent trains in a process of its own. They take short turns, so that a machine whose speed drifts treats all alike.
"""

import itertools
import multiprocessing
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from tqdm import trange

from cleanrl_style.benchmark.flags import FILL_STEPS, Args, script_args
from cleanrl_style.benchmark.measuring import KILLED, peak_gigabytes, spread, train_quietly
from cleanrl_style.errors import CommandError, require
from cleanrl_style.runs import SCRIPTS

PARTS = {  # each column of the table, and the methods that count towards it
    "emulator": ["env.step", "env.reset"],
    "acting": ["agent.act", "agent.draw_noise"],
    "replay": ["replay.add", "replay.sample", "replay.update_priorities"],
    "update": ["agent.update"],
    "CTS": ["density.pseudo_count", "density.update"],
}
WARM_UP_STEPS = 200  # from the first update to the first measured step


class ArithmeticClock(TorchDispatchMode):
    """Adds up the time inside convolutions and matrix products, which is the floor for an update."""

    def __init__(self, seconds: dict[str, float]) -> None:
        super().__init__()
        self.seconds = seconds

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        result = operator(*args, **kwargs or {})
        if operator.overloadpacket.__name__ in ("convolution", "convolution_backward", "mm", "addmm", "bmm"):
            self.seconds["floor"] += time.perf_counter() - start
        return result


class Probe:
    """Clocks on a script's parts. The loop pauses between turns, until the parent names the next turn's kind.

    A "plain" turn runs as it is, a "synchronised" one waits for the GPU after each part, and a "floor" one also
    times the update's convolutions and matrix products.
    """

    def __init__(self, pipe: Connection, turn_steps: int) -> None:
        self.pipe, self.turn_steps = pipe, turn_steps
        self.steps_left = FILL_STEPS + WARM_UP_STEPS
        self.seconds: dict[str, float] = defaultdict(float)
        self.kind, self.start = "plain", 0.0

    def clock(self, owner: object, method: str, part: str) -> None:
        function = getattr(owner, method)

        def clocked(*args: Any, **kwargs: Any) -> Any:
            if part == "emulator" and method == "step":
                self.before_step()
            with ExitStack() as stack:
                if self.kind == "floor" and part == "update":
                    stack.enter_context(ArithmeticClock(self.seconds))
                start = time.perf_counter()
                result = function(*args, **kwargs)
                if self.kind == "synchronised":
                    torch.cuda.synchronize()
                self.seconds[part] += time.perf_counter() - start
            return result

        setattr(owner, method, clocked)

    def before_step(self) -> None:
        if not self.steps_left:
            self.pipe.send({**self.seconds, "all": time.perf_counter() - self.start, "memory": peak_gigabytes()})
            self.kind = self.pipe.recv()
            if self.kind == "stop":
                sys.exit()
            self.seconds.clear()
            self.steps_left, self.start = self.turn_steps, time.perf_counter()
        self.steps_left -= 1


def train_in_turns(agent: str, settings: Any, args: Args, pipe: Connection) -> None:
    """The child process: the script's own `train`, with clocks on it."""
    script, probe, owners = SCRIPTS[agent], Probe(pipe, args.steps), {}
    make_env, resume = script.make_env, script.Run.resume

    def kept_env(*flags: Any) -> Any:
        owners["env"] = make_env(*flags)
        return owners["env"]

    def clocked_resume(run: Any) -> Any:
        """The clocks go on once all is built."""
        owners.update(run.parts)
        for part, names in PARTS.items():
            for owner, method in (name.split(".") for name in names):
                if owner in owners:  # only StaTeS-SQL has a density model
                    probe.clock(owners[owner], method, part)
        return resume(run)

    with patch.object(script, "make_env", kept_env), patch.object(script.Run, "resume", clocked_resume):
        try:
            with tempfile.TemporaryDirectory() as run_dir:
                train_quietly(agent, replace(settings, run_dir=run_dir), args.threads)
        except Exception as error:
            pipe.send(f"{agent} failed: {error}".splitlines()[0])


def receive(pipe: Connection) -> dict[str, float]:
    try:
        answer = pipe.recv()
    except (EOFError, ConnectionError):
        raise CommandError(KILLED) from None
    if isinstance(answer, str):
        raise CommandError(answer)
    return answer


def stop(pipe: Connection) -> None:
    with suppress(ConnectionError):
        pipe.send("stop")


def start_agent(agent: str, args: Args, flags: list[str], cleanup: ExitStack) -> Connection:
    """Start an agent's process. It sends a first message once it has warmed up."""
    settings = script_args(agent, args, flags, buffer_size=10_000)
    fits = FILL_STEPS + WARM_UP_STEPS + 2 * args.repeats * args.steps < settings.total_timesteps
    require(fits, "--repeats and --steps ask for more steps than the script's --total-timesteps")
    period = settings.train_frequency
    require(args.steps % period == 0, f"--steps must be a multiple of {period}, so that all turns do equal work")
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=train_in_turns, args=(agent, settings, args, theirs))
    process.start()
    theirs.close()
    cleanup.callback(process.join)
    cleanup.callback(stop, ours)
    return ours


def take_turn(pipes: list[Connection], kind: str) -> dict[str, float]:
    """Give the copies of an agent a turn at once. Returns the times of the slowest."""
    for pipe in pipes:
        pipe.send(kind)
    return max(map(receive, pipes), key=lambda seconds: seconds["all"])


def measure_loops(args: Args, flags: list[str]) -> None:
    with ExitStack() as cleanup:
        copies: dict[str, list[Connection]] = {
            agent: [start_agent(agent, args, flags, cleanup) for _ in range(args.copies)] for agent in args.agents
        }
        for pipe in itertools.chain(*copies.values()):
            receive(pipe)
        speeds: dict[str, list[float]] = defaultdict(list)
        parts: dict[str, list[dict[str, float]]] = defaultdict(list)
        floors: dict[str, list[float]] = defaultdict(list)
        for _ in trange(args.repeats, unit="repeat", disable=None, leave=False):
            for agent, pipes in copies.items():
                seconds = take_turn(pipes, "plain")
                speeds[agent].append(args.copies * args.steps / seconds["all"])
                parts[agent].append(take_turn(pipes, "synchronised") if args.cuda else seconds)  # a GPU's parts overlap
                if not (args.cuda or args.compile):
                    floors[agent].append(take_turn(pipes, "floor")["floor"] / seconds["update"])

    device = torch.cuda.get_device_name() if args.cuda else "the CPU"
    compiled = "compiled" if args.compile else "not compiled"
    print(f"{args.env_id} on {device}, {args.threads} thread(s), {compiled}, {args.copies} run(s) at once.")
    print(f"Median (lowest–highest) of {args.repeats} turns of {args.steps} steps. Times are in ms per 4 steps.\n")
    print(f"{'agent':12}{'steps/s':>26}{'peak GB':>9}" + "".join(f"{part:>10}" for part in (*PARTS, "other")))
    for agent, rows in parts.items():
        times = np.array([[row.get(part, 0.0) for part in PARTS] for row in rows])  # [turns, parts]
        other = [row["all"] for row in rows] - times.sum(1)
        medians = np.median(np.column_stack([times, other]), axis=0)
        cells = "".join(f"{ms:10.1f}" for ms in medians * 4000 / args.steps)
        print(f"{agent:12}{spread(speeds[agent]):>26}{rows[-1]['memory']:9.2f}{cells}")
    print()
    for agent, shares in floors.items():
        print(f"{agent}: convolutions and matrix products are {spread(shares, 2)} of the update")
    if {"sql", "states_sql"} <= speeds.keys():
        print(f"states_sql / sql: {spread([a / b for a, b in zip(speeds['states_sql'], speeds['sql'])], 2)}")
