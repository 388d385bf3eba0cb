"""The report's command: the files that it writes, and those that it leaves alone."""

import shutil
import subprocess

import pandas as pd
import pytest
from support import TEMPERATURE, write_metrics

from cleanrl_style.report import __main__ as report
from cleanrl_style.report import aggregates, figures, latex


@pytest.mark.filterwarnings("error")
def test_the_command_writes_every_file_and_keeps_text_as_text(tmp_path, add_run, command, capsys):
    script = r"_a|<b>$\frac$.py"
    for seed in 1, 2:
        write_metrics(add_run(seed + 2.0, seed=seed), TEMPERATURE, lambda _: (1, 2, 3, 0.5))
    add_run(config={"algorithm": "=1+1", "script": script})
    add_run(seed=3, config={"finished": False})
    command("runs")
    out = tmp_path / "report"
    drawn = "learning_curves", "aggregates", "beta", "entropy"
    names = {"report.md", "scores.csv", "scores.tex", "runs.csv", "comparisons.csv", "differences.csv", ".report.json"}
    names |= {f"{name}.{suffix}" for name in drawn for suffix in ("png", "pdf", "csv")}
    assert {path.name for path in out.iterdir()} == names
    assert b"/MediaBox [ 0 0 244.8 " in (out / "aggregates.pdf").read_bytes()  # 3.4 inches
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
    assert "them): runs/003." in text and "warning: Left out, unfinished" in printed.err


def test_the_figures_draw_the_tables(add_run, study):
    for seed in 1, 2, 3:
        for game in "Breakout", "Pong":
            add_run(episodes=[(1, 0), (500_000, seed)], seed=seed, env_id=game)
            add_run(5.0, "rainbow", seed=seed, env_id=game)
    made, _ = study()
    curves = figures.learning_curves(made, made.tables["learning_curves"], 7)
    assert [ax.get_title() for ax in curves.axes] == ["breakout", "pong"]
    assert [text.get_text() for text in curves.legends[0].texts] == ["rainbow", "states_sql"]
    assert [line.get_ydata()[-1] for line in curves.axes[1].lines] == [5, 2]
    assert [line.get_color() for line in curves.axes[1].lines] == [
        line.get_color() for line in curves.legends[0].get_lines()
    ]
    table = made.tables["aggregates"]
    for ax, statistic in zip(figures.aggregates(made, table, 11).axes, aggregates.STATISTICS):
        assert [bar.get_width() for bar in ax.patches] == table.value[table.statistic == statistic].tolist()


def test_two_seeds_are_each_drawn_and_three_get_a_band(add_run, study):
    for game, seeds in ("Breakout", (1, 2)), ("Pong", (1, 2, 3)):
        for seed in seeds:
            add_run(episodes=[(1, 0), (500_000, seed)], seed=seed, env_id=game)
    made, _ = study()
    two, three = figures.learning_curves(made, made.tables["learning_curves"], 7).axes
    assert [[line.get_ydata()[-1] for line in ax.lines] for ax in (two, three)] == [[1.5, 1, 2], [2]]
    assert [two.dataLim.ymax, three.dataLim.ymax] == pytest.approx([2, 2 + 4.303 / 3**0.5], abs=1e-3)
    assert made.tables["learning_curves"].groupby("game").tail(1).high.notna().all()


def test_a_method_keeps_its_colour_and_no_flag_reaches_a_title(add_run, study):
    for flags in {"algorithm": "rainbow"}, {}, {"kappa": 1.0}:
        add_run(total_timesteps=100_000, **flags)
    made, other = study()[0], study(methods=("states_sql", "rainbow"), names=("A", "B"))[0]
    assert figures.styles(other).items() <= figures.styles(made).items()
    assert len({style["color"] for style in figures.styles(made).values()}) == 3
    assert figures.learning_curves(made, made.tables["learning_curves"], 7).get_suptitle() == "Mean of 1 seed"


def test_the_axis_follows_the_curves_and_not_a_wide_band(add_run, study):
    for seed, score in enumerate([20, 40, 300]):
        add_run(algorithm="states_sql_small", episodes=[(1, 10), (1_000, score)], seed=seed, total_timesteps=1_000)
    made, _ = study()
    (ax,) = figures.learning_curves(made, made.tables["learning_curves"], 7).axes
    assert made.tables["learning_curves"].low.min() < -250
    assert ax.get_ylim() == pytest.approx((10 - 14.5, 300 + 14.5))


@pytest.mark.parametrize(
    "best, other, bold",
    [
        ([10, 25, 41], [12, 22, 38], 2),
        ([10, 25, 41], [5, 20.1, 36.2], 1),  # the seeds are paired
        ([10, 25, 41], [5, 20.1, 36.2, 20], 2),
        ([500, 500], [9, 9], 1),
        ([500, 500], [500, 500], 2),
        ([500], [9], 2),
    ],
)
def test_bold_marks_all_that_cannot_be_told_from_the_best(add_run, study, best, other, bold):
    for algorithm, scores in ("states_sql", best), ("rainbow", other):
        for seed, score in enumerate(scores):
            add_run(score, algorithm, seed=seed)
    made, _ = study()
    (row,) = (line for line in latex.document(made, made.tables["scores"]).splitlines() if "breakout" in line)
    assert row.count("mathbf") == bold and "mathbf" in row.split("&")[2]


def test_the_latex_table_has_the_best_in_bold_and_names_as_text(add_run, study, tmp_path):
    for seed in 1, 2:
        add_run(-seed, "rainbow", seed=seed, env_id="BankHeist")
        add_run(30.0, seed=seed, env_id="BankHeist")
    made, _ = study(methods=("rainbow", "states_sql"), names=(r"[\input{x}] 5% & $", "β_1"), spread="sem")
    source = latex.document(made, made.tables["scores"])
    assert r"{bank\_heist} & $-1.50 \pm 0.50$ & $\mathbf{30.00} \pm 0.00$ \\" in source and "over 2 seed(s)" in source
    assert r"\input" not in source and r"5\% \& \$" in source and source.isascii()
    if shutil.which("pdflatex"):
        (tmp_path / "scores.tex").write_text(source)
        subprocess.run(["pdflatex", "-halt-on-error", "-draftmode", "scores.tex"], cwd=tmp_path, check=True)


def test_a_new_report_replaces_its_own_files_and_no_others(tmp_path, add_run, command, no_figures):
    add_run()
    rainbow, out = add_run(algorithm="rainbow"), tmp_path / "runs"
    command("runs", "--out-dir", "runs")
    (out / "beta.csv").write_text("mine")
    assert (out / "comparisons.csv").exists()
    shutil.rmtree(rainbow)
    command("runs", "--out-dir", "runs")
    assert not (out / "comparisons.csv").exists() and (out / "beta.csv").read_text() == "mine"
    (out / "report.md").write_text("my notes")
    with pytest.raises(SystemExit, match=r"report\.md was edited"):
        command("runs", "--out-dir", "runs")
    assert (out / "report.md").read_text() == "my notes" and (out / "scores.csv").exists()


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
        (["runs", "--out-dir", "."], "scores.csv was edited, or is not from `report`"),
        (["runs", "--out-dir", "scores.csv"], "cannot write to --out-dir scores.csv"),
    ],
)
def test_bad_commands_write_nothing(tmp_path, add_run, command, no_figures, argv, message):
    add_run()
    add_run(seed=2, config={"finished": False})
    (tmp_path / "scores.csv").write_text("mine")
    with pytest.raises(SystemExit, match=message):
        command(*argv)
    assert {path.name for path in tmp_path.iterdir()} == {"runs", "scores.csv"}
    assert (tmp_path / "scores.csv").read_text() == "mine"
