"""A plain LSTM over whole rollouts as one operator, which on a GPU is cuDNN's; and the check that it fits a cell."""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cleanrl_utils.accelerate.state import State, Unfit
from cleanrl_utils.system.console import say

_SHUT = -1e4  # its sigmoid is exactly 0, as is that sigmoid's slope
_checked = weakref.WeakSet[Any]()  # the cells that have been compared on a whole rollout


@torch.compiler.disable  # which would unroll it
def fused_lstm(drives: Tensor, firsts: Tensor, memory: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Every step's h and the last memory, for gates i, f, o, u of `drives[:, t] + h @ weight.T`.

    `drives` is (envs, steps, 4 x size) and a memory (envs, 2, size): c, then h. `firsts` clears it before a step.
    cuDNN cannot do that, so a step with its gates shut is put in there. Steps that only keep c pad each rollout to
    twice its length, so that no shape depends on the episodes.
    """
    (envs, steps), size = firsts.shape, weight.shape[1]

    def in_torch_order(gates: Tensor, dim: int) -> Tensor:
        i, f, o, u = gates.chunk(4, dim)
        return torch.cat([i, f, u, o], dim)

    with torch.autocast(drives.device.type, enabled=False):
        slots = torch.arange(2 * steps, device=drives.device)
        places = slots[:steps] + firsts.cumsum(1)
        forget = torch.where(slots > places[:, -1:], -_SHUT, _SHUT).unsqueeze(2).expand(-1, -1, size)
        inputs = F.pad(forget, (size, 2 * size), value=_SHUT)
        places = places.unsqueeze(2).expand(envs, steps, 4 * size)
        inputs = inputs.scatter(1, places, in_torch_order(drives.float(), 2))

        # The drives pass through an identity, and the biases are 0. cuDNN wants its weights in one block.
        identity, zeros = torch.eye(4 * size, device=drives.device), weight.new_zeros(4 * size)
        parts = [identity, in_torch_order(weight, 0), zeros, zeros]
        block = torch.cat([part.flatten() for part in parts]).split([part.numel() for part in parts])
        weights = list(map(Tensor.view_as, block, parts))
        c, h = memory.transpose(0, 1).contiguous().split(1)
        outputs, _, c = torch.lstm(inputs, (h, c), weights, True, 1, 0.0, True, False, True)  # one layer, batch first
        outputs = outputs.gather(1, places[..., :size])
    return outputs, torch.stack([c[0], outputs[:, -1]], dim=1)


def unfuse_if_edited(lstm: Any, steps: int) -> None:
    """Turn off `lstm.fused`, unless `lstm(x, firsts, memory)` has the same results and gradients either way.

    `lstm.sizes` are those of x and h. The first comparison has all `steps`, and the later ones a few.
    """
    if not lstm.fused:
        return
    steps = min(steps, 5) if lstm in _checked else steps
    _checked.add(lstm)
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, matmul.allow_tf32
    cudnn.allow_tf32 = matmul.allow_tf32 = False
    try:
        pairs = zip(_results(lstm, steps, fused=False), _results(lstm, steps, fused=True), strict=True)
        if not all((fused - plain).norm() <= 1e-4 * plain.norm() for plain, fused in pairs):
            raise Unfit("gives other results than cuDNN's")
    except Unfit as cause:
        lstm.fused = False
        say(f"The LSTM is taken a step at a time, which on a GPU is slower: it {cause}.")
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = before


def _results(lstm: Any, steps: int, fused: bool) -> list[Tensor]:
    """Outputs and gradients on made-up inputs. Some are large, to show a clamp that training would meet only later."""
    lstm.fused = fused
    device, generator = next(lstm.parameters()).device, torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(4, *shape, generator=generator).to(device)

    x, memory = normal(steps, lstm.sizes[0]), normal(2, lstm.sizes[1])
    x[3] *= 10
    memory[2] *= 1000
    memory[:, 1].tanh_()
    # Short episodes, over which rounding cannot build up. At every step, one of them goes on.
    lengths, starts = torch.tensor([[3, 16, 16, 16], [0, 2, 9, 14]], device=device).unsqueeze(2)
    firsts = torch.arange(steps, device=device) % lengths == starts
    with State(device, lstm).trial(), torch.compiler.set_stance("force_eager"):
        outputs, last = lstm(x.requires_grad_(), firsts, memory)
        loss = (outputs * normal(*outputs.shape[1:])).sum()
        parameters = [parameter for parameter in lstm.parameters() if parameter.requires_grad]
        return [outputs, *last, *torch.autograd.grad(loss, [x, *parameters], materialize_grads=True)]
