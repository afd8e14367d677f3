"""A run's flags: their types, which of them change learning, and which may change when a run resumes."""

import copy
import dataclasses
import enum
import os
import shlex
import typing
from collections.abc import Collection
from decimal import Decimal, InvalidOperation
from pathlib import Path, PurePath
from typing import Any, TypeVar

import numpy as np

from cleanrl_utils import contract
from cleanrl_utils.envs import ids
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.storage import layout, migrations
from cleanrl_utils.system import console

T = TypeVar("T")
Flags = dict[str, Any]

# These never change what the agent learns. Any other flag is taken to, unless its script marks it as `Free`.
FREE_FLAGS = frozenset(
    {"cuda", "torch_deterministic", "precision", "compile", "cuda_graphs"}
    | {"exp_name", "track", "wandb_project_name", "wandb_entity", "capture_video", "log_every"}
    | {"save_model", "save_every", "upload_model", "public", "hf_entity", "eval_every", "eval_episodes", "eval_epsilon"}
    | {"eval_deterministic", "run_dir", "resume", "checkpoint_minutes"}
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def command_line(words: list[str], flags: Flags) -> str:
    """The shell command that starts with `words` and sets `flags`."""
    words = list(words)
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list):
            words += [flag(name), *map(str, value)]
        elif value is not None:
            words += [f"{flag(name)}={value}"] if str(value).startswith("-") else [flag(name), str(value)]
    return shlex.join(words)


def plain_flags(args: Any) -> Flags:
    """The fields of `args`, as they read back from JSON."""
    return {name: _plain(value) for name, value in vars(args).items()}


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return value if isinstance(value, int | float | str | None) else str(value)


def typed_flags(args_class: type, flags: Flags) -> Flags:
    """The inverse of `plain_flags`: those of `flags` that `args_class` has, in the types that it declares."""
    hints = typing.get_type_hints(args_class)
    return {name: _typed(name, hints[name], value) for name, value in flags.items() if name in hints}


def _typed(name: str, hint: Any, value: Any) -> Any:
    """JSON has no tuples, enums or paths, and a caller in Python may pass "1e-3", 1e6 or a NumPy number."""
    kinds = [kind for kind in _parts(hint) if isinstance(kind, type)]
    scalars = [kind for kind in kinds if kind in (bool, int, float, str, Any)]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, list):
        return (tuple if tuple in kinds else list)(_typed(name, hint, item) for item in value)
    for kind in kinds:
        if issubclass(kind, enum.Enum):
            return next((member for member in kind if value in (member, str(member))), value)
        if issubclass(kind, PurePath) and isinstance(value, str):
            return kind(value)
    if isinstance(value, str):
        require(scalars != [bool], f"{flag(name)} takes True or False, not the text {value!r}")
        return number(name, scalars[0], value) if scalars in ([int], [float]) else value
    return int(value) if scalars == [int] and isinstance(value, float) and value.is_integer() else value


def _parts(hint: Any) -> list[Any]:
    """All that a type hint is made of: `tuple[int, str]` gives `tuple`, `int` and `str`."""
    return [typing.get_origin(hint) or hint, *(part for inner in typing.get_args(hint) for part in _parts(inner))]


def number(name: str, kind: type, text: str) -> float:
    """Read the value of an int or float flag. An int may be written as 1e7."""
    try:
        value = Decimal(text)
    except InvalidOperation:
        raise UsageError(f"{flag(name)} takes a number, such as 1000 or 1e3, not {text!r}") from None
    require(value.is_finite(), f"{flag(name)} takes a finite number, not {text!r}")
    if kind is int:
        require(value.adjusted() < 18 and value == int(value), f"{flag(name)} takes a whole number under 1e18")
    return kind(value)


def free_flags(args: Any) -> list[str]:
    """The names of the fields that are marked as `Free`."""
    hints = typing.get_type_hints(type(args), include_extras=True)
    return [name for name, hint in hints.items() if contract.FREE in _parts(hint)]


def learning_flags(flags: Flags, free: Collection[str] = ()) -> Flags:
    """Those of `flags` that change what the agent learns."""
    return {name: value for name, value in flags.items() if name not in FREE_FLAGS and name not in free}


def learning_flags_of(args: Any) -> Flags:
    return learning_flags(plain_flags(args), free_flags(args))


def with_saved_flags(args: T, keep: Collection[str] | None = None) -> T:
    """A copy of `args` in its declared types, in which `resume=DIR` has become `run_dir=DIR` plus that run's flags.

    The flags named in `keep` stay as they are in `args`. By default, those that differ from their defaults do.
    """
    contract.require_flags(args, "resume")
    given: Any = copy.copy(args)
    vars(given).update(typed_flags(type(args), vars(args)))
    if given.resume is None:
        return given
    folder = console.path(given.resume)
    require((folder / layout.CONFIG).is_file(), f"--resume: {folder} is not a run folder; name one with a config.json")
    require(
        console.path(given.run_dir or given.resume).resolve() == folder.resolve(),
        "--resume and --run-dir name different folders; give one of them",
    )
    if keep is None:
        defaults = vars(type(args)())
        keep = [name for name, value in vars(given).items() if value != defaults[name]]
    saved = {name: value for name, value in _saved_flags(layout.read_config(folder)).items() if name not in keep}
    saved = typed_flags(type(args), saved)
    return dataclasses.replace(given, **saved | {"run_dir": os.fspath(given.resume), "resume": None})


def _saved_flags(config: dict[str, Any]) -> Flags:
    return migrations.training_flags(config["algorithm"], config["args"])


def require_same_experiment(folder: Path, config: dict[str, Any], args: Any, algorithm: str) -> None:
    """A run continues only under the learning flags in its `config`, apart from the budget and the id's spelling."""
    require(
        config["algorithm"] == algorithm,
        f"--run-dir: {folder} holds a run of {config['script']}; continue it with that, or choose another folder",
    )
    wanted = plain_flags(args)
    saved = plain_flags(type(args)())  # a flag that was added since then was at its default
    saved |= {name: value for name, value in _saved_flags(config).items() if name in saved or name in config["args"]}
    free = {"total_timesteps", *free_flags(args), *(config.get("free_flags", ()) - wanted.keys())}
    if ids.task(str(saved["env_id"])) == ids.task(args.env_id):
        free.add("env_id")
    changes = [
        f"{flag(name)} {wanted.get(name, '(absent)')} (saved: {value})"
        for name, value in learning_flags(saved, free).items()
        if wanted.get(name) != value
    ]
    require(
        not changes,
        f"{folder} holds a run with other flags: {', '.join(changes)}.\n"
        f"To continue it, give {config['script']} just --resume and that folder. "
        "Other flags need a new --run-dir, or in a sweep a new --out.",
    )
