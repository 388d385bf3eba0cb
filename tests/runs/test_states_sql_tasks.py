"""states_sql.py on tasks as users write them."""

import json
import random
import sys
from itertools import count

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Sequence, Space, Tuple
from support import config, rows, same_weights, small, weights

import states_sql
from cleanrl_style import agents, tasks
from states_sql import Args, QNetwork, RunError, make_env, train

NAMES = count()


class Corridor(gym.Env):
    """Six cells, with a reward of 1 at the right end. `draw` makes a state of a cell."""

    action_space = Discrete(2)

    def __init__(self, space, draw, start=lambda: 0, pay=float):
        self.observation_space, self.draw, self.start, self.pay = space, draw, start, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = self.start()
        return self.draw(self.cell), {}

    def step(self, action):
        self.cell = max(0, self.cell + 2 * action - 1)
        return self.draw(self.cell), self.pay(self.cell == 5), self.cell == 5, False, {}


def corridor(space=None, draw=int, wrap=lambda env: env, **options):
    name, space = f"Task{next(NAMES)}-v0", Discrete(6) if space is None else space
    gym.register(name, lambda: wrap(Corridor(space, draw, **options)), max_episode_steps=20, disable_env_checker=True)
    return name


def picture(cell, channels=3, bright=255):
    image = np.zeros((12, 12, channels), np.uint8)
    image[3:6, 2 * cell : 2 * cell + 2, 0] = bright
    return image


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


def same_run(tmp_path, *names):
    first, second = (train(small(tmp_path / str(i), env_id=name)) for i, name in enumerate(names))
    counts = [torch.load(run / "density.pt")["_extra_state"] for run in (first, second)]
    logs = [rows(run / "episodes.csv") for run in (first, second)]
    return same_weights(first, second) and counts[0] == counts[1] and logs[0] == logs[1]


def test_channels_may_come_first(tmp_path):
    first = corridor(pixels(3, 12, 12), lambda cell: picture(cell).transpose(2, 0, 1))
    assert same_run(tmp_path, first, corridor(pixels(12, 12, 3), picture))


def test_a_grey_image_has_one_channel(tmp_path):
    grey = corridor(pixels(12, 12), lambda cell: picture(cell)[..., 0])
    assert same_run(tmp_path, grey, corridor(pixels(12, 12, 1), lambda cell: picture(cell, 1)))


SHAPES = [
    (pixels(1, 8, 9), (8, 9, 1), (72,)),
    (pixels(4, 8, 9), (8, 9, 4), (4, 8, 9)),
    (pixels(12, 8, 8), (8, 8, 12), (12, 8, 8)),
    (pixels(7, 7, 20), (7, 7, 20), (7, 7, 20)),
    (pixels(6, 7, 2), (6, 7, 2), (6, 7, 2)),
    (pixels(2, 2, 5), (20,), (20,)),
    (pixels(5, 6), (5, 6, 1), (30,)),
    (Box(-1, 1, (5, 6)), (30,), (30,)),
    (Tuple([Discrete(3), Box(0, 1, (2,))]), (5,), (5,)),
]


@pytest.mark.parametrize("space, now, in_the_release", SHAPES)
def test_how_states_are_read_now_and_for_a_model_of_the_release(space, now, in_the_release):
    state = space.sample()
    name = corridor(space, lambda _: state)
    assert make_env(Args(env_id=name)).reset()[0].shape == now
    old = make_env(Args(env_id=name, **tasks.release_settings(name))).reset()[0]
    np.testing.assert_array_equal(
        old, gym.spaces.flatten(space, state).reshape(in_the_release).astype(np.float32), strict=True
    )


def test_a_wrapper_at_any_depth_says_where_the_channels_are():
    wrappers = "cleanrl_style.tasks:ChannelsFirst", "gymnasium.wrappers:NormalizeReward"
    assert make_env(Args(env_id=corridor(pixels(9, 4, 5), None), wrappers=wrappers)).observation_space.shape == (
        4,
        5,
        9,
    )


def test_four_axes_are_refused_and_a_model_of_the_release_has_them_flattened():
    name = corridor(pixels(2, 8, 8, 3), None)
    with pytest.raises(RunError, match="3 axes need --wrappers"):
        make_env(Args(env_id=name))
    assert make_env(Args(env_id=name, **tasks.release_settings(name))).observation_space.shape == (384,)


def test_a_board_that_the_release_counted_with_cts_gets_that_counter_back(tmp_path):
    name = corridor(Box(0, 1, (12, 12, 2), bool), lambda cell: picture(cell, 2, 1))
    stored = config(train(small(tmp_path, env_id=name, counter="cts")))
    stored["args"]["counter"] = "auto"
    (tmp_path / "config.json").write_text(json.dumps(stored))
    agent = agents.load(tmp_path)
    assert agent.beta(agent.env.reset()[0]) > 0.1


def test_a_grid_of_small_codes_is_learned_as_bright_pixels_are(tmp_path):
    dim, bright = (
        weights(
            train(small(tmp_path / str(top), env_id=corridor(pixels(12, 12, 3), lambda c, top=top: picture(c, 3, top))))
        )
        for top in (8, 255)
    )
    assert (dim.pop("white"), bright.pop("white")) == (8, 255)
    torch.testing.assert_close(dim, bright)


def test_a_trained_network_keeps_its_scale():
    network = QNetwork(Args(), pixels(3, 3, 1), 2)
    network(torch.full((1, 3, 3, 1), 8.0))
    network.eval()(torch.full((1, 3, 3, 1), 99.0))
    assert network.white == 8


def test_multi_binary_states_are_a_boolean_board(tmp_path):
    for space in MultiBinary([12, 12, 2]), Box(0, 1, (12, 12, 2), bool):
        train(small(tmp_path / type(space).__name__, env_id=corridor(space, lambda cell: picture(cell, 2, 1))))
    assert same_weights(tmp_path / "MultiBinary", tmp_path / "Box")


@pytest.mark.parametrize("wrap", [lambda env: env, gym.wrappers.RecordEpisodeStatistics])
@pytest.mark.parametrize("pay", [np.float32, lambda won: np.array([won], float), lambda won: torch.tensor(float(won))])
def test_any_reward_of_one_number_trains_with_or_without_a_recorder(pay, wrap, tmp_path):
    assert same_run(tmp_path, corridor(pay=pay, wrap=wrap), corridor())


@pytest.mark.parametrize("names", [["NormalizeReward"], ["RecordEpisodeStatistics", "NormalizeReward"]])
def test_returns_are_logged_as_paid_when_rewards_are_normalised(names, tmp_path):
    wrappers = tuple(f"gymnasium.wrappers:{name}" for name in names)
    episodes = rows(train(small(tmp_path, wrappers=wrappers)) / "episodes.csv")
    assert episodes and all(row["episodic_return"] == row["episodic_length"] for row in episodes)


@pytest.mark.parametrize(
    "draw", [lambda: np.random.randint(5), lambda: random.randrange(5), lambda: int(torch.randint(5, ()))]
)
def test_a_task_that_draws_from_a_global_generator_is_seeded_and_the_callers_is_given_back(draw, tmp_path):
    name, after = corridor(start=draw), []
    for seed, trains in (1, True), (2, True), (2, False):
        for set_seed in np.random.seed, random.seed, torch.manual_seed:
            set_seed(seed)
        if trains:
            train(small(tmp_path / str(seed), env_id=name))
        after.append([draw() for _ in range(20)])
    assert same_weights(tmp_path / "1", tmp_path / "2") and after[1] == after[2]


def test_the_statistics_of_training_are_stored_and_frozen(tmp_path):
    args = small(tmp_path, env_id=corridor(Box(0, 99, (1,)), lambda cell: np.float32([50 + cell])))
    args.wrappers = ("gymnasium.wrappers:NormalizeObservation",)
    (stored,) = config(train(args))["statistics"]
    assert 50 < stored["mean"][0] < 55 and stored["count"] > 300
    env = make_env(args)
    tasks.freeze_statistics(env, [stored])
    expected = (50 - stored["mean"][0]) / stored["var"][0] ** 0.5
    assert [env.reset()[0].item() for _ in range(9)] == pytest.approx([expected] * 9, rel=1e-5)


def test_the_scale_of_rewards_is_stored_and_frozen(tmp_path):
    args = small(tmp_path, wrappers=("gymnasium.wrappers:NormalizeReward",))
    (stored,) = config(train(args))["statistics"]
    env = make_env(args)
    tasks.freeze_statistics(env, [stored])
    env.reset(seed=0)
    assert [env.step(0)[1] for _ in range(3)] == pytest.approx([stored["var"] ** -0.5] * 3)


@pytest.mark.parametrize(
    "space, part",
    [(Space(), "space"), (Sequence(Discrete(2)), "space"), (Dict(a=Discrete(2), b=Tuple([Discrete(2), Space()])), "b")],
)
def test_a_state_that_is_no_array_is_named(space, part):
    with pytest.raises(RunError, match=f"the state's {part} is not an array.*--wrappers"):
        make_env(Args(env_id=corridor(space)))


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_the_options_that_a_task_is_registered_with_are_its_code(tmp_path):
    def run(cells):
        gym.register("Registered-v0", Corridor, kwargs={"space": Discrete(cells), "draw": lambda cell: cell})
        return train(small(tmp_path, env_id="Registered-v0"))

    assert run(6) == run(6)
    with pytest.raises(RunError, match="the task's code was"):
        run(7)


FILES = {
    "local_task": "import gymnasium\ngymnasium.register('Own-v0', 'local_rules:Task', max_episode_steps=20)\n",
    "local_rules": "from gymnasium.envs.classic_control import CartPoleEnv\nclass Task(CartPoleEnv):\n    pass\n",
    "local_wrapper": "import gymnasium\nclass Wrapper(gymnasium.Wrapper):\n    pass\n",
}


@pytest.fixture
def own_task(tmp_path, monkeypatch):
    """Runs the command on a task and a wrapper in the current folder, with `edits` for their `pass`."""

    def forget():
        gym.registry.pop("Own-v0", None)
        for name in FILES:
            sys.modules.pop(name, None)

    def run(newline="\n", **edits):
        forget()
        for name, code in FILES.items():
            edited = code.replace("pass", edits[name]) + "# edited\n" if name in edits else code
            (tmp_path / f"{name}.py").write_text(edited, newline=newline)
        states_sql.main()

    flags = "--env-id local_task:Own-v0 --wrappers local_wrapper:Wrapper"
    flags += " --total-timesteps 120 --learning-starts 100"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["script", *flags.split(), "--run-dir", "run"])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield run
    forget()


@pytest.mark.parametrize("file", FILES)
def test_the_source_of_a_task_and_its_wrappers_is_the_runs_code(file, own_task):
    own_task()
    own_task(newline="\r\n")
    with pytest.raises(SystemExit, match="another experiment: the task's code was"):
        own_task(**{file: "reward = 100"})


@pytest.mark.parametrize("file", ["local_rules", "local_wrapper"])
@pytest.mark.parametrize(
    "code, error",
    [
        ("import no_such_package", ImportError),
        ("def (", SyntaxError),
        ("def __init__(self, *_): int('x')", ValueError),
        ("def __init__(self, *_): len(1)", TypeError),
        ("def reset(self, **_): open('no_such_level')", FileNotFoundError),
    ],
)
def test_an_error_in_your_own_code_keeps_its_traceback(file, code, error, own_task):
    with pytest.raises(error) as raised:
        own_task(**{file: code})
    assert not isinstance(raised.value, RunError)
