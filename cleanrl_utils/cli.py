"""Command lines: every spelling of a flag that CleanRL has accepted, and short errors."""

import difflib
import sys
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import tyro

from cleanrl_utils import config
from cleanrl_utils.config import flag
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.system import console
from cleanrl_utils.system.console import Parser as Parser
from cleanrl_utils.system.console import run as run

T = TypeVar("T")
TRUE, FALSE = ("true", "t", "yes", "y", "on", "1"), ("false", "f", "no", "n", "off", "0")


def main(args_class: type[T], command: Callable[[T], object]) -> None:
    """Parse the command line into `args_class` and call `command` with it."""
    run(lambda: command(parse(args_class)))


def parse(args_class: type[T], argv: Sequence[str] | None = None) -> T:
    """Parse flags. After `--resume DIR`, that run's saved flags stand in for the defaults."""
    words = _respell(args_class, list(sys.argv[1:] if argv is None else argv))
    description = (sys.modules[args_class.__module__].__doc__ or "").split("\n\n")[0]
    with console.forgiving():
        args: Any = tyro.cli(args_class, args=words, description=description)
    if getattr(args, "resume", None) is None:
        return args
    typed = {word.removeprefix("--").partition("=")[0].replace("-", "_") for word in words if word.startswith("--")}
    return config.with_saved_flags(args, keep=typed | {name.removeprefix("no_") for name in typed})


def _respell(args_class: type, argv: list[str]) -> list[str]:
    """Rewrite flags in the one spelling that tyro takes, checking their values on the way."""
    hints = typing.get_type_hints(args_class)
    words = []
    while argv:
        word = argv.pop(0)
        if word in ("-h", "--help"):
            return ["--help"]
        require(word.startswith("--"), f"unexpected {word!r}: flags start with --; see --help")
        spelled, equals, value = word.partition("=")
        name = spelled[2:].replace("-", "_")
        if name == "gym_id" and name not in hints:  # CleanRL's earlier name
            name = "env_id"
        if name not in hints and hints.get(name.removeprefix("no_")) is bool and not equals:
            words.append(flag(name))
            continue
        if name not in hints:
            close = difflib.get_close_matches(name, hints, n=1)
            raise UsageError(
                f"unknown flag {spelled}; " + (f"did you mean {flag(close[0])}?" if close else "see --help")
            )

        values = [value] if equals else []
        hint, is_optional = _without_none(hints[name])
        sequence = typing.get_origin(hint) in (list, tuple)
        while argv and not argv[0].startswith("--") and argv[0] != "-h" and (sequence or not values):
            values.append(argv.pop(0))
        if sequence:
            words += [flag(name), *values]
        elif hints[name] is bool:
            choice = values[0].lower() if values else "true"
            require(choice in TRUE + FALSE, f"{flag(name)} takes True or False, not {choice!r}")
            words.append(flag(name if choice in TRUE else f"no_{name}"))
        else:
            require(values, f"{flag(name)} needs a value")
            is_none = is_optional and values[0] == "None"
            words.append(f"{flag(name)}={'None' if is_none else _checked(name, hint, values[0])}")
    return words


def _without_none(hint: Any) -> tuple[Any, bool]:
    """For `int | None`: `int`, and that it is optional."""
    if type(None) in typing.get_args(hint):
        return next(option for option in typing.get_args(hint) if option is not type(None)), True
    return hint, False


def _checked(name: str, hint: Any, value: str) -> str:
    if typing.get_origin(hint) is Literal:
        choices = [str(choice) for choice in typing.get_args(hint)]
        require(value in choices, f"{flag(name)} takes one of {', '.join(choices)}, not {value!r}")
    return repr(config._number(name, hint, value)) if hint in (int, float) else value
