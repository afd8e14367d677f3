"""All that a function can reach, so that a shortcut can be tried on it and undone."""

import contextlib
import gc
import inspect
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import seeding
from cleanrl_utils.system.console import first_line


class Unfit(Exception):
    """A function cannot take a shortcut. The message says why, and follows the word "it"."""


_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "tensorboard", "wandb"}  # which `State` does not look into
_HOLDERS = nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, SimpleNamespace  # except for these
_TORCH_INTERNALS = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules"}


class State:
    """The Python variables and the tensors within reach of `roots`, which are a function and its arguments.

    It follows the variables that a function names, and then their items and attributes. It cannot see into NumPy
    arrays, iterators, or objects with `__slots__`.
    """

    def __init__(self, device: torch.device, *roots: Any) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        self._variables: list[tuple[str, Callable[[], Any], Any]] = []  # a name, how to read it, and its first value
        self._seen: set[int] = set()
        self._watch("arguments", lambda: roots)

    def require_unchanged(self) -> None:
        for name, read, old in self._variables:
            new = read()
            if new is not old and not (isinstance(old, int | float | str) and new == old):
                raise Unfit(f"can reach `{name}`, which has changed")

    @contextlib.contextmanager
    def trial(self) -> Iterator[list[Tensor]]:
        """Undo what happens inside to the tensors, their gradients and the random generators. Yields the old values.

        It raises `Unfit` if the code fails, sets a variable, or draws from Python's or NumPy's generator: a shortcut
        would do those more often or less often than the plain code.
        """
        copies = [tensor.detach().clone() for tensor in self.tensors]
        gradients = {tensor: tensor.grad for tensor in self.tensors if tensor.is_leaf}
        generators, host_state = seeding.get_states(self.device), _host_random_state()
        try:
            yield copies
            self.require_unchanged()
            if _host_random_state() != host_state:
                raise Unfit("draws random numbers on the host")
        except Unfit:
            raise
        except Exception as error:  # if the plain code has this error too, it will raise it
            raise Unfit(f"failed when it was tried ({first_line(error)})") from None
        finally:
            seeding.set_states(generators, self.device)
            for tensor, copy in zip(self.tensors, copies, strict=True):
                if not torch.equal(tensor, copy):
                    tensor.data.copy_(copy)
            for tensor, gradient in gradients.items():
                tensor.grad = gradient

    def _watch(self, name: str, read: Callable[[], Any]) -> None:
        value = read()
        self._variables.append((name, read, value))
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, FunctionType):
            value = inspect.unwrap(value)
        if isinstance(value, Tensor):
            self.tensors.append(value)
            self._watch(f"{name}.data", value.data_ptr)
            if value.is_leaf and value.grad is not None:
                self.tensors.append(value.grad)
                self._watch(f"{name}.grad", lambda: value.grad is None)
        elif isinstance(value, dict | list | tuple):
            self._watch(name, value.__len__)  # first, so that no item is read after it has gone
            keys, read_item = (value, value.get) if isinstance(value, dict) else (range(len(value)), value.__getitem__)
            for key in keys:
                self._watch(f"{name}[{key if isinstance(key, int | str) else '...'}]", partial(read_item, key))
        elif isinstance(value, MethodType | partial):
            parts = gc.get_referents(value)  # the function, and what is bound to it
            self._watch(name, lambda: parts)
        elif isinstance(value, _HOLDERS) or str(getattr(value, "__module__", "sys")).split(".")[0] not in _LIBRARIES:
            self._watch_members(name, value)

    def _watch_members(self, name: str, value: Any) -> None:
        """An object's attributes, or the variables that a function names."""
        if isinstance(value, FunctionType):
            for variable in value.__code__.co_names:
                self._watch(variable, partial(value.__globals__.get, variable))
            for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # it has no value yet
                    self._watch(variable, partial(getattr, cell, "cell_contents"))
        else:
            attributes = getattr(value, "__dict__", {})
            self._watch(name, attributes.__len__)
            for key in attributes:
                if key not in _TORCH_INTERNALS:
                    self._watch(f"{name}.{key}", partial(attributes.get, key))


def _host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))
