"""Reading a CSV file of ours that a spreadsheet may have saved again, in any country."""

import csv
import io
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from cleanrl_utils.errors import UsageError

Kinds = Mapping[str, type]  # each column that is wanted: int, float or str
_HEADER_LINES = 20  # a title or export details may stand above the columns' names


class _BadCell(Exception):
    """Its arguments are the line's number, and what is wrong there."""


def read(path: Path, kinds: Kinds) -> list[tuple[Any, ...]]:
    """The wanted columns of every row. A last row that a kill or a power cut left unfinished is not one."""
    try:
        text = path.read_text(encoding="utf-8-sig").rstrip("\0")
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror})") from None
    if ",".join(kinds).startswith(text):
        return []
    try:
        return _values(_cells(text, kinds), kinds)
    except _BadCell as error:
        raise UsageError(f"{path}, line {error.args[0]}: {error.args[1]}") from None
    except csv.Error as error:
        raise UsageError(f"{path} is not a table ({error}); put back a copy") from None


def _header(lines: list[str], kinds: Kinds) -> tuple[int, str, list[str]]:
    """The line that names the most columns: its number, its separator and its names."""
    candidates = [
        (number, separator, ["_".join(name.lower().split()) for name in row])
        for number, line in enumerate(lines, 1)
        for separator in ",;\t"
        for row in csv.reader([line], delimiter=separator, skipinitialspace=True)
    ]
    number, separator, names = max(candidates, key=lambda candidate: len(kinds.keys() & candidate[2]))
    for name in kinds:
        if names.count(name) != 1:
            fault = f"there is {'more than one' if name in names else 'no'} column {name}"
            raise _BadCell(number, f"{fault}; the header must name {', '.join(kinds)}")
    return number, separator, names


def _cells(text: str, kinds: Kinds) -> dict[int, list[str]]:
    """The wanted cells of each row that has any, by line."""
    first, separator, names = _header(text.split("\n", _HEADER_LINES)[:_HEADER_LINES], kinds)
    places, cells = [names.index(name) for name in kinds], {}
    torn_line = 0 if text.endswith("\n") else text.count("\n") + 1
    reader = csv.reader(io.StringIO(text.split("\n", first)[-1] if first != torn_line else ""), delimiter=separator)
    for row in reader:
        number = first + reader.line_num
        if any(map(str.strip, row[len(names) :])):
            raise _BadCell(number, f"there are {len(row)} cells under {len(names)} columns; mend that row")
        row += [""] * (len(names) - len(row))
        wanted = [row[place].strip(' \t"') for place in places]
        if any(wanted) and (number != torn_line or row[max(places)].strip()):
            cells[number] = wanted
    return cells


def _values(cells: dict[int, list[str]], kinds: Kinds) -> list[tuple[Any, ...]]:
    """A file writes all its numbers one way. Marks are taken for thousands only where nothing else fits."""
    faults = []
    for ways in ([float], [_way(",", "")], [_way(".", ","), _way(",", ".")]):
        readings = []
        for way in ways:
            try:
                readings.append([_row(number, row, kinds, way) for number, row in cells.items()])
            except _BadCell as fault:
                faults.append(fault)
        for (number, row), one, other in zip(cells.items(), *readings, strict=True) if len(readings) > 1 else ():
            if repr(one) != repr(other):
                advice = "save it without thousands separators"
                raise _BadCell(number, f"in {' '.join(row)}, either . or , could be the decimal mark; {advice}")
        if readings:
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
            value: Any = cell if kind is str else number(cell)
            if kind is int and not (value.is_integer() and abs(value) < 2**63):
                raise ValueError
        except ValueError:
            found = repr(cell[:40]) if cell else "empty"
            raise _BadCell(line, f"{name} is {found}, not a {'whole ' * (kind is int)}number; mend that row") from None
        values.append(kind(value))
    return tuple(values)
