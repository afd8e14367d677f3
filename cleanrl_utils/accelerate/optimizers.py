"""A gradient step for small networks, where torch's checks around it take longer than its arithmetic."""

# ruff: noqa: SLF001 (torch's fused and multi-tensor operators have no public names)

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def set_gradients(loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
    """As `zero_grad` and `loss.backward()`, for that optimiser's parameters alone, in a form that can be compiled."""
    parameters = [one for group in optimizer.param_groups for one in group["params"] if one.requires_grad]
    if not torch.compiler.is_compiling():
        for parameter in parameters:
            parameter.grad = None
        return torch.autograd.backward(loss, inputs=parameters)
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True):
        parameter.grad = None if gradient is None else torch.empty_like(parameter).copy_(gradient)  # in its layout


def clip_gradients(parameters: Iterable[Tensor], max_norm: float) -> None:
    """As `nn.utils.clip_grad_norm_`, for parameters on one device."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))


@torch.no_grad()
def move_towards(targets: list[Tensor], sources: list[Tensor], share: float) -> None:
    """Polyak averaging: each target moves that share of the way to its source."""
    torch._foreach_lerp_(targets, sources, share)


class Adam(torch.optim.Adam):
    """`torch.optim.Adam(fused=True)`, with the same results and state dict. `torch.compile` can take its whole step.

    A first step, and any step with weight decay, another such option or a hook, is left to torch.
    """

    def step(self, closure: Any = None) -> Any:
        group, *more_groups = self.param_groups
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        states = [self.state[parameter] for parameter in parameters]
        has_options = group["weight_decay"] or group["amsgrad"] or group["maximize"] or not group["fused"]
        has_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        if closure or more_groups or has_options or has_hooks or not states or not all(states):
            return torch.optim.Optimizer.profile_hook_step(_TORCH_STEP)(self, closure)

        gradients: list[Any] = [parameter.grad for parameter in parameters]
        steps, means, squares = ([state[name] for state in states] for name in ("step", "exp_avg", "exp_avg_sq"))
        (beta1, beta2), rate, eps = group["betas"], group["lr"], group["eps"]
        with torch.no_grad():
            torch._foreach_add_(steps, 1)
            if not torch.compiler.is_compiling():
                options = dict(
                    lr=rate, beta1=beta1, beta2=beta2, weight_decay=0, eps=eps, amsgrad=False, maximize=False
                )
                return torch._fused_adam_(parameters, gradients, means, squares, [], steps, **options)
            # beta ** step, in a form that the compiler computes once, and not for every element.
            counts = torch.stack(steps)
            first, second = (1 - (counts * math.log(max(beta, 1e-9))).clamp(min=-50).exp() for beta in (beta1, beta2))
            for i, (parameter, mean, square) in enumerate(zip(parameters, means, squares, strict=True)):
                mean.lerp_(gradients[i], 1 - beta1)
                square.lerp_(gradients[i].square(), 1 - beta2)
                parameter -= rate / first[i] * mean / ((square / second[i]).sqrt() + eps)

    step.hooked = True  # type: ignore[attr-defined] # or torch would wrap it in its profiler and hooks


_TORCH_STEP = torch.optim.Adam.step
