"""The scripts as a user meets them: files to read, copy and run."""

import ast
import difflib
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
import termios
from dataclasses import asdict, fields
from pathlib import Path

import numpy as np
import pytest
import tyro
import yaml
from support import ROOT, SCRIPTS, config, python, read_wandb_records, rows, tiny, tiny_flags, wandb_values
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

import rainbow_atari
import sql_atari
import states_sql_atari

MAY_DIFFER = {"Args", "ALGORITHM", "SOURCES", "LIMITS", "checked", "train", "Agent", "inverse_temperature"}


def definitions(script):
    """Each top-level name's source, with the comments above it."""
    lines, result, start = Path(script.__file__).read_text().splitlines(), {}, 0
    for node in ast.parse("\n".join(lines)).body:
        if not isinstance(node, ast.Import | ast.ImportFrom | ast.Expr):
            name = getattr(node, "name", None) or ast.unparse(node).split()[0]
            result.setdefault(name, []).extend(lines[start : node.end_lineno])
        start = node.end_lineno
    return result


@pytest.mark.parametrize(
    "first, second, own, marker",
    [
        (
            rainbow_atari,
            sql_atari,
            {"greedy_target", "soft_target", "mellowmax", "soft_policy", "temperature_metrics"},
            r"rainbow|sql|beta|kappa|schedule|entropy|next_q|_target|n_step: |, q\b|Q\(s, a\)|-> tuple|errors.detach"
            r"|learning_rate\"|^\s*\)?$",
        ),
        (
            sql_atari,
            states_sql_atari,
            set(),
            r"sql|beta|kappa|schedule|density|cts|count|train\(|\"\"\"|noise_std|^$|SOURCES",
        ),
    ],
)
def test_the_scripts_differ_only_in_their_method(first, second, own, marker):
    ours, theirs = definitions(first), definitions(second)
    assert ours.keys() ^ theirs.keys() <= own | {"inverse_temperature"}
    for name in (ours.keys() & theirs.keys()) - {"inverse_temperature"}:
        changed = [line[2:] for line in difflib.ndiff(ours[name], theirs[name]) if line[0] in "+-"]
        assert [line for line in changed if name not in MAY_DIFFER or not re.search(marker, line, re.I)] == []


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_defaults_are_the_thesiss(script):
    expected = {"total_timesteps": 500_000, "gamma": 0.99, "learning_rate": 6.25e-5, "buffer_size": 1_000_000}
    expected |= {"batch_size": 32, "noise_std": 0.5, "n_atoms": 51, "v_min": -10, "v_max": 10, "strides": (4, 2, 1)}
    expected |= {"train_frequency": 4, "channels": (32, 32, 64), "kernels": (8, 4, 3), "hidden_units": 512}
    expected |= {"n_step": 4 if script is rainbow_atari else 1, "max_episode_frames": 108_000}
    expected |= {"kappa": 0.01, "beta_min": 1e-7, "density_size": 42} if script is states_sql_atari else {}
    assert expected.items() <= asdict(script.Args()).items()


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_runs_alone_in_an_empty_folder(script, tmp_path):
    for source in script.SOURCES:
        shutil.copy(source, tmp_path)
    name = Path(script.__file__).name
    result = python(name, *tiny_flags(script, exp_name="../my try", total_timesteps=400, env_id="Pong"), cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    (run_dir,) = (tmp_path / "runs").iterdir()
    games = [game["episodic_return"] for game in rows(run_dir / "episodes.csv") if game["global_step"] > 360]
    *_, progress, score, _, place = result.stdout.splitlines()
    assert re.search(r"400/400 \[.*<.*step/s, return ", progress) and "\r" not in result.stdout
    assert score.startswith(f"Score: {np.mean(games):.2f}") and place.endswith(f"runs/{run_dir.name}")
    saved = config(run_dir)
    assert (saved["finished"], saved["algorithm"], saved["script"]) == (True, script.ALGORITHM, name)
    assert list(saved["args"]) == [field.name for field in fields(script.Args)]
    assert [row["global_step"] for row in rows(run_dir / "metrics.csv")] == [100, 200, 300, 400]

    imported = {
        node.names[0].name.split(".")[0]
        for node in ast.parse((tmp_path / name).read_text()).body
        if type(node) is ast.Import
    }
    for module in imported - sys.stdlib_module_names:
        assert {"cv2": "opencv", "ale_py": "ale-py"}.get(module, module) in script.__doc__


def test_a_terminal_gets_a_bar(tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    command = [sys.executable, sql_atari.__file__, *tiny_flags(sql_atari, run_dir=tmp_path)]
    subprocess.run(command, stdout=terminal, stderr=terminal, check=True)
    assert re.search(r"\r100%\|.*120/120 .*step/s, return ", os.read(screen, 100_000).decode())


def documented_commands():
    texts = [script.__doc__ for script in SCRIPTS] + [path.read_text() for path in (ROOT / "docs").glob("*.md")]
    text = "\n".join([*texts, (ROOT / "README.md").read_text()]).replace("\\\n", " ")
    found = re.findall(r"^ *(?:python |\.venv/bin/)?(states.sql|sql|rainbow).atari(?:\.py)? (--.*)$", text, re.M)
    return sorted({(name.replace("-", "_"), *shlex.split(flags, comments=True)) for name, flags in found})


def test_the_docs_give_algorithm_1_and_the_printed_shift():
    flags = {word for command in documented_commands() if command[0] == "states_sql" for word in command}
    assert {"--no-distributional", "--no-relative-entropy"} <= flags


@pytest.mark.parametrize("command", documented_commands(), ids=" ".join)
def test_documented_commands_run(command, tmp_path):
    script = sys.modules[f"{command[0]}_atari"]
    script.checked(tyro.cli(script.Args, args=command[1:]))
    words = [*command[1:], *tiny_flags(script, run_dir=tmp_path), "--no-compile", "--no-track"]
    script.train(tyro.cli(script.Args, args=words))
    assert np.isfinite(list(rows(tmp_path / "metrics.csv")[-1].values())).all()


BAD_FLAGS = """
    --gamma 1.1 | --gamma nan | --learning-rate 0 | --learning-rate inf | --seed -1 | --total-timesteps 0 | --n-step 0
    --batch-size 0 | --train-frequency 0 | --target-network-frequency 0 | --checkpoint-frequency -5 | --n-atoms 1
    --v-min 10 | --v-max nan | --noise-std -1 | --prioritized-replay-alpha -1 | --prioritized-replay-beta 2
    --start-e 0.5 | --end-e 2 --no-noisy | --end-e 0.5 --start-e 0.1 --no-noisy | --exploration-fraction nan --no-noisy
    --learning-starts 500000 | --total-timesteps 2003 | --learning-starts 3 --n-step 5 | --buffer-size 31
    --buffer-size 40 --n-step 50 | --channels 32 64 | --channels 32 0 64 | --strides 4 2 0 | --kernels 85 4 3
    --strides 20 20 1 | --channels --kernels --strides | --hidden-units 0 | --max-episode-frames 30
    --buffer-size 9000000000 --total-timesteps 9000000000 | --seed 99999999999999999999999 | --env-id CartPole-v1
    --strides 1 1 1 --channels 1 1 16000 --hidden-units 16000 | --adam-eps 0 | --pixel-scale 0 | --pixel-scale nan
"""
BAD_SQL = "--beta 0 | --beta 1e39 | --kappa 0 --schedule linear | --kappa 1 | --beta 1 --schedule linear"
BAD_STATES = """--kappa -1 | --kappa nan | --beta-min 0 | --density-size 0 | --density-size 85 | --density-levels 1
    --density-levels 200 | --total-timesteps 300000000"""


@pytest.mark.parametrize(
    "script, flags",
    [
        (script, flags.strip())
        for script, table in ((rainbow_atari, BAD_FLAGS), (sql_atari, BAD_SQL), (states_sql_atari, BAD_STATES))
        for flags in re.split(r"[|\n]", table.strip())
    ],
)
def test_a_value_that_cannot_work_is_refused_in_one_line(script, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["script", *flags.split()])
    monkeypatch.setattr(script.signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit, match=rf"^error: .*{flags.split()[0]}\b.*$"):
        script.main()
    assert not list(tmp_path.iterdir())


def test_a_run_dir_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(sql_atari.RunError, match="--run-dir"):
        sql_atari.train(tiny(sql_atari, tmp_path / "file"))


def test_wandb_holds_the_same_metrics_and_config_as_the_files(tmp_path):
    states_sql_atari.train(tiny(states_sql_atari, tmp_path, track=True, wandb_project_name="mine", wandb_entity="us"))
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(read_wandb_records(path))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.entity) == ("mine", "us")
    assert config(tmp_path)["args"].items() <= wandb_values(run.config.update).items()
    assert any(record.metric.step_metric == "global_step" for record in records)
    history = [wandb_values(record.history.item) for record in records if record.HasField("history")]
    history = [{name: value for name, value in row.items() if name[0] != "_"} for row in history]
    assert [row for row in history if "charts/SPS" in row] == rows(tmp_path / "metrics.csv")
    games = [{name.removeprefix("charts/"): value for name, value in row.items()} for row in history if "cut" in row]
    assert games == rows(tmp_path / "episodes.csv") != [] and "charts/episodic_return" in history[0]
    temperature = {f"temperature/{name}" for name in ("beta_p10", "beta_p50", "beta_p90", "entropy", "pseudo_count")}
    assert {"losses/td_loss", "losses/q_values", *temperature} < history[-1].keys()


def test_track_without_a_login_says_what_to_do(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "NETRC"))}
    environment |= {"HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    flags = tiny_flags(sql_atari, run_dir=tmp_path / "run", track=True)
    result = python(sql_atari.__file__, *flags, env=environment, stdin=subprocess.DEVNULL)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "wandb login" in result.stderr.splitlines()[-1]


def test_the_wandb_sweep_makes_command_lines_that_parse():
    sweep = yaml.safe_load((ROOT / "wandb_sweep.yaml").read_text())
    assert sweep["command"] == ["${env}", "${interpreter}", "${program}", "${args_no_boolean_flags}"]
    assert (ROOT / sweep["program"]).samefile(states_sql_atari.__file__)
    choices = {name: spec.get("values") or [spec["value"]] for name, spec in sweep["parameters"].items()}
    for turn in range(max(map(len, choices.values()))):
        point = {name: values[turn % len(values)] for name, values in choices.items()}
        command = {"args": {name: {"value": value} for name, value in point.items()}}
        words = create_sweep_command_args(command)["args_no_boolean_flags"]
        args = states_sql_atari.checked(tyro.cli(states_sql_atari.Args, args=words))
        assert {name: getattr(args, name) for name in point} == point
