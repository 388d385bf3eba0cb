"""Which runs are pooled, and how methods are compared."""

import numpy as np
import pandas as pd
import pytest

from cleanrl_style.errors import CommandError
from cleanrl_style.presets import METHODS, QUICK, SMALL, THESIS_METHODS
from cleanrl_style.report import page
from cleanrl_style.runs import read_table


@pytest.mark.parametrize(
    "run, label, thesis",
    [
        ({}, "states_sql", True),
        ({"algorithm": "sql"}, "sql_beta_100", True),
        ({"algorithm": "sql", "beta": 10}, "sql_beta_10", True),
        ({"algorithm": "sql", "beta": 30.0}, "sql (beta=30)", False),
        ({"algorithm": "sql", "schedule": "linear", "kappa": 0.1}, "sql_linear (kappa=0.1)", False),
        ({"algorithm": "rainbow", "n_step": 1}, "rainbow (n_step=1)", False),
        ({"kappa": 0.0100000001}, "states_sql (kappa=0.0100000001)", False),
        ({"noisy": False, "channels": [32, 64, 64]}, "states_sql (channels=32 64 64, noisy=False)", False),
        ({"total_timesteps": 100_000}, "states_sql (total_timesteps=100000)", False),
        ({"checkpoint_frequency": 5}, "states_sql (checkpoint_frequency=5)", True),
        ({"env_id": "ALE/Breakout-v5"}, "states_sql (sticky_actions=True)", False),
        ({"env_id": "ALE/Breakout-v5", "repeat_action_probability": 0.0}, "states_sql", True),
        ({"repeat_action_probability": 0.5}, "states_sql (sticky_actions=0.5)", False),
        (QUICK | {"algorithm": "rainbow", "n_step": 7}, "rainbow_quick (n_step=7)", False),
        ({"config": {"density": "Mine()"}}, "states_sql (density=Mine())", False),
        ({"config": {"density": "CTS(size=6, levels=8)"}}, "states_sql (density=CTS(size=6, levels=8))", False),
        ({"config": {"density_settings": {"scale": "2.0"}}}, "states_sql (density.scale=2.0)", False),
        ({"config": {"script": "mine.py"}, "extra": 2}, "states_sql (extra=2, script=mine.py)", False),
        ({"config": {"algorithm": "mine", "script": "mine.py"}}, "mine (script=mine.py)", False),
        ({"config": {"args": {"env_id": "Breakout", "seed": 1}}}, "states_sql", True),
        ({"seed": 9, "cuda": False, "compile": True, "track": True, "exp_name": "x"}, "states_sql", True),
    ],
)
def test_labels_and_where_the_thesis_stands_beside_them(add_run, study, run, label, thesis):
    add_run(**run)
    made, _ = study()
    row = made.tables["scores"].iloc[0]
    assert (row.game, row.method, pd.notna(row.thesis_score)) == ("breakout", label, thesis)
    assert ("; thesis" in page.summary(made, made.tables)) == thesis


def test_only_equal_settings_are_pooled(add_run, study):
    add_run(1.0, seed=1)
    add_run(3.0, seed=2, cuda=False)
    add_run(10.0, seed=3, checkpoint_frequency=5)
    add_run(20.0, seed=4, kappa=10.0)
    add_run(30.0, seed=5, kappa=2.0)
    assert study()[0].tables["scores"][["method", "score", "seeds"]].values.tolist() == [
        ["states_sql", 2, 2],
        ["states_sql (checkpoint_frequency=5)", 10, 1],
        ["states_sql (kappa=2)", 30, 1],
        ["states_sql (kappa=10)", 20, 1],
    ]


@pytest.mark.parametrize(
    "flags, label",
    [
        ({}, "dqn_states"),
        ({"kappa": 0.0, "beta_min": 1e9}, "dqn"),
        ({"kappa": 0.0, "beta_min": 3.0}, "dqn_fixed_beta (beta_min=3)"),
        ({"counter": "clock", "kappa": 1.0}, "dqn_linear_beta (kappa=1)"),
        ({"shuffle_beta": True}, "dqn_shuffled"),
    ],
)
def test_other_tasks_have_their_methods_and_no_normalisation(add_run, study, flags, label):
    add_run(7.0, "states_sql_small", **flags)
    made, notes = study()
    assert made.tables["scores"][["game", "method", "score"]].values.tolist() == [["CartPole-v1", label, 7]]
    assert "Not normalised" in notes and "None: no task has a 0 and a 1" in page.summary(made, made.tables)


def test_a_repeated_seed_counts_once_unless_its_results_differ(add_run, study):
    first, second = add_run(1.0), add_run(1.0, exp_name="again")
    made, notes = study()
    assert made.tables["scores"].seeds.tolist() == [1] and f"{second} (as in {first})" in notes
    third = add_run(9.0)
    with pytest.raises(CommandError, match=f"{first} and {third} are one seed with two results"):
        study()


@pytest.mark.parametrize("second", [{"seed": 1}, {"seed": 2}, {"env_id": "Pong"}])
@pytest.mark.parametrize("hashes, code", [(["bbbb"], "bbbb"), (["aaaa", "bbbb"], "aaaa+bbbb")])
def test_runs_of_different_code_are_different_methods(add_run, study, second, hashes, code):
    add_run(1.0)
    add_run(3.0, config={"script_hashes": hashes}, **second)
    made, notes = study()
    assert list(made.names) == ["states_sql (code=aaaa)", f"states_sql (code={code})"] and "--mix-code" in notes


def test_mix_code_pools_them_and_says_so(add_run, study):
    add_run(1.0)
    add_run(3.0, seed=2, config={"script_hashes": ["bbbb"]})
    made, notes = study(mix_code=True)
    assert made.tables["scores"].score.tolist() == [2] and "2 versions of states_sql_atari.py" in notes


@pytest.mark.parametrize(
    "second, labels",
    [
        ({"env_kwargs": '{"reward": 100}'}, ["dqn_states", 'dqn_states (env_kwargs={"reward": 100})']),
        ({"wrappers": ["m:A", "m:B"], "config": {"task_code": "bb"}}, ["dqn_states", "dqn_states (wrappers=m:A m:B)"]),
        ({"config": {"task_code": "bb"}}, ["dqn_states (task_code=aa)", "dqn_states (task_code=bb)"]),
        ({"config": {}}, ["dqn_states (task_code=aa)", "dqn_states (task_code=unrecorded)"]),
        (
            {"config": {"task_code": "bb"}, "kappa": 0.0, "beta_min": 1e9},
            ["dqn (task_code=bb)", "dqn_states (task_code=aa)"],
        ),
        ({"config": {"task_code": "bb"}, "env_id": "Acrobot-v1"}, ["dqn_states"]),
    ],
)
def test_a_tasks_options_wrappers_and_source_tell_runs_apart(add_run, study, second, labels):
    add_run(10.0, SMALL, {"task_code": "aa"})
    add_run(1000.0, SMALL, seed=2, **{"config": {"task_code": "aa"}} | second)
    made, notes = study()
    assert list(made.names) == labels and made.tables["scores"].seeds.tolist() == [1, 1]
    assert ("2 versions of CartPole-v1" in notes) == ("task_code" in labels[0])


def test_counters_that_started_differently_are_never_pooled(add_run, study):
    for seed, frames in enumerate(["0", "0", "500"]):
        add_run(1.0, SMALL, {"density": "Mine()", "density_settings": {"frames": frames}}, seed=seed)
    assert study(mix_code=True)[0].tables["scores"].seeds.tolist() == [2, 1]


def test_methods_that_share_no_task_can_have_one_name(add_run, study):
    for task, kappa, score in ("A-v0", 0.1, 3.0), ("B-v0", 0.2, 5.0):
        add_run(score, SMALL, env_id=task, kappa=kappa)
        add_run(1.0, SMALL, env_id=task, kappa=0.0, beta_min=1e9)
    labels = "dqn_states (kappa=0.1)", "dqn", "dqn_states (kappa=0.2)"
    made, notes = study(methods=labels, names=("Ours", "DQN", "Ours"), reference=labels[2])
    assert made.tables["scores"][["method", "score"]].values.tolist() == [
        ["Ours", 3],
        ["dqn", 1],
        ["Ours", 5],
        ["dqn", 1],
    ]
    assert made.tables["comparisons"][["method", "against", "lost"]].values.tolist() == [["dqn", "Ours", 2]]
    assert "| Ours | B-v0 | dqn_states (kappa=0.2) |" in page.summary(made, made.tables) and "Missing" not in notes
    assert study(methods=("dqn_states", "dqn"))[0].tables["comparisons"].won.tolist() == [2]
    with pytest.raises(CommandError, match="the label of another"):
        study(methods=labels, names=("dqn", "DQN", "dqn"))
    add_run(9.0, SMALL, env_id="A-v0", kappa=0.3)
    with pytest.raises(CommandError, match=r"kappa=0\.1.*kappa=0\.3.*both have runs of A-v0"):
        study(methods=("dqn_states",))


def test_a_typed_label_keeps_the_space_between_two_numbers(add_run, study):
    add_run(1.0, SMALL, hidden_units=[128])
    add_run(2.0, SMALL, hidden_units=[12, 8])
    for typed, score in ("DQN_states(hidden-units=128)", 1), ("dqn_states hidden_units=12 8", 2):
        assert study(methods=(typed,))[0].tables["scores"].score.tolist() == [score]


def test_each_aggregate_and_comparison_has_all_the_games_that_its_methods_share(add_run, study):
    for seed, breakout in enumerate([1.7, 30.5]):  # random, and human
        add_run(breakout, seed=seed)
        add_run(29.6, seed=seed, env_id="Freeway")
        add_run(5.0, seed=seed, env_id="Adventure")
    add_run(1.7, "rainbow")
    add_run(14.8, "rainbow", env_id="Freeway")
    add_run(30.5, kappa=1.0)
    made, notes = study()
    means = made.tables["aggregates"].query("statistic == 'mean'")
    assert means[["game_names", "method"]].values.tolist() == [
        *(["breakout, freeway", method] for method in ("rainbow", "states_sql")),
        *(["breakout", method] for method in ("rainbow", "states_sql", "states_sql (kappa=1)")),
    ]
    np.testing.assert_allclose(means.value, [0.25, 0.75, 0, 0.5, 1])
    comparison = made.tables["comparisons"].iloc[0]
    assert comparison[["game_names", "won", "tied", "lost"]].tolist() == ["breakout, freeway", 2, 0, 0]
    assert comparison.probability_of_improvement == pytest.approx((0.75 + 1) / 2)
    assert "rainbow has no finished run of adventure." in notes and "a 0 and a 1: adventure." in notes
    text = page.summary(made, made.tables)
    assert "On 2 task(s): breakout, freeway." in text and "0.250 (one seed)" in text and "29.60 (2, all equal)" in text
    assert "0: 1.70; 1: 30.50" in text


def test_methods_with_no_game_in_common_are_not_compared(add_run, study):
    add_run()
    add_run(algorithm="rainbow", env_id="Pong")
    made, _ = study()
    assert made.tables["comparisons"].empty and "None: no task has runs" in page.summary(made, made.tables)


def test_each_variant_is_compared_by_itself(add_run, study):
    add_run(2.0, "rainbow", total_timesteps=100_000)
    add_run(1.0, total_timesteps=100_000, shuffle_beta=True)
    add_run(3.0, total_timesteps=100_000)
    made, _ = study()
    rows = made.tables["comparisons"].replace(made.names)
    assert rows[["method", "against", "won", "probability_of_improvement"]].values.tolist() == [
        ["states_sql", "rainbow", 1, 1],
        ["states_sql (shuffle_beta=True)", "rainbow", 0, 0],
        ["states_sql", "states_sql (shuffle_beta=True)", 1, 1],
    ]
    assert page.summary(made, made.tables).count("total_timesteps=100000") == 1
    assert "; thesis" not in page.summary(made, made.tables)


def test_table_b1_as_runs_gives_the_thesis_figures(add_run, study):
    for row in read_table("thesis_scores"):
        algorithm, flags = METHODS[row["method"]]
        add_run(float(row["score"]), algorithm, env_id=row["game"], **flags)
    made, notes = study("thesis")
    scores = made.tables["scores"]
    assert len(scores) == 120 and scores.score.equals(scores.thesis_score)
    means = made.tables["aggregates"].query("statistic == 'mean'").set_index("method")
    assert list(means.index) == list(THESIS_METHODS)
    expected = [[0.533, 0.533, 18, 0.8], [0.267, 0.267, 18, 0.8]]
    columns = ["value", "thesis_value", "games", "confidence"]
    np.testing.assert_allclose(means.loc[["states_sql", "rainbow"], columns], expected, atol=5e-4)
    first = made.tables["comparisons"].iloc[0]
    assert first[["against", "games", "won", "thesis_won"]].tolist() == ["rainbow", 20, 18, 18]
    assert "riverraid, solaris." in notes and "River Raid's" in notes


def test_the_thesis_baselines_narrow_every_interval_to_80_percent(add_run, study):
    scores = np.array([3.0, 4.0, 9.0, 20.0])
    for seed, score in enumerate(scores):
        add_run(score, seed=seed)
    tables = study("thesis")[0].tables
    half_width = 1.6377 * scores.std(ddof=1) / 2  # t's 90th percentile with 3 degrees of freedom
    assert (
        tables["scores"].high[0] == pytest.approx(9 + half_width, abs=1e-3) == tables["learning_curves"].high.iloc[-1]
    )
    assert tables["aggregates"].high[0] == pytest.approx((9 + half_width - 1.7) / (31.8 - 1.7), abs=1e-4)


def test_the_user_chooses_orders_and_renames_methods_and_picks_the_reference(add_run, study):
    for seed in 1, 2:
        add_run(seed, "rainbow", seed=seed, total_timesteps=100_000)
        add_run(4.0 * seed, seed=seed, kappa=0.1, total_timesteps=100_000)
        add_run(0.0, "sql", seed=seed, total_timesteps=100_000)
    methods = "StaTeS-SQL(kappa=0.1)", "rainbow (total_timesteps=100000)"
    made, _ = study(methods=methods, names=("Ours", "Base"), reference="Ours", spread="sem")
    text = page.summary(made, made.tables)
    assert "| Task     | Ours            | Base            |" in text and "sql_beta" not in text
    assert (
        "| breakout | 6.00 ± 2.00 (2) | 1.50 ± 0.50 (2) |" in text
        and "| Base   | Ours    | breakout | -0.156 (" in text
    )


@pytest.mark.parametrize(
    "view, message",
    [
        ({"methods": ("dqn",)}, "--methods 'dqn' is not one of 'rainbow', 'states_sql'"),
        ({"methods": ("rainbow", "Rainbow")}, "twice"),
        ({"names": ("a", "b")}, "--names"),
        ({"methods": ("rainbow", "states_sql"), "names": ("a", "a")}, "--names.*both have runs of breakout"),
        ({"methods": ("rainbow", "states_sql"), "names": ("a", " ")}, "--names"),
        ({"methods": ("rainbow",), "reference": "states_sql"}, "--reference"),
        ({"metrics": ("mine",)}, "--metrics mine"),
        ({"pdf_width": float("nan")}, "--pdf-width"),
    ],
)
def test_a_choice_that_cannot_work_is_named(add_run, study, view, message):
    add_run()
    add_run(algorithm="rainbow")
    with pytest.raises(CommandError, match=message):
        study(**view)
