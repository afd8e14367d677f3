"""Seeds, and the states of the global random generators: those of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

PURPOSES = ("training", "evaluation", "rank")
CPU = torch.device("cpu")


def derive(seed: int, count: int, purpose: str, step: int = 0) -> list[int]:
    """`count` unrelated 31-bit seeds for one of the `PURPOSES`. A larger `count` extends the list.

    The usual `seed + i` would give runs 1 and 2 all but one of their environments in common. `step` is where a
    resumed run starts, so that it does not replay its first episodes.
    """
    sequence = np.random.SeedSequence(seed, spawn_key=(PURPOSES.index(purpose), step))
    return (sequence.generate_state(count) >> 1).tolist()


def seed_everything(seed: int, device: torch.device = CPU) -> None:
    """Seed the generators that `get_states` covers. `torch.manual_seed` would also reseed every other GPU."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@contextmanager
def kept(device: torch.device = CPU) -> Iterator[None]:
    """Afterwards the global generators are as they were, whatever was drawn inside."""
    states = get_states(device)
    try:
        yield
    finally:
        set_states(states, device)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generators, and afterwards give the caller its own states back."""
    with kept(device):
        seed_everything(seed, device)
        yield


def get_states(device: torch.device) -> dict[str, Any]:
    """The generators' states, in types that `torch.load` reads without unpickling code."""
    algorithm, key, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (algorithm, np.asarray(key).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def set_states(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if device.type == "cuda" and states["cuda"] is not None:
        torch.cuda.set_rng_state(states["cuda"], device)
