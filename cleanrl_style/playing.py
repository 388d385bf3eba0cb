"""The episodes that a trained agent plays."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from cleanrl_style.agents import TrainedAgent


class Step(NamedTuple):
    obs: np.ndarray  # the state before the action
    q: np.ndarray  # [A]: its values
    action: int
    reward: float  # unclipped
    life_lost: bool
    terminated: bool
    next_value: float  # max Q of the state after an episode's last step, and 0 before that


def play(agent: TrainedAgent, epsilon: float, rng: np.random.Generator) -> Iterator[Step]:
    """One episode. The task is reset at once, and takes each step as it is asked for."""

    def steps(obs: np.ndarray) -> Iterator[Step]:
        ended = False
        while not ended:
            state = np.array(obs)
            q = agent.q(state)
            action = int(rng.integers(len(q))) if rng.random() < epsilon else agent.choose(state, q)
            obs, reward, terminated, truncated, info = agent.env.step(action)
            ended = terminated or truncated
            next_value = float(agent.q(obs).max()) if ended else 0.0
            yield Step(state, q, action, float(reward), info.get("life_lost", False), terminated, next_value)

    first_obs, _ = agent.env.reset(seed=int(rng.integers(agent.SEEDS)))
    return steps(first_obs)


def screens(agent: TrainedAgent, steps: Iterable[object]) -> Iterator[np.ndarray]:
    """The screen as it is now, and after each step."""
    yield agent.screen()
    for _ in steps:
        yield agent.screen()


def value_errors(episode: list[Step], gamma: float, trained_reward: Callable[[float], float]) -> np.ndarray:
    """Each step's Q(s, a), less the discounted return that followed.

    As in training, a lost life ends the return, and a cut episode bootstraps.
    """
    errors, future = np.empty(len(episode)), episode[-1].next_value
    for t, step in reversed(list(enumerate(episode))):
        future = trained_reward(step.reward) + (0 if step.terminated or step.life_lost else gamma * future)
        errors[t] = step.q[step.action] - future
    return errors
