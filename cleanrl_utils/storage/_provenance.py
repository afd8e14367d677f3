"""What made a run, for `config.json`."""

import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

from cleanrl_utils import _script
from cleanrl_utils.config import plain_flags
from cleanrl_utils.storage._records import FORMAT_VERSION

LIBRARIES = ("onefile-rl", "torch", "numpy", "gymnasium", "envpool", "ale-py", "stable-baselines3")


def describe(args: Any, algorithm: str, script: Path, device: str) -> dict[str, Any]:
    """The part of `config.json` that each start of a run writes anew."""
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        versions[name] = next((found.version for found in metadata.distributions(name=name)), "not installed")
    return {
        "format_version": FORMAT_VERSION,
        "algorithm": algorithm,
        "script": script.name,
        "args": plain_flags(args),
        "free_flags": _script.free_flags(args),
        "device": device,
        "versions": versions,
        "git_commit": _git_commit(script),
    }


def _git_commit(script: Path) -> str | None:
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, cwd=script.parent, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None
