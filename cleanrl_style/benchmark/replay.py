"""What a run costs at its end, when replay is full.

Noise does not compress, so replay is filled with real play. Each transition is compressed alone, and so repeating a
few thousand steps makes it no smaller than as many new ones would.
"""

import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pyzstd
import torch
from tqdm import trange

from cleanrl_style import agents
from cleanrl_style.benchmark.flags import FILL_STEPS, Args, script_args
from cleanrl_style.benchmark.measuring import KILLED, peak_gigabytes, spread, train_quietly
from cleanrl_style.errors import CommandError, require
from cleanrl_style.runs import SCRIPTS, THESIS_GAMES

ATARI = SCRIPTS["rainbow"]  # the three scripts have one game and one replay
EPSILON = 0.01  # or a trained agent's games would repeat each other


class Played(NamedTuple):
    """The arguments of `Replay.add`, with the states compressed, so that they add little to the memory measured."""

    obs: bytes
    action: int
    reward: float
    next_obs: bytes
    terminal: bool
    ends_game: bool


class Measured(Exception):
    """Leaves a script's `train` once there is nothing more to measure."""


def record(env: gym.Env, steps: int, act: Callable[[np.ndarray], int] | None = None) -> list[Played]:
    """Real steps, of `act` or else of a random policy. The last is marked as a game's end."""
    rng, tape = np.random.default_rng(1), []
    env.action_space.seed(1)
    obs, _ = env.reset(seed=1)
    for step in trange(1, steps + 1, unit="step", disable=None, leave=False):
        action = act(obs) if act and rng.random() > EPSILON else int(env.action_space.sample())
        next_obs, reward, terminated, truncated, info = env.step(action)
        packed, next_packed = (pyzstd.compress(state.tobytes(), level_or_option=1) for state in (obs, next_obs))
        ends_game = terminated or truncated or step == steps
        tape.append(Played(packed, action, float(reward), next_packed, terminated or info["life_lost"], ends_game))
        obs = env.reset()[0] if ends_game else next_obs
    return tape


def fill(replay: Any, tape: list[Played]) -> None:
    def state(packed: bytes) -> np.ndarray:
        return np.frombuffer(pyzstd.decompress(packed), np.uint8).reshape(replay.STATE.shape)

    for step in itertools.islice(itertools.cycle(tape), replay.capacity):
        replay.add(state(step.obs), step.action, step.reward, state(step.next_obs), step.terminal, step.ends_game)


def transition_bytes(replay: Any) -> float:
    return float(np.mean([len(record) for record in replay.records if record]))


def batch_milliseconds(replay: Any, batch_size: int, batches: int) -> float:
    """To draw a batch, and store its new priorities."""
    rng, start = np.random.default_rng(1), time.perf_counter()
    for _ in range(batches):
        slots, _ = replay.sample(batch_size, 0.5, rng)
        replay.update_priorities(slots, rng.exponential(size=batch_size))
    return (time.perf_counter() - start) * 1000 / batches


def fill_and_save(agent: str, settings: Any, args: Args, tape: list[Played]) -> dict[str, str]:
    """The script's own `train`, which gets a full replay, learns from it for a few steps, and saves."""
    run_class, row = SCRIPTS[agent].Run, {}
    resume = run_class.resume

    def last_steps(run: Any) -> Iterator[int]:
        resume(run)
        replay = run.parts["replay"]
        fill(replay, tape)
        yield from range(FILL_STEPS + 1, FILL_STEPS + 1 + 2 * settings.train_frequency)  # these build Adam's state
        row["Transitions"] = f"{replay.capacity:,}"
        row["Bytes a transition"] = f"{transition_bytes(replay):,.0f}"
        times = [batch_milliseconds(replay, settings.batch_size, args.steps) for _ in range(args.repeats)]
        row["ms a batch"] = spread(times, 2)
        row["Peak GB before a save"] = f"{peak_gigabytes():.2f}"
        start = time.perf_counter()
        run.save_checkpoint(FILL_STEPS)
        row["Seconds to save"] = f"{time.perf_counter() - start:.1f}"
        row["Peak GB in a save"] = f"{peak_gigabytes():.2f}"
        row["GB of disk between saves"] = f"{sum(path.stat().st_size for path in run.dir.iterdir()) / 1e9:.2f}"
        raise Measured

    with patch.object(run_class, "resume", last_steps), suppress(Measured):
        train_quietly(agent, settings, args.threads)
    return row


def resume_once(agent: str, settings: Any, args: Args) -> dict[str, str]:
    run_class, row = SCRIPTS[agent].Run, {}
    resume = run_class.resume

    def timed(run: Any) -> None:
        start = time.perf_counter()
        resume(run)
        row["Seconds to resume"] = f"{time.perf_counter() - start:.1f}"
        row["Peak GB in a resume"] = f"{peak_gigabytes():.2f}"
        raise Measured

    with patch.object(run_class, "resume", timed), suppress(Measured):
        train_quietly(agent, settings, args.threads)
    return row


def in_new_process(function: Callable[..., dict[str, str]], *arguments: Any) -> dict[str, str]:
    """So that the peak of memory is the function's own."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()
    except BrokenExecutor:
        raise CommandError(KILLED) from None


def measure_replay(args: Args, script_flags: list[str]) -> None:
    player = agents.load(args.played_by, cuda=args.cuda) if args.played_by else None
    if player:
        require(isinstance(player, agents.AtariAgent), f"--played-by {args.played_by} is not a run on Atari")
        args = replace(args, env_id=player.args.env_id)
    settings = {agent: script_args(agent, args, script_flags) for agent in args.agents}
    torch.set_num_threads(args.threads)
    with player.env if player else ATARI.make_env(args.env_id) as env:
        tape = record(env, args.played_steps, player.act if player else None)
    print(f"{args.env_id}, filled with {len(tape):,} steps of {args.played_by or 'random play'}, repeated.")
    print(f"A batch's time is the median (lowest–highest) of {args.repeats} turns of {args.steps}.", flush=True)
    for agent in args.agents:
        with tempfile.TemporaryDirectory() as run_dir:
            placed = replace(settings[agent], run_dir=run_dir)
            row = in_new_process(fill_and_save, agent, placed, args, tape)
            row |= in_new_process(resume_once, agent, placed, args)
        print(f"\n{agent}", *(f"  {name:26}{value}" for name, value in row.items()), sep="\n", flush=True)


def measure_compression(args: Args, games: tuple[str, ...] = THESIS_GAMES) -> None:
    """More steps in a transition leave fewer frames that its two states share."""
    n_steps = sorted({SCRIPTS[agent].Args.n_step for agent in args.agents})
    print(f"Bytes a transition, over {args.played_steps:,} steps of random play.\n")
    print(f"{'game':20}" + "".join(f"{f'{n}-step':>10}" for n in n_steps))
    for game in games:
        with ATARI.make_env(game) as env:
            tape = record(env, args.played_steps)
        replays = [ATARI.Replay(len(tape), n, 0.99, 0.5, torch.device("cpu")) for n in n_steps]
        for replay in replays:
            fill(replay, tape)
        print(f"{game:20}" + "".join(f"{transition_bytes(replay):10,.0f}" for replay in replays), flush=True)
