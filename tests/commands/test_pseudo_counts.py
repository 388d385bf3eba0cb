import json
import math
import re
import sys
from pathlib import Path

import matplotlib.image
import pytest
import torch
from support import ROOT, read_csv

import cts
import states_sql_atari
from cleanrl_style import pseudo_counts
from cleanrl_style.cli import run_command
from cleanrl_style.pixelcnn import PixelCNN

PAGE = ROOT / "docs" / "pseudo-counts.md"


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """Work in an empty directory, and put back the settings of torch that the commands change."""
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    torch.set_flush_denormal(False)


@pytest.fixture
def command(monkeypatch):
    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["pseudo_counts", "--steps", "4", *flags])
        run_command(pseudo_counts.main)

    return run


def contents(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_the_study_records_what_each_model_says_before_it_learns_a_frame(command, capsys):
    command("--steps", "8", "--env-id", "bank_heist", "--seed", "3", "--momentum", "0.5")
    rows = read_csv("pseudo_counts/counts.csv")
    frames = [frame for _, frame in pseudo_counts.play("BankHeist", 8, seed=3)]
    assert len(rows) == 2 * 2 * 8 and not torch.equal(frames[0], frames[7])
    torch.manual_seed(3)
    for name, model in ("cts", cts.CTS()), ("pixelcnn", PixelCNN(momentum=0.5)):
        model.update(torch.cat(frames[:7]))
        for state, frame in ("first", frames[0]), ("current", frames[7]):
            [row] = [row for row in rows if (row["model"], row["state"], row["step"]) == (name, state, "7")]
            for query in "pseudo_count", "prediction_gain", "log_prob":
                assert float(row[query]) == pytest.approx(getattr(model, query)(frame).item())

    summary, printed = read_csv("pseudo_counts/summary.csv"), capsys.readouterr().out
    assert len(summary) == 4 and all(f"{float(row['fluctuation']):.4f}" in printed for row in summary)
    assert all(f"`{','.join(table[0])}`" in PAGE.read_text("utf-8") for table in (rows, summary))
    assert matplotlib.image.imread("pseudo_counts/pseudo_counts.png").std() > 0


def test_play_goes_on_after_a_game_ends_and_follows_its_seed():
    games, frames = zip(*pseudo_counts.play("Breakout", 400, seed=1))
    assert len(games) == 400 and list(games) == sorted(games) and games[0] == 1 < games[-1]
    other = [frame for _, frame in pseudo_counts.play("Breakout", 20, seed=2)]
    assert not torch.equal(torch.cat(frames[:20]), torch.cat(other))


def as_rows(counts):
    return [{"model": "cts", "state": "first", "step": t, "pseudo_count": n} for t, n in enumerate(counts)]


def test_the_summary_of_known_counts():
    summary = pseudo_counts.summarise(as_rows([0, 1, 0, 3, 3]))  # 1 + n halves, grows fourfold and stays
    assert summary["fluctuation"] == pytest.approx((math.log(2) + math.log(4) + 0) / 3)
    assert (summary["median_count"], summary["share_at_limit"]) == (2, 0.5)


def test_each_panel_shows_its_own_data():
    keys = [("cts", "current"), ("pixelcnn", "current"), ("cts", "first"), ("pixelcnn", "first")]
    series = {key: as_rows([0, 0, i]) for i, key in enumerate(keys)}
    frame = torch.arange(4, dtype=torch.uint8).view(2, 2)
    picture, *plots = pseudo_counts.draw("Pong", frame, series).axes
    assert picture.images[0].get_array().tolist() == frame.tolist()
    shown = {ax.get_title()[:3]: [(line.get_label(), line.get_ydata()[-1]) for line in ax.lines[:-1]] for ax in plots}
    assert shown == {"(b)": [("CTS", 0)], "(c)": [("PixelCNN", 1)], "(d)": [("CTS", 2), ("PixelCNN", 3)]}


def test_a_directory_takes_the_same_study_again_and_no_other(command, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    command("--out-dir", "~/my results")
    before = contents("my results")
    command("--out-dir", "my results", "--env-id", "breakout")
    for flags in ("--seed", "2"), ("--env-id", "ALE/Breakout-v5"):
        with pytest.raises(SystemExit, match=r"--out-dir .* holds results of other flags"):
            command("--out-dir", "my results", *flags)
    assert contents("my results") == before


@pytest.mark.parametrize("name", ["summary.csv", "config.json"])
def test_other_files_are_not_overwritten(command, name):
    Path(name).write_bytes(b"\xff mine")
    with pytest.raises(SystemExit, match="--out-dir"):
        command("--out-dir", ".")
    assert contents(".") == {name: b"\xff mine"}


@pytest.mark.parametrize(
    "flags",
    [
        "--steps 2",
        "--seed -1",
        f"--seed {2**64}",
        "--momentum 1",
        "--momentum nan",
        "--env-id Brekout",
        "--out-dir a/b",
    ],
)
def test_bad_flags_get_one_line_that_names_them(command, flags):
    Path("a").touch()
    with pytest.raises(SystemExit, match=rf"^error: {flags.split()[0]} [^\n]+\Z"):
        command(*flags.split())
    assert contents(".") == {"a": b""}


def test_the_example_on_the_page_trains_with_the_pixelcnn():
    [example] = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    exec(example, {})
    config = json.loads(Path("runs/pixelcnn/config.json").read_text())
    assert config["finished"] and config["density"] == "PixelCNN(size=42, levels=8, momentum=0.9)"
    assert 0 < float(read_csv("runs/pixelcnn/metrics.csv")[-1]["temperature/pseudo_count"]) <= 4 * 32


def test_a_run_with_the_pixelcnn_resumes_exactly(monkeypatch, capsys):
    def train(run_dir):
        torch.manual_seed(0)
        density = PixelCNN(size=6)
        lengths = {"total_timesteps": 60, "learning_starts": 10, "checkpoint_frequency": 20, "max_episode_frames": 60}
        args = states_sql_atari.Args(run_dir=run_dir, batch_size=2, hidden_units=8, cuda=False, **lengths)
        states_sql_atari.train(args, density)
        return density.state_dict(), torch.load(f"{run_dir}/model.pt")

    def interrupt(*_):
        raise KeyboardInterrupt

    whole = train("whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(states_sql_atari.Run, "finish", interrupt)
        train("resumed")
    capsys.readouterr()
    torch.testing.assert_close(train("resumed"), whole, rtol=0, atol=0)
    assert re.search(r"from step [45]\d ", capsys.readouterr().out)
