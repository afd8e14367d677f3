"""Safe file names, atomic writes and file locks."""

import fcntl
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO

from cleanrl_utils.errors import UsageError, require


def safe_name(text: str, limit: int = 100) -> str:
    """`text` as one path component of at most `limit` bytes."""
    name = re.sub(r"[^\w.+-]", "-", text).lstrip(".-")
    return name.encode()[:limit].decode(errors="ignore") or "run"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, then rename: a kill or a full disk leaves the old file as it was."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:  # nothing may fail after the rename, or the caller would take the old file to be there
        partial.unlink(missing_ok=True)
        raise


def sync_folder(folder: Path) -> None:
    """Make the renames in `folder` survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(path: Path, content: bytes) -> None:
    """As `replacing`, making the folder first. A file that already has that content is left as it is."""
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(content)


def write_json(path: Path, content: object) -> None:
    write(path, json.dumps(content, indent=2, default=str).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} is damaged or unreadable ({error}); it was left untouched") from None
    require(isinstance(content, dict), f"{path} is damaged (not a JSON object); it was left untouched")
    return content


def require_writable(folder: Path, flag: str) -> None:
    """Stop with an error if `folder` could not be made or written to. This does not make it."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists() or path.is_symlink())
    except (OSError, ValueError) as error:
        raise UsageError(f"{flag}: cannot use {folder} ({error}); choose another folder") from None
    require(nearest.is_dir(), f"{flag}: {nearest} is not a folder; choose another")
    require(os.access(nearest, os.W_OK | os.X_OK), f"{flag}: {nearest} is not writable; choose another folder")


def lock(file: IO[Any]) -> None:
    """Lock `file` until this process, and the children that inherit it, have all closed it or died."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:  # `status` holds it for an instant when it looks
        time.sleep(0.1)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
