"""Parsing a CSV file as a spreadsheet saves it, with any separator, number format, title, comments or column order."""

import csv
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils.errors import UsageError, require

HEADER_LINES = 20  # a title may stand above the header
GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d?\d?([{mark}\s'\u2019]\d\d\d)+([^\d{mark}]\d*)?") for mark in ("", ".", ",")}


def parse(path: Path, text: str, kinds: Mapping[str, Any]) -> np.ndarray:
    """As `csv_logs.read`. A file writes all its numbers in one format, so this looks for the one that fits them all."""
    try:
        cells, separator = find_cells(path, text, list(kinds))
    except csv.Error as error:
        raise UsageError(f"{path} is not a table ({error}); put back a copy") from None

    # A row of units under the header has no number in it.
    first = [cell for _, name, cell in cells[: len(kinds)] if kinds[name] is not object]
    if any(first) and not any(re.match(r"(?i)[-+\u2212]?([.,]?\d|inf$|nan$)", cell) for cell in first):
        cells = cells[len(kinds) :]

    # A format is a decimal mark and a thousands separator. Those in one list are equally likely.
    candidates = [[(".", ","), (",", ".")]]
    if int in kinds.values():  # if the file had thousands separators, its steps would show them
        candidates = [[(".", "")], [(",", "")], *candidates]
    elif separator == ",":
        candidates = [[(".", "")], *candidates]
    readings = []
    for formats in candidates:
        readings += [[convert(cell, kinds[name], *marks) for _, name, cell in cells] for marks in formats]
        if fitting := [values for values in readings if None not in values]:
            break
    else:
        line, name, cell = cells[max(values.index(None) for values in readings)]  # of the format that fitted longest
        wanted = "whole number" if kinds[name] is int else "number"
        raise UsageError(f"{path}, line {line}: {name} is {cell[:40]!r}, not a {wanted}; fix that row")

    for (line, _, cell), one, other in zip(cells, fitting[0], fitting[-1], strict=True):
        if one is not other and one != other:
            raise UsageError(
                f"{path}, line {line}: in {cell}, either . or , could be the decimal mark; "
                "save it without thousands separators"
            )
    columns = [fitting[0][start :: len(kinds)] for start in range(len(kinds))]
    return np.array(sorted(zip(*columns, strict=True), key=lambda row: row[0]), list(kinds.items()))


def find_cells(path: Path, text: str, wanted: list[str]) -> tuple[list[tuple[int, str, str]], str]:
    """The line, column and text of each cell in the `wanted` columns, row by row; and the file's separator."""
    lines = ["\n" if re.match(r'\s*"?#', line) else line for line in text.splitlines(keepends=True)]  # no comments
    headers = [
        (number, separator, ["_".join(name.lower().split()) for name in row])
        for number, line in enumerate(lines[:HEADER_LINES], 1)
        for separator in ",;\t"
        for row in csv.reader([line], delimiter=separator, skipinitialspace=True)
    ]
    start, separator, names = max(headers, key=lambda header: len(set(wanted) & set(header[2])))
    for name in wanted:
        require(names.count(name) == 1, f"{path}, line {start}: the header must have exactly one column {name}")

    cells = []
    reader = csv.DictReader(lines[start:], names, delimiter=separator, restval="")
    for row in reader:
        line = start + reader.line_num
        if "".join(row.get(None, ())).strip():
            raise UsageError(f"{path}, line {line}: there are more cells than columns; fix that row")
        found = [(line, name, row[name].strip(' \t"')) for name in wanted]
        is_cut_short = not found[-1][2] and not lines[line - 1].endswith("\n")  # the run was killed as it wrote
        if any(cell for _, _, cell in found) and not is_cut_short:
            cells += found
    return cells, separator


def convert(cell: str, kind: Any, decimal: str, thousands: str) -> Any:
    """The cell's value, or None if it is not a number of that kind in that format."""
    if kind is object:
        return cell
    cell = cell.replace("\u2212", "-")
    if GROUPED[thousands].fullmatch(cell):
        cell = re.sub(rf"[{thousands}\s'\u2019]", "", cell)
    if decimal == "," and "." in cell:
        return None
    try:
        number = float(cell.replace(decimal, "."))
    except ValueError:
        return None
    return number if kind is float or (number.is_integer() and abs(number) < 2**63) else None
