"""A GPU against the CPU, with the network, precision and loop of real runs. `make gpu-check` runs these.

Without a GPU, the "cpu" cases run the same checks on a small network, so that the checks themselves are tested.
"""

import copy
import multiprocessing
import os
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import CPU, SCRIPTS, TINY, config, rows, same_weights, tiny
from torch.nn.utils import parameters_to_vector

import cts
import sql_atari
import states_sql_atari

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
MODES = ["cpu", pytest.param("cuda", marks=needs_gpu), pytest.param("cuda_compiled", marks=needs_gpu)]
ALGORITHM_1 = dict.fromkeys(["double", "dueling", "noisy", "prioritized", "distributional"], False)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def short_run(script, mode, run_dir, **changes):
    if mode == "cpu":
        return tiny(script, run_dir, **changes)
    schedule = ("total_timesteps", "learning_starts", "target_network_frequency", "max_episode_frames")
    settings = {name: TINY[name] for name in schedule} | changes
    return script.Args(run_dir=str(run_dir), compile=mode == "cuda_compiled", **settings)


def train_watched(script, args, watch):
    """Train, and call watch(parts) just before the first step."""
    with pytest.MonkeyPatch.context() as patch:
        resume = script.Run.resume
        patch.setattr(script.Run, "resume", lambda run: (watch(run.parts), resume(run))[1])
        script.train(args)


def flat(tensors):
    return parameters_to_vector([tensor.detach().cpu().contiguous() for tensor in tensors]).double()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "script, changes",
    [
        *((script, {"schedule": "linear"} if script is sql_atari else {}) for script in SCRIPTS),
        (states_sql_atari, ALGORITHM_1 | {"shuffle_beta": True, "kappa": 1.0}),
    ],
    ids=["rainbow", "sql_linear", "states_sql", "algorithm_1"],
)
def test_each_action_and_update_is_what_the_cpu_makes_of_the_same_weights(script, changes, mode, tmp_path):
    """Whole runs cannot be compared, since Adam blows rounding up. A GPU's convolutions keep about three digits."""
    args = short_run(script, mode, tmp_path, **changes)
    twin = script.Agent(args, 4, CPU)
    regrets, differences, noises = [], [], []

    def watch(parts):
        agent = parts["agent"]
        act, update = agent.act, agent.update

        def checked_act(obs):
            twin.load_state_dict(agent.state_dict())
            q = twin.online.q_values(twin.online(torch.from_numpy(obs[None])))[0].detach()
            action = act(obs)
            regrets.append((q.max() - q[action]) / (q.max() - q.min() + 1e-3))
            return action

        def checked_update(batch, *beta):
            twin.load_state_dict(agent.state_dict())
            twin.optimizer.load_state_dict(copy.deepcopy(agent.optimizer.state_dict()))
            noises.extend(tuple(noise.tolist()) for name, noise in twin.named_buffers() if "noise" in name)
            before = flat(twin.parameters())
            expected = twin.update(script.Batch(*(part.cpu() for part in batch)), *(each.cpu() for each in beta))
            result = update(batch, *beta)
            pairs = [(flat([ours]), flat([theirs])) for ours, theirs in zip(result[:3], expected[:3])]
            pairs.append((flat(agent.parameters()) - before, flat(twin.parameters()) - before))
            differences.append([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs])
            return result

        agent.act, agent.update = checked_act, checked_update

    train_watched(script, args, watch)
    typical, worst = np.median(differences, 0), np.max(differences, 0)
    print(f"relative difference in loss, errors, Q and step: median {typical}, worst {worst}; regret {max(regrets)}")
    assert len(differences) == 20 and len(set(noises)) == len(noises)
    assert (typical < [0.01, 0.01, 0.02, 0.05]).all() and (worst < 0.3).all()  # a near tie may change a sample's target
    assert max(regrets) < 0.2 and np.mean(regrets) < 0.005
    assert config(tmp_path)["devices"] == ["cpu" if mode == "cpu" else torch.cuda.get_device_name()]


@pytest.mark.parametrize("mode", MODES)
def test_the_counts_are_the_cpus(mode, tmp_path):
    args = short_run(states_sql_atari, mode, tmp_path)
    twin, counts, models = cts.CTS(args.density_size), [], []

    def watch(parts):
        density = parts["density"]
        query, update = density.pseudo_count, density.update

        def checked_query(frames):
            counts.append(query(frames).cpu())
            torch.testing.assert_close(counts[-1], twin.pseudo_count(frames.cpu()), rtol=1e-9, atol=1e-300)
            return counts[-1].to(frames.device)

        density.pseudo_count = checked_query
        density.update = lambda frames: (update(frames), twin.update(frames.cpu()))
        models.append(density)

    train_watched(states_sql_atari, args, watch)
    assert len(counts) == 20 and counts[-1].max() > 1
    torch.testing.assert_close(models[0].state_dict(), twin.state_dict(), rtol=1e-12, atol=0, check_device=False)


def killed_at(args, step):
    resume = states_sql_atari.Run.resume
    states_sql_atari.Run.resume = lambda run: (s if s < step else os.kill(os.getpid(), 9) for s in resume(run))
    states_sql_atari.train(args)


@pytest.mark.parametrize("mode", MODES)
def test_a_killed_run_resumes_to_the_same_weights_and_goes_on_without_the_gpu_too(mode, tmp_path):
    args = short_run(states_sql_atari, mode, tmp_path / "killed", total_timesteps=200, checkpoint_frequency=30)
    process = multiprocessing.get_context("spawn").Process(target=killed_at, args=(args, 130))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    moved = shutil.copytree(args.run_dir, tmp_path / "moved")
    states_sql_atari.train(replace(args, run_dir=str(moved), cuda=False, compile=False))
    assert config(moved)["finished"] and config(moved)["devices"][-1] == "cpu"

    resumed, unbroken = (states_sql_atari.train(replace(args, run_dir=str(tmp_path / n))) for n in ("killed", "whole"))
    assert rows(resumed / "episodes.csv") == rows(unbroken / "episodes.csv")
    assert same_weights(resumed, unbroken)
