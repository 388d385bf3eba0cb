"""Soft Q-learning on Atari, with a fixed or linear β: a baseline of StaTeS-SQL (Dailin Hu, MSc thesis, 2022).

Q-learning bootstraps from max Q(s′), which trusts estimates that may be noise. Soft Q-learning bootstraps from
mellowmax(Q(s′), β), which runs from the mean of Q to its maximum as β grows. Here all states share one β:

    β = a constant,  or β = κ·t at step t.

The rest is Rainbow with 1-step returns. Equation numbers are the thesis's. This is an independent implementation.

    pip install torch gymnasium ale-py opencv-python-headless numpy tyro tqdm wandb
    python sql_atari.py --env-id Breakout --beta 10 --run-dir runs/breakout    # run it again to resume
    python sql_atari.py --schedule linear --kappa 0.01
"""

import copy
import csv
import difflib
import fcntl
import gc
import hashlib
import json
import math
import os
import re
import shlex
import signal
import sys
import time
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import ale_py
import cv2
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

ALGORITHM = "sql"


@dataclass
class Args:
    """Periods and lengths are in agent steps of four frames, unless a name says frames."""

    env_id: str = "BreakoutNoFrameskip-v4"  # the game: Breakout, bank_heist, or ALE/Breakout-v5 for sticky actions
    seed: int = 1  # seeds the weights, the noise, replay and the emulator
    total_timesteps: int = 500_000  # the length of the run

    schedule: Literal["fixed", "linear"] = "fixed"  # how β depends on the step
    beta: float = 100.0  # with --schedule fixed: β
    kappa: float = 0.01  # with --schedule linear: κ, the growth of β with each step
    relative_entropy: bool = True  # shift atoms by (H − log|A|)/β; off, by H/β as the thesis prints it

    n_step: int = 1  # rewards summed before bootstrapping
    double: bool = True  # the online network chooses the next action, and the target network values it
    dueling: bool = True  # separate value and advantage streams
    noisy: bool = True  # explore with noisy layers; off, with ε-greedy
    prioritized: bool = True  # replay transitions by their error; off, uniformly
    distributional: bool = True  # learn a distribution of returns; off, its mean under squared loss

    learning_rate: float = 6.25e-5  # Adam's step size
    adam_eps: float = 1e-8  # Adam's ε; a weight whose gradients stay far below it hardly moves
    gamma: float = 0.99  # the discount factor
    buffer_size: int = 1_000_000  # the most transitions that replay holds, at 7 kB each
    batch_size: int = 32  # transitions in an update
    learning_starts: int = 2_000  # steps played before the first update
    train_frequency: int = 4  # steps between updates, and between draws of the noise
    target_network_frequency: int = 500  # steps between copies to the target network
    pixel_scale: float = 1.0  # multiplies the pixels, which run from 0 to 255
    init: Literal["glorot", "torch"] = "glorot"  # the first weights: Glorot-uniform with zero biases, or torch's own
    channels: tuple[int, ...] = (32, 32, 64)  # each convolution's output channels
    kernels: tuple[int, ...] = (8, 4, 3)  # each convolution's kernel size
    strides: tuple[int, ...] = (4, 2, 1)  # each convolution's stride
    hidden_units: int = 512  # the width of each stream's hidden layer
    noise_std: float = 0.5  # noisy: σ₀, the initial scale of the noise
    n_atoms: int = 51  # distributional: the number of atoms
    v_min: float = -10.0  # distributional: the lowest atom
    v_max: float = 10.0  # distributional: the highest atom
    prioritized_replay_alpha: float = 0.5  # prioritized: the priority exponent
    prioritized_replay_beta: float = 0.4  # prioritized: the first importance exponent, which grows to 1
    noisy_epsilon: bool = False  # noisy: explore with ε-greedy as well
    start_e: float = 1.0  # ε-greedy: the first ε
    end_e: float = 0.01  # ε-greedy: the last ε
    exploration_fraction: float = 0.1  # ε-greedy: the share of the run over which ε falls
    fire: bool = True  # press FIRE for the agent at a game's start and after a lost life, in games that have it
    max_episode_frames: int = 108_000  # a game is cut after this many frames

    run_dir: str | None = None  # where the run's files go, or the run to continue; by default a new folder in runs/
    checkpoint_frequency: int = 25_000  # save, and reseed the emulator, at the first game end after each such interval
    exp_name: str = Path(__file__).stem  # part of the run's name
    cuda: bool = True  # use a GPU if there is one
    compile: bool = False  # use torch.compile, and on a GPU CUDA graphs: see `CudaGraph` before you edit `Agent`
    torch_deterministic: bool = True  # keep cuDNN to its deterministic algorithms
    track: bool = False  # log to Weights & Biases too
    wandb_project_name: str = "states-sql"  # with --track: the W&B project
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
    next_q: Tensor,  # [B, A]: the Q(s′) that chooses the next action
    next_values: Tensor,  # the target network at s′: probabilities [B, A, N] on `support`, or Q [B, A] if that is None
    rewards: Tensor,  # [B]
    discounts: Tensor,  # [B]: 0 where the bootstrap ends
    support: Tensor | None,  # [N]
    beta: Tensor,  # [B]
    relative_entropy: bool = True,
) -> Tensor:
    """The target for (s, a), as probabilities [B, N] or a value [B] (Chapter 6).

    Its mean is R + d·mellowmax(next_q, β) if both inputs come from one network (--no-double) and no atom is clipped.
    """
    policy, entropy = soft_policy(next_q, beta)
    # mellowmax − Σπ·Q equals (H − log|A|)/β, and stays accurate at small β. The thesis prints H/β.
    shift = mellowmax(next_q, beta) - (policy * next_q).sum(1) if relative_entropy else entropy / beta
    next_value = torch.einsum("ba,ba...->b...", policy, next_values)  # the mean under π
    if support is None:
        return rewards + discounts * (next_value + shift)
    return project(rewards[:, None] + discounts[:, None] * (support + shift[:, None]), next_value, support)


def project(atoms: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """Share each atom's mass between the two nearest points of an evenly spaced support. [B, N], [B, N] → [B, N]."""
    last = len(support) - 1
    position = ((atoms - support[0]) / (support[-1] - support[0]) * last).clamp(0, last)  # in units of the spacing
    distance = (position[:, :, None] - torch.arange(last + 1, device=atoms.device)).abs()  # [B, from, to]
    return (probs[:, :, None] * (1 - distance).clamp(min=0)).sum(1)


def temperature_metrics(next_q: Tensor, beta: Tensor) -> dict[str, Tensor]:
    """The batch's β, and how soft it makes the target: an entropy of 1 is the mean of Q, and 0 its maximum."""
    metrics = {f"temperature/beta_p{percent}": beta.quantile(percent / 100) for percent in (10, 50, 90)}
    return metrics | {"temperature/entropy": soft_policy(next_q, beta)[1].mean() / math.log(next_q.shape[1])}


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


def make_env(env_id: str, max_episode_frames: int = 108_000, fire: bool = True) -> gym.Env:
    game, sticky = find_game(env_id)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gym.make(
        f"ALE/{game}-v5",
        frameskip=1,  # AtariStack skips the frames
        repeat_action_probability=0.25 if sticky else 0.0,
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
            noise.normal_().copy_(noise.sign() * noise.abs().sqrt())  # f(ε)

    def forward(self, x: Tensor) -> Tensor:
        # The noise scales the activations, so no noisy matrix is built. On a CPU, W·xᵀ is twice as fast as x·Wᵀ.
        y = (self.weight @ x.T).T + self.bias
        if self.training:
            y = y.addcmul((self.weight_sigma @ (x * self.noise_in).T).T + self.bias_sigma, self.noise_out)
        return y


class QNetwork(nn.Module):
    """uint8 states [B, 4, 84, 84] → log-probabilities [B, A, N] on `support`, or Q [B, A] if that is None."""

    support: Tensor | None

    def __init__(self, args: Args, n_actions: int) -> None:
        super().__init__()
        self.pixel_scale = args.pixel_scale
        self.torso = nn.Sequential()
        for shape in zip((STACK, *args.channels), args.channels, args.kernels, args.strides):
            self.torso.extend([nn.Conv2d(*shape), nn.ReLU(inplace=True)])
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
        pixels = obs.to(
            torch.float32, memory_format=torch.channels_last
        )  # the layout in which convolutions are fastest
        if self.pixel_scale != 1:
            pixels = pixels * self.pixel_scale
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
    ROW = np.dtype(
        [(name, np.int64) for name in ("game_start", "step", "next_step", "action")]
        + [("reward", np.float64), ("discount", np.float64), ("ends_game", np.bool_)]
    )

    def __init__(self, capacity: int, n_step: int, gamma: float, alpha: float, device: torch.device) -> None:
        self.capacity, self.n_step, self.gamma, self.alpha, self.device = capacity, n_step, gamma, alpha, device
        self.rows = np.zeros(capacity, self.ROW)
        self.frames = np.zeros((capacity + STACK, SIDE, SIDE), np.uint8)
        self.last_frames: dict[int, Tensor] = {}  # by the step that they follow
        self.priorities = np.zeros((math.ceil(capacity / self.BLOCK), self.BLOCK))
        self.block_sums = np.zeros(len(self.priorities))
        self.max_priority = 1.0
        self.steps = self.game_start = self.ready = 0  # the rows from `ready` on still lack rewards

    def add(
        self, obs: np.ndarray, action: int, reward: float, next_obs: np.ndarray, terminal: bool, ends_game: bool
    ) -> None:
        """Store the next step. `terminal` ends the bootstrap, and `ends_game` the frame stack."""
        t = self.steps
        self.steps += 1
        self.frames[t % len(self.frames)], self.frames[self.steps % len(self.frames)] = obs[-1], next_obs[-1]
        self.last_frames.pop(self.steps - self.capacity, None)
        self.rows[t % self.capacity] = (self.game_start, t, t, action, 0.0, 1.0, False)
        if ends_game:
            self.game_start, self.last_frames[self.steps] = self.steps, torch.tensor(next_obs[-1])

        slots = np.arange(self.ready, self.steps) % self.capacity  # the rows that this reward belongs to (6.1)
        self.rows["reward"][slots] += self.rows["discount"][slots] * reward
        self.rows["discount"][slots] *= 0.0 if terminal else self.gamma
        self.rows["next_step"][slots], self.rows["ends_game"][slots] = self.steps, ends_game
        complete = len(slots) if terminal or ends_game else int(len(slots) == self.n_step)
        self._store_priorities(slots, np.where(np.arange(len(slots)) < complete, self.max_priority**self.alpha, 0.0))
        self.ready += complete

    def sample(self, batch_size: int, importance: float, rng: np.random.Generator) -> tuple[np.ndarray, Batch]:
        """Draw slots in proportion to their priorities: first a block, then a slot in it. Neither can be empty."""
        cumulative = self.block_sums.cumsum()
        blocks = cumulative.searchsorted(rng.random(batch_size) * cumulative[-1], side="right")
        cumulative = self.priorities[blocks].cumsum(1)
        slots = blocks * self.BLOCK + (cumulative <= rng.random((batch_size, 1)) * cumulative[:, -1:]).sum(1)
        priorities = self.priorities.flat[slots]
        weights = (priorities / priorities.min()) ** -importance  # (N·P)^−importance, over the batch's largest

        rows = self.rows[slots]
        obs, next_obs = (self._states(rows[step], rows["game_start"]) for step in ("step", "next_step"))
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


# ---- The agent and its training loop ----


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

    def loss(self, batch: Batch, beta: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The weighted loss, each sample's unweighted error [B], Q(s, a) [B] and the Q(s′) behind π [B, A]."""
        support = self.online.support
        with torch.no_grad():
            next_out = self.target(batch.next_obs)
            next_q = self.online.q_values(self.online(batch.next_obs) if self.args.double else next_out)
            next_values = next_out if support is None else next_out.exp()
            target = soft_target(
                next_q, next_values, batch.rewards, batch.discounts, support, beta, self.args.relative_entropy
            )
        out = self.online(batch.obs)[torch.arange(len(target), device=self.device), batch.actions]
        if support is None:
            losses, errors = (target - out) ** 2, (target - out).abs()
        else:
            losses = errors = F.kl_div(out, target, reduction="none").sum(1)
        return (batch.weights * losses).mean(), errors.detach(), self.online.q_values(out.detach()), next_q

    def update(self, batch: Batch, beta: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Take one gradient step, and return what `loss` does."""
        loss, errors, q, next_q = self.loss(batch, beta)
        loss.backward()
        parameters = self.optimizer.param_groups[0]["params"]
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        if norm.is_cuda or norm > 10:  # a CPU can skip this pass when it changes nothing; a GPU would wait to find out
            nn.utils.clip_grads_with_norm_(parameters, 10, norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach(), errors, q, next_q


def reseed(env: gym.Env, rng: np.random.Generator) -> np.ndarray:
    """Start a game with torch and the emulator seeded from `rng`, the only generator that a checkpoint saves."""
    torch.manual_seed(int(rng.integers(2**63)))
    return env.reset(seed=int(rng.integers(2**63)))[0]


def train(args: Args) -> Path:
    """Train, or continue the run in `args.run_dir`, and return that directory."""
    args = checked(with_stored_defaults(args))
    torch.set_flush_denormal(True)  # or Adam's moments for dead units decay to denormals, which a CPU is slow on
    torch.empty(31 << 20, dtype=torch.uint8)  # for speed: once glibc has freed 31 MiB, it reuses the gradients' memory
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")

    env = make_env(args.env_id, args.max_episode_frames, args.fire)
    n_actions = int(gym.spaces.flatdim(env.action_space))
    agent = Agent(args, n_actions, device)
    agent.draw_noise()
    if args.compile:
        compile_agent(agent)
    alpha = args.prioritized_replay_alpha if args.prioritized else 0.0
    replay = Replay(min(args.buffer_size, args.total_timesteps), args.n_step, args.gamma, alpha, device)
    parts: dict[str, Any] = {"agent": agent, "optimizer": agent.optimizer}

    with env, Run(args, rng, replay, parts) as run:
        if not run.begin():
            return run.dir
        obs = reseed(env, rng)
        for step in run.steps():  # from 1, or from the checkpoint
            progress = step / args.total_timesteps
            epsilon = np.interp(progress, [0, args.exploration_fraction], [args.start_e, args.end_e])
            explore = (args.noisy_epsilon or not args.noisy) and rng.random() < epsilon
            action = int(rng.integers(n_actions)) if explore else agent.act(obs)
            next_obs, reward, terminated, truncated, info = env.step(action)
            terminal, ends_game = terminated or info["life_lost"], terminated or truncated
            replay.add(obs, action, min(max(float(reward), -1), 1), next_obs, terminal, ends_game)
            obs = next_obs

            if step % args.train_frequency == 0:
                agent.draw_noise()  # for this update, and for acting until the next
            if step % args.train_frequency == 0 and step > args.learning_starts:
                importance = args.prioritized_replay_beta + progress * (1 - args.prioritized_replay_beta)
                slots, batch = replay.sample(args.batch_size, importance, rng)
                shared_beta = inverse_temperature(step, args.schedule, args.beta, args.kappa)
                beta = torch.full((args.batch_size,), shared_beta, dtype=torch.float32, device=device)
                loss, errors, q, next_q = agent.update(batch, beta)
                replay.update_priorities(slots, finite(errors.cpu().numpy(), step))  # waits for the device
                if run.wants_metrics(step):
                    metrics = {"losses/td_loss": loss, "losses/q_values": q.mean()}
                    metrics |= temperature_metrics(next_q, beta)
                    run.log_metrics(step, metrics)  # waits for the device, once in 100 steps
            if step % args.target_network_frequency == 0:
                agent.target.load_state_dict(agent.online.state_dict())

            if ends_game:
                run.log_game(step, info["episode"]["r"], info["episode"]["l"], cut=not terminated)
                obs = reseed(env, rng) if run.save_if_due(step) else env.reset()[0]
        run.finish(agent.online)
    return run.dir


# ==== Nothing below is the algorithm: game names, checks, compiling, files and resuming. Skip it freely. ====

FORMAT_VERSION = 2
FORMAT_1_DEFAULTS: dict[str, Any] = {  # where they are not today's, or had no flag
    "pixel_scale": 1 / 255,
    "init": "torch",
    "adam_eps": 1.5e-4,
    "fire": False,
    "noisy_epsilon": False,
    "learning_starts": 20_000,
    "target_network_frequency": 8_000,
}
SOURCES = [__file__]
NOT_SETTINGS = {"run_dir", "exp_name", "cuda", "compile", "torch_deterministic"}  # these may change on resuming
NOT_SETTINGS |= {"track", "wandb_project_name", "wandb_entity"}
LIMITS = {  # (lowest, highest): the flags that must lie between them
    (0, 1): "gamma prioritized_replay_alpha prioritized_replay_beta start_e end_e exploration_fraction",
    (0, 2**63 - 1): "seed learning_starts",
    (1, 2**63 - 1): "total_timesteps buffer_size train_frequency target_network_frequency checkpoint_frequency n_step",
    (1, 2**14): "batch_size hidden_units channels kernels strides",
    (2, 2**10): "n_atoms",
    (1e-30, 1e3): "adam_eps pixel_scale",
    (MAX_NOOPS + 1, 2**31 - 1): "max_episode_frames",
    (-1e20, 1e20): "v_min v_max",
    (0, 1e20): "noise_std",
    (1e-10, 1e20): "learning_rate beta kappa",
}


class RunError(ValueError):
    """A fault that the user can mend. The command line shows it as one line."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def find_game(env_id: str) -> tuple[str, bool]:
    """The emulator's name for a game, however it was typed, and whether the id asks for sticky actions."""
    games = {name[4:-3].lower(): name[4:-3] for name in gym.registry if re.fullmatch(r"ALE/\w+-v5", name)}
    typed = re.sub(r"[\W_]", "", env_id.lower())
    name = re.sub(r"^ale|(noframeskip|deterministic)?(v[045])?$", "", typed)
    if name not in games:
        nearest = ", ".join(games[match] for match in difflib.get_close_matches(name, games, cutoff=0))
        raise RunError(f"--env-id {env_id!r} is not a known game. The nearest are {nearest}")
    return games[name], typed.endswith(("v0", "v5")) or (typed.startswith("ale") and not typed.endswith("v4"))


def read_config(path: Path) -> dict[str, Any]:
    """A run's config.json, with the settings that its format had no flag for."""
    config = load(path)
    kinds = {"args": dict, "script_hashes": list, "versions": dict, "finished": bool}
    whole = isinstance(config, dict) and all(isinstance(config.get(key), kind) for key, kind in kinds.items())
    if not whole or config.get("format_version") not in (1, FORMAT_VERSION):
        raise RunError(f"{path} is damaged, or is not of format 1 or {FORMAT_VERSION}")
    if config["format_version"] == 1:
        config["args"] = FORMAT_1_DEFAULTS | config["args"]
    return config


def with_stored_defaults(args: Args) -> Args:
    """Let the command that began a run of format 1 continue it: a flag left at its default means that of the time."""
    path = Path(args.run_dir or "", "config.json").expanduser()
    if not (args.run_dir and path.is_file()):
        return args
    config = read_config(path)
    if config["format_version"] != 1:
        return args
    left_alone = [name for name in FORMAT_1_DEFAULTS if getattr(args, name) == getattr(Args, name)]
    old = {name: FORMAT_1_DEFAULTS[name] for name in left_alone if config["args"][name] == FORMAT_1_DEFAULTS[name]}
    print(f"This run is of format 1, and keeps the defaults that it began with: {old}")
    return replace(args, **old)


def checked(args: Args) -> Args:
    """Refuse flags that cannot work, and return a copy with the game under its one standard id."""
    for (low, high), names in LIMITS.items():
        for name in names.split():
            if not all(low <= value <= high for value in np.ravel(getattr(args, name)).tolist()):  # nan fails too
                raise RunError(f"{flag(name)} must be from {low:g} to {high:g}, not {getattr(args, name)}")
    game, sticky = find_game(args.env_id)
    side = SIDE
    for kernel, stride in zip(args.kernels, args.strides):
        side = (side - kernel) // stride + 1
    updates = args.total_timesteps // args.train_frequency - args.learning_starts // args.train_frequency
    epsilon = [flag(n) for n in ("start_e", "end_e", "exploration_fraction") if getattr(args, n) != getattr(Args, n)]
    uses_epsilon = args.noisy_epsilon or not args.noisy
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    hidden_weights = 4 * side**2 * max(args.channels[-1:], default=0) * args.hidden_units  # μ and σ of two streams
    network = 1 + 20 * hidden_weights / 1e9  # GB: torch, and a float each for two networks, the gradient and Adam's two
    need = network + min(args.buffer_size, args.total_timesteps) * 1.02 * SIDE**2 / 1e9
    layers = {len(args.channels), len(args.kernels), len(args.strides)}
    rules = {
        "--channels, --kernels and --strides need one value each for every layer": len(layers) == 1 and 0 not in layers,
        f"--kernels and --strides do not fit a frame of {SIDE}×{SIDE}": side >= 1,
        "--v-min must be below --v-max": np.float32(args.v_min) < np.float32(args.v_max),
        f"--learning-starts {args.learning_starts} leaves no update within --total-timesteps": updates > 0,
        "--learning-starts is too early for a whole --n-step transition": args.learning_starts + 1 >= args.n_step,
        "--buffer-size must not be below --batch-size": args.buffer_size >= args.batch_size,
        "--buffer-size must not be below --n-step": args.buffer_size >= args.n_step,
        f"{', '.join(epsilon)} would do nothing without --no-noisy or --noisy-epsilon": uses_epsilon or not epsilon,
        "--end-e must not be above --start-e": args.end_e <= args.start_e,
        f"--channels, --strides and --hidden-units need {network:.1f} GB, more than there is": network < memory,
        f"--buffer-size needs {need:.1f} GB of memory, and this machine has {memory:.1f}": need < memory,
    }
    rules["--beta needs --schedule fixed"] = args.schedule == "fixed" or args.beta == Args.beta
    rules["--kappa needs --schedule linear"] = args.schedule == "linear" or args.kappa == Args.kappa
    for message, holds in rules.items():
        if not holds:
            raise RunError(message)
    return replace(args, env_id=f"ALE/{game}-v5" if sticky else f"{game}NoFrameskip-v4")


def finite(errors: np.ndarray, step: int) -> np.ndarray:
    if not (errors < 1e19).all():  # nan fails too, and float32 cannot square more than this
        raise RunError(f"the loss is not finite at step {step}, so the run stops. Try a lower --learning-rate")
    return errors


class CudaGraph:
    """A function of tensors that is recorded at its third call. From then on its kernels run, and its Python does not.

    So its Python numbers and branches keep the values of that call, and each call overwrites the last one's results.
    """

    def __init__(self, function: Callable) -> None:
        self.function, self.calls = function, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self, *inputs: Any) -> Any:
        self.calls += 1
        if self.calls < 3:  # real calls, in which torch compiles and allocates for the stream that will record
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                outputs = self.function(*inputs)
            torch.cuda.synchronize()
            return outputs
        if self.calls == 3:
            gc.collect()  # an earlier run's graph must not be freed during the recording
            self.inputs = copy.deepcopy(inputs)
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.outputs = self.function(*self.inputs)
        for slot, tensor in zip(tree_leaves(self.inputs), tree_leaves(inputs)):
            slot.copy_(tensor)
        self.graph.replay()
        return self.outputs


def record_as_graphs(owner: nn.Module, *methods: str) -> None:
    for name in methods:
        setattr(owner, name, CudaGraph(getattr(owner, name)))


def compile_agent(agent: Agent) -> None:
    for name in "policy", "loss":
        setattr(agent, name, torch.compile(getattr(agent, name), fullgraph=True, dynamic=False))
    if agent.device.type == "cuda":
        record_as_graphs(agent, "draw_noise", "policy", "update")
        # Adam wants this flag while it is recorded, and warns of it at any other time.
        recording = torch.cuda.is_current_stream_capturing
        agent.optimizer.register_step_pre_hook(lambda adam, *_: adam.param_groups[0].update(capturable=recording()))
        agent.optimizer.register_step_post_hook(lambda adam, *_: adam.param_groups[0].update(capturable=False))


def sync(path: Path) -> None:
    os.fsync(descriptor := os.open(path, os.O_RDONLY))
    os.close(descriptor)


def save(content: Any, path: Path) -> None:
    """Write text or tensors to the disk, so that `path` is at every moment either its old self or its new one."""
    partial = path.with_name("partial.tmp")
    try:
        partial.write_text(content, "utf-8") if isinstance(content, str) else torch.save(content, partial)
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    except (OSError, RuntimeError) as error:
        raise RunError(f"cannot write {path}. Is the disk full? ({str(error).splitlines()[0]})") from error
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path) -> Any:
    """Read what `save` wrote. Nothing in the file is ever run."""
    try:
        if path.suffix == ".json":
            return json.loads(path.read_bytes())
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load ignores the checksums
                raise zipfile.BadZipFile
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # damage can surface as almost any exception
        raise RunError(f"{path} is missing or damaged ({type(error).__name__}). Nothing was changed") from error


class Run(ExitStack):
    """A run's directory: its config, logs and checkpoint, with the progress bar and W&B."""

    def __init__(self, args: Args, rng: np.random.Generator, replay: Replay, parts: dict[str, Any]) -> None:
        super().__init__()
        self.args, self.rng, self.replay, self.parts = args, rng, replay, parts
        self.name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name[:50]}__{args.seed}")
        self.dir = Path(args.run_dir or f"runs/{self.name}__{datetime.now():%Y%m%d-%H%M%S-%f}").expanduser()
        self.rows: dict[str, list[dict]] = {"episodes": [], "metrics": []}
        self.frame_files: dict[int, int] = {}  # the checkpoint's frames: each file's first step, and its end
        self.saved_step = 0
        self.wandb: Any = None
        density = parts.get("density")
        self.config: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "algorithm": ALGORITHM,
            "density": None if density is None else f"{type(density).__name__}({density.extra_repr()})",
            "script": Path(__file__).name,
            "script_hashes": [hashlib.sha256(b"".join(Path(file).read_bytes() for file in SOURCES)).hexdigest()],
            "versions": {package: version(package) for package in ("torch", "gymnasium", "ale-py", "numpy")},
            "devices": [torch.cuda.get_device_name() if replay.device.type == "cuda" else "cpu"],
            "finished": False,
            "args": json.loads(json.dumps({k: np.asarray(v).tolist() for k, v in asdict(args).items()}, default=str)),
        }

    def begin(self) -> bool:
        """Claim the directory and go back to its checkpoint, if it has one. False if its run has finished."""
        try:
            self.dir.mkdir(parents=True, exist_ok=True)
            fcntl.flock(self.enter_context((self.dir / ".lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            cause = "another process is writing this run" if isinstance(error, BlockingIOError) else error.strerror
            raise RunError(f"--run-dir {self.dir}: {cause}") from error
        if (self.dir / "config.json").exists():
            self._adopt_config(read_config(self.dir / "config.json"))
        elif any((self.dir / name).exists() for name in ("episodes.csv", "metrics.csv", "model.pt", "checkpoint.pt")):
            raise RunError(f"--run-dir {self.dir} holds a run's files but no config.json. Choose another")
        if self.config["finished"]:
            self._delete_checkpoint()
            print(f"This run has already finished. Its files are in {self.dir}")
            return False
        if (self.dir / "checkpoint.pt").exists():
            self._restore(load(self.dir / "checkpoint.pt"))
        if self.args.track:
            self._start_wandb()
        save(json.dumps(self.config, indent=2), self.dir / "config.json")
        self.files = {name: self.enter_context((self.dir / f"{name}.csv").open("w", 1)) for name in self.rows}
        self.files["episodes"].write("global_step,episodic_return,episodic_length,cut\n")
        for name, rows in self.rows.items():  # the checkpoint holds the logs up to its own step
            for row in rows:
                self._write_row(name, row)
        self.push(self._say_how_to_continue)
        print(f"Training on {self.replay.device} from step {self.saved_step} in {self.dir}", flush=True)
        return True

    def steps(self) -> Iterator[int]:
        """The steps that are left, shown as a bar on a terminal and as a line every 30 seconds elsewhere."""
        total, start = self.args.total_timesteps, time.monotonic()
        self.last_metrics = shown_step, shown_time = self.saved_step, start
        self.bar = self.enter_context(tqdm(total=total, initial=shown_step, unit="step", smoothing=0.05, disable=None))
        for step in range(self.saved_step + 1, total + 1):
            yield step
            self.bar.update()
            if self.bar.disable and ((now := time.monotonic()) > shown_time + 30 or step == total):
                rate = (step - shown_step) / (now - shown_time)
                line = tqdm.format_meter(step, total, now - start, 0, unit="step", rate=rate, postfix=self._recent())
                print(line, flush=True)
                shown_step, shown_time = step, now
        self.bar.close()

    def log_game(self, step: int, score: float, length: int, cut: bool = False) -> None:
        row = {"global_step": step, "episodic_return": float(score), "episodic_length": int(length), "cut": int(cut)}
        self._log("episodes", row)
        self.bar.set_postfix_str(self._recent(), refresh=False)

    def wants_metrics(self, step: int) -> bool:
        """At the first update in each 100 steps, and at the last of the run."""
        return step % 100 < self.args.train_frequency or step + self.args.train_frequency > self.args.total_timesteps

    def log_metrics(self, step: int, metrics: dict[str, Tensor]) -> None:
        values = {name: float(f"{value.item():.7g}") for name, value in metrics.items()}
        (last_step, last_time), self.last_metrics = self.last_metrics, (step, time.monotonic())
        speed = round((step - last_step) / (self.last_metrics[1] - last_time), 1)
        self._log("metrics", {"global_step": step, "charts/SPS": speed, **values})

    def save_if_due(self, step: int) -> bool:
        """Between games, save a checkpoint if an interval has passed. Only the frames since the last are written."""
        interval, ring = self.args.checkpoint_frequency, self.replay.frames
        if step // interval == self.saved_step // interval or step == self.args.total_timesteps:
            return False
        for first in range(max(self.saved_step, step - len(ring)), step, 10_000):
            self.frame_files[first] = end = min(first + 10_000, step)
            save(torch.from_numpy(ring[np.arange(first, end) % len(ring)]), self.dir / f"checkpoint.{first}.frames")
        self.frame_files = {first: end for first, end in self.frame_files.items() if end > step - len(ring)}
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state["arrays"] = {name: torch.from_numpy(array) for name, array in self._replay_arrays().items()}
        state["replay"] = {name: getattr(self.replay, name) for name in ("last_frames", "max_priority")}
        state |= {"step": step, "rng": self.rng.bit_generator.state, "rows": self.rows, "frames": self.frame_files}
        save(state, self.dir / "checkpoint.pt")
        self.saved_step = step
        self._delete_checkpoint(keep={"checkpoint.pt", *(f"checkpoint.{first}.frames" for first in self.frame_files)})
        return True

    def finish(self, network: nn.Module) -> None:
        save({name: tensor.cpu() for name, tensor in network.state_dict().items()}, self.dir / "model.pt")
        for name in self.rows:
            sync(self.dir / f"{name}.csv")
        save(json.dumps(self.config | {"finished": True}, indent=2), self.dir / "config.json")
        self.config["finished"] = True
        self._delete_checkpoint()
        games = self.rows["episodes"]
        scored = [game for game in games if game["global_step"] > 0.9 * self.args.total_timesteps] or games[-1:]
        returns = [game["episodic_return"] for game in scored]
        print(f"Score: {np.mean(returns):.2f}, over the last {len(returns)} game(s)" if games else "No game ended")
        if cut := sum(game["cut"] for game in games):
            print(f"The frame limit cut {cut} of the run's {len(games)} game(s)")
        print(f"The run's files are in {self.dir}")

    def _adopt_config(self, saved: dict[str, Any]) -> None:
        """Continue the run that `saved` describes, unless this is another experiment."""
        old, new = saved | saved["args"], self.config | self.config["args"]
        names = {name: name for name in ("algorithm", "density")}
        names |= {name: flag(name) for name in self.config["args"] if name not in NOT_SETTINGS}
        changes = [f"{names[key]} was {old.get(key)}, not {new[key]}" for key in names if old.get(key) != new[key]]
        if changes:
            raise RunError(f"--run-dir {self.dir} holds another experiment: {'; '.join(changes)}")
        if not saved["finished"] and saved["script_hashes"][-1:] != self.config["script_hashes"]:
            print("warning: the script has changed since this run last stopped", file=sys.stderr)
            saved["script_hashes"] += self.config["script_hashes"]
        for package, now in self.config["versions"].items():
            if not saved["finished"] and not (before := str(saved["versions"].get(package))).endswith(now):
                print(f"warning: this run used {package} {before}, and goes on with {now}", file=sys.stderr)
                saved["versions"][package] = f"{before}, {now}"
        saved["devices"] = list(dict.fromkeys([*saved.get("devices", []), *self.config["devices"]]))
        self.config = saved

    def _replay_arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self.replay, name).view(np.uint8) for name in ("rows", "priorities", "block_sums")}

    def _restore(self, state: Any) -> None:
        try:
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
            for name, array in self._replay_arrays().items():
                array[:] = state["arrays"][name].numpy()
            self.saved_step, self.rows, self.frame_files = state["step"], state["rows"], state["frames"]
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise RunError(f"{self.dir / 'checkpoint.pt'} does not fit this run. Nothing was changed") from error
        for game in self.rows["episodes"]:  # format 1 did not record which games were cut, but their length tells
            game.setdefault(
                "cut", int(FRAME_SKIP * game["episodic_length"] + MAX_NOOPS >= self.args.max_episode_frames)
            )
        self.rng.bit_generator.state = state["rng"]
        vars(self.replay).update(state["replay"], steps=state["step"], game_start=state["step"], ready=state["step"])
        for first, end in self.frame_files.items():
            frames = load(self.dir / f"checkpoint.{first}.frames")
            self.replay.frames[np.arange(first, end) % len(self.replay.frames)] = frames.numpy()

    def _delete_checkpoint(self, keep: Collection[str] = ()) -> None:
        for path in [self.dir / "checkpoint.pt", *self.dir.glob("checkpoint.*.frames")]:
            if path.name not in keep:
                path.unlink(missing_ok=True)

    def _start_wandb(self) -> None:
        import wandb

        config = {name: value for name, value in self.config.items() if name not in ("args", "finished")}
        try:
            tracker = wandb.init(
                project=self.args.wandb_project_name,
                entity=self.args.wandb_entity,
                name=self.name,
                dir=self.dir.absolute(),  # W&B's service may have started in another directory
                config=config | self.config["args"],
                id=self.config.get("wandb_id"),
                resume="allow" if "wandb_id" in self.config else None,
            )
        except wandb.Error as error:
            cause = " ".join(str(error).split())
            raise RunError(f"--track failed. Run `wandb login`, or set WANDB_MODE=offline ({cause})") from error
        self.push(lambda kind, *_: tracker.finish(exit_code=int(kind is not None)))
        tracker.define_metric("*", step_metric="global_step")  # W&B's own step cannot go back on resuming
        self.wandb, self.config["wandb_id"] = tracker, tracker.id

    def _log(self, name: str, row: dict) -> None:
        self.rows[name].append(row)
        self._write_row(name, row)
        if self.wandb:
            self.wandb.log({key.replace("episodic_", "charts/episodic_"): value for key, value in row.items()})

    def _write_row(self, name: str, row: dict) -> None:
        writer = csv.DictWriter(self.files[name], row, lineterminator="\n")
        if not self.files[name].tell():
            writer.writeheader()
        writer.writerow(row)

    def _recent(self) -> str:
        returns = [game["episodic_return"] for game in self.rows["episodes"][-10:]]
        return f"return {np.mean(returns):.1f}" if returns else "no game yet"

    def _say_how_to_continue(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit) and not self.config["finished"]:
            run_dir = shlex.quote(str(self.dir))
            print(f"Stopped. The same command with --run-dir {run_dir} continues from step {self.saved_step}")


def main() -> None:
    for stop in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        train(tyro.cli(Args))
    except (RunError, OSError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError) as error:
        sys.exit(f"error: {error}".splitlines()[0])


if __name__ == "__main__":
    main()
