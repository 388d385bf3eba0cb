"""A run's score and curves."""

import json

import numpy as np
import pytest
from support import BETA, TEMPERATURE, write_metrics

from cleanrl_style import evaluate
from cleanrl_style.report import figures, page
from cleanrl_style.runs import SCRIPTS


def test_a_real_run_has_the_score_that_its_script_printed(tmp_path, study, capsys):
    script = SCRIPTS["sql"]
    small = {"channels": (2,), "kernels": (8,), "strides": (8,), "hidden_units": 8, "cuda": False}
    short = {"total_timesteps": 1000, "learning_starts": 980, "max_episode_frames": 160}
    script.train(script.Args(env_id="Assault", beta=10.0, run_dir=str(tmp_path / "runs"), **small, **short))
    made, notes = study()
    (result,) = made.results
    assert f"Score: {result.score:.2f}, over the last {len(result.last_tenth)} episode(s)" in capsys.readouterr().out
    assert (result.game, result.method.base, result.method.defaults_version) == ("assault", "sql_beta_10", 3)
    assert "whole Atari games: sql_beta_10 on assault." in notes
    assert made.tables["beta"][["global_step", "beta_p50"]].values.tolist() == [[1000, 10]]


@pytest.mark.parametrize("total", [1000, 1234, 100_000, 500_000])
def test_the_curve_is_the_scripts_rule_at_every_point(add_run, study, total):
    rng = np.random.default_rng(total)
    steps = sorted(
        {*(percent * total // 100 for percent in (29, 57, 58, 90, 100)), *rng.integers(total // 20, total, 15).tolist()}
    )
    episodes = list(zip(steps, rng.integers(-20, 900, len(steps)).tolist()))
    add_run(episodes=episodes, total_timesteps=total)
    expected = []
    for percent in range(1, 101):
        played = [(step, value) for step, value in episodes if 100 * step <= percent * total]
        recent = [game for game in played if 100 * game[0] > (percent - 10) * total] or played[-1:]
        expected.append(np.mean([value for _, value in recent]) if recent else np.nan)
    (result,) = study()[0].results
    np.testing.assert_equal(result.returns, expected)
    assert result.score == np.mean([value for step, value in episodes if step > 0.9 * total])


def test_a_late_first_episode_gains_nothing(add_run, study):
    def curve(first):
        return [(5_000 * percent, max(percent - 40, 0) - 7) for percent in range(first, 101)]

    add_run(episodes=curve(1), seed=1)
    add_run(episodes=curve(25), seed=2)
    add_run(episodes=[(5_000 * percent, percent) for percent in range(1, 101)], env_id="Pong")
    add_run(
        episodes=[(125_000, 25), *((5_000 * percent, percent) for percent in range(26, 101))], env_id="Pong", n_step=2
    )
    add_run(episodes=[(100, -900), (1_000, -900)], env_id="Pong", total_timesteps=1_000)  # of another length
    early, late, rising, late_rising, _ = (study()[0].tables["runs"].set_index("directory").sort_index()).area
    assert (
        late == early == pytest.approx(-7 + (sum(range(1, 61)) * 10 - sum(k * (k - 51) for k in range(52, 61))) / 1000)
    )
    # The two rising curves differ only from 25% to 33%, where the late one has fewer episodes to average.
    assert (rising, late_rising) == pytest.approx((46.225, 46.225 + sum(range(1, 10)) / 2 / 100))


@pytest.mark.parametrize(
    "other",
    [
        {"env_id": "Other-v0"},
        {"env_kwargs": '{"pay": -100}'},
        {"wrappers": ["mine:Scale"]},
        {"max_episode_steps": 30},
        {"config": {"task_code": "edited"}},
        {"kappa": 1.0},  # the same task, but not shown
    ],
)
def test_an_area_depends_on_no_run_of_another_task_and_on_none_that_is_hidden(add_run, study, other):
    add_run(algorithm="states_sql_small", episodes=[(250, 1), (1_000, 1)], total_timesteps=1_000)
    add_run(algorithm="states_sql_small", episodes=[(1, -100), (1_000, -100)], total_timesteps=1_000, seed=2, **other)
    made, _ = study(mix_code=True, methods=("dqn_states",) if "kappa" in other else ())
    assert made.tables["runs"].query("seed == 1").area.tolist() == [1]


@pytest.mark.parametrize("limit, cut, normalised", [(1_000, 1, False), (1_000, 0, True), (108_000, 1, True)])
def test_episodes_that_a_lower_time_limit_cut_are_not_human_normalised(add_run, study, limit, cut, normalised):
    for algorithm, frames in ("states_sql", limit), ("rainbow", 108_000):
        run = add_run(algorithm=algorithm, env_id="Skiing", max_episode_frames=frames, total_timesteps=250)
        (run / "episodes.csv").write_text(f"global_step,episodic_return,episodic_length,cut\n250,-1632,250,{cut}\n")
    made, notes = study()
    assert made.tables["scores"].human_normalised.notna().tolist() == [True, normalised]
    assert made.tables["aggregates"].method.nunique() == 1 + normalised
    assert made.tables["comparisons"].normalised_difference.notna().tolist() == [normalised]
    assert ("for whole Atari games" in notes) != normalised


def test_with_no_game_in_the_last_tenth_the_last_game_counts_and_the_run_is_named(add_run, study):
    directory = add_run(episodes=[(100, 1), (90_000, 7)], total_timesteps=100_000)
    made, notes = study()
    assert made.results[0].score == 7
    assert f"the last episode's: {directory}" in notes


def test_an_unfinished_run_is_drawn_on_request_as_far_as_it_has_got_and_enters_no_score(add_run, study):
    live = add_run(episodes=[(4_000, 1), (9_000, 3), (12_000, 8)], config={"finished": False})
    write_metrics(live, TEMPERATURE, lambda step: (1, step, 1e6, 0.5), total=12_500)
    with (live / "episodes.csv").open("a") as file:
        file.write("12500,4")  # a line that is being written
    made, notes = study(unfinished=True)
    assert made.tables["learning_curves"][["global_step", "score"]].values.tolist() == [[5_000, 1], [10_000, 2]]
    assert made.tables["beta"].beta_p50.tolist() == [3_750, 8_750] and f"{live} (step 12000)" in notes
    assert made.tables["scores"].empty and "no score yet" in page.summary(made, made.tables)

    add_run(episodes=[(5_000, 5), (500_000, 7)], seed=2)
    tables = study(unfinished=True)[0].tables
    assert tables["learning_curves"][["seeds", "score"]].values[[0, 1, 2, -1]].tolist() == [
        [2, 3],
        [2, 3.5],
        [1, 5],
        [1, 7],
    ]
    assert all(tables[name].equals(study()[0].tables[name]) for name in ("scores", "runs", "aggregates"))


def test_a_mean_curve_starts_when_every_seed_has_ended_a_game(add_run, study):
    add_run(episodes=[(5_000, 1), (500_000, 3)], seed=1)
    add_run(episodes=[(20_000, 3), (500_000, 7)], seed=2)
    curve = study()[0].tables["learning_curves"]
    assert curve[["global_step", "score"]].values[[0, -1]].tolist() == [[20_000, 2], [500_000, 5]]


def test_a_metric_is_the_median_within_a_hundredth_and_then_over_the_seeds_that_logged_it(add_run, study):
    for seed, scale in enumerate([1, 2, 9]):
        write_metrics(add_run(seed=seed), [*TEMPERATURE, "My Own"], lambda step, k=scale: (k, k * step, 1e9, 1 / k, k))
    write_metrics(add_run(seed=3), BETA, lambda step: (2, 2 * step, 1e9))
    write_metrics(add_run(algorithm="rainbow"), ["charts/SPS"], lambda _: [5])
    made, notes = study(metrics=("my own",))
    assert made.tables["beta"].values[0].tolist() == ["breakout", "states_sql", 4, 5_000, 2, 7_500, 1e9]
    assert made.tables["metric_my_own"][["seeds", "value"]].values.tolist() == [[3, 2]] * 100
    line = figures.entropy(made, made.tables["entropy"], 7).axes[0].lines[0]
    assert line.get_xydata()[:2].tolist() == [[5_000, 0.5], [10_000, 0.5]] and "hardly differs" not in notes


def test_a_beta_that_hardly_differs_between_states_is_named(add_run, study):
    for algorithm in "states_sql", "sql":
        write_metrics(add_run(algorithm=algorithm), BETA, lambda _: (10, 11, 12))
    assert study()[1].count("β hardly differs between states for states_sql on breakout") == study()[1].count("β") == 1


@pytest.mark.parametrize(
    "entropy, words",
    [
        (lambda step: 1 if step < 70_000 else 0.12, "was in effect the maximum of Q throughout"),
        (lambda step: 0.99, "was in effect the mean of Q throughout"),
        (lambda step: 0.9, None),
        (lambda step: 0.2, None),
        (lambda step: int(step < 100_000), None),
    ],
)
def test_a_target_that_was_the_maximum_or_the_mean_throughout_is_named(add_run, study, entropy, words):
    write_metrics(add_run(), TEMPERATURE, lambda step: (1, 2, 3, entropy(step)))
    dqn = add_run(algorithm="states_sql_small", kappa=0.0, beta_min=1e9, total_timesteps=500_000, learning_starts=2_000)
    write_metrics(dqn, TEMPERATURE, lambda _: (1e9, 1e9, 1e9, 0))
    said = [note.split(":")[0].split(",")[0] for note in study()[1].splitlines() if "in effect" in note]
    assert said == ([f"The target of states_sql on breakout {words}"] if words else [])


@pytest.mark.parametrize("other", [{"epsilon": 1.0}, {"max_episode_frames": 100}, {"other_code": True}])
def test_the_evaluation_score_is_that_of_the_usual_protocol_or_none(add_run, study, other):
    def evaluated(run, name, returns, changes):
        (run / f"{name}.csv").write_text("episodic_return,episodic_length\n" + "".join(f"{x},5\n" for x in returns))
        (run / f"{name}.json").write_text(json.dumps({"epsilon": evaluate.Args.epsilon, "seed": 0} | changes))

    both, unusual = add_run(seed=1), add_run(seed=2)
    evaluated(both, "evaluation.1", [9, 11], {})
    for run in both, unusual:
        evaluated(run, "evaluation", [5] * 100, other)
    tables = study()[0].tables
    np.testing.assert_equal(tables["runs"].evaluation_score.values, [10, np.nan])
    assert tables["scores"][["evaluation_score", "evaluation_seeds"]].values.tolist() == [[10, 1]]
    assert sorted(tables["evaluations"].score) == [5, 10]


def test_an_evaluation_with_no_record_stands_beside_the_score(add_run, study):
    for seed, returns in enumerate([[10, 20, 30], [40]]):
        lines = "".join(f"{value},5\n" for value in returns)
        (add_run(seed=seed) / "evaluation.csv").write_text("episodic_return,episodic_length\n" + lines)
    add_run(4.0, seed=2)
    made, _ = study()
    row = made.tables["scores"].iloc[0]
    assert (row.score, row.seeds, row.evaluation_score, row.evaluation_seeds) == (2, 3, 30, 2)
    assert "| not recorded | 30.00 (2) | 4 " in page.summary(made, made.tables)


def test_no_one_game_rules_the_interquartile_mean_of_the_differences(add_run, study, tmp_path):
    leads = {"Alien": (1, 2), "Amidar": (3, 4), "Boxing": (-50, 5), "Pong": (900, 800)}  # on seeds 1 and 2
    ranges = tmp_path / "ranges.csv"
    ranges.write_text("game,random,human\n" + "".join(f"{game},0,10\n" for game in leads))
    for game, by_seed in leads.items():
        for seed, lead in enumerate(by_seed, 1):
            add_run(100.0 * seed, "rainbow", env_id=f"{game}NoFrameskip-v4", seed=seed)
            add_run(100.0 * seed + lead, env_id=f"{game}NoFrameskip-v4", seed=seed)
    (row,) = study(ranges=ranges)[0].tables["comparisons"].itertuples()
    assert (row.iqm_of_differences, row.normalised_difference) == pytest.approx(((2 + 3 + 4 + 5) / 40, 1665 / 80))
    assert row.iqm_of_differences_low < 0.35 < row.iqm_of_differences_high
    add_run(1.0, env_id="AlienNoFrameskip-v4", seed=3)  # which has no partner
    assert study(ranges=ranges)[0].tables["comparisons"]["iqm_of_differences"].isna().all()
