"""A run's flags: which of them change learning, and the rules for continuing under others."""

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
from cleanrl_utils.envs import suites
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.storage import layout, migrations

T = TypeVar("T")

# These are free in every script. Any other flag is taken to change what the agent learns, unless it is marked `Free`.
FREE_FLAGS = frozenset(
    {"cuda", "torch_deterministic", "precision", "compile", "cuda_graphs"}
    | {"exp_name", "track", "wandb_project_name", "wandb_entity", "capture_video", "log_every"}
    | {"save_model", "save_every", "upload_model", "public", "hf_entity", "eval_every", "eval_episodes", "eval_epsilon"}
    | {"run_dir", "resume", "checkpoint_minutes"}
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def plain_flags(args: Any) -> dict[str, Any]:
    """The fields of `args` as they read back from JSON."""

    def plain(value: object) -> object:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, np.generic):
            return value.item()
        return value if isinstance(value, bool | int | float | str | None) else str(value)

    return {name: plain(value) for name, value in vars(args).items()}


def _parts(hint: Any) -> list[Any]:
    """A type hint, and all that is nested in it."""
    return [hint, *(part for inner in typing.get_args(hint) for part in _parts(inner))]


def free_flags(args: Any) -> list[str]:
    hints = typing.get_type_hints(type(args), include_extras=True)
    return [name for name, hint in hints.items() if any(part is contract.FREE for part in _parts(hint))]


def typed_flags(args_class: type, flags: dict[str, Any]) -> dict[str, Any]:
    """Of `flags`, as read from JSON, those that `args_class` has, in the types that it declares."""

    def typed(value: Any, hint: Any) -> Any:
        kinds = [kind for part in _parts(hint) if isinstance(kind := typing.get_origin(part) or part, type)]
        if isinstance(value, list):
            return (tuple if tuple in kinds else list)(typed(item, hint) for item in value)
        for kind in kinds:
            if issubclass(kind, enum.Enum):
                return next((member for member in kind if value in (member, str(member))), value)
            if issubclass(kind, PurePath) and isinstance(value, str):
                return kind(value)
        return value

    hints = typing.get_type_hints(args_class)
    return {name: typed(value, hints[name]) for name, value in flags.items() if name in hints}


def learning_flags(flags: dict[str, Any], free: Collection[str] = ()) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name not in FREE_FLAGS and name not in free}


def learning_flags_of(args: Any) -> dict[str, Any]:
    return learning_flags(plain_flags(args), free_flags(args))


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


def _as_declared(args: Any) -> Any:
    """A caller in Python may give a number as text, as YAML does for 1e-3, or 1e6 for a whole number, or NumPy's."""
    numbers = {}
    for name, hint in typing.get_type_hints(type(args)).items():
        value, kinds = (
            getattr(args, name, None),
            [part for part in _parts(hint) if part in (bool, int, float, str, Any)],
        )
        if (isinstance(value, str) and kinds in ([int], [float], [bool])) or (
            isinstance(value, float) and kinds == [int] and value.is_integer()
        ):
            require(kinds != [bool], f"{flag(name)} takes True or False, not the text {value!r}")
            numbers[name] = _number(name, kinds[0], str(value))
        elif isinstance(value, np.generic):
            numbers[name] = value.item()
    return dataclasses.replace(args, **numbers) if numbers else args


def _number(name: str, kind: type, text: str) -> float:
    try:
        number = Decimal(text)
    except InvalidOperation:
        raise UsageError(f"{flag(name)} takes a number, such as 1000 or 1e3, not {text!r}") from None
    require(number.is_finite(), f"{flag(name)} takes a finite number, not {text!r}")
    if kind is int:
        require(number.adjusted() < 18, f"{flag(name)} {text} is too large; stay under 1e18")
        require(number == number.to_integral_value(), f"{flag(name)} takes a whole number, not {text!r}")
    return kind(number)


def with_saved_flags(args: T, keep: set[str] | None = None) -> T:
    """Turn `resume=DIR` into `run_dir=DIR` plus that run's flags.

    The flags named in `keep` stay as they are in `args`; by default, those that differ from their defaults.
    """
    contract.require_flags(args, "resume")
    given = _as_declared(args)
    if given.resume is None:
        return given
    folder, defaults = Path(os.path.expanduser(given.resume)), vars(type(given)())
    require((folder / layout.CONFIG).is_file(), f"--resume: {folder} is not a run folder; name one with a config.json")
    require(
        given.run_dir is None or Path(os.path.expanduser(given.run_dir)).resolve() == folder.resolve(),
        "--resume and --run-dir name different folders; give one of them",
    )
    if keep is None:
        keep = {name for name, value in vars(given).items() if value != defaults[name]}
    config = layout.read_config(folder)
    unknown = learning_flags(config["args"], config.get("free_flags", ())).keys() - defaults.keys()
    require(not unknown, f"--resume: {folder} was trained by {config['script']}, with other flags; resume with that")
    saved = typed_flags(type(given), {name: value for name, value in _saved_flags(config).items() if name not in keep})
    return dataclasses.replace(given, **{**saved, "run_dir": os.fspath(given.resume), "resume": None})


def _saved_flags(config: dict[str, Any]) -> dict[str, Any]:
    """An earlier release's wrappers gave another picture than today's. EnvPool has always given today's."""
    return (migrations.FLAGS if config["args"].get("env_backend") == "gymnasium" else {}) | config["args"]


def require_same_experiment(folder: Path, config: dict[str, Any], args: Any, algorithm: str) -> None:
    """Refuse any change to learning, except in the budget and in how the game is spelled."""
    require(
        config["algorithm"] == algorithm,
        f"--run-dir: {folder} holds a run of {config['script']}; continue it with that, or choose another folder",
    )
    wanted, free = plain_flags(args), {"total_timesteps", *free_flags(args)}
    free |= set(config.get("free_flags", ())) - wanted.keys()
    saved = plain_flags(type(args)())  # a flag added since was at its default
    saved |= {name: value for name, value in _saved_flags(config).items() if name in saved or name in config["args"]}
    if suites.task(str(saved["env_id"])) == suites.task(args.env_id):
        free.add("env_id")
    changes = [
        f"{flag(name)} {wanted.get(name, '(absent)')} (saved: {value})"
        for name, value in learning_flags(saved, free).items()
        if wanted.get(name) != value
    ]
    require(
        not changes,
        f"{folder} holds a run with other flags: {', '.join(changes)}.\n"
        "Continue it unchanged with --resume, or choose another --run-dir.",
    )
