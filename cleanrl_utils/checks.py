"""Checks on flags, which a script makes before it creates any folder or environment."""

import math
import re
from typing import Any

from cleanrl_utils import contract, distributed
from cleanrl_utils.config import flag
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.storage import layout
from cleanrl_utils.system import console, machine

MAX_ENVS = 16_384
PROCESS_BYTES = 500_000_000  # the libraries, networks and activations, beside what a script stores


def between(args: Any, low: float, high: float, *names: str) -> None:
    """Each named flag is None, or finite and within [low, high]."""
    allowed = f"{low} or more" if high == math.inf else f"from {low} to {high}"
    for name in names:
        if (value := getattr(args, name)) is not None:
            require(math.isfinite(value) and low <= value <= high, f"{flag(name)} must be {allowed}, not {value}")


def at_least(args: Any, low: float, *names: str) -> None:
    between(args, low, math.inf, *names)


def positive(args: Any, *names: str) -> None:
    """Each named flag is None, or above 0 and finite in float32."""
    for name in names:
        if (value := getattr(args, name)) is not None:
            require(0 < value < 1e38, f"{flag(name)} must be above 0 and finite, not {value}")


def common(args: Any) -> None:
    """Check the flags that every script has, and three that most have."""
    contract.require_flags(args, *contract.Flags.__annotations__)
    between(args, 0, 2**32 - 1, "seed")
    between(args, 1, MAX_ENVS, "num_envs")
    between(args, 1, 1_000_000, "eval_episodes")
    at_least(args, 1, "total_timesteps")
    at_least(args, 0, "checkpoint_minutes", "eval_every")
    if hasattr(args, "gamma"):
        between(args, 0, 1, "gamma")
    if hasattr(args, "learning_rate"):
        positive(args, "learning_rate")
    if hasattr(args, "save_every"):
        at_least(args, 0, "save_every")
    require(args.exp_name.strip(), "--exp-name cannot be empty")
    require(args.run_dir != "", "--run-dir cannot be empty; name a folder, or leave the flag out")
    for name, value in vars(args).items():
        require(not re.search("[\ud800-\udfff]", str(value)), f"{flag(name)} is not UTF-8 text: {value!a}; retype it")


def is_resuming(args: Any) -> bool:
    return bool(args.run_dir) and (console.path(args.run_dir) / layout.CHECKPOINT / layout.STATE).exists()


class NotEnoughMemory(UsageError):
    """The flags are sound, but not on this machine. A sweep for Slurm ignores it."""


largest_memory_need = 0.0  # of the runs checked so far, in bytes; a sweep limits its workers by it


def fits_in_memory(needs: dict[str, float]) -> float:
    """`needs` gives the bytes that each flag costs one process. Returns all that the run needs."""
    global largest_memory_need
    needed, limit = (sum(needs.values()) + PROCESS_BYTES) * distributed.local_size(), machine.memory_limit()
    largest_memory_need = max(largest_memory_need, needed)
    if needed > limit:
        raise NotEnoughMemory(
            f"this run needs {needed / 1e9:,.1f} GB of memory, and the limit here is {limit / 1e9:.1f} GB; "
            f"lower {max(needs, key=lambda name: needs[name])}"
        )
    return needed
