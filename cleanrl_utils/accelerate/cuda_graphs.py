"""Run a function as one CUDA graph launch in place of hundreds of kernel launches, while that gives the same result."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from cleanrl_utils.accelerate import gpu
from cleanrl_utils.accelerate.state import State, Unfit
from cleanrl_utils.system.console import say

_WARM_UP_CALLS = 3  # in which cuDNN, the optimiser and the compiler set themselves up
_CHECK_EVERY = 2048  # calls; until then, each call whose number is a power of two
_MOST_SHAPES = 4
_TOLERANCE = 1e-3  # as a share of an output, or of the change that a call makes to a tensor


class Graphed:
    """A function of tensors and arrays, captured after a few ordinary calls, once for each set of shapes.

    A graph replays GPU work alone, so it freezes all that Python decided. Hence the function's variables are compared
    before every replay, and from time to time a replay is compared with an ordinary call. At the first difference
    `cause` names it, and every later call is an ordinary one.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.function, self.device = function, device
        self.cause = ""
        self._stream = torch.cuda.Stream()
        self._state = State(device)  # what the function could reach after its first call
        self._calls: dict[Any, int] = {}  # both by the shapes of the arguments
        self._graphs: dict[Any, _Graph] = {}

    def __call__(self, *inputs: Any) -> Any:
        if not self.cause:
            try:
                return self._call_graph(inputs)
            except Unfit as cause:  # which is raised before the call has had any effect
                self.cause = str(cause)
                self._graphs.clear()
                name = getattr(self.function, "__name__", "a function")
                say(f"warning: `{name}` goes on without its CUDA graph: it {cause}.")
        return self.function(*gpu.upload_all(inputs, self.device))

    def _call_graph(self, inputs: Any) -> Any:
        values, structure = optree.tree_flatten(inputs)
        key = structure, *map(_signature, values)
        calls = self._calls[key] = self._calls.get(key, 0) + 1
        if len(self._calls) > _MOST_SHAPES:
            raise Unfit("is given shapes or Python values that keep changing; pass arrays of fixed shapes")
        self._state.require_unchanged()
        if calls <= _WARM_UP_CALLS:
            with _on_stream(self._stream):
                outputs = self.function(*gpu.upload_all(inputs, self.device))
            if sum(self._calls.values()) == 1:
                self._state = State(self.device, self.function, inputs)
            return outputs
        if key not in self._graphs:
            self._graphs[key] = _Graph(self.function, values, structure, self._state, self._stream)
        graph = self._graphs[key]
        graph.load(values)
        if calls.bit_count() == 1 or calls % _CHECK_EVERY == 0:
            graph.check(values)
        return graph.replay()


def _signature(value: Any) -> Any:
    """All of an argument that a graph fixes."""
    if isinstance(value, gpu.Rows):
        return id(value.source), value.ids.shape
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise Unfit("is given a tensor that requires a gradient")
        return value.shape, value.dtype, gpu.on_host(value)
    return value if isinstance(value, int | float | str) else id(value)


class _Graph:
    """The function, captured on inputs of one set of shapes. `load` copies new inputs to the same addresses."""

    def __init__(self, function: Any, values: list[Any], structure: Any, state: State, stream: Any) -> None:
        self._function, self._structure, self._state, self._stream = function, structure, state, stream
        self._packing = gpu.Packing(values)
        self._block = self._packing.upload(values, state.device)
        self._copies = {
            i: value.clone() for i, value in enumerate(values) if isinstance(value, Tensor) and not gpu.on_host(value)
        }
        self._inputs = [self._copies.get(i, value) for i, value in enumerate(values)]

        with state.trial(), _on_stream(stream):
            self._call()  # the copies may have other strides, for which torch cannot compile during a capture
        self._graph = torch.cuda.CUDAGraph()
        before = {tensor: tensor.grad for tensor in state.tensors if tensor.is_leaf}
        with state.trial():  # capturing runs no kernels, but it does run the Python code
            try:
                with _capturing(self._graph, stream):
                    self._outputs = self._call()
            except Exception as error:
                with _capturing(torch.cuda.CUDAGraph(), stream):
                    torch.zeros(1, device=state.device)  # only a capture that ends well frees the random generator
                raise error.__context__ or error from None  # ending the capture raises a second, vaguer error
            self._gradients = {tensor: tensor.grad for tensor, old in before.items() if tensor.grad is not old}
        if not all(isinstance(x, Tensor) and not x.requires_grad for x in optree.tree_leaves(self._outputs)):
            raise Unfit("returns a Python value, or a tensor that requires a gradient; return detached tensors")

    def _call(self) -> Any:
        return self._function(*self._structure.unflatten(self._packing.unpack(self._inputs, self._block)))

    def load(self, values: list[Any]) -> None:
        self._packing.upload(values, self._state.device, self._block)
        for i, copy in self._copies.items():
            copy.copy_(values[i])

    def replay(self) -> Any:
        self._graph.replay()
        for parameter, gradient in self._gradients.items():  # which `zero_grad` may have taken away
            parameter.grad = gradient
        return optree.tree_map(Tensor.clone, self._outputs)  # the next replay overwrites the originals

    def check(self, values: list[Any]) -> None:
        """Make an ordinary call and a replay from the same state, undo both, and compare what they did."""

        def effects(call: Callable[[], Any]) -> list[Tensor]:
            with self._state.trial() as before, _on_stream(self._stream):
                outputs = [output.double() for output in optree.tree_leaves(call())]
                if not all(torch.equal(copy, values[i]) for i, copy in self._copies.items()):
                    raise Unfit("changes its arguments in place")
                pairs = zip(self._state.tensors, before, strict=True)
                return outputs + [new.detach().float() - old.float() for new, old in pairs]

        for ordinary, replayed in zip(effects(self._call), effects(self.replay), strict=True):
            if (replayed - ordinary).norm() > _TOLERANCE * ordinary.norm():
                raise Unfit(
                    "now gives other results than its graph, which has frozen a value; "
                    f"up to {_CHECK_EVERY:,} calls since the last check may have used the old one"
                )


@contextlib.contextmanager
def _on_stream(stream: Any) -> Iterator[None]:
    """Work on the stream that is captured, with nothing else in flight before or after."""
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.synchronize()


@contextlib.contextmanager
def _capturing(graph: Any, stream: Any) -> Iterator[None]:
    """The garbage collector waits, since freeing a graph or pinned memory would spoil the capture."""
    gc.disable()
    try:
        # The outer context puts the stream back, which `torch.cuda.graph` does not do after a failure.
        with _on_stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            yield
    finally:
        gc.enable()
