"""What the training scripts share: everything that adapts, stores, measures, speeds up or publishes.

docs/architecture.md has the map.
"""

import importlib
from pathlib import Path
from typing import Any

__version__ = "0.4.0"
VIDEOS = Path("videos")  # in the current folder, as in CleanRL

# The project's scripts, by the name that each gives to `Run`. The build, `enjoy`, tests and benchmarks all read this.
SCRIPTS = {
    "dqn": "dqn_atari",
    "pqn": "pqn_atari",
    "rainbow": "rainbow_atari",
    "bbf": "bbf_atari",
    "ppo": "ppo_procgen",
    "ppo_lstm": "ppo_procgen_lstm",
    "ppo_atari": "ppo_atari",
    "ppo_gym": "ppo",
    "ppo_continuous": "ppo_continuous_action",
    "sac": "sac_continuous_action",
}


def title(algorithm: str) -> str:
    """An algorithm's name on a video or a model card: every variant of PPO is PPO."""
    return (algorithm.partition("_")[0] if algorithm in SCRIPTS else algorithm).upper()


def __getattr__(name: str) -> Any:
    """`load_agent` is imported when it is asked for, since it brings torch with it."""
    if name != "load_agent":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("cleanrl_utils.agent").load_agent
