"""A sweep's folder, and finding runs in it or anywhere else.

sweep.json         every run that was ever planned here, and where the copy of the script is
NAME/              a run folder
logs/NAME.log      what the run printed, with the notes that `Log` describes beside it
logs/code/HASH/    a copy of the script and its modules
logs/*.queue       the runs that a sweep on some machine means to start; valid only while the file is locked
"""

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cleanrl_utils.errors import RunError, UsageError, require
from cleanrl_utils.storage import layout
from cleanrl_utils.system import files, signals

MANIFEST = "sweep.json"
LOGS = "logs"
SLURM_NAME = "onefile-rl"
STOPPED_CODES = {code for number in signals.STOP_SIGNALS for code in (128 + number, -number)}
NO_MESSAGE = "it ended without a message, as when it is killed or its machine goes down"
# Our own `error:` line or the last line of a traceback, but not torchrun's summary of a rank's failure.
ERROR_LINE = r"(?m)^(?:\[rank\d+\]: )?(?!.*ChildFailedError)(error: .*|[\w.]*(?:Error|Exception)\b.*)"


class Place(NamedTuple):
    """Where a run is, or will be."""

    path: Path
    sweep: Path | None = None  # the folder of the sweep that planned it
    name: str = ""  # in that sweep
    variant: Mapping[str, str] = {}  # its values of the grid's flags


def read_manifest(out: Path) -> dict[str, Any]:
    path = out / MANIFEST
    manifest: dict[str, Any] = {"format_version": 1, "runs": {}, "code": {}}
    if path.exists():
        manifest |= files.read_json(path)
    layout.require_readable(path, manifest["format_version"], 1)
    require(isinstance(manifest["runs"], dict), f"{path} is damaged (it lists no runs); it was left untouched")
    return manifest


def survey(folders: Sequence[Path]) -> tuple[list[Place], list[str]]:
    """Each run that is under `folders` or is planned there, in the order of planning; and the unreadable manifests."""
    places: dict[Path, Place] = {}  # by real path, so that a link does not count a run twice
    faults = []
    for top in folders:
        require(top.is_dir(), f"{top} is not a folder")
        inside = list(_walk(top))
        # `top` may be one variant or one run of a sweep, whose manifest is then above it.
        above = [path if top.is_absolute() else Path(os.path.relpath(path)) for path in top.resolve().parents[:2]]
        for sweep in above + inside:
            try:
                for name, run in read_manifest(sweep)["runs"].items():
                    real = (sweep / name).resolve()
                    if sweep not in above or real.is_relative_to(top.resolve()):
                        places.setdefault(real, Place(sweep / name, sweep, name, run.get("variant", {})))
            except UsageError as error:
                faults.append(str(error))
        for folder in inside:
            if (folder / layout.CONFIG).exists():
                places.setdefault(folder.resolve(), Place(folder))
    require(places or faults, f"there are no runs under {', '.join(map(str, folders))}")
    return list(places.values()), faults


def _walk(top: Path) -> Iterator[Path]:
    """`top` and the folders in it. Links are followed, and a run's earlier results are skipped."""
    seen = set()
    for folder, subfolders, names in os.walk(top, followlinks=True):
        real = Path(folder).resolve()
        if real in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if name != layout.EARLIER or layout.CONFIG not in names)
        yield Path(folder)


class Log:
    """The output of one run of a sweep. The run's process holds a lock on it. Beside it are one-line notes:

    exit    the exit code of the latest start, once that has ended
    done    the command that finished the run
    job     its id in Slurm
    """

    def __init__(self, sweep: Path, name: str) -> None:
        self.path = sweep / LOGS / f"{name}.log"

    def note(self, kind: str) -> str:
        """The note's text, which is empty if there is none."""
        path = self.path.with_suffix(f".{kind}")
        return path.read_text() if path.exists() else ""

    def write_note(self, kind: str, text: str) -> None:
        with contextlib.suppress(OSError):  # a full disk may be why the run ended
            self.path.with_suffix(f".{kind}").write_text(text)

    def failure(self) -> str | None:
        """Why the latest start left no result. None if it was asked to stop."""
        text = ""
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            file.seek(max(0, self.path.stat().st_size - 16_384))
            text = file.read().decode(errors="replace")
        text = re.split(r"(?m)^\$ .* --run-dir .*\n", text)[-1].strip()  # each start begins with its command
        code = int(self.note("exit") or 0)
        if code in STOPPED_CODES or re.search(r"(?m)^Stopped\b.* checkpoint", text):  # torchrun exits with 1
            return None
        if code < 0:
            return f"killed by signal {-code} ({signal.strsignal(-code)})"
        if errors := re.findall(ERROR_LINE, text):
            return errors[-1]
        if not self.note("exit"):
            return NO_MESSAGE
        last_line = text.rpartition("\n")[2]
        return f"exit code {code} after: {last_line or 'no output'}"


def slurm_queue(timeout: float | None = None) -> dict[str, str]:
    """The state of each job of a sweep that Slurm still has, by id."""
    command = ["squeue", f"--name={SLURM_NAME}", "--array", "--noheader", "--format=%i %T"]
    try:
        output = subprocess.check_output(command, text=True, timeout=timeout)
    except (OSError, subprocess.SubprocessError) as error:
        raise RunError(f"squeue failed: {error}") from None
    return dict(re.findall(r"(\S+) (\S+)", output))
