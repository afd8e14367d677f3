"""A run's logs: TensorBoard's and `episodes.csv`. They are written in bulk, and a failure does not stop training."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

from cleanrl_utils.errors import RunError
from cleanrl_utils.storage import csv_logs, layout
from cleanrl_utils.system import markdown
from cleanrl_utils.system.console import say

_MOST_WAITING = 64 << 20  # bytes


class Logs:
    """What is logged waits in memory until `flush`.

    `folder()` says where to write now. The last of `event_files` is this start's. `mirror` is None, or wandb's.
    """

    def __init__(self, folder: Callable[[], Path], event_files: list[str], step: int, mirror: Any = None) -> None:
        self._folder, self._names, self.mirror = folder, [*event_files, layout.EPISODES], mirror
        self._events, self._episodes = _Appender(folder, event_files[-1]), _Appender(folder, layout.EPISODES)
        self.writer = _EventWriter(self._events, step + 1 if step else 0)

    def hyperparameters(self, flags: dict[str, Any], step: int) -> None:
        self.writer.add_text("hyperparameters", markdown.table(["param", "value"], flags.items()), step)
        self.flush()

    def scalars(self, scalars: dict[str, float], step: int, at: float | None = None) -> None:
        """As the writer's `add_scalar` for each, in one event."""
        event = Event(wall_time=at or time.time(), step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._events.add_event(event)
        if self.mirror:
            self.mirror.log(scalars, step)

    def episode(self, step: int, score: float, length: int, wall_time: float, at: float) -> None:
        self._episodes.write(csv_logs.line((step, score, length, wall_time)).encode())
        self.scalars({"charts/episodic_return": score, "charts/episodic_length": length}, step, at)

    def flush(self) -> None:
        self._events.flush()
        self._episodes.flush()

    def sizes(self) -> dict[str, int]:
        """Flush, and give the length of each file. A resume cuts them back to it."""
        self.flush()
        paths = [self._events.folder / name for name in self._names]
        return {path.name: path.stat().st_size for path in paths if path.exists()}

    def sync(self) -> None:
        """Make the episodes survive a power cut, or raise."""
        self.flush()
        self._episodes.append(durably=True)

    def close(self) -> None:
        with contextlib.suppress(RunError):  # the folder is no longer the run's
            self.flush()


class _Appender:
    """A file that is added to. What cannot be written now waits for the next try.

    It is opened each time, so that a file which was replaced in the meantime, as by a spreadsheet, is followed.
    """

    def __init__(self, find_folder: Callable[[], Path], name: str) -> None:
        self._find_folder, self._name, self.folder = find_folder, name, find_folder()
        self._waiting = bytearray()
        self._has_failed = False

    def write(self, content: bytes) -> None:
        if not self._has_failed or len(self._waiting) < _MOST_WAITING:
            self._waiting += content

    def append(self, durably: bool) -> None:
        with (self.folder / self._name).open("ab", buffering=0) as file:
            while self._waiting:
                del self._waiting[: file.write(self._waiting)]
            if durably:
                os.fsync(file.fileno())

    def flush(self) -> None:
        self.folder = self._find_folder()
        try:
            if self._waiting:
                self.append(durably=False)
        except OSError as error:
            if not self._has_failed:
                path = self.folder / self._name
                say(f"warning: cannot write to {path} ({error.strerror}); training goes on, and will try again.")
            self._has_failed = True

    # With these it replaces TensorBoard's file writer, whose thread slows the loop down and dies of a write error.

    close = flush

    def add_event(self, event: Any) -> None:
        RecordWriter(self).write(event.SerializeToString())

    def get_logdir(self) -> str:
        return str(self.folder)


class _EventWriter(SummaryWriter):
    """Its file opens with a START event, at which a TensorBoard that is watching drops what it has from `first_step`.

    That loader passes over the first such event that it meets, so a new run writes one too.
    """

    def __init__(self, file: _Appender, first_step: int) -> None:
        self._writer: Any = FileWriter.__new__(FileWriter)
        self._writer.event_writer = file
        super().__init__(file.get_logdir())
        file.add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
        file.add_event(Event(wall_time=time.time(), step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def _get_file_writer(self) -> Any:
        self.all_writers = self.all_writers or {self.log_dir: self._writer}  # type: ignore[assignment]
        return self._writer
