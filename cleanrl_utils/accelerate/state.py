"""All that a function can reach, so that a shortcut can be tried on it and undone."""

import contextlib
import gc
import inspect
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from optree import tree_map
from torch import Tensor, nn

from cleanrl_utils import seeding
from cleanrl_utils.system.console import first_line


class Unfit(Exception):
    """A function cannot take a shortcut. The message says why, and follows the word "it"."""


_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "tensorboard", "wandb"}  # whose objects are not looked into
_HOLDERS = nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, SimpleNamespace  # except for these
_TORCH_INTERNALS = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules"}
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random, torch.Generator


class _Variable(NamedTuple):
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], Any] | None
    first_value: Any

    def has_changed(self) -> bool:
        new, old = self.read(), self.first_value
        return new is not old and not (isinstance(old, int | float | str) and isinstance(new, type(old)) and new == old)


class State:
    """The Python variables, tensors and random generators within reach of `roots`: a function and its arguments.

    It follows the variables that a function names, their items and attributes, and the user's classes and modules.
    It cannot see into NumPy arrays, iterators, or objects with `__slots__`.
    """

    def __init__(self, device: torch.device, *roots: Any) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        self._generators: list[Any] = []
        self._variables: list[_Variable] = []
        self._seen: set[int] = set()
        self._watch("arguments", lambda: roots)

    def require_unchanged(self) -> None:
        for variable in self._variables:
            if variable.read() is not variable.first_value and variable.has_changed():
                raise Unfit(f"can reach `{variable.name}`, which has changed")

    @contextlib.contextmanager
    def trial(self) -> Iterator[list[Tensor]]:
        """Undo all that happens to this state inside. Yields copies of the tensors as they were.

        It raises `Unfit` if the code fails, sets a variable, or draws random numbers other than from torch's global
        generator: a shortcut would do those more often or less often than the plain code.
        """
        copies: list[Tensor] = []
        gradients = {tensor: tensor.grad for tensor in self.tensors if tensor.is_leaf}
        global_states, own_states = seeding.get_states(self.device), self._generator_states()
        before = self._random_state()
        try:
            copies += [tensor.detach().clone() for tensor in self.tensors]  # for which a GPU may have no room
            yield copies
            self.require_unchanged()
            if self._random_state() != before:
                raise Unfit("draws random numbers on the host")
        except Unfit:
            raise
        except Exception as error:  # if the plain code has this error too, it will raise it
            raise Unfit(f"failed when it was tried ({first_line(error)})") from None
        finally:
            seeding.set_states(global_states, self.device)
            for generator, state in zip(self._generators, own_states, strict=True):
                generator.__setstate__(state)
            for variable in self._variables:
                if variable.write and variable.has_changed():
                    variable.write(variable.first_value)
            for tensor, copy in zip(self.tensors, copies, strict=False):
                if not torch.equal(tensor, copy):
                    tensor.data.copy_(copy)
            for tensor, gradient in gradients.items():
                tensor.grad = gradient

    def _generator_states(self) -> Any:
        return [generator.__reduce__()[2] for generator in self._generators]

    def _random_state(self) -> bytes:
        own = tree_map(lambda x: x.numpy() if isinstance(x, Tensor) else x, self._generator_states())
        return pickle.dumps((random.getstate(), np.random.get_state(), own))

    def _watch(self, name: str, read: Callable[[], Any], write: Any = None) -> None:
        value = read()
        self._variables.append(_Variable(name, read, write, value))
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self.tensors.append(value)
            self._watch(f"{name}.data", value.data_ptr)
            self._watch(f"{name}.requires_grad", lambda: value.requires_grad)
            if value.is_leaf and value.grad is not None:
                self.tensors.append(value.grad)
                self._watch(f"{name}.grad", lambda: value.grad is None)
        elif isinstance(value, _GENERATORS):
            self._generators.append(getattr(value, "bit_generator", value))
        elif isinstance(value, dict | list | tuple | deque):
            self._watch_items(name, value)
        elif isinstance(value, MethodType | partial | staticmethod | classmethod | property):
            parts = gc.get_referents(value)  # the function, and what is bound to it
            self._watch(name, lambda: parts)
        elif isinstance(value, FunctionType):
            self._watch_function(inspect.unwrap(value))
        elif isinstance(value, type | ModuleType):
            for owner in filter(_is_users_code, getattr(value, "__mro__", [value])):
                self._watch_attributes(name, owner)
        elif isinstance(value, _HOLDERS) or type(value).__module__.partition(".")[0] not in _LIBRARIES:
            self._watch(name, partial(type, value))
            self._watch_attributes(name, value)

    def _watch_items(self, name: str, items: Any) -> None:
        write = None if isinstance(items, tuple) else partial(_refill, items, items.copy())
        self._watch(name, items.__len__, write)  # first, so that no item is read after it has gone
        keys, read = (items, items.get) if isinstance(items, dict) else (range(len(items)), items.__getitem__)
        for key in keys:
            self._watch(f"{name}[{key if isinstance(key, int | str) else '...'}]", partial(read, key), write)

    def _watch_attributes(self, name: str, owner: Any) -> None:
        attributes = getattr(owner, "__dict__", {})
        if not isinstance(owner, type | ModuleType):  # to which Python itself adds
            self._watch(name, attributes.__len__, partial(_refill, attributes, attributes.copy()))
        for key in list(attributes):
            if key not in _TORCH_INTERNALS and (key == "__call__" or not key.startswith("__")):
                self._watch(f"{name}.{key}", partial(attributes.get, key), partial(setattr, owner, key))

    def _watch_function(self, function: Any) -> None:
        if not isinstance(function, FunctionType) or str(function.__module__).partition(".")[0] in _LIBRARIES:
            return
        names = function.__globals__ if _is_users_code(function) else {}
        for name in sorted(_names_in(function.__code__) & names.keys()):
            self._watch(name, partial(names.get, name), partial(names.__setitem__, name))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                self._watch(name, partial(getattr, cell, "cell_contents"), partial(setattr, cell, "cell_contents"))
        self._watch(function.__name__, lambda: function.__defaults__)


def _is_users_code(value: Any) -> bool:
    """Whether a function, class or module is of neither this package nor an installed one."""
    name = str(value.__name__ if isinstance(value, ModuleType) else value.__module__)
    file = getattr(sys.modules.get(name), "__file__", None)
    return name.partition(".")[0] not in {*_LIBRARIES, "cleanrl_utils"} and "-packages" not in str(file)


def _names_in(code: CodeType) -> set[str]:
    """The globals that a function may name, also in its lambdas and comprehensions."""
    return set(code.co_names).union(*(_names_in(one) for one in code.co_consts if isinstance(one, CodeType)))


def _refill(items: Any, content: Any, _first_value: Any) -> None:
    items.clear()
    items.update(content) if isinstance(items, dict) else items.extend(content)
