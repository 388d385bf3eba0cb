"""StaTeS-SQL on any Gymnasium task with discrete actions: a DQN that trusts a state's values as far as it trained them.

DQN's target is r + γ·max Q(s′). Here it is r + γ·mellowmax(Q(s′), β), with β = β_min + κ·n(s′). Mellowmax runs from the
mean of Q to its maximum as β grows, and n counts a state's value updates. β shapes the target, and never the acting.

    python states_sql.py --env-id Acrobot-v1               # needs cts.py; also MinAtar/Breakout-v1, or module:Env-v0
    python states_sql.py --kappa 0 --beta-min 1e9          # DQN
    python states_sql.py --kappa 0 --beta-min 10           # a fixed β
    python states_sql.py --counter clock --kappa 0.0001    # β linear in time: κ·batch size·updates
    python states_sql.py --shuffle-beta                    # the control: the same β, with no tie to the state
An independent implementation of Algorithm 1 in Dailin Hu's MSc thesis, StaTeS-SQL (UC Irvine, 2022)."""

# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11,<3", "gymnasium>=1.2,<2", "numpy>=2,<3", "tyro>=1,<2", "pydantic>=2.7,<3",
#     "filelock>=3.13,<5", "tqdm>=4.66,<5", "wandb>=0.32,<1"]
# ///

import copy
import csv
import hashlib
import json
import os
import random
import sys
import traceback
import zlib
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
from filelock import FileLock
from pydantic import AfterValidator, Field, TypeAdapter, ValidationError
from torch import Tensor, nn
from tqdm import trange

import cts

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Json = Annotated[str, AfterValidator(lambda text: json.dumps(TypeAdapter(dict).validate_json(text), sort_keys=True))]


@dataclass
class Args:
    env_id: str = "CartPole-v1"  # a task with discrete actions, and vectors, discrete values or small images to see
    env_kwargs: Json = "{}"  # the task's options, in JSON: '{"is_slippery": false}'
    wrappers: tuple[Annotated[str, Field(pattern=r"^[\w.]+:\w+$")], ...] = ()  # each a module:Class, innermost first
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1  # seeds the weights, the counter, acting and the task
    total_timesteps: Count = 100_000  # the length of the run
    kappa: Annotated[float, Field(ge=0, le=1e20)] = 0.01  # κ, the growth of β with each counted value update
    beta_min: Annotated[float, Field(ge=1e-10, le=1e20)] = 1e-7  # β for a state that has never been updated
    shuffle_beta: bool = False  # permute β among each batch's transitions that bootstrap
    counter: Literal["auto", "hash", "cts", "clock"] = "auto"  # auto is cts on MinAtar, and else hash
    hash_bits: Annotated[int, Field(ge=1, le=1024)] = 16  # for real-valued states: more bits make smaller cells
    learning_rate: Annotated[Share, Field(gt=0)] = 2e-3  # Adam's first step size
    anneal_lr: bool = True  # lower the step size linearly, to 0 at the end of the run
    gamma: Share = 0.99  # the discount factor
    hidden_units: tuple[Count, ...] = (120, 84)  # each hidden layer's width
    buffer_size: Count = 100_000  # the most transitions that replay holds
    batch_size: Count = 64  # transitions in an update
    learning_starts: Count = 1_000  # steps played before the first update
    train_frequency: Count = 4  # steps between updates
    target_network_frequency: Count = 250  # steps between copies to the target network
    start_e: Share = 1.0  # the first ε
    end_e: Share = 0.05  # the last ε
    exploration_fraction: Share = 0.2  # the share of the run over which ε falls
    max_episode_steps: Count | None = None  # cut an episode here; by default at the task's own limit, or else 10,000
    run_dir: str | Path | None = None  # where the run's files go; by default a new folder in runs/
    track: bool = False  # log to Weights & Biases too, in the project that WANDB_PROJECT names or else states-sql


def mellowmax(q: Tensor, beta: Tensor) -> Tensor:
    """log(mean exp(β·q))/β (2.4), in a form that stays accurate at any β, as logsumexp does not. [B, A], [B] → [B]."""
    best = q.amax(1)
    gaps = beta[:, None] * (q - best[:, None])
    return best + gaps.expm1().mean(1).log1p() / beta


def train(args: Args, counter: Any = None) -> Path:
    """Returns the run's directory. `counter` may be any nn.Module with pseudo_count(obs) → [B] and update(obs)."""
    args = checked(args)
    with ExitStack() as cleanup:
        seed_generators(args.seed, cleanup)  # torch's, numpy's and Python's
        env = cleanup.enter_context(make_env(args))
        run = Run(args, env, counter, cleanup)
        if run.finished:
            return run.dir
        rng = np.random.default_rng(args.seed)
        n_actions = int(gym.spaces.flatdim(env.action_space))
        online = QNetwork(args, env.observation_space, n_actions)
        target = copy.deepcopy(online).requires_grad_(False)  # so no gradient flows through the target
        optimizer = torch.optim.Adam(online.parameters(), args.learning_rate, fused=True)
        state = np.dtype((np.float32, env.observation_space.shape))
        fields = {"obs": state, "action": np.int64, "reward": np.float32, "next_obs": state, "terminal": np.float32}
        replay = np.zeros(args.buffer_size, list(fields.items()))  # a table with a row for each transition
        progress = np.arange(args.total_timesteps + 1) / args.total_timesteps
        epsilon = np.interp(progress, [0, args.exploration_fraction], [args.start_e, args.end_e])
        obs, _ = env.reset(seed=args.seed)
        for step in run.steps:
            if rng.random() < epsilon[step]:
                action = int(rng.integers(n_actions))
            else:
                with torch.inference_mode():
                    action = int(online(torch.from_numpy(obs[None])).argmax())
            next_obs, reward, terminated, truncated, _ = env.step(action)
            replay[(step - 1) % args.buffer_size] = (obs, action, reward, next_obs, terminated)  # a time-out bootstraps
            obs = next_obs
            if terminated or truncated:
                run.log_episode(step, cut=not terminated)  # before the reset, which clears the return
                obs, _ = env.reset()

            if step > args.learning_starts and step % args.train_frequency == 0:
                slots = rng.integers(min(step, args.buffer_size), size=args.batch_size)
                batch = {name: torch.from_numpy(replay[name][slots]) for name in fields}
                live = batch["terminal"] == 0  # only these bootstrap: a terminal s′ has a β that no target uses
                beta = torch.full((args.batch_size,), args.beta_min)
                if args.kappa > 0:
                    if counter is None:  # not before now, as it fits its cells to the states seen so far
                        counter = make_counter(args, env.observation_space, torch.tensor(replay["obs"][:step]))
                    beta += args.kappa * counter.pseudo_count(batch["next_obs"])  # query s′, whose value is trusted...
                    counter.update(batch["obs"])  # ...and count s, whose value this step updates
                if args.shuffle_beta:
                    beta[live] = beta[live][torch.randperm(int(live.sum()))]
                next_q = target(batch["next_obs"])
                td_target = batch["reward"] + args.gamma * live * mellowmax(next_q, beta)
                q = online(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
                loss = nn.functional.mse_loss(q, td_target)
                optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - progress[step] if args.anneal_lr else 1)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if step % 100 < args.train_frequency or step + args.train_frequency > args.total_timesteps:
                    run.log_update(step, loss.detach(), q.detach(), next_q[live], beta[live])
            if step % args.target_network_frequency == 0:
                target.load_state_dict(online.state_dict())
        run.finish({"model.pt": online, "density.pt": counter})
    return run.dir


class HashCounter(nn.Module):
    """Counts states by their side of `bits` random planes (Tang et al., 2017), or with None by their integer values."""

    def __init__(self, first_obs: Tensor, bits: int | None) -> None:
        super().__init__()
        self.exact = bits is None
        std, mean = torch.std_mean(first_obs.flatten(1), 0, correction=0)
        self.mean = nn.Buffer(mean)
        self.planes = nn.Buffer(torch.randn(len(std), bits or 0) / torch.where(std > 0, std, 1)[:, None])
        self.offsets = nn.Buffer(torch.randn(bits or 0))
        self.weights = nn.Buffer(torch.randint(2**62, (len(std) if bits is None else bits,)))  # one for each digit
        self.counts: Counter[int] = Counter()

    def cells(self, obs: Tensor) -> list[int]:
        digits = obs.flatten(1)
        if not self.exact:
            digits = (digits - self.mean) @ self.planes > self.offsets
        return (digits.long() * self.weights).sum(1).tolist()  # a weighted sum of a state's digits names its cell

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
    is_board = len(space.shape) == 3 and space.shape[0] == space.shape[1] and space.shape[2] <= 10
    is_binary_board = is_board and space.dtype.kind in "biu" and space.low.min() == 0 and space.high.max() == 1
    if args.counter == "cts" or (args.counter == "auto" and "MinAtar/" in args.env_id and is_binary_board):
        require(is_binary_board, "--counter cts needs square binary images of at most 10 channels")
        return cts.ChannelCTS(size=space.shape[0], levels=space.shape[2] + 1)  # it sees a pixel's last lit channel
    is_exact = len(space.shape) == 1 and space.dtype.kind in "biu"  # a vector of booleans or integers
    return HashCounter(first_obs, None if is_exact else args.hash_bits)


def make_env(args: Args, **options: Any) -> gym.Env:
    """The task, in its wrappers and with a time limit."""
    try:
        if args.env_id.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gym.registry:
            import_module("minatar.gym").register_envs()
        env = gym.make(args.env_id, max_episode_steps=args.max_episode_steps, **json.loads(args.env_kwargs) | options)
        if env.spec and env.spec.max_episode_steps is None:
            env = gym.wrappers.TimeLimit(env, min(10_000, args.total_timesteps))
        for wrapper in map(gym.envs.registration.load_env_creator, args.wrappers):
            require(gym.Wrapper in getattr(wrapper, "__mro__", ()), f"{wrapper} is not a gymnasium.Wrapper")
            env = wrapper(env)  # type: ignore[call-arg, assignment]
        is_discrete = isinstance(env.action_space, gym.spaces.Discrete) and env.action_space.start == 0
        require(is_discrete, f"this needs Discrete(n) actions, not {env.action_space}. Convert them with --wrappers")
        env = gym.wrappers.TransformReward(read_states(env), lambda reward: np.asarray(reward).item())
    except Exception as error:
        if is_in_the_task(error):
            raise
        advice = " (for Atari, use states_sql_atari.py)" if "ALE/" in args.env_id or "Frameskip" in args.env_id else ""
        raise RunError(f"--env-id {' --wrappers '.join([args.env_id, *args.wrappers])}: {error}{advice}") from error
    for layer in layers(env):
        if isinstance(layer, gym.wrappers.NormalizeReward) and "<RecordEpisodeStatistics<" not in str(env):
            layer.env = gym.wrappers.RecordEpisodeStatistics(layer.env)  # to log returns as the task paid them
    return env if "<RecordEpisodeStatistics<" in str(env) else gym.wrappers.RecordEpisodeStatistics(env)


def read_states(env: Any) -> gym.Env:
    """States as float32: an image as [H, W, C], and anything else as a vector, with discrete values one-hot."""
    space, shape = env.observation_space, list(env.observation_space.shape or ())
    for name, part in space.items() if isinstance(space, gym.spaces.Dict) else [("space", space)]:
        try:
            gym.spaces.flatdim(part)
        except (NotImplementedError, ValueError):
            raise RunError(f"the state's {name} is not an array. Convert it or drop it with --wrappers") from None
    flat: Any = gym.spaces.flatten_space(space)
    require(flat.low.size <= 4096 and len(shape) <= 3, "states past 4096 numbers or 3 axes need --wrappers")
    vector = image = np.arange(flat.low.size)  # the place in the flat state that each number is read from
    if len(shape) == 2 and flat.high.max() == 255:  # grey
        image = vector.reshape(*shape, 1)
    elif len(shape) == 3:
        first = shape[0] < min(shape[1:]) or shape[0] != shape[1] == shape[2]  # channels, in [3, 12, 16] or [16, 8, 8]
        first = env.get_wrapper_attr("channels_first") if env.has_wrapper_attr("channels_first") else first
        image = np.moveaxis(vector.reshape(shape), 0 if first else 2, 2)
    places = image if min(image.shape[:2]) >= 3 else vector  # the convolution must fit
    box = gym.spaces.Box(flat.low[places], flat.high[places], dtype=flat.dtype)
    return gym.wrappers.TransformObservation(env, lambda x: np.asarray(gym.spaces.flatten(space, x), "f4")[places], box)


class QNetwork(nn.Module):
    def __init__(self, args: Args, space: Any, n_actions: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(space.shape[2], 16, 3) if len(space.shape) == 3 else None
        self.white = nn.Buffer(torch.ones(())) if self.conv and space.high.max() == 255 else None
        self.layers = nn.Sequential()
        for width in args.hidden_units:
            self.layers.extend([nn.LazyLinear(width), nn.ReLU()])
        self.layers.append(nn.LazyLinear(n_actions))
        self(torch.zeros(1, *space.shape))  # gives the lazy layers their sizes

    def forward(self, obs: Tensor) -> Tensor:
        if self.white is not None:  # MiniGrid's codes never near 255, so training raises this to the most seen
            obs = obs / (self.white.clamp_(min=obs.max()) if self.training else self.white)
        if self.conv is not None:
            obs = self.conv(obs.permute(0, 3, 1, 2)).relu().flatten(1)
        return self.layers(obs)


# ==== Nothing below is part of the method: checks, seeding and the run's files. Skip it freely. ====

ALGORITHM = "states_sql_small"
SOURCES = [Path(globals().get("__file__", "notebook")), Path(cts.__file__)]  # a run is tied to the code in these files
CODE = "".join(file.read_text("utf-8-sig") for file in SOURCES) if SOURCES[0].is_file() else os.urandom(8).hex()
STOCK = {"gymnasium", *sys.stdlib_module_names}  # the packages that are no part of a task's own code
NOT_SETTINGS = {"run_dir", "track"}
FILES = "episodes.csv", "metrics.csv", "config.json", "model.pt", "density.pt"
WANDB = {"project": os.environ.get("WANDB_PROJECT", "states-sql"), "reinit": "create_new", "save_code": False}
WANDB |= {"console": "off", "host": "", "disable_git": True, "x_disable_meta": True, "x_disable_stats": True}


class RunError(ValueError):
    """A fault that the user can mend. The command line shows it as one line."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise RunError(message)


def checked(args: Args) -> Args:
    try:
        args = TypeAdapter(type(args)).validate_python(asdict(args))
    except ValidationError as error:
        fault = error.errors()[0]
        raise RunError(f"--{str(fault['loc'][0]).replace('_', '-')} {fault['input']}: {fault['msg']}") from None
    updates = args.total_timesteps // args.train_frequency - args.learning_starts // args.train_frequency
    require(updates > 0, f"--learning-starts {args.learning_starts} leaves no update within --total-timesteps")
    return args


def is_in_the_task(error: BaseException) -> bool:
    """Whether the task's or a wrapper's own code failed. Such an error keeps its traceback."""
    frames = traceback.walk_tb((error.__cause__ or error).__traceback__)
    packages = {frame.f_globals["__name__"].split(".")[0] for frame, _ in frames}
    return isinstance(error, SyntaxError) or not packages <= {__name__, "numpy", "filelock", "wandb", *STOCK}


def seed_generators(seed: int, cleanup: ExitStack) -> None:
    """Seed the global generators, which a task may draw from too. `cleanup` gives them back as they were."""
    cleanup.callback(torch.set_rng_state, torch.get_rng_state())
    cleanup.callback(np.random.set_state, np.random.get_state())
    cleanup.callback(random.setstate, random.getstate())
    for set_seed in torch.default_generator.manual_seed, np.random.seed, random.seed:
        set_seed(seed)


def layers(env: Any) -> list[Any]:
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def task_code(env: Any, args: Args) -> str:
    """A checksum of the task's registered options, and the files that define and register it and its wrappers."""
    names = {kind.__module__ for layer in layers(env) for kind in type(layer).__mro__} | {args.env_id.split(":")[0]}
    files = [Path(getattr(sys.modules.get(n), "__file__", "")) for n in sorted(names) if n.split(".")[0] not in STOCK]
    options = [repr(option).split(" at 0x")[0] for option in gym.spec(env.unwrapped.spec.id).kwargs.items()]
    return hex(zlib.crc32(repr([options, [f.read_bytes().splitlines() for f in files if f.is_file()]]).encode()))


class Run:
    """A run's directory, with the progress bar and W&B. An unfinished run of the same settings starts again."""

    def __init__(self, args: Args, env: gym.Env, counter: Any, cleanup: ExitStack) -> None:
        self.args, self.env = args, env
        self.dir = Path(args.run_dir or f"runs/{ALGORITHM}__{os.urandom(4).hex()}").expanduser()
        cleanup.enter_context(FileLock(self.dir / ".lock", timeout=0))  # makes the directory too
        settings = {name: value for name, value in asdict(args).items() if name not in NOT_SETTINGS}
        self.config: dict[str, Any] = {"format_version": 3, "defaults_version": 3, "algorithm": ALGORITHM}
        self.config |= {"script": SOURCES[0].name, "script_hashes": [hashlib.sha256(CODE.encode()).hexdigest()]}
        self.config |= {"task_code": task_code(env, args), "args": json.loads(json.dumps(settings)), "density": None}
        if counter is not None:  # a counter of your own is told from another by the scalars and shapes it starts with
            held = counter.state_dict() | {name: x for name, x in vars(counter).items() if np.isscalar(x)}
            plain = {name: f"{getattr(x, 'shape', ()) or x}"[:200] for name, x in held.items() if name != "training"}
            self.config |= {"density": f"{type(counter).__name__}({counter.extra_repr()})", "density_settings": plain}
        self.finished = any((self.dir / name).exists() for name in FILES) and self._has_finished()
        if not self.finished:
            self._save_config(finished=False)
            (self.dir / "episodes.csv").write_text("global_step,episodic_return,episodic_length,cut\n")
            (self.dir / "metrics.csv").write_text("global_step\n")
            self.returns: dict[int, float] = {}  # each episode's, by its last step
            if args.track:
                own = {"root_dir": os.path.abspath(os.environ.get("WANDB_DIR", self.dir)), "x_save_requirements": False}
                self.wandb = cleanup.enter_context(import_module("wandb").init(config=settings, settings=WANDB | own))
            self.steps = trange(1, args.total_timesteps + 1, unit="step", mininterval=0.1 if sys.stderr.isatty() else 5)

    def _has_finished(self) -> bool:
        try:
            stored = json.loads((self.dir / "config.json").read_bytes())
            old, new = stored | stored["args"], self.config | self.config["args"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise RunError(f"--run-dir {self.dir} holds files, and no valid config.json. Choose another") from None
        names = {name: f"--{name.replace('_', '-')}" for name in new["args"] if name in old}
        names |= {"density": "the counter", "density_settings": "the counter's setting"}
        names |= {"script_hashes": "the script's code", "task_code": "the task's code"} if old["finished"] else {}
        changes = [f"{names[name]} was {old.get(name)}" for name in names if old.get(name) != new.get(name)]
        require(not changes, f"--run-dir {self.dir} holds another experiment: {'; '.join(changes)}")
        return old["finished"]

    def log_episode(self, step: int, cut: bool) -> None:
        length = step - next(reversed(self.returns), 0)
        self.returns[step] = score = np.asarray(self.env.get_wrapper_attr("episode_returns")).item()
        self.log_metrics(step, {"episodic_return": score, "episodic_length": length, "cut": cut}, "episodes.csv")

    def log_update(self, step: int, loss: Tensor, q: Tensor, next_q: Tensor, beta: Tensor) -> None:
        require(loss.isfinite(), "the loss is not finite. Check the rewards and states, or lower --learning-rate")
        metrics = {"losses/td_loss": loss, "losses/q_values": q.mean()}
        if len(beta):
            policy = (beta[:, None] * (next_q - next_q.amax(1, keepdim=True))).softmax(1)
            metrics |= {f"temperature/beta_p{percent}": beta.quantile(percent / 100) for percent in (10, 50, 90)}
            metrics["temperature/entropy"] = torch.special.entr(policy).sum(1).mean() / np.log(max(2, next_q.shape[1]))
            recent = np.mean(list(self.returns.values())[-20:] or np.nan)
            self.steps.set_postfix_str(f"return {recent:.2f}, entropy {metrics['temperature/entropy']:.2f}", False)
        self.log_metrics(step, metrics)

    def log_metrics(self, step: int, values: dict[str, Any], log: str = "metrics.csv") -> None:
        """Add a row to a CSV file, and send it to W&B. A new name gets a new column."""
        row = {"global_step": step} | {name: float(value) for name, value in values.items()}
        with (self.dir / log).open("r+", encoding="utf-8", newline="") as file:
            columns = next(csv.reader(file), [])
            writer = csv.DictWriter(file, list(dict.fromkeys([*columns, *row])), lineterminator="\n")
            if writer.fieldnames != columns:
                earlier_rows = list(csv.DictReader(file, columns))
                file.seek(0)
                writer.writeheader()
                writer.writerows(earlier_rows)
            file.seek(0, os.SEEK_END)
            writer.writerow({name: f"{value:.10g}" for name, value in row.items()})
        if self.args.track:
            self.wandb.log({name.replace("episodic_", "charts/episodic_"): row[name] for name in row}, step)

    def finish(self, models: dict[str, Any]) -> None:
        for name, model in models.items():
            if model is not None:
                torch.save(model.state_dict(), self.dir / name)
                self.config.setdefault("checksums", {})[name] = zlib.crc32((self.dir / name).read_bytes())
        running = [vars(layer).get(name) for layer in layers(self.env) for name in ("obs_rms", "return_rms")]
        self.config["statistics"] = [vars(statistics) for statistics in running if statistics]  # of Normalize wrappers
        self.config["step_weighted_return"] = sum(step * score for step, score in self.returns.items())
        self._save_config(finished=True, games=len(self.returns), total_return=sum(self.returns.values()))

    def _save_config(self, **state: Any) -> None:
        partial = self.dir / ".config.partial"  # so that a kill or a full disk leaves no broken config.json
        partial.write_text(json.dumps(self.config | state, indent=2, default=lambda x: x.tolist()))
        partial.replace(self.dir / "config.json")


def main() -> None:
    torch.set_num_threads(1)  # the tensors are too small to share
    torch.set_flush_denormal(True)  # or Adam's moments for dead units decay to denormals, which a CPU is slow on
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # a pipe on Windows has no Greek letters
    sys.path.append(os.getcwd())  # for the module of a module:Env-v0
    try:
        print(f"The finished run is in {train(tyro.cli(Args))}")
    except (Exception, KeyboardInterrupt) as error:
        is_plain = isinstance(error, RunError | OSError | ImportError | MemoryError) or "wandb" in str(type(error))
        if isinstance(error, KeyboardInterrupt) or (is_plain and not is_in_the_task(error)):
            sys.exit(f"error: {' '.join(str(error).split()) or 'stopped'}")
        raise  # a fault in the code, which needs its traceback


if __name__ == "__main__" and "__file__" in globals():  # in a notebook, call train(Args(...))
    main()
