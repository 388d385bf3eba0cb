"""Does a network learn to see the ball? An offline test of the pixels' scale, the first weights and Adam's ε.

A 1-step Rainbow agent makes 3,000 updates on 10,000 steps of random Breakout, with a target copy every 250. On 4,000
other steps, the mass that it puts on a return of 0 should then tell the steps that lose a life from the rest.

python -m results.defaults.probe probe.csv    # repeat it to go on
"""

from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import tyro
from scipy import stats
from tqdm import tqdm

from cleanrl_style.cli import run_command
from rainbow_atari import Agent, Args, Replay, make_env, set_up_torch

OLD: dict[str, Any] = {"pixel_scale": 1 / 255, "init": "torch", "adam_eps": 1.5e-4}
NEW: dict[str, Any] = {"pixel_scale": 1.0, "init": "glorot", "adam_eps": 1e-8}
SETTINGS = {"old": OLD, **{f"old but {name}": OLD | {name: NEW[name]} for name in NEW}, "new": NEW}
TRAINING_STEPS, TEST_STEPS, TARGET_UPDATES = 10_000, 4_000, 250


@cache
def random_play(seed: int) -> list[tuple]:
    """Steps of Breakout, as the arguments of `Replay.add`."""
    steps, rng = [], np.random.default_rng(seed)
    with make_env("Breakout") as env:
        obs = env.reset(seed=seed)[0]
        for action in rng.integers(4, size=TRAINING_STEPS + TEST_STEPS):
            next_obs, reward, terminated, truncated, info = env.step(action)
            steps.append((obs, action, min(float(reward), 1), next_obs, terminated or info["life_lost"], truncated))
            obs = env.reset()[0] if terminated or truncated else next_obs
    return steps


def train_offline(args: Args, steps: list[tuple], updates: int) -> Agent:
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    torch.manual_seed(args.seed)
    agent, rng = Agent(args, 4, device), np.random.default_rng(args.seed)
    replay = Replay(len(steps), 1, args.gamma, args.prioritized_replay_alpha, device)
    for step in steps:
        replay.add(*step)
    for update in range(1, updates + 1):
        agent.draw_noise()
        slots, batch = replay.sample(args.batch_size, args.prioritized_replay_beta, rng)
        replay.update_priorities(slots, agent.update(batch).errors.cpu().numpy())
        if update % TARGET_UPDATES == 0:
            agent.target.load_state_dict(agent.online.state_dict())
    return agent


def probe(args: Args, updates: int = 3_000) -> dict[str, float]:
    """The AUC for a lost life, where 0.5 is chance, and the mean Q before a reward less the mean Q elsewhere."""
    steps = random_play(args.seed)
    with ExitStack() as cleanup:
        set_up_torch(args, cleanup)
        agent = train_offline(args, steps[:TRAINING_STEPS], updates).eval()
    obs, _, rewards, _, life_lost, _ = map(np.array, zip(*steps[TRAINING_STEPS:]))
    with torch.no_grad():
        log_probs = torch.cat([agent.online(batch.to(agent.device)) for batch in torch.from_numpy(obs).split(250)])
    mass_on_zero = log_probs[:, :, args.n_atoms // 2].exp().mean(1).cpu().numpy()
    q = agent.online.q_values(log_probs).mean(1).cpu().numpy()
    pairs_in_order = stats.mannwhitneyu(mass_on_zero[life_lost], mass_on_zero[~life_lost]).statistic
    return {
        "auc": pairs_in_order / (life_lost.sum() * (~life_lost).sum()),
        "q_gap": q[rewards > 0].mean() - q[rewards == 0].mean(),
    }


def main(out: Path, /, seeds: tuple[int, ...] = (1, 2, 3, 4, 5)) -> None:
    """Probe each of the settings with the default network, and add the rows that a CSV file lacks."""
    done = pd.read_csv(out)[["setting", "seed"]].to_numpy().tolist() if out.exists() else []
    jobs = [[setting, seed] for seed in seeds for setting in SETTINGS if [setting, seed] not in done]
    for setting, seed in tqdm(jobs, disable=None):
        row = {"setting": setting, "seed": seed} | probe(Args(seed=seed, **SETTINGS[setting]))
        pd.DataFrame([row]).to_csv(out, mode="a", header=not out.exists(), index=False, float_format="%.4f")


if __name__ == "__main__":
    run_command(lambda: tyro.cli(main))
