"""StaTeS-SQL on Atari: soft Q-learning that trusts a state's values as far as it has trained them.

    target = r + γ·mellowmax(Q(s′), β)        β = 1e-7 + κ·n(s′)

Q-learning bootstraps from max Q(s′), which may be noise. Mellowmax runs from the mean of Q to its maximum as β grows,
and n is a pseudo-count of value updates. β shapes the target, and never the acting. The rest is 1-step Rainbow.

    python states_sql_atari.py --env-id Breakout --run-dir runs/breakout    # needs cts.py; run it again to resume
    python states_sql_atari.py --shuffle-beta    # the control: the same temperatures, with no tie to the state

An independent implementation of Dailin Hu's MSc thesis, StaTeS-SQL (UC Irvine, 2022), whose equation numbers it cites.
"""

# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11,<3", "gymnasium>=1.2,<2", "ale-py>=0.11,<1", "opencv-python-headless>=4.10,<6", "numpy>=2,<3",
#     "pyzstd>=0.19,<1", "tyro>=1,<2", "pydantic>=2.7,<3", "filelock>=3.13,<5", "tqdm>=4.66,<5", "wandb>=0.32,<1",
# ]
# ///

import copy
import csv
import difflib
import gzip
import hashlib
import json
import os
import re
import shlex
import signal
import sys
import time
import zipfile
import zlib
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from importlib import import_module, metadata
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import ale_py
import cv2
import filelock
import gymnasium as gym
import numpy as np
import pyzstd
import torch
import tyro
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor, nn
from tqdm import tqdm

import cts

# ---- The method. Shapes: B batch, A actions, N atoms. ----


def inverse_temperature(count: Tensor, kappa: float, beta_min: float) -> Tensor:
    """β(s′) from the number of value updates that s′ has had (5.4). [B] → [B]."""
    return (beta_min + kappa * count).float()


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
    return metrics | {"temperature/entropy": entropy.mean() / np.log(next_q.shape[1])}


# ---- The flags ----

ALGORITHM, FORMAT_VERSION = "states_sql", 3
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

    kappa: NonNegative = 0.01  # κ, the growth of β with each counted value update
    beta_min: Positive = 1e-7  # β for a state that has never been updated
    shuffle_beta: bool = False  # permute β within each batch: the same temperatures, with no tie to the state
    density_size: Annotated[int, Field(ge=1, le=84)] = 42  # CTS, the density model, shrinks a frame to this side
    density_levels: Annotated[int, Field(ge=2, le=256)] = 8  # CTS's grey levels; its memory grows as their fifth power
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
    buffer_size: Steps = 1_000_000  # the most transitions that replay holds, at 0.5 to 3 kB each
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
    repeat_action_probability: Annotated[float, Field(ge=0, lt=1)] | None = None  # sticky actions; a v5 id has 0.25
    fire: bool = True  # press FIRE for the agent at a game's start and after a lost life, in games that have it
    max_episode_frames: Annotated[int, Field(gt=30, lt=2**31)] = 108_000  # a game is cut after this many frames

    run_dir: str | Path | None = None  # where the run's files go, or the run to continue; by default a new one in runs/
    checkpoint_frequency: Steps = 25_000  # save, and reseed, at the first game end after each such interval
    mix_code: bool = False  # continue a run, or accept it as finished, though another version of this file made it
    exp_name: str = SCRIPT.stem  # part of the run's name
    cuda: bool = True  # use a GPU if there is one
    compile: bool = False  # put acting and the loss through torch.compile, on a GPU with CUDA graphs
    torch_deterministic: bool = True  # keep cuDNN, and the code of --compile, to deterministic algorithms
    track: bool = False  # log to Weights & Biases too
    wandb_project_name: str = os.environ.get("WANDB_PROJECT", "states-sql")  # with --track: the W&B project
    wandb_entity: str | None = None  # with --track: the W&B team


# ---- The environment, the network and replay ----

SIDE, STACK, FRAME_SKIP, MAX_NOOPS = 84, 4, 4, 30


class AtariSteps(gym.Wrapper):
    """The steps of Mnih et al. (2015): four frames, seen as the brighter of the last two, since sprites flicker.

    An episode is a whole game, and a lost life only sets info["life_lost"]. Unlike gymnasium's AtariPreprocessing, a
    game's last step returns its own frame, from which a cut game bootstraps. With `fire`, the serve is part of
    `reset` and of a step that loses a life. It bypasses sticky actions, and its reward goes to the adjoining step.
    """

    def __init__(self, env: gym.Env, fire: bool) -> None:
        super().__init__(env)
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
            self._hold(self.serve, self.unwrapped)
        return np.maximum(self.previous, self.screen), info

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        lives = self.ale.lives()
        terminated, truncated, info = self._hold(action, self.env)
        life_lost = self.ale.lives() < lives
        if life_lost and self.serve is not None and not (terminated or truncated):
            terminated, truncated, info = self._hold(self.serve, self.unwrapped)
        reward, self.reward = self.reward, 0.0
        return np.maximum(self.previous, self.screen), reward, terminated, truncated, info | {"life_lost": life_lost}

    def _hold(self, action: int, env: gym.Env) -> tuple[bool, bool, dict]:
        """Hold an action for four frames, or until the game ends."""
        for _ in range(FRAME_SKIP):
            self.previous = self.screen
            self.screen, reward, terminated, truncated, info = env.step(action)
            self.reward += float(reward)
            if terminated or truncated:
                break
        return terminated, truncated, info


def make_env(env_id: str, max_episode_frames: int = 108_000, fire: bool = True, sticky: float | None = None) -> gym.Env:
    """A game whose state is its last four frames, as uint8 [4, 84, 84]. Its statistics are of unclipped rewards."""
    env_id, sticky = find_game(env_id, sticky)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    options: dict = {"frameskip": 1, "repeat_action_probability": 0.0, "max_num_frames_per_episode": max_episode_frames}
    env = gym.make(env_id, obs_type="grayscale", **options).unwrapped
    if sticky or (sticky is None and env_id.endswith("v5")):
        env = gym.wrappers.StickyAction(env, sticky or 0.25)  # at each frame, the last action stays with this chance
    env = gym.wrappers.ResizeObservation(AtariSteps(env, fire), (SIDE, SIDE))
    return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.FrameStackObservation(env, STACK))


class NoisyLinear(nn.Linear):
    """A layer with weights μ + σ·f(ε_out)·f(ε_in)ᵀ (Fortunato et al., 2017). In eval mode it has no noise."""

    def __init__(self, inputs: int, outputs: int, noise_std: float) -> None:
        super().__init__(inputs, outputs)  # μ
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), noise_std / inputs**0.5))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), noise_std / inputs**0.5))
        self.noise_in = nn.Buffer(torch.zeros(inputs))
        self.noise_out = nn.Buffer(torch.zeros(outputs))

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
        self.support = nn.Buffer(torch.linspace(args.v_min, args.v_max, args.n_atoms)) if args.distributional else None
        for layer in self.modules():
            if args.init == "glorot" and isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, obs: Tensor) -> Tensor:
        pixels = obs.to(torch.float32, memory_format=torch.channels_last, copy=True)  # the fastest layout
        features = self.torso(pixels.mul_(self.pixel_scale)).movedim(1, 3).flatten(1)  # in memory order, so no copy
        out = self.advantage(features).unflatten(1, (-1, self.n_atoms))  # [B, A, N]
        if self.value is not None:
            out = self.value(features)[:, None] + out - out.mean(1, keepdim=True)
        return out.squeeze(2) if self.support is None else out.log_softmax(2)

    def q_values(self, out: Tensor) -> Tensor:
        """Q = Σ z·p, from what `forward` returned."""
        return out if self.support is None else (out.exp() * self.support).sum(-1)


class Batch(NamedTuple):
    obs: Tensor  # [B, 4, 84, 84]: s
    actions: Tensor  # [B]
    rewards: Tensor  # [B]: R, the discounted sum of k ≤ n rewards
    discounts: Tensor  # [B]: γᵏ, or 0 after a lost life or game over
    next_obs: Tensor  # [B, 4, 84, 84]: s′, k steps after s
    weights: Tensor  # [B]: importance weights


class Replay:
    """Prioritised n-step replay; uniform if alpha = 0. A transition is compressed whole, from 56 kB to 1 or so."""

    STATE = np.dtype((np.uint8, (STACK, SIDE, SIDE)))
    RECORD = np.dtype([("obs", STATE), ("actions", "i8"), ("rewards", "f4"), ("discounts", "f4"), ("next_obs", STATE)])
    BLOCK = 256

    def __init__(self, capacity: int, n_step: int, gamma: float, alpha: float, device: torch.device) -> None:
        self.capacity, self.n_step, self.gamma, self.alpha, self.device = capacity, n_step, gamma, alpha, device
        self.records = [b""] * capacity  # a ring of compressed transitions
        self.priorities = np.zeros((capacity // self.BLOCK + 1) * self.BLOCK)  # padded to whole blocks
        self.waiting: list[tuple] = []  # the latest steps, which still lack some of their n rewards
        self.steps, self.max_priority = 0, 1.0

    def add(self, obs: np.ndarray, action: int, reward: float, next_obs: np.ndarray, terminal: bool, cut: bool) -> None:
        """Store the next step. A terminal one ends the sum of rewards and the bootstrap; a cut game, only the sum."""
        slot = self.steps % self.capacity
        self.steps += 1
        self.priorities[slot] = 0  # until its transition is whole
        self.waiting.append((slot, obs, action, reward))
        while self.waiting and (terminal or cut or len(self.waiting) == self.n_step):
            total = sum(self.gamma**k * r for k, (*_, r) in enumerate(self.waiting))  # R (6.1)
            discount = 0.0 if terminal else self.gamma ** len(self.waiting)
            first_slot, first_obs, first_action, _ = self.waiting.pop(0)
            record = np.array((first_obs, first_action, total, discount, next_obs), self.RECORD)
            self.records[first_slot] = pyzstd.compress(record.tobytes(), level_or_option=1)
            self.priorities[first_slot] = self.max_priority**self.alpha

    def sample(self, batch_size: int, importance: float, rng: np.random.Generator) -> tuple[np.ndarray, Batch]:
        """Draw slots in proportion to their priorities. It is faster to draw a block first, and then a slot in it."""
        by_block = self.priorities.reshape(-1, self.BLOCK)
        cumulative = by_block.sum(1).cumsum()
        blocks = cumulative.searchsorted(rng.random(batch_size) * cumulative[-1], side="right")
        cumulative = by_block[blocks].cumsum(1)
        slots = blocks * self.BLOCK + (cumulative <= rng.random((batch_size, 1)) * cumulative[:, -1:]).sum(1)
        priorities = self.priorities[slots]
        weights = (priorities / priorities.min()) ** -importance  # (N·P)^−importance, over the batch's largest

        records = np.frombuffer(bytearray().join(pyzstd.decompress(self.records[slot]) for slot in slots), self.RECORD)
        arrays = {name: records[name] for name in self.RECORD.names or ()} | {"weights": weights.astype(np.float32)}
        for name in "obs", "next_obs":  # only for speed: the same states, with their channels last in memory
            planes = records[name].reshape(batch_size, STACK, -1).swapaxes(0, 1)
            arrays[name] = cv2.merge(list(planes)).reshape(-1, SIDE, SIDE, STACK).transpose(0, 3, 1, 2)
        return slots, Batch(**{k: torch.from_numpy(x).to(self.device, non_blocking=True) for k, x in arrays.items()})

    def update_priorities(self, slots: np.ndarray, errors: np.ndarray) -> None:
        errors = errors.astype(np.float64).clip(min=1e-6)
        self.max_priority = max(self.max_priority, float(errors.max()))
        self.priorities[slots] = errors**self.alpha

    def state_dict(self) -> dict[str, Any]:
        """Only between games, when no step is waiting."""
        joined = torch.frombuffer(bytearray().join(self.records), dtype=torch.uint8)
        ends = torch.tensor([len(record) for record in self.records]).cumsum(0)
        state = {"joined": joined, "ends": ends, "priorities": torch.from_numpy(self.priorities)}
        return state | {"steps": self.steps, "max_priority": self.max_priority}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.records = [record.tobytes() for record in np.split(state["joined"].numpy(), state["ends"][:-1].tolist())]
        self.priorities = state["priorities"].numpy()
        self.steps, self.max_priority = state["steps"], state["max_priority"]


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
        self.draw_noise()
        if args.compile:
            options: dict = {"triton.cudagraphs": device.type == "cuda", "deterministic": args.torch_deterministic}
            for name in "policy", "loss":
                setattr(self, name, torch.compile(getattr(self, name), options=options, fullgraph=True, dynamic=False))

    def draw_noise(self) -> None:
        for layer in self.modules():  # of both networks
            if isinstance(layer, NoisyLinear):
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
            losses = errors = nn.functional.kl_div(taken, target, reduction="none").sum(1)
        loss = (batch.weights * losses).mean()
        return Update(loss, errors.detach(), self.online.q_values(taken.detach()), choosing_q)

    def update(self, batch: Batch, beta: Tensor) -> Update:
        result = self.loss(batch, beta)
        result.loss.backward()
        norm = nn.utils.get_total_norm(weight.grad for weight in self.online.parameters() if weight.grad is not None)
        if norm.is_cuda or norm > 10:  # a GPU always clips, as it would have to wait to learn the norm
            nn.utils.clip_grads_with_norm_(self.online.parameters(), 10, norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return result._replace(loss=result.loss.detach())


def reseed(env: gym.Env, rng: np.random.Generator) -> np.ndarray:
    """Start a game with torch and the emulator seeded from `rng`, the only generator that a checkpoint saves."""
    torch.manual_seed(int(rng.integers(2**63)))
    return env.reset(seed=int(rng.integers(2**63)))[0]


def train(args: Args, density: Any = None) -> Path:
    """Train, or continue the run in `args.run_dir`, and return that directory."""
    args = checked(args)
    env = make_env(args.env_id, args.max_episode_frames, args.fire, args.repeat_action_probability)
    with env, ExitStack() as cleanup:
        set_up_torch(args, cleanup)
        torch.manual_seed(args.seed)  # for the first weights
        rng = np.random.default_rng(args.seed)
        device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        n_actions = int(gym.spaces.flatdim(env.action_space))
        agent = Agent(args, n_actions, device)
        alpha = args.prioritized_replay_alpha if args.prioritized else 0.0
        replay = Replay(min(args.buffer_size, args.total_timesteps), args.n_step, args.gamma, alpha, device)
        if density is None:  # or else any nn.Module with update(frames) and pseudo_count(frames), on uint8 [B, 84, 84]
            density = cts.CTS(args.density_size, args.density_levels)
        parts = {"agent": agent, "optimizer": agent.optimizer, "replay": replay, "density": density.to(device)}
        run = Run(args, parts, rng, cleanup)
        if run.config["finished"]:
            print("This run has already finished")
            return run.dir

        steps = run.resume()  # from step 1, or with `parts` and `rng` as they were at the checkpoint
        obs = reseed(env, rng)
        for step in steps:
            progress = step / args.total_timesteps
            epsilon = np.interp(progress, [0, args.exploration_fraction], [args.start_e, args.end_e])
            explore = (args.noisy_epsilon or not args.noisy) and rng.random() < epsilon
            action = int(rng.integers(n_actions)) if explore else agent.act(obs)
            next_obs, reward, terminated, truncated, info = env.step(action)
            clipped_reward = min(max(float(reward), -1), 1)
            terminal = terminated or info["life_lost"]  # a cut game is not terminal, and bootstraps
            replay.add(obs, action, clipped_reward, next_obs, terminal, truncated)
            obs = next_obs

            if step % args.train_frequency == 0:
                agent.draw_noise()  # for this update, and for acting until the next
            if step % args.train_frequency == 0 and step > args.learning_starts:
                importance = args.prioritized_replay_beta + progress * (1 - args.prioritized_replay_beta)
                slots, batch = replay.sample(args.batch_size, importance, rng)
                count = density.pseudo_count(batch.next_obs[:, -1])  # query s′, whose value the target trusts...
                density.update(batch.obs[:, -1])  # ...and count s, whose value this step updates
                beta = inverse_temperature(count, args.kappa, args.beta_min)
                live = batch.discounts > 0  # a terminal s′ has a β that no target uses
                if args.shuffle_beta:
                    beta[live] = beta[live][torch.randperm(int(live.sum()), device=device)]
                update = agent.update(batch, beta)
                errors = update.errors.cpu().numpy()  # waits for the device
                require(errors.max() < 1e19, f"the loss is not finite at step {step}. Try a lower --learning-rate")
                replay.update_priorities(slots, errors)
                if step % 100 < args.train_frequency or step + args.train_frequency > args.total_timesteps:
                    metrics = {"losses/td_loss": update.loss, "losses/q_values": update.q.mean()}
                    if live.any():
                        metrics |= temperature_metrics(update.choosing_q[live], beta[live])
                        metrics["temperature/pseudo_count"] = count[live].double().quantile(0.5)
                    run.log_metrics(step, metrics)
            if step % args.target_network_frequency == 0:
                agent.target.load_state_dict(agent.online.state_dict())

            if terminated or truncated:
                run.log_game(step, info["episode"]["r"], info["episode"]["l"], cut=not terminated)
                if step // args.checkpoint_frequency > run.saved_step // args.checkpoint_frequency:
                    run.save_checkpoint(step)
                    obs = reseed(env, rng)  # as a resume from this checkpoint does
                else:
                    obs, _ = env.reset()
        run.finish({"model.pt": agent.online, "density.pt.gz": density})
    return run.dir


# ==== Nothing below changes what is learned: checks, speed, the run's files and resuming. Skip it freely. ====

SOURCES = [SCRIPT, Path(cts.__file__)]  # a run is tied to the code in these files
CODE = "".join(file.read_text("utf-8-sig") for file in SOURCES) if SCRIPT.is_file() else str(time.time())  # a notebook
NOT_SETTINGS = {"run_dir", "mix_code", "exp_name", "cuda", "compile", "torch_deterministic"}  # a resume may change them
NOT_SETTINGS |= {"track", "wandb_project_name", "wandb_entity"}
EMPTY_LOGS = {"episodes.csv": "global_step,episodic_return,episodic_length,cut\n", "metrics.csv": "global_step\n"}
FILES = *EMPTY_LOGS, "config.json", "checkpoint.pt", "model.pt", "density.pt.gz"


class RunError(ValueError):
    """A fault that the user can mend. The command line shows it as one line."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise RunError(message)


def flag(name: Any) -> str:
    return f"--{name}".replace("_", "-")


def find_game(env_id: str, repeat_action_probability: float | None = None) -> tuple[str, float | None]:
    """These two flags, with a game's one id: its v5 for sticky actions, and else its NoFrameskip-v4 if it has one."""
    games = {game.lower(): game for game in re.findall(r"ALE/(\w+)-v5", " ".join(gym.registry))}
    games |= {"montezumasrevenge": "MontezumaRevenge", "robottank": "Robotank", "jamesbond007": "Jamesbond"}
    games |= {"pitfallii": "Pitfall2", "3dtictactoe": "TicTacToe3D", "upanddown": "UpNDown"}
    typed = re.sub(r"ale_py:|[\W_]", "", env_id.lower())
    name = re.sub(r"^ale|(noframeskip|deterministic)?(v[045])?$", "", typed)
    if name not in games:
        nearest = ", ".join(games[match] for match in difflib.get_close_matches(name, games, cutoff=0))
        raise RunError(f"--env-id {env_id!r} is no Atari game (states_sql.py takes others). The nearest are {nearest}")
    v4, v5 = f"{games[name]}NoFrameskip-v4", f"ALE/{games[name]}-v5"
    if typed.endswith(("v0", "v5")) or (typed.startswith("ale") and not typed.endswith("v4")):
        return v5, repeat_action_probability
    return (v4, repeat_action_probability) if v4 in gym.registry else (v5, repeat_action_probability or 0.0)


def checked(args: Args) -> Args:
    """Refuse flags that cannot work, and return a copy with the game under its one id."""
    try:
        args = TypeAdapter(type(args)).validate_python(asdict(args))
    except ValidationError as error:
        fault = error.errors()[0]
        raise RunError(f"{flag(fault['loc'][0])} {fault['input']}: {fault['msg']}") from None
    side = SIDE
    for kernel, stride in zip(args.kernels, args.strides):
        side = (side - kernel) // stride + 1
    layers_match = len(args.channels) == len(args.kernels) == len(args.strides) > 0
    longest_return = min(args.learning_starts + 1, args.buffer_size)
    updates = args.total_timesteps // args.train_frequency - args.learning_starts // args.train_frequency
    for name in "start_e", "end_e", "exploration_fraction":
        if getattr(args, name) != getattr(Args, name):
            require(args.noisy_epsilon or not args.noisy, f"{flag(name)} needs --no-noisy or --noisy-epsilon")
    require(layers_match, "--channels, --kernels and --strides need one value each for every layer")
    require(side >= 1, f"--kernels and --strides do not fit a frame of {SIDE} pixels a side")
    require(np.float32(args.v_min) < np.float32(args.v_max), "--v-min must be below --v-max")
    require(args.n_step <= longest_return, "--n-step is too long for --learning-starts or --buffer-size")
    require(updates > 0, f"--learning-starts {args.learning_starts} leaves no update within --total-timesteps")
    require(updates * args.batch_size < 2**31 - 1, "--total-timesteps makes more updates than CTS can count")
    env_id, chance = find_game(args.env_id, args.repeat_action_probability)
    return replace(args, env_id=env_id, repeat_action_probability=chance)


def set_up_torch(args: Args, cleanup: ExitStack) -> None:
    """Set torch up for training. `cleanup` gives it back to the calling program as it was."""
    cleanup.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_available() else 0)))
    cleanup.callback(setattr, torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)
    cleanup.callback(torch.set_flush_denormal, sys.float_info.min / 2 == 0)  # true if they are flushed now
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.set_flush_denormal(True)  # or Adam's moments for dead units decay to denormals, which a CPU is slow on
    torch.empty(31 << 20, dtype=torch.uint8)  # once glibc has freed 31 MiB, it reuses the gradients' memory


def save(content: Any, path: Path) -> None:
    """Write text or tensors, so that `path` is at every moment either its old self or its new one."""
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
    except (OSError, RuntimeError) as error:  # torch wraps the system's error in its own
        raise RunError(f"cannot write {path}: {getattr(error, 'strerror', error.__context__ or error)}") from error
    finally:
        partial.unlink(missing_ok=True)


def read_config(run_dir: Path) -> dict[str, Any]:
    try:
        config = json.loads((run_dir / "config.json").read_bytes())
        found = config["format_version"]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise RunError(f"{run_dir / 'config.json'} is missing or damaged. Nothing was changed") from error
    way_on = f"python -m cleanrl_style.upgrade {shlex.quote(str(run_dir))}"
    require(found == FORMAT_VERSION or (found == 2 and config["finished"]), f"format {found} needs `{way_on}`")
    return config


class Run:
    """A run's directory: its config, logs and checkpoint, with the progress bar and W&B."""

    def __init__(self, args: Args, parts: dict[str, Any], rng: np.random.Generator, cleanup: ExitStack) -> None:
        """Claim the directory. It must be free, or hold this same experiment."""
        self.args, self.parts, self.rng, self.cleanup = args, parts, rng, cleanup
        self.name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name[:50]}__{args.seed}")
        self.dir = Path(args.run_dir or f"runs/{self.name}__{datetime.now():%Y%m%d-%H%M%S-%f}").expanduser()
        self.dir.mkdir(parents=True, exist_ok=True)
        if os.access(self.dir, os.W_OK):  # a finished run may be read-only
            cleanup.enter_context(filelock.FileLock(self.dir / ".lock", timeout=0))
        density = parts["density"]
        self.config: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "defaults_version": 3,  # rises when a default or a preset changes: a report names a run by its own
            "algorithm": ALGORITHM,
            "density": f"{type(density).__name__}({density.extra_repr()})",
            "script": SCRIPT.name,
            "script_hashes": [hashlib.sha256(CODE.encode()).hexdigest()],
            "versions": {package: metadata.version(package) for package in ("torch", "gymnasium", "ale-py", "numpy")},
            "devices": [torch.cuda.get_device_name() if parts["agent"].device.type == "cuda" else "cpu"],
            "finished": False,
            "args": json.loads(json.dumps(asdict(args), default=str)),
        }
        is_own = type(density) is not cts.CTS or density.frames_seen > 0  # then its scalars and shapes identify it
        held = dict(density.named_buffers(), **vars(density), n_weights=sum(map(torch.numel, density.parameters())))
        plain = {k: getattr(x, "shape", ()) or x for k, x in held.items() if np.isscalar(x) or torch.is_tensor(x)}
        self.config["density_settings"] = {name: format(x) for name, x in plain.items()} if is_own else None
        if any((self.dir / name).exists() for name in FILES):
            self._adopt(read_config(self.dir))

    def _adopt(self, stored: dict[str, Any]) -> None:
        """Refuse another experiment or other code. Record the code, device and packages that the run goes on with."""
        old, new = stored | stored["args"], self.config | self.config["args"]
        names = {name: name for name in ("algorithm", "density", "density_settings") if name in stored}
        names |= {name: flag(name) for name in self.config["args"] if name not in NOT_SETTINGS}
        changes = [f"{names[n]} was {old.get(n)}, not {new.get(n)}" for n in names if old.get(n) != new.get(n)]
        require(not changes, f"--run-dir {self.dir} holds another experiment: {'; '.join(changes)}")
        allowed = self.args.mix_code or old["script_hashes"][-1:] == new["script_hashes"]
        require(allowed, f"--run-dir {self.dir} was made by other code. Choose another, or add --mix-code to go on")
        for history in "script_hashes", "devices":
            if stored[history][-1:] != new[history]:
                stored[history] += new[history]
        for package, now in new["versions"].items():
            if not stored["versions"][package].endswith(now):
                stored["versions"][package] += f", {now}"
        self.config = stored

    def resume(self) -> tqdm:
        """Take every part, the generator and the logs back to any checkpoint. Returns the steps that are left."""
        self.owner = {"args": self.config["args"], "first_code": self.config["script_hashes"][0]}
        state: dict[str, Any] = {"step": 0, "returns": {}, "logs": EMPTY_LOGS}
        path = self.dir / "checkpoint.pt"
        if path.exists():
            require(zipfile.is_zipfile(path) and not zipfile.ZipFile(path).testzip(), f"{path} is damaged")
            state = torch.load(path, map_location="cpu", weights_only=True)  # runs no code
            require(self.owner.items() <= state.items(), f"{path} is from another run")
            self.rng.bit_generator.state = state["rng"]
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
        self.saved_step, self.returns = state["step"], state["returns"]  # each episode's, by its last step
        self.track = self._start_wandb().log if self.args.track else lambda row: None
        save(json.dumps(self.config, indent=2), self.dir / "config.json")
        for name, text in state["logs"].items():
            save(text, self.dir / name)
        print(f"Training on {self.parts['agent'].device} from step {self.saved_step} in {self.dir}", flush=True)
        self.cleanup.push(self._say_how_to_continue)
        self.last_step, self.last_time = self.saved_step, time.monotonic()
        total, interval = self.args.total_timesteps, 0.1 if sys.stdout.isatty() else 30
        steps = range(self.saved_step + 1, total + 1)
        self.bar = tqdm(steps, total=total, initial=self.saved_step, unit="step", mininterval=interval, file=sys.stdout)
        return self.cleanup.enter_context(self.bar)

    def save_checkpoint(self, step: int) -> None:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        state |= {"step": step, "rng": self.rng.bit_generator.state, "returns": self.returns}
        state["logs"] = {name: (self.dir / name).read_text("utf-8") for name in EMPTY_LOGS}
        save(state | self.owner, self.dir / "checkpoint.pt")
        self.saved_step = step

    def finish(self, models: dict[str, nn.Module]) -> None:
        for name, model in models.items():
            save(model.cpu().state_dict(), self.dir / name)
        for name in EMPTY_LOGS:
            save((self.dir / name).read_text("utf-8"), self.dir / name)  # on the disk before the checkpoint goes
        self.config["checksums"] = {name: zlib.crc32((self.dir / name).read_bytes()) for name in models}
        self.config |= {"finished": True, "games": len(self.returns), "total_return": sum(self.returns.values())}
        self.config["step_weighted_return"] = sum(step * score for step, score in self.returns.items())
        save(json.dumps(self.config, indent=2), self.dir / "config.json")
        (self.dir / "checkpoint.pt").unlink(missing_ok=True)
        late = [score for step, score in self.returns.items() if step > 0.9 * self.args.total_timesteps]
        if scores := late or list(self.returns.values())[-1:]:
            print(f"Score: {np.mean(scores):.2f}, over the last {len(scores)} episode(s)")
            self.track({"global_step": self.args.total_timesteps, "score": np.mean(scores)})

    def log_game(self, step: int, score: float, length: int, cut: bool) -> None:
        self.returns[step] = float(score)
        self._log("episodes.csv", step, {"episodic_return": score, "episodic_length": length, "cut": int(cut)})
        self.bar.set_postfix_str(f"return {np.mean(list(self.returns.values())[-10:]):.1f}", refresh=False)

    def log_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        if "losses/td_loss" in metrics:
            speed = (step - self.last_step) / max(time.monotonic() - self.last_time, 1e-6)
            metrics = {"charts/SPS": round(speed, 1)} | metrics
            self.last_step, self.last_time = step, time.monotonic()
        self._log("metrics.csv", step, {name: float(f"{float(value):.7g}") for name, value in metrics.items()})

    def _log(self, name: str, step: int, values: dict[str, float]) -> None:
        """Add a row to a CSV file, and send it to W&B. A new name gets a new column."""
        row = {"global_step": step} | values
        with (self.dir / name).open("r+", encoding="utf-8", newline="") as file:
            columns = next(csv.reader(file))
            new_columns = [column for column in row if column not in columns]
            writer = csv.DictWriter(file, columns + new_columns, lineterminator="\n")
            if new_columns:
                earlier_rows = list(csv.DictReader(file, columns))
                file.seek(0)
                writer.writeheader()
                writer.writerows(earlier_rows)
            file.seek(0, os.SEEK_END)
            writer.writerow(row)
        self.track({key.replace("episodic_", "charts/episodic_"): value for key, value in row.items()})

    def _start_wandb(self) -> Any:
        private = {"console": "off", "host": "", "disable_git": True, "save_code": False}
        private |= {"x_disable_meta": True, "x_disable_stats": True, "x_save_requirements": False}
        config = self.config | self.config["args"]
        tracker = import_module("wandb").init(
            project=self.args.wandb_project_name,
            entity=self.args.wandb_entity,
            name=os.environ.get("WANDB_NAME", self.name),
            dir=os.path.abspath(os.environ.get("WANDB_DIR", self.dir)),
            config={name: value for name, value in config.items() if name not in ("args", "finished", "run_dir")},
            id=self.config.get("wandb_id"),
            settings=private | {"resume": "allow", "reinit": "create_new"},  # the caller's own run stays open
        )
        self.cleanup.push(lambda error, *_: tracker.finish(exit_code=int(error is not None)))
        tracker.define_metric("*", step_metric="global_step")  # W&B's own step cannot go back on resuming
        self.config["wandb_id"] = tracker.id
        return tracker

    def _say_how_to_continue(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            print(f"To continue from step {self.saved_step}, run it again with --run-dir {shlex.quote(str(self.dir))}")


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # a pipe on Windows has no Greek letters
    for stop in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        print(f"The run's files are in {train(tyro.cli(Args))}")
    except Exception as error:
        library = type(error).__module__
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate", str(error)):
            sys.exit("error: out of memory. Lower --buffer-size, --batch-size, --hidden-units or --density-levels")
        if library.startswith(("torch._dynamo", "torch._inductor")):
            sys.exit(f"error: --compile failed: {getattr(error, 'inner_exception', error)}".splitlines()[0])
        if isinstance(error, RunError | OSError | ImportError | torch.AcceleratorError) or library.startswith("wandb"):
            sys.exit(f"error: {error}".splitlines()[0])
        raise  # a fault in the code, which needs its traceback


if __name__ == "__main__" and "__file__" in globals():  # in a notebook, call train(Args(...))
    main()
