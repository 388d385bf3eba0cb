"""A user's tasks and wrapper, in a module of their own. The fixture `own_task` copies it."""

import gymnasium as gym
import numpy as np


class Corridor(gym.Env):
    """Six cells, with a reward at the right end. A state is the cell's number, or a picture in which it is lit."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    action_space = gym.spaces.Discrete(2)

    def __init__(self, prize=1.0, shape=(1,), random_start=False, render_mode=None):
        self.prize, self.random_start, self.render_mode = prize, random_start, render_mode
        self.observation_space = gym.spaces.Box(0, 255, tuple(shape), np.uint8)

    def state(self):
        state = np.zeros(self.observation_space.shape, np.uint8)
        state.flat[7 * self.cell % state.size] = 20 * (self.cell + 1)
        return state

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = np.random.randint(5) if self.random_start else 0
        return self.state(), {}

    def step(self, action):
        self.cell = max(0, self.cell + 2 * action - 1)
        return self.state(), self.prize * (self.cell == 5), self.cell == 5, False, {}

    def render(self):
        return np.full((32, 32, 3), 40 * self.cell, np.uint8)


class Coin(gym.Env):
    """One step, which pays 1 with a chance of 0.7."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 1, float(self.np_random.random() < 0.7), True, False, {}


class Tax(gym.RewardWrapper):
    def reward(self, reward):
        return reward - 0.25


gym.register("Corridor-v0", Corridor, max_episode_steps=20)
gym.register("Coin-v0", Coin)
