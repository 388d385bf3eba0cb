"""The report's command: the files that it writes, and those that it leaves alone."""

import shutil
import sys

import pandas as pd
import pytest
from support import ENTROPY_HEADER

from cleanrl_style.cli import run_command
from cleanrl_style.report import __main__ as report
from cleanrl_style.report import aggregates, figures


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
