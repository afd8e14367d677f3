"""The operators that a call runs, which show whether a shortcut would compute the same thing."""

import contextlib
import itertools
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from cleanrl_utils.accelerate import _transfer

LIBRARIES = sys.stdlib_module_names | {"cleanrl_utils", "torch", "numpy", "gymnasium"}
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Unfit(Exception):
    """The function cannot take the shortcut. The message says why, and follows the word "it"."""


def is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in LIBRARIES


def user_line() -> str:
    """The innermost line of the user's own code that is running, as in " (my_idea.py, line 12)"."""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return f" ({Path(frame.f_code.co_filename).name}, line {frame.f_lineno})" if frame else ""


def flat(values: Any) -> list[Any]:
    """An operator's arguments or results, with their lists opened."""
    values = values if isinstance(values, list | tuple) else [values]
    return [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]


def memory(tensor: Tensor) -> int:
    """What a tensor and its views have in common."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def written(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that `operator` changes in place."""
    if not operator._schema.is_mutable:
        return []
    named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
    changed = [named.get(a.name) for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]
    return [tensor for tensor in flat(changed) if isinstance(tensor, Tensor)]


def reads_values(operator: Any, args: Sequence[Any]) -> bool:
    """Whether the host has to see a tensor's values, as for `.item()`, `if tensor:` or indexing by a mask."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not READS_VALUES.isdisjoint(operator.tags)


def host_random_state(generators: Sequence[Any] = ()) -> bytes:
    """Changes with any draw from Python's or NumPy's global stream, or from one of `generators`."""
    return pickle.dumps((random.getstate(), np.random.get_state(), list(generators)))


class Observer(TorchDispatchMode):
    """Shows `see` every operator of the calls made inside `observing()`."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.namespace == "profiler":
            return operator(*args, **kwargs or {})
        return self.see(operator, args, kwargs or {})

    def see(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        with torch.compiler.set_stance("force_eager"), self:  # compiled code would hide its operators
            yield


class _Step(NamedTuple):
    operator: Any
    tensors: list[Any]  # for each, the step that made it, or else its address
    numbers: list[Any]
    line: str


class Trace(Observer):
    """One call's operators, with their numbers and tensors: all that a CUDA graph would freeze."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.outer: dict[int, Tensor] = {}  # the tensors that were there before the call
        self.obstacle = ""  # the first thing that no graph can hold
        self._made: dict[int, int] = {}

    def see(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        step, inputs = _Step(operator, [], [], user_line()), set()
        if operator is torch.ops.aten.lift_fresh.default:  # `torch.tensor` or `from_numpy`
            if args[0].dim() or args[0].is_cuda:
                self._object(f"makes a tensor from data on the host{step.line}; pass that in as an argument")
            else:
                step.numbers.append(args[0].item())
        else:
            for value in flat([*args, *kwargs.values()]):
                if isinstance(value, Tensor):
                    inputs.add(memory(value))
                    step.tensors.append(self._origin(value, step))
                elif isinstance(value, bool | int | float | str):
                    step.numbers.append(value if value == value else "nan")
        if reads_values(operator, args):
            self._object(f"reads a tensor's value on the host{step.line}; return the tensor, and read it outside")

        result = super().see(operator, args, kwargs)
        for value in flat(result):
            if isinstance(value, Tensor) and memory(value) not in inputs:
                self._made[memory(value)] = len(self.steps)
                if value.dim() and value.numel() and _transfer.on_host(value):
                    self._object(f"makes a tensor on the host{step.line}; keep it on the device")
        self.steps.append(step)
        return result

    def _origin(self, tensor: Tensor, step: _Step) -> object:
        if memory(tensor) in self._made:
            return self._made[memory(tensor)]
        if _transfer.on_host(tensor):
            self._object(f"uses a tensor that is on the host{step.line}; put it on the device")
        self.outer[id(tensor)] = tensor  # which also keeps its address from being used again
        return memory(tensor), tensor.storage_offset(), tensor.shape

    def _object(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def require_same(self, earlier: "Trace") -> None:
        for then, now in itertools.zip_longest(earlier.steps, self.steps):
            line = (now or then).line
            if not then or not now or then.operator != now.operator or len(then.numbers) != len(now.numbers):
                raise Unfit(f"takes another branch than before{line}; branch outside it")
            for old, new in zip(then.numbers, now.numbers, strict=True):
                if old != new:
                    raise Unfit(f"uses a number that changed from {old} to {new}{line}; pass it in as an array")
            if then.tensors != now.tensors:
                raise Unfit(f"uses another tensor than before{line}; change tensors in place")
