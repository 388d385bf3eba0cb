import json
import shlex
import shutil
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import tyro
from support import ROOT, config, contents, edited_copy, read_wandb_records, rows, stop_at, tiny_flags

import rainbow_atari
import sql_atari
import states_sql
import states_sql_atari
from cleanrl_style import evaluate
from cleanrl_style.cli import split_flags
from cleanrl_style.defaults import frozen
from cleanrl_style.errors import CommandError
from cleanrl_style.presets import PRESETS, SMALL_METHODS, THESIS_METHODS
from cleanrl_style.report.loading import load_results
from cleanrl_style.report.methods import identify
from cleanrl_style.runs import load_script, read_table
from cleanrl_style.sweep import __main__ as sweep
from cleanrl_style.sweep import local, needs
from cleanrl_style.sweep.job import Job
from cleanrl_style.tuned import TUNED

TINY = shlex.join(tiny_flags(rainbow_atari))
BRIEF = "--total-timesteps 300 --learning-starts 100"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def in_process(monkeypatch):
    """Run each job's command without starting another Python."""

    def start(job, _environment):
        if job.command[1:3] == ("-m", "cleanrl_style.evaluate"):
            evaluate.evaluate(tyro.cli(evaluate.Args, args=job.command[3:]))
        else:
            script = load_script(Path(job.command[1]))
            script.train(tyro.cli(script.Args, args=job.command[2:]))
        return subprocess.Popen(["true"])

    monkeypatch.setattr(Job, "start", start)


def rewrite_config(run_dir, **changes):
    (run_dir / "config.json").write_text(json.dumps(config(run_dir) | changes))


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
    *commands, count, sizes = capsys.readouterr().out.splitlines()
    groups = [command.split()[0] for command in commands]
    assert len(set(commands)) == 600 and len(set(groups)) == 120 and groups[:120] * 5 == groups
    assert "600 to go" in count and "3.9 GB of memory" in sizes and "GB of disk" in sizes


@pytest.mark.parametrize("game, names", [("pong", THESIS_METHODS | PRESETS), ("Acrobot-v1", SMALL_METHODS)])
def test_the_report_knows_each_method_by_its_name(game, names, capsys):
    for name, (_, script, args) in zip(
        names, dry_run(f"--games {game} --seeds 1 --methods {' '.join(names)}", capsys), strict=True
    ):
        written = {"defaults_version": 3, "algorithm": script.ALGORITHM, "script": f"{script.__name__}.py"}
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
    runs = dry_run(
        f"--games pong ALE/Pong-v5 ale_py:ALE/Pong-v5 --seeds 1 --methods rainbow -- --exp-name {shlex.quote(name)}",
        capsys,
    )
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
        ("--methods dqn --games Pendulum-v1", "--games Pendulum-v1: this needs Discrete"),
        ("--methods dqn -- --kappa 1", "takes --kappa"),
        ("--methods dqn --games Taxi-v4 --tuned", "--tuned has no settings for Taxi-v4.*CartPole-v1"),
        ("--tuned", "--tuned has no settings"),
        ("--methods dqn -- --env-kwargs '{\"slope\": 1}'", "slope"),
        ("--methods dqn -- --wrappers pathlib:Path", "--wrappers"),
        ("--original", "needs --script"),
        ("--vary double=yes", "true or false"),
        ("--seeds -1", "--seed"),
        ("--workers 0", "--workers"),
        (f"--games pong --workers 600 --seeds {' '.join(map(str, range(100)))}", "--workers 600 needs"),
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
    assert f"FAILED, see {failed.log}: error: {failed.run_dir}/checkpoint.pt is damaged" in output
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
    for old, new, cause in ("nn.ReLU()", "nn.ELU()", "other code"), ("Share = 0.99", "Share = 0.9", "--gamma 0.99"):
        path.write_text(source.replace(old, new))
        with pytest.raises(CommandError, match=rf"seed_1 \(made \w+ {cause}\).*--runs-dir.*--mix-code"):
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


def test_other_tasks_run_and_are_reported(in_process):
    line = f"--methods dqn_linear_beta --seeds 1 -- {BRIEF}"
    assert run(line) == run(line) == []
    (result,), _ = load_results(Path("runs"))
    assert result.directory == Path("runs/CartPole-v1/dqn_linear_beta,total_timesteps=300,learning_starts=100/seed_1")
    assert result.method.base == "dqn_linear_beta" and result.score > 0


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake8x8-v1"])
def test_every_method_takes_the_tuned_settings_and_a_flag_overrides_them(env_id, capsys):
    runs = dry_run(f"--games {env_id} --seeds 1 --tuned --methods {' '.join(SMALL_METHODS)} -- --gamma 0.5", capsys)
    for (name, (_, own)), (group, _, args) in zip(SMALL_METHODS.items(), runs, strict=True):
        assert (TUNED[env_id] | own | {"gamma": 0.5}).items() <= asdict(args).items()
        assert group == f"WANDB_RUN_GROUP={env_id}/{name},tuned,gamma=0.5"


def test_a_tasks_options_and_wrappers_can_be_varied_and_each_gets_its_own_runs(own_task, in_process):
    options = '{"prize": 100, "shape": [2]}, {"shape":[2],"prize":100}, {}'
    line = f"--games mine:Corridor-v0 --methods dqn --seeds 1 --vary 'env-kwargs={options}' wrappers=,mine:Tax"
    assert run(f"{line} -- {BRIEF}") == []
    made = [config(path.parent)["args"] for path in Path("runs").rglob("config.json")]
    found = sorted((json.loads(args["env_kwargs"]).get("prize", 1), args["wrappers"]) for args in made)
    assert found == [(1, []), (1, ["mine:Tax"]), (100, []), (100, ["mine:Tax"])]


def test_a_game_is_checked_with_its_wrappers(capsys):
    flags = "--wrappers gymnasium.wrappers:FlattenObservation --env-kwargs '{\"natural\": true}'"
    ((*_, args),) = dry_run(f"--games Blackjack-v1 --methods dqn --seeds 1 -- {flags}", capsys)
    assert args.wrappers == ("gymnasium.wrappers:FlattenObservation",) and json.loads(args.env_kwargs)["natural"]


def test_a_change_to_the_tasks_source_is_noticed(own_task, in_process):
    line = f"--games mine:Corridor-v0 --methods dqn -- {BRIEF}"
    assert run(f"--seeds 1 {line}") == run(f"--seeds 1 {line}") == []
    own_task.write_text(own_task.read_text().replace("prize=1.0", "prize=100.0"))
    with pytest.raises(CommandError, match=r"seed_1 \(made on other source code of the task"):
        run(f"--seeds 1 2 {line}")
    assert not list(Path("runs").rglob("seed_2"))


def test_mix_code_starts_an_unfinished_run_of_another_task_again(in_process):
    line = f"--methods dqn --seeds 1 -- {BRIEF}"
    run(line)
    (run_dir,) = Path("runs").rglob("seed_1")
    rewrite_config(run_dir, finished=False, script_hashes=["another"])
    with pytest.raises(CommandError, match=r"other code.*--mix-code"):
        run(line)
    assert run(f"--mix-code {line}") == [] and config(run_dir)["finished"]
    assert "another" not in config(run_dir)["script_hashes"]


@pytest.mark.parametrize("name", ["episodes.csv", "metrics.csv", "model.pt", "density.pt"])
def test_a_finished_run_that_has_lost_a_file_is_named_and_the_others_go_on(name, in_process, capsys):
    line = f"--methods dqn_states -- {BRIEF}"
    run(f"--seeds 1 {line}")
    (path,) = Path("runs").rglob(name)
    if name != "metrics.csv":  # which may be thinned
        path.write_bytes(path.read_bytes()[:-40])
        assert len(run(f"--seeds 1 {line}")) == 1 and f"DAMAGED: {path}" in capsys.readouterr().out
    path.unlink()
    (damaged,) = run(f"--seeds 1 2 {line}")
    output = capsys.readouterr().out
    assert f"DAMAGED: {path} is missing" in output and "0 finished, 1 damaged, 1 to go" in output
    assert damaged.run_dir == path.parent and "1 of 2 run(s) have finished" in output


def test_each_model_is_evaluated_once_by_the_script_that_trained_it(in_process, capsys):
    edited_copy(states_sql, Path("mine.py"))
    line = f"--methods dqn --seeds 1 --script mine.py --original -- {BRIEF}"
    run(f"--dry-run --evaluate 2 {line}")
    assert capsys.readouterr().out.count("cleanrl_style.evaluate") == 2 and not Path("runs").exists()
    for episodes, left in (2, 2), (2, 0), (1, 0), (3, 2):
        assert run(f"--evaluate {episodes} {line}") == []
        assert f"{left} run(s) to evaluate" in capsys.readouterr().out
    for result in load_results(Path("runs"))[0]:
        assert [len(rows(path)) for path in sorted(result.directory.glob("evaluation*.csv"))] == [2, 3]
        assert list(result.evaluations) == ["epsilon=0.001"]  # and so not by other code
    (result.directory / "evaluation.csv").write_text("episodic_return,episodic_length\n")
    (damaged,) = run(f"--evaluate 4 {line}")
    assert damaged.run_dir == result.directory and "1 run(s) to evaluate" in capsys.readouterr().out


def test_another_epsilon_or_script_does_not_count_and_a_failure_is_named(in_process, monkeypatch, capsys):
    line = f"--methods dqn --seeds 1 -- {BRIEF}"
    run(line)
    (run_dir,) = Path("runs").rglob("seed_1")
    evaluate.evaluate(evaluate.Args(run_dir, episodes=1, epsilon=0.5))
    evaluate.evaluate(evaluate.Args(run_dir, episodes=1, script=edited_copy(states_sql, Path("mine.py"))))
    monkeypatch.setattr(Job, "start", lambda *_: subprocess.Popen(["false"]))
    (failed,) = run(f"--evaluate 1 {line}")
    assert failed.run_dir == run_dir and f"FAILED, see {run_dir / 'log.txt'}" in capsys.readouterr().out
    with pytest.raises(CommandError, match="--evaluate"):
        run(f"--evaluate -1 {line}")


def as_released(run_dir, script, folder, **changes):
    """Make a run look as a release left it, in the folder that its sweep gave it."""
    digest = next(row["hash"] for row in read_table("released_code") if row["script"] == f"{script.__name__}.py")
    rewrite_config(run_dir, script_hashes=[digest], defaults_version=1, **changes)
    return Path(shutil.move(run_dir, f"runs/{folder}/seed_1"))


def test_a_run_of_earlier_defaults_is_found_in_any_folder_and_continued_with_them(in_process, capsys):
    args = tyro.cli(rainbow_atari.Args, args=shlex.split(f"{TINY} --env-id pong --adam-eps 0.5 --no-fire --run-dir a"))
    stop_at(rainbow_atari, args, 5)
    old_defaults = {"adam_eps": 0.5, "fire": False}
    run_dir = as_released(Path("a"), rainbow_atari, "pong/rainbow,of-old", old_defaults=old_defaults)
    line = f"--games pong --methods rainbow --seeds 1 -- {TINY}"
    with pytest.raises(CommandError, match=r"of-old/seed_1 \(made with --adam-eps 0.5 --no-fire\).*--mix-code"):
        run(line)
    assert run(f"--mix-code {line}") == run(f"--mix-code {line} --adam-eps 0.5 --no-fire") == []
    assert list(Path("runs").rglob("seed_1")) == [run_dir] and config(run_dir)["finished"]
    assert old_defaults.items() <= config(run_dir)["args"].items()
    capsys.readouterr()
    run(f"--dry-run {line} --adam-eps 1e-8")  # which asks for another experiment
    assert "0 finished, 1 to go" in capsys.readouterr().out


def old_quick_run(folder, **changes):
    """An unfinished run of rainbow_quick, as version 0.3's sweep left it. Its n was 5, and today's is 3."""
    args = rainbow_atari.Args(env_id="BoxingNoFrameskip-v4", **frozen(2).presets["rainbow_quick"][1] | changes)
    run_dir = Path(shutil.copytree(ROOT / "trained/breakout", "a"))
    rewrite_config(run_dir, algorithm="rainbow", script="rainbow_atari.py", finished=False, args=asdict(args))
    as_released(run_dir, rainbow_atari, f"boxing/{folder}", format_version=3)


def quick_plan(flags):
    """Each run's n and steps, by its folder."""
    own = shlex.split(f"--games boxing --methods rainbow_quick --seeds 1 {flags}")
    jobs = sweep.make_plan(tyro.cli(sweep.Args, args=own), [], Path("runs"))
    runs = {job.run_dir.parent.name: tyro.cli(rainbow_atari.Args, args=job.command[2:]) for job in jobs}
    return {folder: (args.n_step, args.total_timesteps) for folder, args in runs.items()}


def test_the_runs_of_an_earlier_preset_are_found_by_their_own_command(capsys):
    old_quick_run("rainbow_quick")
    old_quick_run("rainbow_quick,n_step=3", n_step=3)
    with pytest.raises(CommandError, match=r"made with .*--mix-code"):
        quick_plan("--vary n-step=5,3")
    kept = {"rainbow_quick": (5, 90_000), "rainbow_quick,n_step=3": (3, 90_000)}
    assert quick_plan("--vary n-step=5,3 --mix-code") == kept
    run("--games boxing --methods rainbow_quick --seeds 1 2 --mix-code --dry-run")
    assert "1 keep settings that a new run would not get" in capsys.readouterr().out


def test_an_earlier_ablation_is_not_taken_for_the_preset_that_has_adopted_its_value():
    old_quick_run("rainbow_quick,n_step=3", n_step=3)
    assert quick_plan("") == quick_plan("--mix-code") == {"rainbow_quick": (3, 190_000)}


def test_a_variant_whose_folder_an_earlier_preset_holds_gets_another():
    old_quick_run("rainbow_quick")
    both = {"rainbow_quick": (5, 90_000), "rainbow_quick,n_step=3": (3, 190_000)}
    assert quick_plan("--vary n-step=5,3 --mix-code") == both


def test_a_finished_run_of_the_release_is_found_by_the_flags_that_give_its_defaults(in_process):
    line = f"--methods dqn --seeds 1 -- {BRIEF} --learning-rate 5e-4 --no-anneal-lr"
    run(line)
    (run_dir,) = Path("runs").rglob("seed_1")
    flags = {name: x for name, x in config(run_dir)["args"].items() if name not in ("wrappers", "env_kwargs")}
    run_dir = as_released(run_dir, states_sql, "CartPole-v1/dqn,of-old", format_version=2, args=flags)
    before = contents(run_dir)
    assert run(f"--mix-code {line}") == []
    assert list(Path("runs").rglob("seed_1")) == [run_dir] and contents(run_dir) == before


@pytest.mark.parametrize("changes", [{"format_version": 1}, {"format_version": 2, "finished": False}])
def test_a_run_of_an_earlier_format_gets_the_command_that_upgrades_the_whole_sweep(changes):
    run_dir = Path(shutil.copytree(ROOT / "trained/breakout", "my runs/breakout/states_sql,of-old/seed_1"))
    rewrite_config(run_dir, **changes)
    with pytest.raises(CommandError, match=r"^.*of-old/seed_1 .*: python -m cleanrl_style\.upgrade 'my runs'$"):
        run("--games breakout --runs-dir 'my runs' --mix-code")


def test_the_memory_of_an_atari_run_is_as_measured(monkeypatch):
    """By `benchmark --replay` on Breakout: 519 bytes a transition, a peak of 1.76 GB, and a checkpoint of 0.68."""
    monkeypatch.setitem(needs.TRANSITION_BYTES, 1, 519)
    memory, disk, _ = needs.atari_run(states_sql_atari, states_sql_atari.Args())
    assert 1 <= memory / 1.76 < 1.1 and 1 <= disk / (2 * 0.68) < 1.1


def test_the_memory_of_a_run_follows_the_size_of_its_states(own_task, capsys):
    flags = "--env-kwargs '{\"shape\": [64, 64, 1]}' --total-timesteps 100000 --buffer-size 100000"
    run(f"--dry-run --games mine:Corridor-v0 --methods dqn_states --seeds 1 -- {flags}")
    needed = float(capsys.readouterr().out.split("A run needs up to ")[1].split()[0])
    assert 2 * 4 * 64 * 64 * 100_000 / 1e9 + 0.3 < needed < 1.2 * 3.8  # its replay and torch, and its measured peak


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
    assert process.returncode == 130 and "To continue from step" in log.read_text()


def test_workers_share_threads_and_gpus(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 10)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    shares = [(share["OMP_NUM_THREADS"], share["CUDA_VISIBLE_DEVICES"]) for share in local.share_machine(3)]
    assert shares == [("3", "4"), ("3", "6"), ("3", "4")]
