"""The methods that `sweep` runs and `report` knows by name. Each is an algorithm, and the flags that make it."""

from typing import Any

Methods = dict[str, tuple[str, dict[str, Any]]]

THESIS_METHODS: Methods = {  # the columns of Table B.1
    "rainbow": ("rainbow", {}),
    "sql_beta_10": ("sql", {"beta": 10.0}),
    "sql_beta_100": ("sql", {"beta": 100.0}),
    "sql_beta_1000": ("sql", {"beta": 1000.0}),
    "sql_linear": ("sql", {"schedule": "linear"}),
    "states_sql": ("states_sql", {}),
}

DATA_EFFICIENT = {  # van Hasselt et al. (2019)
    "total_timesteps": 100_000,
    "learning_starts": 1_600,
    "train_frequency": 1,
    "target_network_frequency": 2_000,
    "n_step": 20,
    "learning_rate": 1e-4,
    "noise_std": 0.1,
    "channels": (32, 64),
    "kernels": (5, 5),
    "strides": (5, 5),
    "hidden_units": 256,
    "adam_eps": 1.5e-4,
    "pixel_scale": 1 / 255,  # the paper names none of these three; they are what we have checked against its scores
    "init": "torch",
    "fire": False,
}
QUICK = {  # about ten minutes on a CPU; results/quick has their tuning
    "total_timesteps": 190_000,
    "learning_starts": 4_000,
    "train_frequency": 8,
    "n_step": 3,
    "learning_rate": 1e-3,
    "gamma": 0.97,
    "pixel_scale": 0.03,
    "channels": (16, 32),
    "kernels": (4, 3),
    "strides": (4, 3),
    "hidden_units": 192,
    "n_atoms": 21,
    "v_min": -1.0,
    "v_max": 4.0,
    "double": False,
    "dueling": False,
    "noisy": False,
    "end_e": 0.001,
}
PRESETS: Methods = {
    "rainbow_data_efficient": ("rainbow", DATA_EFFICIENT),
    "rainbow_quick": ("rainbow", QUICK),
    "states_sql_quick": ("states_sql", QUICK | {"density_size": 21}),
}

SMALL = "states_sql_small"  # the algorithm of states_sql.py
SMALL_METHODS: Methods = {
    "dqn": (SMALL, {"kappa": 0.0, "beta_min": 1e9}),
    "dqn_fixed_beta": (SMALL, {"kappa": 0.0, "beta_min": 10.0}),
    "dqn_linear_beta": (SMALL, {"counter": "clock", "kappa": 1e-4}),
    "dqn_states": (SMALL, {}),
    "dqn_shuffled": (SMALL, {"shuffle_beta": True}),
}

METHODS = THESIS_METHODS | PRESETS | SMALL_METHODS
PER_STATE = "states_sql", "states_sql_quick", "dqn_states", "dqn_shuffled"  # the methods with a β for each state

COUNTING = {"counter", "hash_bits", "shuffle_beta"}
FIXED_FLAGS = {  # what would do nothing to a method, or make it another one
    "sql_beta_10": {"schedule", "kappa"},
    "sql_beta_100": {"schedule", "kappa"},
    "sql_beta_1000": {"schedule", "kappa"},
    "sql_linear": {"schedule", "beta"},
    "dqn": {"kappa", "beta_min", *COUNTING},
    "dqn_fixed_beta": {"kappa", *COUNTING},
    "dqn_linear_beta": COUNTING,
    "dqn_shuffled": {"shuffle_beta"},
}


def small_method(flags: dict[str, Any]) -> str:
    """The method that flags of states_sql.py amount to."""
    if flags["kappa"] == 0:
        return "dqn" if flags["beta_min"] >= 1e9 else "dqn_fixed_beta"
    if flags["counter"] == "clock":
        return "dqn_linear_beta"
    return "dqn_shuffled" if flags["shuffle_beta"] else "dqn_states"
