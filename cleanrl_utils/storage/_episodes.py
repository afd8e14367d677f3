"""`episodes.csv`, which people open in spreadsheets and save again."""

import csv
import io
import math
import re
from pathlib import Path

from cleanrl_utils.errors import UsageError, require

COLUMNS = ("global_step", "return", "length", "wall_time")
HEADER = ",".join(COLUMNS) + "\n"
Episode = tuple[int, float, int, float]


def line(episode: Episode) -> str:
    step, score, length, wall_time = episode
    return f"{step},{round(score, 6)},{length},{wall_time:.3f}\n"


def read(path: Path) -> list[Episode]:
    """Every episode in the file. A last row that a kill or a power cut left unfinished is not one."""
    try:
        text = path.read_text(encoding="utf-8-sig").rstrip("\0")
        rows = list(csv.reader(io.StringIO(text)))
    except (OSError, UnicodeError, csv.Error) as error:
        raise UsageError(f"{path} cannot be read as UTF-8 text ({error}); save it as CSV UTF-8") from None
    if HEADER.startswith(text):
        return []
    header = [name.strip() for name in rows[0]]
    require(
        set(COLUMNS) <= set(header),
        f"{path}, line 1: the columns {', '.join(COLUMNS)} are not all there; save it as CSV, with commas",
    )
    places, episodes = [header.index(name) for name in COLUMNS], []
    for number, row in enumerate(rows[1:], 2):
        try:
            step, score, length, wall_time = (float(row[place]) for place in places)
            if not (step.is_integer() and length.is_integer() and math.isfinite(wall_time)) or len(row) > len(header):
                raise ValueError
            episodes.append((int(step), score, int(length), wall_time))
        except (ValueError, IndexError):
            is_torn = number == len(rows) and not text.endswith("\n")
            require(
                is_torn or not "".join(row).strip(),
                f"{path}, line {number}: {','.join(row)[:80]!r} is not a plain number for each column; mend that row",
            )
    return episodes


def is_as_written(path: Path) -> bool:
    """Whether the file holds nothing but rows in the run's own form, so that writing it anew loses no one's work."""
    header, _, rows = path.read_bytes().rstrip(b"\0").partition(b"\n")
    return HEADER.encode().startswith(header) and bool(
        re.fullmatch(rb"(?:\d+,[-+.\w]+,\d+,[.\d]+\n)*+[-+.,\de]*", rows)
    )
