import json
import shlex
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import tyro
from support import ROOT, config, contents, edited_copy, read_wandb_records, stop_at, tiny_flags

import rainbow_atari
import sql_atari
import states_sql_atari
from cleanrl_style.cli import split_flags
from cleanrl_style.errors import CommandError
from cleanrl_style.presets import PRESETS, SMALL_METHODS, THESIS_METHODS
from cleanrl_style.report.loading import load_results
from cleanrl_style.report.methods import identify
from cleanrl_style.runs import load_script
from cleanrl_style.sweep import __main__ as sweep
from cleanrl_style.sweep import local

TINY = shlex.join(tiny_flags(rainbow_atari))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line):
    own, flags = split_flags(shlex.split(line))
    return sweep.sweep(tyro.cli(sweep.Args, args=own), flags)


def dry_run(line, capsys):
    """Each printed command as its W&B group, its script and that script's parsed Args."""
    run(f"--dry-run {line}")
    commands = [shlex.split(row) for row in capsys.readouterr().out.splitlines() if row.startswith("WANDB")]
    assert not Path("runs").exists()
    return [
        (group, script := load_script(Path(path)), tyro.cli(script.Args, args=words))
        for group, _, path, *words in commands
    ]


def test_the_default_is_the_thesiss_table(capsys):
    run("--dry-run --workers 2")
    *commands, count, needs = capsys.readouterr().out.splitlines()
    groups = [command.split()[0] for command in commands]
    assert len(set(commands)) == 600 and len(set(groups)) == 120 and groups[:120] * 5 == groups
    assert "600 to go" in count and "4.6 GB of memory" in needs and "GB of disk" in needs


@pytest.mark.parametrize("game, names", [("pong", THESIS_METHODS | PRESETS), ("Acrobot-v1", SMALL_METHODS)])
def test_the_report_knows_each_method_by_its_name(game, names, capsys):
    for name, (_, script, args) in zip(
        names, dry_run(f"--games {game} --seeds 1 --methods {' '.join(names)}", capsys), strict=True
    ):
        written = {"format_version": 2, "algorithm": script.ALGORITHM, "script": f"{script.__name__}.py"}
        written["args"] = json.loads(json.dumps(asdict(args)))
        assert identify(written)[0].label() == name


def test_flags_reach_the_methods_that_use_them(capsys):
    runs = dry_run("--games pong --seeds 1 -- --kappa=0.5 --no-relative-entropy --v-min -5 --channels 8 8 8", capsys)
    assert [getattr(args, "kappa", None) for *_, args in runs] == [None, 0.01, 0.01, 0.01, 0.5, 0.5]
    assert [getattr(args, "relative_entropy", None) for *_, args in runs] == [None] + [False] * 5
    assert {(args.v_min, args.channels) for *_, args in runs} == {(-5, (8, 8, 8))}


def test_varied_flags_are_combined_and_equal_runs_made_once(capsys):
    vary = "--vary kappa=0.1,1e-1,1 no-double=True,false --vary 'channels=8 8 8'"
    runs = dry_run(f"--games 'Bank Heist,bank_heist' --seeds 3 3 --methods Rainbow StaTeS-SQL {vary}", capsys)
    found = [(getattr(args, "kappa", None), args.double) for *_, args in runs]
    assert found == [(kappa, double) for kappa in (None, 0.1, 1) for double in (False, True)]
    assert len({group for group, *_ in runs}) == len({args.run_dir for *_, args in runs}) == 6


def test_text_stays_text_and_sticky_games_are_apart(capsys):
    name = "$(touch ran); it's"
    runs = dry_run(f"--games pong ALE/Pong-v5 --seeds 1 --methods rainbow -- --exp-name {shlex.quote(name)}", capsys)
    assert [(args.exp_name, args.run_dir) for *_, args in runs] == [
        (name, f"runs/{game}/rainbow/seed_1") for game in ("pong", "pong_sticky")
    ]


@pytest.mark.parametrize(
    "line, message",
    [
        ("--games brekout", "--games .*Breakout"),
        ("--games", "--games"),
        ("--games ,", "--games"),
        ("--methods ppo", "--methods"),
        ("--methods dqn rainbow", "mixes"),
        ("--methods dqn --games Pendulum-v1", "--games Pendulum-v1 has the actions"),
        ("--methods dqn -- --kappa 1", "takes --kappa"),
        ("--original", "needs --script"),
        ("--vary double=yes", "true or false"),
        ("--seeds -1", "--seed"),
        ("--workers 0", "--workers"),
        ("--workers 600", "--workers 600 needs"),
        ("--methods states_sql -- --density-levels 200", "one run, .* needs"),
        ("--partition gpu", "need --slurm"),
        ("--vary kappa", "--vary"),
        ("--vary compile=true,false", "--vary"),
        ("--vary gamma=0.9,2", "--gamma"),
        ("--vary gamma=0.9 -- --gamma 0.5", "twice"),
        ("--vary seed=1,2", "--seeds"),
        ("-- --env-id Pong", "--games"),
        ("-- --kapa 1", "Did you mean --kappa"),
        ("-- 1", "no flag"),
        ("--methods rainbow sql_beta_10 -- --kappa 1", "takes --kappa"),
        ("--script missing.py", "--script"),
        (f"--script {ROOT / 'cts.py'}", "--script"),
        (f"--script {sql_atari.__file__} --methods rainbow", "--script"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(line, message):
    with pytest.raises(CommandError, match=message):
        run(line)
    assert not Path("runs").exists()


def test_a_second_sweep_skips_resumes_and_lists_failures(capsys, monkeypatch):
    line = f"--games pong --methods rainbow --workers 2 --seeds 1 2 3 -- {TINY} --checkpoint-frequency 30 --track"
    done, stopped, damaged = (args for *_, args in dry_run(line, capsys))
    rainbow_atari.train(done)
    for args in stopped, damaged:
        stop_at(rainbow_atari, args, 100)
    Path(damaged.run_dir, "checkpoint.pt").write_text("oops")
    capsys.readouterr()
    monkeypatch.setenv("WANDB_RUN_ID", "abc")

    (failed,) = run(line)
    output = capsys.readouterr().out
    assert failed.run_dir == Path(damaged.run_dir) and "1 finished, 2 to go" in output
    assert f"FAILED, see {failed.log}: error: {failed.run_dir}/checkpoint.pt is missing or damaged" in output
    assert not Path(done.run_dir, "log.txt").exists() and config(Path(stopped.run_dir))["finished"]
    assert "from step 0" not in Path(stopped.run_dir, "log.txt").read_text()
    records = [
        record for path in Path(stopped.run_dir).rglob("offline*/*.wandb") for record in read_wandb_records(path)
    ]
    assert failed.group in {record.run.run_group for record in records}
    assert "abc" not in {record.run.run_id for record in records}


def test_an_edited_copy_runs_with_its_own_flag_and_cts_and_another_edit_is_noticed(monkeypatch):
    path = edited_copy(states_sql_atari, Path("my agent.py"), "    seed: ", '    mine: str = ""\n    seed: ')
    Path("cts.py").write_text((ROOT / "cts.py").read_text() + "print('my own CTS')\n")
    own, flags = "--games pong --seeds 1 --script 'my agent.py' --vary mine=ReLU", f"-- {TINY} --density-size 4"
    monkeypatch.setattr(sys, "argv", ["sweep", *shlex.split(f"{own} {flags}")])
    with pytest.raises(SystemExit, match="0"):
        sweep.main()
    (log,) = Path("runs").rglob("log.txt")
    assert "my own CTS" in log.read_text()
    assert (config(log.parent)["script"], config(log.parent)["args"]["mine"]) == ("my agent.py", "ReLU")
    before, source = contents(log.parent), path.read_text()
    path.write_text(source, newline="\r\n")
    assert run(f"{own} {flags}") == []
    for old, new, cause in ("nn.ReLU()", "nn.ELU()", "other code"), ("Share = 0.99", "Share = 0.9", "another --gamma"):
        path.write_text(source.replace(old, new))
        with pytest.raises(CommandError, match=rf"seed_1 \({cause}\).*--runs-dir.*--mix-code"):
            run(f"{own} {flags}")
        assert run(f"{own} --mix-code {flags}") == []
    assert contents(log.parent) == before


@pytest.mark.parametrize(
    "scripts", ["--script a.py --script b.py --original", f"--script {sql_atari.__file__} a.py b.py"]
)
def test_several_copies_run_beside_the_original(scripts, capsys):
    for name in "ab":
        edited_copy(sql_atari, Path(f"{name}.py"))
    runs = dry_run(f"--games pong --seeds 1 --methods sql_linear {scripts}", capsys)
    assert [group.split("/")[1] for group, *_ in runs] == ["sql_linear", "sql_linear,a", "sql_linear,b"]


def test_other_tasks_run_and_are_reported():
    line = "--methods dqn_linear_beta --seeds 1 -- --total-timesteps 300 --learning-starts 100"
    assert run(line) == run(line) == []
    (result,), _ = load_results(Path("runs"))
    assert result.directory == Path("runs/CartPole-v1/dqn_linear_beta,total_timesteps=300,learning_starts=100/seed_1")
    assert result.method.base == "dqn_linear_beta" and result.score > 0


def test_a_constant_reaches_only_the_small_methods_that_have_it(capsys):
    runs = dry_run(f"--seeds 1 --methods {' '.join(SMALL_METHODS)} -- --kappa 2 --beta-min 3", capsys)
    assert [(args.kappa, args.beta_min) for *_, args in runs] == [(0, 1e9), (0, 3), (2, 3), (2, 3), (2, 3)]


def test_a_failure_shows_in_the_exit_status(monkeypatch):
    Path("runs").mkdir()
    Path("runs/pong").write_text("a file in the way")
    monkeypatch.setattr(sys, "argv", ["sweep", "--games", "pong", "--seeds", "1"])
    with pytest.raises(SystemExit, match="1"):
        sweep.main()


def test_stopping_a_sweep_stops_its_runs(tmp_path):
    line = f"--games pong --methods rainbow --seeds 1 2 --runs-dir {tmp_path} -- {TINY} --total-timesteps 100000"
    with subprocess.Popen([sys.executable, "-m", "cleanrl_style.sweep", *shlex.split(line)], cwd=ROOT) as process:
        while process.poll() is None and not any("Training" in log.read_text() for log in tmp_path.rglob("log.txt")):
            time.sleep(0.1)
        process.terminate()
    (log,) = tmp_path.rglob("log.txt")
    assert process.returncode == 130 and "Stopped." in log.read_text()


def test_workers_share_threads_and_gpus(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 10)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    shares = [(share["OMP_NUM_THREADS"], share["CUDA_VISIBLE_DEVICES"]) for share in local.share_machine(3)]
    assert shares == [("3", "4"), ("3", "6"), ("3", "4")]
