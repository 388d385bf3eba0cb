"""The study of tasks with a sparse goal: its reversal, its runs and its verdicts."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from support import cells, small

from cleanrl_style.runs import load_script
from cleanrl_style.tuned import TUNED
from results.exploration import findings
from results.exploration.study import SPARSE, TIES, ExplorationStudy
from results.small_tasks import findings as small_findings
from results.small_tasks.study import FOLDER, read_archive, write_copy


def test_the_reversal_keeps_the_live_betas_and_gives_the_highest_to_the_lowest_count(tmp_path, monkeypatch):
    script = load_script(write_copy("dqn_reversed", tmp_path))
    counts, at_an_end, checked = [], [], []

    class Counter(torch.nn.Module):
        def pseudo_count(self, obs):
            counts.append(torch.randint(6, (len(obs),)))
            at_an_end.append(obs[:, 2].abs() > np.radians(12))
            return counts[-1]

        def update(self, obs):
            pass

    def mellowmax(q, beta):
        own, live = (1 + counts[-1]).tolist(), (~at_an_end[-1]).tolist()
        pairs = sorted((n, -given) for n, given, bootstraps in zip(own, beta.tolist(), live) if bootstraps)
        assert [-given for _, given in pairs] == [n for n, _ in reversed(pairs)]
        checked.append(all(live))
        return q.amax(1)

    monkeypatch.setattr(script, "mellowmax", mellowmax)
    script.train(small(tmp_path / "run", kappa=1, beta_min=1, shuffle_beta=True), Counter())
    assert set(checked) == {True, False}


def test_a_run_has_the_settings_tuned_for_dqn(monkeypatch, tmp_path):
    monkeypatch.setitem(ExplorationStudy.tasks, "acrobot", SPARSE["acrobot"]._replace(steps=1_200, evaluation_games=1))
    run = ExplorationStudy(tmp_path, "acrobot", may_train=True).run("dqn_reversed", -3, 21)
    expected = TUNED["Acrobot-v1"] | {"total_timesteps": 1_200, "kappa": 1e-3, "seed": 21}
    assert {name: np.array(run.flags[name]).tolist() for name in expected} == {
        name: np.array(value).tolist() for name, value in expected.items()
    }
    assert run.script == "dqn_reversed.py" and -500 <= run.evaluation_score < 0


@pytest.mark.parametrize(("tuned", "powers"), [(1, [1, -2]), (-2, [-2])])
def test_the_three_ties_run_at_the_tuned_kappa_and_at_the_thesiss(monkeypatch, tmp_path, tuned, powers):
    monkeypatch.setattr(ExplorationStudy, "grid", lambda _study, method: tuned if method == "dqn_states" else 3)
    monkeypatch.setattr(ExplorationStudy, "best", staticmethod(int))
    rivals = [("dqn", None), ("dqn_fixed_beta", 3)]
    assert ExplorationStudy(tmp_path, "acrobot").tested() == rivals + [(tie, power) for power in powers for tie in TIES]
    assert ExplorationStudy(tmp_path, "cartpole").tested() == rivals


def test_caution_takes_both_losses_and_one_win_is_against_it():
    above, across, below = (2, 1, 3), (-1, -3, 1), (-2, -3, -1)
    assert findings.verdict(below, below) == "caution"
    assert findings.verdict(below, above) == findings.verdict(above, across) == "against"
    assert findings.verdict(below, across) == findings.verdict(across, below) == "cannot tell"


def test_the_tables_have_the_paired_leads_at_each_kappa(monkeypatch, tmp_path):
    scales = {"acrobot": (-500, 400), "mountain_car": (-200, 90), "frozen_lake": (0, 0.85), "cartpole": (0, 500)}
    heights = {("dqn", None): 0.5, ("dqn_fixed_beta", 1): 0.45}
    heights |= dict(zip([(tie, power) for power in (1, -2) for tie in TIES], [0.55, 0.5, 0.5, 0.1, 0.2, 0.4]))
    wobbles = dict(zip(heights, stats.zscore(np.random.default_rng(0).normal(size=(8, 10)), axis=1) / 100))
    stored = [read_archive(path) for path in sorted(FOLDER.glob("t*/cartpole/*/seed_101.zip"))]

    def run(study, method, power, seed):
        (zero, span), like = scales[study.task], stored[list(heights).index((method, power))]
        returns = np.full(100, zero + span * (heights[method, power] + wobbles[method, power][seed % 10]))
        return replace(like, game=study.tasks[study.task].env_id, seed=seed, returns=returns)

    monkeypatch.setattr(ExplorationStudy, "run", run)
    monkeypatch.setattr(ExplorationStudy, "power", lambda _study, method: None if method == "dqn" else 1)
    caution, over_dqn = cells(findings.caution_table(tmp_path)), cells(findings.dqn_table(tmp_path))
    low, high = stats.ttest_rel(
        0.1 + wobbles["dqn_states", -2], 0.2 + wobbles["dqn_shuffled", -2]
    ).confidence_interval()
    assert caution[1][:4] == ["0.01", "Acrobot", "caution", small_findings.with_interval((-0.1, low, high))]
    assert [cell.split(" (")[0] for cell in caution[0]] == ["0.01", "All three", "caution", "-0.100", "-0.200"]
    assert [cell.split(" (")[0] for cell in caution[4][:4]] == ["tuned", "All three", "against", "+0.050"]
    assert [cell.split(" (")[0] for cell in over_dqn[0]] == ["All three", "-0.050", "+0.050", "-0.400"]
    assert [cell.split(" (")[0] for cell in over_dqn[-1]] == ["CartPole", "-0.050", "", ""]
    monkeypatch.setattr(type(stored[0]), "evaluation_score", property(lambda run: -run.area))
    in_evaluation = cells(findings.dqn_table(tmp_path, in_evaluation=True))
    assert [cell.split(" (")[0] for cell in in_evaluation[0]] == ["All three", "+0.050", "-0.050", "+0.400"]
    assert (len(caution), len(over_dqn)) == (8, 5)
