"""The `checkpoint/` folder; docs/run-folder.md gives its format.

`state.pt` holds everything small, and names the compressed chunks that hold each `Ring`. A save writes new
chunks, replaces `state.pt` in one rename, and only then deletes chunks that are no longer named.
"""

import copy
import re
import secrets
import zlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zstandard

from cleanrl_utils.errors import UsageError
from cleanrl_utils.storage import serialization
from cleanrl_utils.storage.layout import STATE, require_readable
from cleanrl_utils.storage.serialization import Chunked
from cleanrl_utils.system import files, machine

FORMAT_VERSION = 2
CHUNK_ITEMS = 4096
MAX_THREADS = 8  # each holds one chunk in memory
_DEVICE_OPTIONS = ("fused", "capturable", "foreach")  # an optimiser's, which belong to this process

_Chunk = tuple[int, int, str]  # its ids, from and up to; and a label that tells one content from another


def export(part: Any) -> Any:
    """A copy of a part's state. A ring is not copied: its items are written straight from where they are."""

    def copied(_: object, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().clone()
        if isinstance(leaf, torch.Generator):
            return leaf.clone_state()
        return copy.deepcopy(leaf) if isinstance(leaf, np.ndarray | np.random.Generator | set) else leaf

    return serialization.mapped(copied, serialization.live(part))


def restore(part: Any, state: Any) -> None:
    if isinstance(part, torch.optim.Optimizer):
        _restore_optimizer(part, state)
    elif isinstance(part, torch.Tensor):
        part.detach().copy_(state)
    elif isinstance(part, np.ndarray):
        part[...] = state
    elif isinstance(part, np.random.Generator):
        part.bit_generator.state = state.bit_generator.state
    elif isinstance(part, torch.Generator):
        part.set_state(state.get_state())
    elif isinstance(part, deque) and not hasattr(part, "load_state_dict"):
        part.clear()
        part.extend(state)
    elif serialization.is_statistics(part):
        vars(part).update(vars(state))
    elif not isinstance(part, Chunked):
        part.load_state_dict(state)


def _restore_optimizer(optimizer: torch.optim.Optimizer, state: Any) -> None:
    before = [dict(group) for group in optimizer.param_groups]
    groups = [
        saved | {name: group[name] for name in _DEVICE_OPTIONS if name in group}
        for group, saved in zip(before, state["param_groups"], strict=True)
    ]
    optimizer.load_state_dict({**state, "param_groups": groups})
    for live, group in zip(optimizer.param_groups, before, strict=True):
        rate, saved = group["lr"], float(live["lr"])
        live["lr"] = rate.fill_(saved) if isinstance(rate, torch.Tensor) else saved  # the script holds that tensor


def is_finite(state: Any) -> bool:
    return all(leaf.isfinite().all() for _, leaf in serialization.leaves(state) if isinstance(leaf, torch.Tensor))


def read_state(folder: Path) -> dict[str, Any] | None:
    """The content of `state.pt`, or None when there is no checkpoint. No pickled code runs."""
    path = folder / STATE
    if not path.exists():
        return None
    try:
        state = serialization.load(path.read_bytes())
        version = int(state["format_version"])
    except Exception as error:
        raise _damaged(path, error) from None
    require_readable(path, version, FORMAT_VERSION)
    return state


def _damaged(path: Path, error: Exception) -> UsageError:
    return UsageError(
        f"{path} is damaged or missing ({type(error).__name__}) and the run was left untouched; "
        "put back a copy, or start again in another --run-dir"
    )


class Checkpoint:
    """Saves and loads `parts`: named tensors, arrays, rings, or objects with `state_dict` and `load_state_dict`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._chunks: dict[str, list[_Chunk]] = {}  # what `state.pt` names now, by ring
        self._histories: dict[str, object] = {}  # each ring's `history` at that time

    def save(self, state: dict[str, Any]) -> None:
        """Write `state`, whose "parts" come from `export`."""
        encoded = serialization.encode(state) | {"format_version": FORMAT_VERSION, "rings": {}}
        rings = rings_in(state["parts"])
        self.folder.mkdir(exist_ok=True)
        try:
            for name, ring in rings.items():
                chunks = self._save_ring(name, ring)
                encoded["rings"][name] = {"count": ring.count, "dtype": str(ring.dtype), "chunks": chunks}
            content = serialization.dump(encoded)
            serialization.load(content)  # fail now, not on the day of the resume
            files.sync_folder(self.folder)
            with files.replacing(self.folder / STATE) as file:
                file.write(content)
        except OSError:
            self._delete_unnamed_chunks(rings)
            raise
        self._note(rings, encoded["rings"])
        files.sync_folder(self.folder)
        self._delete_unnamed_chunks(rings)

    def load(self, state: dict[str, Any], parts: dict[str, Any]) -> None:
        """Put `state`, from `read_state`, into `parts`. Rings are filled where they are."""
        fresh = serialization.live(parts)
        rings, leaves = rings_in(fresh), dict(serialization.leaves(fresh))

        def placed(place: serialization.Place, saved: Any) -> Any:
            own = leaves.get(place)
            if isinstance(saved, torch.Tensor) and isinstance(own, torch.Tensor | np.ndarray):
                return saved.to(own.device) if isinstance(own, torch.Tensor) else saved.numpy()  # version 1's arrays
            return own if isinstance(own, Chunked) else saved

        try:
            if strays := state["parts"].keys() ^ parts.keys():
                raise ValueError(f"only one of them has {', '.join(sorted(strays))}")
            for name, ring in rings.items():
                self._load_ring(name, ring, state["rings"][name])
            saved = serialization.mapped(placed, serialization.decode(state["parts"]))
            for name, part in parts.items():
                restore(part, saved[name])
        except UsageError:
            raise
        except (KeyError, RuntimeError, ValueError) as error:
            cause = " ".join(str(error).split())[:200]
            raise UsageError(
                f"{self.folder} does not fit this script ({cause}); resume with the copy in the run folder"
            ) from None
        self._note(rings, state["rings"])

    def _note(self, rings: dict[str, Chunked], saved: dict[str, Any]) -> None:
        self._chunks = {name: _chunks(saved[name]) for name in rings}
        self._histories = {name: ring.history for name, ring in rings.items()}

    def _path(self, name: str, chunk: _Chunk) -> Path:
        start, stop, label = chunk
        return self.folder / f"{name}.{start}-{stop}{label and '.'}{label}.zst"

    def _save_ring(self, name: str, ring: Chunked) -> list[_Chunk]:
        """Chunks end at multiples of CHUNK_ITEMS, so a save writes what is new or changed, and the two at the ends.

        A checksum shows what has changed. Frames are too many to read at every save, so their ring has a `history`.
        """
        stored = {chunk[1]: chunk for chunk in self._chunks.get(name, [])}
        is_intact = ring.history and ring.history == self._histories.get(name)

        def save(boundary: int) -> _Chunk:
            start, stop = max(boundary, ring.oldest), min(boundary + CHUNK_ITEMS, ring.count)
            if is_intact and stop in stored and self._path(name, stored[stop]).exists():
                return stored[stop]
            content = ring.read(start, stop).reshape(-1).view(np.uint8).data
            chunk = start, stop, secrets.token_hex(4) if ring.history else f"{zlib.crc32(content):08x}"
            if chunk != stored.get(stop) or not self._path(name, chunk).exists():
                with files.replacing(self._path(name, chunk)) as file:
                    file.write(zstandard.ZstdCompressor(level=1, write_checksum=True).compress(content))
            return chunk

        return _in_threads(save, range(ring.oldest - ring.oldest % CHUNK_ITEMS, ring.count, CHUNK_ITEMS))

    def _load_ring(self, name: str, ring: Chunked, saved: dict[str, Any]) -> None:
        if saved["dtype"] != str(ring.dtype):
            raise ValueError(f"{name} was saved as {saved['dtype']}")
        ring.count = saved["count"]
        if saved["chunks"] and saved["chunks"][0][0] > ring.oldest:
            raise ValueError(f"{name} was saved with a smaller capacity")

        def read(chunk: _Chunk) -> None:
            path, items = self._path(name, chunk), np.empty(chunk[1] - chunk[0], ring.dtype)
            try:
                content = zstandard.ZstdDecompressor().decompress(path.read_bytes())
                items.reshape(-1).view(np.uint8)[:] = np.frombuffer(content, np.uint8)
            except (OSError, ValueError, MemoryError, zstandard.ZstdError) as error:
                raise _damaged(path, error) from None
            first = max(chunk[0], ring.oldest)
            ring.write(first, items[first - chunk[0] :])

        _in_threads(read, _chunks(saved))

    def _delete_unnamed_chunks(self, rings: dict[str, Chunked]) -> None:
        named = {self._path(name, chunk) for name, chunks in self._chunks.items() for chunk in chunks}
        for path in self.folder.iterdir():
            match = re.fullmatch(r"(.+)\.\d+-\d+(\.[0-9a-f]{8})?\.zst(\.partial)?", path.name)
            if match and match[1] in rings and path not in named:
                path.unlink()


def _in_threads(function: Any, items: Any) -> list[Any]:
    with ThreadPoolExecutor(min(MAX_THREADS, machine.cores())) as threads:
        return list(threads.map(function, items))


def _chunks(saved: dict[str, Any]) -> list[_Chunk]:
    return [(start, stop, "".join(label)) for start, stop, *label in saved["chunks"]]  # version 1 has no labels


def rings_in(parts: dict[str, Any]) -> dict[str, Chunked]:
    """The rings anywhere in the parts' states, by the name that their files carry."""
    found = ((place, leaf) for place, leaf in serialization.leaves(parts) if isinstance(leaf, Chunked))
    return {".".join(map(str, place)).replace("/", "%2F"): ring for place, ring in found}
