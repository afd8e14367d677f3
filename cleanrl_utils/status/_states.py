"""Whether a run is queued, running, stopped, failed or finished. Locks tell the living from the dead."""

import functools
import sys
from pathlib import Path

from cleanrl_utils.errors import RunError
from cleanrl_utils.storage import _layout, _records, _sweep_logs, _sweeps
from cleanrl_utils.system import files

STATES = ("queued", "running", "stopped", "failed", "finished")


class Judge:
    """Asks each sweep, and Slurm, once."""

    def __init__(self) -> None:
        self._local_queue = functools.cache(_sweep_logs.local_queue)

    @functools.cached_property
    def _slurm_queue(self) -> dict[str, str] | None:
        try:
            return _sweep_logs.slurm_queue("--name=onefile-rl", timeout=10)
        except RunError as error:
            print(f"warning: {error}. Slurm's jobs are judged by their files alone.", file=sys.stderr)
            return None

    def state(self, place: _sweeps.Place) -> tuple[str, str]:
        """The state, and what else there is to say."""
        log, lock = place.log, place.path / _layout.LOCK
        if (log and files._is_locked(log)) or files._is_locked(lock):
            return "running", ""
        job = _sweep_logs.slurm_id(log) if log else None
        if job and (found := (self._slurm_queue or {}).get(job)):
            return "running" if found in ("RUNNING", "COMPLETING") else "queued", f"Slurm job {job}"
        code = _sweep_logs.exit_code(log) if log else None
        if place.sweep and code is None and place.name in self._local_queue(place.sweep / _sweeps.LOGS):
            return "queued", ""
        if log and (not log.exists() or _started_since(place.path, log)):
            log = None
        if _records.read_summary(place.path):
            if log and code and (cause := _sweep_logs.failure(log)):  # as when an upload or an extension failed
                return "failed", f"it has a result, but its last start failed: {cause}; log: {log}"
            return "finished", ""
        if log:
            cause = _sweep_logs.failure(log)
            return ("failed", f"{cause}; log: {log}") if cause else ("stopped", "")
        if (place.path / _layout.CONFIG).exists():
            return _own_account(lock)
        if job and self._slurm_queue is not None:
            return "failed", f"Slurm job {job} left the queue without starting it; see sacct --jobs {job}"
        return "queued", f"Slurm job {job}" if job else "no sweep is running; give its command again"


def _started_since(folder: Path, log: Path) -> bool:
    """Whether the run was resumed by hand, which makes the sweep's log an old one. Each start opens an event file."""
    seconds = [int(path.name.split(".")[3]) for path in _layout.event_files(folder)]
    noted = max(path.stat().st_mtime for path in (log, log.with_suffix(".exit")) if path.exists())
    return max(seconds, default=0) > noted + 2


def _own_account(lock: Path) -> tuple[str, str]:
    """Of a run that has no log. It notes in its lock file that it is running, and then how it ended."""
    state, _, cause = (lock.read_text(encoding="utf-8", errors="replace") if lock.exists() else "").partition(": ")
    if state == "running":
        return "failed", _sweep_logs.NO_WORD
    if state == "failed":
        return "failed", f"{cause}; it has no log, since no sweep started it"
    return "stopped", "" if state == "stopped" else "or failed: it left no note of how it ended"
