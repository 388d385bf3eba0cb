"""Soft Q-learning on Atari, with one β for all states: a constant, or κ·t at step t.

Q-learning bootstraps from max Q(s′), which trusts estimates that may be noise. Soft Q-learning bootstraps from
mellowmax(Q(s′), β), which runs from the mean of Q to its maximum as β grows. β shapes the target, and never the
acting. The rest is Rainbow with 1-step returns.

    python sql_atari.py --env-id Breakout --beta 10 --run-dir runs/breakout    # run it again to resume
    python sql_atari.py --schedule linear --kappa 0.01

An independent implementation of Dailin Hu's MSc thesis, StaTeS-SQL (UC Irvine, 2022), whose equation numbers it cites.
It needs: pip install torch gymnasium ale-py opencv-python-headless numpy tyro pydantic filelock tqdm wandb
"""

import copy
import csv
import difflib
import gzip
import hashlib
import io
import json
import math
import os
import re
import shlex
import signal
import sys
import time
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import ale_py
import cv2
import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor, nn
from tqdm import tqdm

ALGORITHM = "sql"
SCRIPT = Path(globals().get("__file__", "notebook"))

Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(ge=1e-10, le=1e20)]
NonNegative = Annotated[float, Field(ge=0, le=1e20)]
Steps = Annotated[int, Field(ge=1, lt=2**63)]
Size = Annotated[int, Field(ge=1, le=2**14)]


@dataclass
class Args:
    """Periods and lengths are in agent steps of four frames, unless a name says frames."""

    env_id: str = "BreakoutNoFrameskip-v4"  # the game: Breakout, bank_heist, or ALE/Breakout-v5 for sticky actions
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 1  # seeds the weights, the noise, replay and the emulator
    total_timesteps: Steps = 500_000  # the length of the run

    schedule: Literal["fixed", "linear"] = "fixed"  # how β depends on the step
    beta: Positive = 100.0  # with --schedule fixed: β
    kappa: Positive = 0.01  # with --schedule linear: κ, the growth of β with each step
    relative_entropy: bool = True  # shift atoms by (H − log|A|)/β; off, by H/β as the thesis prints it

    n_step: Steps = 1  # rewards summed before bootstrapping
    double: bool = True  # the online network chooses the next action, and the target network values it
    dueling: bool = True  # separate value and advantage streams
    noisy: bool = True  # explore with noisy layers; off, with ε-greedy
    prioritized: bool = True  # replay transitions by their error; off, uniformly
    distributional: bool = True  # learn a distribution of returns; off, its mean under squared loss

    learning_rate: Positive = 6.25e-5  # Adam's step size
    adam_eps: Positive = 1e-8  # Adam's ε; a weight whose gradients stay far below it hardly moves
    gamma: Share = 0.99  # the discount factor
    buffer_size: Steps = 1_000_000  # the most transitions that replay holds, at 7 kB each
    batch_size: Size = 32  # transitions in an update
    learning_starts: Annotated[int, Field(ge=0)] = 2_000  # steps played before the first update
    train_frequency: Steps = 4  # steps between updates, and between draws of the noise
    target_network_frequency: Steps = 500  # steps between copies to the target network
    pixel_scale: Positive = 1.0  # multiplies the pixels, which run from 0 to 255
    init: Literal["glorot", "torch"] = "glorot"  # the first weights: Glorot-uniform with zero biases, or torch's own
    channels: tuple[Size, ...] = (32, 32, 64)  # each convolution's output channels
    kernels: tuple[Size, ...] = (8, 4, 3)  # each convolution's kernel size
    strides: tuple[Size, ...] = (4, 2, 1)  # each convolution's stride
    hidden_units: Size = 512  # the width of each stream's hidden layer
    noise_std: NonNegative = 0.5  # noisy: σ₀, the initial scale of the noise
    n_atoms: Annotated[int, Field(ge=2, le=1024)] = 51  # distributional: the number of atoms
    v_min: Annotated[float, Field(ge=-1e20)] = -10.0  # distributional: the lowest atom
    v_max: Annotated[float, Field(le=1e20)] = 10.0  # distributional: the highest atom
    prioritized_replay_alpha: Share = 0.5  # prioritized: the priority exponent
    prioritized_replay_beta: Share = 0.4  # prioritized: the first importance exponent, which grows to 1
    noisy_epsilon: bool = False  # noisy: explore with ε-greedy as well
    start_e: Share = 1.0  # ε-greedy: the first ε
    end_e: Share = 0.01  # ε-greedy: the last ε
    exploration_fraction: Share = 0.1  # ε-greedy: the share of the run over which ε falls
    repeat_action_probability: Share | None = None  # sticky actions; by default 0.25 for a v0 or v5 id, and else 0
    fire: bool = True  # press FIRE for the agent at a game's start and after a lost life, in games that have it
    max_episode_frames: Annotated[int, Field(gt=30, lt=2**31)] = 108_000  # a game is cut after this many frames

    run_dir: str | Path | None = None  # where the run's files go, or the run to continue; by default a new one in runs/
    checkpoint_frequency: Steps = 25_000  # save, and reseed, at the first game end after each such interval
    mix_code: bool = False  # continue a run, or accept it as finished, though another version of this file made it
    exp_name: str = SCRIPT.stem  # part of the run's name
    cuda: bool = True  # use a GPU if there is one
    compile: bool = False  # put acting and the loss through torch.compile, on a GPU with CUDA graphs
    torch_deterministic: bool = True  # keep cuDNN to its deterministic algorithms
    track: bool = False  # log to Weights & Biases too
    wandb_project_name: str = os.environ.get("WANDB_PROJECT", "states-sql")  # with --track: the W&B project
    wandb_entity: str | None = None  # with --track: the W&B team


# ---- The method. Shapes: B batch, A actions, N atoms. ----


def inverse_temperature(step: int, schedule: str, beta: float, kappa: float) -> float:
    """β for every state, at an agent step counted from 1."""
    return beta if schedule == "fixed" else kappa * step


def mellowmax(q: Tensor, beta: Tensor) -> Tensor:
    """log(mean exp(β·q))/β (2.4), in a form that stays accurate at any β, as logsumexp does not. [B, A], [B] → [B]."""
    best = q.amax(1)
    gaps = beta[:, None] * (q - best[:, None]).double()  # float64, as torch.compile turns a CPU's expm1 into exp − 1
    return best + (gaps.expm1().mean(1).log1p() / beta).to(q.dtype)


def soft_policy(q: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """π = softmax(β·q) [B, A], and its entropy H [B]."""
    policy = (beta[:, None] * (q - q.amax(1, keepdim=True))).softmax(1)
    return policy, -policy.xlogy(policy).sum(1)


def soft_target(
    choosing_q: Tensor,  # [B, A]: Q(s′) of the network that chooses the next action
    target_values: Tensor,  # the target network at s′: probabilities [B, A, N] on `support`, or Q [B, A] without one
    rewards: Tensor,  # [B]: R
    discounts: Tensor,  # [B]: d, which is 0 where the bootstrap ends
    support: Tensor | None,  # [N]: the atoms z
    beta: Tensor,  # [B]
    relative_entropy: bool = True,
) -> Tensor:
    """R + d·mellowmax(Q(s′), β), as a value [B] or as probabilities [B, N] (Chapter 6).

    Mellowmax is the mean of Q under π, plus a shift of (H − log|A|)/β. Written so, it carries over to double
    Q-learning, where one network gives π and the other the values, and to a distribution, whose atoms all shift.
    """
    policy, entropy = soft_policy(choosing_q, beta)
    shift = mellowmax(choosing_q, beta) - (policy * choosing_q).sum(1)  # accurate at small β, as H − log|A| is not
    if not relative_entropy:
        shift = entropy / beta  # as the thesis prints it
    if support is None:
        mean_q = torch.einsum("ba,ba->b", policy, target_values)
        return rewards + discounts * (mean_q + shift)
    mixture = torch.einsum("ba,ban->bn", policy, target_values)
    return project(rewards[:, None] + discounts[:, None] * (support + shift[:, None]), mixture, support)


def project(atoms: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """Share each atom's mass between the two nearest points of an evenly spaced support. [B, N], [B, N] → [B, N]."""
    last = len(support) - 1
    position = ((atoms - support[0]) / (support[-1] - support[0]) * last).clamp(0, last)  # in units of the spacing
    distance = (position[:, :, None] - torch.arange(last + 1, device=atoms.device)).abs()  # [B, from, to]
    return (probs[:, :, None] * (1 - distance).clamp(min=0)).sum(1)


def temperature_metrics(next_q: Tensor, beta: Tensor) -> dict[str, Tensor]:
    """The batch's β, and how soft it makes the target: an entropy of 1 is the mean of Q, and 0 its maximum."""
    _, entropy = soft_policy(next_q, beta)
    metrics = {f"temperature/beta_p{percent}": beta.quantile(percent / 100) for percent in (10, 50, 90)}
    return metrics | {"temperature/entropy": entropy.mean() / math.log(next_q.shape[1])}


# ---- The environment ----

SIDE, STACK, FRAME_SKIP, MAX_NOOPS = 84, 4, 4, 30


class AtariStack(gym.Wrapper):
    """The preprocessing of Mnih et al. (2015). A state is the last four frames, as uint8 [4, 84, 84].

    An episode is a whole game. A lost life only sets info["life_lost"]: the game and its frame stack go on. Unlike
    gymnasium's AtariPreprocessing, a game's last step returns its own frame, from which a cut game bootstraps.
    With `fire`, the serve is part of `reset` and of a step that loses a life. Its reward goes to the adjoining step.
    """

    def __init__(self, env: gym.Env, fire: bool) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 255, (STACK, SIDE, SIDE), np.uint8)
        self.ale = env.get_wrapper_attr("ale")
        actions = env.get_wrapper_attr("get_action_meanings")()
        self.serve = actions.index("FIRE") if fire and "FIRE" in actions else None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        _, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(1, MAX_NOOPS + 1)):
            self.ale.act(ale_py.Action.NOOP)
        self.previous = self.screen = self.ale.getScreenGrayscale()
        self.reward = 0.0  # earned, and not yet returned by a step
        if self.serve is not None:
            self._hold(self.serve)
        self.stack = np.stack([self._frame()] * STACK)
        return self.stack, info

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        lives = self.ale.lives()
        terminated, truncated, info = self._hold(action)
        life_lost = self.ale.lives() < lives
        if life_lost and self.serve is not None and not (terminated or truncated):
            terminated, truncated, info = self._hold(self.serve)
        self.stack = np.concatenate([self.stack[1:], self._frame()[None]])
        reward, self.reward = self.reward, 0.0
        return self.stack, reward, terminated, truncated, info | {"life_lost": life_lost}

    def _hold(self, action: int) -> tuple[bool, bool, dict]:
        """Hold an action for four frames, or until the game ends."""
        for _ in range(FRAME_SKIP):
            self.previous = self.screen
            self.screen, reward, terminated, truncated, info = self.env.step(action)
            self.reward += float(reward)
            if terminated or truncated:
                break
        return terminated, truncated, info

    def _frame(self) -> np.ndarray:
        steady = np.maximum(self.previous, self.screen)  # some sprites are drawn only on every other frame
        return cv2.resize(steady, (SIDE, SIDE), interpolation=cv2.INTER_AREA)


def has_sticky_actions(env_id: str) -> bool:
    """As in gymnasium, v0 and v5 ids have them, and ALE/Breakout is v5. The thesis's v4 and a bare name do not."""
    typed = env_id.strip().lower()
    return typed.endswith(("v0", "v5")) or (typed.startswith("ale") and not typed.endswith("v4"))


def make_env(
    env_id: str, max_episode_frames: int = 108_000, fire: bool = True, repeat_action_probability: float | None = None
) -> gym.Env:
    if repeat_action_probability is None:
        repeat_action_probability = 0.25 if has_sticky_actions(env_id) else 0.0
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gym.make(
        f"ALE/{find_game(env_id)}-v5",
        frameskip=1,  # AtariStack skips the frames
        repeat_action_probability=repeat_action_probability,
        max_num_frames_per_episode=max_episode_frames,
        obs_type="grayscale",
    )
    return gym.wrappers.RecordEpisodeStatistics(AtariStack(env.unwrapped, fire))  # whole games, unclipped


# ---- The network ----


class NoisyLinear(nn.Linear):
    """A layer with weights μ + σ·f(ε_out)·f(ε_in)ᵀ (Fortunato et al., 2017). In eval mode it has no noise."""

    noise_in: Tensor
    noise_out: Tensor

    def __init__(self, inputs: int, outputs: int, noise_std: float) -> None:
        super().__init__(inputs, outputs)  # μ
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), noise_std / math.sqrt(inputs)))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), noise_std / math.sqrt(inputs)))
        self.register_buffer("noise_in", torch.zeros(inputs))
        self.register_buffer("noise_out", torch.zeros(outputs))

    def draw_noise(self) -> None:
        for noise in self.noise_in, self.noise_out:
            normal = torch.randn_like(noise)
            noise.copy_(normal.sign() * normal.abs().sqrt())  # f(ε)

    def forward(self, x: Tensor) -> Tensor:
        # The noise scales the activations, so no noisy matrix is built. On a CPU, W·xᵀ is twice as fast as x·Wᵀ.
        mean = (self.weight @ x.T).T + self.bias
        if not self.training:
            return mean
        spread = (self.weight_sigma @ (x * self.noise_in).T).T + self.bias_sigma
        return mean.addcmul(spread, self.noise_out)  # mean + spread·f(ε_out)


class QNetwork(nn.Module):
    """uint8 states [B, 4, 84, 84] → log-probabilities [B, A, N] on `support`, or Q [B, A] if that is None."""

    support: Tensor | None

    def __init__(self, args: Args, n_actions: int) -> None:
        super().__init__()
        self.pixel_scale = args.pixel_scale
        self.torso = nn.Sequential()
        for inputs, outputs, kernel, stride in zip((STACK, *args.channels), args.channels, args.kernels, args.strides):
            self.torso.extend([nn.Conv2d(inputs, outputs, kernel, stride), nn.ReLU(inplace=True)])
        features = self.torso(torch.zeros(1, STACK, SIDE, SIDE)).numel()
        self.torso.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.n_atoms = args.n_atoms if args.distributional else 1

        def linear(inputs: int, outputs: int) -> nn.Linear:
            return NoisyLinear(inputs, outputs, args.noise_std) if args.noisy else nn.Linear(inputs, outputs)

        def stream(outputs: int) -> nn.Sequential:
            return nn.Sequential(linear(features, args.hidden_units), nn.ReLU(), linear(args.hidden_units, outputs))

        self.advantage = stream(n_actions * self.n_atoms)
        self.value = stream(self.n_atoms) if args.dueling else None
        support = torch.linspace(args.v_min, args.v_max, args.n_atoms)
        self.register_buffer("support", support if args.distributional else None)
        for layer in self.modules():
            if args.init == "glorot" and isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, obs: Tensor) -> Tensor:
        pixels = obs.to(torch.float32, memory_format=torch.channels_last, copy=True)  # the fastest layout
        if self.pixel_scale != 1:
            pixels *= self.pixel_scale
        features = self.torso(pixels).permute(0, 2, 3, 1).flatten(1)  # in memory order, so without a copy
        out = self.advantage(features).unflatten(1, (-1, self.n_atoms))  # [B, A, N]
        if self.value is not None:
            out = self.value(features)[:, None] + out - out.mean(1, keepdim=True)
        return out.squeeze(2) if self.support is None else out.log_softmax(2)

    def q_values(self, out: Tensor) -> Tensor:
        """Q = Σ z·p, from what `forward` returned."""
        return out if self.support is None else (out.exp() * self.support).sum(-1)


# ---- Replay ----


class Batch(NamedTuple):
    obs: Tensor  # [B, 4, 84, 84]: s
    actions: Tensor  # [B]
    rewards: Tensor  # [B]: R, the discounted sum of k ≤ n rewards
    discounts: Tensor  # [B]: γᵏ, or 0 after a lost life or game over
    next_obs: Tensor  # [B, 4, 84, 84]: s′, k steps after s
    weights: Tensor  # [B]: importance weights


class Replay:
    """Prioritised n-step replay that stores each frame once. With alpha = 0 it samples uniformly.

    Step t puts its transition in a ring of rows, and the newest frame of its state in a ring of frames. A row can be
    sampled once its k rewards are in. A game's last frame is kept apart, as the next game's first takes its place in
    the ring. Priorities form a sum tree of two levels: blocks of slots, and the blocks' sums.
    """

    BLOCK = 256
    ARRAYS = "rows", "priorities", "block_sums"
    ROW = np.dtype(
        [(name, np.int64) for name in ("game_start", "step", "next_step", "action")]
        + [("reward", np.float64), ("discount", np.float64), ("ends_game", np.bool_)]
    )

    def __init__(self, capacity: int, n_step: int, gamma: float, alpha: float, device: torch.device) -> None:
        self.capacity, self.n_step, self.gamma, self.alpha, self.device = capacity, n_step, gamma, alpha, device
        print(f"Replay takes {capacity * SIDE**2 / 1e9:.1f} GB of memory, which --buffer-size limits", flush=True)
        self.frames = np.full((capacity + STACK, SIDE, SIDE), 0, np.uint8)  # unlike np.zeros, this claims it at once
        self.rows = np.zeros(capacity, self.ROW)
        self.last_frames: dict[int, Tensor] = {}  # by the step that they follow
        self.priorities = np.zeros((math.ceil(capacity / self.BLOCK), self.BLOCK))
        self.block_sums = np.zeros(len(self.priorities))
        self.max_priority = 1.0
        self.steps = self.game_start = self.ready = 0  # the rows from `ready` on still lack rewards
        self.saved_frames: dict[int, int] = {}  # each file's first step, and its end
        self.checksums: dict[int, int] = {}

    def add(
        self, obs: np.ndarray, action: int, reward: float, next_obs: np.ndarray, terminal: bool, ends_game: bool
    ) -> None:
        """Store the next step. `terminal` ends the bootstrap, and `ends_game` the frame stack."""
        t = self.steps
        self.steps += 1
        self.frames[t % len(self.frames)] = obs[-1]
        self.frames[(t + 1) % len(self.frames)] = next_obs[-1]
        self.rows[t % self.capacity] = (self.game_start, t, t, action, 0.0, 1.0, False)
        self.last_frames.pop(self.steps - self.capacity, None)
        if ends_game:
            self.last_frames[self.steps] = torch.tensor(next_obs[-1])
            self.game_start = self.steps

        slots = np.arange(self.ready, self.steps) % self.capacity  # the rows that this reward belongs to (6.1)
        self.rows["reward"][slots] += self.rows["discount"][slots] * reward
        self.rows["discount"][slots] *= 0.0 if terminal else self.gamma
        self.rows["next_step"][slots] = self.steps
        self.rows["ends_game"][slots] = ends_game
        if terminal or ends_game:
            self.ready = self.steps
        elif len(slots) == self.n_step:
            self.ready += 1
        is_ready = self.rows["step"][slots] < self.ready
        self._store_priorities(slots, np.where(is_ready, self.max_priority**self.alpha, 0.0))

    def sample(self, batch_size: int, importance: float, rng: np.random.Generator) -> tuple[np.ndarray, Batch]:
        """Draw slots in proportion to their priorities: first a block, then a slot in it. Neither can be empty."""
        cumulative = self.block_sums.cumsum()
        blocks = cumulative.searchsorted(rng.random(batch_size) * cumulative[-1], side="right")
        cumulative = self.priorities[blocks].cumsum(1)
        slots = blocks * self.BLOCK + (cumulative <= rng.random((batch_size, 1)) * cumulative[:, -1:]).sum(1)
        priorities = self.priorities.flat[slots]
        weights = (priorities / priorities.min()) ** -importance  # (N·P)^−importance, over the batch's largest

        rows = self.rows[slots]
        obs = self._states(rows["step"], rows["game_start"])
        next_obs = self._states(rows["next_step"], rows["game_start"])
        for i in np.flatnonzero(rows["ends_game"]):
            next_obs[i, -1] = self.last_frames[rows["next_step"][i]]
        rewards, discounts, weights = (x.astype(np.float32) for x in (rows["reward"], rows["discount"], weights))
        arrays = obs, rows["action"].copy(), rewards, discounts, next_obs, weights
        return slots, Batch(*(torch.from_numpy(x).to(self.device, non_blocking=True) for x in arrays))

    def update_priorities(self, slots: np.ndarray, errors: np.ndarray) -> None:
        errors = errors.astype(np.float64).clip(min=1e-6)
        self.max_priority = max(self.max_priority, float(errors.max()))
        self._store_priorities(slots, errors**self.alpha)

    def _store_priorities(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self.priorities.flat[slots] = priorities
        blocks = slots // self.BLOCK
        self.block_sums[blocks] = self.priorities[blocks].sum(1)  # summed afresh, so that no rounding builds up

    def _states(self, steps: np.ndarray, game_starts: np.ndarray) -> np.ndarray:
        """[B, 4, 84, 84], channels-last in memory as the network wants it. A game's first frame pads its start."""
        stacked = np.maximum(steps + np.arange(1 - STACK, 1)[:, None], game_starts)  # [4, B]
        planes = self.frames[stacked % len(self.frames)].reshape(STACK, len(steps), -1)
        interleaved = cv2.merge(list(planes))  # as np.stack(planes, -1), and ten times as fast
        return interleaved.reshape(-1, SIDE, SIDE, STACK).transpose(0, 3, 1, 2)

    def save(self, folder: Path) -> dict[str, Any]:
        """Between games, write the frames that are new. Returns the rest of the state, and the files that it needs."""
        oldest = self.steps - len(self.frames)
        for first in range(max(0, oldest, *self.saved_frames.values()), self.steps, 10_000):
            self.saved_frames[first] = min(first + 10_000, self.steps)
            frames = self.frames[np.arange(first, self.saved_frames[first]) % len(self.frames)]
            self.checksums[first] = zlib.crc32(frames.data)
            save(torch.from_numpy(frames), folder / f"checkpoint.{first}.frames")
        self.saved_frames = {first: end for first, end in self.saved_frames.items() if end > oldest}
        return {
            "files": [f"checkpoint.{first}.frames" for first in self.saved_frames],
            "frames": self.saved_frames,
            "arrays": {name: torch.from_numpy(getattr(self, name).view(np.uint8)) for name in self.ARRAYS},
            "replay": {"last_frames": self.last_frames, "max_priority": self.max_priority, "checksums": self.checksums},
        }

    def restore(self, folder: Path, state: dict[str, Any]) -> None:
        self.steps = self.game_start = self.ready = state["step"]
        self.saved_frames = state["frames"]
        vars(self).update(state["replay"])
        for name in self.ARRAYS:
            getattr(self, name).view(np.uint8)[:] = state["arrays"][name].numpy()
        for first, end in self.saved_frames.items():
            path = folder / f"checkpoint.{first}.frames"
            frames = load(path).numpy()
            if len(frames) != end - first or self.checksums.get(first) not in (None, zlib.crc32(frames.data)):
                raise RunError(f"{path} is from another run. Nothing was changed")
            self.frames[np.arange(first, end) % len(self.frames)] = frames


# ---- The agent and its training loop ----


class Update(NamedTuple):
    loss: Tensor  # the mean of the samples' losses, under their importance weights
    errors: Tensor  # [B]: each sample's unweighted error, which becomes its priority
    q: Tensor  # [B]: Q(s, a)
    choosing_q: Tensor  # [B, A]: the Q(s′) that chose the next action


class Agent(nn.Module):
    def __init__(self, args: Args, n_actions: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.device = args, device
        self.online = QNetwork(args, n_actions).to(device)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.online.parameters(), args.learning_rate, eps=args.adam_eps, fused=True)
        self.noisy_layers = [layer for layer in self.modules() if isinstance(layer, NoisyLinear)]

    def draw_noise(self) -> None:
        for layer in self.noisy_layers:  # of both networks
            layer.draw_noise()

    def policy(self, obs: Tensor) -> Tensor:
        return self.online.q_values(self.online(obs)).argmax(1)

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> int:
        return int(self.policy(torch.from_numpy(obs[None]).to(self.device, non_blocking=True)))  # waits for the device

    def loss(self, batch: Batch, beta: Tensor) -> Update:
        args, support = self.args, self.online.support
        with torch.no_grad():
            target_out = self.target(batch.next_obs)
            target_values = target_out if support is None else target_out.exp()
            choosing_out = self.online(batch.next_obs) if args.double else target_out  # double Q-learning
            choosing_q = self.online.q_values(choosing_out)
            target = soft_target(
                choosing_q, target_values, batch.rewards, batch.discounts, support, beta, args.relative_entropy
            )
        taken = self.online(batch.obs)[torch.arange(len(target), device=self.device), batch.actions]
        if support is None:
            losses = (target - taken) ** 2
            errors = (target - taken).abs()
        else:
            losses = errors = F.kl_div(taken, target, reduction="none").sum(1)
        loss = (batch.weights * losses).mean()
        return Update(loss, errors.detach(), self.online.q_values(taken.detach()), choosing_q)

    def update(self, batch: Batch, beta: Tensor) -> Update:
        result = self.loss(batch, beta)
        result.loss.backward()
        parameters = self.optimizer.param_groups[0]["params"]
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        if norm.is_cuda or norm > 10:  # a GPU always clips, as it would have to wait to learn the norm
            nn.utils.clip_grads_with_norm_(parameters, 10, norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return result._replace(loss=result.loss.detach())


def reseed(env: gym.Env, rng: np.random.Generator) -> np.ndarray:
    """Start a game with torch and the emulator seeded from `rng`, the only generator that a checkpoint saves."""
    torch.manual_seed(int(rng.integers(2**63)))
    obs, _ = env.reset(seed=int(rng.integers(2**63)))
    return obs


def train(args: Args) -> Path:
    """Train, or continue the run in `args.run_dir`, and return that directory."""
    args = checked(with_stored_defaults(args))
    env = make_env(args.env_id, args.max_episode_frames, args.fire, args.repeat_action_probability)
    with Run(args) as run, env:
        torch.set_flush_denormal(True)  # or Adam's moments for dead units decay to denormals, which a CPU is slow on
        torch.backends.cudnn.deterministic = args.torch_deterministic
        torch.manual_seed(args.seed)
        rng = np.random.default_rng(args.seed)
        device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")

        n_actions = int(gym.spaces.flatdim(env.action_space))
        agent = Agent(args, n_actions, device)
        agent.draw_noise()
        alpha = args.prioritized_replay_alpha if args.prioritized else 0.0
        replay = Replay(min(args.buffer_size, args.total_timesteps), args.n_step, args.gamma, alpha, device)
        parts: dict[str, Any] = {"agent": agent, "optimizer": agent.optimizer}  # a checkpoint saves their state_dicts
        if not run.begin(rng, replay, parts):
            return run.dir  # it had finished already
        speed_up(agent)

        obs = reseed(env, rng)
        for step in run.steps():  # from 1, or from the checkpoint
            progress = step / args.total_timesteps
            epsilon = np.interp(progress, [0, args.exploration_fraction], [args.start_e, args.end_e])
            explore = (args.noisy_epsilon or not args.noisy) and rng.random() < epsilon
            action = int(rng.integers(n_actions)) if explore else agent.act(obs)
            next_obs, reward, terminated, truncated, info = env.step(action)
            clipped_reward = min(max(float(reward), -1), 1)
            terminal = terminated or info["life_lost"]  # a cut game is not terminal, and bootstraps
            ends_game = terminated or truncated
            replay.add(obs, action, clipped_reward, next_obs, terminal, ends_game)
            obs = next_obs

            if step % args.train_frequency == 0:
                agent.draw_noise()  # for this update, and for acting until the next
            if step % args.train_frequency == 0 and step > args.learning_starts:
                importance = args.prioritized_replay_beta + progress * (1 - args.prioritized_replay_beta)
                slots, batch = replay.sample(args.batch_size, importance, rng)
                shared_beta = inverse_temperature(step, args.schedule, args.beta, args.kappa)
                beta = torch.full((args.batch_size,), shared_beta, dtype=torch.float32, device=device)
                update = agent.update(batch, beta)
                errors = update.errors.cpu().numpy()  # waits for the device
                if not errors.max() < 1e19:  # nan fails too, and float32 cannot square more than this
                    raise RunError(f"the loss is not finite at step {step}. Try a lower --learning-rate")
                replay.update_priorities(slots, errors)
                if run.wants_metrics(step):
                    metrics = {"losses/td_loss": update.loss, "losses/q_values": update.q.mean()}
                    metrics |= temperature_metrics(update.choosing_q, beta)
                    run.log_metrics(step, metrics)  # waits for the device, once in 100 steps
            if step % args.target_network_frequency == 0:
                agent.target.load_state_dict(agent.online.state_dict())

            if ends_game:
                run.log_game(step, info["episode"]["r"], info["episode"]["l"], cut=not terminated)
                if step // args.checkpoint_frequency > run.saved_step // args.checkpoint_frequency:
                    run.save_checkpoint(step)
                    obs = reseed(env, rng)  # as a resume from this checkpoint does
                else:
                    obs, _ = env.reset()
        run.finish(agent.online)
    return run.dir


# ==== Nothing below changes what is learned: checks, speed, the run's files and resuming. Skip it freely. ====

SOURCES = [SCRIPT]
CODE = "".join(file.read_text("utf-8-sig") for file in SOURCES) if SCRIPT.is_file() else str(time.time())  # a notebook
NOT_SETTINGS = {
    "run_dir",
    "mix_code",
    "exp_name",
    "cuda",
    "compile",
    "torch_deterministic",
}  # a resume may change these
NOT_SETTINGS |= {"track", "wandb_project_name", "wandb_entity"}
FORMAT_VERSION = 2
FORMAT_1_CODE = "d7ae7b7352d63f0f229332f146a5004585951c33461b9998481639379316ecdd"  # whose runs this continues
FORMAT_1_DEFAULTS: dict[str, Any] = {"learning_starts": 20_000, "target_network_frequency": 8_000}
FORMAT_1_DEFAULTS |= {"pixel_scale": 1 / 255, "init": "torch", "adam_eps": 1.5e-4, "fire": False}  # these had no flag
FORMAT_1_DEFAULTS |= {"noisy_epsilon": False, "repeat_action_probability": None}


class RunError(ValueError):
    """A fault that the user can mend. The command line shows it as one line."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def find_game(env_id: str) -> str:
    """The emulator's name for a game, however it was typed."""
    games = {name[4:-3].lower(): name[4:-3] for name in gym.registry if re.fullmatch(r"ALE/\w+-v5", name)}
    games |= {"montezumasrevenge": "MontezumaRevenge", "robottank": "Robotank", "jamesbond007": "Jamesbond"}
    games |= {"pitfallii": "Pitfall2", "3dtictactoe": "TicTacToe3D", "upanddown": "UpNDown"}
    letters = re.sub(r"[\W_]", "", env_id.lower())
    name = re.sub(r"^ale|(noframeskip|deterministic)?(v[045])?$", "", letters)
    if name in games:
        return games[name]
    if env_id in gym.registry:
        raise RunError(f"--env-id {env_id} is not an Atari game. For other tasks, use states_sql.py")
    nearest = ", ".join(games[match] for match in difflib.get_close_matches(name, games, cutoff=0))
    raise RunError(f"--env-id {env_id!r} is not a known game. The nearest are {nearest}")


def standard_game(env_id: str, repeat_action_probability: float | None) -> dict[str, Any]:
    """These two flags, with an id that gymnasium knows. The newer games have only v5, whose actions are sticky."""
    game = find_game(env_id)
    v4, v5 = f"{game}NoFrameskip-v4", f"ALE/{game}-v5"
    if has_sticky_actions(env_id):
        return {"env_id": v5, "repeat_action_probability": repeat_action_probability}
    if v4 in gym.registry:
        return {"env_id": v4, "repeat_action_probability": repeat_action_probability}
    return {"env_id": v5, "repeat_action_probability": repeat_action_probability or 0.0}


def checked(args: Args) -> Args:
    """Refuse flags that cannot work, and return a copy with the game under its one standard id."""
    try:
        args = TypeAdapter(type(args)).validate_python(asdict(args))
    except ValidationError as error:
        fault = error.errors()[0]
        raise RunError(f"{flag(str(fault['loc'][0]))} {fault['input']}: {fault['msg']}") from None
    side = SIDE
    for kernel, stride in zip(args.kernels, args.strides):
        side = (side - kernel) // stride + 1
    layers_match = len(args.channels) == len(args.kernels) == len(args.strides) > 0
    updates = args.total_timesteps // args.train_frequency - args.learning_starts // args.train_frequency
    changed = {name for name, value in asdict(args).items() if value != getattr(Args, name, value)}
    epsilon_flags = ", ".join(map(flag, sorted(changed & {"start_e", "end_e", "exploration_fraction"})))
    uses_epsilon = args.noisy_epsilon or not args.noisy
    rules = {
        "--channels, --kernels and --strides need one value each for every layer": layers_match,
        f"--kernels and --strides do not fit a frame of {SIDE} pixels a side": side >= 1,
        "--v-min must be below --v-max": np.float32(args.v_min) < np.float32(args.v_max),
        f"--learning-starts {args.learning_starts} leaves no update within --total-timesteps": updates > 0,
        "--learning-starts is too early for a whole --n-step transition": args.learning_starts + 1 >= args.n_step,
        "--buffer-size must not be below --batch-size": args.buffer_size >= args.batch_size,
        "--buffer-size must not be below --n-step": args.buffer_size >= args.n_step,
        f"{epsilon_flags} would do nothing without --no-noisy or --noisy-epsilon": uses_epsilon or not epsilon_flags,
        "--end-e must not be above --start-e": args.end_e <= args.start_e,
        "--beta needs --schedule fixed": args.schedule == "fixed" or "beta" not in changed,
        "--kappa needs --schedule linear": args.schedule == "linear" or "kappa" not in changed,
    }
    for message, holds in rules.items():
        if not holds:
            raise RunError(message)
    return replace(args, **standard_game(args.env_id, args.repeat_action_probability))


def speed_up(agent: Any) -> None:
    torch.empty(31 << 20, dtype=torch.uint8)  # once glibc has freed 31 MiB, it reuses the gradients' memory
    if agent.args.compile:
        mode = "reduce-overhead" if agent.device.type == "cuda" else None  # CUDA graphs
        agent.policy = torch.compile(agent.policy, mode=mode, fullgraph=True, dynamic=False)
        agent.loss = torch.compile(agent.loss, mode=mode, fullgraph=True, dynamic=False)


def save(content: Any, path: Path) -> None:
    """Write text or tensors to the disk, so that `path` is at every moment either its old self or its new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            if isinstance(content, str):
                file.write(content.encode())
            elif path.suffix == ".gz":
                with gzip.GzipFile("", "wb", 3, file, mtime=0) as packed:
                    torch.save(content, packed)  # type: ignore[arg-type]
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file)
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        with suppress(OSError):
            partial.unlink()
        cause = getattr(error, "strerror", error.__context__ or error)  # torch wraps the system's error in its own
        raise RunError(f"cannot write {path}: {cause}") from error


def load(path: Path) -> Any:
    """Read what `save` wrote. Nothing in the file is ever run."""
    try:
        data = path.read_bytes()
        if path.suffix == ".json":
            return json.loads(data)
        if path.suffix == ".gz":
            data = gzip.decompress(data)
        if zipfile.ZipFile(io.BytesIO(data)).testzip():  # torch.load ignores the checksums
            raise zipfile.BadZipFile
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # damage can surface as almost any exception
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise RunError(f"{path} is missing or damaged ({cause}). Nothing was changed") from error


def read_config(run_dir: Path) -> dict[str, Any]:
    """A run's config. A setting that had no flag in its format has the value that was used then."""
    path = run_dir / "config.json"
    config = load(path)
    if not isinstance(config, dict) or config.get("format_version") not in (1, FORMAT_VERSION):
        raise RunError(f"{path} is damaged, or is not the config of a run in format 1 or {FORMAT_VERSION}")
    for key, kind in {"algorithm": str, "script": str, "script_hashes": list, "finished": bool, "args": dict}.items():
        if not isinstance(config.get(key), kind):
            raise RunError(f"{path} is damaged: it lacks a valid {key}")
    if config["format_version"] == 1:
        flags = config["args"] = FORMAT_1_DEFAULTS | config["args"]
        flags |= standard_game(str(flags.get("env_id")), flags["repeat_action_probability"])
    return config


def with_stored_defaults(args: Args) -> Args:
    """Let the command that began a run of format 1 continue it: a flag left at its default means that of the time."""
    if not (args.run_dir and Path(args.run_dir, "config.json").expanduser().is_file()):
        return args
    config = read_config(Path(args.run_dir).expanduser())
    if config["format_version"] != 1:
        return args
    left_alone = [name for name in FORMAT_1_DEFAULTS if getattr(args, name) == getattr(Args, name)]
    old = {name: FORMAT_1_DEFAULTS[name] for name in left_alone if config["args"][name] == FORMAT_1_DEFAULTS[name]}
    print(f"This run is of format 1, and keeps the defaults that it began with: {old}")
    return replace(args, **old)


class Run(ExitStack):
    """A run's directory: its config, logs and checkpoint, with the progress bar and W&B."""

    FILES = "episodes.csv", "metrics.csv", "model.pt", "density.pt.gz", "checkpoint.pt"

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args, self.saved_step = args, 0
        self.name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name[:50]}__{args.seed}")
        self.dir = Path(args.run_dir or f"runs/{self.name}__{datetime.now():%Y%m%d-%H%M%S-%f}").expanduser()
        self.rows: dict[str, list[dict]] = {"episodes": [], "metrics": []}
        # The calling program gets torch back as it was. Half the smallest normal float shows if denormals are flushed.
        self.enter_context(
            torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0))
        )
        self.callback(torch.set_flush_denormal, sys.float_info.min / 2 == 0)
        self.callback(setattr, torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)

    def begin(self, rng: np.random.Generator, replay: Replay, parts: dict[str, Any]) -> bool:
        """Claim the directory and go back to its checkpoint, if it has one. False if its run has finished."""
        self.rng, self.replay, self.parts = rng, replay, parts
        try:
            self.dir.mkdir(parents=True, exist_ok=True)
            if os.access(self.dir, os.W_OK):  # a finished run may be read-only
                self.enter_context(filelock.FileLock(self.dir / ".lock", timeout=0))
        except OSError as error:
            cause = "another process is writing this run" if isinstance(error, filelock.Timeout) else error.strerror
            raise RunError(f"--run-dir {self.dir}: {cause}") from error
        self.config = self._describe()
        if (self.dir / "config.json").exists():
            self._adopt_config(read_config(self.dir))
        elif any((self.dir / name).exists() for name in self.FILES):
            raise RunError(f"--run-dir {self.dir} holds a run's files but no config.json. Choose another")
        if self.config["finished"]:
            load(self.dir / "model.pt")  # names it if it is lost
            self._delete_checkpoint()
            print(f"This run has already finished. Its files are in {self.dir}")
            return False
        if (self.dir / "checkpoint.pt").exists():
            self._restore(load(self.dir / "checkpoint.pt"))
        self.wandb = self._start_wandb() if self.args.track else None
        save(json.dumps(self.config, indent=2), self.dir / "config.json")
        self.files = {name: self.enter_context((self.dir / f"{name}.csv").open("w", 1, "utf-8")) for name in self.rows}
        self.writers: dict[str, csv.DictWriter] = {}
        self._write_table("episodes", ["global_step", "episodic_return", "episodic_length", "cut"])
        self._write_table("metrics", ["global_step"])
        self.push(self._say_how_to_continue)
        print(f"Training on {parts['agent'].device} from step {self.saved_step} in {self.dir}", flush=True)
        return True

    def steps(self) -> Iterator[int]:
        self.last_step, self.last_time = self.saved_step, time.monotonic()
        total, interval = self.args.total_timesteps, 0.1 if sys.stdout.isatty() else 30
        steps = range(self.saved_step + 1, total + 1)
        self.bar = tqdm(steps, total=total, initial=self.saved_step, unit="step", mininterval=interval, file=sys.stdout)
        return iter(self.enter_context(self.bar))

    def log_game(self, step: int, score: float, length: int, cut: bool) -> None:
        row = {"global_step": step, "episodic_return": float(score), "episodic_length": int(length), "cut": int(cut)}
        self._log("episodes", row)
        recent = [game["episodic_return"] for game in self.rows["episodes"][-10:]]
        self.bar.set_postfix_str(f"return {np.mean(recent):.1f}", refresh=False)

    def wants_metrics(self, step: int) -> bool:
        """At the first update in each 100 steps, and at the last of the run."""
        return step % 100 < self.args.train_frequency or step + self.args.train_frequency > self.args.total_timesteps

    def log_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        """Add a row to metrics.csv. A new name gets a new column."""
        row: dict[str, float] = {"global_step": step}
        if "losses/td_loss" in metrics:
            row["charts/SPS"] = round((step - self.last_step) / max(time.monotonic() - self.last_time, 1e-6), 1)
            self.last_step, self.last_time = step, time.monotonic()
        self._log("metrics", row | {name: float(f"{float(value):.7g}") for name, value in metrics.items()})

    def save_checkpoint(self, step: int) -> None:
        state = self.replay.save(self.dir) | {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"step": step, "rng": self.rng.bit_generator.state, "rows": self.rows, "owner": self._identity()}
        save(state, self.dir / "checkpoint.pt")
        self.saved_step = step
        self._delete_checkpoint(keep=["checkpoint.pt", *state.get("files", [])])

    def finish(self, network: nn.Module) -> None:
        save({name: tensor.cpu() for name, tensor in network.state_dict().items()}, self.dir / "model.pt")
        if "density" in self.parts:
            save(self.parts["density"].state_dict(), self.dir / "density.pt.gz")
        for file in self.files.values():
            os.fsync(file)
        games = self.rows["episodes"]
        kept = [path for path in (self.dir / "model.pt", self.dir / "density.pt.gz") if path.exists()]
        self.config["checksums"] = {path.name: zlib.crc32(path.read_bytes()) for path in kept}
        self.config |= {"games": len(games), "total_return": sum(game["episodic_return"] for game in games)}
        save(json.dumps(self.config | {"finished": True}, indent=2), self.dir / "config.json")
        self._delete_checkpoint()
        scored = [game for game in games if game["global_step"] > 0.9 * self.args.total_timesteps] or games[-1:]
        if scored:
            score = np.mean([game["episodic_return"] for game in scored])
            print(f"Score: {score:.2f}, over the last {len(scored)} game(s)")
            if self.wandb:
                self.wandb.log({"global_step": self.args.total_timesteps, "score": score})
        print(f"The frame limit cut {sum(game['cut'] for game in games)} of the run's {len(games)} game(s)")
        print(f"The run's files are in {self.dir}")

    def _describe(self) -> dict[str, Any]:
        density, device = self.parts.get("density"), self.parts["agent"].device
        return {
            "format_version": FORMAT_VERSION,
            "algorithm": ALGORITHM,
            "density": None if density is None else f"{type(density).__name__}({density.extra_repr()})",
            "script": SCRIPT.name,
            "script_hashes": [hashlib.sha256(CODE.encode()).hexdigest()],
            "versions": {package: version(package) for package in ("torch", "gymnasium", "ale-py", "numpy")},
            "devices": [torch.cuda.get_device_name() if device.type == "cuda" else "cpu"],
            "finished": False,
            "args": json.loads(json.dumps(asdict(self.args), default=str)),
        }

    def _identity(self) -> dict[str, Any]:
        """What tells this run's checkpoint from any other's."""
        settings = {name: value for name, value in self.config["args"].items() if name not in NOT_SETTINGS}
        return settings | {"first_code": self.config["script_hashes"][:1]}

    def _adopt_config(self, saved: dict[str, Any]) -> None:
        """Continue the run that `saved` describes, unless this is another experiment."""
        old, new = saved | saved["args"], self.config | self.config["args"]
        names = {name: name for name in ("algorithm", "density")}
        names |= {name: flag(name) for name in self.config["args"] if name not in NOT_SETTINGS}
        changes = [f"{names[key]} was {old.get(key)}, not {new[key]}" for key in names if old.get(key) != new[key]]
        if changes:
            raise RunError(f"--run-dir {self.dir} holds another experiment: {'; '.join(changes)}")
        other_code = saved["script_hashes"][-1:] != new["script_hashes"]
        if other_code and not (self.args.mix_code or saved["script_hashes"] == [FORMAT_1_CODE]):
            raise RunError(f"--run-dir {self.dir} was made by other code. Choose another, or add --mix-code to go on")
        self.config = saved
        if other_code:
            saved["script_hashes"] += new["script_hashes"]
        saved["devices"] = list(dict.fromkeys([*saved.get("devices", []), *new["devices"]]))
        for package, now in new["versions"].items():
            before = saved.setdefault("versions", {}).get(package, "unknown")
            saved["versions"][package] = before if before.endswith(now) else f"{before}, {now}"

    def _restore(self, state: dict[str, Any]) -> None:
        try:
            owner = state.get("owner", {}) if self.config["format_version"] == 1 else state["owner"]
            if not owner.items() <= self._identity().items():
                raise ValueError(owner)
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
            self.saved_step, self.rows = state["step"], state["rows"]
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise RunError(f"{self.dir / 'checkpoint.pt'} is from another run. Nothing was changed") from error
        self.replay.restore(self.dir, state)
        self.rng.bit_generator.state = state["rng"]
        for game in self.rows["episodes"]:  # format 1 did not record which games were cut, but their length tells
            most_frames = FRAME_SKIP * game["episodic_length"] + MAX_NOOPS
            game.setdefault("cut", int(most_frames >= self.args.max_episode_frames))

    def _delete_checkpoint(self, keep: Collection[str] = ()) -> None:
        for path in sorted(self.dir.iterdir()):
            if re.fullmatch(r"checkpoint\.(pt|\d+\.frames)", path.name) and path.name not in keep:
                path.unlink()

    def _start_wandb(self) -> Any:
        import wandb

        config = {name: value for name, value in self.config.items() if name not in ("args", "finished")}
        config |= {name: value for name, value in self.config["args"].items() if name != "run_dir"}
        private: dict[str, Any] = {"console": "off", "host": "", "disable_git": True, "save_code": False}
        private |= {"x_disable_meta": True, "x_disable_stats": True, "x_save_requirements": False}
        try:
            tracker = wandb.init(
                project=self.args.wandb_project_name,
                entity=self.args.wandb_entity,
                name=os.environ.get("WANDB_NAME", self.name),
                dir=Path(os.environ.get("WANDB_DIR", self.dir)).absolute(),  # W&B's service may have another cwd
                config=config,
                id=self.config.get("wandb_id"),
                resume="allow" if "wandb_id" in self.config else None,
                reinit="create_new",  # beside any run that the caller has open
                settings=wandb.Settings(**private),
            )
        except wandb.Error as error:
            advice = "Run `wandb login`, or set WANDB_MODE=offline"
            if type(error) is wandb.errors.CommError and "wandb_id" in self.config:
                advice = f"If its W&B run was deleted, remove wandb_id from {self.dir / 'config.json'}"
            raise RunError(f"--track failed: {' '.join(str(error).split())} {advice}") from error
        self.push(lambda kind, *_: tracker.finish(exit_code=int(kind is not None)))
        tracker.define_metric("*", step_metric="global_step")  # W&B's own step cannot go back on resuming
        self.config["wandb_id"] = tracker.id
        return tracker

    def _log(self, name: str, row: dict) -> None:
        self.rows[name].append(row)
        if row.keys() <= set(self.writers[name].fieldnames):
            self.writers[name].writerow(row)
        else:
            self._write_table(name, self.writers[name].fieldnames)
        if self.wandb:
            self.wandb.log({key.replace("episodic_", "charts/episodic_"): value for key, value in row.items()})

    def _write_table(self, name: str, first_columns: Collection[str]) -> None:
        """Write a CSV file afresh, with a column for every name in its rows."""
        columns = dict.fromkeys([*first_columns, *(column for row in self.rows[name] for column in row)])
        self.files[name].seek(0)
        self.files[name].truncate()
        self.writers[name] = csv.DictWriter(self.files[name], list(columns), lineterminator="\n")
        self.writers[name].writeheader()
        self.writers[name].writerows(self.rows[name])

    def _say_how_to_continue(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            run_dir = shlex.quote(str(self.dir))
            print(f"Stopped. The same command with --run-dir {run_dir} continues from step {self.saved_step}")


def main() -> None:
    for stop in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    args = tyro.cli(Args)
    try:
        train(args)
    except (RunError, OSError, torch.AcceleratorError) as error:
        sys.exit(f"error: {error}".splitlines()[0])
    except (MemoryError, RuntimeError) as error:
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            cause = getattr(error, "inner_exception", error)
            sys.exit(f"error: --compile failed, so try without it: {cause}".splitlines()[0])
        if isinstance(error, RuntimeError) and "alloc" not in str(error):
            raise  # a fault in the code, which needs its traceback
        sizes = [name for name in vars(args) if name.endswith(("size", "levels", "channels", "units", "atoms"))]
        sys.exit(f"error: out of memory. Lower one of {', '.join(map(flag, sizes))}")


if __name__ == "__main__" and "__file__" in globals():  # in a notebook, call train(Args(...))
    main()
