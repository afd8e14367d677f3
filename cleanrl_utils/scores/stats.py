"""Aggregates over games and seeds, with stratified bootstrap intervals (Agarwal et al., 2021, arXiv:2108.13264).

Scores come as one array per game, with the seeds in its last axis. Earlier axes, such as a curve's steps, are kept.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.stats

Scores = Sequence[Any]
Aggregate = Callable[[Scores], Any]
RESAMPLES = 5000


def mean(scores: Scores) -> Any:
    """The mean of the games' means."""
    return np.mean([np.mean(game, axis=-1) for game in scores], axis=0)


def median(scores: Scores) -> Any:
    """The median of the games' means."""
    return np.median([np.mean(game, axis=-1) for game in scores], axis=0)


def iqm(scores: Scores) -> Any:
    """The mean of all runs, without the lowest and the highest quarter (rounded down)."""
    return scipy.stats.trim_mean(np.concatenate(scores, axis=-1), 0.25, axis=-1)


def improvement(scores: Scores) -> Any:
    """The probability that our run beats theirs on a random game. `scores` alternate between ours and theirs."""
    pairs = zip(scores[::2], scores[1::2], strict=True)
    signs = [np.sign(ours[..., :, None] - theirs[..., None, :]).mean(axis=(-2, -1)) for ours, theirs in pairs]
    return (np.mean(signs, axis=0) + 1) / 2  # so a tie counts half


def interval(scores: Scores, aggregate: Aggregate, resamples: int = RESAMPLES) -> tuple[Any, Any] | None:
    """The 95% percentile interval, resampling seeds within each game. None if a game has only one seed."""
    if min(np.shape(game)[-1] for game in scores) < 2:
        return None
    result = scipy.stats.bootstrap(
        scores,
        lambda *games, axis: aggregate(games),
        n_resamples=resamples,
        batch=250,
        axis=-1,
        method="percentile",
        rng=0,
    )
    return result.confidence_interval
