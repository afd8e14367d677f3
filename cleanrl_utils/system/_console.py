"""Words for the user. A terminal, pipe or log file that fails is never worth a run, or another exit code."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any


def say(message: str) -> None:
    """Print a line without breaking the progress bar."""
    write = sys.modules["tqdm"].tqdm.write if "tqdm" in sys.modules else print  # only a terminal has a bar
    write(message)
    sys.stdout.flush()


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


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
