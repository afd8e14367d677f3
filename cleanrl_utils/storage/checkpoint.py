"""The `checkpoint/` folder; docs/run-folder.md gives its format.

`state.pt` holds everything small, and names the compressed chunks that hold each `Ring`. A save writes new
chunks, replaces `state.pt` in one rename, and only then deletes chunks that are no longer named.
"""

import copy
import io
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zstandard

from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.ring import Ring
from cleanrl_utils.system import files, machine

FORMAT_VERSION = 1
CHUNK_ITEMS = 4096
MAX_THREADS = 8  # each holds one chunk in memory

Span = tuple[int, int]  # the ids that a chunk holds: from, up to


def export(part: Any) -> Any:
    """A copy of a part's state. A ring is not copied: its items are written straight from where they are."""
    if isinstance(part, Ring):
        return part
    if hasattr(part, "state_dict"):
        return export(part.state_dict())
    if isinstance(part, dict):
        return {key: export(value) for key, value in part.items()}
    if isinstance(part, torch.Tensor):
        return part.detach().clone()
    if isinstance(part, np.ndarray):
        return torch.tensor(part)
    return part.item() if isinstance(part, np.generic) else copy.deepcopy(part)


def restore(part: Any, state: Any) -> None:
    if isinstance(part, torch.optim.Optimizer):
        # Options such as `capturable` belong to this process's device, and a tensor `lr` must stay the same object.
        groups = [dict(group) for group in part.param_groups]
        for group, saved in zip(groups, state["param_groups"], strict=True):
            group["params"] = saved["params"]
        part.load_state_dict({"state": state["state"], "param_groups": groups})
        for live, group, saved in zip(part.param_groups, groups, state["param_groups"], strict=True):
            rate = group["lr"]
            live["lr"] = rate.fill_(float(saved["lr"])) if isinstance(rate, torch.Tensor) else float(saved["lr"])
    elif isinstance(part, torch.Tensor):
        part.detach().copy_(state)
    else:
        part.load_state_dict(state)


def is_finite(state: Any) -> bool:
    if isinstance(state, dict):
        return all(map(is_finite, state.values()))
    return not isinstance(state, torch.Tensor) or bool(state.isfinite().all())


def read_state(folder: Path) -> dict[str, Any] | None:
    """The content of `state.pt`, or None when there is no checkpoint. No pickled code runs."""
    path = folder / "state.pt"
    if not path.exists():
        return None
    try:
        content = io.BytesIO(path.read_bytes())
        if zipfile.ZipFile(content).testzip():  # torch.load does not verify checksums
            raise ValueError("wrong checksum")
        content.seek(0)
        state = torch.load(content, map_location="cpu", weights_only=True)
        version = int(state["format_version"])
    except Exception as error:
        raise _damaged(path, error) from None
    require(
        version <= FORMAT_VERSION,
        f"{path} has format version {version}, newer than this release's {FORMAT_VERSION}; upgrade onefile-rl",
    )
    return state


def _damaged(path: Path, error: Exception) -> UsageError:
    return UsageError(
        f"{path} is damaged or missing ({type(error).__name__}) and the run was left untouched; "
        "put back a copy, or start again in another --run-dir"
    )


class Checkpoint:
    """Saves and loads `parts`: named objects with `state_dict` and `load_state_dict`, or tensors."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._chunks: dict[str, list[Span]] = {}  # what `state.pt` names now, by ring

    def save(self, state: dict[str, Any]) -> None:
        """Write `state`, whose "parts" come from `export`."""
        self.folder.mkdir(exist_ok=True)
        parts = copy.copy(state["parts"])
        rings: dict[str, Any] = {}
        try:
            for name, (part, key, ring) in _rings(parts).items():
                parts[part] = {**parts[part], key: None}
                rings[name] = {"count": ring.count, "dtype": str(ring.dtype), "chunks": self._save_ring(name, ring)}
            content = io.BytesIO()
            torch.save({**state, "format_version": FORMAT_VERSION, "parts": parts, "rings": rings}, content)
            content.seek(0)
            torch.load(content, map_location="cpu", weights_only=True)  # fail now, not on the day of the resume
            files.sync_folder(self.folder)
            with files.replacing(self.folder / "state.pt") as file:
                file.write(content.getbuffer())
        except OSError:
            self._delete_unnamed_chunks()
            raise
        self._chunks = {name: saved["chunks"] for name, saved in rings.items()}
        files.sync_folder(self.folder)
        self._delete_unnamed_chunks()

    def load(self, state: dict[str, Any], parts: dict[str, Any]) -> None:
        """Put `state`, from `read_state`, into `parts`. Rings are filled where they are."""
        try:
            for name, (part, key, ring) in _rings({name: export(part) for name, part in parts.items()}).items():
                self._load_ring(name, ring, state["rings"][name])
                state["parts"][part][key] = ring
            for name, part in parts.items():
                restore(part, state["parts"][name])
        except UsageError:
            raise
        except (KeyError, RuntimeError, ValueError) as error:
            cause = " ".join(str(error).split())[:200]
            raise UsageError(
                f"{self.folder} does not fit this script ({cause}); resume with the copy in the run folder"
            ) from None

    def _path(self, name: str, span: Span) -> Path:
        return self.folder / f"{name}.{span[0]}-{span[1]}.zst"

    def _save_ring(self, name: str, ring: Ring) -> list[Span]:
        """Chunks end at multiples of CHUNK_ITEMS, so a save rewrites one short chunk at most."""
        stored = {stop: (start, stop) for start, stop in self._chunks.get(name, [])}
        spans, new = [], []
        for boundary in range(ring.oldest - ring.oldest % CHUNK_ITEMS, ring.count, CHUNK_ITEMS):
            span = max(boundary, ring.oldest), min(boundary + CHUNK_ITEMS, ring.count)
            spans.append(stored.get(span[1], span))
            if span[1] not in stored:
                new.append(span)

        def write(span: Span) -> None:
            compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
            with files.replacing(self._path(name, span)) as file:
                file.write(compressor.compress(ring.read(*span).reshape(-1).view(np.uint8).data))

        with ThreadPoolExecutor(min(MAX_THREADS, machine.cores())) as threads:
            list(threads.map(write, new))
        return spans

    def _load_ring(self, name: str, ring: Ring, saved: dict[str, Any]) -> None:
        if saved["dtype"] != str(ring.dtype):
            raise ValueError(f"{name} was saved as {saved['dtype']}")
        ring.count = saved["count"]

        def read(span: Span) -> None:
            path, items = self._path(name, span), np.empty(span[1] - span[0], ring.dtype)
            try:
                content = zstandard.ZstdDecompressor().decompress(path.read_bytes())
                items.reshape(-1).view(np.uint8)[:] = np.frombuffer(content, np.uint8)
            except (OSError, ValueError, MemoryError, zstandard.ZstdError) as error:
                raise _damaged(path, error) from None
            first = max(span[0], ring.oldest)
            ring.write(first, items[first - span[0] :])

        with ThreadPoolExecutor(min(MAX_THREADS, machine.cores())) as threads:
            list(threads.map(read, saved["chunks"]))
        self._chunks[name] = saved["chunks"]

    def _delete_unnamed_chunks(self) -> None:
        named = {self._path(name, span) for name, spans in self._chunks.items() for span in spans}
        for path in [*self.folder.glob("*.zst"), *self.folder.glob("*.partial")]:
            if path not in named:
                path.unlink()


def _rings(parts: dict[str, Any]) -> dict[str, tuple[str, str, Ring]]:
    """The rings among the values of each part's state, by the name that their files carry."""
    return {
        f"{part}.{key}": (part, key, value)
        for part, state in parts.items()
        if isinstance(state, dict)
        for key, value in state.items()
        if isinstance(value, Ring)
    }
