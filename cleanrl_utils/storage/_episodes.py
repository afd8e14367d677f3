"""`episodes.csv`, which people open in spreadsheets and save again."""

import contextlib
import itertools
import re
from pathlib import Path

from cleanrl_utils.system import _spreadsheet

KINDS = {"global_step": int, "return": float, "length": int, "wall_time": float}
COLUMNS = tuple(KINDS)
HEADER = ",".join(COLUMNS) + "\n"
Episode = tuple[int, float, int, float]
_ROWS = rb"(?:\d+,[-+.\w]+,\d+,[.\d]+\n)*+"  # in the run's own form


def line(episode: Episode) -> str:
    step, score, length, wall_time = episode
    return f"{step},{round(score, 6)},{length},{wall_time:.3f}\n"


def read(path: Path) -> list[Episode]:
    """Every episode in the file."""
    return _spreadsheet.read(path, KINDS)


def latest(path: Path, count: int) -> list[Episode]:
    """The last `count` episodes. Of a file that is as the run wrote it, only the end is read."""
    with path.open("rb") as file:
        header = file.readline()
        file.seek(max(0, path.stat().st_size - 80 * count, len(header) - 1))
        end = file.read()
    rows = end.partition(b"\n")[2]
    if header == HEADER.encode() and re.fullmatch(_ROWS, rows):
        cells = (row.split(b",") for row in rows.splitlines())
        with contextlib.suppress(ValueError):
            found = [(int(step), float(score), int(length), float(at)) for step, score, length, at in cells]
            if all(one[0] <= other[0] for one, other in itertools.pairwise(found)):
                return found[-count:]
    return sorted(read(path), key=lambda episode: episode[0])[-count:]


def is_as_written(path: Path) -> bool:
    """Whether the file holds nothing but rows in the run's own form, so that writing it anew loses no one's work."""
    header, _, rows = path.read_bytes().rstrip(b"\0").partition(b"\n")
    return HEADER.encode().startswith(header) and bool(re.fullmatch(_ROWS + rb"[-+.,\de]*", rows))
