"""Weights & Biases, offline."""

import os
import subprocess
import sys

import pytest
import tyro
import yaml
from support import ROOT, config, python, read_wandb_records, rows, run_main, small, tiny, tiny_flags, wandb_values
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

import sql_atari
import states_sql
import states_sql_atari


def test_wandb_holds_the_same_metrics_and_config_as_the_files(tmp_path):
    states_sql_atari.train(tiny(states_sql_atari, tmp_path, track=True, wandb_project_name="mine", wandb_entity="us"))
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(read_wandb_records(path))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.entity) == ("mine", "us")
    sent = wandb_values(run.config.update)
    assert [name for name, value in config(tmp_path)["args"].items() if sent.get(name, "absent") != value] == [
        "run_dir"
    ]
    assert any(record.metric.step_metric == "global_step" for record in records)
    history = [wandb_values(record.history.item) for record in records if record.HasField("history")]
    history = [{name: value for name, value in row.items() if name[0] != "_"} for row in history]
    assert [row for row in history if "charts/SPS" in row] == rows(tmp_path / "metrics.csv")
    games = [{name.removeprefix("charts/"): value for name, value in row.items()} for row in history if "cut" in row]
    assert games == rows(tmp_path / "episodes.csv") != [] and "charts/episodic_return" in history[0]
    temperature = {f"temperature/{name}" for name in ("beta_p10", "beta_p50", "beta_p90", "entropy", "pseudo_count")}
    assert {"losses/td_loss", "losses/q_values", *temperature} < history[-2].keys()
    ranked_by = yaml.safe_load((ROOT / "wandb_sweep.yaml").read_text())["metric"]["name"]
    assert history[-1] == {"global_step": 120, ranked_by: games[-1]["episodic_return"]}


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


def test_only_tracking_needs_wandb(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    run_main(sql_atari, monkeypatch, *tiny_flags(sql_atari, run_dir=tmp_path / "plain"))
    assert config(tmp_path / "plain")["finished"]
    with pytest.raises(SystemExit, match=r"^error: .*wandb"):
        run_main(sql_atari, monkeypatch, *tiny_flags(sql_atari, run_dir=tmp_path / "tracked", track=True))


def test_the_small_script_logs_to_its_project(tmp_path):
    states_sql.train(small(tmp_path, track=True))
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    records = list(read_wandb_records(path))
    assert next(record.run.project for record in records if record.HasField("run")) == "states-sql"
    history = [wandb_values(record.history.item) for record in records if record.HasField("history")]
    sent = [row["charts/episodic_return"] for row in history if "cut" in row]
    assert sent == [game["episodic_return"] for game in rows(tmp_path / "episodes.csv")]
