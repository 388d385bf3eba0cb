"""Measure the Atari scripts' real training loops: steps per second, memory, disk, and where the time goes.

python -m cleanrl_style.benchmark
python -m cleanrl_style.benchmark --quick    # at the settings of `make train`
python -m cleanrl_style.benchmark --agents rainbow -- --channels 32 64 64    # flags after -- reach the scripts
python -m cleanrl_style.benchmark --cuda --compile --copies 8    # what eight runs that share a GPU get done
python -m cleanrl_style.benchmark --replay --played-by trained/breakout    # a run at its end, with replay full
python -m cleanrl_style.benchmark --compression    # a transition's size on each of the thesis's games
"""

import sys

import tyro

from cleanrl_style.benchmark.flags import Args, check
from cleanrl_style.benchmark.loops import measure_loops
from cleanrl_style.benchmark.replay import measure_compression, measure_replay
from cleanrl_style.cli import run_command, split_flags


def main() -> None:
    own, script_flags = split_flags(sys.argv[1:])
    args = tyro.cli(Args, args=own)
    check(args, script_flags)
    if args.replay:
        measure_replay(args, script_flags)
    elif args.compression:
        measure_compression(args)
    else:
        measure_loops(args, script_flags)


if __name__ == "__main__":
    run_command(main)
