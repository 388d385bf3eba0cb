"""StaTeS-SQL on any Gymnasium task with discrete actions: a DQN that trusts a state's values as far as it trained them.

DQN's target is r + γ·max Q(s′). Here it is r + γ·mellowmax(Q(s′), β), with β = β_min + κ·n(s′). Mellowmax runs from the
mean of Q to its maximum as β grows, and n counts a state's value updates. β shapes the target, and never the acting.

    python states_sql.py --env-id Acrobot-v1               # needs cts.py; also MinAtar/Breakout-v1, or module:Env-v0
    python states_sql.py --kappa 0 --beta-min 1e9          # DQN
    python states_sql.py --kappa 0 --beta-min 10           # a fixed β
    python states_sql.py --counter clock --kappa 0.0001    # β linear in time: κ·batch size·updates
    python states_sql.py --shuffle-beta                    # the control: the same β, with no tie to the state

An independent implementation of Algorithm 1 in Dailin Hu's MSc thesis, StaTeS-SQL (UC Irvine, 2022).
It needs: pip install torch gymnasium numpy tyro pydantic filelock tqdm wandb    # and minatar, to use it
"""

import copy
import csv
import hashlib
import json
import os
import sys
import zlib
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
import wandb
from filelock import FileLock
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor, nn
from tqdm import trange

import cts

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, lt=2**31)]


@dataclass
class Args:
    env_id: str = "CartPole-v1"  # a task with discrete actions, and vectors, discrete values or small images to see
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1  # seeds the weights, the counter, acting and the task
    total_timesteps: Count = 100_000  # the length of the run
    kappa: Annotated[float, Field(ge=0, le=1e20)] = 0.01  # κ, the growth of β with each counted value update
    beta_min: Annotated[float, Field(ge=1e-10, le=1e20)] = 1e-7  # β for a state that has never been updated
    shuffle_beta: bool = False  # permute β among each batch's transitions that bootstrap
    counter: Literal["auto", "hash", "clock"] = "auto"  # auto is CTS for binary images, and else hash
    hash_bits: Annotated[int, Field(ge=1, le=1024)] = 16  # for real-valued states: more bits make smaller cells
    learning_rate: Annotated[Share, Field(gt=0)] = 5e-4  # Adam's step size
    anneal_lr: bool = False  # lower the step size linearly, to 0 at the end of the run
    gamma: Share = 0.99  # the discount factor
    hidden_units: tuple[Count, ...] = (120, 84)  # each hidden layer's width
    buffer_size: Count = 100_000  # the most transitions that replay holds
    batch_size: Count = 32  # transitions in an update
    learning_starts: Count = 1_000  # steps played before the first update
    train_frequency: Count = 4  # steps between updates
    target_network_frequency: Count = 500  # steps between copies to the target network
    start_e: Share = 1.0  # the first ε
    end_e: Share = 0.05  # the last ε
    exploration_fraction: Share = 0.2  # the share of the run over which ε falls
    max_episode_steps: Count | None = None  # cut a game here; by default at the task's own limit, or else at 10,000
    run_dir: str | Path | None = None  # where the run's files go; by default a new folder in runs/
    track: bool = False  # log to Weights & Biases too, in the project that WANDB_PROJECT names or else states-sql


# ---- The method and its training loop ----


def mellowmax(q: Tensor, beta: Tensor) -> Tensor:
    """log(mean exp(β·q))/β (2.4), in a form that stays accurate at any β, as logsumexp does not. [B, A], [B] → [B]."""
    best = q.amax(1)
    gaps = beta[:, None] * (q - best[:, None])
    return best + gaps.expm1().mean(1).log1p() / beta


def train(args: Args, counter: Any = None) -> Path:
    """Returns the run's directory. `counter` may be any nn.Module with pseudo_count(obs) → [B] and update(obs)."""
    args = checked(args)
    with make_env(args) as env, torch.random.fork_rng([]), ExitStack() as cleanup:
        run = Run(args, counter, cleanup)
        if run.finished:
            return run.dir
        torch.manual_seed(args.seed)
        rng = np.random.default_rng(args.seed)
        n_actions = int(gym.spaces.flatdim(env.action_space))
        online = QNetwork(args, env.observation_space, n_actions)
        target = copy.deepcopy(online).requires_grad_(False)
        optimizer = torch.optim.Adam(online.parameters(), args.learning_rate, fused=True)
        replay = make_replay(args.buffer_size, env.observation_space)

        obs, _ = env.reset(seed=args.seed)
        for step in run.steps():
            epsilon = np.interp(step / args.total_timesteps, [0, args.exploration_fraction], [args.start_e, args.end_e])
            if rng.random() < epsilon:
                action = int(rng.integers(n_actions))
            else:
                with torch.no_grad():
                    action = int(online(torch.from_numpy(obs[None])).argmax())
            next_obs, reward, terminated, truncated, info = env.step(action)
            replay[(step - 1) % args.buffer_size] = (obs, action, reward, next_obs, terminated)  # a cut game bootstraps
            obs = next_obs
            if terminated or truncated:
                run.log_game(step, info["episode"]["r"], info["episode"]["l"], cut=not terminated)
                obs, _ = env.reset()

            if step > args.learning_starts and step % args.train_frequency == 0:
                slots = rng.integers(min(step, args.buffer_size), size=args.batch_size)
                batch = {name: torch.from_numpy(replay[name][slots]) for name in TRANSITION}
                beta = torch.full((args.batch_size,), args.beta_min)
                if args.kappa > 0:
                    if counter is None:  # not before now, as it scales its cells to the states seen so far
                        counter = make_counter(args, env.observation_space, torch.tensor(replay["obs"][:step]))
                    beta += args.kappa * counter.pseudo_count(batch["next_obs"])  # query s′, whose value is trusted...
                    counter.update(batch["obs"])  # ...and count s, whose value this step updates
                if args.shuffle_beta:
                    (live,) = torch.where(batch["terminal"] == 0)  # a terminal s′ has a β that no target uses
                    beta[live] = beta[live][torch.randperm(len(live))]

                next_q = target(batch["next_obs"])
                td_target = batch["reward"] + args.gamma * (1 - batch["terminal"]) * mellowmax(next_q, beta)
                q = online(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
                loss = nn.functional.mse_loss(q, td_target)
                if args.anneal_lr:
                    optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - step / args.total_timesteps)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if step % 100 < args.train_frequency or step + args.train_frequency > args.total_timesteps:
                    run.log_update(step, loss.detach(), q.detach(), next_q, beta)
            if step % args.target_network_frequency == 0:
                target.load_state_dict(online.state_dict())
        run.finish({"model.pt": online, "density.pt": counter})
    return run.dir


# ---- Counting states ----


class HashCounter(nn.Module):
    """Counts states by their side of `bits` random planes (Tang et al., 2017), or with None by their integer values."""

    def __init__(self, first_obs: Tensor, bits: int | None) -> None:
        super().__init__()
        self.exact = bits is None
        std, mean = torch.std_mean(first_obs.flatten(1), 0, correction=0)
        scale = torch.where(std > 0, std, 1)
        self.mean = nn.Buffer(mean)
        self.planes = nn.Buffer(torch.randn(len(scale), bits or 0) / scale[:, None])
        self.offsets = nn.Buffer(torch.randn(bits or 0))
        n_digits = len(scale) if bits is None else bits
        self.weights = nn.Buffer(torch.randint(2**62, (n_digits,)))  # a weighted sum of a state's digits names its cell
        self.counts: Counter[int] = Counter()

    def cells(self, obs: Tensor) -> list[int]:
        digits = obs.flatten(1)
        if not self.exact:
            digits = (digits - self.mean) @ self.planes > self.offsets
        return (digits.long() * self.weights).sum(1).tolist()

    def pseudo_count(self, obs: Tensor) -> Tensor:
        return torch.tensor([self.counts[cell] for cell in self.cells(obs)])

    def update(self, obs: Tensor) -> None:
        self.counts.update(self.cells(obs))

    def get_extra_state(self) -> dict[int, int]:
        return dict(self.counts)

    def set_extra_state(self, counts: dict[int, int]) -> None:
        self.counts = Counter(counts)


def make_counter(args: Args, space: Any, first_obs: Tensor) -> nn.Module:
    if args.counter == "clock":
        return HashCounter(first_obs, bits=0)  # with no plane, all states share one cell
    if len(space.shape) == 3:
        height, width, channels = space.shape
        if args.counter == "auto" and space.dtype == bool and height == width and channels <= 10:
            return cts.ChannelCTS(size=height, levels=channels + 1)
    elif space.dtype.kind in "biu":  # booleans or integers
        return HashCounter(first_obs, bits=None)
    return HashCounter(first_obs, args.hash_bits)


# ---- The task, the network and replay ----


def make_env(args: Args, **options: Any) -> gym.Env:
    """The task, with a time limit. Observations are images [H, W, C], or else vectors, with discrete values one-hot."""
    try:
        if args.env_id.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gym.registry:
            import_module("minatar.gym").register_envs()
        env = gym.make(args.env_id, max_episode_steps=args.max_episode_steps, **options)
        size = gym.spaces.flatdim(env.observation_space)
    except (gym.error.Error, ImportError, ValueError) as error:
        raise RunError(f"--env-id {args.env_id}: {error} (for Atari, use states_sql_atari.py)") from error
    if not isinstance(env.action_space, gym.spaces.Discrete) or env.action_space.start != 0:
        raise RunError(f"--env-id {args.env_id} has the actions {env.action_space}, and this needs Discrete(n)")
    if size > 4096:
        raise RunError(f"--env-id {args.env_id} shows {size} numbers, past the limit of 4096. See states_sql_atari.py")
    shape = env.observation_space.shape or ()
    is_image = len(shape) == 3 and min(shape[:2]) >= 3
    if not is_image:
        env = gym.wrappers.FlattenObservation(env)
    if env.spec and env.spec.max_episode_steps is None:
        env = gym.wrappers.TimeLimit(env, min(10_000, args.total_timesteps))
    env = gym.wrappers.TransformObservation(env, lambda obs: np.array(obs, np.float32), env.observation_space)
    return gym.wrappers.RecordEpisodeStatistics(env)


class QNetwork(nn.Module):
    def __init__(self, args: Args, space: Any, n_actions: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(space.shape[2], 16, 3) if len(space.shape) == 3 else None
        self.white = 255 if space.high.max() == 255 else 1
        self.layers = nn.Sequential()
        for width in args.hidden_units:
            self.layers.extend([nn.LazyLinear(width), nn.ReLU()])
        self.layers.append(nn.LazyLinear(n_actions))
        self(torch.zeros(1, *space.shape))  # gives the lazy layers their sizes

    def forward(self, obs: Tensor) -> Tensor:
        if self.conv is not None:
            obs = self.conv(obs.permute(0, 3, 1, 2) / self.white).relu().flatten(1)
        return self.layers(obs)


TRANSITION = "obs", "action", "reward", "next_obs", "terminal"


def make_replay(capacity: int, space: Any) -> np.ndarray:
    """A table with a row for each transition."""
    state = np.dtype((np.float32, space.shape))
    return np.zeros(capacity, list(zip(TRANSITION, (state, np.int64, np.float32, state, np.float32))))


# ==== Nothing below changes what is learned: checks and the run's files. Skip it freely. ====

ALGORITHM = "states_sql_small"
SCRIPT = Path(globals().get("__file__", "notebook"))
SOURCES = [SCRIPT, Path(cts.__file__)]  # a run is tied to the code in these files
CODE = "".join(file.read_text("utf-8-sig") for file in SOURCES) if SCRIPT.is_file() else os.urandom(8).hex()
NOT_SETTINGS = {"run_dir", "track"}
LOGS = "episodes.csv", "metrics.csv"
FILES = *LOGS, "config.json", "model.pt", "density.pt"


class RunError(ValueError):
    """A fault that the user can mend. The command line shows it as one line."""


def checked(args: Args) -> Args:
    try:
        args = TypeAdapter(type(args)).validate_python(asdict(args))
    except ValidationError as error:
        fault = error.errors()[0]
        raise RunError(f"--{str(fault['loc'][0]).replace('_', '-')} {fault['input']}: {fault['msg']}") from None
    if args.total_timesteps // args.train_frequency <= args.learning_starts // args.train_frequency:
        raise RunError(f"--learning-starts {args.learning_starts} leaves no update within --total-timesteps")
    return args


class Run:
    """A run's directory, with the progress bar and W&B. An unfinished run of the same code and flags starts again."""

    def __init__(self, args: Args, counter: Any, cleanup: ExitStack) -> None:
        self.args, self.cleanup = args, cleanup
        self.dir = Path(args.run_dir or f"runs/{ALGORITHM}__{os.urandom(4).hex()}").expanduser()
        self.dir.mkdir(parents=True, exist_ok=True)
        if os.access(self.dir, os.W_OK):  # a finished run may be read-only
            cleanup.enter_context(FileLock(self.dir / ".lock", timeout=0))
        settings = {name: value for name, value in asdict(args).items() if name not in NOT_SETTINGS}
        self.config: dict[str, Any] = {
            "format_version": 2,
            "algorithm": ALGORITHM,
            "script": SCRIPT.name,
            "script_hashes": [hashlib.sha256(CODE.encode()).hexdigest()],
            "args": json.loads(json.dumps(settings)),  # as they will be read back, with lists for tuples
            "density": None if counter is None else f"{type(counter).__name__}({counter.extra_repr()})",
        }
        stored: dict[str, Any] = {}
        with suppress(FileNotFoundError, ValueError, TypeError):
            stored = dict(json.loads((self.dir / "config.json").read_bytes()))
        differs = any(stored.get(name) != value for name, value in self.config.items())
        if differs and any((self.dir / name).exists() for name in FILES):
            raise RunError(f"--run-dir {self.dir} holds files of other flags or code, or damaged ones. Choose another")
        self.finished = stored.get("finished", False)
        if self.finished and self._checksum("model.pt") != stored["checksums"]["model.pt"]:
            raise RunError(f"{self.dir / 'model.pt'} is damaged")

    def steps(self) -> Any:
        """Start the run's files, and count its steps from 1."""
        (self.dir / "config.json").write_text(json.dumps(self.config | {"finished": False}, indent=2))
        self.files = {name: self.cleanup.enter_context((self.dir / name).open("w", buffering=1)) for name in LOGS}
        self.returns: list[float] = []
        self.wandb = self.cleanup.enter_context(self._start_wandb()) if self.args.track else None
        return trange(1, self.args.total_timesteps + 1, unit="step", mininterval=0.1 if sys.stderr.isatty() else 30)

    def log_game(self, step: int, score: float, length: int, cut: bool) -> None:
        self.returns.append(float(score))
        self._log("episodes.csv", step, {"episodic_return": score, "episodic_length": length, "cut": cut})

    def log_update(self, step: int, loss: Tensor, q: Tensor, next_q: Tensor, beta: Tensor) -> None:
        if not loss.isfinite():
            raise RunError("the loss is not finite. Check the task's rewards and states, or lower --learning-rate")
        policy = (beta[:, None] * (next_q - next_q.amax(1, keepdim=True))).softmax(1)
        entropy = -policy.xlogy(policy).sum(1).mean() / np.log(max(2, next_q.shape[1]))
        metrics = {"losses/td_loss": loss, "losses/q_values": q.mean()}
        metrics |= {f"temperature/beta_p{percent}": beta.quantile(percent / 100) for percent in (10, 50, 90)}
        self._log("metrics.csv", step, metrics | {"temperature/entropy": entropy})

    def finish(self, models: dict[str, Any]) -> None:
        models = {name: model for name, model in models.items() if model is not None}
        for name, model in models.items():
            torch.save(model.state_dict(), self.dir / name)
        self.config["checksums"] = {name: self._checksum(name) for name in models}
        self.config |= {"finished": True, "games": len(self.returns), "total_return": sum(self.returns)}
        (self.dir / "config.json").write_text(json.dumps(self.config, indent=2))
        if last := self.returns[-20:]:
            print(f"The last {len(last)} game(s) averaged {np.mean(last):.2f}")

    def _checksum(self, name: str) -> int:
        return zlib.crc32((self.dir / name).read_bytes())

    def _log(self, name: str, step: int, values: dict[str, Any]) -> None:
        row = {"global_step": step} | {column: float(value) for column, value in values.items()}
        writer = csv.writer(self.files[name], lineterminator="\n")
        if self.files[name].tell() == 0:
            writer.writerow(row.keys())
        writer.writerow(f"{value:.10g}" for value in row.values())
        if self.wandb:
            self.wandb.log({key.replace("episodic_", "charts/episodic_"): value for key, value in row.items()}, step)

    def _start_wandb(self) -> wandb.Run:
        private: dict[str, Any] = {"console": "off", "host": "", "disable_git": True, "save_code": False}
        private |= {"x_disable_meta": True, "x_disable_stats": True, "x_save_requirements": False}
        return wandb.init(
            project=os.environ.get("WANDB_PROJECT", "states-sql"),
            dir=os.path.abspath(os.environ.get("WANDB_DIR", self.dir)),
            config=self.config["args"],
            settings=wandb.Settings(reinit="create_new", **private),  # the caller's own run stays open
        )


def main() -> None:
    torch.set_num_threads(1)  # the tensors are too small to share
    torch.set_flush_denormal(True)  # or Adam's moments for dead units decay to denormals, which a CPU is slow on
    sys.path.append(os.getcwd())  # for the module of a module:Env-v0
    try:
        print(f"The finished run is in {train(tyro.cli(Args))}")
    except (RunError, OSError, MemoryError, wandb.Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__" and "__file__" in globals():  # in a notebook, call train(Args(...))
    main()
