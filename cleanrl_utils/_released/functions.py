"""Functions that told suites apart by an algorithm's name, and others that only old callers need."""

from pathlib import Path
from types import ModuleType
from typing import Any

from cleanrl_utils import scores
from cleanrl_utils.envs import _suites, ids
from cleanrl_utils.storage import _layout, _sources

SOURCES = {"dqn": _suites.ATARI.scale, "ppo": _suites.PROCGEN.scale}


def game_name(algorithm: str, env_id: str) -> str:
    suite, game = _suites.identify(env_id)
    if suite is _suites.OTHER:  # each of these refuses it
        return ids.atari_game(env_id).rom if algorithm == "dqn" else ids.procgen_game(env_id)
    return game


def normalize(score: float, algorithm: str, env_id: str, distribution_mode: str = "easy") -> float | None:
    game_name(algorithm, env_id)
    return scores.normalized(score, env_id, distribution_mode)


def log_files(folder: Path) -> list[Path]:
    return [*folder.glob(_layout.EVENTS), *folder.glob(_layout.EPISODES)]


def find_script(args: Any, model: Any, copy: Path | None) -> ModuleType:
    from cleanrl_utils.enjoy import _finding

    with _sources.imported(*_finding.script_for(args.script, model, copy)) as module:
        return module


def settings_for(args: Any, script: ModuleType, model: Any, algorithm: str) -> Any:
    from cleanrl_utils import enjoy

    return enjoy._settings(args, script.Args, model)


def report(evaluation: Any, algorithm: str, settings: Any, json_path: str | None) -> None:
    from cleanrl_utils import enjoy

    enjoy._report(evaluation, settings, json_path)
