"""A run's episodes, evaluations and logged tags, as arrays."""

import contextlib
import difflib
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.report._runs import Result, Series
from cleanrl_utils.storage import _episodes, _layout
from cleanrl_utils.system import _events, _spreadsheet

_EVALUATION_KINDS = {"global_step": int, "split": str, "return": float}
_HELD_OUT_TAG = "eval/test_levels_return"
_GROUPS = 2000  # a multiple of the curves' bins, so that no group lies in two
MOST_POINTS = 100  # of a tag's curve


def _columns(path: Path, kinds: _spreadsheet.Kinds) -> list[np.ndarray]:
    """Arrow reads a plain file quickly. Any other goes to the reader that knows spreadsheets, and names faults."""
    import pyarrow
    from pyarrow import csv

    types = {name: {int: "int64", float: "float64", str: "string"}[kind] for name, kind in kinds.items()}
    with contextlib.suppress(pyarrow.ArrowInvalid, OSError, UnicodeError):
        table = csv.read_csv(
            pyarrow.py_buffer(path.read_bytes()),
            csv.ReadOptions(use_threads=False),
            convert_options=csv.ConvertOptions(column_types=types, null_values=[]),
        )
        if all(table.column_names.count(name) == 1 for name in kinds):
            return [table[name].to_numpy() for name in kinds]
    rows = _spreadsheet.read(path, kinds)
    return [np.array([row[i] for row in rows], kind) for i, kind in enumerate(kinds.values())]


def read_episodes(run: Result) -> None:
    """Fill in the episodes, in the order of their steps."""
    path = run.path / _layout.EPISODES
    steps, returns, _, seconds = _columns(path, _episodes.KINDS)
    if run.finished:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 1))
            require(file.read() != b"\0", f"{path} ends in NUL bytes, as after a power cut; put back a copy")
    for name, values in (("return", returns), ("wall_time", seconds)):
        for bad in np.flatnonzero(~np.isfinite(values))[:1]:
            raise UsageError(f"{path}: the episode that ended at step {steps[bad]} has {values[bad]} as its {name}")
    order = np.argsort(steps, kind="stable") if (steps[1:] < steps[:-1]).any() else slice(None)
    run.steps, run.returns, run.seconds = steps[order], returns[order], seconds[order]
    if not run.finished and len(steps):
        run.summary = {"global_step": int(steps.max()), "wall_time": float(seconds.max())}


def ends_early(run: Result) -> bool:
    """Whether the episodes stop far sooner than their pace explains, as when a spreadsheet has cut off the rest."""
    return len(run.steps) > 100 and run.summary["global_step"] - run.steps[-1] > max(
        10 * np.diff(run.steps, prepend=0).max(), run.summary["global_step"] / 100
    )


def condense(run: Result, windows: Iterable[int | None]) -> None:
    """Keep only the means of neighbouring episodes. Scores over `windows`, and curves by step, stay exact."""
    if len(run.steps) > _GROUPS:
        edges = np.searchsorted(run.steps, np.arange(_GROUPS) * run.summary["global_step"] / _GROUPS)
        cuts = np.searchsorted(run.steps, [run._cut(window) for window in windows], "right")
        starts = np.setdiff1d([0, *edges, *cuts], len(run.steps))
        run.counts = np.diff(starts, append=len(run.steps))
        columns = (run.steps, run.returns, run.seconds)
        run.steps, run.returns, run.seconds = (np.add.reduceat(column, starts) / run.counts for column in columns)


def _means(steps: np.ndarray, values: np.ndarray, groups: np.ndarray) -> Series:
    _, index, counts = np.unique(groups, return_inverse=True, return_counts=True)
    return np.bincount(index, steps) / counts, np.bincount(index, values) / counts


def _series(steps: np.ndarray, values: np.ndarray) -> Series:
    is_dense = len(np.unique(steps)) > MOST_POINTS
    return _means(steps, values, steps * MOST_POINTS // (steps.max() + 1) if is_dense else steps)


def _logged(run: Result, tag: str) -> Series:
    points = _events.newest_first(_layout.event_files(run.path), tag)
    steps, values = np.fromiter(itertools.chain.from_iterable(points), float).reshape(-1, 2).T
    return steps, values


def read_metrics(run: Result, tags: Sequence[str], problems: list[str]) -> None:
    for tag in tags:
        steps, values = _logged(run, tag)
        if not (finite := np.isfinite(values)).all():
            problems.append(f"Not drawn: {run.path} has {(~finite).sum():,} values of {tag} that are not finite")
        if finite.any():
            run.metrics[tag] = _series(steps[finite], values[finite])


def read_held_out(run: Result, problems: list[str]) -> None:
    """A run from before `evaluations.csv`, or one that began then, has its evaluations in TensorBoard's files only."""
    if not run.flags.get("num_levels") and run.evaluation_score(held_out=True) is None:
        return
    points = dict(zip(*_logged(run, _HELD_OUT_TAG), strict=True))
    if (run.path / _layout.EVALUATIONS).exists():
        try:
            steps, splits, returns = _columns(run.path / _layout.EVALUATIONS, _EVALUATION_KINDS)
            test = splits == "test"
            points |= dict(zip(*_means(steps[test], returns[test], steps[test]), strict=True))
        except UsageError as error:
            problems.append(f"Passed over: {error}")
    if (final := run.evaluation_score(held_out=True)) is not None:
        points[run.summary["global_step"]] = final
    if finite := [point for point in points.items() if np.isfinite(point[1])]:
        run.held_out = _series(*np.array(finite, float).T)


def require_logged(runs: list[Result], tags: Sequence[str]) -> None:
    for tag in tags:
        if not any(next(_events.newest_first(_layout.event_files(run.path), tag), None) for run in runs):
            samples = {run.version.digest: run for run in runs if _layout.event_files(run.path)}.values()
            known = sorted(_events.tags([path for run in samples for path in _layout.event_files(run.path)]))
            close = difflib.get_close_matches(tag, known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"they logged {', '.join(known) or 'nothing'}"
            raise UsageError(f"--metric: no run of this report has logged {tag}; {hint}")
