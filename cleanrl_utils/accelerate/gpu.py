"""Setting up a GPU, and moving data to it and back in few transfers. With `HOST` as the device, nothing is copied."""

import contextlib
import functools
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from cleanrl_utils import checks, distributed
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.system import machine
from cleanrl_utils.system.console import first_line, say

HOST = torch.device("cpu")
PCI_DEVICES = Path("/sys/bus/pci/devices")
_HEADROOM = 2e9  # bytes that frame buffers leave free for networks, activations and cuDNN
_ALIGNMENT = 64  # bytes; compiled kernels assume 16

# Setting up


def set_up(device: torch.device, precision: str, deterministic: bool) -> None:
    gpus = torch.cuda.device_count()
    require(distributed.local_size() <= gpus, f"more ranks than the {gpus} GPUs here; lower --nproc-per-node")
    if failure := _try_a_kernel(device):
        raise UsageError(f"{_unusable()}. --no-cuda trains on the CPU. ({failure})")
    require(
        precision != "bf16" or torch.cuda.is_bf16_supported(including_emulation=False),
        "--precision bf16 needs an Ampere GPU or later; use fp32",
    )
    set_arithmetic(precision, deterministic)


def set_arithmetic(precision: str, deterministic: bool) -> None:
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # without which cuDNN's LSTM may not repeat
    torch.backends.cudnn.deterministic = deterministic
    torch.backends.cudnn.benchmark = not deterministic
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"


def verdict() -> str:
    """Which device a run with --cuda will use here, with a warning if there is a GPU that torch cannot use."""
    if torch.cuda.is_available() and not _try_a_kernel(torch.device("cuda", 0)):
        return f"Runs will use the {torch.cuda.get_device_name(0)}."
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not is_hidden and (_ask_driver() or any(map(_is_nvidia_gpu, PCI_DEVICES.glob("*")))):
        return f"warning: {_unusable()}. Until then only the CPU can train, which is far slower."
    return "No CUDA GPU was found, so training uses the CPU."


def _try_a_kernel(device: torch.device) -> str:
    """The error, if any. torch lists a GPU even if it has no kernels for it."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        return first_line(error)
    return ""


def _ask_driver() -> str:
    """The first GPU's name and its driver's version, or nothing."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=30).partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return ""


def _is_nvidia_gpu(device: Path) -> bool:
    return (device / "vendor").read_text().startswith("0x10de") and (device / "class").read_text().startswith("0x03")


def _unusable() -> str:
    return (
        f"torch {torch.__version__} (CUDA {torch.version.cuda}) cannot use the GPU here "
        f"({_ask_driver() or 'no driver answers'}); docs/gpu.md says which driver and build of torch it needs"
    )


# Moving data


class Rows:
    """`source[ids]`, not yet gathered. A captured function receives the tensor, and gathers it in its own launch."""

    __slots__ = ("ids", "source")

    def __init__(self, source: Tensor, ids: np.ndarray) -> None:
        self.source, self.ids = source, ids

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name}: on a GPU, these frames become a tensor inside `update`; change them there")


def gather(source: Tensor, ids: Tensor) -> Tensor:
    """`source[ids]`, but faster."""
    return source.index_select(0, ids.flatten()).unflatten(0, ids.shape)


def on_host(tensor: Tensor) -> bool:
    """The mock GPU of the tests replaces this function, and `send`."""
    return tensor.is_cpu


def send(block: Tensor, device: torch.device, out: Tensor | None) -> Tensor:
    """Every transfer to a GPU ends here."""
    return block.to(device, non_blocking=True) if out is None else out.copy_(block, non_blocking=True)


def _pinned(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """torch reuses a pinned block once its copy has finished. Fill it through NumPy: torch would wake its threads."""
    return torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")


@functools.cache
def _torch_type(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _host_array(value: object) -> np.ndarray | None:
    """The array that has to be uploaded for `value` to be on the GPU, if there is one."""
    if isinstance(value, Rows):
        return value.ids
    if isinstance(value, Tensor) and on_host(value) and not value.requires_grad and value.dtype != torch.bfloat16:
        return value.numpy()
    return value if isinstance(value, np.ndarray) else None


def upload(value: Any, device: torch.device, out: Tensor | None = None) -> Tensor:
    """An array or a tensor on `device`, or copied into `out`, without waiting."""
    if device == HOST or (out is not None and on_host(out)):
        tensor = torch.from_numpy(np.asarray(value, order="C")) if isinstance(value, np.ndarray) else value.cpu()
    elif (array := _host_array(value)) is not None:
        block = _pinned(array.shape, _torch_type(array.dtype), device)
        block.numpy()[...] = array
        return send(block, device, out)
    else:
        tensor = send(value, device, None) if on_host(value) else value
    return tensor if out is None else out.copy_(tensor)


class Packing:
    """Where the arrays, host tensors and `Rows` among `values` lie in one block of bytes, which is one upload.

    It serves any later values of the same shapes and types.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self.places, self.size = {}, 0
        for i, array in enumerate(map(_host_array, values)):
            if array is not None:
                self.places[i] = array.shape, array.dtype, self.size, self.size + array.nbytes
                self.size += array.nbytes + -array.nbytes % _ALIGNMENT

    def upload(self, values: Sequence[Any], device: torch.device, out: Tensor | None = None) -> Tensor | None:
        """The block on `device`, or None if there is nothing to upload."""
        if not self.places:
            return None
        block = _pinned([self.size], torch.uint8, device)
        for i, (shape, dtype, start, _) in self.places.items():
            np.ndarray(shape, dtype, block.numpy(), start)[...] = _host_array(values[i])
        return send(block, device, out)

    def unpack(self, values: Sequence[Any], block: Any) -> list[Any]:
        """`values`, with a tensor from the uploaded block in place of each that was packed."""
        unpacked = list(values)
        for i, (shape, dtype, start, stop) in self.places.items():
            tensor = block[start:stop].view(_torch_type(dtype)).view(shape)
            unpacked[i] = gather(values[i].source, tensor) if isinstance(values[i], Rows) else tensor
        return unpacked


def upload_all(nest: Any, device: torch.device) -> Any:
    """`nest` with every array, host tensor and `Rows` as a tensor on `device`, in one transfer at most."""
    values, structure = optree.tree_flatten(nest)
    if device == HOST:
        return structure.unflatten([upload(x, HOST) if isinstance(x, np.ndarray) else x for x in values])
    packing = Packing(values)
    return structure.unflatten(packing.unpack(values, packing.upload(values, device)))


def download_all(nest: Any, device: torch.device) -> Any:
    """`nest` with every tensor as a NumPy array, for one wait."""
    copies = optree.tree_map(lambda x: x.detach().to(HOST, non_blocking=True) if isinstance(x, Tensor) else x, nest)
    if device != HOST:
        torch.cuda.synchronize()
    return optree.tree_map(lambda x: x.numpy() if isinstance(x, Tensor) else x, copies)


def frame_buffer(shape: Sequence[int], dtype: Any, device: torch.device, beside: float = 0) -> Tensor:
    """Allocate zeros on `device`, or in host memory if that would not leave room for `beside` more bytes.

    A sweep's worker keeps to its share of the GPU, or the first workers would leave no room for the last. The free
    memory is read after allocating, since other programs may be allocating too.
    """
    if device != HOST:
        size, spare = np.prod(shape, dtype=float) * np.dtype(dtype).itemsize, beside + _HEADROOM
        workers = machine.workers_on_this_gpu()
        with contextlib.suppress(torch.OutOfMemoryError):
            if (torch.cuda.memory_allocated(device) + size + spare) * workers <= torch.cuda.mem_get_info(device)[1]:
                tensor = torch.zeros(shape, dtype=_torch_type(dtype), device=device)
                if torch.cuda.mem_get_info(device)[0] >= spare:
                    return tensor
                del tensor
        torch.cuda.empty_cache()
        checks.fits_in_memory({"the number of frames kept, or a sweep's --workers": size * workers})
        say(f"{size / 1e9:.1f} GB of frames do not fit on the GPU, so they stay in host memory.")
    # The kernel hands out pages as they are first written. NumPy asks for huge ones, which keeps random reads fast.
    return torch.from_numpy(np.zeros(shape, dtype))
