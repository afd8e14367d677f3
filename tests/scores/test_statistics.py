"""The report's statistics against rliable 1.2.0's, on the same scores."""

import numpy as np
import pytest
from studies import drawn, table, write_run

from cleanrl_utils import scores
from cleanrl_utils.scores import stats

pytestmark = pytest.mark.quick
# A row per game. rliable was given their transposes.
X = [[0.2, 0.3, 0.3, 0.1, 0.3], [0.4, 0.8, 0.2, 0.2, 0.3], [0.4, 0.3, 0.4, 0.1, 0.1]]
X += [[0.3, 0.4, 0.8, 0.5, 0.4], [0.5, 0.9, 0.3, 0.3, 0.6], [0.4, 0.9, 0.6, 0.9, 0.8]]
Y = [[0.1, 0.2, 0.1, 0.1], [0.2, 0.4, 0.3, 0.9], [0.2, 0.2, 0.7, 0.5]]
Y += [[0.2, 0.4, 0.2, 0.2], [0.9, 0.5, 0.8, 0.5], [0.3, 0.6, 0.6, 0.8]]
# Value, low and high. From `get_interval_estimates` with 20,000 resamples, and 2,000 for the improvement.
AGGREGATES = {"Mean": (0.43333333, 0.37, 0.49666667), "Median": (0.43, 0.32, 0.52), "IQM": (0.38125, 0.325, 0.46875)}
IMPROVEMENT = (0.58333333, 0.4625, 0.72083333)
# From `create_performance_profile` with 10,000 resamples.
PROFILE = {0: (1, 1, 1), 0.25: (0.8, 0.66666667, 0.93333333), 0.5: (0.26666667, 0.13333333, 0.4), 1: (0, 0, 0)}


def assert_agrees(row, expected, sampling_error):
    assert float(row["value"]) == pytest.approx(expected[0])
    assert [float(row["low"]), float(row["high"])] == pytest.approx(expected[1:], abs=sampling_error)


def test_a_report_agrees_with_rliable(monkeypatch):
    for name, games in {"y": Y, "x": X}.items():
        for game, seeds in zip(scores.PROCGEN, games, strict=False):
            low, high = scores.PROCGEN[game]["easy"]
            for seed, score in enumerate(seeds):
                episodes = [(10, low), (1000, low + score * (high - low))]
                write_run(f"{name}{game}{seed}", episodes=episodes, exp_name=name, env_id=game, seed=seed)
    drawn(monkeypatch, "--order", "y", "--aggregate", "iqm")

    rows = {row["aggregate"]: row for row in table("aggregates.csv") if row["experiment"] == "x"}
    for kind, expected in AGGREGATES.items():
        assert_agrees(rows[kind], expected, 0.011)
    (row,) = table("improvement.csv")
    assert (row["experiment"], row["over"], row["games"]) == ("x", "y", "6")
    assert_agrees(row, IMPROVEMENT, 0.02)
    curve = [row for row in table("normalized_curves.csv") if row["experiment"] == "x"]
    assert_agrees(curve[0], (0, 0, 0), 0)
    assert_agrees(curve[-1], AGGREGATES["IQM"], 0.02)
    profile = [row for row in table("profiles.csv") if row["experiment"] == "x"]
    for threshold, expected in PROFILE.items():
        row = next((row for row in profile if float(row["threshold"]) >= threshold), profile[-1])
        assert_agrees(row, expected, 0.034)  # one run


def test_uneven_seeds_leave_each_game_its_weight():
    rng = np.random.default_rng(0)
    for _ in range(20):
        games = [rng.integers(4, size=rng.integers(1, 6)) for _ in range(6)]
        pairs = zip(games[::2], games[1::2], strict=True)
        chances = [np.mean([(a > b) + (a == b) / 2 for a in ours for b in theirs]) for ours, theirs in pairs]
        assert stats.improvement(games) == pytest.approx(np.mean(chances))
        assert (stats.interval(games, stats.improvement, 10) is None) == (min(map(len, games)) == 1)
