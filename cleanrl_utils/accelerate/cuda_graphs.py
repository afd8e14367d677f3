"""Run a function as one CUDA graph launch in place of hundreds of kernel launches, while that gives the same result."""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from optree import PyTreeSpec
from torch import Tensor

from cleanrl_utils.accelerate import _trace, transfer
from cleanrl_utils.accelerate._trace import Trace, Unfit, Watch
from cleanrl_utils.system.console import first_line, say

WARM_UP_CALLS = 3  # one to set things up, then two to compare
_CHECK_EVERY = 2048  # calls; until then, each call whose number is a power of two
_MOST_SHAPES = 4


class Graphed:
    """A function of tensors and arrays, captured after a few ordinary calls, once for each set of shapes.

    A graph replays GPU work alone, so it freezes all that Python decided. The values within the function's reach
    are therefore compared before every replay, and its operators from time to time. At the first difference
    `cause` names it, and every later call is an ordinary one.

    Every call has its effect exactly once: warm-up and checks are real calls, and capturing executes nothing.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device | None = None) -> None:
        self.function = function
        self.device = device or torch.device("cuda", torch.cuda.current_device())
        self.calls = 0
        self.cause = ""
        self.stream = torch.cuda.Stream()
        self._watch = Watch()
        self._graphs: dict[tuple[Any, ...], _Graph] = {}

    def __call__(self, *inputs: Any) -> Any:
        self.calls += 1
        if not self.cause:
            leaves, layout = transfer.flatten(inputs)
            try:
                graph = self._graph_for(leaves, layout)
            except Unfit as cause:
                self._give_up(cause)
            else:
                return self._run(graph, leaves)
        return self.function(*transfer.deliver(inputs, self.device))

    def _graph_for(self, leaves: list[Any], layout: PyTreeSpec) -> "_Graph":
        if change := self._watch.change():
            raise Unfit(f"can read {change}; hold what changes in a tensor, in place, or pass it in as an array")
        key = layout, *map(_kind, leaves)
        if (graph := self._graphs.get(key)) is None:
            if len(self._graphs) == _MOST_SHAPES:
                raise Unfit("is given shapes or Python values that keep changing; pass arrays of fixed shapes")
            graph = self._graphs[key] = _Graph(self, leaves, layout)
        if graph.calls == WARM_UP_CALLS:
            graph.capture()
        graph.require_unmoved()
        return graph

    def _run(self, graph: "_Graph", leaves: list[Any]) -> Any:
        graph.load(leaves)
        number = graph.calls
        if number == 1:
            outputs = graph.call(contextlib.nullcontext())
        elif number <= WARM_UP_CALLS or number % _CHECK_EVERY == 0 or (number > 4 and number.bit_count() == 1):
            outputs = self._checked_call(graph)
        else:
            outputs = graph.replay()
        if self.calls == 1:
            self._watch = Watch(self.function, *(leaf for leaf in leaves if not isinstance(leaf, transfer.Rows)))
        return graph.unload(leaves, *outputs)

    def _checked_call(self, graph: "_Graph") -> tuple[list[Any], PyTreeSpec]:
        before, trace = self._watch.random_state(), _OnDevice()
        outputs = graph.call(trace.recording())
        try:
            if self._watch.random_state() != before:
                raise Unfit("draws a random number on the host; draw it with torch, on the device")
            graph.accept(trace, outputs[0])
        except Unfit as cause:
            self._give_up(cause)
            if graph.calls > WARM_UP_CALLS:
                say(f"Up to {graph.calls - 1 - graph.last_check:,} calls since the last check had the old behaviour.")
        return outputs

    def _give_up(self, cause: Unfit) -> None:
        self.cause, self._graphs = str(cause), {}
        name = getattr(self.function, "__name__", "a function")
        say(f"warning: `{name}` goes on without its CUDA graph from call {self.calls:,}: it {cause}.")


def _kind(leaf: Any) -> Any:
    """All of an argument that a graph fixes."""
    if isinstance(leaf, transfer.Rows):
        return id(leaf.source), leaf.ids.shape
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype
    if isinstance(leaf, Tensor):
        if leaf.requires_grad:
            raise Unfit("is given a tensor that requires a gradient")
        return leaf.shape, leaf.dtype, transfer.on_host(leaf)
    return leaf if isinstance(leaf, bool | int | float | str) else id(leaf)


class _OnDevice(Trace):
    """Notes the first thing that no graph can hold, and lets the call go on."""

    obstacle = ""

    def run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if not self.obstacle:
            # One number from the host is frozen like any other, unless it is a tensor that outlives the call.
            tensors = [x for x in _trace.tensors_in((args, result)) if x.numel() and (x.dim() or id(x) in self.outer)]
            is_upload = operator is torch.ops.aten.lift_fresh.default and (tensors or result.is_cuda)
            if _trace.reads_values(operator, args):
                self.obstacle = (
                    f"reads a tensor's value on the host{_trace.user_line()}; return it, and read it outside"
                )
            elif is_upload or any(map(transfer.on_host, tensors)):
                self.obstacle = f"uses data from the host{_trace.user_line()}; keep it on the device, or pass it in"
        return result


class _Graph:
    """The function on inputs of one set of shapes, which always lie at the same addresses."""

    def __init__(self, owner: Graphed, leaves: list[Any], layout: PyTreeSpec) -> None:
        self.function, self.device, self.stream, self.layout = owner.function, owner.device, owner.stream, layout
        self.calls = self.last_check = 0
        self._parcel = transfer.Parcel(leaves)
        self._block = torch.empty(self._parcel.size, dtype=torch.uint8, device=self.device)
        self._copied = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and i not in self._parcel.places]
        self._inputs = [torch.empty_like(leaf) if i in self._copied else leaf for i, leaf in enumerate(leaves)]
        self._returned: list[int] = []  # the inputs that the function changes in place
        self._trace: Trace | None = None
        self._parameters: list[Tensor] = []
        self._addresses: list[int] = []

    def load(self, leaves: list[Any]) -> None:
        self.calls += 1
        if self._parcel.places:
            self._parcel.send(leaves, self.device, self._block)
        for i in self._copied:
            self._inputs[i].copy_(leaves[i])

    def unload(self, leaves: list[Any], outputs: list[Any], layout: PyTreeSpec) -> Any:
        for i in self._returned:
            leaves[i].copy_(self._inputs[i])
        # The next call overwrites the originals.
        return layout.unflatten([value.clone() if isinstance(value, Tensor) else value for value in outputs])

    def _apply(self) -> tuple[list[Any], PyTreeSpec]:
        return transfer.flatten(self.function(*self.layout.unflatten(self._parcel.open(self._inputs, self._block))))

    def call(self, context: contextlib.AbstractContextManager[None]) -> tuple[list[Any], PyTreeSpec]:
        """An ordinary call. It uses the stream that is captured, on which cuDNN and the optimiser must set up."""
        versions = {i: self._inputs[i]._version for i in self._copied}
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream), context:
            outputs = self._apply()
        torch.cuda.synchronize()
        self._returned = [i for i in versions if self._inputs[i]._version != versions[i]]
        return outputs

    def accept(self, trace: _OnDevice, outputs: list[Any]) -> None:
        """Take `trace` as what the graph does, unless no graph could do it or an earlier call did otherwise."""
        if trace.obstacle:
            raise Unfit(trace.obstacle)
        if not all(value is None or (isinstance(value, Tensor) and not value.requires_grad) for value in outputs):
            raise Unfit("returns a Python value, or a tensor that requires a gradient; return detached tensors")
        _require_same(self._trace or trace, trace)
        self._trace, self.last_check = trace, self.calls
        whole = (tensor for tensor in trace.outer.values() if tensor._base is None)  # a view may refuse the question
        self._parameters = [tensor for tensor in whole if tensor.requires_grad and tensor.is_leaf]
        self._addresses = list(map(Tensor.data_ptr, self._parameters))

    def require_unmoved(self) -> None:
        if list(map(Tensor.data_ptr, self._parameters)) != self._addresses:
            raise Unfit("uses a parameter whose `.data` was replaced; use `copy_` in its place")

    def capture(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        before = {tensor: tensor.grad for tensor in self._parameters}
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved(self.device)
        try:
            with _capturing(self._graph, self.stream):
                self._outputs = self._apply()
        except Exception as error:
            with contextlib.suppress(Exception), _capturing(torch.cuda.CUDAGraph(), self.stream):
                self._block.zero_()  # only a capture that ends well puts the random generator back to ordinary use
            raise Unfit(f"could not be captured ({first_line(error.__context__ or error)})") from None
        # The graph keeps its memory, and a check needs as much again. A check that ran out could not be made twice.
        if torch.cuda.memory_reserved(self.device) - reserved > torch.cuda.mem_get_info(self.device)[0]:
            raise Unfit("would need its activations twice over, for which the GPU has too little memory")
        self._gradients = [(tensor, tensor.grad) for tensor, old in before.items() if tensor.grad is not old]

    def replay(self) -> tuple[list[Any], PyTreeSpec]:
        self._graph.replay()
        for parameter, gradient in self._gradients:  # an ordinary call, or `zero_grad`, may have pointed it elsewhere
            if parameter.grad is not gradient:
                parameter.grad = gradient
        return self._outputs


def _require_same(earlier: Trace, later: Trace) -> None:
    for then, now in itertools.zip_longest(earlier.steps, later.steps):
        if not then or not now or then.operator != now.operator:
            raise Unfit(f"takes another branch than before{(now or then).line}; branch outside it")
        for old, new in itertools.zip_longest(then.numbers, now.numbers):
            if old != new:
                raise Unfit(f"uses a number that changed from {old} to {new}{now.line}; pass it in as an array")
        if (then.origins, then.shapes) != (now.origins, now.shapes):
            raise Unfit(f"uses another tensor than before{now.line}; change tensors in place")


@contextlib.contextmanager
def _capturing(graph: Any, stream: Any) -> Iterator[None]:
    """The garbage collector waits, since freeing a graph or pinned memory would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        # The outer context puts the stream back, which `torch.cuda.graph` does not do after a failure.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            yield
    finally:
        if was_enabled:
            gc.enable()
