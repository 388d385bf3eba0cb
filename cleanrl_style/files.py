"""Reading and writing a run's files. A write is whole or not at all, and a read runs no code."""

import gzip
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from cleanrl_style.errors import CommandError, is_out_of_memory, require


def checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file, which takes the place of `path` once all of it is on the disk."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file)
        draft.replace(path)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(path, error) from error


def read_tensors(path: Path) -> Any:
    """What `torch.save` wrote, gzipped if the name says so."""
    try:
        source = io.BytesIO(gzip.decompress(path.read_bytes())) if path.suffix == ".gz" else path.open("rb")
        with source:  # opened once, as a live run may replace the file
            require(zipfile.ZipFile(source).testzip() is None, "a checksum differs")  # torch.load ignores them
            source.seek(0)
            return torch.load(source, map_location="cpu", weights_only=True)
    except Exception as error:  # damage can surface as almost any exception
        if is_out_of_memory(error):
            raise
        raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> CommandError:
    cause = getattr(error, "strerror", None) or type(error).__name__
    return CommandError(f"{path} is missing or damaged ({cause}). Nothing was changed")
