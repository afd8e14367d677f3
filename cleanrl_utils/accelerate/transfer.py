"""Getting data to the device in few transfers, and room for frames there."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from cleanrl_utils import checks
from cleanrl_utils.system import machine
from cleanrl_utils.system.console import say

HOST = torch.device("cpu")
ALIGNMENT = 64  # bytes; compiled kernels assume 16


class Rows:
    """`source[ids]`, not yet gathered. A captured function receives the tensor, and gathers it in its own launch."""

    def __init__(self, source: Tensor, ids: np.ndarray) -> None:
        self.source, self.ids = source, ids

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name}: on a GPU, these frames become a tensor inside `update`; change them there")


def flatten(nest: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    """The values in nested tuples, lists and dicts, and the way back. torch's own takes several times as long."""
    return optree.tree_flatten(nest, none_is_leaf=True)


def gather(source: Tensor, ids: Tensor) -> Tensor:
    return source.index_select(0, ids.flatten()).unflatten(0, ids.shape)


def on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _ship(block: Tensor, device: torch.device, out: Tensor | None) -> Tensor:
    """Every transfer to a device ends here."""
    return block.to(device, non_blocking=True) if out is None else out.copy_(block, non_blocking=True)


def _staging(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """torch reuses a pinned block once its copy has finished. NumPy fills it, as torch would wake its threads."""
    return torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")


@functools.cache
def _torch_type(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def upload(array: np.ndarray | Tensor, device: torch.device, out: Tensor | None = None) -> Tensor:
    """`array` on `device`, or copied into `out`, without waiting. On the CPU the result shares its memory."""
    if device == HOST or (out is not None and on_host(out)):
        tensor = torch.from_numpy(np.asarray(array, order="C")) if isinstance(array, np.ndarray) else array.cpu()
        return tensor if out is None else out.copy_(tensor)
    if isinstance(array, Tensor):
        if not on_host(array):
            return array if out is None else out.copy_(array)
        if array.requires_grad or array.dtype == torch.bfloat16:  # NumPy has neither
            return _ship(array, device, out)
        array = array.numpy()
    block = _staging(array.shape, _torch_type(array.dtype), device)
    block.numpy()[...] = array
    return _ship(block, device, out)


class Parcel:
    """The layout that takes the arrays, host tensors and `Rows` among leaves like these to a device in one transfer."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        self.places, self.size = {}, 0
        for i, array in enumerate(map(_host_array, leaves)):
            if array is not None:
                self.places[i] = array.shape, array.dtype, self.size, self.size + array.nbytes
                self.size += -(-array.nbytes // ALIGNMENT) * ALIGNMENT

    def send(self, leaves: Sequence[Any], device: torch.device, out: Tensor | None = None) -> Tensor:
        block = _staging([self.size], torch.uint8, device)
        memory = block.numpy()
        for i, (shape, dtype, start, _) in self.places.items():
            np.ndarray(shape, dtype, memory, start)[...] = _host_array(leaves[i])
        return _ship(block, device, out)

    def open(self, leaves: Sequence[Any], block: Tensor) -> list[Any]:
        """`leaves`, with a tensor from the block that was sent in place of each that travelled."""
        opened = list(leaves)
        for i, (shape, dtype, start, stop) in self.places.items():
            tensor = block[start:stop].view(_torch_type(dtype)).view(shape)
            opened[i] = gather(leaves[i].source, tensor) if isinstance(leaves[i], Rows) else tensor
        return opened


def _host_array(leaf: object) -> np.ndarray | None:
    """What has to travel for `leaf` to reach a device, if anything."""
    if isinstance(leaf, np.ndarray):
        return leaf
    if isinstance(leaf, Rows):
        return leaf.ids
    return leaf.numpy() if isinstance(leaf, Tensor) and on_host(leaf) and not leaf.requires_grad else None


def deliver(nest: Any, device: torch.device) -> Any:
    """`nest` with every array, host tensor and `Rows` as a tensor on `device`, in one transfer at most."""
    leaves, layout = flatten(nest)
    if device == HOST:
        leaves = [upload(leaf, HOST) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    elif (parcel := Parcel(leaves)).places:
        leaves = parcel.open(leaves, parcel.send(leaves, device))
    return layout.unflatten(leaves)


def download(nest: Any, device: torch.device) -> Any:
    leaves, layout = flatten(nest)
    copies = [leaf.detach().to(HOST, non_blocking=True) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    if device != HOST:
        torch.cuda.synchronize()
    return layout.unflatten([copy.numpy() if isinstance(copy, Tensor) else copy for copy in copies])


def zeros(shape: Sequence[int], dtype: Any, device: torch.device, spare: float) -> tuple[Tensor, torch.device]:
    """Zeros on `device` if `spare` bytes are then still free there, else in host memory; and where they are.

    A sweep's worker keeps to its share of the GPU, or the first ones would leave no room for the last. Beyond that
    it allocates first and looks afterwards, since other programs may be allocating too.
    """
    if device != HOST:
        size, workers = np.prod(shape, dtype=float) * np.dtype(dtype).itemsize, machine.workers_on_this_gpu()
        with contextlib.suppress(torch.OutOfMemoryError):
            if (torch.cuda.memory_allocated(device) + size + spare) * workers <= torch.cuda.mem_get_info(device)[1]:
                tensor = torch.zeros(shape, dtype=_torch_type(np.dtype(dtype)), device=device)
                if torch.cuda.mem_get_info(device)[0] >= spare:
                    return tensor, device
                del tensor
        torch.cuda.empty_cache()
        flags = "the number of frames kept" if workers == 1 else "--workers, or the number of frames kept"
        checks.fits_in_memory({f"{flags}, which do not fit on the GPU either": size * workers})
        say(f"{size / 1e9:.1f} GB of frames do not fit on the GPU, so they stay in host memory.")
    # The kernel hands out pages as they are first written. NumPy asks for huge ones, which keeps random reads fast.
    return torch.from_numpy(np.zeros(shape, dtype)), HOST
