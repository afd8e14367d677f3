"""A run and an experiment, as a report sees them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils import config, scores
from cleanrl_utils.envs import _suites
from cleanrl_utils.report._versions import Version

# Runs from before these flags existed had these values.
ATARI_RULES = {"episodic_life": True, "clip_rewards": True, "fire_reset": True, "noop_max": 30}
ATARI_RULES |= {"full_action_space": False, "max_episode_frames": 108_000}
PROTOCOL_FLAGS = ("total_timesteps", "distribution_mode", "num_levels", *ATARI_RULES)
EVALUATION_FLAG = "eval_epsilon"  # it changes evaluation scores, and no others
Series = tuple[np.ndarray, np.ndarray]  # steps in ascending order, and a value at each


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
    version: Version = field(default_factory=Version)
    held_out: Series | None = None
    metrics: dict[str, Series] = field(default_factory=dict)

    @property
    def suite(self) -> _suites.Suite:
        return _suites.identify(self.flags["env_id"])[0]

    @property
    def game(self) -> str:
        return _suites.identify(self.flags["env_id"])[1]

    @property
    def protocol(self) -> dict[str, Any]:
        """What makes scores comparable."""
        flags = (ATARI_RULES if self.suite is _suites.ATARI else {}) | self.flags
        return {name: flags[name] for name in PROTOCOL_FLAGS if name in flags} | _suites.rules(self.flags["env_id"])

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
        return scores.normalized(score, self.flags["env_id"], self.flags.get("distribution_mode", ""))


@dataclass
class Experiment:
    name: str
    games: dict[str, list[Result]]  # the finished runs, which alone have scores
    unfinished: list[Result] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # all that tells it from others of its --exp-name

    @property
    def runs(self) -> list[Result]:
        return [run for runs in self.games.values() for run in runs]


def by_suite(experiments: list[Experiment]) -> dict[_suites.Suite, list[Experiment]]:
    """Those that have a finished run."""
    found: dict[_suites.Suite, list[Experiment]] = {}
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
            part = Experiment(whole.name + f" {EVALUATION_FLAG}={value}" * (len(values) > 1), {})
            for run in (*whole.runs, *whole.unfinished):
                if run.flags.get(EVALUATION_FLAG) == value:
                    (part.games.setdefault(run.game, []) if run.finished else part.unfinished).append(run)
            parts.append(part)
    return parts
