"""Reading a run's logs: its tables, which people open in spreadsheets and save again, and TensorBoard's event files."""

import contextlib
import csv
import functools
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from cleanrl_utils.errors import UsageError

Kinds = Mapping[str, Any]  # each column that is wanted: int, float, or object for text
EPISODE = {"global_step": int, "return": float, "length": int, "wall_time": float}
HEADER = ",".join(EPISODE) + "\n"
_HEADER_LINES = 20  # a title or export details may stand above the columns' names
RECENT_BYTES = 1 << 19
_HEAD = 12
_OWN_ROWS = re.compile(rb"(?:\d+,[-+.\w]+,\d+,[.\d]+\n)*+[-+.,\de]*")  # the last may be unfinished


def line(episode: tuple[int, float, int, float]) -> str:
    step, score, length, wall_time = episode
    return f"{step},{round(score, 6)},{length},{wall_time:.3f}\n"


def is_as_written(path: Path) -> bool:
    """Whether `episodes.csv` holds nothing but the run's own rows, so that writing it anew loses no one's work."""
    header, _, rows = path.read_bytes().rstrip(b"\0").partition(b"\n")
    return HEADER.encode().startswith(header) and bool(_OWN_ROWS.fullmatch(rows))


def last_rows_if_intact(path: Path, size: int, count: int) -> list[Any] | None:
    """The last 100 episodes within `size` bytes, if the file is as written and has `count` there. It is streamed."""
    with path.open("rb") as file:
        if file.readline() != HEADER.encode():
            return None
        last, left = deque[bytes](maxlen=100), count
        size -= file.tell()
        while lines := file.readlines(1 << 20):
            if not _OWN_ROWS.fullmatch(b"".join(lines)):
                return None
            last.extend(wanted := lines[:left])
            left, size = left - len(wanted), size - sum(map(len, wanted))
    if left or size:
        return None
    return [tuple(kind(cell) for kind, cell in zip(EPISODE.values(), row.split(b","), strict=True)) for row in last]


def read(path: Path, kinds: Kinds = EPISODE, last: int = 0) -> np.ndarray:
    """The wanted columns, in the order of the first. With `last`, at least that many of the latest rows.

    A last row that a kill or a power cut left unfinished is not one.
    """
    try:
        text = path.read_text(encoding="utf-8-sig").rstrip("\0")
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror})") from None
    key = next(iter(kinds))
    if ",".join(kinds).startswith(text.strip()):
        return np.array([], list(kinds.items()))
    # NumPy reads a plain file many times as fast. Some of its releases only warn of a fraction in a whole number.
    with contextlib.suppress(ValueError, KeyError, Warning), warnings.catch_warnings(action="error"):
        header, rows = text.strip().split("\n", 1)
        types = [(name, kinds.get(name, object)) for name in header.split(",")]
        lines = rows.rsplit("\n", 2 * last)[-2 * last :] if last else rows.split("\n")  # enough to show their order
        table = np.loadtxt(lines, types, comments=None, delimiter=",", ndmin=1)
        if (table[key][:-1] <= table[key][1:]).all() and '"' not in rows:
            return table[list(kinds)]
    try:
        table = np.array(_values(*_cells(text, kinds), kinds), list(kinds.items()))
    except _BadCell as error:
        raise UsageError(f"{path}, line {error.args[0]}: {error.args[1]}") from None
    except csv.Error as error:
        raise UsageError(f"{path} is not a table ({error}); put back a copy") from None
    return table[np.argsort(table[key], kind="stable")]


class _BadCell(Exception):
    """Its arguments are the line's number, and what is wrong there."""


def _cells(text: str, kinds: Kinds) -> tuple[dict[int, list[str]], str]:
    """The wanted cells of each row that has any, by line, and their separator. The header names the most columns."""
    lines = text.splitlines(keepends=True)
    candidates = [
        (number, separator, ["_".join(name.lower().split()) for name in row])
        for number, line in enumerate(lines[:_HEADER_LINES], 1)
        for separator in ",;\t"
        for row in csv.reader([line], delimiter=separator, skipinitialspace=True)
    ]
    first, separator, names = max(candidates, key=lambda candidate: len(kinds.keys() & candidate[2]))
    for name in kinds:
        if names.count(name) != 1:
            fault = f"there is {'more than one' if name in names else 'no'} column {name}"
            raise _BadCell(first, f"{fault}; the header must name {', '.join(kinds)}")
    places, cells = [names.index(name) for name in kinds], {}
    reader = csv.reader(lines[first:], delimiter=separator)
    for row in reader:
        number = first + reader.line_num
        if any(map(str.strip, row[len(names) :])):
            raise _BadCell(number, f"there are {len(row)} cells under {len(names)} columns; mend that row")
        row += [""] * (len(names) - len(row))
        wanted = [row[place].strip(' \t"') for place in places]
        if any(wanted) and (row[max(places)].strip() or lines[number - 1].endswith("\n")):
            cells[number] = wanted
    return cells, separator


def _values(cells: dict[int, list[str]], separator: str, kinds: Kinds) -> list[tuple[Any, ...]]:
    """A file writes all its numbers one way. Where a column of whole numbers would show thousands separators, marks
    are taken for those only if nothing else fits. Commas between cells show that a point is the decimal mark.
    """
    faults, decimal_commas = [], [_way(",", "")] if int in kinds.values() else []
    points: list[Any] = [float] if separator == "," or int in kinds.values() else []
    for ways in (points, decimal_commas, [_way(".", ","), _way(",", ".")]):
        readings = []
        for way in ways:
            try:
                readings.append([_row(number, row, kinds, way) for number, row in cells.items()])
            except _BadCell as fault:
                faults.append(fault)
        if readings:
            for (number, row), one, other in zip(cells.items(), readings[0], readings[-1], strict=True):
                if one != other:
                    advice = "save it without thousands separators"
                    raise _BadCell(number, f"in {' '.join(row)}, either . or , could be the decimal mark; {advice}")
            return readings[0]
    raise max(faults, key=lambda fault: fault.args[0])  # of the way that fitted longest


def _way(decimal: str, thousands: str) -> Callable[[str], float]:
    """Reads numbers that have these marks."""
    groups = re.compile(rf"^[-+]?[1-9]\d{{0,2}}(?:[{thousands}\s'\u2019]\d{{3}})+(?!\d)")

    def number(cell: str) -> float:
        cell = groups.sub(lambda match: re.sub(r"[^-\d]", "", match[0]), cell.replace("\u2212", "-"))
        if decimal == "," and "." in cell:
            raise ValueError
        return float(cell.replace(decimal, "."))

    return number


def _row(line: int, cells: list[str], kinds: Kinds, number: Callable[[str], float]) -> tuple[Any, ...]:
    values: list[Any] = []
    for cell, (name, kind) in zip(cells, kinds.items(), strict=True):
        try:
            values.append(cell if kind is object else number(cell))
            if kind is int and not (values[-1].is_integer() and abs(values[-1]) < 2**63):
                raise ValueError
        except ValueError:
            found, wanted = repr(cell[:40]) if cell else "empty", "whole number" if kind is int else "number"
            raise _BadCell(line, f"{name} is {found}, not a {wanted}; mend that row") from None
    return tuple(values)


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
