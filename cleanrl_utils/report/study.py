"""Reading run folders, and grouping them into experiments."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils import config, scores
from cleanrl_utils.benchmark import MANIFEST
from cleanrl_utils.envs import _suites
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.storage import _episodes, _layout, _records
from cleanrl_utils.system import files

PROTOCOL_FLAGS = ("total_timesteps", "distribution_mode", "num_levels")


@dataclass
class Result:
    """One finished run."""

    path: Path
    algorithm: str
    flags: dict[str, Any]
    summary: dict[str, Any]
    steps: np.ndarray  # these three have a value per training episode
    returns: np.ndarray
    seconds: np.ndarray
    free_flags: tuple[str, ...] = ()

    @property
    def suite(self) -> _suites.Suite:
        return _suites.identify(self.flags["env_id"])[0]

    @property
    def game(self) -> str:
        return _suites.identify(self.flags["env_id"])[1]

    @property
    def protocol(self) -> dict[str, Any]:
        """What makes scores comparable."""
        rules = _suites.rules(self.flags["env_id"])
        return {name: self.flags[name] for name in PROTOCOL_FLAGS if name in self.flags} | rules

    @property
    def method(self) -> dict[str, Any]:
        """The flags that make it one experiment and not another."""
        return config.learning_flags(self.flags, ("env_id", "seed", *PROTOCOL_FLAGS, *self.free_flags))

    def training_score(self, last_steps: int | None) -> float | None:
        """The mean return of the episodes that ended in the last steps; by default, the last tenth."""
        end = self.summary["global_step"]
        late = self.returns[self.steps > end - (last_steps or end / 10)]
        return float(late.mean()) if len(late) else None

    def evaluation_score(self, held_out: bool = False) -> float | None:
        evaluation = self.summary.get("evaluation") or {}
        return (evaluation.get("held_out", {}) if held_out else evaluation).get("mean_return")

    def normalize(self, score: float) -> float | None:
        return scores.normalized(score, self.flags["env_id"], self.flags.get("distribution_mode", ""))


@dataclass
class Experiment:
    name: str
    games: dict[str, list[Result]]

    @property
    def runs(self) -> list[Result]:
        return [run for runs in self.games.values() for run in runs]


def load(folders: list[Path]) -> tuple[list[Experiment], list[str]]:
    """The experiments under `folders`, and a line for each run that is missing, unfinished or left out."""
    for folder in folders:
        require(folder.is_dir(), f"{folder} is not a folder")

    def find(name: str) -> list[Path]:
        return list({path.resolve(): path.parent for top in folders for path in sorted(top.rglob(name))}.values())

    results, problems = [], []
    named = {folder.resolve() for folder in folders}
    for folder in find(_layout.CONFIG):
        is_outdated = folder.parent.name == _layout.EARLIER and (folder.parent.parent / _layout.CONFIG).exists()
        try:
            if is_outdated and folder.resolve() not in named:
                continue
            if summary := _records.read_summary(folder):
                results.append(_read(folder, summary))
            elif (folder / _layout.EPISODES).exists():
                kept = [str(path.parent) for path in sorted(folder.glob(f"{_layout.EARLIER}/*/{_layout.SUMMARY}"))]
                problems.append(f"Unfinished: {folder}" + f" (earlier results: {', '.join(kept)})" * bool(kept))
        except (UsageError, OSError, ValueError, KeyError, TypeError) as error:
            problems.append(f"Unreadable: {folder} ({error})")
    for sweep in find(MANIFEST):
        planned = files.read_json(sweep / MANIFEST).get("runs", {})
        problems += [f"Missing: {sweep / name}" for name in planned if not (sweep / name / _layout.EPISODES).exists()]
    require(results or problems, f"there are no runs under {', '.join(map(str, folders))}")
    return _group(results, problems), problems


def _read(folder: Path, summary: dict[str, Any]) -> Result:
    saved = _records.read_config(folder)
    steps, returns, _, seconds = np.array(_episodes.read(folder / _layout.EPISODES)).reshape(-1, 4).T
    free = tuple(saved.get("free_flags", ()))
    return Result(folder, saved["algorithm"], saved["args"], summary, steps, returns, seconds, free)


def _group(results: list[Result], problems: list[str]) -> list[Experiment]:
    groups = defaultdict(list)
    for run in results:
        groups[run.algorithm, run.flags["exp_name"], json.dumps(run.method, sort_keys=True)].append(run)
    experiments = []
    for (_, name, _), runs in groups.items():
        _require_one_protocol(runs)
        namesakes = [other[0].method for (_, other_name, _), other in groups.items() if other_name == name]
        differences = {
            key: value for key, value in runs[0].method.items() if any(m.get(key) != value for m in namesakes)
        }
        label = " ".join([name, *(f"{key}={value}" for key, value in differences.items() if value is not False)])
        experiments.append(Experiment(label, _by_game(runs, problems)))
    return experiments


def _require_one_protocol(runs: list[Result]) -> None:
    first = runs[0]
    for run in runs:
        for name, value in run.protocol.items():
            require(
                value == first.protocol.get(name),
                f"cannot pool different protocols: {name} is {first.protocol.get(name)} in {first.path} and {value} "
                f"in {run.path}.\nReport on them separately, or give them different --exp-name values.",
            )


def _by_game(runs: list[Result], problems: list[str]) -> dict[str, list[Result]]:
    """A seed that was run twice is not two samples: the later run counts."""
    latest: dict[tuple[str, int], Result] = {}
    for run in sorted(runs, key=lambda run: (run.path / _layout.SUMMARY).stat().st_mtime, reverse=True):
        kept = latest.setdefault((run.game, run.flags["seed"]), run)
        if kept is not run:
            problems.append(f"Left out: {run.path} has the same flags and seed as the later {kept.path}")
    games = defaultdict(list)
    for (game, _), run in sorted(latest.items()):
        games[game].append(run)
    return dict(games)
