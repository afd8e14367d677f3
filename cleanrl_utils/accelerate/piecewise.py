"""Layers that a CPU takes a piece at a time, beneath a loss that needs the whole batch, as a recurrent one does."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cleanrl_utils.accelerate import PIECE_SIZE, transfer
from cleanrl_utils.accelerate._pieces import PROBE_EVERY, nodes_of, require_mean_over_samples
from cleanrl_utils.accelerate._trace import Unfit
from cleanrl_utils.system import machine
from cleanrl_utils.system.console import say

_KEPT_PIECES = 16  # whose activations wait for the backward pass; those of the others are computed again


class PiecewiseSequential(nn.Sequential):
    """`nn.Sequential`, with the same results, gradients and keys.

    To learn from a large batch, a CPU takes pieces that fit its cache. Beyond 512 samples, activations are computed
    again in the backward pass. Layers for which that would be wrong are taken whole.
    """

    def __init__(self, *layers: Any) -> None:
        super().__init__(*layers)
        self._calls, self._cause = 0, ""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            is_large = torch.is_grad_enabled() and not torch.compiler.is_exporting() and len(input) > PIECE_SIZE
            if is_large and transfer.on_host(input) and not input.requires_grad and not self._cause:
                return self._in_pieces(input)
        for layer in self:
            input = layer(input)
        return input

    @torch.compiler.disable
    def _in_pieces(self, input: Tensor) -> Tensor:
        plain = super().forward
        if self._calls % PROBE_EVERY == 0:
            try:
                _require_separate_samples(nn.Sequential(*self), input[:PIECE_SIZE])
            except Unfit as cause:
                self._cause = str(cause)
                say(f"The network is taken whole, which on a CPU is slower and needs more memory: it {cause}.")
                return plain(input)
            machine.keep_freed_memory(20 << 20, 1 << 30)  # all the kept pieces, but no minibatch to fragment them
        self._calls += 1
        # Last first: autograd works backwards, and so adds up the pieces' gradients in their own order.
        outputs = [
            _lean(plain(piece)) if number < _KEPT_PIECES else checkpoint(plain, piece, use_reentrant=False)
            for number, piece in reversed(list(enumerate(input.split(PIECE_SIZE))))
        ]
        return torch.cat(outputs[::-1])


@torch.no_grad()
def _require_separate_samples(layers: nn.Sequential, samples: Tensor) -> None:
    def mean_square(layers: nn.Sequential, samples: Tensor) -> dict[str, Tensor]:
        return {"loss": layers(samples).float().square().mean()}

    tolerance = 3e-2 if torch.is_autocast_enabled("cpu") else 1e-4
    require_mean_over_samples(mean_square, (layers, samples), len(samples), len(samples) // 2, tolerance)
    whole, halves = layers(samples), torch.cat([layers(half) for half in samples.chunk(2)])
    if whole.shape != halves.shape or (whole - halves).abs().max() > tolerance * whole.abs().max():
        raise Unfit("mixes the samples of a batch")


def _lean(output: Tensor) -> Tensor:
    """Half of what IMPALA keeps is for max-pooling, which needs only its input's shape, and no 64-bit indices."""
    for node in nodes_of([output]):
        if node.name() == "MaxPool2DWithIndicesBackward0" and node._saved_self[0, 0].numel() < 2**15:
            node._raw_saved_self.register_hooks(
                lambda x: (x.shape, x.stride(), x.dtype), lambda form: torch.empty_strided(*form[:2], dtype=form[2])
            )
            node._raw_saved_result1.register_hooks(Tensor.short, Tensor.long)
    return output
