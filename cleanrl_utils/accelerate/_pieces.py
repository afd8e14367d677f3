"""A loss on a CPU, taken in cache-sized pieces with one to a core, that behaves like the loss of the whole batch."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from cleanrl_utils.accelerate._probe import PROBE_SIZE, has_rows, leaves_of, require_mean_over_samples, rows
from cleanrl_utils.accelerate._trace import Unfit
from cleanrl_utils.system._console import say

Stats = dict[str, Tensor]
PROBE_EVERY = 100  # calls


class InPieces:
    """Adding up pieces is right only for a mean over samples that do not interact. A probe finds out whether the
    function is one, at first and from time to time; any other is taken whole.
    """

    def __init__(
        self, function: Callable[..., Stats], size: int, threads: int, tolerance: float, of_sequences: bool = False
    ) -> None:
        self.__wrapped__, self.size, self.threads, self.tolerance = function, size, threads, tolerance
        self.of_sequences, self.cause = of_sequences, ""
        self._calls = 0
        self._nodes = 0  # in the backward graph, at the last probe

    def __call__(self, *args: Any) -> Stats:
        lengths = {len(leaf) for leaf in tree_leaves(args) if has_rows(leaf)}
        is_plain = torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")  # threads inherit neither
        longest = max(lengths, default=0)
        size = min(self.size, max(PROBE_SIZE + 1, -(-longest // self.threads)))  # smaller, so that no core is idle
        if not self.cause and is_plain and longest > size:
            try:
                if len(lengths) > 1:
                    raise Unfit("is given tensors of different lengths")
                if any(isinstance(leaf, np.ndarray) or _is_differentiable(leaf) for leaf in tree_leaves(args)):
                    raise Unfit("is given an array, or a tensor that requires a gradient")
                return self._in_pieces(args, longest, size)
            except Unfit as cause:
                self.cause = str(cause)
                say(f"The loss is taken whole, which on a CPU is slower and needs more memory: it {cause}.")
        return self.__wrapped__(*args)

    def _probe(self, args: tuple[Any, ...], length: int) -> None:
        if not self.of_sequences:
            return require_mean_over_samples(self.__wrapped__, args, length, self.tolerance)
        require_mean_over_samples(self.__wrapped__, _excerpts(args, length), 2 * PROBE_SIZE, self.tolerance)
        # A term that looks far along a sequence shows only at full length.
        both, *each = (
            torch.stack([value.detach().float() for value in self.__wrapped__(*rows(args, *span)).values()])
            for span in ((0, 2), (0, 1), (1, 2))
        )
        if not torch.allclose((each[0] + each[1]) / 2, both, self.tolerance, self.tolerance / 10, equal_nan=True):
            raise Unfit("is not a mean over sequences that do not interact")

    def _in_pieces(self, args: tuple[Any, ...], length: int, size: int) -> Stats:
        is_probed = self._calls % PROBE_EVERY == 0
        self._calls += 1
        if is_probed:
            self._probe(args, length)

        def differentiate(start: int) -> tuple[Stats, Iterable[tuple[Tensor, Tensor | None]], int]:
            share = min(size, length - start) / length
            stats = self.__wrapped__(*rows(args, start, start + size))
            leaves, nodes = leaves_of(stats.values())
            gradients = torch.autograd.grad(stats["loss"] * share, leaves, allow_unused=True)
            shares = {name: value.detach() * share for name, value in stats.items()}
            return shares, zip(leaves, gradients, strict=True), nodes

        totals: Stats = {}
        sums: dict[Tensor, Tensor | None] = {}
        pieces = map_on_cores(differentiate, range(0, length, size), self.threads)
        for stats, gradients, nodes in pieces:  # noqa: B007
            totals = {name: totals.get(name, 0) + value for name, value in stats.items()}
            for leaf, gradient in gradients:
                total = sums.setdefault(leaf, None)
                if gradient is not None:  # added in the leaf's layout, and in order, so that a seed repeats
                    sums[leaf] = (torch.zeros_like(leaf) if total is None else total).add_(gradient)
        if nodes != self._nodes and not is_probed:  # a new term has come in
            self._probe(args, length)
        self._nodes = nodes
        values = _Summed.apply(totals, list(sums.values()), lambda: self.__wrapped__(*args), *sums)
        return dict(zip(totals, values, strict=True))


def _excerpts(args: tuple[Any, ...], length: int) -> tuple[Any, ...]:
    """Sequences are few and long, and the probe needs many rows: here each is a few steps of one of them."""
    picks = torch.arange(2 * PROBE_SIZE)

    def sample(x: Any, has_steps: bool) -> Any:
        if has_rows(x) and has_steps:
            return x[picks[:, None] % length, (picks[:, None] + torch.arange(min(4, x.shape[1]))) % x.shape[1]]
        return x[picks % length] if has_rows(x) else x

    return tuple(tree_map(functools.partial(sample, has_steps=isinstance(arg, tuple)), arg) for arg in args)


def map_on_cores(function: Callable[[Any], Any], items: Iterable[Any], workers: int | None = None) -> Iterable[Any]:
    """`map`, with an item to a core in place of all cores on each operator."""
    threads = torch.get_num_threads()
    if (workers or threads) == 1:
        yield from map(function, items)
        return
    torch.set_num_threads(1)  # the caller adds up the results, and its idle helpers would spin on the busy cores
    try:
        yield from _workers(workers or threads).map(function, items)
    finally:
        torch.set_num_threads(threads)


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


def _is_differentiable(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad


@functools.cache
def _workers(threads: int) -> ThreadPoolExecutor:
    def use_one_thread() -> None:
        torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
        torch.set_num_threads(1)

    return ThreadPoolExecutor(threads, initializer=use_one_thread)
