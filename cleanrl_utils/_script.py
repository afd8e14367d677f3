"""Reading a script by the terms of `contract.py`."""

import enum
import typing
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from cleanrl_utils import contract
from cleanrl_utils.errors import require

NAMES = ("Args", "make_envs", "make_network", "make_policy")


class Script:
    """A script's global names. They are looked up when used, as the script itself would."""

    def __init__(self, names: Mapping[str, Any]) -> None:
        self._names = names
        require("__file__" in names, "a run keeps a copy of its script, so the script has to be a file")
        self.path = Path(names["__file__"]).resolve()
        missing = ", ".join(name for name in NAMES if name not in names)
        require(not missing, f"{self.path.name} does not define {missing}; see docs/architecture.md")

    def __getattr__(self, name: str) -> Any:
        if name not in NAMES:
            raise AttributeError(name)
        return self._names[name]


def require_flags(args: Any, *needed: str) -> None:
    """If `args` lacks a field that is `needed` (by default, any of `Flags`), name all that it lacks."""
    missing = [name for name in contract.Flags.__annotations__ if not hasattr(args, name)]
    require(
        not missing or (needed and set(needed).isdisjoint(missing)),
        f"Args lacks {', '.join(missing)}, which cleanrl_utils reads; copy those fields from one of the scripts",
    )


def _parts(hint: Any) -> list[Any]:
    """A type hint, and all that is nested in it."""
    return [hint, *(part for inner in typing.get_args(hint) for part in _parts(inner))]


def free_flags(args: Any) -> list[str]:
    hints = typing.get_type_hints(type(args), include_extras=True)
    return [name for name, hint in hints.items() if any(part is contract._FREE for part in _parts(hint))]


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
