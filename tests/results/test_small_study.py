"""The study on small tasks: its noisy task, its rules for choosing, and its verdicts."""

import itertools
import shutil
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from support import cells, config, rows, small

import states_sql
from cleanrl_style.errors import CommandError
from cleanrl_style.report.result import read_run
from cleanrl_style.runs import load_script
from results.keep import keep, thinned
from results.noisy_grid import MOVES
from results.small_tasks import findings as small_findings
from results.small_tasks import study as small_study
from results.small_tasks.study import TASKS, NotRun, SmallStudy


def test_the_grid_takes_seven_moves_at_best_and_its_rewards_have_the_stated_noise():
    env, rewards = gym.make(TASKS["noisy_grid"].env_id), []
    env.reset(seed=1)
    for _ in range(1_000):
        steps = [env.step(MOVES.index((1, 1))) for _ in range(7)]
        assert [step[0] for step in steps] == [9, 18, 27, 36, 45, 54, 63]
        assert [step[2] for step in steps] == [False] * 6 + [True]
        rewards += [step[1] for step in steps]
        env.reset()
    assert (np.mean(rewards), np.std(rewards)) == pytest.approx((-1, 4), abs=0.15)
    along_the_edge = [env.step(MOVES.index((-1, 1))) for _ in range(100)]
    assert [step[0] for step in along_the_edge] == [*range(1, 8), *[7] * 93]
    assert [step[3] for step in along_the_edge] == [False] * 99 + [True]


@pytest.mark.parametrize(
    ("half", "peak", "centre", "powers"),
    [
        (-2.2, -2, -2, range(-4, 1)),
        (1.4, 1, 1, range(-1, 4)),
        (-4.7, -2, -5, range(-7, 0)),
        (-1.4, -5, -1, range(-6, 2)),
    ],
)
def test_a_grid_is_centred_by_entropy_and_grows_until_its_best_is_inside(
    monkeypatch, tmp_path, half, peak, centre, powers
):
    def run(_study, _method, power, seed):
        assert seed not in SmallStudy.test_seeds
        entropy = 1 / (1 + 10.0 ** (power - half))
        return SimpleNamespace(area=-abs(power - peak), metrics=pd.DataFrame({"temperature/entropy": {50: entropy}}))

    monkeypatch.setattr(SmallStudy, "run", run)
    study = SmallStudy(tmp_path, "cartpole")
    assert study.centre("dqn_states") == centre
    assert list(study.grid("dqn_states")) == list(powers)
    assert study.power("dqn_states") == study.power("dqn_shuffled") == peak
    assert study.power("dqn") is None


def test_a_missing_run_is_trained_once_evaluated_and_scored_without_the_noise(monkeypatch, tmp_path):
    monkeypatch.setitem(TASKS, "noisy_grid", TASKS["noisy_grid"]._replace(steps=1_200, evaluation_games=3))
    with pytest.raises(NotRun):
        SmallStudy(tmp_path, "noisy_grid").run("dqn_shuffled", -3, 1)
    SmallStudy(tmp_path, "noisy_grid", may_train=True).run("dqn_shuffled", -3, 1)
    run = SmallStudy(tmp_path, "noisy_grid").run("dqn_shuffled", -3, 1)
    shutil.unpack_archive(tmp_path / "test/noisy_grid/dqn_shuffled,kappa=1e-3/seed_1.zip", tmp_path / "run")
    stored = SmallStudy(small_study.FOLDER, "noisy_grid").run("dqn_shuffled", -4, 1)
    assert config(tmp_path / "run")["args"] == stored.flags | {"kappa": 1e-3, "total_timesteps": 1_200}
    lengths = [game["episodic_length"] for game in rows(tmp_path / "run/episodes.csv") if game["global_step"] > 1_080]
    assert run.score == pytest.approx(-np.mean(lengths))
    assert [evaluation.games for evaluation in run.evaluations.values()] == [3]


def test_double_dqn_is_dqn_only_while_the_two_networks_are_one(tmp_path):
    double = load_script(small_study.write_copy("double_dqn", tmp_path))

    def weights(script, period):
        flags = {"kappa": 0, "beta_min": 1e20, "learning_rate": 0.02, "target_network_frequency": period}
        args = small(tmp_path / f"{script.__name__}_{period}", **flags)
        return torch.cat([weight.flatten() for weight in torch.load(script.train(args) / "model.pt").values()])

    assert torch.allclose(weights(double, 1), weights(states_sql, 1), atol=1e-6)
    assert not torch.allclose(weights(double, 1_000), weights(states_sql, 1_000), atol=1e-2)


def with_areas(task, method, areas):
    """One of the study's runs of a method, as seeds with flat curves at these heights."""
    run = small_study.read_archive(min(small_study.FOLDER.glob(f"test/{task}/{method}*/seed_1.zip")))
    return [replace(run, seed=seed, returns=np.full(100, area)) for seed, area in enumerate(areas)]


def test_a_lead_is_the_paired_t_interval_on_the_common_scale():
    ours, theirs = np.random.default_rng(0).normal(200, 30, (2, 10))
    tests = {
        task: {"dqn_states": with_areas(task, "dqn_states", ours), "dqn": with_areas(task, "dqn", theirs)}
        for task in ("cartpole", "noisy_grid")
    }
    expected = (ours - theirs).mean() / 500, *stats.ttest_rel(ours / 500, theirs / 500).confidence_interval()
    assert small_findings.lead({"cartpole": tests["cartpole"]}, "dqn_states", "dqn") == pytest.approx(expected)
    both = small_findings.lead(tests, "dqn_states", "dqn")
    assert both[0] == pytest.approx((ours - theirs).mean() * (1 / 500 + 1 / 93) / 2)


def test_a_lead_is_over_each_tasks_own_best_rival():
    methods = "dqn_states", "dqn_fixed_beta", "dqn_linear_beta"
    tests = {
        task: {method: with_areas(task, method, [area] * 2) for method, area in zip(methods, areas)}
        for task, areas in {"breakout": (5, 5.9, 0), "cartpole": (200, 0, 250)}.items()
    }
    assert small_findings.lead(tests, *methods)[0] == pytest.approx(-0.1)


def test_helping_takes_both_leads_and_hurting_a_loss_to_the_shuffle():
    above, across, below, none = (2, 1, 3), (1, -1, 3), (-2, -3, -1), (0, np.nan, np.nan)
    verdicts = {(above, above): "helps", (below, above): "hurts", (below, below): "hurts"}
    for leads in itertools.product([above, across, below, none], [above, below]):
        assert small_findings.verdict(*leads) == verdicts.get(leads, "cannot tell")
    assert small_findings.verdict(above, across) == "cannot tell"


def test_a_kept_run_reads_as_the_run_did_with_fewer_metrics(tmp_path):
    run_dir = states_sql.train(small(tmp_path / "run", total_timesteps=20_000, train_frequency=100, start_e=1, end_e=1))
    keep(run_dir, tmp_path / "kept", "HEAD")
    assert np.array_equal(read_run(tmp_path / "kept").returns, read_run(run_dir).returns)
    assert rows(tmp_path / "kept/metrics.csv") == rows(run_dir / "metrics.csv")[1::2]
    assert not (tmp_path / "kept/model.pt").exists()
    with pytest.raises(CommandError, match="the run itself"):
        keep(run_dir, run_dir, "HEAD")
    with pytest.raises(CommandError, match="nothing is not a commit"):
        keep(run_dir, tmp_path / "other", "nothing")


def test_rows_of_the_users_own_do_not_shift_the_rows_that_are_kept(tmp_path):
    lines = [f"{step},1," if step % 100 == 0 else f"{step},,a b" for step in range(50, 801, 50)]
    (tmp_path / "metrics.csv").write_text("\n".join(["global_step,losses/td_loss,mine", *lines]))
    assert thinned(tmp_path / "metrics.csv", 4).splitlines()[1:] == ["350,,a b", "400,1,", "750,,a b", "800,1,"]


def made_up(seed, power=0, code="one"):
    """A run whose area is 20 + seed at 1e0, and 10 less for each decade from there."""
    columns = {"entropy": 1 / (1 + 10.0**power), "beta_p10": 2, "beta_p90": 30}
    metrics = pd.DataFrame({f"temperature/{name}": {10: 0, 50: value} for name, value in columns.items()})
    evaluations = {"": SimpleNamespace(q_bias=-seed / 10)}
    fields = {"area": 20 + seed - 10 * abs(power), "score": 2 * seed, "script": "states_sql.py", "code": (code,)}
    return SimpleNamespace(metrics=metrics, evaluations=evaluations, **fields)


def test_the_tables_of_methods_and_grids_have_the_runs_means(monkeypatch, tmp_path):
    monkeypatch.setattr(SmallStudy, "run", lambda _study, _method, power, seed: made_up(seed, power or 0))
    methods, grids = cells(small_findings.method_table(tmp_path)), cells(small_findings.grid_table(tmp_path))
    measures = ["25.5 ± 2.2", "11.0 ± 4.3", "-0.55 ± 0.22"]  # for 1 to 10, t · s / √10 = 2.262 · 3.028 / 3.162 = 2.17
    assert ["CartPole", "DQN", "", *measures, "", ""] in methods
    assert ["CartPole", "Shuffled", "1e0", *measures, "0.50", "2 to 30"] in methods
    assert ["CartPole", "Linear β", "1e-2 to 1e2", "102.0, 112.0, 122.0, 112.0, 102.0"] in grids
    assert (len(methods), len(grids)) == (4 * 5 + 1, 4 * 3)


def test_test_runs_from_two_versions_of_the_script_are_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(SmallStudy, "run", lambda study, _method, power, seed: made_up(seed, power or 0, study.task))
    with pytest.raises(CommandError, match="more than one version"):
        small_findings.finished(tmp_path)
