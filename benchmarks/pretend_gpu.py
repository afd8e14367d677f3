"""The CUDA path on a CPU, with real numbers. Tests and the rehearsal of the GPU check use it.

The device is `cpu:0`, to which torch copies as to any other. Host memory is what NumPy shares, which torch marks
as not resizable. A graph is a recording of operators: Python does not run again and scalars stay frozen, as in a
CUDA graph. It shows nothing about kernels, streams or pinned memory.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from cleanrl_utils.accelerate import Accelerator, _trace, transfer

DEVICE = torch.device("cpu", 0)


def on_host(tensor: Tensor) -> bool:
    return not tensor.untyped_storage().resizable()


class FrozenGraph(_trace.Trace):
    counts: Counter[str]

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[tuple[Any, Sequence[Any], dict[str, Any], list[Any], bool]] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if _trace.reads_values(operator, args):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self._overwritten += [(tensor, tensor.clone()) for tensor in _trace.written(operator, args, kwargs)]
        result = operator(*args, **kwargs)
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            # Aliases, so that autograd, which counts references, does what it would do unobserved.
            args, kwargs, made = torch.utils._pytree.tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))
            self.launches.append((operator, args, kwargs, _trace.leaves(made), torch.is_grad_enabled()))
        return result

    @contextlib.contextmanager
    def capturing(self, **options: Any) -> Iterator[None]:
        """A real capture executes nothing, so what this one executes is undone."""
        try:
            with torch.random.fork_rng(devices=[]), self.recording():
                yield
        finally:
            while self._overwritten:
                tensor, values = self._overwritten.pop()
                tensor.data.copy_(values)

    @torch.no_grad()
    def replay(self) -> None:
        self.counts["launches"] += 1
        for operator, args, kwargs, places, learns in self.launches:
            with torch.set_grad_enabled(learns):  # by which oneDNN's LSTM decides what to keep
                results = operator(*args, **kwargs)
            for place, result in zip(places, _trace.leaves(results), strict=True):
                if isinstance(result, Tensor) and _trace.memory(result) != _trace.memory(place):
                    place.copy_(result)


@contextlib.contextmanager
def pretending() -> Iterator[Counter[str]]:
    """Inside, `--cuda` and `--cuda-graphs` take effect. Gives the running count of uploads, launches and waits."""
    counts = FrozenGraph.counts = Counter[str]()
    set_up, ship, to_float = Accelerator.__init__, transfer._ship, Tensor.__float__
    load, radam = torch.optim.Optimizer.load_state_dict, sys.modules["torch.optim.radam"]

    def set_up_pretended(self: Accelerator, args: Any, *advice: str, **options: str) -> None:
        set_up(self, args, *advice, **options)
        if args.cuda:
            self.device, self.graphs, self.notes = DEVICE, args.cuda_graphs, ["The GPU is pretended."]
            self.is_gpu, self.radam_options = True, {"capturable": self.graphs}

    def load_on_device(optimizer: torch.optim.Optimizer, state: Any) -> None:
        load(optimizer, torch.utils._pytree.tree_map_only(Tensor, Tensor.clone, state))

    def counted(name: str, function: Any) -> Any:
        def wrapped(*args: Any) -> Any:
            counts[name] += 1
            return function(*args)

        return wrapped

    def to_host(tensor: Tensor) -> Tensor:
        return tensor if on_host(tensor) else counted("waits", Tensor.clone)(tensor)

    replacements: list[tuple[Any, str, Any]] = [
        (Accelerator, "__init__", set_up_pretended),
        (torch.optim.Optimizer, "load_state_dict", load_on_device),
        (radam, "_get_capturable_supported_devices", lambda **options: ["cpu"]),
        (radam, "_default_to_fused_or_foreach", lambda *inputs, **options: (False, True)),
        (transfer, "on_host", on_host),
        (transfer, "_ship", counted("uploads", ship)),
        (Tensor, "cpu", to_host),
        (Tensor, "__float__", counted("waits", to_float)),
        (torch.cuda, "is_available", lambda: False),
        (torch.cuda, "mem_get_info", mock.Mock(return_value=(10**11, 10**11))),
        (torch.cuda, "memory_allocated", mock.Mock(return_value=0)),
        (torch.cuda, "memory_reserved", mock.Mock(return_value=0)),
        (torch.cuda, "synchronize", counted("waits", lambda: None)),
        (torch.cuda, "Stream", object),
        (torch.cuda, "stream", contextlib.nullcontext),
        (torch.cuda, "CUDAGraph", FrozenGraph),
        (torch.cuda, "graph", FrozenGraph.capturing),
    ]
    with contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield counts
