"""A run's CSV files: the format of `episodes.csv`, and reading columns from any of them.

Training and `status` import this module, so it does not use pandas.
"""

import contextlib
import re
import warnings
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils.errors import UsageError

EPISODE = {"global_step": int, "return": float, "length": int, "wall_time": float}
HEADER = ",".join(EPISODE) + "\n"
OWN_ROWS = re.compile(rb"(?:\d+,[-+.\w]+,\d+,[.\d]+\n)*+[-+.,\de]*")  # a kill may have cut the last one


def rounded(score: float) -> float:
    """To 12 significant digits, which drops the noise of a sum and keeps a return of any size."""
    return float(f"{score:.12g}")


def line(episode: tuple[int, float, int, float]) -> str:
    step, score, length, wall_time = episode
    return f"{step},{rounded(score)},{length},{wall_time:.3f}\n"


def is_as_written(path: Path) -> bool:
    """Whether `episodes.csv` holds only the run's own rows, so that rewriting it loses none of a user's edits."""
    header, _, rows = path.read_bytes().rstrip(b"\0").partition(b"\n")
    return HEADER.encode().startswith(header) and bool(OWN_ROWS.fullmatch(rows))


def last_rows_if_intact(path: Path, size: int, count: int) -> list[Any] | None:
    """The last 100 episodes in the first `size` bytes, if the file is unedited and has `count` episodes there.

    The file is streamed, so that resuming a long run takes little memory.
    """
    last = deque[bytes](maxlen=100)
    with path.open("rb") as file:
        if file.readline() != HEADER.encode():
            return None
        size -= file.tell()
        while lines := file.readlines(1 << 20):
            if not OWN_ROWS.fullmatch(b"".join(lines)):
                return None
            lines = lines[:count]
            last.extend(lines)
            count -= len(lines)
            size -= sum(map(len, lines))
    if count or size:
        return None
    return np.loadtxt(last, list(EPISODE.items()), delimiter=",", ndmin=1).tolist() if last else []


def read(path: Path, kinds: Mapping[str, Any] = EPISODE, last: int = 0) -> np.ndarray:
    """A structured array of the columns in `kinds`, sorted by the first. A kind is int, float, or object for text.

    With `last`, the result may be only the end of the table, of at least that many rows.
    """
    try:
        text = path.read_text(encoding="utf-8-sig").rstrip("\0")  # a power cut can leave zeros at the end
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror})") from None
    columns = list(kinds)
    if ",".join(columns).startswith(text.strip()):
        return np.array([], list(kinds.items()))

    # NumPy reads an unedited file quickly. Some of its releases only warn about a fraction in an integer column.
    with contextlib.suppress(ValueError, KeyError, Warning), warnings.catch_warnings(action="error"):
        types = [(name, kinds.get(name, object)) for name in text[: text.index("\n")].split(",")]
        # It is fastest from a path. Of the last rows it gets more than are wanted, to show their order.
        rows = text.strip().rsplit("\n", 2 * last) if last else path
        table = np.loadtxt(
            rows, types, comments=None, delimiter=",", skiprows=1, ndmin=1, quotechar='"', encoding="utf-8"
        )
        keys = table[columns[0]]
        if (keys[:-1] <= keys[1:]).all():
            return table[columns]

    from cleanrl_utils.storage import spreadsheets

    return spreadsheets.parse(path, text, kinds)
