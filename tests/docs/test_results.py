"""The README and docs/results.md against the runs in results/."""

import json
import re
import shutil
from statistics import mean, median

import pytest
from PIL import Image, ImageSequence
from support import ROOT, rows

from cleanrl_style.runs import RunError
from results import rebuild

RUNS = sorted(path.parent for path in (ROOT / "results").glob("*/*/*/config.json"))
LOGGED = rows(ROOT / "results/breakout/states_sql/seed_1/metrics.csv")
PAGE = (ROOT / "docs/results.md").read_text("utf-8")
TABLES = {
    name: [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    for name, text in re.findall(r"<!-- table: (\w+) -->\n\n((?:\|.*\n)+)", PAGE)
}


@pytest.fixture
def copy(tmp_path):
    for folder in "results", "docs":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def test_rebuilding_from_nothing_gives_the_pages_as_they_are_and_their_figures(copy):
    figures = [copy / "docs/figures" / name for name in ("breakout.png", "data_efficient.png")]
    for figure in figures:
        figure.unlink()
    for page in (copy / name for name in rebuild.PAGES):
        text, tables = re.subn(r"(-->\n\n)(\|.*\n)+", r"\1| stale |\n", page.read_text("utf-8"))
        page.write_text(text, "utf-8")
        assert tables
    rebuild.rebuild(copy)
    for name in rebuild.PAGES:
        assert (copy / name).read_text("utf-8") == (ROOT / name).read_text("utf-8")
    assert all(figure.read_bytes().startswith(b"\x89PNG") for figure in figures)


@pytest.mark.parametrize("run", RUNS, ids=lambda run: "/".join(run.parts[-3:]))
def test_each_run_has_its_commit_and_its_row(run):
    config, games = json.loads((run / "config.json").read_text()), rows(run / "episodes.csv")
    total = config["args"]["total_timesteps"]
    if config["finished"]:
        played = rows(run / "evaluation.csv")
        assert len(played) == 30
        end, evaluation = total, f"{mean(game['episodic_return'] for game in played):.1f}"
    else:
        end, evaluation = max(step for step in range(0, total, total // 100) if step <= games[-1]["global_step"]), None
    score = mean(game["episodic_return"] for game in games if end - total / 10 < game["global_step"] <= end)
    expected = [str(config["args"]["seed"]), f"{end:,}", f"{score:.1f}", evaluation or "unfinished"]
    assert expected in [row[1:5] for row in TABLES["breakout"] + TABLES["data_efficient"]]
    assert re.fullmatch(r"[0-9a-f]{40}\n", (run / "commit.txt").read_text())


@pytest.mark.parametrize("step", [step for step in rebuild.TEMPERATURE_STEPS if step <= LOGGED[-1]["global_step"]])
def test_the_temperature_table_holds_the_medians_of_the_logs(step):
    recent = [row for row in LOGGED if step - 5_000 < row["global_step"] <= step]
    (cells,) = (row[2:] for row in TABLES["temperature"] if row[:2] == ["states_sql", f"{step:,}"])
    for cell, name in zip(cells, ("beta_p10", "beta_p50", "beta_p90", "entropy"), strict=True):
        assert float(cell) == pytest.approx(median(row[f"temperature/{name}"] for row in recent), rel=0.005, abs=0.005)


def test_the_clip_and_its_caption_are_the_first_game_of_the_evaluation():
    games = rows(ROOT / "results/breakout/states_sql/seed_1/evaluation.csv")
    returns = [game["episodic_return"] for game in games]
    assert f"{returns[0]:.0f} points, of a mean of {mean(returns):.1f}." in (ROOT / "README.md").read_text("utf-8")
    with Image.open(ROOT / "docs/figures/states_sql_breakout.gif") as clip:
        milliseconds = sum(frame.info["duration"] for frame in ImageSequence.Iterator(clip))
    assert milliseconds == 70 * games[0]["episodic_length"]


@pytest.mark.parametrize("name", ["config.json", "evaluation.csv"])
def test_a_finished_run_that_lacks_a_file_stops_the_rebuild(copy, name):
    run = copy / "results/freeway/rainbow_data_efficient/seed_1"
    (run / name).unlink()
    with pytest.raises(RunError, match=re.escape(str(run))):
        rebuild.rebuild(copy)


@pytest.mark.parametrize("old", ["", "| stale |\n", "| stale |\n\n"])
def test_one_empty_line_parts_a_table_from_the_text_after_it(old):
    page = rebuild.with_tables(f"<!-- table: breakout -->\n\n{old}Text\n", *rebuild.load_studies(ROOT / "results"))
    assert page.endswith(" |\n\nText\n") and "stale" not in page
