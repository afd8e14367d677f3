"""Every change to a run's folder, other than adding to its logs and checkpoint.

Three rules hold. A run removes or cuts only what it wrote and can replace; `config.json` lists that under
"written". A finished result is copied to `earlier/` before it is outdated. In doubt, the run refuses.
"""

import contextlib
import errno
import hashlib
import itertools
import os
import secrets
import shlex
import shutil
import socket
import time
from pathlib import Path
from typing import Any, TextIO

from cleanrl_utils import config, video
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.storage import _episodes, _layout, _provenance, _records, _snapshots, _sources, checkpoint, models
from cleanrl_utils.storage._layout import CHECKPOINT, CONFIG, EARLIER, EPISODES, EVALUATIONS, REPLAY, STATE, SUMMARY
from cleanrl_utils.system import files


class RunFolder:
    """Holds the folder's lock. Nothing in the folder changes before `begin`, and `release` undoes a false start."""

    def __init__(self, args: Any, algorithm: str, script: Path) -> None:
        self.args, self.algorithm, self.script = args, algorithm, script
        self.path = Path(os.path.expanduser(args.run_dir or "runs"))
        self.saved: dict[str, Any] | None = None
        self.state: dict[str, Any] | None = None
        self.name = ""
        self.finished = False
        self.notes: list[str] = []
        self.episodes: list[_episodes.Episode] = []  # those logged before the checkpoint
        self.event_sizes: dict[str, int] = {}  # likewise
        self.new_events = ""
        self._summary: dict[str, Any] | None = None
        self._written: dict[str, Any] = {"checkpoint": False, "events": [], "outputs": {}}
        self._sources = _sources.collect(script) if script.is_file() else {}
        self._made: list[Path] = []
        self._lock: TextIO | None = None

    def claim(self) -> None:
        if self.args.capture_video:
            files.require_writable(video.folder_of(""), "--capture-video")
        files.require_writable(self.path, "--run-dir")
        try:
            if self.args.run_dir:
                self._make(self.path)
                self._take_lock()
                if (self.path / CONFIG).exists():
                    return self._read()
                results = (_layout.EVENTS, EPISODES, EVALUATIONS, CHECKPOINT, SUMMARY, f"*{models.SUFFIX}")
                require(
                    not any(any(self.path.glob(pattern)) for pattern in results),
                    f"--run-dir: {self.path} holds results but no {CONFIG}; choose another folder",
                )
                self.name = self._new_name()
            else:
                self.name = self._new_name()
                self.path /= self.name
                self._take_lock()
        except OSError as error:
            raise UsageError(f"--run-dir: cannot use {self.path} ({error.strerror}); choose another folder") from None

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

    def _new_name(self) -> str:
        """The first second, from now on, whose folders no other run has taken."""
        stem = f"{files.safe_name(self.args.env_id)}__{files.safe_name(self.args.exp_name)}__{self.args.seed}"
        parents = [self.path] * (not self.args.run_dir) + [video.folder_of("")] * self.args.capture_video
        names = (f"{stem}__{second}" for second in itertools.count(int(time.time())))
        return next(name for name in names if all(self._make(parent / name) for parent in parents))

    def _take_lock(self) -> None:
        """The kernel releases it when the process ends, however that happens."""
        path = self.path / _layout.LOCK
        is_new = not path.exists()
        self._lock = path.open("a")
        try:
            try:
                files._lock(self._lock)
            except BlockingIOError:  # `status` holds it for an instant when it looks
                time.sleep(0.1)
                files._lock(self._lock)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise UsageError(f"--run-dir: another process is using {self.path}; stop it, or wait for it") from None
            self.notes.append("warning: this file system has no locks, so a second process here will not be refused.")
        self._made += [path] * is_new

    def _moved_to(self) -> Path | None:
        """Where the folder is now, if it has been renamed under the run. The open lock file went with it."""
        with contextlib.suppress(OSError, ValueError):
            lock = Path(f"/proc/self/fd/{self._lock.fileno() if self._lock else ''}").readlink()
            if lock.name == _layout.LOCK and lock.parent != self.path.resolve() and (lock.parent / CONFIG).exists():
                return lock.parent
        return None

    def _read(self) -> None:
        self.saved = _records.read_config(self.path)
        config.require_same_experiment(self.path, self.saved, self.args, self.algorithm)
        copy = self.path / Path(self.saved["script"]).name
        require(
            copy.name == self.script.name or not copy.is_file() or copy.read_bytes() in self._sources.values(),
            f"{self.path} was trained by {copy.name}, not {self.script.name}; continue with that, or its copy:\n"
            + shlex.join(["python", str(copy), "--resume", str(self.path)]),
        )
        self.name = files.safe_name(self.saved["run_name"], limit=240)
        self._written = self.saved.get("written") or self._written_by_version_1(self.saved["args"])
        self._summary = _records.read_summary(self.path)
        before, now = self.saved["args"]["total_timesteps"], self.args.total_timesteps
        has_model = any((self.path / name).exists() for name in self._models())
        if self._summary and now == before and (has_model or not self.args.save_model):
            self.finished = True
            return

        self.state = checkpoint.read_state(self.path / CHECKPOINT)
        if self.state is None:
            require(not self._summary, f"{self.path} is finished and its checkpoint is gone; choose another --run-dir")
            require(
                not self._written["checkpoint"],
                f"{self.path / CHECKPOINT / STATE} is missing and the run was left untouched; "
                "put back a copy, or start again in another --run-dir",
            )
            self.notes.append("This run ended before its first checkpoint, so it starts again from step 0.")
        else:
            self._read_progress(self.state, before, now)
        for name in (CHECKPOINT, _layout.SNAPSHOTS, EPISODES, *self._written["events"]):
            path = self.path / name
            require(not path.exists() or os.access(path, os.W_OK), f"{path} is read-only; allow writing to it")

    def _written_by_version_1(self, flags: dict[str, Any]) -> dict[str, Any]:
        """Those runs kept no list, so their files are told by name."""
        outputs = [models.path_in(self.path, flags["exp_name"])] + [self.path / REPLAY] * flags.get("capture_video", 0)
        return {
            "checkpoint": (self.path / CHECKPOINT).exists() or outputs[0].exists(),
            "events": [path.name for path in _layout.event_files(self.path)],
            "outputs": {path.name: _digest(path.read_bytes()) for path in outputs if path.is_file()},
        }

    def _read_progress(self, state: dict[str, Any], before: int, now: int) -> None:
        step = state["counters"]["global_step"]
        require(
            now == before or now >= step,
            f"--total-timesteps {now} is below the {step:,} steps that {self.path} has done; give {step} or more",
        )
        if now != before:
            self.notes.append(
                f"{'Extending' if now > before else 'Shortening'} the run from {before:,} to {now:,} steps. Its "
                "schedules (exploration, annealing) now follow the new total, so they may jump."
            )
        self.event_sizes = {name: size for name, size in state["log_sizes"].items() if name != EPISODES}
        for name in [name for name in self.event_sizes if Path(name).name != name or not (self.path / name).exists()]:
            self.notes.append(f"warning: {name} is missing, so TensorBoard will lack a part of this run.")
            del self.event_sizes[name]

        path = self.path / EPISODES
        require(
            path.exists(),
            f"{path} is missing; put back a copy, or go on without its episodes after: touch {shlex.quote(str(path))}",
        )
        self.episodes = sorted((row for row in _episodes.read(path) if row[0] <= step), key=lambda row: row[0])
        logged = state.get("episodes", len(self.episodes))
        if _episodes.is_as_written(path):
            del self.episodes[logged:]
        if len(self.episodes) != logged:
            self.notes.append(f"warning: {path} has {len(self.episodes):,} episodes where the run logged {logged:,}.")

    def new_config(self, device: str) -> dict[str, Any]:
        identity = {"run_name": self.name, "wandb_id": (self.saved or {}).get("wandb_id") or secrets.token_hex(6)}
        return _provenance.describe(self.args, self.algorithm, self.script, device) | identity

    def begin(self, new_config: dict[str, Any], step: int) -> None:
        """Take the folder back to its checkpoint, and write `config.json` and a copy of the script.

        A kill between any two of these changes leaves a run that continues.
        """
        self._made.clear()
        if self._summary:
            self._keep_result(self._summary["global_step"])
            (self.path / SUMMARY).unlink()
        for name in set(self._written["events"]) - self.event_sizes.keys():
            with contextlib.suppress(FileNotFoundError):  # not deleted: a TensorBoard that is reading it would stall
                os.truncate(self.path / Path(name).name, 0)
        # TensorBoard reads the files in the order of their names.
        second = max([int(time.time()), *(int(path.name.split(".")[3]) + 1 for path in _layout.event_files(self.path))])
        self.new_events = f"events.out.tfevents.{second:010}.{socket.gethostname()}.{os.getpid()}.0"
        self._written |= {"checkpoint": self.state is not None, "events": [*self.event_sizes, self.new_events]}
        self._config = new_config
        self._write_config()
        self._note_state("running")

        episodes = self.path / EPISODES
        if episodes.exists() and not _episodes.is_as_written(episodes):
            self._keep(episodes, self.path / EARLIER / EPISODES)
        _write(episodes, "".join([_episodes.HEADER, *map(_episodes.line, self.episodes)]).encode())
        _sources.remember(self._sources)
        for name, source in self._sources.items():
            copy = self.path / name
            if copy.exists() and copy.read_bytes() != source:
                self._keep(copy, copy.with_name(f"{copy.stem}.before-step-{step}.py"))
            _write(copy, source)

    def _note_state(self, state: str) -> None:
        """For `status`, which reads the lock file once no process holds it. A start that was refused notes nothing."""
        if self._lock and self.new_events:
            with contextlib.suppress(OSError):
                os.ftruncate(self._lock.fileno(), 0)
                os.write(self._lock.fileno(), state.encode(errors="replace"))

    def _write_config(self) -> None:
        files.write_json(self.path / CONFIG, self._config | {"written": self._written})

    def _keep(self, path: Path, wanted: Path) -> None:
        """Copy a file that is about to be replaced, and that the run could not write again."""
        _write(kept := _unused(wanted), path.read_bytes())
        self.notes.append(f"warning: {path} has changed; what it held is kept as {kept.relative_to(self.path)}.")

    def _keep_result(self, step: int) -> None:
        """The copy is a finished run of its own, for `enjoy`, a report or an upload."""
        assert self.saved
        script = self.path / Path(self.saved["script"]).name
        names = [EPISODES, *self._written["outputs"], *(_sources.collect(script) if script.is_file() else ())]
        names += [EVALUATIONS, _snapshots.name_of(_snapshots.BEST)]
        names += [] if self._models() else [f"{CHECKPOINT}/{STATE}"]
        kept = _unused(self.path / EARLIER / f"step-{step}")
        try:
            for name in (*names, CONFIG, SUMMARY):
                if (self.path / name).is_file() and ".." not in Path(name).parts:
                    _write(kept / name, (self.path / name).read_bytes())
        except OSError:
            shutil.rmtree(kept, ignore_errors=True)
            raise
        files.sync_folder(kept)
        self.notes.append(f"The result at step {step:,} is kept in {kept}.")

    def _models(self) -> list[str]:
        return [name for name in self._written["outputs"] if name.endswith(models.SUFFIX)]

    def _note_checkpoint(self) -> None:
        if not self._written["checkpoint"]:
            self._written["checkpoint"] = True
            self._write_config()

    def _is_ours(self, name: str) -> bool:
        path = self.path / name
        return (
            path.parent == self.path
            and path.is_file()
            and _digest(path.read_bytes()) == self._written["outputs"].get(name)
        )

    def _publish(self, outputs: dict[str, bytes], outdated: list[str]) -> None:
        """Write a model or a video, then remove the `outdated` ones, unless the user has put other files there."""
        for name, content in outputs.items():
            path = self.path / name
            if path.exists() and not self._is_ours(name) and path.read_bytes() != content:
                self._keep(path, self.path / EARLIER / name)
            _write(path, content)
            self._written["outputs"][name] = _digest(content)
        for name in set(outdated) - outputs.keys():
            if self._is_ours(name):
                (self.path / name).unlink()
            self._written["outputs"].pop(name, None)
        self._write_config()

    @property
    def _id(self) -> str:
        return self._config["wandb_id"]

    def _mirror(self, contents: dict[str, bytes | None]) -> None:
        """Write snapshots or `evaluations.csv`, or for None remove them. A user's file of that name is never lost."""
        for name, content in contents.items():
            path = self.path / name
            is_changing = path.is_file() and path.read_bytes() != content
            is_users = is_changing and not _snapshots.is_ours(path, self._id)
            if content is not None:
                if is_users:
                    self._keep(path, self.path / EARLIER / name)
                _write(path, content)
                files.sync_folder(path.parent)
            elif is_changing and not is_users:
                path.unlink()

    def release(self) -> None:
        for path in reversed(self._made):
            with contextlib.suppress(OSError):  # another run has put something there since
                path.rmdir() if path.is_dir() else path.unlink()
        if self._lock:
            self._lock.close()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _unused(path: Path) -> Path:
    others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], others) if not candidate.exists())


def _write(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as file:
            file.write(content)
