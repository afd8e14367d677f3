"""What a sweep notes about each run, in and beside its log."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from cleanrl_utils.errors import RunError
from cleanrl_utils.system import files, signals

STOPPED_CODES = frozenset(code for number in signals.STOP_SIGNALS for code in (128 + number, -number))
NO_WORD = "it ended without a word, as when it is killed or its machine goes down"
_ERROR = re.compile(r"(?:\[rank\d+\]: )?(error: .*|[\w.]*(?:Error|Exception)\b.*)")


def note_exit(log: Path, code: int | None) -> None:
    """None takes the note back, for a run that is to start again."""
    with contextlib.suppress(OSError):  # a full disk may be why the run ended
        if code is None:
            log.with_suffix(".exit").unlink()
        else:
            log.with_suffix(".exit").write_text(str(code))


def exit_code(log: Path) -> int | None:
    try:
        return int(log.with_suffix(".exit").read_text())
    except (OSError, ValueError):
        return None


def last_lines(log: Path) -> list[str]:
    """The end of what the latest start printed, after its command."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 16_384))
            text = file.read().decode(errors="replace")
    except OSError:
        return []
    latest = re.split(r"^\$ .* --run-dir .*\n", text, flags=re.MULTILINE)[-1]
    return [line for line in latest.splitlines() if line.strip()]


def failure(log: Path) -> str | None:
    """Why a run that is over has no result. None if it was asked to stop."""
    code, lines = exit_code(log), last_lines(log)
    if code in STOPPED_CODES or any(re.match(r"Stopped\b.* checkpoint", line) for line in lines):
        return None
    errors = [match[1] for line in lines if (match := _ERROR.match(line)) and "ChildFailedError" not in line]
    if code is not None and code < 0:
        hint = ", as when memory runs out" * (code == -signal.SIGKILL)
        return f"killed by signal {-code} ({signal.strsignal(-code)}){hint}"
    if errors or code is None:
        return errors[-1] if errors else NO_WORD
    return f"exit code {code}" + " and no result" * (code == 0) + "".join(f" after: {line}" for line in lines[-1:])


@contextlib.contextmanager
def queued(logs: Path, names: Iterable[str]) -> Iterator[None]:
    """List the runs that this process means to start. The list counts while it is locked, so a kill voids it."""
    path = logs / f"{socket.gethostname()}-{os.getpid()}.queue"
    try:
        with path.open("w", encoding="utf-8") as file:
            with contextlib.suppress(OSError):
                files._lock(file)
            print(*names, sep="\n", file=file, flush=True)
            yield
    finally:
        path.unlink(missing_ok=True)


def local_queue(logs: Path) -> set[str]:
    names: set[str] = set()
    for path in filter(files._is_locked, logs.glob("*.queue")):
        with contextlib.suppress(OSError):
            names.update(path.read_text(encoding="utf-8").splitlines())
    return names


def note_slurm_id(log: Path, job_id: str) -> None:
    log.with_suffix(".job").write_text(job_id)


def slurm_id(log: Path) -> str | None:
    path = log.with_suffix(".job")
    return path.read_text() if path.exists() else None


def slurm_queue(*options: str, timeout: float | None = None) -> dict[str, str]:
    """The state of each job that Slurm still has, by id."""
    command = ["squeue", *options, "--array", "--noheader", "--format=%i %T"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"squeue failed: {error}") from None
    if result.returncode:
        raise RunError(f"squeue failed: {result.stderr.strip()}")
    return {job: state for job, _, state in (line.strip().partition(" ") for line in result.stdout.splitlines())}
