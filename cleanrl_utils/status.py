"""Print a line for each run: its state, step, recent return, speed and time left. Nothing is changed."""

import functools
import itertools
import re
import statistics
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from cleanrl_utils.errors import RunError
from cleanrl_utils.storage import csv_logs, event_logs, layout, sweeps
from cleanrl_utils.system import console, files

HEADER = ["run", "state", "step", "of", "return", "steps/s", "left", ""]
STATES = ["queued", "running", "stopped", "failed", "finished"]
RECENT_EPISODES = 100
RECENT_SPEEDS = 5

State = tuple[str, str]  # one of STATES, and a remark


@functools.cache
def local_queue(sweep: Path) -> set[str]:
    """The runs that live sweeps in this folder have started or will start."""
    live = filter(files.is_locked, (sweep / sweeps.LOGS).glob("*.queue"))
    return {name for path in live for name in path.read_text().splitlines()}


@functools.cache
def slurm_queue() -> dict[str, str] | None:
    try:
        return sweeps.slurm_queue(timeout=10)
    except RunError as error:
        print(f"warning: {error}. Slurm's jobs are judged by their files alone.", file=sys.stderr)
        return None


def state_in_sweep(sweep: Path, name: str) -> State:
    """The state of a run that a sweep planned, by the queues and the sweep's log."""
    folder, log = sweep / name, sweeps.Log(sweep, name)
    job, exit_code = log.note("job"), log.note("exit")
    if files.is_locked(log.path):
        return "running", ""
    if job and (found := (slurm_queue() or {}).get(job)):
        return "running" if found in ("RUNNING", "COMPLETING") else "queued", f"Slurm job {job}"
    if not exit_code and name in local_queue(sweep):
        return "queued", ""

    if log.path.exists() and not was_resumed_by_hand(folder, log.path):
        cause = log.failure()
        # A run with a result can still have failed, in its upload for example.
        if cause and (exit_code not in ("", "0") or not layout.read_summary(folder)):
            return "failed", f"{cause}; log: {log.path}"
        return "finished" if layout.read_summary(folder) else "stopped", ""
    if (folder / layout.CONFIG).exists():
        return own_state(folder)
    if job and slurm_queue() is not None:
        return "failed", f"Slurm job {job} left the queue without starting it; see sacct --jobs {job}"
    return "queued", f"Slurm job {job}" if job else "no sweep is running; give its command again"


def was_resumed_by_hand(folder: Path, log: Path) -> bool:
    """If so, the sweep's log is out of date."""
    written = max(path.stat().st_mtime for path in (log, log.with_suffix(".exit")) if path.exists())
    return layout.last_start(folder) > written + 2


def own_state(folder: Path) -> State:
    """The state of a run by its own files. Its lock file says "running", and later how the run ended."""
    if layout.read_summary(folder):
        return "finished", ""
    lock = folder / layout.LOCK
    state, _, cause = (lock.read_text(errors="replace") if lock.exists() else "").partition(": ")
    if state in ("running", "failed"):
        return "failed", cause or sweeps.NO_MESSAGE
    return "stopped", "" if state else "or failed: it left no note of how it ended"


def progress(folder: Path) -> list[str]:
    """The cells from the step to the time left. Only the ends of the run's logs are parsed."""
    total = layout.read_config(folder)["args"]["total_timesteps"]
    path = folder / layout.EPISODES
    episodes = csv_logs.read(path, last=RECENT_EPISODES)[-RECENT_EPISODES:].tolist() if path.exists() else []
    recent_return = console.readable(statistics.fmean(episode[1] for episode in episodes)) if episodes else "-"
    step, _, _, seconds = episodes[-1] if episodes else (0, 0, 0, 0)
    if summary := layout.read_summary(folder):
        step, seconds = summary["global_step"], summary["wall_time"]
        total = step  # PPO rounds its budget down to whole rollouts
    speed, time_left = step / seconds if seconds else 0, "-"
    if not summary:
        logged = event_logs.newest_first(layout.event_files(folder), "charts/SPS", event_logs.RECENT_BYTES)
        if points := list(itertools.islice(logged, RECENT_SPEEDS)):
            steps, speeds = zip(*points, strict=True)
            step, speed = max(step, *steps), statistics.harmonic_mean(speeds)
        if speed:
            minutes, second = divmod(round(max(0, total - step) / speed), 60)
            time_left = f"{minutes // 60}:{minutes % 60:02}:{second:02}"
    return [f"{step:,}", f"{total:,}", recent_return, f"{speed:,.0f}" if speed else "-", time_left]


def row(place: sweeps.Place) -> list[str]:
    state, remark, numbers = "failed", "", ["-"] * 5
    try:
        if files.is_locked(place.path / layout.LOCK):
            state = "running"
        else:
            state, remark = state_in_sweep(place.sweep, place.name) if place.sweep else own_state(place.path)
        if (place.path / layout.CONFIG).exists():
            numbers = progress(place.path)
    except (OSError, ValueError, TypeError) as error:  # one damaged run does not hide the others
        remark = f"{remark}; {error}".removeprefix("; ")
    return [re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", cell) for cell in (str(place.path), state, *numbers, remark)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = console.Parser(prog="python -m cleanrl_utils.status", description=__doc__)
    parser.add_argument("folders", nargs="+", type=console.path, help="run folders, or folders that hold them")
    places, faults = sweeps.survey(parser.parse(argv).folders)
    for fault in faults:
        print(f"warning: {fault}", file=sys.stderr)
    local_queue.cache_clear()
    slurm_queue.cache_clear()
    if rows := [row(place) for place in places]:
        print(tabulate(rows, HEADER, "plain", disable_numparse=True, colalign=["left", "left", *["right"] * 5]))
    counts = Counter(cells[1] for cells in rows)
    print(", ".join(f"{counts[state]} {state}" for state in STATES if counts[state]))


if __name__ == "__main__":
    console.run(main)
