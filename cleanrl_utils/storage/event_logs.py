"""Reading TensorBoard's event files."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

RECENT_BYTES = 1 << 19
_HEAD = 12


def newest_first(paths: list[Path], tag: str, last_bytes: int | None = None) -> Iterator[tuple[int, float]]:
    """Each step and value of `tag`. `paths` are in the order of writing, and only `last_bytes` of each are read.

    Nearly all of a run's file is episodes, and TensorBoard's own loader decodes and checksums every record in Python.
    Here the bytes are searched for the tag, and only the records that hold it are decoded. A record is its length in
    8 bytes, a checksum of those in 4, the event, and another checksum.
    """
    for path in reversed(paths):
        for event in _events(_end_of(path, last_bytes), tag.encode(errors="replace")):
            for value in event.summary.value:
                if value.tag == tag and (number := _scalar(value)) is not None:
                    yield event.step, number


def tags(paths: list[Path]) -> set[str]:
    """Those of the scalars near the end of each file."""
    events = (event for path in paths for event in _events(_end_of(path, RECENT_BYTES), b""))
    return {value.tag for event in events for value in event.summary.value if _scalar(value) is not None}


def curves_only(path: Path) -> bytes:
    """An event file without its text, images and graphs, which may hold paths."""
    data, start, kept = path.read_bytes(), 0, []
    while (end := start + _HEAD + int.from_bytes(data[start : start + 8], "little") + 4) <= len(data):
        with contextlib.suppress(DecodeError):  # as after a power cut
            event = Event.FromString(data[start + _HEAD : end - 4])
            is_curve = event.summary.value and None not in map(_scalar, event.summary.value)
            if is_curve or event.HasField("file_version"):
                kept.append(data[start:end])
        start = end
    return b"".join(kept)


def _end_of(path: Path, size: int | None) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size) if size else 0)
        return file.read()


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return value.simple_value
    numbers = [*value.tensor.float_val, *value.tensor.double_val]
    return numbers[0] if len(numbers) == 1 else None


def _events(data: bytes, text: bytes) -> Iterator[Any]:
    """The whole records that hold `text`, last first."""
    start = len(data)
    while (found := data.rfind(text, 0, start)) > 0 and (start := _record_before(data, found)) >= 0:
        end = start + _HEAD + int.from_bytes(data[start : start + 8], "little")
        if end + 4 <= len(data):
            with contextlib.suppress(DecodeError):  # as after a power cut
                yield Event.FromString(data[start + _HEAD : end])


def _record_before(data: bytes, place: int) -> int:
    """Where the last record before `place` starts, or -1. The upper half of a length is zero."""
    while (start := data.rfind(b"\0\0\0\0", 0, place) - 4) >= 0:
        if data[start + 8 : start + _HEAD] == _checksum(data[start : start + 8]):
            return start
        place = start + 7
    return -1


@functools.lru_cache(maxsize=4096)
def _checksum(length: bytes) -> bytes:
    return int(masked_crc32c(length)).to_bytes(4, "little")
