"""Play an agent, and ask its counter about each state. The counter learns nothing from this."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import special
from tqdm import tqdm

import cts
from cleanrl_style.errors import CommandError
from cleanrl_style.playing import Player
from cleanrl_style.runs import load_kept


@dataclass
class Trace:
    title: str  # the task, and the step if the run has not finished
    table: pd.DataFrame  # a row for each step
    states: np.ndarray  # [steps, ...]: what the counter was shown
    q: np.ndarray  # [steps, A]
    policy: np.ndarray  # [steps, A]: softmax(β·Q)
    pixel_gains: np.ndarray | None  # [steps, size, size], if the counter is CTS
    actions: list[str]


def load_counter(player: Player, own: Any = None) -> Any:
    args, config, run_dir = player.args, player.config, player.run_dir
    if not (config.get("density") or (not player.atari and args.kappa > 0)):
        raise CommandError(f"{run_dir} counted no states: its β is the same in all of them")
    name = "density.pt.gz" if player.atari else "density.pt"
    if not (player.checkpoint or (run_dir / name).exists()):
        cause = "Runs of format 1 deleted theirs as they finished" if config["format_version"] == 1 else "It is lost"
        raise CommandError(f"{run_dir} has no counter, {name}. {cause}")
    if own is not None:
        counter = own
    elif player.atari and config["density"].startswith("CTS(size="):
        size, levels = (int(part.split("=")[1]) for part in config["density"].strip(")").split(","))
        counter = player.script.cts.CTS(size, levels)
    elif not (player.atari or config["density"]):
        space: Any = player.env.observation_space
        counter = player.script.make_counter(args, space, torch.zeros(1, *space.shape))
    else:
        raise CommandError(
            f"{run_dir} counted with {config['density']}. From Python, pass one to temperature(args, counter)"
        )
    counter.load_state_dict(player.checkpoint["density"] if player.checkpoint else load_kept(run_dir, config, name))
    return counter.to(player.device)


def trace(player: Player, counter: Any, length: int, epsilon: float, seed: int) -> Trace:
    rng = np.random.default_rng(seed)
    endless = ((game, step) for game in itertools.count(1) for step in player.play(epsilon, rng))
    rows, shown, values = [], [], []
    with player.env:
        for game, step in tqdm(itertools.islice(endless, length), total=length, unit="step", disable=None, leave=False):
            rows.append({"game": game, "action": step.action, "reward": step.reward, "life_lost": int(step.life_lost)})
            shown.append(step.obs[-1].copy() if player.atari else step.obs)
            values.append(step.q)
    states, q, table = np.stack(shown), np.stack(values), pd.DataFrame(rows)
    batches = player.tensor(states).split(64)
    table["pseudo_count"] = torch.cat([counter.pseudo_count(batch) for batch in batches]).detach().cpu().numpy()
    table["beta"] = player.args.beta_min + player.args.kappa * table["pseudo_count"]
    policy = special.softmax(table["beta"].to_numpy()[:, None] * q, axis=1)
    table["entropy"] = special.entr(policy).sum(1) / np.log(max(2, q.shape[1]))
    table["max_q"] = q.max(1)

    gains = None
    if isinstance(counter, cts.CTS):
        gains = torch.cat([counter.pixel_gains(batch).float() for batch in batches]).cpu().numpy()
    actions = player.env.get_wrapper_attr("get_action_meanings")() if player.atari else map(str, range(q.shape[1]))
    title = player.task if player.step is None else f"{player.task}, unfinished run at step {player.step:,}"
    table.insert(0, "trained_steps", player.step or player.args.total_timesteps)
    return Trace(title, table, states, q, policy, gains, list(actions))
