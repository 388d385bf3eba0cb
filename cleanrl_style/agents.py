"""A trained agent with its noise off, from a run's model or from its last checkpoint.

agent = load("runs/breakout")
obs, _ = agent.env.reset(seed=0)
agent.act(obs), agent.q(obs), agent.beta(obs)
"""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import states_sql
from cleanrl_style import runs, tasks
from cleanrl_style.defaults import stored_flags
from cleanrl_style.errors import CommandError, errors_of, is_out_of_memory, require
from cleanrl_style.files import read_tensors

Flags = dict[str, Any]


def load(
    run_dir: str | Path, script: str | Path | None = None, cuda: bool = True, counter: Any = None, **changes: Any
) -> "TrainedAgent":
    """The agent of any of the four scripts.

    `script` is the edited copy that trained it, and `counter` a new instance of your own, if the run had one.
    `changes` are flags that differ from the run's, such as its frame limit.
    """
    run_dir = Path(run_dir).expanduser()
    config = runs.read_config(run_dir)
    if script is None:
        known = config["algorithm"] in runs.SCRIPTS
        require(known, f"{run_dir} was trained by {config['script']}: name that file with --script")
    module = runs.SCRIPTS[config["algorithm"]] if script is None else runs.load_script(Path(script))
    kind = kind_of(config["args"])
    require(kind is kind_of(vars(module.Args())), f"--script {script} is for another kind of task than {run_dir}")
    return kind(run_dir, config, module, cuda, counter, changes)


def kind_of(flags: Flags) -> type["TrainedAgent"]:
    """The class for a script or its copy. Only the Atari scripts count in frames."""
    return AtariAgent if "max_episode_frames" in flags else GymAgent


def stock_script(config: dict[str, Any]) -> ModuleType:
    """Our script for a run. A user's copy may name an algorithm of its own."""
    return runs.SCRIPTS.get(config["algorithm"], kind_of(config["args"]).STOCK_SCRIPT)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, which a user's task may draw from, and then give them back as they were."""
    with ExitStack() as cleanup:
        states_sql.seed_generators(seed % 2**32, cleanup)
        yield


class TrainedAgent(ABC):
    """`act`, `q` and `beta` take one state, as `env` gives it."""

    STOCK_SCRIPT: ClassVar[ModuleType]
    COUNTER_FILE: ClassVar[str]
    SEEDS: ClassVar[int]  # a reset's seed is below this

    def __init__(
        self, run_dir: Path, config: dict[str, Any], script: ModuleType, cuda: bool, counter: Any, changes: Flags
    ) -> None:
        self.run_dir, self.config, self.script, self._own_counter = run_dir, config, script, counter
        self.task = self.task_name(config["args"])
        self.device = self._choose_device(cuda)
        with errors_of(script), seeded(config["args"]["seed"]):  # as in training, for a task that is made at random
            flags = {name: value for name, value in self._read_flags().items() if name in vars(script.Args())}
            self.args = replace(script.Args(**flags), **changes)
            self.env = self._make_env()
            self.network = self._make_network(int(gym.spaces.flatdim(self.env.action_space)))
        self._checkpoint = {} if config["finished"] else self._read_checkpoint()
        self.step: int | None = self._checkpoint.get("step")  # None for the finished agent
        self._fill(self.network, self._read_weights(), "network")
        self.network.eval().requires_grad_(False)
        self.other_code = self._other_code()  # how today's code differs from the run's, if it does
        if self.other_code:
            print(f"warning: {self.other_code}", file=sys.stderr)

    def act(self, obs: np.ndarray) -> int:
        return self.choose(obs, self.q(obs))

    def q(self, obs: np.ndarray) -> np.ndarray:
        """[A]: each action's value."""
        return self._q_values(self.tensor(self._checked(obs)[None]))[0].cpu().numpy()

    def beta(self, obs: np.ndarray) -> float:
        """The inverse temperature that the run's counter gives this state. The counter learns nothing from it."""
        shown = self.counted(self._checked(obs))
        return self.inverse_temperature(self.counter.pseudo_count(self.tensor(shown[None]))).item()

    @cached_property
    def counter(self) -> Any:
        """The run's counter. It is read at first use, as CTS's tables are large."""
        require(self._counts_states(), f"{self.run_dir} counted no states: its β is the same in all of them")
        kept = self._checkpoint or (self.run_dir / self.COUNTER_FILE).exists()
        require(kept, f"{self.run_dir} has not kept its counter, {self.COUNTER_FILE}")
        state = self._checkpoint.get("density") or runs.load_kept(self.run_dir, self.config, self.COUNTER_FILE)
        with seeded(0):
            counter: Any = self._make_counter(state) if self._own_counter is None else self._own_counter
        way_on = "From Python, pass a new one to agents.load(run_dir, counter=…) or temperature(args, counter)"
        require(counter is not None, f"{self.run_dir} counted with {self.config.get('density')}. {way_on}")
        self._fill(counter, state, "counter")
        return counter.to(self.device)

    def episode_return(self) -> float:
        """The score of the episode so far, as training logs it."""
        return np.asarray(self.env.get_wrapper_attr("episode_returns"), float).item()

    def _checked(self, obs: np.ndarray) -> np.ndarray:
        found, wanted = np.shape(obs), self.env.observation_space.shape
        require(found == wanted, f"a state must have the shape {wanted}, as the agent's `env` gives it, not {found}")
        return np.array(obs)

    def _read_flags(self) -> Flags:
        return stored_flags(self.config, stock_script(self.config))

    def _other_code(self) -> str:
        if set(self.config["script_hashes"][-1:]) <= runs.known_hashes(self.script):
            return ""
        advice = "If that changes the network or the task, name the file that trained it with --script"
        return f"other code trained this run. {advice}"

    def _read_checkpoint(self) -> dict[str, Any]:
        path = self.run_dir / "checkpoint.pt"
        require(path.exists(), f"{self.run_dir} has not finished, and has no checkpoint")
        checkpoint = read_tensors(path)
        owner = {"args": self.config["args"], "first_code": self.config["script_hashes"][0]}
        require(isinstance(checkpoint, dict) and owner.items() <= checkpoint.items(), f"{path} is from another run")
        total = self.args.total_timesteps
        print(f"This run has not finished. Its checkpoint is from step {checkpoint['step']:,} of {total:,}.")
        return {name: checkpoint.get(name) for name in ("step", "agent", "density")}  # and so replay is let go

    def _read_weights(self) -> dict[str, Tensor]:
        if not self._checkpoint:
            return runs.load_kept(self.run_dir, self.config, "model.pt")
        both = self._checkpoint["agent"].items()
        return {name.removeprefix("online."): value for name, value in both if name.startswith("online.")}

    def _fill(self, part: nn.Module, state: dict[str, Any], name: str) -> None:
        try:
            part.load_state_dict(state)
        except (RuntimeError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            raise CommandError(f"the files in {self.run_dir} do not fit the {name} that its flags describe") from error

    # ---- What the commands need beyond that, and the two kinds do differently ----

    @staticmethod
    @abstractmethod
    def task_name(flags: Flags) -> str:
        """The task, as tables name it."""

    @staticmethod
    @abstractmethod
    def cut_short(flags: Flags) -> bool:
        """Whether the time limit is below that of the published scores."""

    @staticmethod
    @abstractmethod
    def stickiness(flags: Flags) -> float:
        """The chance that the emulator repeats the last action."""

    @staticmethod
    @abstractmethod
    def trained_reward(reward: float) -> float:
        """A reward as the update saw it."""

    @abstractmethod
    def choose(self, obs: np.ndarray, q: np.ndarray) -> int:
        """The action in a state whose Q is at hand."""

    @abstractmethod
    def inverse_temperature(self, count: Tensor) -> Tensor: ...

    @abstractmethod
    def counted(self, obs: np.ndarray) -> np.ndarray:
        """The part of a state that the counter sees."""

    @abstractmethod
    def tensor(self, states: np.ndarray) -> Tensor:
        """A batch, as the network and the counter take it."""

    @abstractmethod
    def action_names(self) -> list[str]: ...

    @abstractmethod
    def steps_per_second(self) -> float:
        """The task's own speed, for a video."""

    @abstractmethod
    def turn_on_screen(self) -> None:
        """Call this once before `screen`, and before a reset, as it may replace `env`."""

    @abstractmethod
    def screen(self) -> np.ndarray:
        """uint8 [H, W, 3]: what a player would see now."""

    @abstractmethod
    def _choose_device(self, cuda: bool) -> torch.device: ...

    @abstractmethod
    def _make_env(self) -> gym.Env: ...

    @abstractmethod
    def _make_network(self, n_actions: int) -> Any: ...

    @abstractmethod
    def _q_values(self, states: Tensor) -> Tensor: ...

    @abstractmethod
    def _counts_states(self) -> bool: ...

    @abstractmethod
    def _make_counter(self, state: dict[str, Any]) -> nn.Module | None:
        """An empty counter that can take `state`, or None if the user gave the run another."""


class AtariAgent(TrainedAgent):
    """An agent of rainbow_atari.py, sql_atari.py or states_sql_atari.py."""

    STOCK_SCRIPT, COUNTER_FILE, SEEDS = runs.SCRIPTS["states_sql"], "density.pt.gz", 2**63

    @staticmethod
    def task_name(flags: Flags) -> str:
        return runs.game_name(str(flags["env_id"]))

    @staticmethod
    def cut_short(flags: Flags) -> bool:
        return flags["max_episode_frames"] < 108_000

    @staticmethod
    def stickiness(flags: Flags) -> float:
        chance = flags.get("repeat_action_probability")
        return 0.25 * runs.has_sticky_actions(str(flags["env_id"])) if chance is None else chance

    @staticmethod
    def trained_reward(reward: float) -> float:
        return min(max(reward, -1), 1)

    def choose(self, obs: np.ndarray, q: np.ndarray) -> int:
        if self.script in runs.SCRIPTS.values():
            return int(q.argmax())
        return self._agent.act(np.array(obs))  # a copy may have changed the rule

    def inverse_temperature(self, count: Tensor) -> Tensor:
        return self._call(self.script.inverse_temperature, count=count)

    def counted(self, obs: np.ndarray) -> np.ndarray:
        return np.array(obs[-1])  # the newest frame

    def tensor(self, states: np.ndarray) -> Tensor:
        return torch.tensor(states, device=self.device)

    def action_names(self) -> list[str]:
        return self.env.get_wrapper_attr("get_action_meanings")()

    def steps_per_second(self) -> float:
        return 60 / self.script.FRAME_SKIP

    def turn_on_screen(self) -> None:
        """The emulator's is always on."""

    def screen(self) -> np.ndarray:
        return self.env.get_wrapper_attr("ale").getScreenRGB().repeat(2, 0).repeat(2, 1)

    def _choose_device(self, cuda: bool) -> torch.device:
        return torch.device("cuda" if cuda and torch.cuda.is_available() else "cpu")

    def _make_env(self) -> gym.Env:
        return self._call(self.script.make_env, sticky=self.stickiness(vars(self.args)))

    def _call(self, function: Callable[..., Any], **values: Any) -> Any:
        """A function of the script, with those flags and `values` that it names. A copy's may name others than ours."""
        wanted = inspect.signature(function).parameters
        return function(**{name: value for name, value in (vars(self.args) | values).items() if name in wanted})

    def _make_network(self, n_actions: int) -> Any:
        self._agent = self.script.Agent(replace(self.args, compile=False), n_actions, self.device).eval()
        return self._agent.online

    def _q_values(self, states: Tensor) -> Tensor:
        return self.network.q_values(self.network(states))

    def _counts_states(self) -> bool:
        return bool(self.config.get("density"))

    def _make_counter(self, state: dict[str, Any]) -> nn.Module | None:
        counter = self.script.cts.CTS(self.args.density_size, self.args.density_levels)
        return counter if repr(counter) == self.config["density"] else None


class GymAgent(TrainedAgent):
    """An agent of states_sql.py."""

    STOCK_SCRIPT, COUNTER_FILE, SEEDS = runs.SCRIPTS[states_sql.ALGORITHM], "density.pt", 2**32

    @staticmethod
    def task_name(flags: Flags) -> str:
        return str(flags["env_id"])

    @staticmethod
    def cut_short(flags: Flags) -> bool:
        return False

    @staticmethod
    def stickiness(flags: Flags) -> float:
        return 0

    @staticmethod
    def trained_reward(reward: float) -> float:
        return reward

    def choose(self, obs: np.ndarray, q: np.ndarray) -> int:
        return int(q.argmax())

    def inverse_temperature(self, count: Tensor) -> Tensor:
        return self.args.beta_min + self.args.kappa * count

    def counted(self, obs: np.ndarray) -> np.ndarray:
        return np.array(obs)

    def tensor(self, states: np.ndarray) -> Tensor:
        return torch.tensor(states, dtype=torch.float32)

    def action_names(self) -> list[str]:
        return [str(action) for action in range(gym.spaces.flatdim(self.env.action_space))]

    def steps_per_second(self) -> float:
        return self.env.metadata.get("render_fps") or 15

    def turn_on_screen(self) -> None:
        modes = self.env.metadata.get("render_modes", [])
        require("rgb_array" in modes, f"--video: {self.task} has no rgb_array mode to draw itself in")
        self.env.close()
        with errors_of(self.script), seeded(self.args.seed):
            self.env = self._make_env(render_mode="rgb_array")

    def screen(self) -> np.ndarray:
        try:
            picture = np.asarray(self.env.render())
        except gym.error.DependencyNotInstalled as error:
            raise CommandError(f"--video: {error}") from error
        picture = (picture * 255).astype(np.uint8) if picture.dtype.kind == "f" else picture
        zoom = max(1, 320 // len(picture))
        return picture.repeat(zoom, 0).repeat(zoom, 1)

    def _choose_device(self, cuda: bool) -> torch.device:
        return torch.device("cpu")  # as in training

    @staticmethod
    def task_code(script: ModuleType, env: gym.Env, args: Any) -> str | None:
        """The checksum of a task's own source, if the script records one."""
        return script.task_code(env, args) if hasattr(script, "task_code") else None

    def _other_code(self) -> str:
        if self.config.get("task_code") in (None, self.task_code(self.script, self.env, self.args)):
            return super()._other_code()
        return f"the source of {self.task} or of its wrappers has changed since this run. It plays on today's"

    def _read_flags(self) -> Flags:
        if "wrappers" in self.config["args"] or "wrappers" not in vars(self.script.Args()):
            return super()._read_flags()
        with errors_of(states_sql):
            return super()._read_flags() | tasks.release_settings(self.task)

    def _read_weights(self) -> dict[str, Tensor]:
        weights = super()._read_weights()
        if "white" in self.network.state_dict():  # a model that stored no brightest value divided by 255
            return {"white": torch.tensor(255.0), **weights}
        return weights

    def _make_env(self, **options: Any) -> gym.Env:
        env = self.script.make_env(self.args, **options)
        tasks.freeze_statistics(env, self.config.get("statistics", []))
        if "statistics" not in self.config and env.has_wrapper_attr("obs_rms"):
            print("warning: this run did not keep its task's running statistics. They start afresh", file=sys.stderr)
        return env

    def _make_network(self, n_actions: int) -> Any:
        return self.script.QNetwork(self.args, self.env.observation_space, n_actions)

    def _q_values(self, states: Tensor) -> Tensor:
        return self.network(states)

    def _counts_states(self) -> bool:
        return self.args.kappa > 0

    def _make_counter(self, state: dict[str, Any]) -> nn.Module | None:
        space: Any = self.env.observation_space
        if self.config.get("density"):
            return None
        was_cts = "planes" not in state and "wrappers" in vars(self.args)  # `auto` once took CTS for any boolean board
        args = replace(self.args, counter="cts") if was_cts else self.args
        return self.script.make_counter(args, space, torch.zeros(1, *space.shape))
