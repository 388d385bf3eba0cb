"""What it takes to give a stored agent of states_sql.py its task as it was in training."""

from typing import Any

import gymnasium as gym
import numpy as np

import states_sql

FLATTEN = "gymnasium.wrappers:FlattenObservation"
RELEASE_SETTINGS: dict[str, Any] = {"env_kwargs": "{}", "wrappers": (), "anneal_lr": False}


class ChannelsLast(gym.Wrapper):
    """Says that an image is [H, W, C], whatever its shape suggests."""

    channels_first = False


class ChannelsFirst(gym.Wrapper):
    """Says that an image is [C, H, W], whatever its shape suggests."""

    channels_first = True


def release_wrappers(space: gym.Space) -> tuple[str, ...]:
    """The wrappers under which states are read as in a run that stored none: any [H, W, C] an image, and no other."""
    shape, task = space.shape or (), gym.Env()
    task.observation_space = space
    if len(shape) > 3:
        return (FLATTEN,)
    is_image = len(shape) == 3 and min(shape[:2]) >= 3
    read_now = states_sql.read_states(task).observation_space.shape or ()
    if is_image:
        return () if read_now == shape else ("cleanrl_style.tasks:ChannelsLast",)
    return () if len(read_now) == 1 else (FLATTEN,)


def release_settings(env_id: str) -> dict[str, Any]:
    """The settings that a run of version 0.2 lacks, with the values that it used."""
    with states_sql.make_env(states_sql.Args(env_id=env_id, wrappers=(FLATTEN,))) as env:  # which takes any shape
        flatten = next(layer for layer in states_sql.layers(env) if isinstance(layer, gym.wrappers.FlattenObservation))
    return RELEASE_SETTINGS | {"wrappers": release_wrappers(flatten.env.observation_space)}


def freeze_statistics(env: gym.Env, statistics: list[dict[str, Any]]) -> None:
    """Give each normalising wrapper the `statistics` that a config holds for it, and stop it from changing them."""
    names = "obs_rms", "return_rms"
    running = [(layer, vars(layer)[name]) for layer in states_sql.layers(env) for name in names if name in vars(layer)]
    for (layer, moments), stored in zip(running, statistics):
        vars(moments).update({name: np.array(value) for name, value in stored.items()})
        layer.update_running_mean = False
