"""`--baselines`: published results, beside those experiments that have their protocol and their number of steps.

`scores/published.toml` has their credits and protocols.
"""

import functools
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils import config, scores
from cleanrl_utils.envs import ids
from cleanrl_utils.report._runs import AGGREGATES, Curve, Experiment, Result

Points = dict[int, list[float]]  # by step: a return per run, or only their mean
_TOLERANCE = 0.02  # of the steps, since runs are rounded to whole rollouts


@dataclass
class Source:
    suite: str
    name: str
    credit: str
    protocol: dict[str, Any]
    is_evaluation: bool = False  # final evaluations, in place of training returns
    curves: dict[tuple[str, bool, str], Points] = field(default_factory=dict)  # by agent, whether held out, and game

    @property
    def agents(self) -> list[str]:
        return list(dict.fromkeys(agent for agent, _, _ in self.curves))

    @property
    def steps(self) -> list[int]:
        return list(next(iter(self.curves.values())))

    def points(self, agent: str, game: str, held_out: bool = False) -> Points:
        return self.curves.get((agent, held_out, game.replace("_", "")), {})

    def has(self, game: str) -> bool:
        return bool(self.points(next(iter(self.curves))[0], game))

    def window(self, steps: int) -> int:
        """How many steps the figure at `steps` covers."""
        return 250_000 if self.suite == "Atari" else min(max(steps // 10, 100_000), 1_000_000)


@functools.cache
def sources() -> list[Source]:
    found = {
        key: Source(**facts)
        for key, facts in tomllib.loads(Path(scores.__file__).with_name("published.toml").read_text()).items()
    }
    for key, agent, split, game, steps, returns in scores._rows("published.csv"):
        found[key].curves.setdefault((agent, split == "held_out", game), {})[int(steps)] = [
            *map(float, returns.split())
        ]
    return list(found.values())


@dataclass
class Match:
    source: Source
    steps: int
    experiments: list[Experiment]

    @property
    def games(self) -> dict[str, Result]:
        """Those that both sides have played, and a run of each."""
        runs = (run for experiment in self.experiments for run in experiment.runs)
        return {run.game: run for run in runs if self.source.has(run.game)}

    def _runs(self, agent: str, game: str, held_out: bool) -> tuple[np.ndarray, np.ndarray]:
        """The published steps up to the experiments' own, and a row of returns at each."""
        points = self.source.points(agent, game, held_out)
        steps = [step for step in points if step <= self.steps]
        return np.array(steps), np.array([points[step] for step in steps])

    def curve(self, agent: str, game: str, held_out: bool) -> Curve | None:
        steps, returns = self._runs(agent, game, held_out)
        return Curve(steps, returns.mean(1)) if len(steps) and game in self.games else None

    def normalized(self, agent: str, aggregate: str, held_out: bool) -> Curve | None:
        """None unless it is over the experiments' very games, or if it needs runs of which only the mean is known."""
        played = [{run.game for run in one.runs if run.normalize(0) is not None} for one in self.experiments]
        if not played[0] or any(games != played[0] for games in played) or not played[0] <= self.games.keys():
            return None
        curves = {game: self._runs(agent, game, held_out) for game in sorted(played[0])}
        steps, sample = next(iter(curves.values()))
        if not len(steps) or (aggregate == "IQM" and sample.shape[1] == 1):
            return None
        values = [self.games[game].normalize(returns) for game, (_, returns) in curves.items()]  # type: ignore[arg-type]
        return Curve(steps, AGGREGATES[aggregate](values))

    def scores(self, held_out: bool) -> dict[str, dict[str, list[float]]]:
        """By experiment or agent, and by game. Training scores cover the same window as the published ones."""
        columns: dict[str, dict[str, list[float]]] = {}
        for experiment in self.experiments:
            for run in experiment.runs:
                if held_out or self.source.is_evaluation:
                    score = run.evaluation_score(held_out)
                else:
                    score = run.training_score(self.source.window(self.steps))
                if score is not None and run.game in self.games:
                    columns.setdefault(experiment.name, {}).setdefault(run.game, []).append(score)
        for agent in self.source.agents:
            for game in self.games:
                if points := self.source.points(agent, game, held_out):
                    columns.setdefault(f"{agent} (published)", {})[game] = points[self.steps]
        return columns


def _nearest(run: Result, games: Collection[str]) -> tuple[Source, int] | None:
    """The published protocol and number of steps that are closest to the run's, best with any of `games`."""

    def distance(option: tuple[Source, int]) -> tuple[bool, bool, float]:
        protocol, steps = option[0].protocol, option[1]
        return (
            bool(protocol.get("num_levels")) != bool(run.flags.get("num_levels")),
            bool(run.protocol.get("sticky_actions")) and not protocol.get("sticky_actions"),
            abs(np.log(steps / max(1, run.summary["global_step"]))),
        )

    own = [one for one in sources() if one.suite == run.suite.name]
    own = [one for one in own if any(map(one.has, games))] or own
    return min(((source, steps) for source in own for steps in source.steps), key=distance, default=None)


def window(run: Result) -> int | None:
    """The steps that the run's score would cover beside a published one."""
    nearest = _nearest(run, [run.game])
    return nearest[0].window(nearest[1]) if nearest else None


def match(experiments: list[Experiment]) -> tuple[list[Match], list[str]]:
    """The matches, and for each other experiment what would make it one."""
    matches: list[Match] = []
    problems = []
    for experiment in (experiment for experiment in experiments if experiment.games):
        nearest = _nearest(experiment.runs[0], experiment.games)
        if nearest is None or not (found := Match(*nearest, [experiment])).games:
            problems.append(f"No baseline: none is known for the games of {experiment.name}")
        elif any(run.flags.get("load_model") for run in experiment.runs):
            problems.append(f"No baseline: {experiment.name} began with --load-model, and published runs from scratch")
        elif advice := _advice(found):
            problems.append(f"No baseline: {experiment.name} would match {found.source.name}'s runs with {advice}")
        elif same := [one for one in matches if one.source is found.source and one.steps == found.steps]:
            same[0].experiments.append(experiment)
        else:
            matches.append(found)
    for found in matches:
        if absent := sorted({game for one in found.experiments for game in one.games} - found.games.keys()):
            problems.append(
                f"No baseline: {found.source.name} has no figures for {', '.join(absent)}, "
                f"so no {'aggregates' if found.source.is_evaluation else 'normalised curve'} over all the games"
            )
    return matches, problems


def _advice(found: Match) -> str:
    runs, source = found.experiments[0].runs, found.source
    flags: dict[str, Any] = {
        name: value
        for name, value in source.protocol.items()
        if any((run.flags | run.protocol).get(name) != value for run in runs)
    }
    if source.is_evaluation and any(run.evaluation_score() is None for run in runs):
        flags["save_model"] = True
    words, remark = [], ""
    if flags.pop("sticky_actions", None):
        words = ["--env-id", f"ALE/{ids.AtariGame(runs[0].game, 0).name}-v5"]
        if len(found.games) > 1:
            remark = " (sticky actions come with ids of that form)"
    if any(abs(run.summary["global_step"] - found.steps) > _TOLERANCE * found.steps for run in runs):
        if runs[0].flags["total_timesteps"] == found.steps:
            remark += f" and rollouts that end within 2% of step {found.steps:,}; lower --num-steps or --num-envs"
        else:
            flags["total_timesteps"] = found.steps
            remark += f"; there are figures at {', '.join(f'{steps / 1e6:g}M' for steps in source.steps)} steps"
    return (config.command_line(words, flags) + remark).removeprefix(" and ")
