"""Every change to a run's folder, other than adding to its logs and checkpoint.

Three rules hold. A run removes or cuts only what it wrote and can replace; `config.json` lists that under
"written". A finished result is copied to `earlier/` before it is outdated. In doubt, the run refuses.
"""

import contextlib
import hashlib
import itertools
import os
import platform
import secrets
import shlex
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, TextIO

from cleanrl_utils import __version__, config
from cleanrl_utils.errors import RunError, UsageError, require
from cleanrl_utils.storage import checkpoint, csv_logs, layout, script_code, trust
from cleanrl_utils.storage.layout import CHECKPOINT, CONFIG, EARLIER, EPISODES, EVALUATIONS, STATE, SUMMARY, VIDEOS
from cleanrl_utils.system import files
from cleanrl_utils.system.console import say

_LIBRARIES = ("torch", "numpy", "gymnasium", "envpool", "ale-py", "stable-baselines3")


class RunFolder:
    """Holds the folder's lock. Nothing in the folder changes before `begin`, and `release` undoes a false start."""

    def __init__(self, args: Any, algorithm: str, script: Path) -> None:
        self.args, self.algorithm, self.script = args, algorithm, script
        self.path = Path(os.path.expanduser(args.run_dir or "runs"))
        self.saved: dict[str, Any] = {}
        self.state: dict[str, Any] | None = None
        self.name, self.run_id = "", secrets.token_hex(6)
        self.origin: str | None = None  # how the model of `--load-model` was trained
        self.finished = False
        self.episodes: list[Any] = []  # those logged before the checkpoint; the last ones, if the file is intact
        self._episodes_size: int | None = None  # of an intact file, at the checkpoint
        self.event_sizes: dict[str, int] = {}  # likewise
        self.new_events = ""
        self._written: dict[str, Any] = {"checkpoint": False, "events": [], "outputs": {}}
        self._sources = script_code.collect(script, args.env_id, Path()) if script.is_file() else {}
        self._code = list(script_code.collect(script).values()) if script.is_file() else []  # without the environment's
        self._made: list[Path] = []
        self._lock: TextIO | None = None

    def claim(self) -> None:
        if self.args.capture_video:
            files.require_writable(VIDEOS, "--capture-video")
        files.require_writable(self.path, "--run-dir")
        try:
            if not self.args.run_dir:
                self.name = self._new_name(self.path)
                self.path /= self.name
            self._make(self.path)
            self._take_lock()
            if (self.path / CONFIG).exists():
                return self._read()
            results = (layout.EVENTS, EPISODES, EVALUATIONS, CHECKPOINT, SUMMARY, f"*{layout.SUFFIX}")
            require(
                not any(any(self.path.glob(pattern)) for pattern in results),
                f"--run-dir: {self.path} holds results but no {CONFIG}; choose another folder",
            )
            self.name = self.name or self._new_name()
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

    def _new_name(self, *parents: Path) -> str:
        """The first second, from now on, whose folders no other run has taken."""
        stem = f"{files.safe_name(self.args.env_id)}__{files.safe_name(self.args.exp_name)}__{self.args.seed}"
        if self.args.capture_video:
            parents = *parents, VIDEOS
        names = (f"{stem}__{second}" for second in itertools.count(int(time.time())))
        return next(name for name in names if all(self._make(parent / name) for parent in parents))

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
            say("warning: this file system has no locks, so a second process here will not be refused.")
        if is_new:
            self._made.append(path)

    def require_ours(self) -> None:
        """Before every write. The open lock file identifies the folder, which may have been renamed or replaced."""
        assert self._lock
        with contextlib.suppress(OSError):  # there is no /proc, or the file system does not answer just now
            folder = Path(f"/proc/self/fd/{self._lock.fileno()}").readlink().parent
            if folder != self.path.resolve() and (folder / CONFIG).exists():
                self.path = folder
                say(f"The run folder has moved to {folder}.")
        with contextlib.suppress(OSError):
            lock, is_ours = self.path / layout.LOCK, (self.path / CONFIG).exists()
            if is_ours and not lock.exists() and self.run_id in (self.path / CONFIG).read_text():
                self._lock.close()
                self._take_lock()
                self._made.clear()
            if not (is_ours and lock.exists() and os.path.samestat(lock.stat(), os.fstat(self._lock.fileno()))):
                raise RunError(f"{self.path} has been deleted or replaced, so this run stops and writes nothing there")

    def _read(self) -> None:
        self.saved = layout.read_config(self.path)
        config.require_same_experiment(self.path, self.saved, self.args, self.algorithm)
        require_same_script(self.path, self.saved, self.script)
        self.name = files.safe_name(self.saved["run_name"], limit=240)
        self.run_id = self.saved.get("wandb_id") or self.run_id
        self.origin = self.saved.get("origin")
        self._written = self.saved.get("written") or self._written_by_version_1(self.saved["args"])
        summary = layout.read_summary(self.path)
        before, now = self.saved["args"]["total_timesteps"], self.args.total_timesteps
        has_model = any((self.path / name).exists() for name in self._models())
        if summary and now == before and (has_model or not self.args.save_model):
            self.finished = True
            return

        self.state = checkpoint.read_state(self.path / CHECKPOINT)
        if self.state is None:
            require(not summary, f"{self.path} is finished and its checkpoint is gone; choose another --run-dir")
            require(
                not self._written["checkpoint"],
                f"{self.path / CHECKPOINT / STATE} is missing and the run was left untouched; "
                "put back a copy, or start again in another --run-dir",
            )
            say("This run ended before its first checkpoint, so it starts again from step 0.")
        else:
            self._read_progress(self.state, before, now)
        for name in (CHECKPOINT, layout.SNAPSHOTS, EPISODES, *self._written["events"]):
            path = self.path / name
            require(not path.exists() or os.access(path, os.W_OK), f"{path} is read-only; allow writing to it")

    def _written_by_version_1(self, flags: dict[str, Any]) -> dict[str, Any]:
        """Those runs kept no list, so their files are told by name."""
        model = self.path / layout.model_name(flags["exp_name"])
        outputs = [model, self.path / layout.REPLAY] if flags.get("capture_video") else [model]
        return {
            "checkpoint": (self.path / CHECKPOINT).exists() or model.exists(),
            "events": [path.name for path in layout.event_files(self.path)],
            "outputs": {path.name: _digest(path.read_bytes()) for path in outputs if path.is_file()},
        }

    def _read_progress(self, state: dict[str, Any], before: int, now: int) -> None:
        step = state["counters"]["global_step"]
        if now != before:
            require(
                now >= step,
                f"--total-timesteps {now} is below the {step:,} steps that {self.path} has done; give {step} or more",
            )
            say(
                f"{'Extending' if now > before else 'Shortening'} the run from {before:,} to {now:,} steps. Its "
                "schedules (exploration, annealing) now follow the new total, so they may jump."
            )
        for name, size in state["log_sizes"].items():
            if Path(name).name != name or not (self.path / name).exists():
                say(f"warning: {name} is missing, so the curves will lack a part of this run.")
            elif name != EPISODES:
                self.event_sizes[name] = size

        path = self.path / EPISODES
        require(
            path.exists(),
            f"{path} is missing; put back a copy, or go on without its episodes after: touch {shlex.quote(str(path))}",
        )
        size = state["log_sizes"].get(EPISODES, 0)
        if "episodes" in state and (last := csv_logs.last_rows_if_intact(path, size, state["episodes"])) is not None:
            self.episodes, self._episodes_size = last, size
            return
        self.episodes = [row for row in csv_logs.read(path).tolist() if row[0] <= step]
        logged = state.get("episodes", len(self.episodes))
        if csv_logs.is_as_written(path):
            del self.episodes[logged:]
        if len(self.episodes) != logged:
            say(f"warning: {path} has {len(self.episodes):,} episodes, not {logged:,}, so reports leave this run out.")

    def lineage(self) -> str:
        """A digest of the code that trains the run and of its starting model, by which a later run knows its own."""
        return script_code.digest(*self._code, f"origin = {self.origin!r}".encode())

    def new_config(self, device: str, step: int) -> dict[str, Any]:
        identity = {"run_name": self.name, "wandb_id": self.run_id}
        new = _describe(self.args, self.algorithm, self.script, device)
        earlier = [start for start in layout.starts(self.saved) if start["step"] < step] if step else []
        start = {"step": step, "total": self.args.total_timesteps, "device": device, "versions": new["versions"]}
        start["elsewhere"] = script_code.elsewhere(self._sources, self.args.env_id)
        return new | identity | {"starts": [*earlier, start], "origin": self.origin, "lineage": self.lineage()}

    def begin(self, new_config: dict[str, Any], step: int) -> None:
        """Take the folder back to its checkpoint, and write `config.json` and a copy of the script.

        A kill between any two of these changes leaves a run that continues.
        """
        self._made.clear()
        if summary := layout.read_summary(self.path):
            self._keep_result(summary["global_step"])
            (self.path / SUMMARY).unlink()
        for name in set(self._written["events"]) - self.event_sizes.keys():
            with contextlib.suppress(FileNotFoundError):  # not deleted: a TensorBoard that is reading it would stall
                os.truncate(self.path / Path(name).name, 0)
        second = max(int(time.time()), layout.last_start(self.path) + 1)  # TensorBoard reads them in order of name
        self.new_events = f"events.out.tfevents.{second:010}.{socket.gethostname()}.{os.getpid()}.0"
        self._config = new_config
        self._note(checkpoint=self.state is not None, events=[*self.event_sizes, self.new_events])
        self._note_state("running")

        if self._episodes_size:
            os.truncate(self.path / EPISODES, self._episodes_size)
        else:
            table = "".join([csv_logs.HEADER, *map(csv_logs.line, self.episodes)])
            self._store({EPISODES: table.encode()}, csv_logs.is_as_written)
        for source in script_code.signed(self._sources):
            trust.remember(source)
        for name, source in self._sources.items():
            copy = self.path / name
            if copy.exists() and copy.read_bytes() != source:
                self._keep(copy, copy.with_name(f"{copy.stem}.before-step-{step}.py"))
        script_code.write(self._sources, self.path)

    def _note(self, **written: Any) -> None:
        self._written |= written
        files.write_json(self.path / CONFIG, self._config | {"written": self._written})

    def _note_state(self, state: str) -> None:
        """For `status`, which reads the lock file once no process holds it. A start that was refused notes nothing."""
        if self._lock and self.new_events:
            with contextlib.suppress(OSError):
                os.ftruncate(self._lock.fileno(), 0)
                os.write(self._lock.fileno(), state.encode(errors="replace"))

    def _keep(self, path: Path, wanted: Path) -> None:
        """Copy a file that is about to be replaced, and that the run could not write again."""
        files.write(kept := _unused(wanted), path.read_bytes())
        say(f"{path} has changed; what it held is kept as {kept.relative_to(self.path)}.")

    def _keep_result(self, step: int) -> None:
        """The copy is a finished run of its own, for `enjoy`, a report or an upload."""
        script = layout.script_copy(self.path, self.saved)
        names = [EPISODES, EVALUATIONS, layout.BEST, *self._written["outputs"]]
        if script.is_file():
            names += script_code.every_version(script, self.args.env_id)
        if not self._models():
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

    def _models(self) -> list[str]:
        return [name for name in self._written["outputs"] if name.endswith(layout.SUFFIX)]

    def _store(self, contents: Mapping[str, bytes | None], is_ours: Callable[[Path], bool]) -> None:
        """Write these files, or for None remove them. A user's file of such a name is never lost."""
        for name, content in contents.items():
            path = self.path / name
            if content is not None:
                if path.is_file() and path.read_bytes() != content and not is_ours(path):
                    self._keep(path, self.path / EARLIER / name)
                files.write(path, content)
                files.sync_folder(path.parent)
            elif path.is_file() and is_ours(path):
                path.unlink()

    def _publish(self, outputs: Mapping[str, bytes | None]) -> None:
        """`_store` for the final model and video, which are known by their digests."""
        known = self._written["outputs"]
        self._store(
            outputs, lambda path: path.parent == self.path and _digest(path.read_bytes()) == known.get(path.name)
        )
        others = {name: digest for name, digest in known.items() if name not in outputs}
        self._note(outputs=others | {name: _digest(content) for name, content in outputs.items() if content})

    def release(self) -> None:
        for path in reversed(self._made):
            with contextlib.suppress(OSError):  # another run has put something there since
                path.rmdir() if path.is_dir() else path.unlink()
        if self._lock:
            self._lock.close()


def require_same_script(folder: Path, saved: dict[str, Any], script: Path) -> None:
    """It may have been edited, or renamed, but not both."""
    copy = layout.script_copy(folder, saved)
    require(
        copy.name == script.name or not copy.is_file() or copy.read_bytes() in script_code.collect(script).values(),
        f"{folder} was trained by {copy.name}, not {script.name}; choose another folder, or go on with its copy:\n"
        + shlex.join(["python", str(copy), "--resume", str(folder)]),
    )


def _describe(args: Any, algorithm: str, script: Path, device: str) -> dict[str, Any]:
    """The part of `config.json` that each start of a run writes anew."""
    versions = {"python": platform.python_version(), "onefile-rl": __version__}
    for name in _LIBRARIES:
        versions[name] = next((found.version for found in metadata.distributions(name=name)), "not installed")
    defaults, commit = config.plain_flags(type(args)()), ""
    with contextlib.suppress(OSError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(command, cwd=script.parent, capture_output=True, text=True).stdout.strip()
    return {
        "format_version": layout.FORMAT_VERSION,
        "algorithm": algorithm,
        "script": script.name,
        "args": config.plain_flags(args),
        "defaults": defaults,  # a report takes a run from before a flag was added to have had that flag's default
        "free_flags": config.free_flags(args),
        "device": device,
        "versions": versions,
        "git_commit": commit or None,
    }


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _unused(path: Path) -> Path:
    others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], others) if not candidate.exists())
