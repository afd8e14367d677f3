"""A loss on a CPU, taken in cache-sized pieces with one to a core, that behaves like the loss of the whole batch."""

import functools
import math
import random
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from optree import tree_map
from torch import Tensor

from cleanrl_utils.accelerate import _trace
from cleanrl_utils.accelerate._trace import Step, Trace, Unfit, Watch
from cleanrl_utils.system.console import say

Stats = dict[str, Tensor]
PROBE_EVERY = 100  # calls
LINEAR = {"add", "sub", "rsub", "neg", "mean", "sum", "stack", "clone", "detach", "to_copy"}
LINEAR |= {"view", "squeeze", "unsqueeze", "select", "alias"}


class InPieces:
    """Adding up pieces is right only for a mean over samples that do not interact. A probe finds out whether the
    function is one, at first and from time to time; any other is taken whole.

    A piece has `size` rows; or down to `least`, so that no core is idle.
    """

    def __init__(self, function: Callable[..., Stats], size: int, least: int, threads: int, tolerance: float) -> None:
        self.function, self.size, self.least, self.threads, self.tolerance = function, size, least, threads, tolerance
        self.cause = ""
        self._calls = 0
        self._nodes = 0  # in the last call's backward graph

    def __call__(self, *args: Any) -> Stats:
        leaves = _trace.leaves(args)
        lengths = {len(leaf) for leaf in leaves if has_rows(leaf)}
        is_plain = torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")  # threads inherit neither
        longest = max(lengths, default=0)
        size = min(self.size, max(self.least, -(-longest // self.threads)))
        if not self.cause and is_plain and longest > size:
            try:
                if len(lengths) > 1:
                    raise Unfit("is given tensors of different lengths")
                if any(isinstance(leaf, np.ndarray) or getattr(leaf, "requires_grad", False) for leaf in leaves):
                    raise Unfit("is given an array, or a tensor that requires a gradient")
                return self._in_pieces(args, longest, size)
            except Unfit as cause:
                self.cause = str(cause)
                say(f"The loss is taken whole, which on a CPU is slower and needs more memory: it {cause}.")
        return self.function(*args)

    def _in_pieces(self, args: tuple[Any, ...], length: int, size: int) -> Stats:
        def probe() -> None:
            require_mean_over_samples(self.function, args, length, max(2, size // 2), self.tolerance)

        def differentiate(start: int) -> tuple[Stats, Iterable[tuple[Tensor, Tensor | None]], int]:
            share = min(size, length - start) / length
            stats = self.function(*rows(args, slice(start, start + size)))
            nodes = nodes_of(stats.values())
            leaves = [node.variable for node in nodes if hasattr(node, "variable")]
            gradients = torch.autograd.grad(stats["loss"] * share, leaves, allow_unused=True)
            shares = {name: value.detach() * share for name, value in stats.items()}
            return shares, zip(leaves, gradients, strict=True), len(nodes)

        if self._calls % PROBE_EVERY == 0:
            probe()
        totals: Stats = {}
        sums: dict[Tensor, Tensor | None] = {}
        for stats, gradients, nodes in _map_on_cores(differentiate, range(0, length, size), self.threads):  # noqa: B007
            totals = {name: totals.get(name, 0) + value for name, value in stats.items()}
            for leaf, gradient in gradients:
                total = sums.setdefault(leaf, None)
                if gradient is not None:  # added in the leaf's layout, and in order, so that a seed repeats
                    sums[leaf] = (torch.zeros_like(leaf) if total is None else total).add_(gradient)
        if self._calls and nodes != self._nodes:  # a new term has come in
            probe()
        self._calls, self._nodes = self._calls + 1, nodes
        values = _Summed.apply(totals, list(sums.values()), lambda: self.function(*args), *sums)
        return dict(zip(totals, values, strict=True))


class _Summed(torch.autograd.Function):
    """Hands autograd the pieces' summed gradient of "loss". For any other derivative, it runs the whole batch."""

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


def nodes_of(results: Iterable[Tensor]) -> list[Any]:
    """The graph of a backward pass from `results`."""
    nodes: list[Any] = list(dict.fromkeys(result.grad_fn for result in results if result.grad_fn))
    seen = set(nodes)
    for node in nodes:
        for following, _ in node.next_functions:
            if following and following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes


def _map_on_cores(function: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Iterable[Any]:
    """`map`, with an item to a core in place of all cores on each operator."""
    if workers == 1:
        yield from map(function, items)
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the caller adds up the results, and its idle helpers would spin on the busy cores
    try:
        yield from _workers(workers).map(function, items)
    finally:
        torch.set_num_threads(threads)


@functools.cache
def _workers(threads: int) -> ThreadPoolExecutor:
    def use_one_thread() -> None:
        torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
        torch.set_num_threads(1)

    return ThreadPoolExecutor(threads, initializer=use_one_thread)


def has_rows(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 0


def rows(args: Any, chosen: slice | Tensor) -> Any:
    return tree_map(lambda leaf: leaf[chosen] if has_rows(leaf) else leaf, args)


def require_mean_over_samples(
    function: Callable[..., Any], args: Any, length: int, half: int, tolerance: float
) -> None:
    """Try the function on `half` rows, on as many others, and on both together. It leaves no trace."""

    def compare(picks: Tensor) -> None:
        both, first, second = (_Probe(function, rows(args, part)) for part in (picks, *picks.chunk(2)))
        if not both.operators == first.operators == second.operators:
            raise Unfit("runs other operators on another number of samples")
        _require_linear_in_means(both.steps, first.steps)
        for step, value in both.values.items():
            mean = (first.values[step] + second.values[step]) / 2
            if not (math.isclose(mean, value, rel_tol=tolerance, abs_tol=tolerance / 10) or math.isnan(mean + value)):
                raise Unfit(f"is not a mean over samples that do not interact{both.steps[step].line}")

    try:
        compare(torch.arange(2 * half) % length)
    except Unfit:  # rounding may have put a sample on the other side of a threshold
        compare(torch.arange(-2 * half, 0) % length)


def _require_linear_in_means(both: list[Step], part: list[Step]) -> None:
    """A step pools the samples if its input grows with their number and its result does not.

    Values alone would not do: a count, a maximum or a hinge may agree with its mean for now.
    """
    pooled = set()
    for number, (step, twin) in enumerate(zip(both, part, strict=True)):
        name = step.operator.overloadpacket.__name__.strip("_")
        uses, has_samples = [origin in pooled for origin in step.origins], step.shapes != twin.shapes
        if has_samples and step.reads_values:
            raise Unfit(f"branches or selects on the samples' values{step.line}")
        if any(uses):
            scales = sum(uses) == 1 and (name == "mul" or (name == "div" and uses[0]))
            if has_samples or not (name in LINEAR or scales):
                raise Unfit(f"computes with a statistic of the batch{step.line}")
            pooled.add(number)
        elif has_samples and step.results[:1] == twin.results[:1]:
            if not re.search("^mean$|loss|entropy", name):
                raise Unfit(f"takes a {name} over samples, where only a mean adds up{step.line}")
            pooled.add(number)


class _Probe(Trace):
    """One call. It is stopped before an operator that would draw or write, and what Python changed is undone."""

    def __init__(self, function: Callable[..., Any], args: Any) -> None:
        super().__init__()
        self.values: dict[int, float] = {}  # of the steps that give one number
        watch = Watch(function, *args)
        states, drawn = (random.getstate(), np.random.get_state()), watch.random_state()
        try:
            with torch.no_grad(), self.recording():
                stats = function(*args)
            if change := watch.change():
                raise Unfit(f"writes to {change}")
            if watch.random_state() != drawn:
                raise Unfit("draws random numbers")
            if "loss" not in stats or any(value.dim() for value in stats.values()):
                raise Unfit('returns something other than single numbers by name, with a "loss" among them')
            if any(tensor.grad_fn or tensor._backward_hooks for tensor in self.outer.values() if tensor._base is None):
                raise Unfit("uses a result that was computed outside it, or has a hook on a gradient")
        except Exception as error:
            watch.undo()
            random.setstate(states[0])
            np.random.set_state(states[1])
            raise (
                error if isinstance(error, Unfit) else Unfit(f"fails on a part of the batch ({error!r:.80})")
            ) from None
        self.operators = [step.operator for step in self.steps]

    def run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise Unfit(f"draws random numbers{_trace.user_line()}")
        if "batch_norm" in operator.__name__ and any(value is True for value in args):
            raise Unfit(f"normalises over the batch{_trace.user_line()}")
        if any(_trace.memory(tensor) not in self.made for tensor in _trace.written(operator, args, kwargs)):
            raise Unfit(f"changes a tensor in place{_trace.user_line()}")
        result = operator(*args, **kwargs)
        for tensor in _trace.tensors_in(result)[:1]:
            if not tensor.dim():
                self.values[len(self.steps)] = tensor.item()
        return result
