"""Finds wrappers that learn how to change observations. A model lacks their state, so it would be played wrongly."""

import copy
import itertools
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np

from cleanrl_utils import seeding
from cleanrl_utils.envs import unwrap
from cleanrl_utils.errors import UsageError
from cleanrl_utils.run.trials import may_keep_statistics
from cleanrl_utils.storage import serialization

_STEPS, _PASSES = 64, 7
_SHORT_MEMORY = 8  # steps after a reset that may still show the episode before, as with a delay


def require_fixed_observations(make: Callable[[], Any]) -> None:
    with seeding.seeded(0):
        with closing(make()) as envs:
            _try_layers(envs)
        if isinstance(envs.unwrapped, gym.vector.AsyncVectorEnv):  # whose wrappers are in other processes
            with closing(envs.unwrapped.env_fns[0]()) as env:
                _try_layers(env)


def _try_layers(envs: Any) -> None:
    for layer in filter(may_keep_statistics, reversed(unwrap(envs))):
        is_learning = _has_vector_statistics(layer) and layer is layer.unwrapped
        with suppress(Exception):  # a wrapper that cannot work on a recording is left to the real run
            is_learning = is_learning or (layer is not layer.unwrapped and _learns(layer))
        if is_learning:
            raise UsageError(
                f"{type(layer).__name__} changes observations by what it saw in earlier episodes. The model would lack "
                "that, so evaluation would see other inputs. Keep statistics in buffers of the network, or clear "
                "the state in reset"
            )


def _has_vector_statistics(layer: Any) -> bool:
    return any(serialization.is_statistics(value) and np.ndim(value.mean) for value in vars(layer).values())


def _learns(wrapper: Any) -> bool:
    """Feed it one recording again and again. Statistics make its outputs drift and then settle; noise never settles."""
    first, steps = _recording(wrapper.env)
    passes = []
    for _ in range(_PASSES):
        tape = itertools.cycle(steps)
        with (
            mock.patch.object(wrapper.env, "reset", lambda **options: copy.deepcopy(first)),
            mock.patch.object(wrapper.env, "step", lambda action, tape=tape: copy.deepcopy(next(tape))),
        ):
            wrapper.action_space.seed(0)
            wrapper.reset()
            seen = [_numbers(wrapper.step(wrapper.action_space.sample())[0]) for _ in range(_STEPS)]
        passes.append(np.concatenate(seen[_SHORT_MEMORY:]))
        is_untouched = all(np.array_equal(ours, _numbers(step[0])) for ours, step in zip(seen, steps, strict=True))
        if is_untouched and not _has_vector_statistics(wrapper):  # which may apply only after a while
            return False
    drift, last_change = (np.abs(passes[-1] - other).mean() for other in (passes[0], passes[-2]))
    return bool(drift > 1e-3 * np.abs(passes[-1]).mean() and drift > 3 * last_change)


def _recording(env: Any) -> tuple[Any, list[Any]]:
    """The result of a reset, and of some steps as if they were one episode."""
    env.action_space.seed(0)
    first, steps = copy.deepcopy(env.reset(seed=0)), []
    for _ in range(_STEPS):
        obs, reward, terminated, truncated, info = copy.deepcopy(env.step(env.action_space.sample()))
        steps.append((obs, reward, terminated & False, truncated & False, info))
        if isinstance(env, gym.Env) and (terminated or truncated):
            env.reset()
    return first, steps


def _numbers(obs: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf).astype(np.float32) for _, leaf in serialization.leaves(obs)])
