"""The benchmark's flags, and those that it hands to a script."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

from cleanrl_style.errors import flag, require
from cleanrl_style.presets import PRESETS
from cleanrl_style.runs import SCRIPTS, checked

FILL_STEPS = 1_000  # played before the first update
TAKEN_BY = {  # the flags that each measurement has a use for
    "the loops' timing": {"agents", "env_id", "repeats", "steps", "threads", "copies", "cuda", "compile", "quick"},
    "--replay": {"replay", "agents", "env_id", "repeats", "steps", "threads", "cuda", "played_by", "played_steps"},
    "--compression": {"compression", "played_steps"},
}


@dataclass
class Args:
    """Measure the Atari scripts. Flags after -- reach every agent's script."""

    agents: tuple[Literal["rainbow", "sql", "states_sql"], ...] = ("rainbow", "sql", "states_sql")  # what to measure
    env_id: str = "BreakoutNoFrameskip-v4"  # the game
    quick: bool = False  # time the settings of `make train`, at their last ε
    repeats: int = 10  # turns for each agent
    steps: int = 120  # agent steps in a turn; batches with --replay
    threads: int = 1  # torch's CPU threads
    copies: int = 1  # runs of each agent at once; the speed is then their sum
    cuda: bool = False  # train on the GPU
    compile: bool = False  # use torch.compile
    replay: bool = False  # measure a run whose replay is full: its memory, disk, sampling, saving and resuming
    compression: bool = False  # measure a transition's size on each of the thesis's games, in random play
    played_by: Path | None = None  # with --replay: the run whose agent plays the frames; by default, a random policy
    played_steps: int = 5_000  # with --replay or --compression: real steps, which are repeated until replay is full


def check(args: Args, script_flags: list[str]) -> None:
    measurement = "--replay" if args.replay else "--compression" if args.compression else "the loops' timing"
    for name, value in vars(args).items():
        require(value == getattr(Args, name) or name in TAKEN_BY[measurement], f"{measurement} takes no {flag(name)}")
    require(not (args.compression and script_flags), "--compression takes no script flags")
    require(not args.played_by or args.env_id == Args.env_id, "--played-by takes no --env-id: its run names the game")
    for name in "repeats", "steps", "threads", "copies":
        require(getattr(args, name) >= 1, f"{flag(name)} must be at least 1")
    require(args.played_steps >= 10, "--played-steps must be at least 10")
    require(0 < len(args.agents) == len(set(args.agents)), "--agents needs at least one agent, and each only once")
    require(not args.cuda or torch.cuda.is_available(), "--cuda needs a GPU, and torch finds none")


def script_args(agent: str, args: Args, script_flags: list[str], **defaults: Any) -> Any:
    script = SCRIPTS[agent]
    if args.quick:
        _, quick = PRESETS["states_sql_quick"]
        defaults |= {name: value for name, value in quick.items() if name in vars(script.Args())}
        defaults["start_e"] = quick["end_e"]  # or most steps would skip the network
    default = script.Args(env_id=args.env_id, cuda=args.cuda, compile=args.compile, **defaults)
    typed = tyro.cli(script.Args, args=script_flags, default=default)
    for name in "env_id", "cuda", "compile", "learning_starts", "run_dir":
        require(getattr(typed, name) == getattr(default, name), f"{flag(name)} is the benchmark's to set")
    return checked(script, replace(typed, learning_starts=FILL_STEPS))
