"""StaTeS-SQL on any Gymnasium task with discrete actions: a DQN that trusts a state's values as far as it trained them.

DQN's target is r + γ·max Q(s′). Here it is r + γ·mellowmax(Q(s′), β), with β = β_min + κ·n(s′). Mellowmax runs from the
mean of Q to its maximum as β grows, and n counts a state's value updates. β shapes the target, and never the acting.

    python states_sql.py --env-id Acrobot-v1               # needs cts.py; also MinAtar/Breakout-v1, or module:Env-v0
    python states_sql.py --kappa 0 --beta-min 1e9          # DQN
    python states_sql.py --kappa 0 --beta-min 10           # a fixed β
    python states_sql.py --counter clock --kappa 0.0001    # β linear in time: κ·batch size·updates
    python states_sql.py --shuffle-beta                    # the control: the same β, with no tie to the state
An independent implementation of Algorithm 1 in Dailin Hu's MSc thesis, StaTeS-SQL (UC Irvine, 2022).
It needs: pip install torch gymnasium numpy tyro pydantic filelock tqdm    # and minatar or wandb, to use them
"""

import copy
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


def mellowmax(q: Tensor, beta: Tensor) -> Tensor:
    """log(mean exp(β·q))/β (2.4), in a form that stays accurate at any β, as logsumexp does not. [B, A], [B] → [B]."""
    best = q.amax(1)
    return best + (beta[:, None] * (q - best[:, None])).expm1().mean(1).log1p() / beta


class HashCounter(nn.Module):
    """Counts states by their side of `bits` random planes (Tang et al., 2017), or with None by their integer values."""

    def __init__(self, first_obs: Tensor, bits: int | None) -> None:
        super().__init__()
        std, mean = torch.std_mean(first_obs.flatten(1), 0, correction=0)
        self.mean, self.exact = nn.Buffer(mean), bits is None
        self.planes = nn.Buffer(torch.randn(len(std), bits or 0) / std.where(std > 0, 1)[:, None])
        self.offsets = nn.Buffer(torch.randn(bits or 0))
        self.weights = nn.Buffer(torch.randint(2**62, (len(std) if bits is None else bits,)))
        self.counts: Counter[int] = Counter()

    def cells(self, obs: Tensor) -> list[int]:
        digits = obs.flatten(1) if self.exact else (obs.flatten(1) - self.mean) @ self.planes > self.offsets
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
    is_image, shape = len(space.shape) == 3, space.shape
    if args.counter == "auto" and is_image and space.dtype == bool and shape[0] == shape[1] and shape[2] <= 10:
        return cts.ChannelCTS(size=shape[0], levels=shape[2] + 1)
    return HashCounter(first_obs, bits=None if space.dtype.kind in "biu" and not is_image else args.hash_bits)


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
    if len(shape) != 3 or min(shape[:2]) < 3:
        env = gym.wrappers.FlattenObservation(env)
    if env.spec and env.spec.max_episode_steps is None:
        env = gym.wrappers.TimeLimit(env, min(10_000, args.total_timesteps))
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


def train(args: Args, counter: Any = None) -> Path:
    """Returns the run's directory. `counter` may be any nn.Module with pseudo_count(obs) → [B] and update(obs)."""
    args = checked(args)
    with make_env(args) as env, torch.random.fork_rng([]), Run() as run:
        if not run.begin(args, counter):
            return run.dir  # it had finished already
        torch.manual_seed(args.seed)
        rng, n_actions = np.random.default_rng(args.seed), int(gym.spaces.flatdim(env.action_space))
        online = QNetwork(args, env.observation_space, n_actions)
        target = copy.deepcopy(online).requires_grad_(False)
        optimizer = torch.optim.Adam(online.parameters(), args.learning_rate, fused=True)
        state = np.array(env.reset(seed=args.seed)[0], np.float32)
        replay = [np.zeros((args.buffer_size, *shape), np.float32) for shape in (state.shape, (), (), state.shape, ())]

        for step in trange(1, args.total_timesteps + 1, unit="step", mininterval=0.1 if sys.stderr.isatty() else 30):
            epsilon = np.interp(step / args.total_timesteps, [0, args.exploration_fraction], [args.start_e, args.end_e])
            explore = rng.random() < epsilon
            action = int(rng.integers(n_actions) if explore else online(torch.from_numpy(state[None])).argmax())
            next_state, reward, terminated, truncated, info = env.step(action)
            for array, value in zip(replay, (state, action, reward, next_state, terminated)):  # a cut game bootstraps
                array[(step - 1) % args.buffer_size] = np.asarray(value)
            if terminated or truncated:
                game = {"episodic_return": info["episode"]["r"], "episodic_length": info["episode"]["l"]}
                run.log("episodes.csv", step, game | {"cut": not terminated})
                next_state, _ = env.reset()
            state = np.array(next_state, np.float32)

            if step > args.learning_starts and step % args.train_frequency == 0:
                slots = rng.integers(min(step, args.buffer_size), size=args.batch_size)
                obs, actions, rewards, next_obs, terminal = (torch.from_numpy(array[slots]) for array in replay)
                beta = torch.full_like(rewards, args.beta_min)
                if args.kappa > 0:
                    if counter is None:
                        counter = make_counter(args, env.observation_space, torch.from_numpy(replay[0][:step]))
                    beta += args.kappa * counter.pseudo_count(next_obs)  # query s′, whose value the target trusts...
                    counter.update(obs)  # ...and count s, whose value this step updates
                if args.shuffle_beta:
                    (live,) = torch.where(terminal == 0)  # a terminal s′ has a β that no target uses
                    beta[live] = beta[live][torch.randperm(len(live))]
                next_q = target(next_obs)
                td_target = rewards + args.gamma * (1 - terminal) * mellowmax(next_q, beta)
                q = online(obs).gather(1, actions.long()[:, None]).squeeze(1)
                loss = nn.functional.mse_loss(q, td_target)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if step % 100 < args.train_frequency or step + args.train_frequency > args.total_timesteps:
                    run.log("metrics.csv", step, metrics(loss.detach(), q.detach(), next_q, beta))
            if step % args.target_network_frequency == 0:
                target.load_state_dict(online.state_dict())
        run.finish(online, counter)
    return run.dir


# ==== Nothing below changes what is learned: checks and the run's files. Skip it freely. ====

ALGORITHM, NOT_SETTINGS = "states_sql_small", {"run_dir", "track"}
FILES = "episodes.csv", "metrics.csv", "config.json", "model.pt", "density.pt"
WANDB = {"project": os.environ.get("WANDB_PROJECT", "states-sql"), "console": "off", "host": "", "disable_git": True}
WANDB |= {"x_disable_meta": True, "x_disable_stats": True, "x_save_requirements": False, "reinit": "create_new"}
SOURCES = [Path(globals().get("__file__", "notebook")), Path(cts.__file__)]
CODE = "".join(file.read_text("utf-8-sig") for file in SOURCES) if SOURCES[0].is_file() else os.urandom(8).hex()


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


def metrics(loss: Tensor, q: Tensor, next_q: Tensor, beta: Tensor) -> dict[str, Any]:
    if not loss.isfinite():
        raise RunError("the loss is not finite. Check the task's rewards and states, or lower --learning-rate")
    policy = (beta[:, None] * (next_q - next_q.amax(1, keepdim=True))).softmax(1)
    row = {"losses/td_loss": loss, "losses/q_values": q.mean()}
    row |= {f"temperature/beta_p{percent}": beta.quantile(percent / 100) for percent in (10, 50, 90)}
    return row | {"temperature/entropy": -policy.xlogy(policy).sum(1).mean() / np.log(max(2, next_q.shape[1]))}


class Run(ExitStack):
    def begin(self, args: Args, counter: Any) -> bool:
        """Claim the directory. An unfinished run of the same code and flags starts again. False if it has finished."""
        self.dir = Path(args.run_dir or f"runs/{ALGORITHM}__{os.urandom(4).hex()}").expanduser()
        flags = json.loads(json.dumps({name: value for name, value in vars(args).items() if name not in NOT_SETTINGS}))
        self.config: dict[str, Any] = {"format_version": 2, "algorithm": ALGORITHM, "script": SOURCES[0].name}
        self.config |= {"script_hashes": [hashlib.sha256(CODE.encode()).hexdigest()], "args": flags}
        self.config["density"] = None if counter is None else f"{type(counter).__name__}({counter.extra_repr()})"
        self.dir.mkdir(parents=True, exist_ok=True)
        if os.access(self.dir, os.W_OK):  # a finished run may be read-only
            self.enter_context(FileLock(self.dir / ".lock", timeout=0))
        saved: dict[str, Any] = {}
        with suppress(FileNotFoundError, ValueError, TypeError):
            saved = dict(json.loads((self.dir / "config.json").read_bytes()))
        if any((self.dir / name).exists() for name in FILES) and not self.config.items() <= saved.items():
            raise RunError(f"--run-dir {self.dir} holds files of other flags or code, or damaged ones. Choose another")
        if saved.get("finished"):
            if zlib.crc32((self.dir / "model.pt").read_bytes()) != saved["checksums"]["model.pt"]:
                raise RunError(f"{self.dir / 'model.pt'} is damaged")
            return False
        (self.dir / "config.json").write_text(json.dumps(self.config | {"finished": False}, indent=2))
        self.files = {name: self.enter_context((self.dir / name).open("w", 1)) for name in FILES[:2]}
        self.rows, self.wandb = list[dict[str, float]](), None
        if args.track:
            settings = WANDB | {"root_dir": os.path.abspath(os.environ.get("WANDB_DIR", self.dir)), "save_code": False}
            self.wandb = self.enter_context(import_module("wandb").init(config=flags, settings=settings))
        return True

    def log(self, name: str, step: int, row: dict[str, Any]) -> None:
        row = {"global_step": step} | {column: float(value) for column, value in row.items()}
        self.rows.append(row)
        if not self.files[name].tell():
            print(*row, sep=",", file=self.files[name])
        print(*(f"{value:.10g}" for value in row.values()), sep=",", file=self.files[name])
        if self.wandb:
            self.wandb.log({key.replace("episodic_", "charts/episodic_"): value for key, value in row.items()}, step)

    def finish(self, network: nn.Module, counter: Any) -> None:
        for name, part in ("model.pt", network), ("density.pt", counter):
            if part is not None:
                torch.save(part.state_dict(), self.dir / name)
                self.config.setdefault("checksums", {})[name] = zlib.crc32((self.dir / name).read_bytes())
        returns = [row["episodic_return"] for row in self.rows if "episodic_return" in row]
        self.config |= {"finished": True, "games": len(returns), "total_return": sum(returns)}
        (self.dir / "config.json").write_text(json.dumps(self.config, indent=2))
        print(f"The last {len(returns[-20:])} game(s) averaged {np.mean(returns[-20:] or np.nan):.2f}")


def main() -> None:
    torch.set_num_threads(1)  # the tensors are too small to share
    torch.set_flush_denormal(True)  # or Adam's moments for dead units decay to denormals, which a CPU is slow on
    sys.path.append(os.getcwd())  # for the module of a module:Env-v0
    try:
        print(f"The finished run is in {train(tyro.cli(Args))}")
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, RunError | OSError | MemoryError | KeyboardInterrupt) or "wandb" in repr(type(error)):
            sys.exit(f"error: {' '.join(str(error).split()) or 'stopped'}")
        raise  # a fault in the code, which needs its traceback


if __name__ == "__main__" and "__file__" in globals():  # in a notebook, call train(Args(...))
    main()
