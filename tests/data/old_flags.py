"""The flags and tasks of the runs in format_1.tar.xz and format_2.tar.xz."""

import shlex

import gymnasium as gym
import numpy as np
import torch

ATARI_FLAGS = shlex.split(
    """--channels 2 --kernels 12 --strides 12 --hidden-units 4 --n-atoms 11 --batch-size 4 --no-cuda
    --total-timesteps 260 --learning-starts 40 --checkpoint-frequency 60 --max-episode-frames 200"""
)
STOPPED = {  # replay has wrapped in the first two
    "states_sql": shlex.split("--buffer-size 90 --n-step 3 --density-size 4 --density-levels 2"),
    "sql": shlex.split("--buffer-size 30 --schedule linear --no-prioritized --no-distributional --no-noisy"),
    "rainbow": shlex.split("--env-id Seaquest --total-timesteps 130 --no-dueling"),
}
SWEEP = shlex.split("--games breakout --methods states_sql --seeds 1")
STATES = (torch.arange(3 * 4 * 84 * 84) ** 2 % 251).view(3, 4, 84, 84).byte()  # on which the Atari model gave its Q


class Pictures(gym.Env):
    """Ten steps of dim noise, in which action 1 pays."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, shape):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.integers(9, size=self.observation_space.shape, dtype=np.uint8), action, False, False, {}


SMALL_FLAGS = shlex.split("--total-timesteps 60 --learning-starts 20 --hidden-units 4 --batch-size 4")
SMALL_TASKS = {"vector": "CartPole-v1", "discrete": "FrozenLake-v1"}
for name, shape in {"image": (6, 6, 3), "channels_first": (3, 12, 12), "grey": (12, 12)}.items():
    gym.register(f"Old_{name}-v0", Pictures, max_episode_steps=10, kwargs={"shape": shape})
    SMALL_TASKS[name] = f"old_flags:Old_{name}-v0"
