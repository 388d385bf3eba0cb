"""Write RGB pictures as a video."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from cleanrl_style.errors import require

CLIP_SECONDS = 30
CODECS = {".webm": "VP80", ".mp4": "vp09"}  # OpenCV's wheels have no H.264, and browsers do not play its mp4v
FASTEST_GIF = 50  # pictures a second; browsers slow a faster one down to 10


def write_video(pictures: Iterable[np.ndarray], path: Path, rate: float) -> None:
    """Show `rate` pictures a second. The file appears once it is whole. A GIF takes only the first CLIP_SECONDS."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        draft = Path(folder, f"draft{path.suffix.lower()}").absolute()
        write = write_gif if draft.suffix == ".gif" else write_film
        write(iter(pictures), draft, rate)
        draft.replace(path)


def write_gif(pictures: Iterator[np.ndarray], path: Path, rate: float) -> None:
    length, stride = math.ceil(CLIP_SECONDS * rate), math.ceil(rate / FASTEST_GIF)
    starts = 10 * np.round(100 * np.arange(0, length + stride, stride) / rate)  # in ms, as a GIF counts in 10
    images = map(Image.fromarray, islice(pictures, 0, length, stride))
    next(images).save(path, save_all=True, append_images=images, duration=np.diff(starts).tolist(), loop=0)


def write_film(pictures: Iterator[np.ndarray], path: Path, rate: float) -> None:
    first = next(pictures)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*CODECS[path.suffix]), rate, first.shape[1::-1])
    require(writer.isOpened(), f"this build of OpenCV cannot write a {path.suffix} file")
    try:
        for picture in chain([first], pictures):
            writer.write(cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))
    finally:
        writer.release()
