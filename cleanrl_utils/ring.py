"""Fixed-size stores that keep the newest items, and that a checkpoint can save a part at a time."""

from typing import Any

import cv2
import numpy as np
import torch

from cleanrl_utils.accelerate import upload


class Ring:
    """Items get the ids 0, 1, 2, ... and never change. The newest `capacity` of them can be read by id."""

    def __init__(self, capacity: int, dtype: np.dtype) -> None:
        self.capacity = capacity
        self.dtype = dtype
        self.count = 0
        self.data: Any = np.zeros(capacity, dtype)  # the kernel hands out pages as they are first written

    @property
    def oldest(self) -> int:
        return max(0, self.count - self.capacity)

    def append(self, items: np.ndarray) -> np.ndarray:
        """Store `items` and return their ids."""
        self.write(self.count, items)
        self.count += len(items)
        return np.arange(self.count - len(items), self.count)

    def __getitem__(self, ids: np.ndarray) -> Any:
        return self.data[ids % self.capacity]

    def write(self, first_id: int, items: Any) -> None:
        start = first_id % self.capacity
        before_wrap = min(len(items), self.capacity - start)
        self.data[start : start + before_wrap] = items[:before_wrap]
        if before_wrap < len(items):
            self.data[: len(items) - before_wrap] = items[before_wrap:]

    def read(self, start: int, stop: int) -> np.ndarray:
        """The items with ids from `start` up to `stop`, in host memory; not a copy, where that is possible."""
        slot = start % self.capacity
        wraps = slot + stop - start > self.capacity
        items = self[np.arange(start, stop)] if wraps else self.data[slot : slot + stop - start]
        return items.cpu().numpy() if isinstance(items, torch.Tensor) else items


class FrameRing(Ring):
    """A ring of uint8 images on a torch device."""

    def __init__(self, capacity: int, shape: tuple[int, ...], device: torch.device) -> None:
        super().__init__(capacity if device.type == "cpu" else 0, np.dtype((np.uint8, shape)))
        self.capacity = capacity
        if device.type == "cpu":
            self.data = torch.from_numpy(self.data)  # NumPy asks for huge pages, which keeps random reads fast
        else:
            self.data = torch.zeros((capacity, *shape), dtype=torch.uint8, device=device)

    def __getitem__(self, ids: np.ndarray) -> torch.Tensor:
        slots = upload(ids.ravel() % self.capacity, self.data.device)
        return self.data.index_select(0, slots).unflatten(0, ids.shape)

    def stacks(self, ids: np.ndarray) -> torch.Tensor:
        """`self[ids]` for ids of (n, depth) and grey frames: the same values, laid out channels-last on a CPU."""
        if not self.data.is_cpu or ids.shape[1] == 1:
            return self[ids]
        planes = self[ids.T].flatten(1, 2).numpy()
        pixels = cv2.merge(list(planes))  # interleaves bytes several times faster than torch
        return torch.from_numpy(pixels).unflatten(0, (len(ids), -1)).permute(0, 3, 1, 2)

    def write(self, first_id: int, items: np.ndarray) -> None:
        super().write(first_id, upload(items, self.data.device))
