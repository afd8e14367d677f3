"""A plain LSTM over whole rollouts as one operator, which on a GPU is cuDNN's; and the check that it fits a cell."""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cleanrl_utils.system.console import first_line, say

_SHUT = -1e4  # its sigmoid is exactly 0, as is that sigmoid's slope
_tried = weakref.WeakSet[Any]()


@torch.compiler.disable  # which would unroll it
def fused_lstm(drives: Tensor, firsts: Tensor, memory: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Every step's h and the last memory, for gates i, f, o, u of `drives[:, t] + h @ weight.T`.

    `drives` is (games, steps, 4 x size) and a memory (games, 2, size): c, then h. `firsts` clears it before a step.
    cuDNN cannot do that, so a step with its gates shut is put in there. Steps that only keep c fill each game up to
    twice its length, so that no shape depends on the episodes.
    """
    (games, steps), size = firsts.shape, weight.shape[1]

    def in_torch_s_order(gates: Tensor, dim: int) -> Tensor:
        i, f, o, u = gates.chunk(4, dim)
        return torch.cat([i, f, u, o], dim)

    with torch.autocast(drives.device.type, enabled=False):
        slots = torch.arange(2 * steps, device=drives.device)
        places = slots[:steps] + firsts.cumsum(1)
        forget = torch.where(slots > places[:, -1:], -_SHUT, _SHUT).unsqueeze(2).expand(-1, -1, size)
        inputs = F.pad(forget, (size, 2 * size), value=_SHUT)
        places = places.unsqueeze(2).expand(games, steps, 4 * size)
        inputs = inputs.scatter(1, places, in_torch_s_order(drives.float(), 2))

        # The drives pass through an identity, and the biases are 0. cuDNN wants its weights in one block.
        identity, zeros = torch.eye(4 * size, device=drives.device), weight.new_zeros(4 * size)
        parts = [identity, in_torch_s_order(weight, 0), zeros, zeros]
        block = torch.cat([part.flatten() for part in parts]).split([part.numel() for part in parts])
        weights = list(map(Tensor.view_as, block, parts))
        c, h = memory.transpose(0, 1).contiguous().split(1)
        outputs, _, c = torch.lstm(inputs, (h, c), weights, True, 1, 0.0, True, False, True)  # one layer, batch first
        outputs = outputs.gather(1, places[..., :size])
    return outputs, torch.stack([c[0], outputs[:, -1]], dim=1)


def unfuse_if_edited(lstm: Any, steps: int) -> None:
    """Turn off `lstm.fused`, unless `lstm(x, firsts, memory)` has the same results and gradients either way.

    `lstm.sizes` are those of x and h. The first trial has all `steps`, and the later ones a few.
    """
    if not lstm.fused:
        return
    steps = min(steps, 5) if lstm in _tried else steps
    _tried.add(lstm)
    backends: list[Any] = [torch.backends.cudnn, torch.backends.cuda.matmul]
    before = [backend.allow_tf32 for backend in backends]
    try:
        for backend in backends:
            backend.allow_tf32 = False
        pairs = zip(_trial(lstm, steps, fused=True), _trial(lstm, steps, fused=False), strict=True)
        agree = torch.stack([(ours - own).norm() <= 1e-4 * own.norm() for ours, own in pairs]).all()
        cause = "" if agree else "gives other results than this cell"
    except Exception as error:
        cause = f"cannot stand in for this cell ({first_line(error)})"
    finally:
        for backend, allowed in zip(backends, before, strict=True):
            backend.allow_tf32 = allowed
    lstm.fused = not cause
    if cause:
        say(f"The LSTM is taken a step at a time, which on a GPU is slower: cuDNN's {cause}.")


def _trial(lstm: Any, steps: int, fused: bool) -> list[Tensor]:
    """It leaves no trace. Large inputs and memories show a clamp that training would meet only later."""
    lstm.fused, parameters = fused, [p for p in lstm.parameters() if p.requires_grad]
    device, generator = next(lstm.parameters()).device, torch.Generator().manual_seed(0)

    def normal(*shape: int, scales: tuple[float, ...] = (1, 1, 1, 1)) -> Tensor:
        return (torch.randn(4, *shape, generator=generator) * torch.tensor(scales).view(4, 1, 1)).to(device)

    x, memory = normal(steps, lstm.sizes[0], scales=(1, 1, 1, 10)), normal(2, lstm.sizes[1], scales=(1, 1, 1000, 1))
    memory[:, 1].tanh_()
    # Short episodes, over which rounding cannot build up. At every step some game goes on.
    lengths, starts = torch.tensor([[3, 16, 16, 16], [0, 2, 9, 14]], device=device).unsqueeze(2)
    firsts = torch.arange(steps, device=device) % lengths == starts
    buffers = {name: buffer.clone() for name, buffer in lstm.named_buffers()}
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.compiler.set_stance("force_eager"):
        outputs, last = torch.func.functional_call(lstm, buffers, (x.requires_grad_(), firsts, memory))
    loss = (outputs * normal(*outputs.shape[1:])).sum()
    return [outputs, *last, *torch.autograd.grad(loss, [x, *parameters], materialize_grads=True)]
