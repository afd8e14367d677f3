"""Layers that a CPU takes a piece at a time, beneath a loss that needs the whole batch, as a recurrent one does."""

from typing import Any

import torch
from torch import Tensor, nn

from cleanrl_utils.accelerate import PIECE_SIZE, _transfer
from cleanrl_utils.accelerate._pieces import PROBE_EVERY, map_on_cores
from cleanrl_utils.accelerate._probe import PROBE_CUT, PROBE_SIZE, leaves_of, nodes_of, require_mean_over_samples
from cleanrl_utils.accelerate._trace import Unfit
from cleanrl_utils.errors import RunError
from cleanrl_utils.system import _tuning
from cleanrl_utils.system._console import say

_KEPT_PIECES = 16  # whose activations wait for the backward pass; those of the others are computed again


class PiecewiseSequential(nn.Sequential):
    """`nn.Sequential`, with the same results, gradients and keys.

    To learn from a large batch, each core of a CPU takes pieces that fit its cache. Beyond 512 samples, activations are
    computed again in the backward pass. Layers for which that would be wrong are taken whole.
    """

    def __init__(self, *layers: Any) -> None:
        super().__init__(*layers)
        self._calls, self._cause = 0, ""

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() and len(input) > PIECE_SIZE and not input.requires_grad and _transfer.on_host(input):
            return _learning_pass(self, input)
        return super().forward(input)


@torch.compiler.disable
def _learning_pass(layers: PiecewiseSequential, input: Tensor) -> Tensor:
    parameters = [parameter for parameter in layers.parameters() if parameter.requires_grad]
    if parameters and not layers._cause and not torch._C._len_torch_dispatch_stack():  # a probe must see the layers
        try:
            if layers._calls % PROBE_EVERY == 0:
                _require_separate_samples(layers, input)
                _tuning.keep_freed_memory(20 << 20, 1 << 30)  # all the kept pieces, but no minibatch to fragment them
            layers._calls += 1
            return _InPieces.apply(layers, input, *parameters)
        except Unfit as cause:
            layers._cause = str(cause)
            say(f"The network is taken whole, which on a CPU is slower and needs more memory: it {cause}.")
    return nn.Sequential.forward(layers, input)


def _tolerance() -> float:
    return 3e-2 if torch.is_autocast_enabled("cpu") else 1e-4


def _require_separate_samples(layers: nn.Sequential, input: Tensor) -> None:
    def mean_square(layers: nn.Sequential, input: Tensor) -> dict[str, Tensor]:
        return {"loss": nn.Sequential.forward(layers, input).float().square().mean()}

    require_mean_over_samples(mean_square, (layers, input), len(input), _tolerance())
    whole, part = (nn.Sequential.forward(layers, input[start:PROBE_SIZE]) for start in (0, PROBE_CUT))
    if not set(leaves_of([whole])[0]) <= set(layers.parameters()):
        raise Unfit("learns a tensor that is not among its parameters")
    if not _agree(whole[PROBE_CUT:], part, _tolerance()):
        raise Unfit("mixes the samples of a batch")


def _agree(one: Tensor, other: Tensor, tolerance: float) -> bool:
    scale = float(one.detach().abs().max())
    return one.shape == other.shape and not ((one - other).abs() > tolerance * scale).any()


def _lean(output: Tensor) -> Tensor:
    """Half of what IMPALA keeps is for max-pooling, which needs only its input's shape, and no 64-bit indices."""
    for node in nodes_of([output]):
        if node.name() == "MaxPool2DWithIndicesBackward0" and node._saved_self[0, 0].numel() < 2**15:
            node._raw_saved_self.register_hooks(
                lambda x: (x.shape, x.stride(), x.dtype), lambda form: torch.empty_strided(*form[:2], dtype=form[2])
            )
            node._raw_saved_result1.register_hooks(Tensor.short, Tensor.long)
    return output


class _InPieces(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: nn.Sequential, input: Tensor, *parameters: Tensor) -> Tensor:
        precision = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

        def run(piece: Tensor, keep: bool = True) -> Tensor:
            with torch.autocast("cpu", *precision, cache_enabled=False), torch.set_grad_enabled(keep):
                return nn.Sequential.forward(layers, piece)

        pieces = input.split(PIECE_SIZE)
        ctx.run, ctx.tolerance = run, _tolerance()
        ctx.outputs = list(map_on_cores(lambda i: _lean(run(pieces[i], i < _KEPT_PIECES)), range(len(pieces))))
        ctx.save_for_backward(input, *parameters)
        return torch.cat(ctx.outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        input, *parameters = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative
            whole = ctx.run(input)
            return None, None, *torch.autograd.grad(whole, parameters, gradient, allow_unused=True, create_graph=True)
        pieces, gradients = input.split(PIECE_SIZE), gradient.split(PIECE_SIZE)

        def differentiate(i: int) -> tuple[Tensor | None, ...]:
            output, ctx.outputs[i] = ctx.outputs[i], ctx.outputs[i].detach()
            if not output.requires_grad and not _agree(output := ctx.run(pieces[i]), ctx.outputs[i], ctx.tolerance):
                raise RunError("the layers of a PiecewiseSequential have begun to vary by call; use nn.Sequential")
            return torch.autograd.grad(output, parameters, gradients[i], allow_unused=True)

        totals: list[Tensor | None] = [None] * len(parameters)
        for shares in map_on_cores(differentiate, range(len(pieces))):  # in order, so that a seed repeats
            for i, (total, share) in enumerate(zip(totals, shares, strict=True)):
                if share is not None:
                    totals[i] = (torch.zeros_like(parameters[i]) if total is None else total).add_(share)
        return None, None, *totals
