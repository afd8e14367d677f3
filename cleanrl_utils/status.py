"""Print a line for each run: its state, step, recent return, speed and time left. Nothing is changed."""

import functools
import itertools
import statistics
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from cleanrl_utils.errors import RunError
from cleanrl_utils.storage import csv_logs, event_logs, layout, sweeps
from cleanrl_utils.system import console, files

_HEADER = ["run", "state", "step", "of", "return", "steps/s", "left", ""]
_STATES = ("queued", "running", "stopped", "failed", "finished")
_RECENT_EPISODES = 100
_RECENT_SPEEDS = 5


class _Judge:
    """Locks tell the living from the dead. It asks each sweep, and Slurm, once."""

    def __init__(self) -> None:
        self._local_queue = functools.cache(sweeps.local_queue)

    @functools.cached_property
    def _slurm_queue(self) -> dict[str, str] | None:
        try:
            return sweeps.slurm_queue("--name=onefile-rl", timeout=10)
        except RunError as error:
            print(f"warning: {error}. Slurm's jobs are judged by their files alone.", file=sys.stderr)
            return None

    def state(self, place: sweeps.Place) -> tuple[str, str]:
        """The state, and what else there is to say."""
        log, lock = place.log, place.path / layout.LOCK
        if (log and files.is_locked(log)) or files.is_locked(lock):
            return "running", ""
        job = sweeps.slurm_id(log) if log else None
        if job and (found := (self._slurm_queue or {}).get(job)):
            return "running" if found in ("RUNNING", "COMPLETING") else "queued", f"Slurm job {job}"
        code = sweeps.exit_code(log) if log else None
        if place.sweep and code is None and place.name in self._local_queue(place.sweep / sweeps.LOGS):
            return "queued", ""
        if log and (not log.exists() or _started_since(place.path, log)):
            log = None
        if layout.read_summary(place.path):
            if log and code and (cause := sweeps.failure(log)):  # as when an upload or an extension failed
                return "failed", f"it has a result, but its last start failed: {cause}; log: {log}"
            return "finished", ""
        if log:
            cause = sweeps.failure(log)
            return ("failed", f"{cause}; log: {log}") if cause else ("stopped", "")
        if (place.path / layout.CONFIG).exists():
            return _own_account(lock)
        if job and self._slurm_queue is not None:
            return "failed", f"Slurm job {job} left the queue without starting it; see sacct --jobs {job}"
        return "queued", f"Slurm job {job}" if job else "no sweep is running; give its command again"


def _started_since(folder: Path, log: Path) -> bool:
    """Whether the run was resumed by hand, which makes the sweep's log an old one."""
    noted = max(path.stat().st_mtime for path in (log, log.with_suffix(".exit")) if path.exists())
    return layout.last_start(folder) > noted + 2


def _own_account(lock: Path) -> tuple[str, str]:
    """Of a run that has no log. It notes in its lock file that it is running, and then how it ended."""
    state, _, cause = (lock.read_text(encoding="utf-8", errors="replace") if lock.exists() else "").partition(": ")
    if state == "running":
        return "failed", sweeps.NO_WORD
    if state == "failed":
        return "failed", f"{cause}; it has no log, since no sweep started it"
    return "stopped", "" if state == "stopped" else "or failed: it left no note of how it ended"


def _progress(folder: Path) -> list[str]:
    """The cells from the step to the time left, from the ends of the run's logs."""
    total, summary = layout.read_config(folder)["args"]["total_timesteps"], layout.read_summary(folder)
    path = folder / layout.EPISODES
    episodes = csv_logs.read(path, last=_RECENT_EPISODES)[-_RECENT_EPISODES:].tolist() if path.exists() else []
    recent = f"{statistics.fmean(episode[1] for episode in episodes):.2f}" if episodes else "-"
    step, _, _, seconds = episodes[-1] if episodes else (0, 0, 0, 0)
    if summary:
        step, seconds = summary["global_step"], summary["wall_time"]
    speed, left = step / seconds if seconds else 0, "-"
    if not summary:
        logged = event_logs.newest_first(layout.event_files(folder), "charts/SPS", event_logs.RECENT_BYTES)
        if points := list(itertools.islice(logged, _RECENT_SPEEDS)):
            step, speed = max(step, points[0][0]), statistics.harmonic_mean(speed for _, speed in points)
        if speed:
            minutes, second = divmod(round(max(0, total - step) / speed), 60)
            left = f"{minutes // 60}:{minutes % 60:02}:{second:02}"
    return [f"{step:,}", f"{total:,}", recent, f"{speed:,.0f}" if speed else "-", left]


def _cells(place: sweeps.Place, judge: _Judge) -> list[str]:
    state, note, numbers = "failed", "", ["-"] * 5
    try:
        state, note = judge.state(place)
        if (place.path / layout.CONFIG).exists():
            numbers = _progress(place.path)
    except (OSError, ValueError, TypeError) as error:
        note = f"{note}; {error}".removeprefix("; ")
    return [str(place.path), state, *numbers, note]


def main(argv: Sequence[str] | None = None) -> None:
    parser = console.Parser(prog="python -m cleanrl_utils.status", description=__doc__)
    parser.add_argument("folders", nargs="+", type=console.path, help="run folders, or folders that hold them")
    places, faults = sweeps.survey(parser.parse(argv).folders)
    for fault in faults:
        print(f"warning: {fault}", file=sys.stderr)
    judge = _Judge()
    rows = [_cells(place, judge) for place in places]
    table = [
        ["".join(sign if sign.isprintable() else " " for sign in cell) for cell in row] for row in (_HEADER, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (format(cell, f"{side}{width}") for cell, side, width in zip(row, "<<>>>>><", widths, strict=True))
        print("  ".join(cells).rstrip())
    counts = Counter(row[1] for row in rows)
    print(", ".join(f"{counts[state]} {state}" for state in _STATES if counts[state]))


if __name__ == "__main__":
    console.run(main)
