"""A sweep's folder: its manifest, what it notes about each run, and finding runs in it or anywhere else."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cleanrl_utils.errors import RunError, UsageError, require
from cleanrl_utils.storage import layout
from cleanrl_utils.system import files, signals

MANIFEST = "sweep.json"
LOGS = "logs"
STOPPED_CODES = frozenset(code for number in signals.STOP_SIGNALS for code in (128 + number, -number))
NO_WORD = "it ended without a word, as when it is killed or its machine goes down"
_ERROR = re.compile(r"(?:\[rank\d+\]: )?(error: .*|[\w.]*(?:Error|Exception)\b.*)")


class Place(NamedTuple):
    """Where a run is, or will be."""

    path: Path
    sweep: Path | None = None
    name: str = ""  # in that sweep
    variant: Mapping[str, str] = {}  # its values of the grid's flags

    @property
    def log(self) -> Path | None:
        return self.sweep / LOGS / f"{self.name}.log" if self.sweep else None


def read_manifest(out: Path) -> dict[str, Any]:
    path = out / MANIFEST
    manifest: dict[str, Any] = {"runs": {}, "code": {}} | (files.read_json(path) if path.exists() else {})
    runs = manifest["runs"]
    layout.require_readable(path, manifest.get("format_version", 1), 1)
    require(
        isinstance(runs, dict) and all(isinstance(part, dict) for part in (manifest["code"], *runs.values())),
        f"{path} is damaged (it lists no runs); it was left untouched",
    )
    return manifest


def survey(folders: Sequence[Path]) -> tuple[list[Place], list[str]]:
    """Each run that is under `folders` or is planned there, in the order of planning, and any sweep's fault."""
    for folder in folders:
        require(folder.is_dir(), f"{folder} is not a folder")
    places: dict[Path, Place] = {}
    faults: list[str] = []
    for top in folders:
        found, real_top = list(_walk(top, set())), top.resolve()
        above = [parent for parent in real_top.parents[:2] if (parent / MANIFEST).is_file()]  # of a variant or a run
        above = [parent if top.is_absolute() else Path(os.path.relpath(parent)) for parent in above]
        for sweep in above + [folder for folder, names in found if MANIFEST in names]:
            try:
                for name, run in read_manifest(sweep)["runs"].items():
                    real = (sweep / name).resolve()
                    if sweep not in above or real.is_relative_to(real_top):
                        places.setdefault(real, Place(sweep / name, sweep, name, run.get("variant", {})))
            except UsageError as error:
                faults.append(str(error))
        for folder, names in found:
            if layout.CONFIG in names:
                places.setdefault(folder.resolve(), Place(folder))
    require(places or faults, f"there are no runs under {', '.join(map(str, folders))}")
    return list(places.values()), faults


def _walk(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, list[str]]]:
    """Each folder and its files. Links are followed, and a run's outdated results are passed over."""
    if folder.resolve() not in seen:
        seen.add(folder.resolve())
        for _, inner, names in os.walk(folder):
            yield folder, names
            for name in sorted(inner):
                if layout.CONFIG not in names or name not in (layout.CHECKPOINT, layout.EARLIER):
                    yield from _walk(folder / name, seen)
            break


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
        hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
        return f"killed by signal {-code} ({signal.strsignal(-code)}){hint}"
    if errors or code is None:
        return errors[-1] if errors else NO_WORD
    ending = f"exit code {code}" if code else "exit code 0 and no result"
    return f"{ending} after: {lines[-1]}" if lines else ending


@contextlib.contextmanager
def queued(logs: Path, names: Iterable[str]) -> Iterator[None]:
    """List the runs that this process means to start. The list counts while it is locked, so a kill voids it."""
    path = logs / f"{socket.gethostname()}-{os.getpid()}.queue"
    try:
        with path.open("w", encoding="utf-8") as file:
            with contextlib.suppress(OSError):
                files.lock(file)
            print(*names, sep="\n", file=file, flush=True)
            yield
    finally:
        path.unlink(missing_ok=True)


def local_queue(logs: Path) -> set[str]:
    names: set[str] = set()
    for path in filter(files.is_locked, logs.glob("*.queue")):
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
