"""`snapshots/` and `evaluations.csv`: the models and scores along a run's way.

The checkpoint holds the evaluations and the best model, so those files are only its copies. A snapshot's label names
its run and step, which tells it from a user's file.
"""

import contextlib
import re
from pathlib import Path
from typing import Any

from cleanrl_utils.errors import UsageError
from cleanrl_utils.storage import models
from cleanrl_utils.storage._layout import SNAPSHOTS

BEST = "best"
EVALUATION_FLAGS = ("eval_episodes", "eval_epsilon")  # a resume may change them, so a snapshot carries its own
COLUMNS = "global_step,split,return,length"


def name_of(step: int | str) -> str:
    return f"{SNAPSHOTS}/{step}{models.SUFFIX}"


def steps_in(folder: Path) -> list[int]:
    names = (path.stem for path in (folder / SNAPSHOTS).glob(f"*{models.SUFFIX}"))
    return sorted(int(name) for name in names if re.fullmatch("[1-9][0-9]*", name))


def is_ours(path: Path, run_id: str) -> bool:
    """Whether the run wrote this snapshot, or this `evaluations.csv`, and no one has changed it."""
    if path.suffix != models.SUFFIX:
        rows = rb"(?:,level)?\n(?:\d+,(?:train|test),[-+.\w]+,\d+(?:,\d*)?\n)*+"
        return bool(re.fullmatch(COLUMNS.encode() + rows, path.read_bytes()))
    with contextlib.suppress(UsageError):
        label = models._label(path)
        return (label.get("run"), label.get("snapshot")) == (run_id, path.stem)
    return False


def table(evaluations: list[dict[str, Any]]) -> bytes:
    has_levels = any(split["levels"] for split in evaluations)
    lines = [COLUMNS + ",level" * has_levels]
    for split in evaluations:
        levels = split["levels"] or [""] * len(split["returns"])
        for score, length, level in zip(split["returns"], split["lengths"], levels, strict=True):
            lines.append(f"{split['step']},{split['split']},{round(score, 6)},{length}" + f",{level}" * has_levels)
    return "\n".join([*lines, ""]).encode()
