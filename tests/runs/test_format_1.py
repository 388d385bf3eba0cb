"""Files that the first release wrote, under today's code."""

import json
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import tyro
from support import ROOT, config, contents, rows, stop_at, weights

import states_sql_atari
from cleanrl_style.errors import CommandError
from cleanrl_style.playing import Player
from cleanrl_style.report.loading import load_results
from cleanrl_style.report.notes import study_notes
from cleanrl_style.report.study import Study
from cleanrl_style.sweep import __main__ as sweep

DATA = ROOT / "tests/data/format_1"
FLAGS = shlex.split(
    """--channels 2 --kernels 12 --strides 12 --hidden-units 8 --batch-size 4 --buffer-size 20 --total-timesteps 20400
    --checkpoint-frequency 20100 --max-episode-frames 1400 --no-cuda --density-size 4 --density-levels 2"""
)
SWEEP_FOLDER = (  # as that release's sweep names it
    "runs/breakout/states_sql,total_timesteps=20400,density_size=4,density_levels=2,buffer_size=20,batch_size-31b603a7"
)
OLD = {"pixel_scale": 1 / 255, "init": "torch", "adam_eps": 1.5e-4, "fire": False, "noisy_epsilon": False}
OLD |= {"learning_starts": 20_000, "target_network_frequency": 8_000}


@pytest.fixture(autouse=True)
def _beside_copies(tmp_path, monkeypatch):
    shutil.copytree(DATA, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def command(run_dir, *more):
    return tyro.cli(states_sql_atari.Args, args=[*FLAGS, "--run-dir", run_dir, *more])


def test_a_model_gives_the_same_values_and_plays_without_the_serve(capsys):
    player = Player(Path("finished"), cuda=False)
    states = (torch.arange(3 * 4 * 84 * 84) ** 2 % 251).view(3, 4, 84, 84).byte()
    expected = torch.tensor(json.loads(Path("q.json").read_text()))
    torch.testing.assert_close(player.network.q_values(player.network(states)), expected, rtol=0, atol=1e-5)
    printed = capsys.readouterr()
    assert player.env.get_wrapper_attr("serve") is None and "format 1" in printed.out and not printed.err


def test_an_unfinished_run_resumes_with_its_own_command_and_the_old_defaults(monkeypatch, capsys):
    used, agent = [], states_sql_atari.Agent
    monkeypatch.setattr(
        states_sql_atari, "Agent", lambda args, *rest: (used.append(asdict(args)), agent(args, *rest))[1]
    )
    earlier, saved_step = rows(Path("stopped/episodes.csv")), torch.load("stopped/checkpoint.pt")["step"]
    stop_at(states_sql_atari, command("stopped"), 20_300)  # which writes the config and the logs anew
    run_dir = states_sql_atari.train(command("stopped"))
    output = capsys.readouterr().out
    assert "format 1" in output and f"from step {saved_step}" in output and config(run_dir)["finished"]
    assert len(used) == 2 and all(OLD.items() <= args.items() for args in used)
    torch.testing.assert_close(weights(run_dir), weights(Path("finished")), rtol=0, atol=1e-3)  # processors differ

    games = rows(run_dir / "episodes.csv")
    cut = [game.pop("cut") for game in games]
    assert games[: len(earlier) - 1] == earlier[:-1]
    assert cut == [game["episodic_length"] >= 343 for game in games] and 0 < sum(cut) < len(cut)


def test_a_finished_run_is_left_alone_and_a_changed_flag_refused(capsys):
    before = contents(Path("finished"))
    states_sql_atari.train(command("finished"))
    assert "already finished" in capsys.readouterr().out and contents(Path("finished")) == before
    with pytest.raises(states_sql_atari.RunError, match=r"--adam-eps was 0\.00015, not 0\.001$"):
        states_sql_atari.train(command("stopped", "--adam-eps", "1e-3"))


def test_a_run_that_named_todays_default_keeps_it():
    saved = config(Path("stopped"))
    saved["args"]["learning_starts"] = states_sql_atari.Args.learning_starts
    Path("stopped/config.json").write_text(json.dumps(saved))
    args = states_sql_atari.with_stored_defaults(command("stopped"))
    assert (args.learning_starts, args.target_network_frequency) == (states_sql_atari.Args.learning_starts, 8_000)


def test_the_report_does_not_pool_it_with_a_new_run_of_the_same_command():
    new = config(Path(shutil.copytree("finished", "new")))
    new |= {"format_version": 2, "args": asdict(command("new", "--seed", "2"))}
    Path("new/config.json").write_text(json.dumps(new))
    Path("new/metrics.csv").unlink()
    study = Study(load_results(Path())[0])
    assert sorted(study.names.values()) == ["states_sql", "states_sql (format=1)"]
    assert any("format 1" in note and "adam_eps=0.00015" in note for note in study_notes(study))


def sweep_once(*more):
    return sweep.sweep(sweep.Args(games=("breakout",), methods=("states_sql",), seeds=(1,)), [*FLAGS, *more])


def test_a_sweep_finds_its_run_and_finishes_it(capsys):
    run_dir = Path(shutil.copytree("stopped", f"{SWEEP_FOLDER}/seed_1"))
    assert sweep_once() == [] and config(run_dir)["finished"]
    assert sweep_once() == sweep_once("--learning-starts", "20000") == []
    assert "format 1" in capsys.readouterr().out and len(list(Path("runs").rglob("config.json"))) == 1


def test_a_sweep_with_other_settings_does_not_take_it_for_its_own():
    shutil.copytree("finished", f"{SWEEP_FOLDER}/seed_1")
    with pytest.raises(CommandError, match=r"format 1.*--runs-dir"):
        sweep_once("--learning-starts", str(states_sql_atari.Args.learning_starts))


def test_a_game_with_no_v4_id_keeps_its_plain_actions():
    saved = config(Path("stopped"))
    saved["args"]["env_id"] = "SurroundNoFrameskip-v4"
    Path("stopped/config.json").write_text(json.dumps(saved))
    stored, typed = states_sql_atari.read_config(Path("stopped"))["args"], states_sql_atari.Args(env_id="Surround")
    flags = {"env_id": "ALE/Surround-v5", "repeat_action_probability": 0}
    assert flags.items() <= stored.items() and flags.items() <= asdict(states_sql_atari.checked(typed)).items()


def test_a_run_of_an_edited_release_is_not_continued_unasked():
    Path("stopped/config.json").write_text(json.dumps(config(Path("stopped")) | {"script_hashes": ["edited"]}))
    with pytest.raises(states_sql_atari.RunError, match="--mix-code"):
        states_sql_atari.train(command("stopped"))
