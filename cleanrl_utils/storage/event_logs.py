"""Reading scalars from TensorBoard's event files.

A file is a series of records: a length in 8 bytes, a checksum of those in 4, the event, and its checksum in 4. Nearly
all of a run's records are episodes. TensorBoard's own reader takes 1.5 s for each 100,000 and cannot start near the
end, so this module searches the bytes for a tag and decodes only the records that contain it.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

RECENT_BYTES = 1 << 19
checksum = functools.lru_cache(4096)(masked_crc32c)  # of a length, and few lengths occur


def newest_first(paths: list[Path], tag: str, last_bytes: int | None = None) -> Iterator[tuple[int, float]]:
    """Each step and value of `tag`. `paths` are in the order of writing, and only `last_bytes` of each are read."""
    for path in reversed(paths):
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - last_bytes) if last_bytes else 0)
            data = file.read()
        for _, event in records(data, tag.encode(errors="replace")):
            for value in event.summary.value:
                if value.tag == tag and (number := scalar(value)) is not None:
                    yield event.step, number


def curves_only(path: Path) -> bytes:
    """An event file without its text, images and graphs, which may contain paths."""
    kept = [
        record
        for record, event in records(path.read_bytes(), b"")
        if event.file_version or (event.summary.value and None not in map(scalar, event.summary.value))
    ]
    return b"".join(reversed(kept))


def scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return value.simple_value
    numbers = [*value.tensor.float_val, *value.tensor.double_val]
    return numbers[0] if len(numbers) == 1 else None


def records(data: bytes, text: bytes) -> Iterator[tuple[bytes, Any]]:
    """The bytes and the event of each whole record that contains `text`, last first."""
    place = data.rfind(text)
    while place > 0 and (start := data.rfind(b"\0\0\0\0", 0, place) - 4) >= 0:  # the upper half of a length is zero
        length = data[start : start + 8]
        if int.from_bytes(data[start + 8 : start + 12], "little") != checksum(length):
            place = start + 7  # no record starts here
            continue
        end = start + 16 + int.from_bytes(length, "little")
        if end <= len(data):
            with contextlib.suppress(DecodeError):  # as after a power cut
                yield data[start:end], Event.FromString(data[start + 12 : end - 4])
        place = data.rfind(text, 0, start)
