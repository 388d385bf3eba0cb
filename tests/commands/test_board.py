"""The runs as TensorBoard's own server gives them to its page."""

import json
import shutil
import threading
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
from support import HEADER, contents, rows, stop_at, tiny

import rainbow_atari
from cleanrl_style import board
from cleanrl_style.errors import CommandError


@pytest.fixture
def server(tmp_path):
    (tmp_path / "runs").mkdir()
    made = board.make_server(tmp_path / "runs", port=0)
    thread = threading.Thread(target=made.serve_forever, kwargs={"poll_interval": 0.01})
    thread.start()
    yield made
    made.shutdown()
    thread.join()


def get(server, path, **query):
    with build_opener(ProxyHandler({})).open(f"{server.get_url()}data/{path}?{urlencode(query)}") as reply:
        return json.load(reply)


def curve(server, run, tag):
    return [(step, value) for _, step, value in get(server, "plugin/scalars/scalars", run=run, tag=tag)]


def test_a_live_run_has_cleanrls_tags_and_each_step_once_after_a_resume(tmp_path, server):
    def logged():
        return [(row["global_step"], row["episodic_return"]) for row in rows(run / "episodes.csv")]

    assert get(server, "runs") == []
    run = tmp_path / "runs/a/seed_1"
    args = tiny(rainbow_atari, run, env_id="Assault", total_timesteps=300, checkpoint_frequency=100)
    stop_at(rainbow_atari, args, 190)
    before = curve(server, "a/seed_1", "charts/episodic_return")
    assert before == logged()
    stop_at(rainbow_atari, args, 130)  # back at the checkpoint
    assert curve(server, "a/seed_1", "charts/episodic_return") == logged() != before
    rainbow_atari.train(args)
    files = contents(run)
    assert curve(server, "a/seed_1", "charts/episodic_return") == logged()
    assert [step for step, _ in curve(server, "a/seed_1", "losses/td_loss")] == [100, 200, 300]
    tags = get(server, "plugin/timeseries/tags")["scalars"]["runTagInfo"]["a/seed_1"]
    assert {"charts/episodic_length", "charts/SPS", "losses/q_values"} <= set(tags) and contents(run) == files


def test_odd_files_hide_no_other_curve(tmp_path, add_run, server, capsys):
    own, broken, zipped = (add_run(score) for score in (1.0, 2.0, 3.0))
    (own / "metrics.csv").write_text("global_step,loss,My Own\n100,1,\n100,,7\n200,2,text\n300,inf,8\n400,3")
    (broken / "metrics.csv").write_text("global_step,loss\n1,2,3,4\n")
    shutil.make_archive(zipped, "zip", zipped)
    (zipped / "episodes.csv").write_text(HEADER)
    assert curve(server, "000", "loss") == [(100, 1), (200, 2)] and curve(server, "000", "My Own") == [
        (100, 7),
        (300, 8),
    ]
    assert [curve(server, run, "charts/episodic_return") for run in ("001", "002.zip")] == [
        [(500_000, 2)],
        [(500_000, 3)],
    ]
    assert get(server, "plugin/scalars/tags")["002"] == {}
    assert capsys.readouterr().err.count("001/metrics.csv") == 1
    (tmp_path / "runs/half copied.zip").write_bytes(b"PK")
    assert get(server, "runs") == ["000", "001", "002", "002.zip", "half copied.zip"]
    assert get(server, "plugin/scalars/tags")["half copied.zip"] == {}


def test_a_long_curve_is_thinned_and_keeps_its_ends(add_run, server):
    add_run(episodes=[(step, -step) for step in range(1, 3_001)])
    found = curve(server, "000", "charts/episodic_return")
    assert len(set(found)) == 1_000 and found == sorted(found) and (found[0], found[-1]) == ((1, -1), (3_000, -3_000))


def test_it_listens_on_localhost_and_names_a_bad_folder_or_port(tmp_path, server):
    assert server.socket.getsockname()[0] in ("127.0.0.1", "::1")
    for folder, port, cause in (
        ("nowhere", 0, "not a folder"),
        ("runs", server.server_port, "in use"),
        ("runs", -1, "--port"),
    ):
        with pytest.raises(CommandError, match=cause):
            board.make_server(tmp_path / folder, port)
