"""Finding runs, and reading their files as people save them."""

import shlex
import shutil
import zipfile

import numpy as np
import pytest
from support import HEADER, TEMPERATURE, write_metrics

from cleanrl_style.errors import CommandError, NeedsUpgrade
from cleanrl_style.report.loading import load_results


def test_runs_are_found_at_any_depth_and_the_others_are_named(tmp_path, add_run, study):
    deep, linked, unfinished = add_run(seed=1), add_run(seed=2), add_run(seed=3, config={"finished": False})
    gameless, bare, foreign = (
        add_run(seed=4, episodes=[], total_timesteps=9_000),
        add_run(seed=5),
        tmp_path / "runs" / "other",
    )
    shutil.move(deep, tmp_path / "runs" / "a [1]" / "b" / "é")
    linked.symlink_to(linked.rename(tmp_path / "elsewhere"))
    for loop in unfinished, gameless:
        (loop / "all").symlink_to("..")
    (unfinished / "episodes.csv").unlink()
    (bare / "config.json").unlink()
    foreign.mkdir()
    (foreign / "config.json").write_text("{}")
    made, notes = study()
    assert [result.seed for result in made.results] == [1, 2]
    assert notes.splitlines() == [
        f"Left out, unfinished (--unfinished draws them): {unfinished}.",
        f"Left out, with no episode that ended: {gameless}.",
        f"Left out, without a config.json: {bare}.",
        f"Left out, not a run: {foreign}.",
    ]


def zipped(run, archive, inside=""):
    """Replace a run's folder with an archive."""
    with zipfile.ZipFile(archive, "a", zipfile.ZIP_DEFLATED) as packed:
        for path in run.iterdir():
            packed.write(path, inside + path.name)
    shutil.rmtree(run)
    return archive


def test_zipped_runs_give_the_same_tables(tmp_path, add_run, study):
    runs = [add_run(seed * seed, seed=seed) for seed in range(4)]
    for run in runs:
        write_metrics(run, TEMPERATURE, lambda step: (1, 2, step, 0.5))
        (run / "evaluation.csv").write_text(PLAYED)
        (run / "evaluation.json").write_text('{"epsilon": 0.001}')
    before = study()[0].tables
    one = zipped(runs[0], tmp_path / "runs/é 0.ZIP")
    for run in runs[1:3]:
        zipped(run, tmp_path / "runs/two.zip", f"sweep/{run.name}/")
    with zipfile.ZipFile(tmp_path / "runs/papers.zip", "w") as packed:
        packed.writestr("__MACOSX/._config.json", "")
    made, notes = study()
    assert not notes and all(made.tables[name].equals(table) for name, table in before.items() if name != "runs")
    assert made.tables["runs"].directory[:2].tolist() == [str(one), f"{tmp_path}/runs/two.zip/sweep/001"]
    assert [run.seed for run in load_results(one)[0]] == [0]


@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: data[:60] + bytes(20) + data[80:]])
def test_a_damaged_archive_is_named(tmp_path, add_run, study, damage):
    archive = zipped(add_run(), tmp_path / "runs/run.zip")
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(CommandError, match=r"run\.zip cannot be unzipped"):
        study()


@pytest.mark.parametrize("pack", [False, True])
def test_a_finished_run_without_its_episodes_is_named(tmp_path, add_run, study, pack):
    run = add_run()
    (run / "episodes.csv").unlink()
    run = zipped(run, tmp_path / "runs/run.zip") if pack else run
    with pytest.raises(CommandError, match=f"{run}/episodes.csv is missing"):
        study()


@pytest.mark.parametrize("config", [{"format_version": 1}, {"format_version": 2, "finished": False}])
@pytest.mark.parametrize("files", ["all", "config.json alone", "zipped"])
def test_an_earlier_format_gets_the_command_that_upgrades_the_whole_folder(tmp_path, add_run, config, files):
    add_run(seed=2)
    old = add_run(config=config)
    if files == "config.json alone":
        (old / "episodes.csv").unlink()
    if files == "zipped":
        zipped(old, tmp_path / "runs/001.zip")
    folder = (tmp_path / "runs").rename(tmp_path / "my runs")
    with pytest.raises(NeedsUpgrade, match="my runs/001") as error:
        load_results(folder)
    assert shlex.split(str(error.value).split(": ")[-1]) == ["python", "-m", "cleanrl_style.upgrade", str(folder)]


GAMES = HEADER + "460000,1.5,460000\n500000,4,40000\n"
PLAYED = "episodic_return,episodic_length\n3,100\n5,200\n"


@pytest.mark.parametrize(
    "content",
    [
        ("\ufeff" + GAMES + ",,\n").replace("\n", "\r\n").encode(),
        (HEADER + '"500000","4","40000"\n\n4.6E+05, 1.5, 460000').encode(),
        "episodic_length,note,episodic_return,global_step\n460000,,1.5,460000\n40000,café,4,500000\n".encode("cp1252"),
        ("sep=;\n" + GAMES.replace(",", ";").replace(".", ",")).encode(),
        GAMES.replace(",", "\t").encode("utf-16"),
        ("My run,,\n" + GAMES.title().replace("_", " ")).replace("\n", "\r").encode(),
    ],
)
def test_a_resaved_file_gives_the_same_score(add_run, study, content):
    (add_run(config={"games": 2, "total_return": 5.5}) / "episodes.csv").write_bytes(content)
    assert study()[0].results[0].score == 2.75


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("episodes.csv", "", "lacks global_step"),
        ("episodes.csv", HEADER + "500000,1,5,9\n", "more fields"),
        ("episodes.csv", HEADER + "100,1,5,9\n101,1,5,9\n", "more fields"),
        ("episodes.csv", HEADER + '500000,"1,5",9\n', "row 1 must be a plain number, and holds '1,5'"),
        ("episodes.csv", HEADER + "100,1,100\n500000,3", "episodic_length in data row 2"),
        ("episodes.csv", HEADER + "500000,inf,9\n", "holds 'inf'"),
        ("episodes.csv", GAMES + "#N/A,#N/A,#N/A\n", "holds '#N/A'"),
        ("episodes.csv", GAMES + "NaN,NaN,NaN\n", "holds 'NaN'"),
        ("episodes.csv", HEADER + "499.999,1,9\n", "499.999"),
        ("episodes.csv", HEADER + "500001,1,9\n", "from 1 to 500000"),
        ("episodes.csv", GAMES + "500000,4,40000\n", "repeated"),
        ("episodes.csv", HEADER + "500000,4,40000\n", "rows were lost"),
        ("episodes.csv", HEADER + "460000,1.5,460000\n", "rows were lost"),
        ("evaluation.csv", "score\n1\n", "lacks episodic_return"),
        ("evaluation.csv", PLAYED + "8,300\n", "a sum"),
        ("evaluation.csv", PLAYED + "Total,\n", "holds 'Total'"),
        ("config.json", '{"format_version"', "damaged"),
    ],
)
def test_a_damaged_file_gets_one_line_that_names_it(add_run, study, name, content, cause):
    path = add_run() / name
    path.write_text(content)
    with pytest.raises(CommandError, match=cause) as error:
        study()
    assert str(path) in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize("record, cause", [({"games": 3}, "3 were played"), ({"total_return": 6}, "not 6 as played")])
def test_a_lost_last_row_or_a_changed_return_shows_against_the_runs_totals(add_run, study, record, cause):
    (add_run(config=record) / "episodes.csv").write_text(GAMES)
    with pytest.raises(CommandError, match=cause):
        study()


def test_sorting_the_returns_alone_shows_and_sorting_whole_rows_does_no_harm(add_run, study):
    path = add_run(config={"games": 2, "total_return": 5.5, "step_weighted_return": 2_690_000}) / "episodes.csv"
    path.write_text(HEADER + "500000,4,40000\n460000,1.5,460000\n")
    assert study()[0].results[0].score == 2.75
    path.write_text(HEADER + "460000,4,460000\n500000,1.5,40000\n")
    with pytest.raises(CommandError, match=r"episodes\.csv was changed"):
        study()


@pytest.mark.parametrize("name", ["mine", "temperature/entropy_of_mine", "temperature/beta_p99", "Global Steps"])
def test_a_column_of_the_users_own_does_no_harm(add_run, study, name):
    path = add_run() / "metrics.csv"
    write_metrics(path.parent, TEMPERATURE, lambda step: (1, 2, step, 0.5))
    before, (header, *rows) = study()[0].tables, path.read_text().splitlines()
    own = [(0, 1), (7, "nan"), (8, "inf"), (9, "text"), (2_500, 3), (2_500, 5), (500_001, 9)]
    path.write_text("\n".join([f"{header},{name}", *rows, *(f"{step},,,,,{value}" for step, value in own)]))
    tables = study(metrics=(name,))[0].tables
    assert all(tables[table].equals(before[table]) for table in before)
    np.testing.assert_equal(list(tables.values())[-1][["global_step", "value"]].values, [[5_000, 4]])


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda lines: lines[:1], "from step 2000 to 500000"),
        (lambda lines: lines[:150], "to 500000"),
        (lambda lines: lines[:1] + lines[9:], "from step 2000 to"),
        (lambda lines: lines[:70] + lines[71:], "lost the rows"),
        (lambda lines: lines + lines[-1:], "repeated"),
        (lambda lines: [*lines[:-1], "500000,1,x,1,1"], "beta_p50"),
        (lambda lines: [*lines[:-1], "500000,1,1,1,"], "temperature/entropy"),
    ],
)
def test_metrics_may_be_thinned_evenly_and_in_no_other_way(add_run, study, damage, cause):
    path = add_run() / "metrics.csv"
    write_metrics(path.parent, TEMPERATURE, lambda _: (1, 2, 3, 1))
    assert len(study()[0].tables["beta"]) == 100
    path.write_text("\n".join(damage(path.read_text().splitlines())))
    with pytest.raises(CommandError, match=rf"metrics\.csv.*{cause}"):
        study()


def test_a_batch_with_no_beta_leaves_the_other_rows_as_they_are(add_run, study):
    def row(step):
        return (0.1, 1, 2, 3, 0.5) if step % 5_000 else (0.1, "", "", "", "")

    write_metrics(add_run(), ["losses/td_loss", *TEMPERATURE], row)
    assert study()[0].tables["beta"].beta_p50.tolist() == [2] * 100


@pytest.mark.parametrize("flags", [{"env_id": "Chess960"}, {"seed": "one"}, {"total_timesteps": 0}])
def test_a_config_with_impossible_flags_is_named(add_run, study, flags):
    directory = add_run(**flags)
    with pytest.raises(CommandError) as error:
        study()
    assert str(error.value).startswith(str(directory / "config.json"))
