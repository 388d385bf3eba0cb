"""docs/ and the READMEs against the files in results/."""

import re
import shutil
from statistics import mean

import numpy as np
import pytest
from support import ROOT, config, rows

from cleanrl_style.errors import CommandError
from results import rebuild
from results.factorial import effects

RUNS = sorted(path.parent for path in (ROOT / "results").rglob("config.json"))
TEXT = "".join((ROOT / page).read_text("utf-8") for page in rebuild.PAGES)


@pytest.fixture
def copy(tmp_path):
    for folder in "results", "docs":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


def test_rebuilding_from_nothing_gives_the_pages_as_they_are_and_the_figures(copy):
    pictures, listing = [f"docs/figures/{name}.png" for name in rebuild.FIGURES], "results/small_tasks/runs.csv"
    for name in *pictures, listing:
        (copy / name).unlink()
    for page in (copy / name for name in rebuild.PAGES):
        page.write_text(re.sub(r"(-->\n\n)(\|.*\n)+", r"\1| stale |\n", page.read_text("utf-8")), "utf-8")
    rebuild.rebuild(copy)
    assert "".join((copy / page).read_text("utf-8") for page in rebuild.PAGES) == TEXT
    assert set(re.findall(r"<!-- table: (\w+)", TEXT)) == rebuild.TABLES.keys()
    assert all((copy / name).read_bytes().startswith(b"\x89PNG") for name in pictures)
    assert (copy / listing).read_text() == (ROOT / listing).read_text()


@pytest.mark.parametrize("run", RUNS, ids=lambda run: "/".join(run.parts[-3:]))
def test_each_run_has_its_commit_and_its_score_is_in_a_table(run):
    total, games = config(run)["args"]["total_timesteps"], rows(run / "episodes.csv")
    score = mean(game["episodic_return"] for game in games if game["global_step"] > 0.9 * total)
    assert re.search(rf"\| ({score:.1f}|{score:,.1f}) ", TEXT) or "tuning" in run.parts
    assert re.fullmatch(r"[0-9a-f]{40}\n", (run / "commit.txt").read_text())


@pytest.mark.parametrize("name", ["config.json", "evaluation.csv"])
def test_a_finished_run_that_lacks_a_file_stops_the_rebuild(copy, name):
    run = copy / "results/data_efficient/freeway/rainbow_data_efficient/seed_1"
    (run / name).unlink()
    with pytest.raises(CommandError, match=re.escape(str(run))):
        rebuild.data_efficient_table(copy / "results")


def test_an_effect_in_a_balanced_design_is_a_difference_of_means():
    changed = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    effect, error = effects(changed, np.array([1.0, 2.0, 4.0, 9.0]))  # the residuals are ±1, with one degree of freedom
    assert [*effect, *error] == pytest.approx([6.5 - 1.5, 5.5 - 2.5, 2, 2])


def test_every_link_in_the_docs_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("results/**/*.md")]:
        for path, anchor in re.findall(r"(?:\]\(|src=\")(?!http)([^)\"#]*)#?([^)\"]*)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor
