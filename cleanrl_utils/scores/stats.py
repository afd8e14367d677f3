"""Aggregates over games and seeds, with stratified bootstrap intervals (Agarwal et al., 2021, arXiv:2108.13264).

Scores come as one sequence per game, with a value per seed in its last axis.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Scores = Sequence[Any]
RESAMPLES = 5000


def mean(scores: Scores) -> Any:
    """The mean of the games' means."""
    return np.mean([np.mean(game, axis=-1) for game in scores], axis=0)


def median(scores: Scores) -> Any:
    """The median of the games' means."""
    return np.median([np.mean(game, axis=-1) for game in scores], axis=0)


def iqm(scores: Scores) -> Any:
    """The mean of all runs, less the lowest and the highest quarter (rounded down)."""
    runs = np.sort(np.concatenate(scores, axis=-1), axis=-1)
    cut = runs.shape[-1] // 4
    return runs[..., cut : runs.shape[-1] - cut].mean(axis=-1)


def interval(scores: Scores, aggregate: Callable[[Scores], Any]) -> tuple[float, float] | None:
    """The 95% percentile interval, redrawing seeds within each game. None if a game has one seed only."""
    if min(map(len, scores)) < 2:
        return None
    rng = np.random.default_rng(0)
    resamples = max(200, min(RESAMPLES, 20_000_000 // sum(map(len, scores))))
    low, high = np.percentile(aggregate([rng.choice(game, (resamples, len(game))) for game in scores]), [2.5, 97.5])
    return float(low), float(high)
