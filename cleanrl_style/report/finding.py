"""The runs in a folder, zipped ones too."""

import os
import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, cast

from cleanrl_style.errors import CommandError, require

RUN_FILES = {"config.json", "episodes.csv"}


class Place(NamedTuple):
    """Where a run is."""

    path: Path  # its folder, or its archive
    inside: str | None = None  # its folder in the archive

    def __str__(self) -> str:
        return str(self.path / (self.inside or ""))

    @contextmanager
    def opened(self) -> Iterator[Path]:
        """The run's folder. That of a zipped run is a zipfile.Path, which is read as a Path is."""
        if self.inside is None:
            yield self.path
        else:
            with opened_archive(self.path) as archive:
                yield cast(Path, zipfile.Path(archive, posixpath.join(self.inside, "")))


@contextmanager
def opened_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            require(not any(file.flag_bits & 1 for file in archive.infolist()), f"{path} has a password")
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise CommandError(f"{path} cannot be unzipped: {error}") from error


def is_zip(name: str) -> bool:
    return name.lower().endswith(".zip") and not name.startswith(".")


def runs_in_archive(path: Path) -> list[Place]:
    try:
        with opened_archive(path) as archive:
            folders = {folder for folder, name in map(posixpath.split, archive.namelist()) if name in RUN_FILES}
    except CommandError:
        folders = {""}  # it may be a run, and opening it names the fault
    return [Place(path, folder) for folder in sorted(folders) if "/." not in f"/{folder}"]


def find_runs(runs_dir: Path) -> list[Place]:
    """At any depth. Links are followed, to each folder once, and hidden folders are skipped."""
    if runs_dir.is_file() and is_zip(runs_dir.name):
        return runs_in_archive(runs_dir)
    require(runs_dir.is_dir(), f"{runs_dir} is not a folder")
    found, seen = [], set()
    for folder, inner, names in os.walk(runs_dir, followlinks=True):
        if os.path.realpath(folder) in seen:
            inner.clear()
            continue
        seen.add(os.path.realpath(folder))
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        if RUN_FILES & set(names):
            found.append(Place(Path(folder)))
        for name in sorted(filter(is_zip, names)):
            found += runs_in_archive(Path(folder, name))
    return found
