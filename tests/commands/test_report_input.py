"""Finding runs, and reading their files as people save them."""

import shutil

import pytest
from support import BETA_HEADER, ENTROPY_HEADER, HEADER

from cleanrl_style.runs import RunError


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
