"""Show a folder of runs in TensorBoard, live ones too. It needs the `board` extra.

    python -m cleanrl_style.board runs    # and open http://localhost:6006

TensorBoard gets the CSV files as they are at each refresh. So nothing is written, and a resumed run has each step once.
"""

import logging
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tyro

from cleanrl_style.cli import run_command
from cleanrl_style.errors import CommandError, require
from cleanrl_style.report.csv_files import column_name, finite_numbers, parse_csv
from cleanrl_style.report.finding import Place, find_runs

try:
    from tensorboard import program
    from tensorboard.backend.application import TensorBoardWSGIApp
    from tensorboard.data import provider
    from tensorboard.plugins.core.core_plugin import CorePluginLoader
    from tensorboard.plugins.metrics.metrics_plugin import MetricsPlugin
    from tensorboard.plugins.scalar.scalars_plugin import ScalarsPlugin
except ImportError as error:
    raise SystemExit(f'error: {error}. In the repository, run: pip install ".[board]"') from error

LOGS = {"episodes.csv": "charts/", "metrics.csv": ""}  # with what makes their columns CleanRL's tags
Curves = dict[str, pd.Series]  # by tag, and then by step


@lru_cache(4096)
def read_log(place: Place, name: str, _version: tuple[int, int]) -> Curves:
    """A file is read again once it has changed. One that cannot be read hides no other."""
    try:
        with place.opened() as folder:
            if not (folder / name).exists() or b"\n" not in (folder / name).read_bytes():
                return {}  # the run has not logged yet
            table = finite_numbers(parse_csv(folder / name, "global_step", growing=True))
    except CommandError as error:
        print(f"warning: {error}", file=sys.stderr)
        return {}
    steps = next(column for column in table if column_name(column) == "global_step")
    by_step = table.groupby(steps).last()  # the script's row and the user's own may share a step
    return {LOGS[name] + tag: curve.dropna() for tag, curve in by_step.items() if curve.notna().any()}


def read_curves(place: Place) -> Curves:
    curves: Curves = {}
    for name in LOGS:
        if (file := place.path / name if place.inside is None else place.path).exists():
            curves |= read_log(place, name, (file.stat().st_mtime_ns, file.stat().st_size))
    return curves


def points(curve: pd.Series, most: int) -> list[provider.ScalarDatum]:
    """Evenly thinned, with the last one kept. The files hold no clock time."""
    kept = curve.iloc[np.linspace(-1, -len(curve), min(most, len(curve))).round().astype(int)[::-1]]
    return [provider.ScalarDatum(step=int(step), wall_time=0.0, value=value) for step, value in kept.items()]


class CsvRuns(provider.DataProvider):
    """What TensorBoard asks of its source of data. The runs have scalars alone."""

    def __init__(self, runs_dir: Path) -> None:
        self.runs_dir = runs_dir

    def places(self) -> dict[str, Place]:
        return {Path(str(place)).relative_to(self.runs_dir).as_posix(): place for place in find_runs(self.runs_dir)}

    def each_curve(self, give: Any, wanted: provider.RunTagFilter | None) -> dict[str, dict[str, Any]]:
        runs, tags = (wanted.runs, wanted.tags) if wanted else (None, None)
        return {
            run: {tag: give(curve) for tag, curve in read_curves(place).items() if tags is None or tag in tags}
            for run, place in self.places().items()
            if runs is None or run in runs
        }

    def list_plugins(self, ctx: Any = None, **_: Any) -> list[str]:
        return ["scalars"]

    def list_runs(self, ctx: Any = None, **_: Any) -> list[provider.Run]:
        return [provider.Run(run_id=run, run_name=run, start_time=None) for run in self.places()]

    def list_scalars(self, ctx: Any = None, *, run_tag_filter: Any = None, **_: Any) -> dict:
        def described(curve: pd.Series) -> provider.ScalarTimeSeries:
            blank = {"max_wall_time": 0.0, "plugin_content": b"", "description": "", "display_name": ""}
            return provider.ScalarTimeSeries(max_step=int(curve.index[-1]), **blank)

        return self.each_curve(described, run_tag_filter)

    def read_scalars(self, ctx: Any = None, *, downsample: int, run_tag_filter: Any = None, **_: Any) -> dict:
        return self.each_curve(lambda curve: points(curve, downsample), run_tag_filter)

    def read_last_scalars(self, ctx: Any = None, *, run_tag_filter: Any = None, **_: Any) -> dict:
        return self.each_curve(lambda curve: points(curve, 1)[0], run_tag_filter)


def make_server(runs_dir: Path, port: int) -> program.WerkzeugServer:
    require(0 <= port < 2**16, "--port must be from 0 to 65535")
    find_runs(runs_dir)  # a wrong name is refused now. An empty folder may soon have runs
    board = program.TensorBoard(plugins=[CorePluginLoader(), MetricsPlugin, ScalarsPlugin])
    board.configure(logdir=str(runs_dir), host="localhost", port=port)
    app = TensorBoardWSGIApp(board.flags, board.plugin_loaders, CsvRuns(runs_dir), board.assets_zip_provider)
    try:
        return program.WerkzeugServer(app, board.flags)
    except program.TensorBoardServerException as error:
        raise CommandError(f"--port {port}: {error.msg}") from error


def main(runs_dir: Path, /, port: int = 6006) -> None:
    """Show the runs in RUNS_DIR in TensorBoard, to this machine alone.

    Args:
        runs_dir: the folder that holds the runs, at any depth, zipped or not
        port: the port on localhost; 0 takes any free one
    """
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # its page asks for plugins that we have no use for
    server = make_server(runs_dir.expanduser().absolute(), port)
    print(f"TensorBoard is at {server.get_url()}. Ctrl-C stops it.", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    run_command(lambda: tyro.cli(main))
