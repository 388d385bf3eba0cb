"""The CUDA path on the pretend GPU, whose arithmetic is the CPU's, so that results must be equal to the last bit.

tests/runs/test_pretend_gpu.py runs this file in a process of its own.
"""

import shutil
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from device import GPU, pretend_gpu
from support import rows, same_weights, tiny

import rainbow_atari
import sql_atari
import states_sql_atari
from cleanrl_style import evaluate
from cleanrl_style.temperature import __main__ as temperature

SHORT = {"total_timesteps": 28, "learning_starts": 12, "target_network_frequency": 8, "batch_size": 4}
SHORT |= {"max_episode_frames": 40, "checkpoint_frequency": 16, "cuda": True}
ALGORITHM_1 = dict.fromkeys(["double", "dueling", "noisy", "prioritized", "distributional"], False)


def short(script, run_dir, **changes):
    return tiny(script, run_dir, **SHORT | changes)


def logs(run_dir):
    metrics = [row | {"charts/SPS": None} for row in rows(run_dir / "metrics.csv")]
    return rows(run_dir / "episodes.csv"), metrics


def run(command, *words):
    with mock.patch.object(sys, "argv", [command.__name__, *map(str, words)]):
        command.main()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on the CPU, as no GPU is found."""
    return states_sql_atari.train(short(states_sql_atari, tmp_path_factory.mktemp("trained")))


def test_the_device_refuses_what_cuda_does(tmp_path):
    with pretend_gpu():
        there, here = torch.ones(2, 2, device=GPU), torch.ones(2, 2)
        assert (there @ there * torch.tensor(2))[torch.tensor([0])].cpu().tolist() == [[4, 4]]
        torch.save(there, tmp_path / "there.pt")
        for mistake in (lambda: there + here), (lambda: here[there > 0]), there.numpy:
            with pytest.raises((RuntimeError, TypeError)):
                mistake()
    with pytest.raises(RuntimeError, match="map_location"):
        torch.load(tmp_path / "there.pt")


@pytest.mark.parametrize(
    "script, changes",
    [
        (rainbow_atari, {}),
        (sql_atari, {"schedule": "linear"}),
        (states_sql_atari, {}),
        (states_sql_atari, ALGORITHM_1 | {"shuffle_beta": True, "kappa": 1.0}),
    ],
    ids=["rainbow", "sql", "states_sql", "algorithm_1"],
)
def test_a_run_is_the_cpus_and_its_model_loads_without_a_gpu(script, changes, tmp_path):
    here = script.train(short(script, tmp_path / "here", **changes))
    with pretend_gpu():
        there = script.train(short(script, tmp_path / "there", **changes))
    assert same_weights(here, there) and logs(here) == logs(there)


def test_a_checkpoint_of_the_gpu_resumes_there_and_on_the_cpu(trained, tmp_path, capsys):
    args = short(states_sql_atari, tmp_path / "there")
    with pretend_gpu(), mock.patch.object(states_sql_atari.Run, "finish"):
        there = states_sql_atari.train(args)
    moved = shutil.copytree(there, tmp_path / "moved")
    assert 16 <= torch.load(there / "checkpoint.pt", map_location="cpu")["step"] < 28
    with pretend_gpu():
        run(evaluate, there, "--episodes", 1)  # plays the checkpoint
        states_sql_atari.train(args)
    states_sql_atari.train(replace(args, run_dir=moved))
    assert same_weights(there, trained) and same_weights(moved, trained)
    assert capsys.readouterr().out.count("from step 0") == 1


def test_evaluate_plays_the_cpus_episodes(trained, tmp_path):
    here, there = (shutil.copytree(trained, tmp_path / name) for name in ("here", "there"))
    run(evaluate, here, "--episodes", 2)
    with pretend_gpu():
        run(evaluate, there, "--episodes", 2, "--video", tmp_path / "first.gif")
    assert rows(there / "evaluation.csv") == rows(here / "evaluation.csv") != []


def test_temperature_gives_the_cpus_betas(trained, tmp_path):
    run(temperature, trained, "--steps", 14, "--out-dir", tmp_path / "here")
    with pretend_gpu():
        run(temperature, trained, "--steps", 14, "--out-dir", tmp_path / "there")
    here, there = ([path.read_text() for path in sorted(tmp_path.glob(f"{name}/*.csv"))] for name in ("here", "there"))
    assert there == here != []
