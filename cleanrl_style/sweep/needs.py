"""Estimates of the memory and disk that runs need."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

import cts
from cleanrl_style.runs import is_atari

FRAME_BYTES, ROW_BYTES = 84 * 84, 130  # for each transition in replay
TORCH_GIGABYTES = 0.6


class Gigabytes(NamedTuple):
    memory: float
    disk: float  # while it runs
    finished_disk: float


def gigabytes(script: ModuleType, args: Any) -> Gigabytes:
    """What one run needs."""
    if not is_atari(vars(args)):  # with MinAtar's largest states, of 1,000 numbers
        return Gigabytes(TORCH_GIGABYTES + 8_000 * min(args.buffer_size, args.total_timesteps) / 1e9, 0.1, 0.1)
    with torch.device("meta"):
        weights = 4 * sum(parameter.numel() for parameter in script.QNetwork(args, 18).parameters())
    capacity = min(args.buffer_size, args.total_timesteps)
    table = cts.CTS.table_bytes(args.density_size, args.density_levels) if hasattr(args, "density_size") else 0
    frames = capacity * FRAME_BYTES
    checkpoint = 4 * weights + table + capacity * ROW_BYTES  # two networks and Adam's two moments
    return Gigabytes(
        memory=(frames + checkpoint + weights) / 1e9 + TORCH_GIGABYTES,  # the last are the gradients
        disk=(frames + 2 * checkpoint) / 1e9,  # a save briefly holds two
        finished_disk=(weights + table / 10) / 1e9 + 0.001,  # the table is kept compressed
    )


def at_once(runs: Sequence[Gigabytes], workers: int) -> tuple[float, float]:
    """The most memory and disk that the runs can need with `workers` of them running."""
    memory, disk, finished_disk = (sorted(sizes, reverse=True) for sizes in zip(*runs))
    return sum(memory[:workers]), sum(disk[:workers]) + sum(finished_disk)
