"""The numbers behind the curves."""

from typing import Any, NamedTuple

import numpy as np

from cleanrl_utils.report._reading import MOST_POINTS
from cleanrl_utils.report._runs import Experiment, Result, Series
from cleanrl_utils.scores import stats

BINS = 40
AGGREGATES = {"Mean": stats.mean, "Median": stats.median, "IQM": stats.iqm}


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    band: Any = None  # rows of low and high


def training(runs: list[Result], by_time: bool) -> tuple[np.ndarray, np.ndarray]:
    """Bin centres, and each run's mean return in each bin. Gaps are bridged; NaN is beyond a run's episodes."""
    end = min(run.summary["wall_time" if by_time else "global_step"] for run in runs)
    edges = np.arange(BINS + 1) * end / BINS
    centres, rows = (edges[:-1] + edges[1:]) / 2, np.full((len(runs), BINS), np.nan)
    for row, run in zip(rows, runs, strict=True):
        x, weights = (
            run.seconds if by_time else run.steps,
            np.ones(len(run.steps)) if run.counts is None else run.counts,
        )
        counts, sums = (np.histogram(x, edges, weights=values)[0] for values in (weights, weights * run.returns))
        if (seen := counts > 0).any():
            row[:] = np.interp(centres, centres[seen], sums[seen] / counts[seen], left=np.nan, right=np.nan)
    return centres, rows


def aligned(series: list[Series]) -> tuple[np.ndarray, np.ndarray]:
    """Common steps, and a row of values for each series. NaN is beyond its ends."""
    x = np.unique(np.concatenate([steps for steps, _ in series]))
    if len(x) > MOST_POINTS:
        x = np.unique(
            np.linspace(max(steps[0] for steps, _ in series), min(steps[-1] for steps, _ in series), MOST_POINTS)
        )
    return x, np.array([np.interp(x, steps, values, left=np.nan, right=np.nan) for steps, values in series])


def over_seeds(x: np.ndarray, rows: np.ndarray) -> Curve:
    """The mean, and the lowest and highest seed. It covers only where all have values, so that none drops in or out."""
    rows = rows[~np.isnan(rows).all(1)]
    whole = ~np.isnan(rows).any(0) & bool(len(rows))
    rows = rows[:, whole]
    return Curve(x[whole], rows.mean(0), [rows.min(0), rows.max(0)]) if whole.any() else Curve(x[:0], x[:0])


def normalized(experiment: Experiment, aggregate: str, held_out: bool) -> Curve | None:
    """The aggregate over all the games that have reference scores, where every run of them has a value."""
    runs = [run for run in experiment.runs if run.normalize(0) is not None]
    series = [run.held_out for run in runs if run.held_out]
    if not runs or (held_out and len(series) < len(runs)):
        return None
    x, rows = aligned(series) if held_out else training(runs, by_time=False)
    whole = ~np.isnan(rows).any(0)
    games: dict[str, list[Any]] = {}
    for run, row in zip(runs, rows[:, whole], strict=True):
        games.setdefault(run.game, []).append(run.normalize(row))
    scores, function = [np.array(seeds).T for seeds in games.values()], AGGREGATES[aggregate]
    return Curve(x[whole], function(scores), stats._band(scores, function)) if whole.any() else None
