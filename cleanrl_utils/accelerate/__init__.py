"""The device, and the wrappers that make a function faster without changing what it computes."""

import functools
import os
import shutil
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from cleanrl_utils import contract, distributed
from cleanrl_utils.accelerate import gpu, transfer
from cleanrl_utils.errors import require
from cleanrl_utils.system import machine

F = TypeVar("F", bound=Callable[..., Any])
PIECE_SIZE = 32  # samples: few enough to stay in a CPU's cache, and enough to repay oneDNN's set-up for each call
GPU_HEADROOM = 2e9  # bytes left free for networks, activations and cuDNN


class Accelerator:
    """Resolves `--cuda`, `--precision`, `--compile` and `--cuda-graphs`. `notes` says what could not be had.

    `if_out_of_memory` is the advice that a run then ends with.
    """

    def __init__(self, args: Any, if_out_of_memory: str = "use smaller batches") -> None:
        contract.require_flags(args, "cuda", "precision", "compile", "cuda_graphs")
        cuda = args.cuda and torch.cuda.is_available()
        self.device = torch.device("cuda", distributed.local_rank()) if cuda else torch.device("cpu")
        self.is_gpu, self.if_out_of_memory = cuda, if_out_of_memory
        self.precision = args.precision or ("tf32" if cuda else "fp32")
        self.compiles = args.compile
        self.graphs = args.cuda_graphs and cuda and distributed.size() == 1
        self.adam_options: dict[str, Any] = {"fused": True, "capturable": self.graphs}
        self.radam_options: dict[str, Any] = {"capturable": self.graphs}
        self.notes = []
        if args.cuda and not cuda:
            self.notes.append(gpu.verdict())
        if args.cuda_graphs and not self.graphs:
            reason = "exchanges between ranks are not captured" if cuda else "it needs a CUDA GPU"
            self.notes.append(f"--cuda-graphs is off: {reason}.")
        if self.precision == "tf32" and not cuda:
            self.precision = "fp32"
            self.notes.append("--precision is fp32: tf32 needs a CUDA GPU.")
        if self.compiles:
            compilers = (os.environ.get("CC", "gcc"), "clang") if cuda else (os.environ.get("CXX", "g++"),)
            require(any(map(shutil.which, compilers)), f"--compile needs {compilers[0]}; install it or drop the flag")

        if cuda:
            gpu.set_up(self.device, self.precision, args.torch_deterministic)
            self._note_modes(args.torch_deterministic)
        else:
            machine.keep_freed_memory()
        # Beside a GPU the cores belong to the games, and torch's idle threads would spin on them.
        self.threads = 1 if cuda else min(torch.get_num_threads(), machine.cores())

    def _note_modes(self, deterministic: bool) -> None:
        unused = {"--cuda-graphs": not self.graphs and distributed.size() == 1, "--compile": not self.compiles}
        if faster := [flag for flag in unused if unused[flag]]:
            self.notes.append(f"For more speed, try {' and '.join(faster)}; see docs/performance.md.")
        if self.compiles and deterministic:
            self.notes.append("With --compile a seed may not repeat exactly: some compiled kernels add in any order.")

    def __str__(self) -> str:
        cuda = self.device.type == "cuda"
        device = f"cuda ({torch.cuda.get_device_name(self.device)})" if cuda else f"cpu (threads: {self.threads})"
        modes = {
            "compiled": self.compiles,
            "CUDA graphs": self.graphs,
            f"{distributed.size()} ranks": distributed.size() > 1,
        }
        return ", ".join([device, self.precision, *(mode for mode in modes if modes[mode])])

    def set_learning_rate(self, optimizer: torch.optim.Optimizer, rate: float) -> None:
        """For every group. A graph sees only a tensor change, and without one RAdam is far quicker with a number."""
        for group in optimizer.param_groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = torch.tensor(rate, device=self.device) if self.graphs else rate

    def tensor(self, array: np.ndarray | Tensor, out: Tensor | None = None) -> Tensor:
        """`array` on the device, without waiting for it; or copied into `out`, wherever that is."""
        return transfer.upload(array, self.device, out)

    def tensors(self, nest: Any) -> Any:
        """The same for all that is in nested tuples, lists and dicts, such as a replay's batch, in one upload."""
        return transfer.deliver(nest, self.device)

    def arrays(self, nest: Any) -> Any:
        """The way back: all the tensors in it as NumPy arrays, for one wait."""
        return transfer.download(nest, self.device)

    def storage(self, shape: Sequence[int], dtype: Any, beside: float = 0) -> Tensor:
        """Zeros to keep frames in: on the GPU if they fit `beside` more bytes, else in host memory."""
        return transfer.zeros(shape, dtype, self.device, beside + GPU_HEADROOM)[0]

    def select(self, tensors: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
        """The given rows of each tensor, on the device. `rows` is on the host, as any of the tensors may be."""
        on_device = self.tensor(rows.numpy())
        return [self.tensor(x.index_select(0, rows if transfer.on_host(x) else on_device)) for x in tensors]

    def release_cores(self) -> None:
        """Hand the cores to the games, after torch has worked on them."""
        if self.device == transfer.HOST:
            machine.rest_idle_threads()

    def forward(self, function: F) -> F:
        """Wrap a forward pass (a policy or a loss) in `--precision` and `--compile`."""
        if self.precision == "bf16":
            function = _in_bf16(function, self.device.type)
        return cast(F, torch.compile(function, dynamic=False)) if self.compiles else function

    def in_pieces(self, function: F, size: int = PIECE_SIZE, steps: int = 0) -> F:
        """Wrap a loss of large batches, which a CPU then takes up to `size` samples at a time on each core.

        `function` returns named numbers, "loss" among them. The results and their gradients are those of the
        whole batch, up to rounding. With `steps`, each row is a sequence of that many samples, and is never cut.
        """
        if self.device != transfer.HOST:
            return function
        from cleanrl_utils.accelerate._pieces import InPieces

        threads = 1 if self.compiles else self.threads  # compiled code brings its own
        tolerance = 3e-2 if self.precision == "bf16" else 1e-4
        rows = max(1, size // steps) if steps else max(size, PIECE_SIZE)
        return cast(F, InPieces(function, rows, PIECE_SIZE, threads, tolerance))

    def capture(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function of tensors in `--cuda-graphs`. Arrays among its arguments reach it in one upload."""
        if self.graphs:
            from cleanrl_utils.accelerate.cuda_graphs import Graphed

            return Graphed(function, self.device)

        @functools.wraps(function)
        def on_device(*inputs: Any, **options: Any) -> Any:
            return function(*self.tensors(inputs), **options)

        return on_device


def _in_bf16(function: F, device_type: str) -> F:
    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, torch.bfloat16, cache_enabled=False):  # a CUDA graph cannot use the cache
            return function(*args, **kwargs)

    return cast(F, wrapped)
