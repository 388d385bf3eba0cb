"""A run's agent with its noise off, from its model or from its last checkpoint, and the games that it plays."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from cleanrl_style.errors import CommandError, errors_of
from cleanrl_style.files import read_tensors
from cleanrl_style.runs import (
    FORMAT_1_NOTE,
    RELEASED_CODE,
    SCRIPTS,
    code_hash,
    is_atari,
    load_kept,
    load_script,
    read_config,
    task_name,
)

SHIPPED_CODE = "623c18f1527f02a8ca9ae5ae79e1afb2202048bcaa7d252a0328d0cc012a5738"  # behind trained/breakout
PLAYS_AS_TODAY = RELEASED_CODE | {SHIPPED_CODE}  # earlier scripts with the network and the game of today's


class Step(NamedTuple):
    obs: np.ndarray  # the state before the action
    q: np.ndarray  # [A]: its values
    action: int
    reward: float  # unclipped
    life_lost: bool
    terminated: bool
    next_value: float  # max Q of the state after a game's last step, and 0 before that


class Player:
    """`changes` are flags that differ from the run's, such as its frame limit."""

    last_output: Tensor  # of an Atari agent's network

    def __init__(self, run_dir: Path, script: Path | None = None, cuda: bool = True, **changes: Any) -> None:
        self.run_dir, self.config = run_dir, read_config(run_dir)
        config = self.config
        if not (script or config["algorithm"] in SCRIPTS):
            raise CommandError(f"{run_dir} was trained by {config['script']}: name that file with --script")
        self.script = load_script(script) if script else SCRIPTS[config["algorithm"]]
        same_code = {code_hash(self.script)} | (PLAYS_AS_TODAY if self.script in SCRIPTS.values() else set())
        self.other_code = not set(config["script_hashes"][-1:]) <= same_code
        if self.other_code:
            advice = "If that changes the network or the game, name the file that trained it with --script"
            print(f"warning: other code trained this run. {advice}", file=sys.stderr)
        if config["format_version"] == 1:
            print(f"{FORMAT_1_NOTE}. This run is one, and plays as it was trained.")

        known = {name: value for name, value in config["args"].items() if hasattr(self.script.Args, name)}
        self.args, self.atari = replace(self.script.Args(**known), **changes), is_atari(config["args"])
        self.task = task_name(config["args"])
        self.device = torch.device("cuda" if cuda and self.atari and torch.cuda.is_available() else "cpu")
        with errors_of(self.script):
            self.env = self._make_env()
        self.checkpoint = None if config["finished"] else self._load_checkpoint()
        self.step: int | None = self.checkpoint["step"] if self.checkpoint else None  # None for the finished agent
        self.network = self._load_network()

    def _make_env(self) -> gym.Env:
        if not self.atari:
            return self.script.make_env(self.args)
        names = "max_episode_frames", "fire", "repeat_action_probability"  # a copy of a format-1 script has one of them
        options = {name: getattr(self.args, name) for name in names if hasattr(self.args, name)}
        return self.script.make_env(self.args.env_id, **options)

    def _load_checkpoint(self) -> dict[str, Any]:
        if not (self.run_dir / "checkpoint.pt").exists():
            raise CommandError(f"{self.run_dir} has not finished, and has no checkpoint")
        checkpoint = read_tensors(self.run_dir / "checkpoint.pt")
        if any(self.config["args"].get(name, value) != value for name, value in checkpoint.get("owner", {}).items()):
            raise CommandError(f"{self.run_dir / 'checkpoint.pt'} is from another run")
        total = self.args.total_timesteps
        print(f"This run has not finished. Its checkpoint is from step {checkpoint['step']:,} of {total:,}.")
        return checkpoint

    def _load_network(self) -> Any:
        n_actions = int(gym.spaces.flatdim(self.env.action_space))
        if self.atari:
            self.agent = self.script.Agent(replace(self.args, compile=False), n_actions, self.device).eval()
            network = self.agent.online
            network.register_forward_hook(lambda _network, _inputs, out: setattr(self, "last_output", out))
        else:
            network = self.script.QNetwork(self.args, self.env.observation_space, n_actions)
        if self.checkpoint:
            both = self.checkpoint["agent"].items()
            weights = {name.removeprefix("online."): value for name, value in both if name.startswith("online.")}
        else:
            weights = load_kept(self.run_dir, self.config, "model.pt")
        try:
            network.load_state_dict(weights)
        except (RuntimeError, TypeError) as error:
            raise CommandError(
                f"the weights in {self.run_dir} do not fit the network that config.json describes"
            ) from error
        return network.eval().requires_grad_(False)

    def tensor(self, obs: np.ndarray) -> Tensor:
        return torch.tensor(obs, dtype=None if self.atari else torch.float32, device=self.device)

    def act(self, obs: np.ndarray) -> tuple[int, np.ndarray]:
        """The action, and Q [A]. An Atari agent chooses by its script's own rule, which a copy may have changed."""
        if self.atari:
            action = self.agent.act(obs)
            return action, self.network.q_values(self.last_output)[0].cpu().numpy()
        q = self.network(self.tensor(obs[None]))[0].numpy()
        return int(q.argmax()), q

    def play(self, epsilon: float, rng: np.random.Generator) -> Iterator[Step]:
        """One whole game. While a step is yielded, `screen` shows what came of it."""
        obs, _ = self.env.reset(seed=int(rng.integers(2**63 if self.atari else 2**32)))
        ended = False
        while not ended:
            state = np.array(obs)
            action, q = self.act(state)
            if rng.random() < epsilon:
                action = int(rng.integers(len(q)))
            obs, reward, terminated, truncated, info = self.env.step(action)
            ended = terminated or truncated
            next_value = float(self.act(obs)[1].max()) if ended else 0.0
            yield Step(state, q, action, float(reward), info.get("life_lost", False), terminated, next_value)

    def screen(self) -> np.ndarray:
        """uint8 [H, W, 3]. Another task than Atari draws its own, and only once `enable_screen` has been called."""
        if self.atari:
            return self.env.get_wrapper_attr("ale").getScreenRGB().repeat(2, 0).repeat(2, 1)
        try:
            picture = np.asarray(self.env.render())
        except gym.error.DependencyNotInstalled as error:
            raise CommandError(f"--video: {error}") from error
        picture = (picture * 255).astype(np.uint8) if picture.dtype.kind == "f" else picture
        zoom = max(1, 320 // len(picture))
        return picture.repeat(zoom, 0).repeat(zoom, 1)

    def enable_screen(self) -> None:
        if self.atari:
            return
        if "rgb_array" not in self.env.metadata.get("render_modes", []):
            raise CommandError(f"--video: {self.task} has no rgb_array mode to draw itself in")
        self.env.close()
        self.env = self.script.make_env(self.args, render_mode="rgb_array")


def value_errors(game: list[Step], gamma: float, clip_rewards: bool) -> np.ndarray:
    """Each step's Q(s, a), less the discounted return that followed.

    As in training, a lost life ends the return, and a cut game bootstraps.
    """
    errors, future = np.empty(len(game)), game[-1].next_value
    for t, step in reversed(list(enumerate(game))):
        reward = np.clip(step.reward, -1, 1) if clip_rewards else step.reward
        future = reward + (0 if step.terminated or step.life_lost else gamma * future)
        errors[t] = step.q[step.action] - future
    return errors
