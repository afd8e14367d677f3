"""Which copies of a script `enjoy` may import without being told to: those that this account has trained with.

Nothing inside a run folder can prove that, since a folder downloaded from the Hub can hold any file.
"""

import contextlib
import hashlib
from pathlib import Path

from cleanrl_utils.system import machine


def _marker(source: bytes) -> Path:
    return machine.state_folder() / "scripts" / hashlib.sha256(source).hexdigest()


def remember(source: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):  # a cluster node may have no home to write to
        _marker(source).parent.mkdir(parents=True, exist_ok=True)
        _marker(source).touch()


def is_known(source: bytes) -> bool:
    return _marker(source).exists()
