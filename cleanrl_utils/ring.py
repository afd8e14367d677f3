"""Ring buffers, which keep the newest items. A checkpoint writes only the items that are new or changed."""

import weakref
from typing import Any

import cv2
import numpy as np
import torch

from cleanrl_utils.accelerate import gpu
from cleanrl_utils.errors import require
from cleanrl_utils.storage.serialization import Chunked

_CONFIRMATIONS = 32  # calls of `confirm` that compare the frames


class Ring(Chunked):
    """Items get the ids 0, 1, 2, ... The newest `capacity` of them can be read and changed by id."""

    def __init__(self, capacity: int, dtype: np.dtype) -> None:
        dtype = np.dtype(dtype)
        require(not dtype.hasobject, "a Ring holds numbers, not Python objects; give its fields numeric types")
        self.capacity = capacity
        self.dtype = dtype
        self.count = self._appended = 0
        self.data: Any = np.zeros(capacity, dtype)  # the kernel hands out pages as they are first written

    @property
    def oldest(self) -> int:
        return max(0, self.count - self.capacity)

    def append(self, items: Any) -> np.ndarray:
        """Store `items` and return their ids."""
        first = self.count
        self.write(first, items)
        self.count += len(items)
        self._appended += len(items)
        return np.arange(first, self.count)

    def _slots(self, ids: np.ndarray) -> np.ndarray:
        ids = np.asarray(ids)
        if ids.dtype == bool:
            raise IndexError(f"this ring holds the ids {self.oldest} to {self.count - 1}, and takes no mask")
        if ids.size:
            self._require_held(ids.min(), ids.max())
        return ids % self.capacity

    def _require_held(self, lowest: int, highest: int) -> None:
        if lowest < self.oldest or highest >= self.count:
            raise IndexError(f"this ring holds the ids {self.oldest} to {self.count - 1}, not {lowest} to {highest}")

    def __getitem__(self, ids: np.ndarray) -> Any:
        """A copy of the items."""
        return self.data.take(self._slots(ids), 0)  # several times faster than indexing, for records

    def __setitem__(self, ids: np.ndarray, items: Any) -> None:
        self.data[self._slots(ids)] = items

    def write(self, first_id: int, items: Any) -> None:
        """Store `items` from that id on, and leave `count` as it is. A checkpoint restores a ring this way."""
        start = first_id % self.capacity
        room = self.capacity - start
        if len(items) > room:
            self.write(first_id, items[:room])
            self.write(first_id + room, items[room:])
        else:
            self._put(start, items)

    def _put(self, slot: int, items: Any) -> None:
        self.data[slot : slot + len(items)] = items

    def read(self, start: int, stop: int) -> np.ndarray:
        """The items with ids from `start` up to `stop`, in host memory; not a copy, where that is possible."""
        self._require_held(start, stop - 1)
        slot = start % self.capacity
        wraps = slot + stop - start > self.capacity
        items = self[np.arange(start, stop)] if wraps else self.data[slot : slot + stop - start]
        return items.cpu().numpy() if isinstance(items, torch.Tensor) else items


class TensorRing(Ring):
    """A ring whose items are read as tensors. It is on `device` if it fits there, and otherwise in host memory."""

    def __init__(self, capacity: int, shape: tuple[int, ...], device: torch.device, dtype: Any = np.float32) -> None:
        super().__init__(0, np.dtype((dtype, shape)))
        self.capacity = capacity
        self.data = gpu.frame_buffer((capacity, *shape), dtype, device)
        self.device = gpu.HOST if gpu.on_host(self.data) else device

    @property
    def history(self) -> object:
        """It stays equal while items are only appended, so a checkpoint can keep its chunks without reading them."""
        edits_in_place = self.data._version  # noqa: SLF001 (torch's count, which has no public name)
        jumps_of_count = self.count - self._appended
        return weakref.ref(self), edits_in_place, jumps_of_count

    def upload(self, images: np.ndarray) -> torch.Tensor:
        """`images` as a tensor on the device that holds the items."""
        return gpu.upload(images, self.device)

    def __getitem__(self, ids: np.ndarray) -> torch.Tensor:
        return gpu.gather(self.data, self.upload(self._slots(ids)))

    def __setitem__(self, ids: np.ndarray, items: Any) -> None:
        self.data[self.upload(self._slots(ids))] = gpu.upload(items, self.device)

    def _put(self, slot: int, items: Any) -> None:
        gpu.upload(items, self.device, self.data.data[slot : slot + len(items)])  # `.data` keeps `history` as it is


class FrameRing(TensorRing):
    """A ring of uint8 images."""

    def __init__(self, capacity: int, shape: tuple[int, ...], device: torch.device) -> None:
        super().__init__(capacity, shape, device, np.uint8)
        self._for_cpu = device == gpu.HOST
        self._confirmed = 0

    def stacks(self, ids: np.ndarray) -> Any:
        """`self[ids]` for grey frames and ids of (n, depth), or of (batches, n, depth).

        A CPU gets them channels-last. On a GPU, several batches are left for the captured function to gather.
        """
        if self.device != gpu.HOST and ids.ndim > 2:
            return gpu.Rows(self.data, self._slots(ids))
        if not self._for_cpu or ids.shape[-1] == 1 or self.data.dim() != 3:
            return self[ids]
        planes = self[ids.reshape(-1, ids.shape[-1]).T].flatten(1, 2).numpy()
        pixels = cv2.merge(list(planes))  # interleaves bytes several times faster than torch
        return torch.from_numpy(pixels).unflatten(0, (*ids.shape[:-1], -1)).movedim(-1, -3)

    def confirm(self, ids: np.ndarray, stacks: np.ndarray) -> None:
        """On its first calls, stop with an error unless the frames `ids` are the observations `stacks`.

        Otherwise the agent would learn from other images than those that it acts on.
        """
        self._confirmed += 1
        if self._confirmed <= _CONFIRMATIONS:
            require(
                np.array_equal(self[ids[:, -stacks.shape[1] :]].cpu().numpy(), stacks),
                "replay stores each frame once, so observations must be uint8 stacks that slide by one frame, and "
                "begin as copies of the first; put a wrapper that changes frames before FrameStackObservation",
            )
