"""Finds wrappers that learn how to change observations. A model lacks their state, so it would be played wrongly."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from cleanrl_utils import seeding
from cleanrl_utils.envs import _layers
from cleanrl_utils.errors import require
from cleanrl_utils.storage import _state

_STEPS = 8
_KNOWN = ("gymnasium.", "stable_baselines3.", "cleanrl_utils.")
_INHERITED = {*vars(gym.Wrapper(gym.Env())), *vars(gym.vector.VectorWrapper(gym.vector.VectorEnv()))}
Learned = dict[tuple[int, str], Any]  # by the layer's place and the attribute's name


def require_fixed_observations(make: Callable[[], Any], envs: Any) -> None:
    """Play a few steps twice, the second time with the floats that the first left in the wrappers."""
    if isinstance(envs.unwrapped, gym.vector.AsyncVectorEnv):  # whose wrappers are in other processes
        in_this_process = envs.unwrapped.env_fns[:1]
        _compare(lambda: gym.vector.SyncVectorEnv(in_this_process))
    if any(map(_may_learn, _layers(envs))):
        _compare(make)


def _may_learn(layer: Any) -> bool:
    """A wrapper of the user's that holds a number or a place for one, or any layer with a `RunningMeanStd`."""
    is_wrapper = isinstance(layer, gym.Wrapper | gym.vector.VectorWrapper)
    own = [value for name, value in vars(layer).items() if name not in _INHERITED]
    has_numbers = any(isinstance(value, int | None) or _floats(value) for value in own)
    is_unknown = is_wrapper and not type(layer).__module__.startswith(_KNOWN)
    is_unknown &= has_numbers or isinstance(layer, gym.ObservationWrapper)
    return is_unknown or any(map(_state.is_statistics, vars(layer).values()))


def _compare(make: Callable[[], Any]) -> None:
    fresh, learned, names = _play(make, {})
    has_vectors = any(_state.is_statistics(value) and np.ndim(value.mean) for value in learned.values())
    if learned and _play(make, learned)[0] != fresh:
        is_repeatable = _play(make, {})[0] == fresh
        require(
            not is_repeatable and not has_vectors,
            f"the observations depend on running statistics ({names}), which the model would lack, so evaluation "
            "would see other inputs; keep them in buffers of the network",
        )


def _play(make: Callable[[], Any], given: Learned) -> tuple[list[bytes], Learned, str]:
    """The observations, and the attributes whose floats have changed, with their names."""
    with seeding.seeded(0), closing(make()) as envs:
        layers = list(filter(_may_learn, _layers(envs)))
        for (place, name), value in given.items():
            vars(layers[place])[name] = value
        before = [{name: _floats(value) for name, value in vars(layer).items()} for layer in layers]
        envs.action_space.seed(0)
        seen = [_bytes(envs.reset(seed=[0])[0])]
        seen += [_bytes(envs.step(envs.action_space.sample())[0]) for _ in range(_STEPS)]
        learned = {
            (place, name): value
            for place, layer in enumerate(layers)
            for name, value in vars(layer).items()
            if _floats(value) != before[place].get(name, b"")
        }
    return seen, learned, ", ".join(f"{type(layers[place]).__name__}.{name}" for place, name in learned)


def _bytes(obs: Any) -> bytes:
    return b"".join(np.asarray(leaf).tobytes() for _, leaf in _state.leaves(obs))


def _floats(value: Any) -> bytes:
    """Those in a number, an array, a container, or the attributes of a helper object."""
    is_helper = hasattr(value, "__dict__") and not isinstance(value, gym.Env | gym.vector.VectorEnv | Tensor | type)
    leaves = [leaf for _, leaf in _state.leaves(vars(value) if is_helper else value)]
    numbers = [leaf for leaf in leaves if isinstance(leaf, float | np.number | np.ndarray | Tensor)]
    arrays = [np.asarray(leaf.detach().cpu().float() if isinstance(leaf, Tensor) else leaf) for leaf in numbers]
    return b"".join(array.tobytes() for array in arrays if array.dtype.kind == "f")
