"""A mock GPU: the CUDA path on a CPU, with real numbers. Tests and the rehearsal of the GPU check use it.

The device is `cpu:0`, to which torch copies as to any other. Host memory is what NumPy shares, which torch marks
as not resizable. A graph is a recording of operators: Python does not run again and scalars stay frozen, as in a
CUDA graph. It shows nothing about kernels, streams or pinned memory.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from optree import tree_leaves, tree_map
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: PLC2701 (its documented home)

from cleanrl_utils.accelerate import Accelerator, gpu

DEVICE = torch.device("cpu", 0)
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def on_host(tensor: Tensor) -> bool:
    return not tensor.untyped_storage().resizable()


def map_tensors(function: Any, nest: Any) -> Any:
    return tree_map(lambda x: function(x) if isinstance(x, Tensor) else x, nest)


class FrozenGraph(TorchDispatchMode):
    """A mock of `torch.cuda.CUDAGraph`. Unlike a real capture, this one executes, which `State.trial` undoes."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Any] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_indexing = operator is torch.ops.aten.index.Tensor
        if any(x.dtype == torch.bool for x in tree_leaves(args[1])) if is_indexing else READS_VALUES & {*operator.tags}:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        result = operator(*args, **kwargs or {})
        if operator.namespace != "profiler" and not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            # Aliases, so that autograd, which counts references, does what it would do unobserved.
            aliases = map_tensors(Tensor.detach, (args, kwargs or {}, result))
            self.launches.append((operator, *aliases, torch.is_grad_enabled()))
        return result

    @contextlib.contextmanager
    def capturing(self, **options: Any) -> Iterator[None]:
        with torch.compiler.set_stance("force_eager"), self:  # compiled code would hide its operators
            yield

    @torch.no_grad()
    def replay(self) -> None:
        for operator, args, kwargs, places, learns in self.launches:
            with torch.set_grad_enabled(learns):  # by which oneDNN's LSTM decides what to keep
                results = operator(*args, **kwargs)
            for place, result in zip(tree_leaves(places), tree_leaves(results), strict=True):
                if isinstance(result, Tensor) and result.data_ptr() != place.data_ptr():
                    place.copy_(result)


@contextlib.contextmanager
def pretending() -> Iterator[Counter[str]]:
    """Inside, `--cuda` and `--cuda-graphs` take effect. Yields the running count of uploads, launches and waits."""
    counts = Counter[str]()
    set_up, load, radam = Accelerator.__init__, torch.optim.Optimizer.load_state_dict, sys.modules["torch.optim.radam"]

    def set_up_mock(self: Accelerator, args: Any, *advice: str, **options: str) -> None:
        set_up(self, args, *advice, **options)
        if args.cuda:
            self.device, self.is_gpu, self.graphs, self.notes = DEVICE, True, args.cuda_graphs, ["The GPU is a mock."]
            self.radam_options = {"capturable": self.graphs}

    def counted(name: str, function: Any) -> Any:
        def wrapped(*args: Any) -> Any:
            counts[name] += 1
            return function(*args)

        return wrapped

    replacements: list[tuple[Any, str, Any]] = [
        (Accelerator, "__init__", set_up_mock),
        (torch.optim.Optimizer, "load_state_dict", lambda self, state: load(self, map_tensors(Tensor.clone, state))),
        (radam, "_get_capturable_supported_devices", lambda **options: ["cpu"]),
        (radam, "_default_to_fused_or_foreach", lambda *inputs, **options: (False, True)),
        (gpu, "on_host", on_host),
        (gpu, "send", counted("uploads", gpu.send)),
        (FrozenGraph, "replay", counted("launches", FrozenGraph.replay)),
        (Tensor, "cpu", lambda tensor: tensor if on_host(tensor) else counted("waits", Tensor.clone)(tensor)),
        (Tensor, "__float__", counted("waits", Tensor.__float__)),
    ]
    cuda: dict[str, Any] = {
        "is_available": lambda: False,
        "mem_get_info": lambda device: (1e11, 1e11),
        "memory_allocated": lambda device: 0,
        "synchronize": counted("waits", lambda: None),
        "Stream": object,
        "stream": contextlib.nullcontext,
        "CUDAGraph": FrozenGraph,
        "graph": FrozenGraph.capturing,
    }
    with mock.patch.multiple(torch.cuda, **cuda), contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield counts
