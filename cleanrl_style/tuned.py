"""Settings of states_sql.py that make its DQN a strong baseline. results/tuned_dqn has the tuning and the scores."""

from typing import Any

SHARED = {
    "anneal_lr": True,
    "learning_rate": 1e-3,
    "gamma": 0.99,
    "hidden_units": (120, 84),
    "buffer_size": 50_000,
    "batch_size": 128,
    "learning_starts": 1_000,
    "train_frequency": 4,
    "target_network_frequency": 250,
    "start_e": 1.0,
    "end_e": 0.1,
    "exploration_fraction": 0.12,
}
TUNED: dict[str, dict[str, Any]] = {
    "CartPole-v1": SHARED | {"total_timesteps": 100_000},
    "Acrobot-v1": SHARED | {"total_timesteps": 100_000},
    "MountainCar-v0": SHARED | {"total_timesteps": 120_000},
    "LunarLander-v3": SHARED | {"total_timesteps": 150_000, "hidden_units": (128, 128)},
    "FrozenLake8x8-v1": SHARED | {"total_timesteps": 100_000, "hidden_units": (64,)},
}
