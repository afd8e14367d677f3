"""A run's parts: the objects that change as the agent learns, and the script's variables that hold them."""

from collections import deque
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from cleanrl_utils.ring import Ring
from cleanrl_utils.storage import _state

IN_PLACE = (torch.Tensor, np.ndarray, torch.Generator, np.random.Generator, deque, Ring)


def is_restorable(part: Any) -> bool:
    return hasattr(part, "load_state_dict") or isinstance(part, IN_PLACE) or _state.is_statistics(part)


def layers(env: Any) -> Iterator[Any]:
    yield env
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield from layers(env.env)


def statistics_in(values: Iterable[Any]) -> dict[str, Any]:
    """The running statistics of wrappers, such as NormalizeReward's, in any vector environments among `values`."""
    vectors = [value for value in values if isinstance(value, gym.vector.VectorEnv)]
    envs = [env for vector in vectors for env in (vector, *getattr(vector.unwrapped, "envs", []))]
    held = (item for env in envs for layer in layers(env) for item in vars(layer).values())
    unique = {id(item): item for item in held if _state.is_statistics(item)}
    return {f"wrapper_{i}": item for i, item in enumerate(unique.values())}


class Variables:
    """After `target = deepcopy(network)`, the part is the new object, as it would be to `torch.save`."""

    def __init__(self, frame: FrameType, parts: dict[str, Any]) -> None:
        self._frame, self._parts, self._names = frame, parts, {}
        variables = frame.f_locals
        for key, part in parts.items():
            if holders := [name for name, value in variables.items() if value is part]:
                self._names[key] = key if key in holders else holders[0]

    def follow(self) -> None:
        variables, known = self._frame.f_locals, set(map(id, self._parts.values()))
        for key, name in self._names.items():
            old, new = self._parts[key], variables.get(name)
            only_wraps = isinstance(new, torch.nn.Module) and old in new.children()  # as torch.compile's result does
            is_loop_variable = name != key and id(new) in known
            if new is not old and is_restorable(new) and not only_wraps and not is_loop_variable:
                self._parts[key] = new
