"""A command's words and its ending. It imports no torch, so that `status` is quick.

A terminal, pipe or log file that fails is never worth a run, or another exit code.
"""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from cleanrl_utils.errors import RunError, Stopped, UsageError


def say(message: str) -> None:
    """Print a line without breaking the progress bar."""
    write = sys.modules["tqdm"].tqdm.write if "tqdm" in sys.modules else print  # only a terminal has a bar
    write(message)
    sys.stdout.flush()


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def is_out_of_memory(error: BaseException) -> bool:
    words = "out of memory|can't allocate memory|ALLOC_FAILED|ALLOCATION_FAILED"  # torch's, cuBLAS's and cuDNN's
    return isinstance(error, MemoryError) or bool(re.search(words, str(error)))


class _Forgiving:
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
    """Inside, output that cannot be written is dropped. That covers a script's own `print`."""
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
    """For the tools that take lists or positional arguments. Errors are one line; `--a_b` means `--a-b`."""

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        words = []
        for word in sys.argv[1:] if argv is None else argv:
            name, equals, value = word.partition("=")
            words.append(name.replace("_", "-") + equals + value if word.startswith("--") else word)
        return self.parse_args(words)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see --help")


def path(text: str) -> Path:
    """A shell leaves `~` as it is inside quotes, and after `=`."""
    return Path(os.path.expanduser(text))
