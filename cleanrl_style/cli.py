"""What the commands share on the command line."""

import io
import signal
import sys
from collections.abc import Callable

from cleanrl_style.errors import CommandError


def split_flags(argv: list[str]) -> tuple[list[str], list[str]]:
    """A command's own flags, and those after `--`, which are for the scripts."""
    cut = argv.index("--") if "--" in argv else len(argv)
    return argv[:cut], argv[cut + 1 :]


def run_command(main: Callable[[], None]) -> None:
    """Run `main`, showing a fault that the user can mend as one line. SIGTERM stops it as Ctrl-C does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a pipe on Windows has no Greek letters
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the runs that it started would go on
    try:
        main()
    except (CommandError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(word in str(error) for word in ("alloc", "CUDA")):
            raise  # a fault in the code, which needs its traceback
        sys.exit(f"error: {str(error) or 'out of memory'}".splitlines()[0])
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        signal.signal(signal.SIGTERM, handler)
