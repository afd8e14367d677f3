"""Observations of any fixed size: checked against their space, packed into one array, and read back by a network.

An image stays as it is. Anything else is flattened as `gymnasium.spaces.flatten` does it, so a rollout, a replay
buffer and an exported model all deal in one array. `inputs` finds the images in that array again.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from cleanrl_utils.errors import require
from cleanrl_utils.layers import RunningNorm

_ARRAYS = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
UNBOUNDED = 1e30  # environments often give float32's largest number for "no bound"


def leaves(space: gym.Space) -> Iterator[Any]:
    """The spaces inside a `Dict` or `Tuple`, in the order in which Gymnasium flattens them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for member in space.values() if isinstance(space, spaces.Dict) else space:
            yield from leaves(member)
    else:
        yield space


def checked(space: Any, value: Any) -> Any:
    """A copy of `value` in the types of `space`, or a `ValueError` that says what it is instead.

    The bounds of a `Box` are not enforced, since many sound environments exceed theirs.
    """
    is_array = type(value) is np.ndarray and type(space) is spaces.Box
    if is_array and value.dtype == space.dtype and value.shape == space.shape:  # the usual case, first for speed
        return value.copy()
    if isinstance(space, _ARRAYS):
        return _checked_array(space, np.asarray(value))
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping):
            raise ValueError(f"a {type(value).__name__} where its space has a Dict")
        if missing := space.keys() - value.keys():
            raise ValueError(f"no key {', '.join(sorted(map(repr, missing)))}")
        return {key: checked(member, value[key]) for key, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(checked(member, item) for member, item in zip(space, value, strict=True))
    return copy.deepcopy(value)


def _checked_array(space: Any, given: np.ndarray) -> Any:
    if given.shape != space.shape:
        if given.squeeze().shape != tuple(size for size in space.shape if size != 1):
            raise ValueError(f"the shape {given.shape} where its space has {space.shape}")
        given = given.reshape(space.shape)
    array = given.astype(space.dtype)
    if given.dtype != array.dtype and array.dtype.kind != "f" and (lost := given[given != array]).size:
        raise ValueError(f"the {given.dtype} value {lost[0]} where its space holds {space.dtype}")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and array not in space:
        raise ValueError(f"{array}, which is outside {space}")
    return array if array.ndim or isinstance(space, spaces.Box) else array[()]


def is_bounded(space: spaces.Box) -> bool:
    return -UNBOUNDED < float(space.low.min()) < float(space.high.max()) < UNBOUNDED


def is_image(space: Any) -> bool:
    """Bytes or booleans in two or more dimensions; or other numbers, if bounded in three or more, or large."""
    if not isinstance(space, spaces.Box) or len(space.shape) < 2:
        return False
    is_large = sorted(space.shape)[-2] >= 32
    return space.dtype in (np.uint8, np.bool_) or is_large or (len(space.shape) > 2 and is_bounded(space))


def require_no_image(space: Any, env_id: str) -> None:
    require(
        not any(map(is_image, leaves(getattr(space, "original", space)))),
        f"--env-id {env_id} has image observations, and this script has no convolutions; "
        "to use the pixels as a vector, add gym.wrappers.FlattenObservation in make_env",
    )


class Flat(spaces.Box):
    """The space of flattened observations. It remembers the `original`, and its numbers are bytes or float32."""

    def __init__(self, original: gym.Space) -> None:
        flat: Any = spaces.flatten_space(original)
        dtype: Any = np.uint8 if flat.dtype == np.uint8 else np.float32
        with np.errstate(over="ignore"):
            super().__init__(flat.low.astype(dtype), flat.high.astype(dtype), dtype=dtype)
        self.original, self._is_array = original, isinstance(original, spaces.Box)

    def pack(self, obs: Any) -> np.ndarray:
        flat: Any = obs if self._is_array else spaces.flatten(self.original, obs)
        return np.asarray(flat, self.dtype).ravel()


class VectorInput(nn.Module):
    """Takes a batch of observations, and gives their `columns` (None: all) as floats of (n, *shape)."""

    def __init__(self, shape: tuple[int, ...], columns: np.ndarray | None, normalize: bool) -> None:
        super().__init__()
        self.shape, self.is_image = shape, len(shape) == 3
        self.columns: Tensor | None = None if columns is None else nn.Buffer(torch.tensor(columns), persistent=False)
        self.norm = RunningNorm(shape[0], *[1] * len(shape[1:])) if normalize else None

    def read(self, obs: Tensor) -> Tensor:
        return (obs.flatten(1) if self.columns is None else obs.index_select(1, self.columns)).float()

    def forward(self, obs: Tensor) -> Tensor:
        norm = self.norm
        return self.read(obs) if norm is None else norm(self.read(obs))


class ImageInput(VectorInput):
    """Gives (n, channels, height, width), with `low` as 0 and `high` as 1. Stacked frames become channels.

    `frames` is the shape of the stack, of four dimensions. Its statistics are per channel.
    """

    def __init__(
        self, frames: list[int], channels_last: bool, low: float, high: float, columns: Any, normalize: bool
    ) -> None:
        depth, height, width = (frames[3], *frames[1:3]) if channels_last else frames[1:]
        super().__init__((frames[0] * depth, height, width), columns, normalize)
        self.frames, self.channels_last, self.low, self.range = [-1, *frames], channels_last, low, high - low

    def read(self, obs: Tensor) -> Tensor:
        pixels = (obs if self.columns is None else obs.index_select(1, self.columns)).reshape(self.frames)
        if self.channels_last:
            pixels = pixels.permute(0, 1, 4, 2, 3)
        return (pixels.flatten(1, 2).float() - self.low) / self.range


def inputs(space: Any, normalize: bool = False, detect_images: bool = True) -> list[VectorInput]:
    """A network's first layers: one for each image in an observation, then one for all its other numbers.

    Without `detect_images`, only a whole observation of uint8 in two or three dimensions is an image, from 0 to 255.
    """
    if not detect_images:
        if space.dtype != np.uint8 or len(space.shape) not in (2, 3):
            return [VectorInput((math.prod(space.shape),), None, normalize)]
        is_last = len(space.shape) == 3 and space.shape[2] <= space.shape[0]
        return [ImageInput(_as_stack(space.shape), is_last, 0, 255, None, normalize)]

    members, found, others, start = list(leaves(getattr(space, "original", space))), list[VectorInput](), [], 0
    for member in members:
        columns = start + np.arange(spaces.flatdim(member))
        start += len(columns)
        if is_image(member):
            low, high = (float(member.low.min()), float(member.high.max())) if is_bounded(member) else (0, 1)
            place = columns if len(members) > 1 else None
            found.append(ImageInput(_as_stack(member.shape), _has_channels_last(member), low, high, place, normalize))
        else:
            others.append(columns)
    if others:
        columns = np.concatenate(others)
        found.append(VectorInput((len(columns),), columns if found else None, normalize))
    return found


def update_statistics(network: nn.Module, obs: Tensor) -> None:
    """Add a batch of observations to the running statistics of the network's inputs, if they keep any."""
    for layer in network.modules():
        if isinstance(layer, VectorInput) and layer.norm is not None:
            for part in obs.split(max(1, 2**22 // obs[0].numel())):  # to bound the memory
                layer.norm.update(layer.read(part))


def _as_stack(shape: tuple[int, ...]) -> list[int]:
    return [1, 1, *shape] if len(shape) == 2 else [math.prod(shape[:-3]), *shape[-3:]]


def _has_channels_last(space: spaces.Box) -> bool:
    """Two equal sides are the rows and columns of a square. Otherwise the shorter end is the channels."""
    if len(space.shape) == 2:
        return False
    first, middle, last = space.shape[-3:]
    return first == middle or (middle != last and last <= first)
