"""How far back has a reward's value spread? Measure a run's network as it stands, and add the rows to its probe.csv.

Every network sees the same steps of random play. A state whose next reward came k steps later, in the same life, is
worth at least γᵏ: without sticky actions, the same actions would earn that reward again.

python -m results.probe runs/breakout/states_sql/seed_1
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import tyro

from cleanrl_style.cli import run_command
from cleanrl_style.runs import SCRIPTS, RunError, read_config
from rainbow_atari import load, save, to_pixels

STEPS = 10_000
DELAYS = 0, 5, 10, 15, 20, 25
NO_REWARD = -1  # the delay of a state whose life ended before another reward
REVERSED = -5  # stands for the states of delay 5 with their frames in reverse order, so that the ball seems to fall


def random_play(env: Any, steps: int) -> dict[int, list[torch.Tensor]]:
    """The states by the number of steps until their next reward. It is 0 where the very next action earned one."""
    states: dict[int, list[torch.Tensor]] = {}
    waiting: list[torch.Tensor] = []
    env.action_space.seed(1)
    obs = env.reset(seed=1)[0]
    for _ in range(steps):
        waiting.append(torch.from_numpy(obs))
        obs, reward, terminated, truncated, info = env.step(env.action_space.sample())
        if reward > 0 or terminated or truncated or info["life_lost"]:
            for delay, state in enumerate(reversed(waiting)):
                states.setdefault(delay if reward > 0 else NO_REWARD, []).append(state)
            waiting = []
        if terminated or truncated:
            obs = env.reset()[0]
    return states


@torch.no_grad()
def probe(run_dir: Path, /) -> None:
    """Add the median of max Q at each delay to the probe.csv of a run that has finished, or has a checkpoint."""
    config = read_config(run_dir)
    if config["algorithm"] not in SCRIPTS:
        raise RunError(f"{run_dir} was trained by {config['script']}, which is not one of the three Atari scripts")
    script = SCRIPTS[config["algorithm"]]
    args = replace(script.Args(**config["args"]), compile=False)
    with script.make_env(args.env_id, args.max_episode_frames) as env:
        agent = script.Agent(args, int(env.action_space.n), torch.device("cpu")).eval()
        if config["finished"]:
            step = args.total_timesteps
            agent.online.load_state_dict(load(run_dir / "model.pt"))
        else:
            step = (checkpoint := load(run_dir / "checkpoint.pt"))["step"]
            agent.load_state_dict(checkpoint["agent"])
        states = random_play(env, STEPS)
    states[REVERSED] = [state.flip(0) for state in states.get(-REVERSED, [])]
    rows = []
    for delay in (delay for delay in (*DELAYS, REVERSED, NO_REWARD) if states.get(delay)):
        batches = torch.stack(states[delay]).split(256)
        best = torch.cat([agent.online.q_values(agent.online(to_pixels(batch))).amax(1) for batch in batches])
        rows.append({"global_step": step, "delay": delay, "states": len(best), "max_q": best.quantile(0.5).item()})
    path = run_dir / "probe.csv"
    table = pd.concat([*([pd.read_csv(path)] if path.exists() else []), pd.DataFrame(rows)])
    text = table.drop_duplicates(["global_step", "delay"], keep="last").to_csv(index=False, float_format="%.4f")
    save(text, path)
    print(text, end="")


if __name__ == "__main__":
    run_command(lambda: tyro.cli(probe))
