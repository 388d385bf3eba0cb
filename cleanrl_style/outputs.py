"""A command's output folder, in which it replaces only what it wrote itself."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cleanrl_style.errors import CommandError
from cleanrl_style.files import checksum


@contextmanager
def output_folder(out_dir: Path, command: str) -> Iterator[Path]:
    """Gives an empty folder, whose files then replace the command's own unedited ones in `out_dir`."""
    record = out_dir / f".{command}.json"
    try:
        out_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=out_dir) as name:
            yield Path(name)
            earlier: dict[str, int] = {}
            with suppress(FileNotFoundError, ValueError):
                earlier = json.loads(record.read_bytes())
            ours = [path for path in out_dir.iterdir() if path.name in earlier and checksum(path) == earlier[path.name]]
            new = {out_dir / path.name: path for path in sorted(Path(name).iterdir())}
            for path in new:
                if path.exists() and path not in ours and checksum(path) != checksum(new[path]):
                    raise CommandError(
                        f"{path} was edited, or is not from `{command}`. Move it, or choose another --out-dir"
                    )
            for path in ours:
                path.unlink()
            record.write_text(json.dumps({path.name: checksum(draft) for path, draft in new.items()}))
            for path, draft in new.items():
                draft.replace(path)
    except OSError as error:
        raise CommandError(f"cannot write to --out-dir {out_dir}: {error.strerror}") from error
