"""Estimates of the memory and disk that runs need."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import torch

import cts

# A transition in Atari's replay, by its steps, on the one of the thesis's games that compresses worst. From four steps
# on, its two states share no frame. `benchmark --compression` measures it.
TRANSITION_BYTES = {1: 2_350, 2: 2_650, 3: 2_950, 4: 3_200}
ATARI_PROCESS_BYTES, GYM_PROCESS_BYTES = 0.45e9, 0.35e9  # Python, torch and the task
WEIGHT_COPIES = 5  # two networks, the gradients and Adam's two moments


class Gigabytes(NamedTuple):
    memory: float
    disk: float  # while it runs
    finished_disk: float


def weight_bytes(network: torch.nn.Module) -> int:
    return 4 * sum(parameter.numel() for parameter in network.parameters())


def atari_run(script: ModuleType, args: Any) -> Gigabytes:
    with torch.device("meta"):
        weights = weight_bytes(script.QNetwork(args, 18))
    table = cts.CTS.table_bytes(args.density_size, args.density_levels) if hasattr(args, "density_size") else 0
    replay = min(args.buffer_size, args.total_timesteps) * TRANSITION_BYTES[min(args.n_step, 4)]
    checkpoint = (WEIGHT_COPIES - 1) * weights + table + replay
    return Gigabytes(
        memory=(ATARI_PROCESS_BYTES + weights + 2 * checkpoint) / 1e9,  # a resume briefly holds the checkpoint twice
        disk=2 * checkpoint / 1e9,  # a save briefly holds the old one too
        finished_disk=(weights + table / 10) / 1e9 + 0.001,  # the table is kept compressed
    )


def gym_run(script: ModuleType, args: Any, env: gym.Env) -> Gigabytes:
    space: Any = env.observation_space
    with torch.device("meta"):
        weights = weight_bytes(script.QNetwork(args, space, gym.spaces.flatdim(env.action_space)))
    counter = script.make_counter(args, space, torch.zeros(1, *space.shape)).buffers() if args.kappa > 0 else []
    table = sum(buffer.nbytes for buffer in counter)
    state = 4 * gym.spaces.flatdim(space)  # as float32
    replay = min(args.buffer_size, args.total_timesteps) * (2 * state + 16)
    update = args.batch_size * state * 16 * 3  # the convolution's 16 channels, their ReLU and its gradient
    files = (weights + table) / 1e9 + 0.001
    return Gigabytes((GYM_PROCESS_BYTES + WEIGHT_COPIES * weights + table + replay + update) / 1e9, files, files)


def at_once(runs: Sequence[Gigabytes], workers: int) -> tuple[float, float]:
    """The most memory and disk that the runs can need with `workers` of them running."""
    memory, disk, finished_disk = (sorted(sizes, reverse=True) for sizes in zip(*runs))
    return sum(memory[:workers]), sum(disk[:workers]) + sum(finished_disk)
