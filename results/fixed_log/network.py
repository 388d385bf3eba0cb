"""The logs of tabular.py, learned by a copy of states_sql.py. It goes on where it stopped.

python -m results.fixed_log.network --logs even_1000    # writes network/even_1000.csv; start one for each core
"""

import contextlib
import io
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
import torch
import tyro

import states_sql
from cleanrl_style.cli import run_command
from cleanrl_style.errors import require
from cleanrl_style.files import write_text
from cleanrl_style.runs import load_script, script_path
from results.fixed_log import tabular
from results.fixed_log.mdps import ACTIONS, GAMMA, STATES, transitions

FOLDER = Path(__file__).with_name("network")
LOGS = dict(zip(("even_1000", "uneven_1000", "uneven_4000"), tabular.LOGS))
KAPPAS = np.logspace(-6, -1, 6)
GRIDS = {"Fixed β": np.logspace(-2, 2, 5), "StaTeS-SQL": KAPPAS, "Tuned shuffle": KAPPAS}
MDPS = {"tuning": 50, "test": tabular.MDPS}
SETTINGS = {
    "env_id": "results.fixed_log.network:Idle-v0",
    "total_timesteps": 2_001,
    "learning_starts": 1,
    "train_frequency": 1,
    "target_network_frequency": 25,
    "gamma": GAMMA,
}
EDITS = {  # they make the script learn from log.npy alone
    "np.zeros(args.buffer_size, list(fields.items()))": 'np.load("log.npy").astype(list(fields.items()))',
    "replay[(step - 1) % args.buffer_size] = (obs, action, reward, next_obs, terminated)": "",
    "min(step, args.buffer_size)": "len(replay)",
    'replay["obs"][:step]': 'replay["obs"]',
}


class Idle(gym.Env):
    """Gives the copy its spaces. The copy still acts, but learns nothing from that."""

    observation_space = gym.spaces.Discrete(STATES)
    action_space = gym.spaces.Discrete(ACTIONS)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        return 0, 0.0, False, False, {}


gym.register("Idle-v0", "results.fixed_log.network:Idle")


def load_copy(folder: Path) -> ModuleType:
    code = script_path(states_sql).read_text("utf-8")
    for old, new in EDITS.items():
        before, after = code.split(old)
        code = before + new + after
    write_text(folder / "from_a_log.py", code)
    return load_script(folder / "from_a_log.py")


def flags(method: str, constant: float) -> dict[str, Any]:
    if method in ("Maximum", "Fixed β"):
        return {"kappa": 0.0, "beta_min": min(constant, 1e9)}
    return {"kappa": constant, "shuffle_beta": method != "StaTeS-SQL"}


def learn(script: ModuleType, rows: np.ndarray, **settings: Any) -> np.ndarray:
    """The trained network's Q [S, A]."""
    args = script.Args(**SETTINGS | settings, run_dir="run")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stderr(io.StringIO()):
        np.save("log.npy", rows)
        weights = torch.load(script.train(args) / "model.pt")
    network = script.QNetwork(args, gym.spaces.Box(0, 1, (STATES,)), ACTIONS).requires_grad_(False)
    network.load_state_dict(weights)
    return network(torch.eye(STATES)).numpy()


def scores(script: ModuleType, name: str, stage: str, method: str, constant: float) -> np.ndarray:
    """On the first of the table's own MDPs and logs. An MDP's number seeds its rewards and its run."""
    mdps, log = tabular.draw(name, 1 if stage == "tuning" else 2, tabular.MDPS)
    q, noise = np.zeros(mdps.rewards.shape), tabular.LOGS[name][1]
    for mdp in range(MDPS[stage]):
        rows = transitions(log.counts[mdp], log.mean_rewards[mdp], noise, np.random.default_rng(mdp))
        q[mdp] = learn(script, rows, seed=mdp, **flags(method, constant))
    return mdps.score(q)[: MDPS[stage]]


def study(script: ModuleType, name: str, path: Path) -> None:
    """The file has a row for each run, and is saved after each method and constant."""

    def mean_score(stage: str, method: str, constant: float) -> float:
        kept = pd.read_csv(path) if path.exists() else pd.DataFrame(columns=["stage", "method", "constant", "score"])
        same = (kept["stage"] == stage) & (kept["method"] == method) & (kept["constant"] == float(f"{constant:g}"))
        if same.any():
            return kept["score"][same].mean()
        new = {"stage": stage, "method": method, "constant": constant}
        runs = pd.DataFrame(new | {"score": scores(script, name, stage, method, constant).round(4)})
        write_text(path, pd.concat([kept, runs] if len(kept) else [runs]).to_csv(float_format="%g", index=False))
        return runs["score"].mean()

    best = {"Maximum": np.inf}
    for method, grid in GRIDS.items():
        best[method] = grid[np.argmax([mean_score("tuning", method, constant) for constant in grid])]
    best["Shuffled"] = best["StaTeS-SQL"]
    for method in tabular.METHODS:
        mean_score("test", method, best[method])


def network_table(folder: Path) -> str:
    """Of the logs whose test has ended."""
    tests = {}
    for key, name in LOGS.items():
        if (path := folder / f"fixed_log/network/{key}.csv").exists():
            runs = pd.read_csv(path).query("stage == 'test'")
            tests[name] = pd.DataFrame({method: own["score"].to_numpy() for method, own in runs.groupby("method")})
    return tabular.leads_table({name: test for name, test in tests.items() if test.shape[1] == len(tabular.METHODS)})


def main(logs: tuple[str, ...] = tuple(LOGS), folder: Path = FOLDER) -> None:
    require(set(logs) <= LOGS.keys(), f"--logs must be among {', '.join(LOGS)}")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        script = load_copy(Path(name))
        for key in logs:
            study(script, LOGS[key], folder.absolute() / f"{key}.csv")


if __name__ == "__main__":
    run_command(lambda: tyro.cli(main))
