"""Measure the agents' real training loops: steps per second, peak memory, and where the time goes.

    python -m cleanrl_style.benchmark
    python -m cleanrl_style.benchmark --agents rainbow -- --channels 32 64 64    # flags after -- reach the scripts
    python -m cleanrl_style.benchmark --cuda --compile --copies 8    # what eight runs that share a GPU get done
    python -m cleanrl_style.benchmark --replay    # replay alone, full at 100,000 and at 1,000,000 transitions

Each agent trains in a process of its own. They take short turns, so that a machine whose speed drifts treats all alike.
"""

import io
import itertools
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, Literal

import numpy as np
import torch
import tyro
from torch.utils._python_dispatch import TorchDispatchMode
from tqdm import trange

from cleanrl_style.cli import run_command, split_flags
from cleanrl_style.errors import CommandError
from cleanrl_style.runs import SCRIPTS, checked

PARTS = "emulator", "acting", "replay", "update", "CTS"
FILL_STEPS, WARM_UP_STEPS = 1_000, 200  # before the first update, and from it to the first measured step


@dataclass
class Args:
    """Flags after -- reach every agent's script."""

    agents: tuple[Literal["rainbow", "sql", "states_sql"], ...] = ("rainbow", "sql", "states_sql")  # what to measure
    env_id: str = "BreakoutNoFrameskip-v4"  # the game
    repeats: int = 10  # turns for each agent
    steps: int = 100  # agent steps in a turn; batches with --replay
    threads: int = 1  # torch's CPU threads
    copies: int = 1  # runs of each agent at once; the speed is then their sum
    cuda: bool = False  # train on the GPU
    compile: bool = False  # use torch.compile
    replay: bool = False  # measure full replays, not agents; this takes 8 GB of memory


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


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def train_in_turns(agent: str, script_args: Any, args: Args, pipe: Connection) -> None:
    """The child process: the script's own `train`, with clocks on it."""
    script, probe = SCRIPTS[agent], Probe(pipe, args.steps)
    steps = script.Run.steps

    def clocked_steps(run: Any) -> Iterator[int]:
        """The clocks go on once all is built."""
        for part, owner, methods in (
            ("emulator", script.AtariStack, "step reset"),
            ("acting", run.parts["agent"], "act draw_noise"),
            ("replay", run.replay, "add sample update_priorities"),
            ("update", run.parts["agent"], "update"),
            ("CTS", run.parts.get("density"), "pseudo_count update"),
        ):
            for method in methods.split() if owner else ():
                probe.clock(owner, method, part)
        return steps(run)

    script.Run.steps = clocked_steps
    torch.set_num_threads(args.threads)
    try:
        with tempfile.TemporaryDirectory() as run_dir, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            script.train(replace(script_args, run_dir=run_dir))
    except Exception as error:
        pipe.send(f"{agent} failed: {error}".splitlines()[0])


def receive(pipe: Connection) -> dict[str, float]:
    try:
        answer = pipe.recv()
    except (EOFError, ConnectionError):
        raise CommandError("an agent's process was killed, as happens when memory runs out") from None
    if isinstance(answer, str):
        raise CommandError(answer)
    return answer


def stop(pipe: Connection) -> None:
    with suppress(ConnectionError):
        pipe.send("stop")


def start_agent(agent: str, args: Args, flags: list[str], cleanup: ExitStack) -> Connection:
    """Start an agent's process. It sends a first message once it has warmed up."""
    script = SCRIPTS[agent]
    default = script.Args(env_id=args.env_id, buffer_size=10_000, cuda=args.cuda, compile=args.compile)
    script_args = tyro.cli(script.Args, args=flags, default=default)
    if script_args.learning_starts != default.learning_starts or script_args.run_dir:
        raise CommandError("--learning-starts and --run-dir are the benchmark's to set")
    script_args = checked(script, replace(script_args, learning_starts=FILL_STEPS))
    if FILL_STEPS + WARM_UP_STEPS + 2 * args.repeats * args.steps >= script_args.total_timesteps:
        raise CommandError("--repeats and --steps ask for more steps than the script's --total-timesteps")
    if args.steps % script_args.train_frequency:
        raise CommandError(
            f"--steps must be a multiple of {script_args.train_frequency}, so that all turns do equal work"
        )
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=train_in_turns, args=(agent, script_args, args, theirs)
    )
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


def spread(values: list[float], digits: int = 1) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def measure_agents(args: Args, flags: list[str]) -> None:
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
        times = [[row.get(part, 0.0) for part in PARTS] for row in rows]
        times = [[*row_times, row["all"] - sum(row_times)] for row, row_times in zip(rows, times)]
        cells = "".join(f"{ms:10.1f}" for ms in np.median(times, axis=0) * 4000 / args.steps)
        print(f"{agent:12}{spread(speeds[agent]):>26}{rows[-1]['memory']:9.2f}{cells}")
    print()
    for agent, shares in floors.items():
        print(f"{agent}: convolutions and matrix products are {spread(shares, 2)} of the update")
    if {"sql", "states_sql"} <= speeds.keys():
        print(f"states_sql / sql: {spread([a / b for a, b in zip(speeds['states_sql'], speeds['sql'])], 2)}")


def measure_replay(args: Args, capacities: tuple[int, int] = (100_000, 1_000_000)) -> None:
    """Time what one update asks of a full replay: four new steps, a batch, and its new priorities."""
    script, rng = SCRIPTS["rainbow"], np.random.default_rng(0)
    obs = rng.integers(256, size=(4, 84, 84), dtype=np.uint8)

    def add(replay: Any, steps: int) -> None:
        for _ in range(steps):
            ends_game = replay.steps % 200 == 199  # as in a random game of Breakout, whose games are the shortest
            replay.add(obs, 0, 0.0, obs, ends_game, ends_game)

    replays, memory = [], []
    for capacity in sorted(capacities, reverse=True):  # the larger first, so that its peak is its own
        replays.append(script.Replay(capacity, 4, 0.99, 0.5, torch.device("cuda" if args.cuda else "cpu")))
        add(replays[-1], capacity)
        memory.append(peak_gigabytes())
    times: list[list[float]] = [[], []]
    for _ in range(args.repeats):
        for replay, milliseconds in zip(replays, times):
            start = time.perf_counter()
            for _ in range(args.steps):
                add(replay, 4)
                replay.update_priorities(replay.sample(32, 0.5, rng)[0], rng.exponential(size=32))
            milliseconds.append((time.perf_counter() - start) * 1000 / args.steps)
    for replay, milliseconds in zip(replays, times):
        print(f"full at {replay.capacity:,}: {spread(milliseconds, 2)} ms a batch")
    print(f"ratio: {spread([large / small for large, small in zip(*times)], 2)}")
    print(f"peak memory with the larger alone, Python and torch included: {memory[0]:.2f} GB")


def main() -> None:
    own, flags = split_flags(sys.argv[1:])
    args = tyro.cli(Args, args=own)
    for name in "repeats", "steps", "threads", "copies":
        if getattr(args, name) < 1:
            raise CommandError(f"--{name} must be at least 1")
    if not 0 < len(args.agents) == len(set(args.agents)):
        raise CommandError("--agents needs at least one agent, and each only once")
    if args.cuda and not torch.cuda.is_available():
        raise CommandError("--cuda needs a GPU, and torch finds none")
    if args.replay and (flags or args.compile or args.copies > 1):
        raise CommandError("--replay takes neither --compile, --copies nor script flags")
    measure_replay(args) if args.replay else measure_agents(args, flags)


if __name__ == "__main__":
    run_command(main)
