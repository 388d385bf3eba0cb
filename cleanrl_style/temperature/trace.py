"""Play an agent, and ask its counter about each state. The counter learns nothing from this."""

import itertools
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy import special
from tqdm import tqdm

import cts
from cleanrl_style.agents import TrainedAgent, seeded
from cleanrl_style.playing import play


@dataclass
class Trace:
    title: str  # the task, and the step if the run has not finished
    table: pd.DataFrame  # a row for each step
    states: np.ndarray  # [steps, ...]: what the counter was shown
    q: np.ndarray  # [steps, A]
    policy: np.ndarray  # [steps, A]: softmax(β·Q)
    pixel_gains: np.ndarray | None  # [steps, size, size], if the counter is CTS
    actions: list[str]


def trace(agent: TrainedAgent, length: int, epsilon: float, seed: int) -> Trace:
    counter, rng = agent.counter, np.random.default_rng(seed)
    endless = ((game, step) for game in itertools.count(1) for step in play(agent, epsilon, rng))
    rows, shown, values = [], [], []
    with agent.env, seeded(seed):
        for game, step in tqdm(itertools.islice(endless, length), total=length, unit="step", disable=None, leave=False):
            rows.append({"game": game, "action": step.action, "reward": step.reward, "life_lost": int(step.life_lost)})
            shown.append(agent.counted(step.obs))
            values.append(step.q)
    states, q, table = np.stack(shown), np.stack(values), pd.DataFrame(rows)
    batches = agent.tensor(states).split(64)
    counts = torch.cat([counter.pseudo_count(batch) for batch in batches]).detach()
    table["pseudo_count"] = counts.cpu().numpy()
    table["beta"] = agent.inverse_temperature(counts).double().cpu().numpy()
    policy = special.softmax(table["beta"].to_numpy()[:, None] * q, axis=1)
    table["entropy"] = special.entr(policy).sum(1) / np.log(max(2, q.shape[1]))
    table["max_q"] = q.max(1)

    gains = None
    if isinstance(counter, cts.CTS):
        gains = torch.cat([counter.pixel_gains(batch).float() for batch in batches]).cpu().numpy()
    title = agent.task if agent.step is None else f"{agent.task}, unfinished run at step {agent.step:,}"
    table.insert(0, "trained_steps", agent.step or agent.args.total_timesteps)
    return Trace(title, table, states, q, policy, gains, agent.action_names())
