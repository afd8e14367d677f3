"""Methods that only released scripts call. They are mixed into today's classes."""

import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Envs = TypeVar("Envs")


class AcceleratorMethods:
    def storage_device(self: Any, size: float, beside: float = 0) -> torch.device:
        """Where to keep `size` bytes of frames: on the GPU if they fit `beside` more bytes, else in host memory."""
        from cleanrl_utils.accelerate import GPU_HEADROOM

        if self.device.type == "cuda" and size + beside + GPU_HEADROOM > torch.cuda.mem_get_info(self.device)[0]:
            self.notes.append(f"{size / 1e9:.1f} GB of frames do not fit on the GPU, so they stay in host memory.")
            return torch.device("cpu")
        return self.device

    def backward(
        self: Any, loss_function: Callable[..., dict[str, Tensor]], model: nn.Module, batch: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """Set the gradients of `model`, and of all else in the loss, to those of `loss_function(*batch)["loss"]`."""
        from cleanrl_utils.accelerate._probe import leaves_of

        wrapped = vars(self).setdefault("_wrapped", {})
        if loss_function not in wrapped:
            if len(wrapped) > 8:  # a new lambda for every call
                wrapped.clear()
            mixes_samples = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())
            wrapped[loss_function] = loss_function if mixes_samples else self.in_pieces(loss_function)
        stats = wrapped[loss_function](*batch)
        for parameter in (*model.parameters(), *leaves_of([stats["loss"]])[0]):
            parameter.grad = None
        stats["loss"].backward()
        return {name: value.detach() for name, value in stats.items()}


class RunMethods:
    def closing(self: Any, envs: Envs) -> Envs:
        """Have `envs` closed when training ends."""
        from cleanrl_utils._released import scripts

        closable: Any = envs
        self._envs = self._games.enter_context(closing(closable))
        scripts.require_same_games(sys._getframe(1).f_globals, self.args, envs)
        return envs

    def stop_if_asked(self: Any) -> None:
        self._stop_if_asked()
