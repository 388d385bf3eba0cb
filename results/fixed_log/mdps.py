"""Random MDPs, logs of them, and the exact score of a policy. Arrays hold many MDPs, along their first axis."""

from typing import NamedTuple

import numpy as np

STATES, ACTIONS, GAMMA = 50, 4, 0.95
REWARD_SPREAD = 0.3  # of the mean rewards
UNEVEN = 1.5  # the σ of an uneven log's log-normal shares


class Model(NamedTuple):
    rewards: np.ndarray  # [M, S, A]
    moves: np.ndarray  # [M, S, A, S]: the chance of each next state

    def backup(self, values: np.ndarray) -> np.ndarray:
        """[M, S] → Q [M, S, A]."""
        return self.rewards + GAMMA * np.einsum("msat,mt->msa", self.moves, values)

    def values(self, policy: np.ndarray) -> np.ndarray:
        """The exact values [M, S] of a policy [M, S, A]."""
        moves = np.einsum("msa,msat->mst", policy, self.moves)
        rewards = (policy * self.rewards).sum(2, keepdims=True)
        return np.linalg.solve(np.eye(moves.shape[1]) - GAMMA * moves, rewards)[..., 0]

    def optimal_values(self) -> np.ndarray:
        """By policy iteration."""
        values = self.values(greedy(self.rewards))
        while not np.allclose(better := self.values(greedy(self.backup(values))), values, rtol=0, atol=1e-12):
            values = better
        return values

    def score(self, q: np.ndarray) -> np.ndarray:
        """[M]: the value of acting greedily on q, from the uniform policy's 0 to the optimum's 1."""
        uniform = self.values(np.full(q.shape, 1 / q.shape[2])).mean(1)
        return (self.values(greedy(q)).mean(1) - uniform) / (self.optimal_values().mean(1) - uniform)


class Log(NamedTuple):
    """All that a table can learn from a log's samples."""

    counts: np.ndarray  # [M, S, A, S]: the samples of each transition
    mean_rewards: np.ndarray  # [M, S, A]

    def model(self) -> Model:
        return Model(self.mean_rewards, self.counts / self.counts.sum(3, keepdims=True))


def greedy(q: np.ndarray) -> np.ndarray:
    return np.eye(q.shape[2])[q.argmax(2)]


def random_mdps(count: int, rng: np.random.Generator) -> Model:
    two_states = np.broadcast_to(np.arange(STATES) < 2, (count, STATES, ACTIONS, STATES))
    return Model(rng.normal(0, REWARD_SPREAD, (count, STATES, ACTIONS)), rng.permuted(two_states, axis=3) / 2)


def random_log(mdps: Model, samples: int, noise: float, even: bool, rng: np.random.Generator) -> Log:
    shares = rng.lognormal(0, 0 if even else UNEVEN, (len(mdps.rewards), STATES)).repeat(ACTIONS, axis=1)
    tries = 1 + rng.multinomial(samples - STATES * ACTIONS, shares / shares.sum(1, keepdims=True))
    tries = tries.reshape(mdps.rewards.shape)
    return Log(rng.multinomial(tries, mdps.moves), rng.normal(mdps.rewards, noise / np.sqrt(tries)))


def transitions(counts: np.ndarray, mean_rewards: np.ndarray, noise: float, rng: np.random.Generator) -> np.ndarray:
    """One MDP's log [S, A, S], [S, A] as states_sql.py's replay. Each reward is drawn given its action's mean."""
    states, actions, next_states = np.repeat(np.nonzero(counts), counts[counts > 0], axis=1)
    pairs, errors = states * ACTIONS + actions, rng.normal(0, noise, len(states))
    errors -= (np.bincount(pairs, errors) / np.bincount(pairs))[pairs]
    one_hot = np.eye(STATES, dtype=np.float32)
    columns = one_hot[states], actions, mean_rewards[states, actions] + errors, one_hot[next_states], 0 * actions
    names = "obs", "action", "reward", "next_obs", "terminal"
    return np.rec.fromarrays(columns, dtype=[(name, x.dtype, x.shape[1:]) for name, x in zip(names, columns)])
