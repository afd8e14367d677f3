"""A run's flags: `config.json`, and the rules for continuing under other flags."""

import dataclasses
import platform
import shlex
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from cleanrl_utils.errors import require
from cleanrl_utils.system.files import read_json

T = TypeVar("T")
FORMAT_VERSION = 1
LIBRARIES = ("onefile-rl", "torch", "numpy", "gymnasium", "envpool", "ale-py", "stable-baselines3")

# Every other flag, including one added to a copy of a script, is taken to change what the agent learns.
FREE_FLAGS = frozenset(
    {"cuda", "torch_deterministic", "precision", "compile", "cuda_graphs"}
    | {"exp_name", "track", "wandb_project_name", "wandb_entity", "capture_video", "log_every"}
    | {"save_model", "upload_model", "hf_entity", "eval_every", "eval_episodes", "eval_epsilon"}
    | {"run_dir", "resume", "checkpoint_minutes"}
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def plain_flags(args: Any) -> dict[str, Any]:
    """The fields of `args` as they read back from JSON."""

    def plain(value: object) -> object:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value if isinstance(value, bool | int | float | str | None) else str(value)

    return {name: plain(value) for name, value in vars(args).items()}


def learning_flags(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name not in FREE_FLAGS}


def command_line(words: list[str], flags: dict[str, Any]) -> str:
    """A shell command that sets `flags`."""
    words = list(words)
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list):
            words += [flag(name), *map(str, value)]
        elif value is not None:
            words += [f"{flag(name)}={value}"] if str(value).startswith("-") else [flag(name), str(value)]
    return shlex.join(words)


def read(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    require(path.is_file(), f"{folder} is not a run folder: it has no config.json")
    config = read_json(path)
    version = config.get("format_version")
    require(isinstance(version, int), f"{path} does not describe a run of onefile-rl; choose another folder")
    require(
        config["format_version"] <= FORMAT_VERSION,
        f"{path} has format version {version}, newer than this release's {FORMAT_VERSION}; upgrade onefile-rl",
    )
    fields = {"args": dict, "algorithm": str, "script": str, "run_name": str}
    missing = [key for key, kind in fields.items() if not isinstance(config.get(key), kind)]
    require(not missing, f"{path} is damaged (no {', '.join(missing)}); it was left untouched")
    return config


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


def with_saved_flags(args: T, keep: set[str] | None = None) -> T:
    """Turn `resume=DIR` into `run_dir=DIR` plus that run's flags.

    The flags named in `keep` stay as they are in `args`; by default, those that differ from their defaults.
    """
    given: Any = args
    if given.resume is None:
        return args
    folder, defaults = Path(given.resume), vars(type(given)())
    require((folder / "config.json").is_file(), f"--resume: {folder} is not a run folder; name one with a config.json")
    require(
        given.run_dir is None or Path(given.run_dir).resolve() == folder.resolve(),
        "--resume and --run-dir name different folders; give one of them",
    )
    if keep is None:
        keep = {name for name, value in vars(given).items() if value != defaults[name]}
    config = read(folder)
    unknown = ", ".join(flag(name) for name in learning_flags(config["args"]) if name not in defaults)
    require(not unknown, f"--resume: {folder} was trained by {config['script']}, with other flags; resume with that")
    saved = {name: value for name, value in config["args"].items() if name in defaults and name not in keep}
    saved = {name: tuple(value) if isinstance(defaults[name], tuple) else value for name, value in saved.items()}
    return dataclasses.replace(given, **{**saved, "run_dir": str(folder), "resume": None})


def require_same_experiment(folder: Path, config: dict[str, Any], args: Any, algorithm: str) -> None:
    """Refuse any change to learning except a larger budget."""
    require(
        config["algorithm"] == algorithm,
        f"--run-dir: {folder} holds a run of {config['script']}; continue it with that, or choose another folder",
    )
    saved = learning_flags(plain_flags(type(args)()) | config["args"])  # a flag added since was at its default
    wanted = learning_flags(plain_flags(args))
    changes = [
        f"{flag(name)} {wanted.get(name, '(absent)')} (saved: {value})"
        for name, value in saved.items()
        if wanted.get(name) != value and not (name == "total_timesteps" and wanted[name] > value)
    ]
    require(
        not changes,
        f"{folder} holds a run with other flags: {', '.join(changes)}.\n"
        "Continue it unchanged with --resume, or choose another --run-dir.",
    )
