"""The scripts' command line: tyro, plus every spelling of a flag that CleanRL has accepted, and one-line errors.

tyro alone does not take both `--cuda False` and `--no-cuda`, nor `1e7` for an int, so flags are respelled for it.
"""

import difflib
import shlex
import sys
import typing
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, Literal, TypeVar

import tyro

from cleanrl_utils import config
from cleanrl_utils.config import flag
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.system.console import Parser as Parser
from cleanrl_utils.system.console import run as run

T = TypeVar("T")
TRUE = ("true", "t", "yes", "y", "on", "1")
FALSE = ("false", "f", "no", "n", "off", "0")


def main(args_class: type[T], command: Callable[[T], object]) -> None:
    """Parse the command line into `args_class`, and call `command` with it."""
    run(lambda: command(parse(args_class)))


def parse(args_class: type[T], argv: Sequence[str] | None = None) -> T:
    """Parse flags. With `--resume DIR`, that run's saved flags are used in place of the defaults.

    `--preset NAME` stands for the flags `PRESETS[NAME]` of the class's module, except those that are given.
    """
    argv = sys.argv[1:] if argv is None else argv
    hints = typing.get_type_hints(args_class)
    script = sys.modules.get(args_class.__module__)
    presets = {} if "preset" in hints else getattr(script, "PRESETS", {})
    if "-h" in argv or "--help" in argv:
        description, *rest = (script.__doc__ or "").split("\n\n")
        if rest and rest[0].startswith("    "):
            print(f"Example:\n{rest[0]}\n", flush=True)
        for name, flags in presets.items():
            print(f"--preset {name} stands for {config.command_line([], flags) or 'the defaults'}\n", flush=True)
        tyro.cli(args_class, args=["--help"], description=description)  # which exits
    given, kept = _values_by_field(argv, hints | {"preset": str} if presets else hints), []
    if presets and "preset" in given:
        chosen = " ".join(given.pop("preset"))
        require(chosen in presets, f"--preset takes one of {', '.join(presets)}, not {chosen!r}")
        given = _values_by_field(shlex.split(config.command_line([], presets[chosen])), hints) | given
        kept = [name for flags in presets.values() for name in flags]  # so that a run of another preset is refused
    words = [word for name, values in given.items() for word in _respell(name, hints[name], values)]
    args = tyro.cli(args_class, args=words)
    return config.with_saved_flags(args, [*given, *kept]) if getattr(args, "resume", None) is not None else args


def _values_by_field(argv: Sequence[str], hints: dict[str, Any]) -> dict[str, list[str]]:
    """The words that follow each flag. Of a repeated flag, the last counts."""
    given: dict[str, list[str]] = {}
    values: list[str] = []  # those of the latest flag
    for word in argv:
        if not word.startswith("--"):
            require(given, f"unexpected {word!r}: flags start with --; see --help")
            values.append(word)
            continue
        spelled, *values = word.split("=", 1)
        name = spelled[2:].replace("-", "_")
        if name in hints:
            given[name] = values
        elif name == "gym_id" and "env_id" in hints:  # CleanRL's earlier name
            given["env_id"] = values
        elif hints.get(name.removeprefix("no_")) in (bool, bool | None):
            values.insert(0, "false")
            given[name.removeprefix("no_")] = values
        else:
            close = difflib.get_close_matches(name, hints, n=1)
            advice = f"did you mean {flag(close[0])}?" if close else "see --help"
            raise UsageError(f"unknown flag {spelled}; {advice}")
    return given


def _respell(name: str, hint: Any, values: list[str]) -> list[str]:
    """Check one flag's values, and spell it as tyro wants."""
    is_optional = NoneType in typing.get_args(hint)
    kind = next(kind for kind in typing.get_args(hint) if kind is not NoneType) if is_optional else hint
    if typing.get_origin(kind) in (list, tuple):
        return [flag(name), *values]
    if kind is bool and not values:
        values = ["true"]
    require(len(values) == 1, f"{flag(name)} needs a value, and only one; see --help")
    (value,) = values
    if is_optional and value == "None":
        return [flag(name), value]
    if kind is bool:
        require(value.lower() in TRUE + FALSE, f"{flag(name)} takes True or False, not {value!r}")
        is_on = value.lower() in TRUE
        return [flag(name), str(is_on)] if is_optional else [flag(name if is_on else f"no_{name}")]
    if typing.get_origin(kind) is Literal:
        choices = list(map(str, typing.get_args(kind)))
        require(value in choices, f"{flag(name)} takes one of {', '.join(choices)}, not {value!r}")
    return [f"{flag(name)}={config.number(name, kind, value) if kind in (int, float) else value}"]
