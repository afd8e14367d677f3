"""Layers for any script: running normalisation, and faster forms of plain layers, with the same state dicts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cleanrl_utils import distributed


class RunningNorm(nn.Module):
    """Standardises by the mean and variance of all that `update` has been given, then clips to 10.

    The statistics are buffers, so they are saved and exported with the network. `forward` never changes them.
    A size of 1 in `shape` is pooled: (channels, 1, 1) keeps one mean for each channel of an image.
    """

    mean: Tensor
    std: Tensor
    count: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, input: Tensor) -> Tensor:
        return ((input - self.mean) / self.std).clamp(-10, 10)

    @torch.no_grad()
    def update(self, batch: Tensor) -> None:
        """Merge in a batch, by Chan's formula. Under torchrun every rank calls it, with a batch of the same size."""
        pooled = [0, *(axis + 1 for axis, size in enumerate(self.mean.shape) if size == 1)]
        var, own_mean = (x[0] for x in torch.var_mean(batch.double(), pooled, correction=0, keepdim=True))
        mean = distributed.mean(own_mean)
        var = distributed.mean(var + (own_mean - mean).square()) + 1e-8
        self.count += len(batch) * distributed.size()
        share, shift = len(batch) * distributed.size() / self.count.double(), mean - self.mean
        self.std.copy_(((1 - share) * (self.std.double().square() + share * shift.square()) + share * var).sqrt())
        self.mean += share * shift


class Float32Linear(nn.Linear):
    """A linear layer that stays in fp32 under `--precision bf16`, whose 8 bits would blur close outputs."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting() or input.is_meta:  # which have no autocast
            return F.linear(input, self.weight, self.bias)
        if not torch.is_autocast_enabled(input.device.type):  # switching it off takes longer than a small layer
            return F.linear(input.float(), self.weight, self.bias)
        with torch.autocast(input.device.type, enabled=False):
            return F.linear(input.float(), self.weight, self.bias)


class Mlp(nn.Sequential):
    """An `nn.Sequential` that applies its linear layers and activations without a module call, which takes longer.

    Any other layer is called as usual, and so is one with a hook.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips a branch only on this condition alone)
            if input.is_cpu and not torch.is_autocast_enabled("cpu"):
                return self._directly(input)
        for layer in self:
            input = layer(input)
        return input

    @torch.jit.unused
    def _directly(self, input: Tensor) -> Tensor:
        for layer in self:
            kind, own = type(layer), vars(layer)
            if own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"]:
                input = layer(input)
            elif kind is nn.Linear or kind is Float32Linear:
                input = F.linear(input, own["_parameters"]["weight"], own["_parameters"]["bias"])
            else:
                input = input.tanh() if kind is nn.Tanh else input.relu() if kind is nn.ReLU else layer(input)
        return input


class ParallelLinear(nn.Module):
    """`count` independent linear layers as one batched product, each initialised as an `nn.Linear` is.

    Samples are columns, which a CPU multiplies faster by a thin layer: it takes (count, inputs, n), or (inputs, n) for
    all alike, and gives (count, outputs, n).
    """

    def __init__(self, count: int, inputs: int, outputs: int, in_float32: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, outputs, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.bias = nn.Parameter(torch.empty(count, outputs, 1).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.in_float32 = in_float32  # as `Float32Linear`

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if input.dim() == 2:
            input = input.expand(weight.shape[0], -1, -1)
        if not torch.jit.is_scripting():  # noqa: SIM102 (as in `Mlp`)
            if self.in_float32 and torch.is_autocast_enabled(input.device.type):
                with torch.autocast(input.device.type, enabled=False):
                    return torch.baddbmm(self.bias, weight, input.float())
        return torch.baddbmm(self.bias, weight, input)


class WideLinear(nn.Linear):
    """A linear layer with far more units than a batch has samples, where a CPU is faster at the transposed product."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or input.dim() != 2 or self.bias is None:
            return F.linear(input, self.weight, self.bias)
        return torch.addmm(self.bias.unsqueeze(1), self.weight, input.T).T


class PatchConv2d(nn.Conv2d):
    """A convolution of `input * input_scale`, for images of any type. It scales its weights, which are fewer.

    Where deep patches tile the image, a CPU is faster at one matrix product over them.
    """

    def __init__(
        self, inputs: int, outputs: int, kernel_size: int, stride: int, input_scale: float = 1, padding: int = 0
    ) -> None:
        super().__init__(inputs, outputs, kernel_size, stride, padding)
        self.input_scale = input_scale

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight if self.input_scale == 1 else self.weight * self.input_scale
        (n, depth, height, width), size = input.shape, self.kernel_size[0]
        if not input.is_floating_point():
            input = input.to(weight.dtype, memory_format=torch.channels_last)
        tiles = size == self.stride[0] and self.padding[0] == height % size == width % size == 0
        if not input.is_cpu or depth < 16 or not tiles:
            return F.conv2d(input, weight, self.bias, self.stride, self.padding)
        strips = input.permute(0, 2, 3, 1).reshape(-1, size, width // size, size * depth)
        patches = strips.transpose(1, 2).reshape(-1, size * size * depth)
        output = F.linear(patches, weight.permute(0, 2, 3, 1).flatten(1), self.bias)
        return output.view(n, height // size, width // size, -1).permute(0, 3, 1, 2)


class ImageLayerNorm(nn.LayerNorm):
    """Normalises (n, C, H, W) over all of (C, H, W), or over (C) at each pixel, and leaves it channels-last."""

    def forward(self, input: Tensor) -> Tensor:
        gain, bias = self.weight.movedim(0, -1), self.bias.movedim(0, -1)
        return F.layer_norm(input.movedim(1, -1), gain.shape, gain, bias, self.eps).movedim(-1, 1)


def channels_last(module: nn.Module) -> None:
    """Store the convolutions' weights in the layout that oneDNN and tensor cores are fastest on."""
    module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
