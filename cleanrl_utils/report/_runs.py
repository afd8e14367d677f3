"""A run and an experiment as a report sees them, and the curves that they make."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cleanrl_utils import config, scores
from cleanrl_utils.envs import atari, suites
from cleanrl_utils.scores import stats
from cleanrl_utils.storage import layout

WIDTH = 5.5  # inches, of figures and tables unless another is asked for
ATARI_RULES = atari.STANDARD.rules  # runs from before these flags existed had these values
PROTOCOL_FLAGS = ("total_timesteps", "distribution_mode", "num_levels", *ATARI_RULES)
EVALUATION_FLAG = "eval_epsilon"  # it changes evaluation scores, and no others
Series = tuple[np.ndarray, np.ndarray]  # steps in ascending order, and a value at each
BINS = 40
MOST_POINTS = 100  # of a tag's curve
BANDS = {
    "range": "from the lowest seed to the highest",
    "stderr": "of one standard error to each side",
    "interval": "of the 95% bootstrap interval",
}
AGGREGATES = {"Mean": stats.mean, "Median": stats.median, "IQM": stats.iqm}


@dataclass
class Result:
    """One run. The `summary` of an unfinished one says how far its episodes go."""

    path: Path
    algorithm: str
    flags: dict[str, Any]
    summary: dict[str, Any]
    steps: np.ndarray  # these three have a value per training episode, or the means of `counts` episodes
    returns: np.ndarray
    seconds: np.ndarray
    free_flags: tuple[str, ...] = ()
    counts: np.ndarray | None = None
    finished: bool = True
    variant: Mapping[str, str] = field(default_factory=dict)  # in a sweep's grid
    config: Mapping[str, Any] = field(default_factory=dict)
    provenance: Mapping[str, str] = field(default_factory=dict)
    evaluated: Series | None = None
    held_out: Series | None = None
    bounds: tuple[float, float] | None = None  # from --reference-scores
    metrics: dict[str, Series] = field(default_factory=dict)

    @property
    def script(self) -> Path:
        return layout.script_copy(self.path, dict(self.config))

    @property
    def code(self) -> str | None:
        """A digest of the script and its modules."""
        code = self.provenance.get("code")
        return None if code == "unknown" else code

    @property
    def recency(self) -> tuple[float, str]:
        """From the run's own records, since copying a folder changes the times of its files."""
        return self.summary.get("finished_at") or layout.last_start(self.path), self.config["run_name"]

    @property
    def suite(self) -> suites.Suite:
        return suites.identify(self.flags["env_id"])[0]

    @property
    def game(self) -> str:
        return suites.identify(self.flags["env_id"])[1]

    @property
    def protocol(self) -> dict[str, Any]:
        """What makes scores comparable."""
        flags = (ATARI_RULES if self.suite is suites.ATARI else {}) | self.flags
        return {name: flags[name] for name in PROTOCOL_FLAGS if name in flags} | suites.rules(self.flags["env_id"])

    @property
    def method(self) -> dict[str, Any]:
        """The flags that make it one experiment and not another."""
        return config.learning_flags(self.flags, ("env_id", "seed", *PROTOCOL_FLAGS, *self.free_flags))

    def _cut(self, last_steps: int | None) -> float:
        end = self.summary["global_step"]
        return end - (last_steps or end / 10)

    def training_score(self, last_steps: int | None) -> float | None:
        """The mean return of the episodes that ended in the last steps; by default, the last tenth."""
        late = self.steps > self._cut(last_steps)
        weights = None if self.counts is None else self.counts[late]
        return float(np.average(self.returns[late], weights=weights)) if late.any() else None

    def evaluation_score(self, held_out: bool = False) -> float | None:
        evaluation = self.summary.get("evaluation") or {}
        return ((evaluation.get("held_out") or {}) if held_out else evaluation).get("mean_return")

    def normalize(self, score: float) -> float | None:
        if self.bounds:
            return (score - self.bounds[0]) / (self.bounds[1] - self.bounds[0])
        return scores.normalized(score, self.flags["env_id"], self.flags.get("distribution_mode", ""))


@dataclass
class Experiment:
    name: str
    games: dict[str, list[Result]]  # the finished runs, which alone have scores
    unfinished: list[Result] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # all that tells it from others of its --exp-name
    mixed: list[str] = field(default_factory=list)  # the provenance in which its runs differ, which takes --name
    repeats: int = 0  # runs that were left out for having the seed of a later one

    @property
    def runs(self) -> list[Result]:
        return [run for runs in self.games.values() for run in runs]


def by_suite(experiments: list[Experiment]) -> dict[suites.Suite, list[Experiment]]:
    """Those that have a finished run."""
    found: dict[suites.Suite, list[Experiment]] = {}
    for experiment in experiments:
        if experiment.games:
            found.setdefault(experiment.runs[0].suite, []).append(experiment)
    return found


def by_evaluation(experiments: list[Experiment]) -> list[Experiment]:
    """The experiments, each split if its runs were evaluated in different ways."""
    parts = []
    for whole in experiments:
        values = list(dict.fromkeys(run.flags.get(EVALUATION_FLAG) for run in (*whole.runs, *whole.unfinished)))
        for value in values:
            part = Experiment(f"{whole.name} {EVALUATION_FLAG}={value}" if len(values) > 1 else whole.name, {})
            for run in (*whole.runs, *whole.unfinished):
                if run.flags.get(EVALUATION_FLAG) == value:
                    (part.games.setdefault(run.game, []) if run.finished else part.unfinished).append(run)
            parts.append(part)
    return parts


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    band: Any = None  # rows of low and high


def training(runs: list[Result], by_time: bool, bins: int = BINS) -> tuple[np.ndarray, np.ndarray]:
    """Bin centres, and each run's mean return in each bin. Gaps are bridged; NaN is beyond a run's episodes."""
    end = min(run.summary["wall_time" if by_time else "global_step"] for run in runs)
    edges = np.arange(bins + 1) * end / bins
    centres, rows = (edges[:-1] + edges[1:]) / 2, np.full((len(runs), bins), np.nan)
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


def over_seeds(x: np.ndarray, rows: np.ndarray, band: str = "range") -> Curve:
    """The mean, and one of `BANDS`. It covers only where all seeds have values, so that none drops in or out."""
    rows = rows[~np.isnan(rows).all(1)]
    whole = ~np.isnan(rows).any(0) & bool(len(rows))
    if not whole.any():
        return Curve(x[:0], x[:0])
    x, rows = x[whole], rows[:, whole]
    mean = rows.mean(0)
    if len(rows) == 1:
        return Curve(x, mean)
    if band == "stderr":
        error = rows.std(0, ddof=1) / len(rows) ** 0.5
        return Curve(x, mean, [mean - error, mean + error])
    return Curve(x, mean, [rows.min(0), rows.max(0)] if band == "range" else stats._band([rows.T], stats.mean))


def normalized(experiment: Experiment, aggregate: str, split: str, bins: int) -> Curve | None:
    """The aggregate over all the games that have reference scores, where every run of them has a value."""
    runs = [run for run in experiment.runs if run.normalize(0) is not None]
    series: Any = [run.held_out if split == "held_out" else run.evaluated for run in runs]
    if not runs or (split != "training" and None in series):
        return None
    x, rows = training(runs, False, bins) if split == "training" else aligned(series)
    whole = ~np.isnan(rows).any(0)
    games: dict[str, list[Any]] = {}
    for run, row in zip(runs, rows[:, whole], strict=True):
        games.setdefault(run.game, []).append(run.normalize(row))
    values, function = [np.array(seeds).T for seeds in games.values()], AGGREGATES[aggregate]
    return Curve(x[whole], function(values), stats._band(values, function)) if whole.any() else None


def scored(experiment: Experiment, paths: set[str]) -> Experiment:
    """Without the runs that lack the chosen score, so that they shape no figure; unless all lack it."""
    games = {game: [run for run in runs if str(run.path) in paths] for game, runs in experiment.games.items()}
    return replace(experiment, games={game: runs for game, runs in games.items() if runs} or experiment.games)
