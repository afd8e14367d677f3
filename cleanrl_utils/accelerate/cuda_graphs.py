"""Run a function as one CUDA graph launch in place of hundreds of kernel launches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

WARM_UP_CALLS = 3


class Graphed:
    """A function from CUDA tensors to a tensor, or a tuple or dict of them, captured after a few ordinary calls.

    Only its GPU work is replayed. So it must not read a value from the device, its shapes are fixed, and a
    scalar that changes (a learning rate, a clip range) must be a tensor that is updated in place.

    Every call has its effect exactly once: the warm-up calls are real ones, and capturing executes nothing.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.calls = 0
        self.stream = torch.cuda.Stream()
        self.graph = torch.cuda.CUDAGraph()
        self.inputs: list[Tensor] = []
        self.outputs: Any = None

    def __call__(self, *inputs: Tensor) -> Any:
        self.calls += 1
        if self.calls <= WARM_UP_CALLS:
            return self._warm_up(inputs)
        if self.calls == WARM_UP_CALLS + 1:
            self.inputs = [tensor.clone() for tensor in inputs]
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.outputs = self.function(*self.inputs)
        for captured, tensor in zip(self.inputs, inputs, strict=True):
            if captured.shape != tensor.shape:
                raise ValueError(f"--cuda-graphs needs fixed shapes: captured {captured.shape}, got {tensor.shape}")
            captured.copy_(tensor)
        self.graph.replay()
        return tree_map(Tensor.clone, self.outputs)  # the next replay overwrites the originals

    def _warm_up(self, inputs: tuple[Tensor, ...]) -> Any:
        """Let cuDNN, the optimiser and torch.compile set themselves up, on the stream that will be captured."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            outputs = self.function(*inputs)
        torch.cuda.synchronize()
        return outputs
