"""The Python values that a function can read, so that a change in one is seen at the very next call."""

import contextlib
import functools
import inspect
import operator
import random
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from cleanrl_utils.accelerate._trace import is_library

LONGEST = 200  # of a longer list or dict, only the length is watched
Slots = dict[tuple[int, Any], tuple[Any, Any, Any, str]]  # the holder, the key, the value, and how the code spells it


class Watch:
    """Follows the variables of `roots`, and the attributes that the user's code names, through objects and networks.

    It cannot see into arrays, iterators or compiled code.
    """

    def __init__(self, *roots: Any) -> None:
        self.generators: list[Any] = []
        self._names, known = {"forward", "__call__"}, 0
        while known < len(self._names):  # code that is reached may name more attributes
            known = len(self._names)
            self._attributes: Slots = {}
            self._items: Slots = {}
            self._sized: dict[int, tuple[Any, int, str]] = {}
            self._seen: set[int] = set()
            for root in roots:
                self._visit(root, type(root).__name__)
        (self._owners, self._fields, attributes), (self._maps, self._keys, items) = (
            [[slot[i] for slot in slots.values()] for i in range(3)] for slots in (self._attributes, self._items)
        )
        self._values = attributes + items
        self._holders = [holder for holder, _, _ in self._sized.values()]
        self._lengths = list(map(len, self._holders))

    def change(self) -> str:
        """The first value that is no longer what it was, in words; or nothing."""
        try:
            now = [*map(getattr, self._owners, self._fields), *map(operator.getitem, self._maps, self._keys)]
            if all(map(operator.is_, now, self._values)) and list(map(len, self._holders)) == self._lengths:
                return ""
        except (LookupError, AttributeError, ValueError):
            pass
        for read, slots in ((getattr, self._attributes), (operator.getitem, self._items)):
            for holder, key, old, name in slots.values():
                try:
                    new = read(holder, key)
                except (LookupError, AttributeError, ValueError):
                    return f"`{name}`, which is gone"
                if new is not old and not (_is_plain(old) and _is_plain(new)):
                    return f"`{name}`, which was replaced"
                if new is not old and new != old:
                    return f"`{name}`, which changed from {old} to {new}"
        grown = (name for holder, length, name in self._sized.values() if len(holder) != length)
        return next((f"`{name}`, whose length changed" for name in grown), "")

    def undo(self) -> None:
        for write, slots in ((setattr, self._attributes), (operator.setitem, self._items)):
            for holder, key, old, _ in slots.values():
                with contextlib.suppress(LookupError):
                    write(holder, key, old)
        for holder, length, _ in self._sized.values():
            if isinstance(holder, list):
                del holder[length:]

    def _item(self, holder: Any, key: Any, name: str) -> None:
        self._items[id(holder), key] = holder, key, holder[key], name
        self._visit(holder[key], name)

    def _visit(self, value: Any, name: str) -> None:
        if _is_plain(value) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._visit((value.__func__, value.__self__), name)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, value.keywords), name)
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self.generators.append(value)
        elif isinstance(value, nn.Parameter):
            self._attributes[id(value), 0] = value, "requires_grad", value.requires_grad, f"{name}.requires_grad"
        elif isinstance(value, torch.optim.Optimizer):
            self._visit_optimizer(value, name)
        elif isinstance(value, tuple):
            for item in value[:LONGEST]:
                self._visit(item, name)
            self._seen.discard(id(value))  # a temporary one's id is used again
        elif isinstance(value, list | dict):
            self._sized[id(value)] = value, len(value), name
            if len(value) <= LONGEST:
                for key in value if isinstance(value, dict) else range(len(value)):
                    self._item(value, key, f"{name}[{key!r}]")
        elif hasattr(value, "__dict__") and not (isinstance(value, ModuleType) and is_library(value.__name__)):
            self._visit_object(value, name)

    def _visit_function(self, function: FunctionType) -> None:
        self._visit(getattr(function, "__wrapped__", None), "")
        if is_library(function.__globals__.get("__name__")):
            return
        names = {name for code in _codes(function.__code__) for name in code.co_names}
        self._names |= names
        for name in sorted(names & function.__globals__.keys()):
            self._item(function.__globals__, name, name)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                self._attributes[id(cell), 0] = cell, "cell_contents", cell.cell_contents, name
                self._visit(cell.cell_contents, name)
        self._visit(function.__defaults__, function.__name__)

    def _visit_object(self, value: Any, name: str) -> None:
        own, is_network = vars(value), isinstance(value, nn.Module)
        if isinstance(own, dict):
            for key, item in own.items():
                # torch's own layers read their mode and such floats as dropout's `p`.
                if key in self._names or (is_network and (key == "training" or isinstance(item, float))):
                    self._item(own, key, f"{name}.{key}")
            for holder in (own["_parameters"], own["_buffers"], own["_modules"]) if is_network else ():
                for key in holder:
                    self._item(holder, key, f"{name}.{key}")
            self._visit(own.get("__wrapped__"), name)
        for kind in inspect.getmro(value if isinstance(value, type) else type(value)):
            for key in sorted(self._names & vars(kind).keys()) if not is_library(kind.__module__) else ():
                member = vars(kind)[key]
                if _is_plain(member):
                    self._attributes[id(kind), key] = kind, key, member, f"{kind.__name__}.{key}"
                self._visit(member.fget if isinstance(member, property) else member, key)

    def _visit_optimizer(self, optimizer: torch.optim.Optimizer, name: str) -> None:
        for key in ("state", "param_groups"):
            self._items[id(vars(optimizer)), key] = vars(optimizer), key, vars(optimizer)[key], f"{name}.{key}"
        self._sized[id(optimizer.state)] = optimizer.state, len(optimizer.state), f"{name}.state"
        self._sized[id(optimizer.param_groups)] = optimizer.param_groups, len(optimizer.param_groups), name
        for i, group in enumerate(optimizer.param_groups):
            for key, option in group.items():
                self._items[id(group), key] = group, key, option, f"{name}.param_groups[{i}][{key!r}]"


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, bool | int | float | str | np.generic)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
