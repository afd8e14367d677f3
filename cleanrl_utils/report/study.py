"""Reading run folders, and grouping them into experiments."""

import math
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cleanrl_utils.errors import require
from cleanrl_utils.report import _grouping, _reading, _versions
from cleanrl_utils.report._options import Options
from cleanrl_utils.report._runs import PROTOCOL_FLAGS, Experiment, Result
from cleanrl_utils.storage import _layout, _records, _sweeps

__all__ = ["PROTOCOL_FLAGS", "Experiment", "Result", "load"]

_FAULTS = (OSError, ValueError, KeyError, TypeError, AttributeError)  # of one damaged run; UsageError is a ValueError


def load(folders: list[Path]) -> tuple[list[Experiment], list[str]]:
    """The experiments under `folders`, and a line for each run that is missing, unfinished or left out."""
    return _load(folders, Options(), lambda run: None)


def _load(
    folders: list[Path], options: Options, shrink: Callable[[Result], None]
) -> tuple[list[Experiment], list[str]]:
    """All that can be refused is refused before the logs are read. `shrink` is given each run once it has been."""
    from tqdm import tqdm

    runs, problems = _find(folders, options.unfinished)
    experiments = _grouping.group(runs, options)
    _reading.require_logged(runs, options.metrics)
    readable = set()
    for run in tqdm(runs, "Reading", unit="run", delay=0.5, mininterval=0.1 if sys.stderr.isatty() else 5):
        try:
            _reading.read_episodes(run)
            if (logged := run.summary.get("logged_episodes", len(run.steps))) != len(run.steps):
                found = f"{len(run.steps):,} episodes where the run logged {logged}"
                problems.append(f"Warning: {run.path / _layout.EPISODES} has {found}; its scores are of those it has")
            elif _reading.ends_early(run):
                problems.append(
                    f"Warning: {run.path / _layout.EPISODES} ends at step {run.steps[-1]:,} of "
                    f"{run.summary['global_step']:,}; a spreadsheet or a copy may have cut it short"
                )
            shrink(run)
            _reading.read_held_out(run, problems)
            _reading.read_metrics(run, options.metrics, problems)
            readable.add(run.path)
        except _FAULTS as error:
            problems.append(f"Unreadable: {run.path} ({error})")
    for experiment in experiments:
        _grouping.settle(experiment, readable, problems)
        problems += _grouping.warnings(experiment)
    return [experiment for experiment in experiments if experiment.games or experiment.unfinished], problems


def _find(folders: list[Path], with_unfinished: bool) -> tuple[list[Result], list[str]]:
    """The runs, as yet without their episodes."""
    places, faults = _sweeps.survey(folders)
    runs, problems, versions = [], [f"Unreadable: {fault}" for fault in faults], _versions.Reader()
    for place in places:
        folder = place.path
        try:
            if summary := _records.read_summary(folder):
                runs.append(_run(place, summary, versions))
            elif (folder / _layout.EPISODES).exists():
                kept = [str(path.parent) for path in sorted(folder.glob(f"{_layout.EARLIER}/*/{_layout.SUMMARY}"))]
                problems.append(f"Unfinished: {folder}" + f" (earlier results: {', '.join(kept)})" * bool(kept))
                runs += [_run(place, None, versions)] if with_unfinished else []
            elif place.sweep:
                problems.append(f"Missing: {folder}")
        except _FAULTS as error:
            problems.append(f"Unreadable: {folder} ({error})")
    require(runs or problems, f"there are no runs under {', '.join(map(str, folders))}")
    return runs, problems


def _run(place: _sweeps.Place, summary: dict[str, float] | None, versions: _versions.Reader) -> Result:
    saved, none = _records.read_config(place.path), np.zeros(0)
    flags = saved["args"]
    require(
        isinstance(flags.get("seed"), int) and isinstance(flags["env_id"], str),
        f"{place.path / _layout.CONFIG} has no seed or no game",
    )
    run = Result(
        *(place.path, saved["algorithm"], flags, summary or {"global_step": 0, "wall_time": 0}, none, none, none),
        free_flags=tuple(saved.get("free_flags", ())),
        finished=summary is not None,
        variant=place.variant,
        version=versions.read(place.path, saved),
    )
    numbers = {"global_step": run.summary["global_step"], "wall_time": run.summary["wall_time"]}
    numbers |= {"evaluation": run.evaluation_score() or 0, "held-out score": run.evaluation_score(held_out=True) or 0}
    for name, value in numbers.items():
        is_number = isinstance(value, int | float) and math.isfinite(value)
        require(is_number, f"{place.path / _layout.SUMMARY} has {value} as its {name}")
    return run
