"""A command's arguments, output and exit code. This module imports no torch, so that `status` starts quickly."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tqdm import tqdm

from cleanrl_utils.errors import RunError, Stopped, UsageError


def say(message: str) -> None:
    """Print a line without breaking the progress bar."""
    tqdm.write(message, nolock=True)
    sys.stdout.flush()


def readable(*returns: float, between: str = " +/- ") -> str:
    """Returns with two decimals, or with two significant digits if all are so small that they would read as 0.00."""
    style = ".2g" if 0 < max(map(abs, returns)) < 0.01 else ".2f"
    return between.join(format(one, style) for one in returns)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def is_out_of_memory(error: BaseException) -> bool:
    words = "out of memory|can't allocate memory|ALLOC_FAILED|ALLOCATION_FAILED"  # torch's, cuBLAS's and cuDNN's
    return isinstance(error, MemoryError) or bool(re.search(words, str(error)))


class _Forgiving:
    """A text stream that drops what it cannot write: a closed terminal or a full disk must not end a run."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            encoding = getattr(self._stream, "encoding", None) or "utf-8"
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:  # drop what is waiting, which would fail again at exit; a full disk may have room later
            descriptor = self._stream.fileno()
            kept = os.dup(descriptor)
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)
                self._stream.flush()
            os.dup2(kept, descriptor)
            os.close(kept)


@contextlib.contextmanager
def forgiving() -> Iterator[None]:
    """Inside, output that cannot be written is dropped. That includes a script's own `print`."""
    with open(os.devnull, "w") as nowhere:
        out, err = (_Forgiving(stream or nowhere) for stream in (sys.stdout, sys.stderr))
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                yield
            finally:
                out.flush()
                err.flush()


def run(command: Callable[[], object]) -> None:
    """Call `command`, and report its expected failures without a traceback."""
    with forgiving():
        try:
            command()
        except (UsageError, RunError) as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2 if isinstance(error, UsageError) else 1)
        except Stopped as stop:
            sys.exit(stop.exit_code)
        except KeyboardInterrupt:
            sys.exit(130)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            cause = first_line(error).partition(". GPU ")[0]  # torch goes on for a paragraph
            print(f"error: out of memory ({cause})", *getattr(error, "__notes__", ()), sep="; ", file=sys.stderr)
            sys.exit(1)


class Parser(argparse.ArgumentParser):
    """For the commands that take lists or positional arguments. Errors are one line, and `--a_b` means `--a-b`."""

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        words = sys.argv[1:] if argv is None else argv
        return self.parse_args([re.sub("^--[^=]*", lambda name: name[0].replace("_", "-"), word) for word in words])

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see --help")


def path(text: str) -> Path:
    """Expand `~`, which a shell leaves as it is inside quotes and after `=`."""
    return Path(os.path.expanduser(text))
