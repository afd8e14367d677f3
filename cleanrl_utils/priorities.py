"""Drawing ids in proportion to their priorities. The script decides what a priority is."""

from typing import Any

import numpy as np

from cleanrl_utils.errors import Diverged, RunError
from cleanrl_utils.ring import Ring

_BLOCK = 256  # slots


class PriorityRing(Ring):
    """A ring of priorities, to keep beside a ring of transitions. An id whose priority is 0 is never drawn.

    It is a sum tree of two wide levels, which NumPy searches faster than a deep one. A block's sum is recomputed
    after a change, so rounding never builds up, and a checkpoint needs only the priorities.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity, np.dtype(np.float64))
        self._blocks = np.zeros((-(-capacity // _BLOCK), _BLOCK))
        self._sums = np.zeros(len(self._blocks))
        self._is_stale = np.zeros(len(self._blocks), bool)
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`data` is a view of the blocks, in a copy too."""
        vars(self).update(state)
        self.data = self._blocks.reshape(-1)[: self.capacity]
        self.data.flags.writeable = False  # a change that the sums missed would skew every draw

    def __setitem__(self, ids: np.ndarray, priorities: Any) -> None:
        self._store(self._slots(ids), priorities)

    def _put(self, slot: int, items: Any) -> None:
        self._store(np.arange(slot, slot + len(items)), items)

    def _store(self, slots: np.ndarray, priorities: Any) -> None:
        priorities = np.asarray(priorities)
        if not np.isfinite(priorities).all():
            raise Diverged("a priority is not finite")
        if (priorities < 0).any():
            raise ValueError(f"priorities must be 0 or more, not {priorities.min()}")
        self._blocks.reshape(-1)[slots] = priorities
        self._is_stale[slots // _BLOCK] = True

    def draw(self, size: int | tuple[int, ...]) -> np.ndarray:
        """Ids, from NumPy's global stream. Along the last axis, each comes from its own equal slice of the total."""
        stale = self._is_stale.nonzero()[0]
        self._sums[stale], self._is_stale[stale] = self._blocks[stale].sum(1), False
        ends = self._sums.cumsum()
        if not 0 < ends[-1] < np.inf:
            raise RunError(f"nothing can be drawn from priorities that add up to {ends[-1]}")
        offsets = np.random.random(size)
        points = (np.arange(offsets.shape[-1]) + offsets) * (ends[-1] / offsets.shape[-1])

        # At each level a point stays short of the end, past which rounding could take it to an empty slot.
        points = np.minimum(points, np.nextafter(ends[-1], 0))
        blocks = ends.searchsorted(points, "right")
        points -= np.where(blocks > 0, ends[blocks - 1], 0)
        ends = self._blocks[blocks].cumsum(-1)
        points = np.minimum(points, np.nextafter(ends[..., -1], 0))
        slots = blocks * _BLOCK + (ends > points[..., None]).argmax(-1)
        return self.oldest + (slots - self.oldest) % self.capacity
