"""From folders of small runs to the report's tables, warnings and files."""

import json
import shutil
import sys
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

from cleanrl_style import aggregates, figures, page, report
from cleanrl_style.cli import run_command
from cleanrl_style.results import load_results
from cleanrl_style.runs import FORMAT_VERSION, METHODS, SCRIPTS, RunError, read_table
from cleanrl_style.study import Study

HEADER = "global_step,episodic_return,episodic_length\n"
BETA_HEADER = "global_step,temperature/beta_p10,temperature/beta_p50,temperature/beta_p90\n"
ENTROPY_HEADER = BETA_HEADER.replace("\n", ",temperature/entropy\n")


@pytest.fixture
def add_run(tmp_path):
    """Write a finished run whose one game, at its last step, has the given score."""
    made = []

    def add(score=1.0, algorithm="states_sql", config=None, episodes=None, **flags):
        args = asdict(SCRIPTS[algorithm].Args()) | flags
        made.append(directory := tmp_path / "runs" / f"{len(made):03}")
        directory.mkdir(parents=True)
        usual = {"format_version": FORMAT_VERSION, "algorithm": algorithm, "finished": True, "args": args}
        usual |= {"script": f"{algorithm}_atari.py", "script_hashes": ["aaaa"]}
        usual |= {"density": "CTS(size=42, levels=8)" if algorithm == "states_sql" else None}
        (directory / "config.json").write_text(json.dumps(usual | (config or {})))
        rows = [(args["total_timesteps"], score)] if episodes is None else episodes
        (directory / "episodes.csv").write_text(HEADER + "".join(f"{step},{value},1\n" for step, value in rows))
        return directory

    return add


@pytest.fixture
def study(tmp_path):
    """The study of the runs added so far, and its warnings as one text."""

    def load(baselines="standard"):
        results, notes = load_results(tmp_path / "runs")
        made = Study(results, baselines)
        return made, "\n".join(notes + made.notes())

    return load


@pytest.fixture
def command(tmp_path, monkeypatch):
    def run(*argv):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["report", *argv])
        run_command(report.main)

    return run


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(report, "save_figures", lambda *_: None)


# ---- A run's score ----


def test_a_real_run_has_the_score_that_its_script_printed(tmp_path, study, capsys):
    script = SCRIPTS["sql"]
    small = {"channels": (2,), "kernels": (8,), "strides": (8,), "hidden_units": 8, "cuda": False}
    short = {"total_timesteps": 1000, "learning_starts": 980, "max_episode_frames": 160}
    script.train(script.Args(env_id="Assault", beta=10.0, run_dir=str(tmp_path / "runs"), **small, **short))
    made, notes = study()
    (result,) = made.results
    assert f"Score: {result.score:.2f}, over the last {result.games_in_last_tenth} game(s)" in capsys.readouterr().out
    assert (result.game, result.method.base, notes) == ("assault", "sql_beta_10", "")
    assert made.tables["beta"][["global_step", "beta_p50"]].values.tolist() == [[1000, 10]]


@pytest.mark.parametrize("total", [1000, 1234, 500_000])
def test_the_curve_is_the_scripts_rule_at_every_point(add_run, study, total):
    rng = np.random.default_rng(total)
    steps = sorted({int(0.9 * total), total, *rng.integers(total // 20, total, 15).tolist()})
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


def test_with_no_game_in_the_last_tenth_the_last_game_counts_and_the_run_is_named(add_run, study):
    directory = add_run(episodes=[(100, 1), (450_000, 7)])
    made, notes = study()
    assert made.results[0].score == 7
    assert f"the last game's: {directory}" in notes


def test_an_unfinished_run_is_read_on_request_and_its_curves_stop_at_its_last_game(add_run, tmp_path):
    directory = add_run(episodes=[(4_000, 1), (9_000, 3), (12_000, 8)], config={"finished": False})
    (directory / "metrics.csv").write_text(ENTROPY_HEADER + "5000,1,2,3,1\n10000,4,5,6,0.5\n12500,7,8,9,0\n")
    empty = add_run(episodes=[], config={"finished": False}, seed=2)
    (result,), notes = load_results(tmp_path / "runs", unfinished=True)
    for curve, expected in (result.returns, [1, 2]), (result.beta[:, 1], [2, 5]), (result.entropy[:, 0], [1, 0.5]):
        np.testing.assert_equal(curve, expected + [np.nan] * 98)
    assert np.isnan(result.score) and notes == [f"Left out, unfinished: {empty}."]


def test_a_mean_curve_starts_when_every_seed_has_ended_a_game(add_run, study):
    add_run(episodes=[(5_000, 1), (500_000, 3)], seed=1)
    add_run(episodes=[(20_000, 3), (500_000, 7)], seed=2)
    curve = study()[0].tables["learning_curves"]
    assert curve[["global_step", "score"]].values[[0, -1]].tolist() == [[20_000, 2], [500_000, 5]]


def test_beta_is_the_median_within_a_hundredth_and_then_over_the_seeds_that_logged_it(add_run, study):
    for seed, scale in enumerate([1, 2, 9]):
        rows = [(100, 1), (200, 2), (5_000, 30), (5_100, 5)]
        lines = "".join(f"{step},{beta * scale / 2},{beta * scale},{beta * scale * 2}\n" for step, beta in rows)
        (add_run(seed=seed) / "metrics.csv").write_text(BETA_HEADER + lines)
    add_run(seed=3)
    (add_run(algorithm="rainbow") / "metrics.csv").write_text("global_step,charts/SPS\n100,5\n")
    assert study()[0].tables["beta"].values.tolist() == [
        ["breakout", "states_sql", 3, 5_000, 2, 4, 8],
        ["breakout", "states_sql", 3, 10_000, 5, 10, 20],
    ]


def test_the_entropy_has_the_same_two_medians_and_its_figure_draws_them(add_run, study):
    for seed, scale in enumerate([0.25, 0.5, 1]):
        rows = [(100, 1), (200, 0.5), (5_000, 0.125), (5_100, 0.25)]
        lines = "".join(f"{step},1,2,3,{entropy * scale}\n" for step, entropy in rows)
        (add_run(seed=seed) / "metrics.csv").write_text(ENTROPY_HEADER + lines)
    (add_run(seed=3) / "metrics.csv").write_text(BETA_HEADER + "100,1,2,3\n")
    made, _ = study()
    table = made.tables["entropy"]
    assert table[["seeds", "global_step", "entropy"]].values.tolist() == [[3, 5_000, 0.25], [3, 10_000, 0.125]]
    assert figures.entropy(made, table).axes[0].lines[0].get_xydata().tolist() == [[5_000, 0.25], [10_000, 0.125]]


def test_an_evaluation_adds_a_column_and_leaves_the_score(add_run, study):
    for seed, returns in enumerate([[10, 20, 30], [40]]):
        lines = "".join(f"{value},5\n" for value in returns)
        (add_run(seed=seed) / "evaluation.csv").write_text("episodic_return,episodic_length\n" + lines)
    add_run(4.0, seed=2)
    made, _ = study()
    row = made.tables["scores"].iloc[0]
    assert (row.score, row.seeds, row.evaluation_score, row.evaluation_seeds) == (2, 3, 30, 2)
    assert "| breakout | 30.00 (2)" in page.summary(made)


# ---- Methods ----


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
        ({"config": {"density": "Mine()"}}, "states_sql (density=Mine())", False),
        ({"config": {"density": "CTS(size=6, levels=8)"}}, "states_sql (density=CTS(size=6, levels=8))", False),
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
    assert ("; thesis" in page.summary(made)) == thesis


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


def test_a_repeated_seed_counts_once(add_run, study):
    first, second = add_run(1.0), add_run(9.0, exp_name="again")
    made, notes = study()
    row = made.tables["scores"].iloc[0]
    assert (row.score, row.seeds, pd.isna(row.low)) == (1, 1, True)
    assert f"{second} (the same as {first})" in notes


@pytest.mark.parametrize(
    "second, warned",
    [
        ({"seed": 2, "config": {"script_hashes": ["bbbb"]}}, True),
        ({"env_id": "Pong", "config": {"script_hashes": ["bbbb"]}}, True),  # the aggregates pool games
        ({"kappa": 1.0, "config": {"script_hashes": ["aaaa", "bbbb"]}}, True),  # resumed after an edit
        ({"kappa": 1.0, "config": {"script_hashes": ["bbbb"]}}, False),
        ({"seed": 2}, False),
    ],
)
def test_pooling_script_versions_gets_a_warning(add_run, study, second, warned):
    add_run()
    add_run(**second)
    assert ("pools 2 versions of its script" in study()[1]) == warned


# ---- Aggregates and comparisons ----


def test_aggregates_use_the_games_that_every_method_has(add_run, study):
    for seed, (breakout, freeway) in enumerate([(1.7, 29.6), (30.5, 29.6)]):  # random or human, and human
        add_run(breakout, seed=seed)
        add_run(freeway, seed=seed, env_id="Freeway")
        add_run(1e6, seed=seed, env_id="Alien")
    add_run(1.7, "rainbow")
    add_run(14.8, "rainbow", env_id="Freeway")
    for algorithm in "states_sql", "rainbow":
        add_run(5.0, algorithm, env_id="Adventure")
    made, notes = study()
    means = made.tables["aggregates"].query("statistic == 'mean'")[["value", "low", "high", "games"]]
    np.testing.assert_allclose(means, [[0.25, np.nan, np.nan, 2], [0.75, 0.5, 1, 2]])
    comparison = made.tables["comparisons"].iloc[0]
    assert comparison[["games", "won", "tied", "lost"]].tolist() == [3, 2, 1, 0]
    assert comparison.probability_of_improvement == pytest.approx((0.5 + 0.75 + 1) / 3)
    assert "rainbow has no finished run of alien." in notes
    assert "Fewer than 2 seeds: states_sql on adventure (1)." in notes
    assert "a human and a random score: adventure." in notes
    assert "some method lacks the game: alien." in notes


def test_methods_with_no_game_in_common_are_not_compared(add_run, study):
    add_run()
    add_run(algorithm="rainbow", env_id="Pong")
    made, _ = study()
    assert made.tables["aggregates"].empty and made.tables["comparisons"].empty
    assert page.summary(made).count("None: no game has") == 2


def test_each_variant_is_compared_by_itself(add_run, study):
    add_run(2.0, "rainbow", total_timesteps=100_000)
    add_run(1.0, total_timesteps=100_000, shuffle_beta=True)
    add_run(3.0, total_timesteps=100_000)
    made, _ = study()
    rows = made.tables["comparisons"].replace(made.short_names)
    assert rows[["method", "against", "won", "probability_of_improvement"]].values.tolist() == [
        ["states_sql", "rainbow", 1, 1],
        ["states_sql (shuffle_beta=True)", "rainbow", 0, 0],
        ["states_sql", "states_sql (shuffle_beta=True)", 1, 1],
    ]
    assert page.summary(made).count("total_timesteps=100000") == 1
    assert "; thesis" not in page.summary(made)


def test_table_b1_as_runs_gives_the_thesis_figures(add_run, study):
    for row in read_table("thesis_scores"):
        algorithm, flags = METHODS[row["method"]]
        add_run(float(row["score"]), algorithm, env_id=row["game"], **flags)
    made, notes = study("thesis")
    scores = made.tables["scores"]
    assert len(scores) == 120 and scores.score.equals(scores.thesis_score)
    means = made.tables["aggregates"].query("statistic == 'mean'").set_index("method")
    assert list(means.index) == list(METHODS)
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
    expected = aggregates.bootstrap(aggregates.mean, [(scores - 1.7) / (31.8 - 1.7)], confidence=0.8)
    assert tuple(tables["aggregates"].loc[0, ["value", "low", "high"]]) == pytest.approx(expected)


# ---- Input ----


def test_runs_are_found_at_any_depth_and_the_others_are_named(tmp_path, add_run, study):
    deep, linked, unfinished = add_run(seed=1), add_run(seed=2), add_run(seed=3, config={"finished": False})
    gameless, bare, foreign = add_run(seed=4, episodes=[]), add_run(seed=5), tmp_path / "runs" / "other"
    shutil.move(deep, tmp_path / "runs" / "a [1]" / "b" / "é")
    linked.symlink_to(linked.rename(tmp_path / "elsewhere"))
    (unfinished / "episodes.csv").unlink()
    (bare / "config.json").unlink()
    foreign.mkdir()
    (foreign / "config.json").write_text("{}")
    made, notes = study()
    assert [result.seed for result in made.results] == [1, 2]
    assert notes.splitlines() == [
        f"Left out, unfinished: {unfinished}.",
        f"Left out, finished before any game ended: {gameless}.",
        f"Left out, without a config.json: {bare}.",
        f"Left out, not a run: {foreign}.",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + HEADER.replace("\n", "\r\n") + "460000,1.5,9\r\n500000,4,9\r\n,,\r\n",
        HEADER + '"500000","4","9"\n\n4.6E+05, 1.5, 9',
        "episodic_length,note,episodic_return,global_step\n9,,1.5,460000\n9,best,4,500000\n",
    ],
)
def test_a_resaved_file_gives_the_same_score(add_run, study, text):
    (add_run() / "episodes.csv").write_bytes(text.encode())
    assert study()[0].results[0].score == 2.75


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("episodes.csv", "", "not comma-separated"),
        ("episodes.csv", HEADER.encode("utf-16"), "UTF-8"),
        ("episodes.csv", HEADER.replace(",", ";") + "500000;1;9\n", "lacks global_step"),
        ("episodes.csv", HEADER + "500000,1,5,9\n", "more fields"),
        ("episodes.csv", HEADER + "100,1,5,9\n101,1,5,9\n", "more fields"),
        ("episodes.csv", HEADER + '500000,"1,5",9\n', "row 1 must be a plain number, and holds '1,5'"),
        ("episodes.csv", HEADER + "100,1,9\n500000,3", "episodic_length in data row 2"),
        ("episodes.csv", HEADER + "500000,inf,9\n", "holds 'inf'"),
        ("episodes.csv", HEADER + "499.999,1,9\n", "499.999"),
        ("episodes.csv", HEADER + "500001,1,9\n", "from 1 to 500000"),
        ("episodes.csv", HEADER + "100,1,9\n100,1,9\n", "repeated"),
        ("metrics.csv", BETA_HEADER + "100,1,x,1\n", "beta_p50"),
        ("metrics.csv", ENTROPY_HEADER + "100,1,1,1,x\n", "temperature/entropy"),
        ("evaluation.csv", "score\n1\n", "lacks episodic_return"),
        ("config.json", '{"format_version"', "damaged"),
    ],
)
def test_a_damaged_file_gets_one_line_that_names_it(add_run, study, name, content, cause):
    path = add_run() / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(RunError, match=cause) as error:
        study()
    assert str(path) in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize("flags", [{"env_id": "Chess960"}, {"seed": "one"}, {"total_timesteps": 0}])
def test_a_config_with_impossible_flags_is_named(add_run, study, flags):
    directory = add_run(**flags)
    with pytest.raises(RunError) as error:
        study()
    assert str(error.value).startswith(str(directory / "config.json"))


# ---- The command ----


@pytest.mark.filterwarnings("error")
def test_the_command_writes_every_file_and_keeps_text_as_text(tmp_path, add_run, command, capsys):
    script = r"_a|<b>$\frac$.py"
    for seed in 1, 2:
        (add_run(seed + 2.0, seed=seed) / "metrics.csv").write_text(ENTROPY_HEADER + "100,1,2,3,0.5\n")
    add_run(config={"algorithm": "=1+1", "script": script})
    add_run(seed=3, config={"finished": False})
    command("runs")
    out = tmp_path / "report"
    pictures = {f"{name}.{suffix}" for name in figures.FIGURES for suffix in ("png", "pdf", "csv")}
    assert {path.name for path in out.iterdir()} == {
        "report.md",
        "scores.csv",
        "runs.csv",
        "comparisons.csv",
    } | pictures
    assert (out / "beta.png").read_bytes()[1:4] == b"PNG" and (out / "beta.pdf").read_bytes()[:4] == b"%PDF"
    assert pd.read_csv(out / "scores.csv").iloc[:, :4].to_dict("list") == {
        "game": ["breakout"] * 2,
        "method": ["states_sql", f"'=1+1 (script={script})"],
        "score": [3.5, 1],
        "seeds": [2, 1],
    }
    text, printed = (out / "report.md").read_text("utf-8"), capsys.readouterr()
    assert r"script=\_a\|\<b\>\$\\frac\$.py" in text
    assert "3.50 ± 6.35 (2); thesis " in text and "3.50 ± 6.35 (2)" in printed.out
    assert "- Left out, unfinished: runs/003." in text and "warning: Left out, unfinished: runs/003." in printed.err


def test_the_figures_draw_the_tables(add_run, study):
    for seed in 1, 2, 3:
        for game in "Breakout", "Pong":
            add_run(episodes=[(1, 0), (500_000, seed)], seed=seed, env_id=game)
            add_run(5.0, "rainbow", seed=seed, env_id=game)
    made, _ = study()
    curves = figures.learning_curves(made, made.tables["learning_curves"])
    assert [ax.get_title() for ax in curves.axes] == ["breakout", "pong"]
    assert [text.get_text() for text in curves.legends[0].texts] == ["rainbow", "states_sql"]
    assert [line.get_ydata()[-1] for line in curves.axes[1].lines] == [5, 2]
    assert [line.get_color() for line in curves.axes[1].lines] == [
        line.get_color() for line in curves.legends[0].get_lines()
    ]
    table = made.tables["aggregates"]
    for ax, statistic in zip(figures.aggregates(made, table).axes, aggregates.STATISTICS):
        assert [bar.get_width() for bar in ax.patches] == table.value[table.statistic == statistic].tolist()


def test_two_seeds_are_each_drawn_and_three_get_a_band(add_run, study):
    for game, seeds in ("Breakout", (1, 2)), ("Pong", (1, 2, 3)):
        for seed in seeds:
            add_run(episodes=[(1, 0), (500_000, seed)], seed=seed, env_id=game)
    made, _ = study()
    two, three = figures.learning_curves(made, made.tables["learning_curves"]).axes
    assert [[line.get_ydata()[-1] for line in ax.lines] for ax in (two, three)] == [[1.5, 1, 2], [2]]
    assert [two.dataLim.ymax, three.dataLim.ymax] == pytest.approx([2, 2 + 4.303 / 3**0.5], abs=1e-3)
    assert made.tables["learning_curves"].high.notna().all()


def test_a_new_report_replaces_the_whole_of_an_earlier_one_and_says_so(tmp_path, add_run, command, capsys, no_figures):
    add_run()
    rainbow = add_run(algorithm="rainbow")
    command("runs", "--out-dir", "runs")
    (tmp_path / "runs" / "mine.txt").touch()
    assert (tmp_path / "runs" / "comparisons.csv").exists() and "replaced" not in capsys.readouterr().out
    shutil.rmtree(rainbow)
    command("runs", "--out-dir", "runs")
    assert not (tmp_path / "runs" / "comparisons.csv").exists() and (tmp_path / "runs" / "mine.txt").exists()
    assert "It replaced the earlier one" in capsys.readouterr().out


def test_a_failed_write_leaves_the_earlier_report(tmp_path, add_run, command, monkeypatch, no_figures):
    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    add_run()
    command("runs")
    before = {path: path.read_bytes() for path in (tmp_path / "report").iterdir()}
    add_run(seed=2)
    monkeypatch.setattr(report, "save_figures", fill_disk)
    with pytest.raises(SystemExit, match="--out-dir report: No space left"):
        command("runs")
    assert {path: path.read_bytes() for path in (tmp_path / "report").iterdir()} == before


@pytest.mark.parametrize(
    "argv, message",
    [
        (["nowhere"], "nowhere is not a folder"),
        (["runs/001"], "holds no finished run with a score; 1 unfinished"),
        (["runs", "--out-dir", "."], "holds a scores.csv that is not part of a report"),
        (["runs", "--out-dir", "scores.csv"], "cannot write to --out-dir scores.csv"),
    ],
)
def test_bad_commands_write_nothing(tmp_path, add_run, command, argv, message):
    add_run()
    add_run(seed=2, config={"finished": False})
    (tmp_path / "scores.csv").write_text("mine")
    with pytest.raises(SystemExit, match=message):
        command(*argv)
    assert {path.name for path in tmp_path.iterdir()} == {"runs", "scores.csv"}
    assert (tmp_path / "scores.csv").read_text() == "mine"
