import itertools
import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import pytest
import torch
from support import SCRIPTS, config, contents, read_wandb_records, rows, same_weights, stop_at, tiny, tiny_flags

import cts
import rainbow_atari
import states_sql_atari
from states_sql_atari import RunError, train

# Sticky actions, a replay that wraps, and checkpoints both before and after learning starts.
SETTINGS = {"env_id": "ALE/Seaquest-v5", "total_timesteps": 200, "buffer_size": 70, "checkpoint_frequency": 30}


def settings(run_dir, script=states_sql_atari, **changes):
    return tiny(script, run_dir, **SETTINGS | changes)


def assert_same_run(run_dir, unbroken, spare=()):
    assert same_weights(run_dir, unbroken)
    assert (run_dir / "episodes.csv").read_bytes() == (unbroken / "episodes.csv").read_bytes()
    ours, theirs = ([row | {"charts/SPS": 0} for row in rows(each / "metrics.csv")] for each in (run_dir, unbroken))
    assert ours == theirs
    kept = contents(run_dir).keys() - {"density.pt.gz", *spare}
    assert kept == {"config.json", "episodes.csv", "metrics.csv", "model.pt"}


def in_child(function, *arguments):
    """Run in a new process, without importing torch each time. Returns its exit status."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["states_sql_atari", "torch._dynamo", "wandb"])
    process = context.Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(settings(tmp_path_factory.mktemp("unbroken")))


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    stop_at(states_sql_atari, settings(run_dir := tmp_path_factory.mktemp("stopped")), 130)
    return run_dir


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return shutil.copytree(stopped_once, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(
    "script, changes",
    [
        *((script, {}) for script in SCRIPTS),
        (states_sql_atari, {"noisy": False, "n_step": 5, "buffer_size": 20, "shuffle_beta": True}),
    ],
)
def test_a_run_stopped_many_times_equals_an_unbroken_one(script, changes, tmp_path):
    args = settings(tmp_path / "broken", script, **changes)
    for step in 10, 50, 101, 199:
        stop_at(script, args, step)
    assert_same_run(script.train(args), script.train(settings(tmp_path / "whole", script, **changes)))


def killed_at_file_operation(args, number):
    """kill -9 at that rename or deletion. A file about to be renamed is left half-written."""
    counter = itertools.count(1)

    def hook(event, details):
        if event in ("os.rename", "os.remove") and os.path.exists(details[0]) and next(counter) == number:
            if event == "os.rename":
                os.truncate(details[0], os.path.getsize(details[0]) // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    train(args)


def test_kill_9_at_every_file_operation_loses_nothing(tmp_path):
    changes = {"total_timesteps": 130, "buffer_size": 30, "checkpoint_frequency": 50}
    unbroken = train(settings(tmp_path / "unbroken", **changes))
    for number in itertools.count(1):
        args = settings(tmp_path / str(number), **changes)
        if (status := in_child(killed_at_file_operation, args, number)) == 0:
            break
        assert status == -signal.SIGKILL
        had_finished = (tmp_path / str(number) / "config.json").exists() and config(tmp_path / str(number))["finished"]
        assert_same_run(train(args), unbroken, spare=["checkpoint.pt"] * had_finished)
    assert number > 10


def out_of_space(args):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    with pytest.raises(RunError, match=r"cannot write .*checkpoint.pt: .*File too large"):
        train(args)


def test_a_full_disk_leaves_the_last_checkpoint(stopped, unbroken):
    before = (stopped / "checkpoint.pt").read_bytes()
    assert in_child(out_of_space, settings(stopped)) == 0
    assert (stopped / "checkpoint.pt").read_bytes() == before and not list(stopped.glob("*.partial"))
    assert_same_run(train(settings(stopped)), unbroken)


def test_a_finished_run_says_so_and_is_left_alone(unbroken, capsys):
    before = contents(unbroken)
    train(settings(unbroken))
    assert "already finished" in capsys.readouterr().out and contents(unbroken) == before


def test_another_experiment_is_refused_naming_each_difference(stopped):
    before = contents(stopped)
    with pytest.raises(RunError, match=r"--seed was 1, not 2; --kappa was 0.01, not 1.0; --checkpoint-freq"):
        train(settings(stopped, seed=2, kappa=1, checkpoint_frequency=40))
    with pytest.raises(RunError, match=r"density was CTS.size=6, levels=8., not CTS.size=6, levels=4"):
        train(settings(stopped), cts.CTS(6, 4))
    with pytest.raises(rainbow_atari.RunError, match="algorithm was states_sql, not rainbow"):
        rainbow_atari.train(settings(stopped, rainbow_atari))
    assert contents(stopped) == before


class Constant(torch.nn.Module):
    """A user's density model, with no extra_repr."""

    def __init__(self, count, as_buffer):
        super().__init__()
        self.count = torch.nn.Buffer(torch.tensor(count)) if as_buffer else count

    def update(self, frames):
        self.count += 1

    def pseudo_count(self, frames):
        return torch.zeros(len(frames)) + self.count


@pytest.mark.parametrize("as_buffer", [False, True])
def test_a_users_density_model_with_other_values_is_another_experiment(as_buffer, tmp_path, capsys):
    args = settings(tmp_path, total_timesteps=48)
    train(args, Constant(1.0, as_buffer))
    with pytest.raises(RunError, match=r"another experiment: density_settings was .*1\.0.*, not .*1000\.0"):
        train(args, Constant(1000.0, as_buffer))
    train(args, Constant(1.0, as_buffer))
    assert "already finished" in capsys.readouterr().out


def with_part(part):
    density = Constant(1.0, False)
    density.part = part
    return density


def used_cts():
    density = cts.CTS(6, 8)
    density.update(torch.zeros(1, 84, 84, dtype=torch.uint8))
    return density


@pytest.mark.parametrize(
    "part", [lambda size: torch.nn.Linear(2, size), lambda size: torch.nn.Buffer(torch.randn(size))]
)
def test_a_density_model_is_known_by_its_size_and_not_by_its_random_start(part, tmp_path):
    args = settings(tmp_path, total_timesteps=48)
    assert train(args, with_part(part(2))) == train(args, with_part(part(2)))
    with pytest.raises(RunError, match="another experiment: density_settings"):
        train(args, with_part(part(32)))


def test_a_cts_that_has_been_used_is_another_experiment(unbroken):
    with pytest.raises(RunError, match="another experiment: density_settings"):
        train(settings(unbroken), used_cts())


def test_a_moved_run_resumes_under_other_names_with_its_logs_mended(stopped, unbroken, tmp_path_factory):
    moved = Path(shutil.copytree(stopped, tmp_path_factory.mktemp("other") / "my rün"))
    (moved / "episodes.csv").write_text("global_step;episodic")
    assert_same_run(train(settings(moved, env_id="seaquest-v5", exp_name="x", torch_deterministic=False)), unbroken)


class OwnReplay:
    """A user's replay, which shares nothing with ours but its methods."""

    def __init__(self, *_):
        self.steps = []

    def add(self, obs, action, reward, next_obs, terminal, _cut):
        self.steps.append([torch.tensor(part) for part in (obs, action, float(reward), 0.9 * (not terminal), next_obs)])

    def sample(self, batch_size, _importance, rng):
        drawn = [self.steps[slot] for slot in rng.integers(len(self.steps), size=batch_size)]
        return None, states_sql_atari.Batch(*map(torch.stack, zip(*drawn)), torch.ones(batch_size))

    def update_priorities(self, slots, errors):
        pass

    def state_dict(self):
        return {"mine": self.steps}

    def load_state_dict(self, state):
        self.steps = state["mine"]


def test_a_users_own_replay_saves_and_restores_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(states_sql_atari, "Replay", OwnReplay)
    stop_at(states_sql_atari, settings(tmp_path / "broken"), 130)
    assert_same_run(train(settings(tmp_path / "broken")), train(settings(tmp_path / "whole")))


@pytest.mark.parametrize("name", ["episodes.csv", "metrics.csv", "model.pt", "density.pt.gz", "checkpoint.pt"])
def test_files_of_an_unknown_run_are_not_overwritten(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(RunError, match=r"config\.json is missing"):
        train(settings(tmp_path))
    assert contents(tmp_path) == {name: b"mine"}


def flip_a_bit(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 0x80]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize("pattern", ["checkpoint.pt", "config.json"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda _: b"", lambda _: b"{}", flip_a_bit])
def test_a_damaged_file_is_named_and_left_in_place(stopped, pattern, damage):
    path = next(stopped.glob(pattern))
    path.write_bytes(damage(path.read_bytes()))
    before = contents(stopped)
    with pytest.raises(RunError, match=f"{path.name} is .*damaged"):
        train(settings(stopped))
    assert contents(stopped) == before


def test_loading_runs_no_code(stopped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(stopped / "ran"),)

    torch.save(MakesAFolder(), stopped / "checkpoint.pt")
    with pytest.raises(pickle.UnpicklingError):
        train(settings(stopped))
    assert not (stopped / "ran").exists()


def test_a_live_run_is_locked_and_a_signal_ends_it_without_saving(tmp_path):
    stop = signal.SIGINT  # the sweep's tests send SIGTERM
    changes = {"total_timesteps": 100_000, "checkpoint_frequency": 90_000}
    flags = tiny_flags(states_sql_atari, run_dir=tmp_path, **SETTINGS | changes)
    command = [sys.executable, states_sql_atari.__file__, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            assert process.stdout.readline().startswith("Training")
            with pytest.raises(filelock.Timeout):
                train(settings(tmp_path, **changes))
        finally:
            process.send_signal(stop)
        assert process.stdout.read().endswith(f"To continue from step 0, run it again with --run-dir {tmp_path}\n")
    assert process.returncode == 128 + stop and not list(tmp_path.glob("checkpoint*"))


def test_wandb_continues_under_the_same_id_from_the_announced_step(tmp_path, capsys):
    stop_at(states_sql_atari, settings(tmp_path, track=True), 130)
    step = torch.load(tmp_path / "checkpoint.pt")["step"]
    assert step in [game["global_step"] for game in rows(tmp_path / "episodes.csv")]
    assert f"To continue from step {step}," in capsys.readouterr().out
    train(settings(tmp_path, track=True))
    assert f"from step {step} in" in capsys.readouterr().out
    ids = {r.run.run_id for path in tmp_path.glob("wandb/offline*/*.wandb") for r in read_wandb_records(path)} - {""}
    assert ids == {config(tmp_path)["wandb_id"]}
