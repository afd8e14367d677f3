"""A plain LSTM over whole rollouts as one operator, which on a GPU is cuDNN's; and the check that it fits a cell."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cleanrl_utils.system._console import say

_SHUT = -1e4  # its sigmoid is exactly 0, as is that sigmoid's slope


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


def unfuse_if_edited(lstm: nn.Module, features: int, size: int) -> None:
    """Turn off `lstm.fused`, unless `lstm(x, firsts, memory)` has the same results and gradients either way."""
    if not lstm.fused:
        return
    backends = torch.backends.cudnn, torch.backends.cuda.matmul
    before = [backend.allow_tf32 for backend in backends]
    try:
        for backend in backends:
            backend.allow_tf32 = False
        fused, stepwise = _trial(lstm, True, features, size), _trial(lstm, False, features, size)
    finally:
        for backend, allowed in zip(backends, before, strict=True):
            backend.allow_tf32 = allowed
    agree = [(a - b).norm() <= 1e-4 * b.norm() for a, b in zip(fused, stepwise, strict=True)]
    vars(lstm)["fused"] = bool(torch.stack(agree).all())
    if not lstm.fused:
        say("The LSTM is taken a step at a time, which on a GPU is slower: cuDNN's gives other results than its cell.")


def _trial(lstm: nn.Module, fused: bool, features: int, size: int) -> list[Tensor]:
    """It leaves no trace. Large inputs and memories show a clamp that training would meet only later."""
    vars(lstm)["fused"], parameters = fused, [p for p in lstm.parameters() if p.requires_grad]
    device, generator = next(lstm.parameters()).device, torch.Generator().manual_seed(0)

    def normal(*shape: int, scales: tuple[float, ...] = (1, 1, 1, 1)) -> Tensor:
        return (torch.randn(4, *shape, generator=generator) * torch.tensor(scales).view(4, 1, 1)).to(device)

    x, memory = normal(5, features, scales=(1, 1, 1, 10)), normal(2, size, scales=(1, 1, 1000, 1))
    memory[:, 1].tanh_()
    firsts = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 1, 0, 1], [0] * 5, [0] * 5], dtype=torch.bool, device=device)
    buffers = {name: buffer.clone() for name, buffer in lstm.named_buffers()}
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.compiler.set_stance("force_eager"):
        outputs, last = torch.func.functional_call(lstm, buffers, (x.requires_grad_(), firsts, memory))
    loss = (outputs * normal(*outputs.shape[1:])).sum()
    return [outputs, *last, *torch.autograd.grad(loss, [x, *parameters], materialize_grads=True)]
