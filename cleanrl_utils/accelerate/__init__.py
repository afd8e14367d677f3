"""The device, and the wrappers that make a function faster without changing what it computes.

    gpu.py          sets up a GPU, and moves data to it and back
    piecewise.py    micro-batches, which keep a CPU's work in its cache
    cuda_graphs.py  replays a function as one launch
    recurrence.py   cuDNN's LSTM in place of a loop over steps

The last three are shortcuts that do not suit every edit of a script. Each tries itself against the plain code inside
`state.State.trial`, which undoes the attempt, and falls back to the plain code with a message if the two differ.
"""

import functools
import itertools
import os
import shutil
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from cleanrl_utils import contract, distributed
from cleanrl_utils import seeding as seeding
from cleanrl_utils.accelerate import gpu
from cleanrl_utils.errors import require
from cleanrl_utils.system import machine
from cleanrl_utils.system.console import first_line as first_line

F = TypeVar("F", bound=Callable[..., Any])
MICRO_BATCH = 32  # samples: few enough to stay in a CPU's cache, and enough to repay oneDNN's set-up for each call


class Accelerator:
    """Resolves `--cuda`, `--precision`, `--compile` and `--cuda-graphs`.

    `notes` tells the user what could not be had. `if_out_of_memory` is the advice that a run then ends with.
    """

    def __init__(self, args: Any, if_out_of_memory: str = "use smaller batches") -> None:
        contract.require_flags(args, "cuda", "precision", "compile", "cuda_graphs")
        cuda = args.cuda and torch.cuda.is_available()
        self.is_gpu = cuda
        self.if_out_of_memory = if_out_of_memory
        self.precision = args.precision or ("tf32" if cuda else "fp32")
        self.compiles = args.compile
        self.graphs = args.cuda_graphs and cuda and distributed.size() == 1
        self.adam_options: dict[str, Any] = {"fused": True, "capturable": self.graphs}
        self.radam_options: dict[str, Any] = {"capturable": self.graphs}
        self.notes = []
        if args.compile:
            compilers = (os.environ.get("CC", "gcc"), "clang") if cuda else (os.environ.get("CXX", "g++"),)
            require(any(map(shutil.which, compilers)), f"--compile needs {compilers[0]}; install it or drop the flag")
        if args.cuda_graphs and not self.graphs:
            self.notes.append("--cuda-graphs is off: it needs a CUDA GPU, and does not work under torchrun.")

        if cuda:
            self.device = torch.device("cuda", distributed.local_rank())
            self.threads = 1  # the cores belong to the environments, and torch's idle threads would spin on them
            gpu.set_up(self.device, self.precision, args.torch_deterministic)
            if not args.compile and not args.cuda_graphs:
                self.notes.append("For more speed, try --cuda-graphs and --compile; see docs/gpu.md.")
            if args.compile and args.torch_deterministic:
                self.notes.append("With --compile a seed may not repeat exactly: some kernels add in any order.")
        else:
            self.device = gpu.HOST
            self.threads = min(torch.get_num_threads(), machine.cores())
            machine.keep_freed_memory()
            if args.cuda:
                self.notes.append(gpu.verdict())
            if self.precision == "tf32":
                self.precision = "fp32"
                self.notes.append("--precision is fp32: tf32 needs a CUDA GPU.")

    def __str__(self) -> str:
        cuda = self.device.type == "cuda"
        device = f"cuda ({torch.cuda.get_device_name(self.device)})" if cuda else f"cpu (threads: {self.threads})"
        ranks = distributed.size()
        modes = {"compiled": self.compiles, "CUDA graphs": self.graphs, f"{ranks} ranks": ranks > 1}
        return ", ".join([device, self.precision, *filter(modes.get, modes)])

    def set_learning_rate(self, optimizer: torch.optim.Optimizer, rate: float) -> None:
        """Set it in every group. A CUDA graph needs a tensor; without one, RAdam is far faster with a number."""
        for group in optimizer.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = torch.tensor(rate, device=self.device) if self.graphs else rate

    def tensor(self, array: np.ndarray | Tensor, out: Tensor | None = None) -> Tensor:
        """`array` on the device, without waiting for it; or copied into `out`, wherever that is."""
        return gpu.upload(array, self.device, out)

    def tensors(self, nest: Any) -> Any:
        """The same for all that is in nested tuples, lists and dicts, such as a replay batch, in one upload."""
        return gpu.upload_all(nest, self.device)

    def arrays(self, nest: Any) -> Any:
        """The way back: all the tensors in `nest` as NumPy arrays, for one wait."""
        return gpu.download_all(nest, self.device)

    def storage(self, shape: Sequence[int], dtype: Any, beside: float = 0) -> Tensor:
        """Allocate a zeroed frame buffer on the GPU, or in host memory if less than `beside` bytes would be left."""
        return gpu.frame_buffer(shape, dtype, self.device, beside)

    def select(self, tensors: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
        """The given rows of each tensor, on the device. `rows` is on the host, as any of the tensors may be."""
        on_device = self.tensor(rows.numpy())
        return [self.tensor(x.index_select(0, rows if gpu.on_host(x) else on_device)) for x in tensors]

    def release_cores(self) -> None:
        """Stop torch's idle threads from spinning, so that the environments get the cores."""
        if not self.is_gpu:
            machine.rest_idle_threads()

    def forward(self, function: F) -> F:
        """Wrap a forward pass (a policy or a loss) in `--precision` and `--compile`."""
        function = self.autocast(function)
        return cast(F, torch.compile(function, dynamic=False)) if self.compiles else function

    def autocast(self, function: F) -> F:
        """Wrap a forward pass in `--precision` alone: inside `update`, or where compiling would not repay its time."""
        return _in_bf16(function, self.device.type) if self.precision == "bf16" else function

    def policy(self, function: F) -> F:
        """Wrap a small network's acting, without gradients. A CPU does not compile it: the call would cost more."""
        return cast(F, torch.no_grad()(self.forward(function) if self.is_gpu else self.autocast(function)))

    def update(self, function: F) -> F:
        """Wrap a whole gradient step in `--compile`: its loss, and the calls of `optimizers` that follow."""
        if not self.compiles:
            return function
        torch._dynamo.config.trace_autograd_ops = True  # noqa: SLF001 (its documented place)
        # On a GPU, torch 2.11 crashes when it reorders the loops of multi-tensor operators.
        compiled = torch.compile(function, dynamic=False, options={"loop_ordering_after_fusion": False})
        # The first step is not compiled, since it makes the optimiser's state.
        versions: Any = itertools.chain([function], itertools.repeat(compiled))

        @functools.wraps(function)
        def step(*inputs: Any) -> Any:
            return next(versions)(*inputs)

        return cast(F, step)

    def in_pieces(self, function: F, size: int = MICRO_BATCH, steps: int = 0) -> F:
        """Wrap a loss of large batches, which a CPU then takes in micro-batches of up to `size` samples, one per core.

        `function` returns a dict of scalars, "loss" among them. The results and their gradients are those of the
        whole batch, up to rounding. With `steps`, each row is a sequence of that many samples, and is never cut.
        """
        if self.is_gpu:
            return function
        from cleanrl_utils.accelerate.piecewise import MicroBatched

        rows = max(1, size // steps) if steps else max(size, MICRO_BATCH)
        workers = 1 if self.compiles else self.threads  # compiled code brings its own threads
        return cast(F, MicroBatched(function, rows, workers, self.precision == "bf16"))

    def capture(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function of tensors in `--cuda-graphs`. Arrays among its arguments reach it in one upload."""
        if self.graphs:
            from cleanrl_utils.accelerate.cuda_graphs import Graphed

            return Graphed(function, self.device)

        @functools.wraps(function)
        def on_device(*inputs: Any, **options: Any) -> Any:
            return function(*self.tensors(inputs), **options)

        return on_device


def _in_bf16(function: Any, device_type: str) -> Any:
    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, torch.bfloat16, cache_enabled=False):  # a CUDA graph cannot use the cache
            return function(*args, **kwargs)

    return wrapped
