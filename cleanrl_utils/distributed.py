"""Several processes that train one agent, under torchrun. In a single process, nothing here communicates."""

import atexit
import faulthandler
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from cleanrl_utils.errors import RunError, Stopped, UsageError

T = TypeVar("T")
_EXIT_SECONDS = 10


def size() -> int:
    """The number of processes, which are called ranks."""
    return int(os.getenv("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def rank() -> int:
    return 0 if is_alone() else int(os.environ["RANK"])


def local_size() -> int:
    """The number of ranks on this machine."""
    return 1 if is_alone() else int(os.getenv("LOCAL_WORLD_SIZE", 1))


def local_rank() -> int:
    return 0 if is_alone() else int(os.getenv("LOCAL_RANK", 0))


def is_alone() -> bool:
    return size() == 1


def share(items: list[T]) -> list[T]:
    """This rank's part of `items`."""
    count = len(items) // size()
    return items[rank() * count : (rank() + 1) * count]


@contextmanager
def connected(device: torch.device) -> Iterator[None]:
    """Inside, the ranks can exchange values."""
    if is_alone() or dist.is_initialized():
        yield
        return
    # Host values go through gloo, so that sharing them never waits for a GPU. The timeout covers the
    # evaluations that rank 0 runs alone.
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
    try:
        yield
    except Stopped:  # which the ranks agree on
        dist.destroy_process_group()
        raise
    except BaseException:
        # The other ranks may be waiting in an exchange, so an orderly shutdown would hang. torchrun ends them once
        # this process has exited, which the timer makes sure of.
        atexit.register(faulthandler.dump_traceback_later, _EXIT_SECONDS, exit=True, file=2)
        raise
    dist.destroy_process_group()


def mean(tensor: torch.Tensor) -> torch.Tensor:
    """The mean of `tensor` over the ranks."""
    if is_alone():
        return tensor
    total = tensor.clone()
    dist.all_reduce(total)
    return total / size()


def concatenate(array: np.ndarray, axis: int = 0) -> np.ndarray:
    """Every rank's `array`, in rank order."""
    if is_alone():
        return array
    own = torch.from_numpy(array)
    parts = [torch.empty_like(own) for _ in range(size())]
    dist.all_gather(parts, own)
    return torch.cat(parts, axis).numpy()


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order."""
    if is_alone():
        return [value]
    values: list[Any] = [None] * size()
    dist.all_gather_object(values, value)
    return values


def on_main(action: Callable[[], T]) -> T:
    """Do `action` on rank 0, and hand its result or its error to every rank."""
    if is_alone():
        return action()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [action()]
        except (UsageError, RunError) as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], UsageError | RunError):
        raise outcome[0]
    return outcome[0]


def average_gradients(parameters: Iterable[torch.Tensor] | torch.optim.Optimizer) -> None:
    """Replace the gradient of each of these parameters with its mean over the ranks, in one exchange."""
    if is_alone():
        return
    if isinstance(parameters, torch.optim.Optimizer):
        parameters = [parameter for group in parameters.param_groups for parameter in group["params"]]
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    flat = [gradient.flatten() for gradient in gradients]
    for gradient, averaged in zip(gradients, mean(torch.cat(flat)).split(list(map(len, flat))), strict=True):
        gradient.copy_(averaged.view_as(gradient))
