"""Reading a run's logs: its tables, which people open in spreadsheets and save again, and TensorBoard's event files."""

import contextlib
import csv
import re
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils.errors import UsageError

Kinds = Mapping[str, Any]  # each column that is wanted: int, float, or object for text
EPISODE = {"global_step": int, "return": float, "length": int, "wall_time": float}
HEADER = ",".join(EPISODE) + "\n"
_HEADER_LINES = 20  # a title or export details may stand above the columns' names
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
