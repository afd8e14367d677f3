"""The device, and the wrappers that make a function faster without changing what it computes."""

import ctypes
import functools
import os
import platform
import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import distributed
from cleanrl_utils.accelerate.cuda_graphs import Graphed
from cleanrl_utils.errors import require
from cleanrl_utils.system import machine

F = TypeVar("F", bound=Callable[..., Any])
Stats = dict[str, Tensor]
PIECE_SIZE = 32  # samples: few enough to stay in a CPU's cache, and enough to repay oneDNN's set-up for each call
GPU_HEADROOM = 2e9  # bytes left free for networks, activations and cuDNN


def upload(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """`array` on `device`, without waiting for the device. On the CPU the result shares its memory."""
    tensor = torch.from_numpy(np.ascontiguousarray(array)) if isinstance(array, np.ndarray) else array
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()  # torch reuses pinned blocks, each once its copy has finished
    return tensor.to(device, non_blocking=device.type == "cuda")


class Accelerator:
    """Resolves `--cuda`, `--precision`, `--compile` and `--cuda-graphs`. `notes` says what could not be had."""

    def __init__(self, args: Any) -> None:
        cuda = args.cuda and torch.cuda.is_available()
        self.device = torch.device("cuda", distributed.local_rank()) if cuda else torch.device("cpu")
        self.precision = args.precision or ("tf32" if cuda else "fp32")
        self.compiles = args.compile
        self.graphs = args.cuda_graphs and cuda and distributed.size() == 1
        self.adam_options: dict[str, Any] = {"fused": True, "capturable": self.graphs}
        self.notes = []
        if args.cuda and not cuda:
            self.notes.append("No CUDA GPU was found, so this run uses the CPU.")
        if args.cuda_graphs and not self.graphs:
            reason = "exchanges between ranks are not captured" if cuda else "it needs a CUDA GPU"
            self.notes.append(f"--cuda-graphs is off: {reason}.")
        if self.precision == "tf32" and not cuda:
            self.precision = "fp32"
            self.notes.append("--precision is fp32: tf32 needs a CUDA GPU.")
        if self.compiles:
            compilers = (os.environ.get("CC", "gcc"), "clang") if cuda else (os.environ.get("CXX", "g++"),)
            require(any(map(shutil.which, compilers)), f"--compile needs {compilers[0]}; install it or drop the flag")

        torch.set_num_threads(min(torch.get_num_threads(), machine.cores()))
        self.threads = torch.get_num_threads()
        self._workers: ThreadPoolExecutor | None = None
        if cuda:
            self._set_up_cuda(args.torch_deterministic)
        else:
            _tune_allocation()

    def _set_up_cuda(self, deterministic: bool) -> None:
        gpus = torch.cuda.device_count()
        require(distributed.local_size() <= gpus, f"more ranks than the {gpus} GPUs here; lower --nproc-per-node")
        torch.cuda.set_device(self.device)
        require(
            self.precision != "bf16" or torch.cuda.is_bf16_supported(including_emulation=False),
            "--precision bf16 needs an Ampere GPU or later; use fp32",
        )
        torch.backends.cudnn.deterministic = deterministic
        torch.backends.cudnn.benchmark = not deterministic
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = self.precision == "tf32"

    def __str__(self) -> str:
        cuda = self.device.type == "cuda"
        parts = [f"cuda ({torch.cuda.get_device_name(self.device)})" if cuda else f"cpu (threads: {self.threads})"]
        parts += [self.precision] + ["compiled"] * self.compiles + ["CUDA graphs"] * self.graphs
        return ", ".join(parts + [f"{distributed.size()} ranks"] * (distributed.size() > 1))

    def storage_device(self, size: float, beside: float = 0) -> torch.device:
        """Where to keep `size` bytes of frames: on the GPU if they fit `beside` more bytes, else in host memory."""
        if self.device.type == "cuda" and size + beside + GPU_HEADROOM > torch.cuda.mem_get_info(self.device)[0]:
            self.notes.append(f"{size / 1e9:.1f} GB of frames do not fit on the GPU, so they stay in host memory.")
            return torch.device("cpu")
        return self.device

    def tensor(self, array: np.ndarray | Tensor) -> Tensor:
        return upload(array, self.device)

    def release_cores(self) -> None:
        """Hand the cores to the games. After work on a CPU, torch's idle threads would spin on them for a while."""
        if self.device.type == "cpu" and (pause := _openmp_pause()):
            pause(1)  # omp_pause_soft

    def select(self, tensors: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
        """The given rows of each tensor, on the device. `rows` is on the host, as any of the tensors may be."""
        on_device = self.tensor(rows)
        return [self.tensor(tensor.index_select(0, rows if tensor.is_cpu else on_device)) for tensor in tensors]

    def forward(self, function: F) -> F:
        """Wrap a forward pass (a policy or a loss) in `--precision` and `--compile`."""
        if self.precision == "bf16":
            function = _in_bf16(function, self.device.type)
        return cast(F, torch.compile(function, dynamic=False)) if self.compiles else function

    def capture(self, function: F) -> F:
        """Wrap a function from tensors to tensors in `--cuda-graphs`. See `Graphed` for its rules."""
        return cast(F, Graphed(function)) if self.graphs else function

    def backward(self, loss_function: Callable[..., Stats], model: nn.Module, batch: Sequence[Tensor]) -> Stats:
        """Set `model`'s gradients to those of `loss_function(*batch)["loss"]`, and return the function's results.

        Each result must be a mean over samples. A CPU takes the batch in cache-sized pieces, one per core, and
        adds them up in order. The gradient is the same as long as samples do not interact, so normalise
        advantages first; a model with batch norm is taken whole.
        """
        model.zero_grad()
        mixes_samples = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())
        if self.device.type != "cpu" or len(batch[0]) <= PIECE_SIZE or mixes_samples:
            stats = loss_function(*batch)
            stats["loss"].backward()
            return {name: value.detach() for name, value in stats.items()}

        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

        def differentiate(piece: Sequence[Tensor]) -> tuple[Stats, Sequence[Tensor | None]]:
            share, stats = len(piece[0]) / len(batch[0]), loss_function(*piece)
            gradients = torch.autograd.grad(stats["loss"] * share, parameters, allow_unused=True)
            return {name: value.detach() * share for name, value in stats.items()}, gradients

        # Compiled code brings its own threads, and dropout on several threads would draw in no fixed order.
        draws = any(isinstance(module, nn.modules.dropout._DropoutNd) for module in model.modules())
        mapper: Any = map if self.compiles or draws or self.threads == 1 else self._map_on_cores
        totals: Stats = {}
        for stats, gradients in mapper(differentiate, zip(*(t.split(PIECE_SIZE) for t in batch), strict=True)):
            totals = {name: totals.get(name, 0) + value for name, value in stats.items()}
            for parameter, gradient in zip(parameters, gradients, strict=True):
                if gradient is not None:
                    if parameter.grad is None:  # in the parameter's layout, which fused Adam takes on trust
                        parameter.grad = torch.zeros_like(parameter)
                    parameter.grad += gradient
        return totals

    def _map_on_cores(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterable[Any]:
        self._workers = self._workers or ThreadPoolExecutor(self.threads, initializer=_use_one_thread)
        torch.set_num_threads(1)  # the caller adds up the results, and its idle helpers would spin on the busy cores
        try:
            yield from self._workers.map(function, items)
        finally:
            torch.set_num_threads(self.threads)


@functools.cache
def _openmp_pause() -> Callable[[int], int] | None:
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all
    except (OSError, AttributeError):  # torch was built with another OpenMP, or an older one
        return None


def _use_one_thread() -> None:
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
    torch.set_num_threads(1)


def _in_bf16(function: F, device_type: str) -> F:
    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, torch.bfloat16, cache_enabled=False):  # a CUDA graph cannot use the cache
            return function(*args, **kwargs)

    return cast(F, wrapped)


def _tune_allocation() -> None:
    """Stop glibc from handing activations back after each update, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold, m_arena_max = -1, -3, -8
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_threshold, 32 << 20)
        libc.mallopt(m_trim_threshold, 256 << 20)
        libc.mallopt(m_arena_max, 1)  # or each thread would hold on to freed memory of its own
