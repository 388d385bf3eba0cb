"""`upgrade`, on files that the two earlier releases wrote. tests/data/README.md describes them."""

import errno
import json
import os
import resource
import shlex
import shutil
import signal
import sys
import tarfile
import zipfile
from pathlib import Path

import filelock
import numpy as np
import old_flags
import pytest
import pyzstd
import torch
import tyro
from support import CPU, ROOT, config, contents, rows, weights

from cleanrl_style import agents, upgrade
from cleanrl_style.cli import run_command
from cleanrl_style.errors import NeedsUpgrade
from cleanrl_style.report.loading import load_results
from cleanrl_style.runs import SCRIPTS, read_config
from cleanrl_style.sweep import __main__ as sweep

STOPPED = Path("stopped/states_sql")
only_format_1 = pytest.mark.parametrize("version", [1], indirect=True)
only_format_2 = pytest.mark.parametrize("version", [2], indirect=True)


@pytest.fixture(params=[1, 2], ids="format_{}".format)
def version(request, tmp_path, monkeypatch):
    """Work among that format's runs."""
    with tarfile.open(ROOT / f"tests/data/format_{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return request.param


@pytest.fixture
def command(version, monkeypatch, capsys):
    """Gives what was printed, which must include one error line that has `error` in it, or else none."""

    def run(*words, error=None):
        monkeypatch.setattr(sys, "argv", ["upgrade", *map(str, words)])
        capsys.readouterr()
        status = None
        try:
            run_command(upgrade.main)
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        errors = printed.err + (status if isinstance(status, str) else "")
        assert (bool(status), len(errors.splitlines())) == ((True, 1) if error else (False, 0)), errors
        assert (error or "") in errors
        return printed.out

    return run


def swept_run():
    [run_dir] = Path("runs").glob("*/*/seed_1")
    return run_dir


def edit_config(run_dir, **changes):
    (run_dir / "config.json").write_text(json.dumps(config(run_dir) | changes))


def printed_args(script, output):
    python, name, *flags = shlex.split(output.split("To continue it: ")[1].splitlines()[0])
    assert (python, name) == ("python", Path(script.__file__).name)
    return tyro.cli(script.Args, args=flags)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_model_gives_its_releases_values(version, command):
    command("runs")
    agent = agents.load(swept_run(), cuda=False)
    expected = json.loads(Path("q.json").read_text())["Breakout"]
    np.testing.assert_allclose([agent.q(state) for state in old_flags.STATES.numpy()], expected, rtol=1e-5, atol=1e-5)
    assert (agent.env.get_wrapper_attr("serve") is None) == (version == 1) and not agent.other_code


@pytest.mark.parametrize("algorithm", old_flags.STOPPED)
def test_a_checkpoint_holds_what_the_run_held(algorithm, command):
    command(f"stopped/{algorithm}")
    new, held = torch.load(f"stopped/{algorithm}/checkpoint.pt"), torch.load(f"stopped/{algorithm}.pt")
    assert_equal(new["agent"], held["agent"])
    assert_equal(new["optimizer"]["state"], held["optimizer"]["state"])
    assert_equal(new.get("density"), held.get("density"))
    assert new["optimizer"]["param_groups"] == held["optimizer"]["param_groups"]
    assert (new["step"], new["rng"]) == (held["step"], held["rng"])

    replay = SCRIPTS[algorithm].Replay(len(held["priorities"]), 1, 0.99, 0.5, CPU)
    replay.load_state_dict(new["replay"])
    records = np.frombuffer(b"".join(pyzstd.decompress(record) for record in replay.records if record), replay.RECORD)
    assert_equal([torch.tensor(records[name]) for name in replay.RECORD.names], held["transitions"])
    assert_equal(torch.tensor(replay.priorities[: replay.capacity]), held["priorities"])
    assert (replay.steps, replay.max_priority) == (held["step"], held["max_priority"])
    assert (replay.steps > replay.capacity) == (algorithm != "rainbow")
    assert not list(Path("stopped", algorithm).glob("*.frames"))


@pytest.mark.parametrize("algorithm", old_flags.STOPPED)
def test_the_printed_command_ends_the_run_as_its_release_did(algorithm, version, command, capsys):
    script, unbroken = SCRIPTS[algorithm], Path("unbroken", algorithm)
    run_dir = Path("stopped", algorithm).rename("my run")
    with pytest.raises(script.RunError, match=r"python -m cleanrl_style\.upgrade 'my run'"):
        script.train(tyro.cli(script.Args, args=[*old_flags.ATARI_FLAGS, "--run-dir", "my run"]))
    script.train(printed_args(script, command(run_dir)))
    saved_step = torch.load(f"stopped/{algorithm}.pt")["step"]
    assert f"from step {saved_step}" in capsys.readouterr().out
    torch.testing.assert_close(weights(run_dir), weights(unbroken), rtol=0, atol=5e-4)  # processors round differently

    games, expected = rows(run_dir / "episodes.csv"), rows(unbroken / "episodes.csv")
    assert games == [{"cut": 1} | game for game in expected] and config(run_dir)["games"] == len(games)
    for row, old in zip(rows(run_dir / "metrics.csv"), rows(unbroken / "metrics.csv"), strict=True):
        assert row == old or saved_step < row["global_step"] == old["global_step"]
    assert read_config(run_dir)["upgraded_from"] == version


def test_only_what_is_outdated_changes_and_only_once(version, command):
    before = contents(swept_run())
    assert f"converted: {7 if version == 1 else 4}." in command(".", "stopped")
    changed = {name for name, data in contents(swept_run()).items() if data != before[name]}
    assert changed == ({"config.json"} if version == 1 else set())
    once = contents(STOPPED)
    again = command(".")
    assert "converted: 0." in again and "To continue it" in again and contents(STOPPED) == once


@only_format_1
def test_a_run_with_no_model_is_reported_apart_from_later_ones(command):
    (swept_run() / "model.pt").unlink()
    with pytest.raises(NeedsUpgrade, match=r"python -m cleanrl_style\.upgrade"):
        load_results(Path("runs"))
    command("runs")
    with tarfile.open(ROOT / "tests/data/format_2.tar.xz") as archive:
        archive.extractall("later", filter="data")
    Path("later/runs").rename("runs/later")
    assert len({result.method for result in load_results(Path("runs"), mix_code=True)[0]}) == 2


def test_a_repeated_sweep_finishes_its_run_in_the_folder_that_it_had(command, monkeypatch, capsys):
    run_dir = swept_run()
    shutil.rmtree(run_dir)
    STOPPED.rename(run_dir)

    def sweep_again():
        flags = [*old_flags.ATARI_FLAGS, *old_flags.STOPPED["states_sql"]]
        monkeypatch.setattr(sys, "argv", ["sweep", *old_flags.SWEEP, "--mix-code", "--", *flags])
        try:
            sweep.main()
        except SystemExit as stop:
            assert not stop.code

    with pytest.raises(NeedsUpgrade, match=r"python -m cleanrl_style\.upgrade runs"):
        sweep_again()
    command("runs")
    sweep_again()
    assert swept_run() == run_dir and config(run_dir)["finished"]
    torch.testing.assert_close(weights(run_dir), weights(Path("unbroken/states_sql")), rtol=0, atol=5e-4)


@only_format_1
def test_a_game_with_no_v4_id_keeps_its_plain_actions(command):
    edit_config(swept_run(), args=config(swept_run())["args"] | {"env_id": "SurroundNoFrameskip-v4"})
    command("runs")
    assert {"env_id": "ALE/Surround-v5", "repeat_action_probability": 0}.items() <= config(swept_run())["args"].items()


def test_it_says_where_todays_code_differs_from_the_runs(version, command):
    assert "Note" not in command("runs", "stopped/rainbow")
    for path in STOPPED.glob("checkpoint.*"):
        path.unlink()
    edit_config(STOPPED, args=config(STOPPED)["args"] | {"env_id": "ALE/Breakout-v5", "shuffle_beta": True})
    output = command(STOPPED)
    assert "Sticky actions" in output and ("Make it again" in output) == (version == 1)


@only_format_1
def test_a_game_that_ended_well_within_the_limit_was_not_cut(command):
    edit_config(STOPPED, args=config(STOPPED)["args"] | {"max_episode_frames": 400})
    command(STOPPED)
    lines = torch.load(STOPPED / "checkpoint.pt")["logs"]["episodes.csv"].splitlines()
    assert {line.split(",")[-1] for line in lines} == {"cut", "0"}


@pytest.mark.parametrize("folder", ["", "inner/"])
def test_a_zipped_run_is_converted_as_its_folder_would_be(folder, command):
    Path("zipped").mkdir()
    with zipfile.ZipFile("zipped/seed_1.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in (contents(STOPPED) | {"notes.txt": b"mine"}).items():
            archive.writestr(folder + name, data)
    assert "converted: 2." in command("zipped", STOPPED)
    with zipfile.ZipFile("zipped/seed_1.zip") as archive:
        found = {name.removeprefix(folder): archive.read(name) for name in archive.namelist()}
    assert found == contents(STOPPED) | {"notes.txt": b"mine"}
    assert "converted: 0." in command("zipped/seed_1.zip") and os.listdir("zipped") == ["seed_1.zip"]


def test_a_kill_at_any_point_loses_nothing(command):
    """A child dies just before its nth change to the folder, with no chance to clean up."""
    command(shutil.copytree(STOPPED, "whole"))

    def upgrade_until(changes_left, run_dir):
        def counted(change):
            def or_die(*paths, **options):
                if next(changes_left, None) is None:
                    os.kill(os.getpid(), signal.SIGKILL)
                change(*paths, **options)

            return or_die

        os.replace, os.unlink = counted(os.replace), counted(os.unlink)
        upgrade.upgrade_folder(run_dir, mix_code=False)

    for allowed in range(20):
        run_dir = shutil.copytree(STOPPED, Path(f"killed_{allowed}"))
        if not (child := os.fork()):
            try:
                upgrade_until(iter(range(allowed)), run_dir)
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1]
        command(run_dir)
        assert contents(run_dir) == contents(Path("whole"))
        if not killed:
            break
    assert 5 <= allowed < 19


@only_format_2
@pytest.mark.parametrize("room", [100, 5_000, 60_000])
def test_a_full_disk_changes_nothing(room, command):
    before, limits = contents(STOPPED), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        command(STOPPED, error=f"cannot write {STOPPED / 'checkpoint.pt'}: {os.strerror(errno.EFBIG)}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(STOPPED) == before
    assert "converted: 1." in command(STOPPED)


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@only_format_2
@pytest.mark.parametrize(
    "name, spoil",
    [
        ("checkpoint.*.frames", Path.unlink),
        ("checkpoint.*.frames", flip_a_byte),
        ("checkpoint.*.frames", lambda path: torch.save(torch.load(path).flip(0), path)),
        ("checkpoint.pt", lambda path: path.write_bytes(path.read_bytes()[:-99])),
        ("checkpoint.pt", lambda path: shutil.copy("stopped/sql/checkpoint.pt", path)),
        ("config.json", lambda path: path.write_text("{")),
    ],
)
def test_a_spoiled_file_is_named_and_the_other_runs_go_on(name, spoil, command):
    path = max(STOPPED.glob(name))
    spoil(path)
    before = contents(STOPPED)
    assert "converted: 3." in command("stopped", error=str(path))
    assert contents(STOPPED) == before


def test_a_live_run_is_left_alone(command):
    before = contents(STOPPED)
    with filelock.FileLock(STOPPED / ".lock"):
        command(STOPPED, error="another process is writing this run")
    assert contents(STOPPED) == before


def test_an_edited_scripts_unfinished_run_is_not_taken_from_it_unasked(command):
    edit_config(STOPPED, script_hashes=[*config(STOPPED)["script_hashes"], "edited"])
    before = contents(STOPPED)
    command(STOPPED, error="--mix-code")
    assert contents(STOPPED) == before and "converted: 1." in command(STOPPED, "--mix-code")


def test_a_run_that_never_saved_starts_again(command):
    for path in STOPPED.glob("checkpoint.*"):
        path.unlink()
    script = SCRIPTS["states_sql"]
    script.train(printed_args(script, command(STOPPED)))
    lengths = [[game["episodic_length"] for game in rows(run / "episodes.csv")] for run in (STOPPED, swept_run())]
    assert lengths[0] == lengths[1]


@only_format_2
def test_an_unfinished_run_of_the_small_script_starts_again_with_its_settings(command):
    run_dir, script = Path("stopped/small"), SCRIPTS["states_sql_small"]
    flags, games = config(run_dir)["args"], rows(run_dir / "episodes.csv")
    script.train(printed_args(script, command(run_dir)))
    assert config(run_dir)["finished"] and flags.items() <= config(run_dir)["args"].items()
    assert not config(run_dir)["args"]["anneal_lr"] and rows(run_dir / "episodes.csv")[0] == games[0]


@only_format_2
@pytest.mark.parametrize("kind", old_flags.SMALL_TASKS)
def test_a_small_model_reads_its_states_as_it_was_trained_to(kind, command):
    assert "converted: 0." in command("small")
    agent = agents.load(f"small/{kind}")
    states = [agent.env.reset(seed=0)[0], agent.env.step(1)[0]]
    expected = json.loads(Path("q.json").read_text())[kind]
    np.testing.assert_allclose([agent.q(state) for state in states], expected, rtol=0, atol=1e-6)


@only_format_1
def test_a_path_with_no_run_is_named_before_anything_changes(command):
    Path("study").mkdir()
    Path("study/config.json").write_text('{"seed": 1}')
    command(STOPPED, "study", error="study holds no run")
    command(STOPPED, "lost", error="lost does not exist")
    assert config(STOPPED)["format_version"] == 1
