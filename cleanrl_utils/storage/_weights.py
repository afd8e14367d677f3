"""The model that a run folder stands for."""

import os
from decimal import Decimal, InvalidOperation
from pathlib import Path

from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.storage import _layout, _records, _snapshots, _state, checkpoint, models


def read(path: str | Path) -> tuple[models.Model, str]:
    """A model file, or a run folder's model; and which one that is, in words."""
    path = Path(os.path.expanduser(path))
    return of_run(path) if path.is_dir() else (models.read(path), "")


def of_run(folder: Path, snapshot: str | None = None) -> tuple[models.Model, str]:
    """The `snapshot`; else the final model, or the checkpoint of a run that is unfinished or saved none."""
    saved = _records.read_config(folder)
    path, which = models.path_in(folder, str(saved["args"].get("exp_name"))), ""
    is_ours = "written" not in saved or path.name in saved["written"]["outputs"]
    is_current = is_ours and path.exists() and (folder / _layout.SUMMARY).exists()
    if snapshot is not None:
        model = models.read(_find_snapshot(folder, snapshot))
        step = models._label(model.path).get("step")
        which = f"the snapshot from step {step:,}" if isinstance(step, int) else str(model.path)
    elif state := None if is_current else checkpoint.read_state(folder / _layout.CHECKPOINT):
        weights = _state.decode(next(iter(state["parts"].values())))
        model = models.Model(folder / _layout.CHECKPOINT / _layout.STATE, weights, None, {})
        which = f"the checkpoint from step {state['counters']['global_step']:,}"
    else:
        hint = "; it has snapshots" * (folder / _layout.SNAPSHOTS).exists()
        require(path.exists(), f"{folder} has no model and no checkpoint yet{hint}")
        model = models.read(path)
    return model._replace(algorithm=saved["algorithm"], flags=saved["args"] | model.flags), which


def _find_snapshot(folder: Path, wanted: str) -> Path:
    if wanted.lower() == _snapshots.BEST:
        path = folder / _snapshots.name_of(_snapshots.BEST)
        require(path.is_file(), f"{folder} has no best model; a run keeps one when it trains with --eval-every")
        return path
    try:
        step = Decimal(wanted.replace(",", ""))
        require(step.is_finite() and step.adjusted() < 18, "")
    except (InvalidOperation, UsageError):
        raise UsageError(f"--snapshot takes a step or best, not {wanted!r}") from None
    steps = _snapshots.steps_in(folder)
    require(steps, f"{folder} has no snapshots by step; a run keeps them when it trains with --save-every")
    nearest = ", ".join(map(str, sorted(sorted(steps, key=lambda other: abs(other - step))[:5])))
    require(step in steps, f"{folder} has no snapshot from step {wanted}; the nearest are {nearest}")
    return folder / _snapshots.name_of(int(step))
