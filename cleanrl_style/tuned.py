"""Settings of states_sql.py that make its DQN a strong baseline. results/tuned_dqn has the tuning and the scores.

Each task names every one of DQN's settings, so that a later change of a default does not change it.
"""

from typing import Any

SHARED = {
    "anneal_lr": True,
    "gamma": 0.99,
    "learning_starts": 1_000,
    "train_frequency": 4,
    "start_e": 1.0,
}
OWN: dict[str, dict[str, Any]] = {
    "CartPole-v1": {
        "total_timesteps": 100_000,
        "learning_rate": 2e-3,
        "hidden_units": (120, 84),
        "buffer_size": 100_000,
        "batch_size": 64,
        "target_network_frequency": 250,
        "end_e": 0.05,
        "exploration_fraction": 0.2,
    },
    "Acrobot-v1": {
        "total_timesteps": 100_000,
        "learning_rate": 1e-3,
        "hidden_units": (120, 84),
        "buffer_size": 50_000,
        "batch_size": 128,
        "target_network_frequency": 250,
        "end_e": 0.01,
        "exploration_fraction": 0.12,
    },
    "MountainCar-v0": {
        "total_timesteps": 250_000,
        "learning_rate": 2e-3,
        "hidden_units": (120, 84),
        "buffer_size": 50_000,
        "batch_size": 64,
        "target_network_frequency": 500,
        "end_e": 0.01,
        "exploration_fraction": 0.05,
    },
    "LunarLander-v3": {
        "total_timesteps": 600_000,
        "learning_rate": 2e-3,
        "hidden_units": (128, 128),
        "buffer_size": 200_000,
        "batch_size": 128,
        "target_network_frequency": 250,
        "end_e": 0.05,
        "exploration_fraction": 0.2,
    },
    "FrozenLake8x8-v1": {
        "total_timesteps": 100_000,
        "learning_rate": 1e-3,
        "hidden_units": (64,),
        "buffer_size": 100_000,
        "batch_size": 64,
        "target_network_frequency": 250,
        "end_e": 0.1,
        "exploration_fraction": 0.5,
    },
}
TUNED = {env_id: SHARED | settings for env_id, settings in OWN.items()}
