"""Checks on flags, made before any folder or game."""

import math
import re
from pathlib import Path
from typing import Any

from cleanrl_utils import contract, distributed
from cleanrl_utils.config import flag
from cleanrl_utils.errors import require
from cleanrl_utils.storage import layout
from cleanrl_utils.system import machine

MAX_ENVS = 16_384
PROCESS_BYTES = 500_000_000  # the libraries, networks and activations, beside what a script stores


def between(args: Any, low: float, high: float, *names: str) -> None:
    """Each named flag is None, or finite and within [low, high]."""
    for name in names:
        value = getattr(args, name)
        allowed = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        require(
            value is None or (math.isfinite(value) and low <= value <= high),
            f"{flag(name)} must be {allowed}, not {value}",
        )


def at_least(args: Any, low: float, *names: str) -> None:
    between(args, low, math.inf, *names)


def positive(args: Any, *names: str) -> None:
    for name in names:
        value = getattr(args, name)
        require(value is None or 0 < value < 1e38, f"{flag(name)} must be above 0 and finite, not {value}")


def common(args: Any) -> None:
    """The flags that every script has."""
    needed = ("seed", "num_envs", "eval_episodes", "total_timesteps", "checkpoint_minutes", "eval_every", "exp_name")
    contract.require_flags(args, *needed, "run_dir")
    between(args, 0, 2**32 - 1, "seed")
    between(args, 1, MAX_ENVS, "num_envs")
    between(args, 1, 1_000_000, "eval_episodes")
    between(args, 0, 1, *{"gamma"} & vars(args).keys())
    at_least(args, 1, "total_timesteps")
    at_least(args, 0, "checkpoint_minutes", "eval_every", *{"save_every"} & vars(args).keys())
    positive(args, *{"learning_rate"} & vars(args).keys())
    require(args.exp_name.strip(), "--exp-name cannot be empty")
    require(args.run_dir != "", "--run-dir cannot be empty; name a folder, or leave the flag out")
    for name, value in vars(args).items():
        require(not re.search("[\ud800-\udfff]", str(value)), f"{flag(name)} is not UTF-8 text: {value!a}; retype it")


def is_resuming(args: Any) -> bool:
    return bool(args.run_dir) and Path(args.run_dir, layout.CHECKPOINT, layout.STATE).expanduser().exists()


def fits_in_memory(needs: dict[str, float]) -> float:
    """`needs` gives the bytes that each flag costs one process. Returns all that the run needs."""
    needed, limit = (sum(needs.values()) + PROCESS_BYTES) * distributed.local_size(), machine.memory_limit()
    require(
        needed <= limit,
        f"this run needs {needed / 1e9:,.1f} GB of memory, and the limit here is {limit / 1e9:.1f} GB; "
        f"lower {max(needs, key=lambda name: needs[name])}",
    )
    return needed
