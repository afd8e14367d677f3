"""The checkpoint's files: what a save writes, and what damage does."""

import errno
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import contents

from cleanrl_utils.errors import UsageError
from cleanrl_utils.ring import Ring
from cleanrl_utils.storage import checkpoint
from cleanrl_utils.storage.checkpoint import Checkpoint

pytestmark = pytest.mark.quick
FOLDER = Path("checkpoint")


class Numbers:
    def __init__(self, capacity=100):
        self.ring = Ring(capacity, np.dtype(np.int64))

    def grow(self, count):
        self.ring.append(np.arange(self.ring.count, self.ring.count + count))

    def state_dict(self):
        return {"ring": self.ring}

    def load_state_dict(self, state):
        self.ring = state["ring"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(checkpoint, "CHUNK_ITEMS", 10)


def save(store, numbers):
    store.save({"parts": checkpoint.export({"numbers": numbers})})


def loaded():
    numbers = Numbers()
    Checkpoint(FOLDER).load(checkpoint.read_state(FOLDER), {"numbers": numbers})
    return numbers.ring[np.arange(numbers.ring.oldest, numbers.ring.count)].tolist()


def test_saves_write_what_is_new_and_disk_use_stays_bounded():
    store, numbers, rng, before = Checkpoint(FOLDER), Numbers(), np.random.default_rng(0), {}
    for _ in range(40):
        new = int(rng.integers(1, 60))
        numbers.grow(new)
        save(store, numbers)
        after = {path: path.stat().st_mtime_ns for path in FOLDER.glob("*.zst")}
        assert len(after.items() - before.items()) <= new // 10 + 3 and len(after) <= 11
        assert loaded() == list(range(max(0, numbers.ring.count - 100), numbers.ring.count))
        before = after


def test_a_save_needs_no_second_copy(monkeypatch):
    monkeypatch.setattr(checkpoint, "CHUNK_ITEMS", 20_000)
    numbers = Numbers(2_000_000)
    numbers.grow(2_000_000)
    tracemalloc.start()
    save(Checkpoint(FOLDER), numbers)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < numbers.ring.data.nbytes / 4


@pytest.mark.parametrize("writes_that_fit", range(5))  # three chunks, the folder, then state.pt
def test_a_full_disk_leaves_the_previous_checkpoint(writes_that_fit, monkeypatch):
    store, numbers = Checkpoint(FOLDER), Numbers()
    numbers.grow(95)
    save(store, numbers)
    before, room = contents(FOLDER), iter(range(writes_that_fit))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    numbers.grow(20)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        save(store, numbers)
    assert contents(FOLDER) == before and loaded() == list(range(95))


@pytest.mark.parametrize("name", ["state.pt", "numbers.ring.10-20.*.zst"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_damage_is_named(name, damage):
    numbers = Numbers()
    numbers.grow(25)
    save(Checkpoint(FOLDER), numbers)
    name = next(FOLDER.glob(name)).name
    content = bytearray((FOLDER / name).read_bytes())
    content[150 if name == "state.pt" else -8] ^= damage == "flipped"
    (FOLDER / name).write_bytes({"cut": content[:-9], "flipped": content, "empty": b""}[damage])
    with pytest.raises(UsageError, match=f"{name} is damaged"):
        loaded()


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pickled_code_is_not_run():
    FOLDER.mkdir()
    torch.save({"format_version": 1, "parts": Payload()}, FOLDER / "state.pt")
    with pytest.raises(UsageError, match="damaged"):
        checkpoint.read_state(FOLDER)
    assert not Path("ran").exists()
