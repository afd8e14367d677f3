"""Every change to a run's folder, other than adding to its logs and checkpoint.

Three rules hold. A run removes or cuts only what it wrote and can replace; `config.json` lists that under
"written". A finished result is copied to `earlier/` before it is outdated. In doubt, the run stops with an error.
"""

import contextlib
import hashlib
import itertools
import os
import secrets
import shlex
import shutil
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, TextIO

from cleanrl_utils import VIDEOS
from cleanrl_utils.errors import RunError, Stopped, UsageError, require
from cleanrl_utils.storage import csv_logs, layout, script_code
from cleanrl_utils.storage.layout import CHECKPOINT, CONFIG, EARLIER, EPISODES, EVALUATIONS, STATE, SUMMARY
from cleanrl_utils.system import files
from cleanrl_utils.system.console import first_line, say


class Episodes(NamedTuple):
    """The training episodes that were logged before a checkpoint."""

    logged: int  # how many
    rows: list[Any]  # all of them; or only the latest, if there is a `size`
    size: int = 0  # the bytes that they take in `episodes.csv`, if that is still as the run wrote it


class RunFolder:
    """`claim` locks the folder. Nothing in it changes before `begin`, and a start that fails before leaves no trace."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, ""
        self.run_id = secrets.token_hex(6)
        self.config: dict[str, Any] = {}  # `config.json`
        self.written: dict[str, Any] = {"checkpoint": False, "events": [], "outputs": {}}
        self._lock: TextIO | None = None
        self._made: list[Path] = []  # by `claim`
        self._has_begun = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._has_begun:
            has_failed = error and not isinstance(error, Stopped | KeyboardInterrupt)
            self._note_state(f"failed: {first_line(error)}" if error and has_failed else "stopped")
        else:
            for path in reversed(self._made):
                with contextlib.suppress(OSError):  # another run has put something there since
                    path.rmdir() if path.is_dir() else path.unlink()
        if self._lock:
            self._lock.close()

    def claim(self, stem: str, in_new_subfolder: bool, with_videos: bool) -> None:
        """Lock the folder, and read its `config.json` if it has one. A new run is named after `stem` and the time."""
        files.require_writable(self.path, "--run-dir")
        others = [VIDEOS] if with_videos else []
        try:
            if in_new_subfolder:
                self.name = self._new_name(stem, [self.path, *others])
                self.path /= self.name
            self._make(self.path)
            self._take_lock()
            if (self.path / CONFIG).exists():
                self.config = layout.read_config(self.path)
                self.name = files.safe_name(self.config["run_name"], limit=240)
                self.run_id = self.config.get("wandb_id") or self.run_id
                self.written = self.config.get("written") or self._written_by_version_1()
                return
            results = (layout.EVENTS, EPISODES, EVALUATIONS, CHECKPOINT, SUMMARY, f"*{layout.SUFFIX}")
            require(
                not any(any(self.path.glob(pattern)) for pattern in results),
                f"--run-dir: {self.path} holds results but no {CONFIG}; choose another folder",
            )
            self.name = self.name or self._new_name(stem, others)
        except OSError as error:
            raise UsageError(f"--run-dir: cannot use {self.path} ({error.strerror}); choose another folder") from None

    def _new_name(self, stem: str, parents: list[Path]) -> str:
        """With the first second, from now on, that no other run has taken in any of `parents`."""
        names = (f"{stem}__{second}" for second in itertools.count(int(time.time())))
        return next(name for name in names if all(self._make(parent / name) for parent in parents))

    def _make(self, folder: Path) -> bool:
        """Make `folder`, and say whether this process was the one that did."""
        if not folder.parent.exists():
            self._make(folder.parent)
        try:
            folder.mkdir()
        except FileExistsError:
            return False
        self._made.append(folder)
        return True

    def _take_lock(self) -> None:
        """The kernel releases it when the process ends, however that happens."""
        path = self.path / layout.LOCK
        is_new = not path.exists()
        self._lock = path.open("a")
        try:
            files.lock(self._lock)
        except (BlockingIOError, PermissionError):
            raise UsageError(f"--run-dir: another process is using {self.path}; stop it, or wait for it") from None
        except OSError:
            say("warning: this file system has no locks, so a second process here will not be stopped.")
        if is_new:
            self._made.append(path)

    def _note_state(self, state: str) -> None:
        """For `status`, which reads the lock file once no process holds it."""
        assert self._lock
        with contextlib.suppress(OSError):
            os.ftruncate(self._lock.fileno(), 0)
            os.write(self._lock.fileno(), state.encode(errors="replace"))

    def _written_by_version_1(self) -> dict[str, Any]:
        """Those runs kept no list, so their files are told by name."""
        model = self.path / layout.model_name(self.config["args"]["exp_name"])
        outputs = [model, self.path / layout.REPLAY] if self.config["args"].get("capture_video") else [model]
        return {
            "checkpoint": (self.path / CHECKPOINT).exists() or model.exists(),
            "events": [path.name for path in layout.event_files(self.path)],
            "outputs": {path.name: _hash(path.read_bytes()) for path in outputs if path.is_file()},
        }

    def checked_path(self) -> Path:
        """Where to write. The open lock file identifies the folder, even if it has been renamed or replaced."""
        assert self._lock
        with contextlib.suppress(OSError):  # there is no /proc, or the file system does not answer just now
            folder = Path(f"/proc/self/fd/{self._lock.fileno()}").readlink().parent
            if folder != self.path.resolve() and (folder / CONFIG).exists():
                self.path = folder
                say(f"The run folder has moved to {folder}.")
        with contextlib.suppress(OSError):
            lock, has_config = self.path / layout.LOCK, (self.path / CONFIG).exists()
            if has_config and not lock.exists() and self.run_id in (self.path / CONFIG).read_text():
                self._lock.close()  # only the lock file was deleted
                self._take_lock()
            if not (has_config and lock.exists() and os.path.samestat(lock.stat(), os.fstat(self._lock.fileno()))):
                raise RunError(f"{self.path} has been deleted or replaced, so this run stops and writes nothing there")
        return self.path

    def require_writable_contents(self) -> None:
        for name in (CHECKPOINT, layout.SNAPSHOTS, EPISODES, *self.written["events"]):
            path = self.path / name
            require(not path.exists() or os.access(path, os.W_OK), f"{path} is read-only; allow writing to it")

    def episodes_before(self, state: dict[str, Any]) -> Episodes:
        """`state` is the checkpoint, or empty. The file may since have been saved again from a spreadsheet."""
        if not state:
            return Episodes(0, [])
        path, size = self.path / EPISODES, state["log_sizes"].get(EPISODES, 0)
        require(
            path.exists(),
            f"{path} is missing; put back a copy, or go on without its episodes after: touch {shlex.quote(str(path))}",
        )
        if "episodes" in state and (latest := csv_logs.last_rows_if_intact(path, size, state["episodes"])) is not None:
            return Episodes(state["episodes"], latest, size)
        rows = [row for row in csv_logs.read(path).tolist() if row[0] <= state["counters"]["global_step"]]
        logged = state.get("episodes", len(rows))  # version 1 has no count
        if csv_logs.is_as_written(path):
            del rows[logged:]
        if len(rows) != logged:
            say(f"warning: {path} has {len(rows):,} episodes, not {logged:,}, so reports leave this run out.")
        return Episodes(logged, rows)

    def begin(self, config: dict[str, Any], state: dict[str, Any], episodes: Episodes) -> list[str]:
        """Write `config.json`, and cut the logs back to the checkpoint `state`, so that no step is logged twice.

        A kill between any two of these changes leaves a run that continues. Returns the names of the run's event
        files, of which the last is for this start to write.
        """
        self._has_begun = True
        if summary := layout.read_summary(self.path):
            self._keep_result(summary["global_step"])
            (self.path / SUMMARY).unlink()
        sizes = {name: size for name, size in state.get("log_sizes", {}).items() if name != EPISODES}
        kept = []
        for name in sorted({*sizes, *self.written["events"]}):
            path = self.path / name
            if path.name == name and path.exists():  # emptied, not deleted: a TensorBoard that is reading would stall
                os.truncate(path, min(sizes.get(name, 0), path.stat().st_size))
                kept.append(name)
            elif name in sizes:
                say(f"warning: {name} is missing, so the curves will lack a part of this run.")
        second = max(int(time.time()), layout.last_start(self.path) + 1)  # TensorBoard reads them in order of name
        self.config, self.run_id = config, config["wandb_id"]
        events = [*kept, f"events.out.tfevents.{second:010}.{socket.gethostname()}.{os.getpid()}.0"]
        self.note(checkpoint=bool(state), events=events)
        self._note_state("running")

        if episodes.size:
            os.truncate(self.path / EPISODES, episodes.size)
        else:
            table = "".join([csv_logs.HEADER, *map(csv_logs.line, episodes.rows)])
            self.store({EPISODES: table.encode()}, csv_logs.is_as_written)
        return events

    def keep_code(self, sources: script_code.Sources, step: int) -> None:
        """Copy the script and its modules here. The former version of an edited one stays beside it."""
        script_code.trust(sources)
        for name, source in sources.items():
            copy = self.path / name
            if copy.exists() and copy.read_bytes() != source:
                self._keep(copy, copy.with_name(f"{copy.stem}.before-step-{step}.py"))
        script_code.write(sources, self.path)

    def note(self, **written: Any) -> None:
        self.written |= written
        files.write_json(self.path / CONFIG, self.config | {"written": self.written})

    def write_summary(self, summary: dict[str, Any]) -> None:
        """This marks the run as finished."""
        files.write_json(self.checked_path() / SUMMARY, summary)

    def models(self) -> list[str]:
        """The names of the final models that the run has written."""
        return [name for name in self.written["outputs"] if name.endswith(layout.SUFFIX)]

    def store(self, contents: Mapping[str, bytes | None], is_ours: Callable[[Path], bool]) -> None:
        """Write these files, or for None remove them. A user's file of such a name is never lost."""
        for name, content in contents.items():
            path = self.checked_path() / name
            if content is not None:
                if path.is_file() and path.read_bytes() != content and not is_ours(path):
                    self._keep(path, self.path / EARLIER / name)
                files.write(path, content)
                files.sync_folder(path.parent)
            elif path.is_file() and is_ours(path):
                path.unlink()

    def store_outputs(self, outputs: Mapping[str, bytes | None]) -> None:
        """`store` for the final model and video, which are told from a user's files by their hashes."""
        known = self.written["outputs"]
        self.store(outputs, lambda path: path.parent == self.path and _hash(path.read_bytes()) == known.get(path.name))
        others = {name: known[name] for name in known if name not in outputs}
        self.note(outputs=others | {name: _hash(content) for name, content in outputs.items() if content})

    def _keep(self, path: Path, wanted: Path) -> None:
        """Copy a file that is about to be replaced, and that the run could not write again."""
        files.write(kept := _unused(wanted), path.read_bytes())
        say(f"{path} has changed; what it held is kept as {kept.relative_to(self.path)}.")

    def _keep_result(self, step: int) -> None:
        """The copy is a finished run of its own, for `enjoy`, a report or an upload."""
        script = layout.script_copy(self.path, self.config)
        names = [EPISODES, EVALUATIONS, layout.BEST, *self.written["outputs"]]
        if script.is_file():
            names += script_code.every_version(script, self.config["args"]["env_id"])
        if not self.models():
            names.append(f"{CHECKPOINT}/{STATE}")
        kept = _unused(self.path / EARLIER / f"step-{step}")
        try:
            for name in (*names, CONFIG, SUMMARY):
                if (self.path / name).is_file() and ".." not in Path(name).parts:
                    (kept / name).parent.mkdir(parents=True, exist_ok=True)
                    with (self.path / name).open("rb") as original, files.replacing(kept / name) as copy:
                        shutil.copyfileobj(original, copy)
        except OSError:
            shutil.rmtree(kept, ignore_errors=True)
            raise
        files.sync_folder(kept)
        say(f"The result at step {step:,} is kept in {kept}.")


def require_same_script(folder: Path, saved: dict[str, Any], script: Path) -> None:
    """It may have been edited, or renamed, but not both."""
    copy = layout.script_copy(folder, saved)
    require(
        copy.name == script.name or not copy.is_file() or copy.read_bytes() in script_code.collect(script).values(),
        f"{folder} was trained by {copy.name}, not {script.name}; choose another folder, or go on with its copy:\n"
        + shlex.join(["python", str(copy), "--resume", str(folder)]),
    )


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _unused(path: Path) -> Path:
    others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], others) if not candidate.exists())
