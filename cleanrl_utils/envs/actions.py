"""Action spaces in the two forms that scripts work with, and the way back to an environment's own."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from cleanrl_utils.envs.observations import UNBOUNDED, leaves


class Choices:
    """Discrete actions. `space` is a `Discrete` from 0; or, for several choices at once, a flat `MultiDiscrete`."""

    scripts = "ppo.py"

    @staticmethod
    def takes(space: Any) -> bool:
        return all(
            isinstance(one, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary) for one in leaves(space)
        )

    def __init__(self, original: Any) -> None:
        self._original, self._start = original, getattr(original, "start", 0)
        sizes = np.concatenate([_sizes(member) for member in leaves(original)])
        self._is_single = isinstance(original, spaces.Discrete)
        self.space: Any = spaces.Discrete(sizes[0]) if self._is_single else spaces.MultiDiscrete(sizes)
        self._exists = existing(self.space)

    def to_original(self, action: Any) -> Any:
        return action + self._start if self._is_single else _build(self._original, iter(action))

    def illegal(self, mask: Any) -> np.ndarray:
        """Where a mask is 0, in the shape of `existing`. It has the choices' masks one after another, or in a tuple."""
        given = np.concatenate(mask, axis=None) if isinstance(mask, tuple | list) else np.ravel(mask)
        legal, count = given.astype(bool), np.count_nonzero(self._exists)
        if len(given) != count or (legal != given).any():
            raise ValueError(f"the action mask {given}, where a 0 or 1 is needed for each of {count} options")
        illegal = np.ones_like(self._exists)
        illegal[self._exists] = ~legal
        if illegal.all(-1).any():
            raise ValueError("an action mask with no legal action, in an episode that has not ended")
        return illegal


def existing(space: Any) -> np.ndarray:
    """The shape of a policy's logits: (options,) or (choices, most options). False where a choice has fewer."""
    sizes = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    return np.arange(sizes.max()) < sizes[..., None]


def _sizes(space: Any) -> np.ndarray:
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 2).ravel()
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)


def _build(space: Any, choices: Iterator[int]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _build(member, choices) for key, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_build(member, choices) for member in space)
    chosen = np.fromiter(choices, np.int64, np.prod(space.shape, dtype=int)).reshape(space.shape)
    return (chosen + getattr(space, "start", 0)).astype(space.dtype)[()]


class Controls:
    """Continuous actions. `space` is a flat `Box` of float32; an action is clipped to the bounds on its way out."""

    scripts = "ppo_continuous_action.py or sac_continuous_action.py"

    @staticmethod
    def takes(space: Any) -> bool:
        return isinstance(space, spaces.Box) and space.dtype is not None and space.dtype.kind == "f"

    def __init__(self, original: Any) -> None:
        self._original = original
        with np.errstate(over="ignore"):
            low, high = (bound.astype(np.float32).ravel() for bound in (original.low, original.high))
        self.space = spaces.Box(low, high)

    def to_original(self, action: np.ndarray) -> np.ndarray:
        box = self._original
        return np.minimum(np.maximum(action.reshape(box.shape), box.low), box.high).astype(box.dtype, copy=False)


def bounded(space: Any) -> np.ndarray:
    """Whether each dimension of a `Box` has both bounds."""
    return (space.low > -UNBOUNDED) & (space.high < UNBOUNDED)


def centre_and_scale(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """What maps -1 and 1 to each dimension's bounds. One with no range has a scale of 1, about the point nearest 0."""
    has_range, nearest = bounded(space) & (space.low < space.high), np.clip(np.float32(0), space.low, space.high)
    low, high = np.where(has_range, space.low, nearest), np.where(has_range, space.high, nearest)
    return (high + low) / 2, np.where(has_range, (high - low) / 2, 1)
