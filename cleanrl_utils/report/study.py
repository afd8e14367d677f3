"""Reading run folders, and grouping them into experiments."""

import csv
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cleanrl_utils import config, scores
from cleanrl_utils.benchmark import MANIFEST
from cleanrl_utils.envs.ids import atari_game, game_name
from cleanrl_utils.errors import UsageError, require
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

    @property
    def game(self) -> str:
        return game_name(self.algorithm, self.flags["env_id"])

    @property
    def protocol(self) -> dict[str, Any]:
        """What makes scores comparable."""
        sticky = {"sticky_actions": atari_game(self.flags["env_id"]).sticky_actions} if self.algorithm == "dqn" else {}
        return {name: self.flags[name] for name in PROTOCOL_FLAGS if name in self.flags} | sticky

    @property
    def method(self) -> dict[str, Any]:
        """The flags that make it one experiment and not another."""
        apart = ("env_id", "seed", *PROTOCOL_FLAGS)
        return {name: value for name, value in config.learning_flags(self.flags).items() if name not in apart}

    def training_score(self, last_steps: int | None) -> float | None:
        """The mean return of the episodes that ended in the last steps; by default, the last tenth."""
        end = self.summary["global_step"]
        late = self.returns[self.steps > end - (last_steps or end / 10)]
        return float(late.mean()) if len(late) else None

    def evaluation_score(self, held_out: bool = False) -> float | None:
        evaluation = self.summary.get("evaluation") or {}
        return (evaluation.get("held_out", {}) if held_out else evaluation).get("mean_return")

    def normalize(self, score: float) -> float | None:
        return scores.normalize(score, self.algorithm, self.flags["env_id"], self.flags.get("distribution_mode", ""))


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
    for folder in find("config.json"):
        try:
            if (folder / "summary.json").exists():
                results.append(_read(folder))
            elif (folder / "episodes.csv").exists():
                problems.append(f"Unfinished: {folder}")
        except (UsageError, OSError, ValueError, KeyError, TypeError) as error:
            problems.append(f"Unreadable: {folder} ({error})")
    for sweep in find(MANIFEST):
        planned = files.read_json(sweep / MANIFEST).get("runs", {})
        problems += [f"Missing: {sweep / name}" for name in planned if not (sweep / name / "episodes.csv").exists()]
    require(results or problems, f"there are no runs under {', '.join(map(str, folders))}")
    return _group(results, problems), problems


def _read(folder: Path) -> Result:
    saved = config.read(folder)
    with (folder / "episodes.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = [[float(row[name]) for name in ("global_step", "return", "wall_time")] for row in csv.DictReader(file)]
    steps, returns, seconds = np.array(rows).reshape(-1, 3).T
    summary = files.read_json(folder / "summary.json")
    require({"global_step", "wall_time"} <= summary.keys(), "summary.json is incomplete")
    return Result(folder, saved["algorithm"], saved["args"], summary, steps, returns, seconds)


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
    for run in sorted(runs, key=lambda run: (run.path / "summary.json").stat().st_mtime, reverse=True):
        kept = latest.setdefault((run.game, run.flags["seed"]), run)
        if kept is not run:
            problems.append(f"Left out: {run.path} has the same flags and seed as the later {kept.path}")
    games = defaultdict(list)
    for (game, _), run in sorted(latest.items()):
        games[game].append(run)
    return dict(games)
