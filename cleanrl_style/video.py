"""Write RGB pictures as a video."""

import tempfile
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from cleanrl_style.errors import CommandError

STEPS_PER_SECOND = 15
CLIP_STEPS = 30 * STEPS_PER_SECOND
CODECS = {".webm": "VP80", ".mp4": "vp09"}  # OpenCV's wheels have no H.264, and browsers do not play its mp4v


def write_video(pictures: Iterable[np.ndarray], path: Path) -> None:
    """The file appears once it is whole. A GIF takes only the first CLIP_STEPS pictures."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        draft, rest = Path(folder, f"draft{path.suffix.lower()}").absolute(), iter(pictures)
        first = next(rest)
        if draft.suffix == ".gif":
            others = [Image.fromarray(picture) for picture in islice(rest, CLIP_STEPS - 1)]
            Image.fromarray(first).save(draft, save_all=True, append_images=others, duration=70, loop=0)  # in 10 ms
        else:
            codec = cv2.VideoWriter.fourcc(*CODECS[draft.suffix])
            writer = cv2.VideoWriter(str(draft), codec, STEPS_PER_SECOND, first.shape[1::-1])
            if not writer.isOpened():
                raise CommandError(f"this build of OpenCV cannot write {path}")
            try:
                for picture in chain([first], rest):
                    writer.write(cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))
            finally:
                writer.release()
        draft.replace(path)
