"""Micro-batches. A CPU learns from a large batch far faster, and in far less memory, a few samples at a time.

`MicroBatched` accumulates the gradient of a whole loss. `PiecewiseSequential` splits only some layers, beneath a loss
that needs whole sequences. Both are right only if samples do not interact, which `_check` finds out.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from optree import tree_leaves, tree_map
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from cleanrl_utils.accelerate import MICRO_BATCH, gpu
from cleanrl_utils.accelerate.state import State, Unfit
from cleanrl_utils.system import machine
from cleanrl_utils.system.console import say

Stats = dict[str, Tensor]
Loss = Callable[..., Stats]
_leaves: Callable[[Any], list[Any]] = tree_leaves
CHECK_EVERY = 100  # calls
KEPT_MICRO_BATCHES = 16  # whose activations wait for the backward pass; those of the others are computed again


class MicroBatched:
    """A loss that behaves as if it ran on the whole batch, but runs on micro-batches of up to `size` rows."""

    def __init__(self, function: Loss, size: int, workers: int, is_bf16: bool) -> None:
        self.function, self.size, self.workers, self.is_bf16 = function, size, workers, is_bf16
        self._guard = _Guard("loss")
        self._graph_sizes: set[int] = set()

    def __call__(self, *args: Any) -> Stats:
        length = max((len(x) for x in _leaves(args) if _has_rows(x)), default=0)
        size = min(self.size, max(MICRO_BATCH, math.ceil(length / self.workers)))  # so that no core is idle
        is_plain = torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")  # threads inherit neither mode
        check = functools.partial(_check, self.function, args, length, max(1, size // 2), self.is_bf16)
        if length > size and is_plain and self._guard.allows(check):
            stats, graph_sizes = _accumulate(self.function, args, length, size, self.workers)
            has_new_term = bool(self._graph_sizes) and graph_sizes != self._graph_sizes
            self._graph_sizes = graph_sizes
            if not has_new_term or self._guard.allows(check, now=True):
                return stats
        return self.function(*args)


class PiecewiseSequential(nn.Sequential):
    """`nn.Sequential`, with the same results, gradients and keys.

    To learn from a large batch, a CPU takes micro-batches that fit its cache. Beyond 512 samples, activations are
    computed again in the backward pass. Layers for which that would be wrong get the whole batch.
    """

    def __init__(self, *layers: Any) -> None:
        super().__init__(*layers)
        self._guard = _Guard("network")

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            is_large = torch.is_grad_enabled() and not torch.compiler.is_exporting() and len(input) > MICRO_BATCH
            if is_large and gpu.on_host(input) and not input.requires_grad:
                return self._in_micro_batches(input)
        for layer in self:
            input = layer(input)
        return input

    @torch.compiler.disable
    def _in_micro_batches(self, input: Tensor) -> Tensor:
        plain = super().forward

        def loss(samples: Tensor, weights: Tensor) -> Stats:
            """Each sample has another weight, so that a change of their order shows."""
            return {"loss": (plain(samples).float().movedim(0, -1).square() * weights).mean()}

        def check() -> None:
            args = input[:MICRO_BATCH], torch.arange(MICRO_BATCH)
            _check(loss, args, MICRO_BATCH, MICRO_BATCH // 4, torch.is_autocast_enabled("cpu"))
            machine.keep_freed_memory(20 << 20, 1 << 30)  # all the kept activations, but no minibatch to fragment them

        if not self._guard.allows(check):
            return plain(input)
        # Last first: autograd works backwards, and so adds up the gradients in the order of the batch.
        outputs = [
            _shrink_pooling(plain(part)) if i < KEPT_MICRO_BATCHES else checkpoint(plain, part, use_reentrant=False)
            for i, part in reversed(list(enumerate(input.split(MICRO_BATCH))))
        ]
        return torch.cat(outputs[::-1])


def _shrink_pooling(output: Tensor) -> Tensor:
    """Half of what IMPALA keeps is for max-pooling, which needs only its input's shape, and no 64-bit indices.

    Despite their underscores, these attributes are the documented way to reach one node's saved tensors.
    """
    for node in _backward_graph(output):
        if node.name() == "MaxPool2DWithIndicesBackward0" and node._saved_self[0, 0].numel() < 2**15:  # noqa: SLF001
            node._raw_saved_self.register_hooks(  # noqa: SLF001
                lambda x: (x.shape, x.stride(), x.dtype), lambda form: torch.empty_strided(*form[:2], dtype=form[2])
            )
            node._raw_saved_result1.register_hooks(Tensor.short, Tensor.long)  # noqa: SLF001
    return output


# Gradient accumulation


def _accumulate(function: Loss, args: Any, length: int, size: int, workers: int) -> tuple[Stats, set[int]]:
    """The batch's results, ready for `backward`; and the sizes of the backward graphs, which show a new term."""

    def differentiate(start: int) -> tuple[Stats, Any, int]:
        share = min(size, length - start) / length
        stats = function(*_rows(args, start, size))
        nodes = _backward_graph(*stats.values())
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        gradients = torch.autograd.grad(stats["loss"] * share, leaves, allow_unused=True)
        return {name: x.detach() * share for name, x in stats.items()}, zip(leaves, gradients, strict=True), len(nodes)

    totals: Stats = {}
    sums: dict[Tensor, Tensor | None] = {}
    graph_sizes = set()
    for stats, gradients, graph_size in _map_on_cores(differentiate, range(0, length, size), workers):
        totals = {name: totals.get(name, 0) + value for name, value in stats.items()}
        graph_sizes.add(graph_size)
        for leaf, gradient in gradients:
            total = sums.setdefault(leaf, None)
            if gradient is not None:  # added in the leaf's layout, and in order, so that a seed repeats
                sums[leaf] = (torch.zeros_like(leaf) if total is None else total).add_(gradient)
    values = _Accumulated.apply(totals, list(sums.values()), lambda: function(*args), *sums)
    return dict(zip(totals, values, strict=True)), graph_sizes


class _Accumulated(torch.autograd.Function):
    """Hands autograd the accumulated gradient of "loss". For any other derivative, it runs the whole batch."""

    @staticmethod
    def forward(ctx: Any, totals: Stats, gradients: list[Any], whole: Callable[[], Stats], *leaves: Tensor) -> Any:
        ctx.names, ctx.gradients, ctx.whole = list(totals), gradients, whole
        ctx.save_for_backward(*leaves)
        ctx.set_materialize_grads(False)
        return tuple(totals.values())

    @staticmethod
    def backward(ctx: Any, *weights: Tensor | None) -> Any:
        leaves, twice = ctx.saved_tensors, torch.is_grad_enabled()
        asked = {name: weight for name, weight in zip(ctx.names, weights, strict=True) if weight is not None}
        if list(asked) == ["loss"] and not twice:
            return None, None, None, *(None if total is None else total * asked["loss"] for total in ctx.gradients)
        with torch.enable_grad():
            stats = ctx.whole()
            total: Any = sum(stats[name] * weight for name, weight in asked.items())
            return None, None, None, *torch.autograd.grad(total, leaves, allow_unused=True, create_graph=twice)


def _backward_graph(*results: Tensor) -> list[Any]:
    nodes: list[Any] = list(dict.fromkeys(result.grad_fn for result in results if result.grad_fn))
    seen = set(nodes)
    for node in nodes:
        for following, _ in node.next_functions:
            if following and following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes


def _map_on_cores(function: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Iterable[Any]:
    """`map`, with one core for each item in place of all cores for each operator."""
    if workers == 1:
        yield from map(function, items)
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the caller adds up the results, and its idle threads would spin on the busy cores
    try:
        yield from _pool(workers).map(function, items)
    finally:
        torch.set_num_threads(threads)


@functools.cache
def _pool(workers: int) -> ThreadPoolExecutor:
    def use_one_thread() -> None:
        torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
        torch.set_num_threads(1)

    return ThreadPoolExecutor(workers, initializer=use_one_thread)


def _has_rows(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _rows(args: Any, start: int, count: int) -> Any:
    return tree_map(lambda x: x[start : start + count] if _has_rows(x) else x, args)


# Checking that micro-batches give what the whole batch gives


_LINEAR = {"add", "sub", "rsub", "neg", "mean", "sum", "stack", "clone", "detach", "to", "float"}
_READS_VALUES = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "masked_select", "nonzero"}


class _Guard:
    """Runs a check on the first call and every `CHECK_EVERY` calls, and remembers if it has ever failed."""

    __slots__ = ("_calls", "_failed", "_subject")  # which hide its counter from `State`

    def __init__(self, subject: str) -> None:
        self._subject, self._calls, self._failed = subject, -1, False

    def allows(self, check: Callable[[], None], now: bool = False) -> bool:
        self._calls += 1
        if not self._failed and (now or self._calls % CHECK_EVERY == 0):
            try:
                check()
            except Unfit as cause:
                self._failed = True
                say(f"The {self._subject} is taken whole, which on a CPU is slower and needs more memory: it {cause}.")
        return not self._failed


def _check(function: Loss, args: Any, length: int, half: int, is_bf16: bool) -> None:
    """Raise `Unfit` unless `2 * half` rows, taken whole, give the results and the gradient of their two halves.

    The real batch would not do, since it needs the very memory that micro-batches save.
    """
    if any(len(x) != length or isinstance(x, np.ndarray) for x in _leaves(args) if _has_rows(x)):
        raise Unfit("is given an array, or tensors of different lengths")
    state, tolerance = State(gpu.HOST, function, args), 3e-2 if is_bf16 else 1e-4
    if any(x.grad_fn or x._backward_hooks for x in state.tensors):  # noqa: SLF001 (torch has no public way to ask)
        raise Unfit("uses a result that was computed outside it, or has a hook on a gradient")

    def gradient(stats: Stats) -> Tensor:
        parameters = [x for x in state.tensors if x.requires_grad]
        return torch.cat([x.flatten() for x in torch.autograd.grad(stats["loss"], parameters, materialize_grads=True)])

    def differs(start: int) -> bool:
        batch = _rows(args, start, 2 * half)
        with state.trial() as before:
            generator = torch.get_rng_state()
            first = _Means(function, _rows(batch, 0, half))
            if not torch.equal(torch.get_rng_state(), generator):
                raise Unfit("draws random numbers")
            if not all(x.allclose(y, 0, 0, equal_nan=True) for x, y in zip(state.tensors, before, strict=True)):
                raise Unfit("changes a tensor in place")
            state.require_unchanged()
            halves = np.mean([first.values, _Means(function, _rows(batch, half, half)).values], axis=0)
            whole = _Means(function, batch, first.sizes).values
            expected = gradient(function(*batch))
            error = (gradient(_accumulate(function, batch, 2 * half, half, 1)[0]) - expected).norm() / expected.norm()
            values_agree = np.allclose(halves, whole, tolerance, tolerance / 10, equal_nan=True)
        return bool(error > tolerance**0.5) or not values_agree

    # Two tries, since rounding may put a sample on the other side of a threshold.
    if differs(0) and differs(length - 2 * half):
        raise Unfit("mixes the samples of a batch")


class _Means(TorchFunctionMode):
    """Collects the means over the batch that a loss takes, and allows it only to add them up and scale them.

    Comparing the loss alone would not do. A term whose weight rises from 0 is 0 at first, as is a penalty on the KL
    divergence above a target, and either would go wrong later.

    A tensor is a statistic of the batch if it has the same size as it had for half the batch, in `half_sizes`.
    Without those, this only records the `sizes`, and the `values` of all scalars.
    """

    def __init__(self, function: Loss, batch: Any, half_sizes: list[int] | None = None) -> None:
        self._half_sizes = half_sizes
        self.sizes: list[int] = []
        self.values: list[float] = []
        # Each tensor that comes from the batch, and whether it is a statistic of it or still holds samples.
        self._is_statistic = WeakIdKeyDictionary({x: False for x in _leaves(batch) if _has_rows(x)})
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), self:
            stats = function(*batch)
        if any(value.dim() for value in stats.values()):
            raise Unfit("returns something other than scalars")
        self.values += map(float, stats.values())

    def __torch_function__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **kwargs or {}), operator.__name__.strip("_")
        inputs = [x for x in _leaves((args, kwargs)) if isinstance(x, Tensor) and x in self._is_statistic]
        statistics = sum(self._is_statistic[x] for x in inputs)
        is_masked = name == "getitem" and any(x.dtype == torch.bool for x in inputs if x is not args[0])
        if is_masked or (inputs and operator.__name__ in _READS_VALUES):
            raise Unfit("branches or selects on the values of samples")
        for output in _leaves(args[0] if name == "setitem" else result):
            if inputs and isinstance(output, Tensor):
                is_reduced = bool(self._half_sizes and 0 < output.numel() == self._half_sizes[len(self.sizes)])
                self.sizes.append(output.numel())
                if statistics:
                    scales = len(inputs) == 1 and (name == "mul" or (name == "div" and inputs[0] is args[0]))
                    if statistics < len(inputs) or not (name in _LINEAR or scales):
                        raise Unfit(f"applies `{name}` to a statistic of the batch")
                elif is_reduced and not re.search("^mean$|loss|entropy", name):
                    raise Unfit(f"reduces the batch by `{name}`, where only a mean adds up")
                self._is_statistic[output] = is_reduced or statistics > 0
                if output.dim() == 0:
                    self.values.append(output.item())
        return result
