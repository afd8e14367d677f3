"""Log files that are written in bulk, on the caller's thread, and that training outlives."""

import os
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

from cleanrl_utils.system._console import say

MOST_WAITING = 64 << 20  # bytes


class Appender:
    """What cannot be written now waits for the next try.

    The file is opened each time, so that one which was replaced in the meantime, as by a spreadsheet, is followed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.path.touch()
        self._waiting = bytearray()
        self._has_failed = False

    def write(self, content: bytes) -> None:
        if not self._has_failed or len(self._waiting) < MOST_WAITING:
            self._waiting += content

    def _append(self, durably: bool) -> None:
        with self.path.open("ab", buffering=0) as file:
            while self._waiting:
                del self._waiting[: file.write(self._waiting)]
            if durably:
                os.fsync(file.fileno())

    def flush(self) -> None:
        try:
            if self._waiting:
                self._append(durably=False)
        except OSError as error:
            if not self._has_failed:
                say(f"warning: cannot write to {self.path} ({error.strerror}); training goes on, and will try again.")
            self._has_failed = True

    def sync(self) -> None:
        self._append(durably=True)


class _Events:
    """Stands in for TensorBoard's writer, whose thread slows the loop down and dies of a write error."""

    def __init__(self, file: Appender) -> None:
        self._records = RecordWriter(file)
        self.flush = self.close = file.flush
        self.get_logdir = lambda: str(file.path.parent)

    def add_event(self, event: Any) -> None:
        self._records.write(event.SerializeToString())


class EventWriter(SummaryWriter):
    """Its file opens with a START event, at which a TensorBoard that is watching drops what it has from `first_step`.

    That loader passes over the first such event that it meets, so a new run writes one too.
    """

    def __init__(self, file: Appender, first_step: int) -> None:
        self._events = _Events(file)
        super().__init__(self._events.get_logdir())
        self._events.add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
        start = SessionLog(status=SessionLog.START)
        self._events.add_event(Event(wall_time=time.time(), step=first_step, session_log=start))

    def _get_file_writer(self) -> Any:
        if self.file_writer is None:
            writer: Any = FileWriter.__new__(FileWriter)
            writer.event_writer = self._events
            self.file_writer, self.all_writers = writer, {writer.get_logdir(): writer}  # type: ignore[assignment]
        return self.file_writer

    def add_together(self, scalars: dict[str, float], step: int, at: float) -> None:
        """As `add_scalar` for each, in one event."""
        event = Event(wall_time=at, step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._events.add_event(event)
