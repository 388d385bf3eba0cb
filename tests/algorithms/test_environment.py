import cv2
import gymnasium as gym
import numpy as np
import pytest
from support import config, rows, spy, tiny

import rainbow_atari
from cleanrl_style.runs import THESIS_GAMES, game_name
from rainbow_atari import Args, RunError, checked, make_env


@pytest.mark.parametrize(
    "env_id, names",
    [
        ("BreakoutNoFrameskip-v4", ["BreakoutNoFrameskip-v4", "Breakout", "breakout", " BREAKOUT\n", "Breakout-v4"]),
        ("ALE/Breakout-v5", ["ALE/Breakout-v5", "ale/breakout-v5", "Breakout-v5", "ALE/Breakout", "Breakout-v0"]),
        ("BankHeistNoFrameskip-v4", ["bank_heist", "Bank Heist", "bank-heist", "BankHeistDeterministic-v4"]),
        ("ALE/Pong-v5", ["ale_py:ALE/Pong-v5", "ale_py:Pong-v0"]),
        ("PongNoFrameskip-v4", ["ale_py:PongNoFrameskip-v4"]),
        ("AlienNoFrameskip-v4", ["alien"]),
        ("RiverraidNoFrameskip-v4", ["River Raid"]),
        ("QbertNoFrameskip-v4", ["Q*bert"]),
        ("MontezumaRevengeNoFrameskip-v4", ["Montezuma's Revenge", "Montezuma’s Revenge", "montezuma_revenge"]),
        ("MsPacmanNoFrameskip-v4", ["Ms. Pac-Man"]),
        ("UpNDownNoFrameskip-v4", ["Up'n Down", "Up and Down"]),
        ("YarsRevengeNoFrameskip-v4", ["Yars' Revenge"]),
        ("HeroNoFrameskip-v4", ["H.E.R.O."]),
        ("RobotankNoFrameskip-v4", ["Robot Tank"]),
        ("JamesbondNoFrameskip-v4", ["James Bond", "James Bond 007"]),
    ],
)
def test_games_may_be_named_as_people_name_them(env_id, names):
    assert {checked(Args(env_id=name)).env_id for name in names} == {env_id}


@pytest.mark.parametrize("name, nearest", [("Brekout", "Breakout"), ("Montezuma", "MontezumaRevenge")])
def test_an_unknown_game_gets_the_nearest(name, nearest):
    with pytest.raises(RunError, match=f"--env-id .* nearest are {nearest}"):
        checked(Args(env_id=name))


def test_a_task_that_is_no_game_gets_a_way_on():
    with pytest.raises(RunError, match=r"'Acrobot-v1' is no Atari game.*states_sql\.py"):
        checked(Args(env_id="Acrobot-v1"))


@pytest.mark.parametrize("name", ["breakout", "Breakout-v4", "ALE/Breakout-v5"])
def test_a_step_is_four_frames(name):
    env = make_env(name, fire=False)
    env.reset(seed=0)
    noops = env.unwrapped.ale.getEpisodeFrameNumber()
    env.step(1)
    assert 1 <= noops <= 30 and env.unwrapped.ale.getEpisodeFrameNumber() == noops + 4


def test_a_game_equals_gymnasiums_preprocessing_and_goes_on_after_a_lost_life(script):
    ours, rng = script.make_env("Breakout", fire=False), np.random.default_rng(0)
    theirs = gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(gym.make("BreakoutNoFrameskip-v4")), 4)
    np.testing.assert_array_equal(ours.reset(seed=3)[0], theirs.reset(seed=3)[0])
    lost, total, over = 0, 0, False
    while not over:
        obs, reward, over, _, info = ours.step(action := rng.integers(4))
        their_obs, their_reward, their_over, *_ = theirs.step(action)
        assert (reward, over) == (their_reward, their_over) and (over or np.array_equal(obs, their_obs))
        lost, total = lost + info["life_lost"], total + reward
    assert lost == 5 and info["episode"]["r"] == total


def play(env, action, seed=0):
    """Every step's results in one game."""
    env.reset(seed=seed)
    steps = [env.step(action)]
    while "episode" not in steps[-1][4]:
        steps.append(env.step(action))
    return steps


@pytest.mark.parametrize("fire", [True, False])
def test_breakout_serves_every_ball_to_an_agent_that_never_fires(fire):
    steps = play(make_env("Breakout", 2000, fire), 0)
    assert sum(info["life_lost"] for *_, info in steps) == 5 * fire
    assert steps[-1][2:4] == (fire, not fire)


def test_a_serve_is_the_fire_that_an_agent_would_press_but_adds_no_step_or_frame(script):
    ours, by_hand, rng = script.make_env("Breakout"), script.make_env("Breakout", fire=False), np.random.default_rng(0)
    obs, info, steps = ours.reset(seed=0)[0], {}, 0
    by_hand.reset(seed=0)
    np.testing.assert_array_equal(obs, by_hand.step(1)[0][[-1] * 4])
    while "episode" not in info:
        next_obs, reward, over, _, info = ours.step(action := rng.integers(4))
        expected = by_hand.step(action)
        assert (reward, over, info["life_lost"]) == (expected[1], expected[2], expected[4]["life_lost"])
        expected = by_hand.step(1) if info["life_lost"] and not over else expected
        np.testing.assert_array_equal(next_obs, [*obs[1:], expected[0][-1]])
        obs, steps = next_obs, steps + 1
    assert info["episode"]["l"] == steps == expected[4]["episode"]["l"] - 5


@pytest.mark.parametrize("sticky, games", [(None, 2), (0.95, 4)])
def test_every_serve_arrives_under_sticky_actions(sticky, games):
    """At 0.95, a serve that could stick would be lost four times in five."""
    env = make_env("ALE/Breakout-v5", 2000, True, sticky)
    for seed in range(games):
        assert play(env, 0, seed)[-1][2:4] == (True, False)


def test_a_reward_earned_in_a_serve_counts():
    emulator = gym.make("BreakoutNoFrameskip-v4", obs_type="grayscale").unwrapped
    emulator.step = lambda action, step=emulator.step: ((result := step(action))[0], 1, *result[2:])  # each frame pays
    steps = play(gym.wrappers.RecordEpisodeStatistics(rainbow_atari.AtariSteps(emulator, True)), 0)
    rewards = [reward for _, reward, *_ in steps]
    assert rewards[:-1] == [8, *(8 if info["life_lost"] else 4 for *_, info in steps[1:-1])]
    assert steps[-1][4]["episode"]["r"] == sum(rewards) > 4 * len(steps) + 16


@pytest.mark.parametrize("game", ["Asterix", "Freeway"])  # action 1 is UP in both
def test_a_game_without_fire_is_unharmed(game):
    with_fire, without = (play(make_env(game, 4000, fire), 2) for fire in (True, False))
    np.testing.assert_equal([step[:4] for step in with_fire], [step[:4] for step in without])
    assert any(info["life_lost"] for *_, info in with_fire) == (game == "Asterix")


def test_a_game_may_be_cut_at_any_frame_of_a_serve():
    env = make_env("Breakout")
    end_of_serve = next(info for *_, info in play(env, 0) if info["life_lost"])["episode_frame_number"]
    for limit in *range(31, 35), *range(end_of_serve - 5, end_of_serve + 1):
        *_, terminated, truncated, info = play(make_env("Breakout", limit), 0)[-1]
        assert (terminated, truncated, info["episode_frame_number"]) == (False, True, limit)


@pytest.mark.parametrize("extra", range(4))
def test_a_cut_game_ends_on_its_own_last_frame(extra):
    cut, whole = make_env("Freeway", 100 + extra), gym.make("FreewayNoFrameskip-v4", obs_type="grayscale")
    cut.reset(seed=0)
    whole.reset(seed=0)
    while not (result := cut.step(0))[3]:
        assert not result[4]["life_lost"]  # Freeway reports no lives
    screens = [whole.step(0)[0] for _ in range(100 + extra)]
    expected = cv2.resize(np.maximum(*screens[-2:]), (84, 84), interpolation=cv2.INTER_AREA)
    assert not result[2] and np.array_equal(result[0][-1], expected)


@pytest.mark.parametrize("game", [*THESIS_GAMES, "backgammon"])  # the last has no v4 id, and no NOOP among its actions
def test_every_game_of_the_thesis_runs(game, tmp_path):
    rainbow_atari.train(tiny(rainbow_atari, tmp_path, env_id=game, total_timesteps=48))
    assert game_name(config(tmp_path)["args"]["env_id"]) == game
    assert len(rows(tmp_path / "episodes.csv")) == len(rows(tmp_path / "metrics.csv")) == 1


@pytest.mark.parametrize(
    "typed, given, chance",
    [
        ("Surround", None, 0),  # it has only a v5 id
        ("ALE/Surround-v5", None, 0.25),
        ("Pong", None, 0),
        ("Pong-v0", None, 0.25),
        ("ALE/Pong-v5", 0.0, 0),
        ("Pong", 0.6, 0.6),
    ],
)
def test_the_stored_id_is_gymnasiums_and_an_action_sticks_at_each_frame(typed, given, chance, monkeypatch):
    args = checked(Args(env_id=typed, repeat_action_probability=given))
    assert gym.spec(args.env_id) and checked(args) == args
    env = make_env(args.env_id, 108_000, False, args.repeat_action_probability)
    env.reset(seed=0)
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0  # or the two would add up
    screen = env.unwrapped.ale.getScreenGrayscale()
    monkeypatch.setattr(type(env.unwrapped), "step", lambda *_: (screen, 0.0, False, False, {}))  # for speed
    pressed = spy(monkeypatch, type(env.unwrapped), "step", lambda _, action: action)
    for step in range(1000):
        env.step(step)
    late = np.reshape(pressed, (-1, 4)) != np.arange(1000)[:, None]
    np.testing.assert_allclose(late.mean(0), chance ** np.arange(1, 5), atol=0.04 * (chance > 0))
