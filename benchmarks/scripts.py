"""The project's scripts, and flags for brief runs of each.

A new script needs no entry here: a setting applies to every script that has a flag of that name.
"""

import dataclasses
import importlib
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from cleanrl_utils import SCRIPTS

ROOT = Path(__file__).resolve().parent.parent
# A run of a few dozen updates, with schedules that move and a buffer that wraps.
BRIEF = {
    "total_timesteps": 512,
    "num_envs": 8,
    "learning_starts": 192,
    "buffer_size": 256,
    "batch_size": 8,
    "hidden_size": 64,
    "target_network_frequency": 60,
    "width": 0.25,
    "replay_ratio": 0.25,
    "reset_every": 240,
    "anneal_updates": 20,
    "cooldown_steps": 100,
    "jumps": 2,
    "log_every": 64,
    "num_steps": 8,
    "num_minibatches": 2,
    "update_epochs": 1,
    "anneal_lr": True,
    "anneal_clip": True,
    "eval_episodes": 2,
    "max_episode_frames": 2000,  # or an agent that never serves in Breakout would be evaluated for minutes
}


def names() -> list[str]:
    return list(SCRIPTS.values())


def recipes() -> dict[str, list[str]]:
    """The script and the flags of each RECIPE of `make atari-100k`."""
    makefile = (ROOT / "Makefile").read_text().replace("\\\n", "")
    return {name: words.split() for name, words in re.findall(r"^recipe\.(\S+) := (.*)", makefile, re.MULTILINE)}


def load(name: str) -> ModuleType:
    return importlib.import_module(name)


def flags_of(script: ModuleType, **settings: Any) -> dict[str, Any]:
    known = {field.name for field in dataclasses.fields(script.Args)}
    return {name: value for name, value in settings.items() if name in known}


def brief(script: ModuleType, **settings: Any) -> Any:
    return script.Args(**flags_of(script, **BRIEF | settings))
