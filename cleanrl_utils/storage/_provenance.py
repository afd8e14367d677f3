"""What made a run, for `config.json`."""

import ast
import hashlib
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

from cleanrl_utils import _script
from cleanrl_utils.config import plain_flags
from cleanrl_utils.storage import _player, _sources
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
        "defaults": _defaults(args),
        "free_flags": _script.free_flags(args),
        "device": device,
        "versions": versions,
        "git_commit": _git_commit(script),
    }


def _defaults(args: Any) -> dict[str, Any]:
    """A report takes a run from before a flag was added to have had that flag's default."""
    try:
        return plain_flags(type(args)())
    except TypeError:  # a released script may have flags without defaults
        return {}


def code_digest(sources: _sources.Sources) -> str:
    """The same for two versions that differ only in comments, docstrings, layout or the script's name."""

    def spelled(source: bytes) -> str:
        try:
            return _player._spelled(ast.parse(source))
        except (SyntaxError, ValueError):
            return ascii(source)

    return hashlib.sha256("\0".join(map(spelled, sources.values())).encode()).hexdigest()[:8]


def _git_commit(script: Path) -> str | None:
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, cwd=script.parent, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None
