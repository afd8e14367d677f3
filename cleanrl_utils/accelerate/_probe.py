"""Finding out whether a loss is a mean over samples that do not interact, and has no other effect."""

import random
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from cleanrl_utils.accelerate import _trace
from cleanrl_utils.accelerate._trace import Unfit
from cleanrl_utils.accelerate._watch import Watch

PROBE_SIZE, PROBE_CUT = 31, 17  # a prime, so that a dimension of samples is told from the network's own
LINEAR = {"add", "add_", "sub", "sub_", "rsub", "neg", "mean", "sum", "stack", "clone", "detach", "_to_copy"}
LINEAR |= {"view", "squeeze", "unsqueeze", "select", "alias"}
SCALING = {"mul", "mul_", "div", "div_"}


def require_mean_over_samples(
    function: Callable[..., Any], args: tuple[Any, ...], length: int, tolerance: float
) -> None:
    """Compare each term on a few samples with the same term on their two parts. Rounding gets a second chance."""
    for start in (0, length - PROBE_SIZE):
        cut, stop = start + PROBE_CUT, start + PROBE_SIZE
        whole = _observe(function, rows(args, start, stop), None)
        first, second = (_observe(function, rows(args, *span), whole) for span in ((start, cut), (cut, stop)))
        share = PROBE_CUT / PROBE_SIZE
        wrong = [
            whole.lines[step]
            for step, term in whole.terms.items()
            if not term.shape == first.terms[step].shape == second.terms[step].shape
            or not torch.allclose(
                share * first.terms[step] + (1 - share) * second.terms[step],
                term,
                rtol=tolerance,
                atol=tolerance / 10,
                equal_nan=True,
            )
        ]
        if not wrong:
            return
    raise Unfit(f"is not a mean over samples that do not interact{wrong[0]}")


def _observe(function: Callable[..., Any], args: tuple[Any, ...], whole: "_Probe | None") -> "_Probe":
    """Call the function in such a way that it leaves no trace."""
    watch, probe = Watch(function, *args), _Probe(args, whole)
    states, drawn = (random.getstate(), np.random.get_state()), _trace.host_random_state(watch.generators)
    try:
        with probe.observing():
            stats = function(*args)
        _require_means(stats)
        del stats
        if change := watch.change():
            raise Unfit(f"writes to {change}")
        if any(storage() for storage in probe.storages):
            raise Unfit("keeps a tensor from one call to the next")
        if _trace.host_random_state(watch.generators) != drawn:
            raise Unfit("draws random numbers")
        if whole and probe.operators != whole.operators:
            raise Unfit("runs other operators on another number of samples")
    except Exception as error:
        watch.undo()
        random.setstate(states[0])
        np.random.set_state(states[1])
        raise Unfit(probe.cause or _describe(error)) from None
    return probe


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, Unfit) else f"fails on a part of the batch ({type(error).__name__})"


def _require_means(stats: Any) -> None:
    is_fit = isinstance(stats, dict) and all(isinstance(value, Tensor) and not value.dim() for value in stats.values())
    if not is_fit or "loss" not in stats or not stats["loss"].requires_grad:
        raise Unfit('returns something other than single numbers by name, with a "loss" among them')
    if any(leaf._backward_hooks for leaf in leaves_of(stats.values())[0]):
        raise Unfit("has a hook on a gradient")


class _Probe(_trace.Observer):
    """Follows the samples through a call. A *term* is a value in which they have just been pooled, as by `mean`.

    It stops the call before an operator that would draw or write.
    """

    def __init__(self, args: tuple[Any, ...], whole: "_Probe | None") -> None:
        super().__init__()
        self.whole = whole
        self.operators: list[Any] = []
        self.terms: dict[int, Tensor] = {}
        self.lines: dict[int, str] = {}
        self.storages: list[weakref.ref[Any]] = []
        self.cause = ""
        self._made: set[int] = set()
        self._from_samples = {_trace.memory(leaf) for leaf in tree_leaves(args) if has_rows(leaf)}

    def _stop(self, cause: str) -> None:
        self.cause = cause + _trace.user_line()
        raise Unfit(self.cause)

    def see(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__
        inputs = [value for value in _trace.flat([*args, *kwargs.values()]) if isinstance(value, Tensor)]
        changed = _trace.written(operator, args, kwargs)
        if torch.Tag.nondeterministic_seeded in operator.tags:
            self._stop("draws random numbers")
        if "batch_norm" in name and any(value is True for value in args):
            self._stop("normalises over the batch")
        if any(_trace.memory(tensor) not in self._made for tensor in changed):
            self._stop("changes a tensor in place")
        bases = [tensor if tensor._base is None else tensor._base for tensor in inputs]
        if any(base.grad_fn and _trace.memory(base) not in self._made for base in bases):
            self._stop("uses a result that was computed outside it")
        carriers = [tensor for tensor in inputs if _trace.memory(tensor) in self._from_samples]
        if carriers and _trace.reads_values(operator, args):
            self._stop("branches or selects on the samples' values")
        pooled = [] if self.whole else [tensor for tensor in carriers if _is_pooled(tensor)]
        scales = name in SCALING and len(carriers) == 1 and (name.startswith("mul") or carriers[0] is args[0])
        if pooled and (len(pooled) < len(carriers) or not (name in LINEAR or scales)):
            self._stop("computes with a statistic of the batch")

        result, step = super().see(operator, args, kwargs), len(self.operators)
        self.operators.append(operator)
        given = set() if name == "lift_fresh" else set(map(_trace.memory, inputs))
        outputs = [value for value in _trace.flat(result) if isinstance(value, Tensor) and value.numel()]
        for tensor in outputs:
            if (address := _trace.memory(tensor)) not in given:
                self._made.add(address)
                self._from_samples.discard(address)
                self.storages.append(weakref.ref(tensor.untyped_storage()))
            if carriers:
                self._from_samples.add(address)
        if step in self.whole.terms if self.whole else carriers and not pooled and outputs and _is_pooled(outputs[0]):
            if not re.search("^mean$|loss|entropy", name):  # a count or a maximum may agree with its mean, for now
                self._stop(f"takes a {name.lstrip('_')} over samples, where only a mean adds up")
            self.terms[step], self.lines[step] = outputs[0].to(torch.float64, copy=True), _trace.user_line()
        return result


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


def leaves_of(results: Iterable[Tensor]) -> tuple[list[Tensor], int]:
    """The tensors whose gradients a backward pass from `results` would fill, and the number of nodes on the way."""
    nodes = nodes_of(results)
    return [node.variable for node in nodes if hasattr(node, "variable")], len(nodes)


def has_rows(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 0


def rows(args: tuple[Any, ...], start: int, stop: int) -> tuple[Any, ...]:
    return tree_map(lambda leaf: leaf[start:stop] if has_rows(leaf) else leaf, args)


def _is_pooled(tensor: Tensor) -> bool:
    return all(size % PROBE_SIZE for size in tensor.shape)
