"""That the benchmark runs and adds up. No test judges a speed."""

import multiprocessing
import re
import sys

import numpy as np
import pytest
import pyzstd
from support import CPU, ROOT, tiny

import sql_atari
from cleanrl_style.benchmark import __main__ as benchmark
from cleanrl_style.benchmark import loops, replay
from cleanrl_style.benchmark.flags import FILL_STEPS, Args, script_args
from cleanrl_style.errors import CommandError
from cleanrl_style.presets import QUICK

NETWORK = "--channels 4 --kernels 12 --strides 12 --hidden-units 8 --batch-size 4 --density-size 6"


@pytest.fixture
def command(monkeypatch, capsys):
    def run(flags):
        monkeypatch.chdir(ROOT)
        monkeypatch.setattr(sys, "argv", ["benchmark", *flags.split()])
        benchmark.main()
        return capsys.readouterr().out

    return run


def test_it_times_each_part_of_the_real_loop(command):
    output = command(f"--agents states_sql --repeats 1 --steps 8 -- {NETWORK}")
    speed, _, memory, *parts = re.search(r"^states_sql +(\d.*)", output, re.M)[1].split()
    assert sum(map(float, parts)) == pytest.approx(4000 / float(speed), rel=0.01, abs=0.4) and float(memory) > 0
    assert all(float(part) > 0 for part in parts[:5]) and "matrix products" in output


@pytest.mark.parametrize("agent", Args.agents)
def test_the_quick_settings_are_timed_as_they_act_for_most_of_a_run(agent):
    settings = script_args(agent, Args(quick=True), ["--batch-size", "4"])
    expected = QUICK | {"batch_size": 4, "learning_starts": FILL_STEPS, "start_e": QUICK["end_e"]}
    assert expected.items() <= vars(settings).items() and getattr(settings, "density_size", 21) == 21
    assert Args.steps % settings.train_frequency == 0


def test_an_agent_that_fails_gets_one_line(monkeypatch):
    monkeypatch.setattr(loops.Probe, "clock", lambda *_: None)
    ours, theirs = multiprocessing.Pipe()
    loops.train_in_turns("sql", tiny(sql_atari, learning_rate=1e20), Args(), theirs)
    with pytest.raises(CommandError, match=r"^sql failed: the loss is not finite"):
        loops.receive(ours)
    theirs.close()
    with pytest.raises(CommandError, match="killed"):
        loops.receive(ours)


def test_it_saves_and_resumes_a_replay_that_a_trained_agent_filled(command, monkeypatch):
    monkeypatch.setattr(replay, "in_new_process", lambda function, *arguments: function(*arguments))
    loaded, load = [], sql_atari.Replay.load_state_dict
    monkeypatch.setattr(sql_atari.Replay, "load_state_dict", lambda *both: (loaded.append(both[1]), load(*both)))
    flags = "--replay --agents sql --played-by trained/breakout --played-steps 40 --repeats 2 --steps 3"
    output = command(f"{flags} -- {NETWORK.removesuffix('--density-size 6')} --buffer-size 300")
    table = dict(re.findall(r"^  (\S.*?)  +([\d,.]+)", output, re.M))
    assert len(table) == 9 and table["Transitions"] == "300"
    [state] = loaded
    assert int(table["Bytes a transition"]) == round(len(state["joined"]) / 300)


def test_a_repeated_tape_gives_the_transitions_of_the_play_itself():
    env, filled = sql_atari.make_env("Seaquest"), sql_atari.Replay(50, 1, 0.99, 0.5, CPU)
    tape = replay.record(env, 20)
    replay.fill(filled, tape)
    obs, _ = env.reset(seed=1)
    for step, played in enumerate(tape):
        stored = np.frombuffer(pyzstd.decompress(filled.records[step + 20]), filled.RECORD)[0]
        next_obs = env.step(played.action)[0]
        assert (stored["obs"] == obs).all() and (stored["next_obs"] == next_obs).all()
        obs = next_obs


def test_it_sizes_each_games_transitions(capsys):
    replay.measure_compression(Args(played_steps=30), games=("pong", "battle_zone"))
    lines = [line.replace(",", "").split() for line in capsys.readouterr().out.splitlines()[-2:]]
    pong, battle_zone = ([int(size) for size in line[1:]] for line in lines)
    assert 0 < pong[0] < pong[1] < battle_zone[0] < battle_zone[1] < sql_atari.Replay.RECORD.itemsize


@pytest.mark.parametrize(
    "flags",
    [
        "--repeats 0",
        "--agents sql sql",
        "--compile --replay",
        "--quick --replay",
        "--played-by trained/breakout",
        "--played-by trained/breakout --replay --env-id Pong",
        "--played-steps 1 --compression",
        "--compression -- --n-step 3",
        "--env-id x",
        "--steps 999996",
        "--steps 1",
    ],
)
def test_bad_flags_are_named(flags, command):
    with pytest.raises(CommandError, match=flags.split()[0]):
        command(flags)


@pytest.mark.parametrize("flags", ["--learning-starts 7", "--run-dir 7", "--env-id Pong", "--compile"])
def test_a_script_flag_that_the_benchmark_sets_is_refused(flags, command):
    with pytest.raises(CommandError, match=flags.split()[0]):
        command(f"-- {flags}")
