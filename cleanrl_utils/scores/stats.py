"""Aggregates over games and seeds, with stratified bootstrap intervals (Agarwal et al., 2021, arXiv:2108.13264).

Scores come as one sequence per game, with a value per seed in its last axis.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Scores = Sequence[Any]
RESAMPLES = 5000
_FEWER_RESAMPLES = 2000  # where there are many points or pairs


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


def _band(curves: Scores, aggregate: Callable[[Scores], Any]) -> np.ndarray | None:
    """`interval` at each point, as rows of low and high. A game's curves have a row per point, a column per seed."""
    if min(game.shape[1] for game in curves) < 2:
        return None
    rng = np.random.default_rng(0)
    draws = [rng.integers(game.shape[1], size=(_FEWER_RESAMPLES, game.shape[1])) for game in curves]
    resampled = [
        aggregate([scores[drawn] for scores, drawn in zip(point, draws, strict=True)])
        for point in zip(*curves, strict=True)
    ]
    return np.percentile(resampled, [2.5, 97.5], axis=1)


def _shares(rng: np.random.Generator, seeds: int) -> np.ndarray:
    """Each seed's share of a sample: first of the real one, then of each that is redrawn."""
    equal = np.full(seeds, 1 / seeds)
    return np.vstack([equal, rng.multinomial(seeds, equal, _FEWER_RESAMPLES) / seeds])


def _estimate(samples: np.ndarray, scores: Scores) -> tuple[Any, Any]:
    return samples[0], np.percentile(samples[1:], [2.5, 97.5], axis=0) if min(map(len, scores)) > 1 else None


def _profile(scores: Scores, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The share of runs above each threshold, with every game counting equally, and its band."""
    rng = np.random.default_rng(0)
    above = sum(_shares(rng, len(game)) @ np.greater.outer(game, thresholds) for game in scores)
    return _estimate(np.asarray(above) / len(scores), scores)


def _improvement(ours: Scores, theirs: Scores) -> tuple[float, np.ndarray | None]:
    """The chance that a run of ours beats one of theirs on a random game, and its interval. A tie counts half."""
    rng, chances = np.random.default_rng(0), []
    for one, other in zip(ours, theirs, strict=True):
        wins = (np.sign(np.subtract.outer(one, other)) + 1) / 2
        chances.append((_shares(rng, len(one)) @ wins * _shares(rng, len(other))).sum(1))
    return _estimate(np.mean(chances, axis=0), [*ours, *theirs])
