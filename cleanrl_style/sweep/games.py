"""What a sweep must know of a game or task before it starts a run there."""

from types import ModuleType
from typing import Any, NamedTuple

from cleanrl_style.agents import AtariAgent, GymAgent
from cleanrl_style.errors import errors_of
from cleanrl_style.runs import THESIS_GAMES, game_name, has_sticky_actions
from cleanrl_style.sweep import needs
from cleanrl_style.sweep.folders import safe_name
from cleanrl_style.sweep.methods import Method

DEFAULT_GAMES = {AtariAgent: THESIS_GAMES, GymAgent: ("CartPole-v1",)}


class Game(NamedTuple):
    folder: str
    gigabytes: needs.Gigabytes  # of one run
    code: str | None  # the hash of a task's own source, as a run records it


def atari_game(script: ModuleType, env_id: str, args: Any) -> Game:
    folder = game_name(env_id) + ("_sticky" if has_sticky_actions(env_id) else "")
    return Game(folder, needs.atari_run(script, args), code=None)


def gym_task(script: ModuleType, env_id: str, args: Any) -> Game:
    with errors_of(script), script.make_env(args) as env:
        folder = safe_name(env_id.replace("MinAtar/", "MinAtar-"))
        return Game(folder, needs.gym_run(script, args, env), GymAgent.task_code(script, env, args))


def inspect_game(method: Method, env_id: str, args: Any) -> Game:
    """`env_id` is the game as it was typed."""
    inspect = {AtariAgent: atari_game, GymAgent: gym_task}[method.kind]
    return inspect(method.script, env_id, args)
