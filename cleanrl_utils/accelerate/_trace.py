"""What a call does and what it can see: its operators, and the Python values within its reach.

They show whether a shortcut would compute the same thing.
"""

import contextlib
import operator
import pickle
import random
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from optree import tree_leaves
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

LIBRARIES = sys.stdlib_module_names | {"cleanrl_utils", "torch", "numpy", "gymnasium"}
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
LONGEST = 200  # of a longer list or dict, only the length is watched
_OPEN = ("cleanrl_utils", "torch", "gymnasium", "types")  # the libraries whose objects are looked into
_PLAIN = (type(None), int, float, str, np.generic)
_BOOKKEEPING = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules", "_forward_hooks"}


class Unfit(Exception):
    """The function cannot take the shortcut. The message says why, and follows the word "it"."""


def is_library(module_name: object) -> bool:
    """Whether a module is anything but the user's own code."""
    file = getattr(sys.modules.get(str(module_name)), "__file__", None)
    return str(module_name).partition(".")[0] in LIBRARIES or "-packages" in str(file)


def user_line() -> str:
    """The innermost line of the user's own code that is running, as in " (my_idea.py, line 12)"."""
    for frame, line in traceback.walk_stack(None):
        if not is_library(frame.f_globals.get("__name__")):
            return f" ({Path(frame.f_code.co_filename).name}, line {line})"
    return ""


def leaves(nest: Any) -> list[Any]:
    return tree_leaves(nest)


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(values) if isinstance(leaf, Tensor)]


def memory(tensor: Tensor) -> int:
    """What a tensor and its views have in common."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def written(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that `operator` changes in place."""
    schema = operator._schema.arguments
    named = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    return tensors_in([named.get(argument.name) for argument in schema if argument.is_write])


def reads_values(operator: Any, args: Sequence[Any]) -> bool:
    """Whether the host has to see a tensor's values, as for `.item()`, `if tensor:` or indexing by a mask."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return not READS_VALUES.isdisjoint(operator.tags)


class Step(NamedTuple):
    operator: Any
    line: str
    origins: list[Any]  # for each tensor that it is given, the step that last touched it, or else its address
    shapes: list[torch.Size]  # of those tensors
    numbers: list[Any]  # its other arguments
    results: list[torch.Size]
    reads_values: bool


class Trace(TorchDispatchMode):
    """The `steps` of the calls made inside `recording()`. A subclass adds its own rules to `run`."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.outer: dict[int, Tensor] = {}  # the tensors that were there before, whose addresses thus stay taken
        self.made: dict[int, int] = {}  # the memory of the others, and its step

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with torch.compiler.set_stance("force_eager"), self:  # compiled code would hide its operators
            yield

    def run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.namespace == "profiler":
            return operator(*args, **kwargs or {})
        values = leaves((args, kwargs))
        if operator is torch.ops.aten.lift_fresh.default:  # `torch.tensor` or `from_numpy`
            values = [args[0].item()] if args[0].is_cpu and not args[0].dim() else []
        given = tensors_in(values)
        origins = [self.made.get(memory(x), (memory(x), x.storage_offset())) for x in given]
        self.outer |= {id(x): x for x in given if memory(x) not in self.made}
        numbers = [repr(value) for value in values if isinstance(value, int | float | str)]

        result = self.run(operator, args, kwargs or {})
        results = tensors_in(result)
        foreign = set(map(memory, given)) - self.made.keys()
        self.made |= {memory(x): len(self.steps) for x in results if memory(x) not in foreign}
        shapes, result_shapes = [x.shape for x in given], [x.shape for x in results]
        self.steps.append(
            Step(operator, user_line(), origins, shapes, numbers, result_shapes, reads_values(operator, args))
        )
        return result


class _Slot(NamedTuple):
    name: str  # as the user's code spells it
    value: Any
    read: Callable[[], Any]
    write: Callable[[Any], None]


class Watch:
    """Follows `roots` through the variables that the user's functions name, and through containers and objects.

    All of an object counts, whichever part the code reads. Arrays and iterators cannot be seen into.
    """

    def __init__(self, *roots: Any) -> None:
        self._generators: list[Any] = []
        self._slots: list[_Slot] = []
        self._seen: dict[int, Any] = {}
        for root in roots:
            self._visit(root, type(root).__name__)
        self._reads = [slot.read for slot in self._slots]
        self._values = [slot.value for slot in self._slots]

    def change(self) -> str:
        """The first value that is no longer what it was, in words; or nothing."""
        if all(map(operator.is_, map(operator.call, self._reads), self._values)):
            return ""
        for name, old, read, _ in self._slots:
            new = read()
            if isinstance(old, _PLAIN) and isinstance(new, _PLAIN):
                if new is not old and new != old:
                    return f"`{name}`, which changed from {old} to {new}"
            elif new is not old:
                return f"`{name}`, which was replaced"
        return ""

    def undo(self) -> None:
        for slot in self._slots:
            if slot.read() is not slot.value:
                slot.write(slot.value)

    def random_state(self) -> bytes:
        """Changes with any draw on the host: from Python's or NumPy's stream, or from a generator within reach."""
        return pickle.dumps((random.getstate(), np.random.get_state(), self._generators))

    def _add(self, name: str, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        self._slots.append(_Slot(name, read(), read, write))
        self._visit(read(), name)

    def _attribute(self, holder: Any, key: str, name: str) -> None:
        self._add(name, partial(getattr, holder, key, None), partial(setattr, holder, key))

    def _visit(self, value: Any, name: str) -> None:
        if isinstance(value, _PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._visit((value.__func__, value.__self__), name)
        elif isinstance(value, partial):
            self._visit((value.func, value.args, value.keywords), name)
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self._generators.append(value)
        elif isinstance(value, Tensor):
            self._attribute(value, "requires_grad", f"{name}.requires_grad")
        elif isinstance(value, tuple):
            for item in value[:LONGEST]:
                self._visit(item, name)
        elif isinstance(value, list | deque | dict):
            self._visit_container(value, name)
        elif isinstance(value, type | ModuleType):
            if not is_library(value.__module__ if isinstance(value, type) else value.__name__):
                self._visit_attributes(value, name)
                self._visit(getattr(value, "__bases__", ()), name)
        elif hasattr(value, "__dict__") and (
            type(value).__module__.startswith(_OPEN) or not is_library(type(value).__module__)
        ):
            self._add(f"len(vars({name}))", vars(value).__len__, partial(_shorten, vars(value)))
            self._visit_attributes(value, name)
            self._visit(type(value), name)

    def _visit_function(self, function: FunctionType) -> None:
        self._visit(getattr(function, "__wrapped__", None), "")
        if not is_library(function.__globals__.get("__name__")):
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # it has no value yet
                    self._attribute(cell, "cell_contents", name)
            self._visit(function.__defaults__, function.__name__)
            names = function.__globals__
            for name in sorted(_names_in(function.__code__) & names.keys()):
                self._add(name, partial(names.get, name), partial(names.__setitem__, name))

    def _visit_container(self, items: Any, name: str) -> None:
        """Its length comes first, so that nothing reads an item that is gone."""
        self._add(f"len({name})", items.__len__, partial(_shorten, items))
        if len(items) <= LONGEST:
            is_dict = isinstance(items, dict)
            for key in list(items) if is_dict else range(len(items)):
                label = f"{name}[{key!r}]" if isinstance(key, _PLAIN) else f"{name}[...]"
                self._add(
                    label, partial(items.get if is_dict else items.__getitem__, key), partial(items.__setitem__, key)
                )

    def _visit_attributes(self, holder: Any, name: str) -> None:
        for key in list(vars(holder)):
            if key not in _BOOKKEEPING and (key == "__call__" or not key.startswith("__")):
                self._add(f"{name}.{key}", partial(vars(holder).get, key), partial(setattr, holder, key))


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _shorten(items: Any, length: int) -> None:
    while len(items) > length:
        items.popitem() if isinstance(items, dict) else items.pop()
