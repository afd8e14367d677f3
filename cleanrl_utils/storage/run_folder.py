"""Claiming a run's folder, and deciding whether it is new, to be continued, or finished."""

import contextlib
import errno
import fcntl
import itertools
import secrets
import time
from pathlib import Path
from typing import Any, TextIO

from cleanrl_utils import config, video
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.run import tracking
from cleanrl_utils.storage import checkpoint, models, trust
from cleanrl_utils.system import files


class RunFolder:
    """Holds the folder's lock. Nothing in the folder changes before `begin`, and `release` undoes a false start."""

    def __init__(self, args: Any, algorithm: str, script: Path) -> None:
        self.args, self.algorithm, self.script = args, algorithm, script
        self.path = Path(args.run_dir or "runs")
        self.saved: dict[str, Any] | None = None
        self.state: dict[str, Any] | None = None
        self.name = ""
        self.finished = False
        self.notes: list[str] = []
        self._made: list[Path] = []
        self._lock: TextIO | None = None

    def claim(self) -> None:
        files.require_writable(self.path, "--run-dir")
        if self.args.capture_video:
            files.require_writable(video.folder_of(""), "--capture-video")
        try:
            if self.args.run_dir:
                self._make(self.path)
                self._take_lock()
                if (self.path / "config.json").exists():
                    return self._read()
                ours = [*tracking.log_files(self.path), *self.path.glob("checkpoint"), *self.path.glob("summary.json")]
                require(
                    not ours and not any(self.path.glob(f"*{models.SUFFIX}")),
                    f"--run-dir: {self.path} holds results but no config.json; choose another folder",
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
        path = self.path / ".lock"
        is_new = not path.exists()
        self._lock = path.open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise UsageError(f"--run-dir: another process is using {self.path}; stop it, or wait for it") from None
            self.notes.append("warning: this file system has no locks, so a second process here will not be refused.")
        self._made += [path] * is_new

    def _read(self) -> None:
        self.saved = config.read(self.path)
        config.require_same_experiment(self.path, self.saved, self.args, self.algorithm)
        self.name = files.safe_name(self.saved["run_name"], limit=240)
        before, now = self.saved["args"]["total_timesteps"], self.args.total_timesteps
        has_checkpoint = (self.path / "checkpoint" / "state.pt").exists()
        if (self.path / "summary.json").exists():
            wants_model = self.args.save_model and not any(self.path.glob(f"*{models.SUFFIX}"))
            self.finished = now == before and not wants_model
            if self.finished:
                return
            require(has_checkpoint, f"{self.path} is finished and its checkpoint is gone; choose another --run-dir")
        self.state = checkpoint.read_state(self.path / "checkpoint")
        if self.state is None:
            self.notes.append("This run ended before its first checkpoint, so it starts again from step 0.")
        elif now > before:
            self.notes.append(
                f"Extending the run from {before:,} to {now:,} steps. Its schedules (exploration, annealing) now "
                "stretch over the new total, so they may step back up."
            )

    def new_config(self, device: str) -> dict[str, Any]:
        identity = {"run_name": self.name, "wandb_id": (self.saved or {}).get("wandb_id") or secrets.token_hex(6)}
        return config.describe(self.args, self.algorithm, self.script, device) | identity

    def begin(self, new_config: dict[str, Any], step: int) -> None:
        """Write `config.json` and a copy of the script."""
        self._made.clear()
        (self.path / "summary.json").unlink(missing_ok=True)
        files.write_json(self.path / "config.json", new_config)
        source, copy = self.script.read_bytes(), self.path / self.script.name
        trust.remember(source)
        if copy.exists() and copy.read_bytes() != source:
            kept = copy.rename(copy.with_name(f"{copy.stem}.before-step-{step}.py"))
            self.notes.append(f"warning: the script has changed; the earlier one is kept as {kept.name}.")
        if not copy.exists():
            with files.replacing(copy) as file:
                file.write(source)

    def release(self) -> None:
        for path in reversed(self._made):
            with contextlib.suppress(OSError):  # another run has put something there since
                path.rmdir() if path.is_dir() else path.unlink()
        if self._lock:
            self._lock.close()
