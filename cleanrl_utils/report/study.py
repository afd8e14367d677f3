"""Reading run folders: their records, episodes, evaluations and logged tags."""

import argparse
import difflib
import itertools
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from cleanrl_utils.envs import suites
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.report import _baselines, _grouping, _provenance
from cleanrl_utils.report._runs import BINS, MOST_POINTS, Experiment, Result, Series
from cleanrl_utils.storage import csv_logs, event_logs, layout, sweeps

_FAULTS = (OSError, ValueError, KeyError, TypeError, AttributeError)  # of one damaged run; UsageError is a ValueError
_EVALUATION_KINDS = {"global_step": int, "split": object, "return": float}
_GROUPS = 2000


def load(folders: list[Path]) -> tuple[list[Experiment], list[str]]:
    """The experiments under `folders`, and a line for each run that is missing, unfinished or left out."""
    return _load(argparse.Namespace(folders=folders, score="training", name=[], order=[], metric=[], unfinished=False))


def _load(options: argparse.Namespace, condensed: bool = False) -> tuple[list[Experiment], list[str]]:
    """All that can be refused is refused before the logs are read."""
    runs, problems = _find(options.folders, options.unfinished)
    if condensed and options.reference_scores:
        _give_bounds(runs, options.reference_scores)
    experiments = _grouping.group(runs, options)
    _require_logged(runs, options.metric)
    readable = set()
    for run in _with_bar(runs, "Reading"):
        try:
            _read_episodes(run)
            if condensed:
                _condense(
                    run, [options.last_steps, _baselines.window(run) if options.baselines else None], options.bins
                )
            if options.score != "training":
                run.evaluated = _read_evaluations(run, False, problems)
            if run.flags.get("num_levels") or run.evaluation_score(held_out=True) is not None:
                run.held_out = _read_evaluations(run, True, problems)
            _read_metrics(run, options.metric, problems)
            readable.add(run.path)
        except _FAULTS as error:
            problems.append(f"Unreadable: {run.path} ({error})")
    for experiment in experiments:
        _grouping.settle(experiment, readable, problems)
    return [experiment for experiment in experiments if experiment.games or experiment.unfinished], problems


def _with_bar(items: list[Any], doing: str) -> Any:
    return tqdm(items, doing, delay=0.5, mininterval=0.1 if sys.stderr.isatty() else 5)


def _find(folders: list[Path], with_unfinished: bool) -> tuple[list[Result], list[str]]:
    """The runs, as yet without their episodes."""
    places, faults = sweeps.survey(folders)
    runs, problems = [], [f"Unreadable: {fault}" for fault in faults]
    for place in places:
        folder = place.path
        try:
            if summary := layout.read_summary(folder):
                runs.append(_run(place, summary))
            elif (folder / layout.EPISODES).exists():
                kept = [str(path.parent) for path in sorted(folder.glob(f"{layout.EARLIER}/*/{layout.SUMMARY}"))]
                problems.append(f"Unfinished: {folder}" + (f" (earlier results: {', '.join(kept)})" if kept else ""))
                if with_unfinished:
                    runs.append(_run(place, None))
            elif place.sweep:
                problems.append(f"Missing: {folder}")
        except _FAULTS as error:
            problems.append(f"Unreadable: {folder} ({error})")
    require(runs or problems, f"there are no runs under {', '.join(map(str, folders))}")
    return runs, problems


def _run(place: sweeps.Place, summary: dict[str, float] | None) -> Result:
    saved, none = layout.read_config(place.path), np.zeros(0)
    flags = saved["args"]
    require(
        isinstance(flags.get("seed"), int) and isinstance(flags["env_id"], str),
        f"{place.path / layout.CONFIG} has no seed or no game",
    )
    run = Result(
        *(place.path, saved["algorithm"], flags, summary or {"global_step": 0, "wall_time": 0}, none, none, none),
        free_flags=tuple(saved.get("free_flags", ())),
        finished=summary is not None,
        variant=place.variant,
        config=saved,
    )
    numbers = {"global_step": run.summary["global_step"], "wall_time": run.summary["wall_time"]}
    numbers |= {"evaluation": run.evaluation_score() or 0, "held-out score": run.evaluation_score(held_out=True) or 0}
    for name, value in numbers.items():
        is_number = isinstance(value, int | float) and math.isfinite(value)
        require(is_number, f"{place.path / layout.SUMMARY} has {value} as its {name}")
    run.provenance = _provenance.of(run)
    return run


def _read_episodes(run: Result) -> None:
    path = run.path / layout.EPISODES
    table = csv_logs.read(path)
    is_torn = run.finished and path.read_bytes().endswith(b"\0")
    require(not is_torn, f"{path} ends in NUL bytes, as after a power cut; put back a copy")
    for name in ("return", "wall_time"):
        for bad in table[~np.isfinite(table[name])][:1]:
            raise UsageError(
                f"{path}: the episode that ended at step {bad['global_step']} has {bad[name]} as its {name}"
            )
    run.steps, run.returns, run.seconds = table["global_step"], table["return"], table["wall_time"]
    if not run.finished and len(table):
        run.summary = {"global_step": int(run.steps[-1]), "wall_time": float(run.seconds.max())}
    if run.finished:
        logged = run.summary.get("logged_episodes")
        if logged is None:  # the first releases kept no count
            logged = len(_logged(run, "charts/episodic_return")[0]) or len(table)
        require(
            logged == len(table), f"{path} has {len(table):,} episodes where the run logged {logged}; put back a copy"
        )


def _condense(run: Result, windows: Iterable[int | None], bins: int = BINS) -> None:
    """Keep only the means of neighbouring episodes. Scores over `windows`, and curves by step, stay exact."""
    if len(run.steps) > _GROUPS:
        groups = _GROUPS - _GROUPS % bins  # so that none lies in two bins
        edges = np.searchsorted(run.steps, np.arange(groups) * run.summary["global_step"] / groups)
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
    points = event_logs.newest_first(layout.event_files(run.path), tag)
    steps, values = np.fromiter(itertools.chain.from_iterable(points), float).reshape(-1, 2).T
    return steps, values


def _read_metrics(run: Result, tags: Sequence[str], problems: list[str]) -> None:
    for tag in tags:
        steps, values = _logged(run, tag)
        if not (finite := np.isfinite(values)).all():
            problems.append(f"Not drawn: {run.path} has {(~finite).sum():,} values of {tag} that are not finite")
        if finite.any():
            run.metrics[tag] = _series(steps[finite], values[finite])


def _read_evaluations(run: Result, held_out: bool, problems: list[str]) -> Series | None:
    """A run from before `evaluations.csv`, or one that began then, has its evaluations in TensorBoard's files only."""
    points = dict(zip(*_logged(run, "eval/test_levels_return" if held_out else "eval/mean_return"), strict=True))
    if (run.path / layout.EVALUATIONS).exists():
        try:
            table = csv_logs.read(run.path / layout.EVALUATIONS, _EVALUATION_KINDS)
            own = table[table["split"] == ("test" if held_out else "train")]
            points |= dict(zip(*_means(own["global_step"], own["return"], own["global_step"]), strict=True))
        except UsageError as error:
            problems.append(f"Passed over: {error}")
    if (final := run.evaluation_score(held_out)) is not None:
        points[run.summary["global_step"]] = final
    finite = [point for point in points.items() if np.isfinite(point[1])]
    return _series(*np.array(finite, float).T) if finite else None


def _give_bounds(runs: list[Result], path: Path) -> None:
    """A game is named as in `--env-id`, with or without its module."""
    bounds: dict[str, tuple[float, float]] = {}
    for game, low, high in csv_logs.read(path, {"game": object, "low": float, "high": float}).tolist():
        require(
            -math.inf < low < high < math.inf, f"{path}: {game} needs a finite low below its high, not {low} and {high}"
        )
        require(
            bounds.setdefault(suites.identify(game.strip())[1], (low, high)) == (low, high), f"{path} has {game} twice"
        )
    for run in runs:
        if run.normalize(0) is None:
            run.bounds = bounds.get(run.game) or bounds.get(run.game.rpartition(":")[2])


def _require_logged(runs: list[Result], tags: Sequence[str]) -> None:
    for tag in tags:
        if not any(next(event_logs.newest_first(layout.event_files(run.path), tag), None) for run in runs):
            samples = {run.code: run for run in runs if layout.event_files(run.path)}.values()
            known = sorted(event_logs.tags([path for run in samples for path in layout.event_files(run.path)]))
            close = difflib.get_close_matches(tag, known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"they logged {', '.join(known) or 'nothing'}"
            raise UsageError(f"--metric: no run of this report has logged {tag}; {hint}")
