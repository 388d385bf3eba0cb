"""A task on which the maximum over noisy values should mislead most: `--env-id results.noisy_grid:NoisyGrid-v0`."""

import itertools
from typing import Any

import gymnasium as gym
import numpy as np

SIDE, SIGMA, TIME_LIMIT = 8, 4.0, 100
MOVES = [move for move in itertools.product((-1, 0, 1), repeat=2) if any(move)]


class NoisyGrid(gym.Env):
    """Walk a king from one corner of a chessboard to the opposite one. A move earns −1, plus Gaussian noise of σ = 4.

    The edges stop a move only in their own direction. Without the noise, an episode's return is minus its length.
    """

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Discrete(SIDE**2)
        self.action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.square = np.zeros(2, int)
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        self.square = (self.square + MOVES[action]).clip(0, SIDE - 1)
        state = int(self.square[0] * SIDE + self.square[1])
        return state, self.np_random.normal(-1, SIGMA), state == SIDE**2 - 1, False, {}


gym.register("NoisyGrid-v0", "results.noisy_grid:NoisyGrid", max_episode_steps=TIME_LIMIT)
