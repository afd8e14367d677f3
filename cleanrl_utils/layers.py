"""Faster layers and layouts. They compute what the plain ones do, and save the same state dict."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Float32Linear(nn.Linear):
    """A linear layer that stays in fp32 under `--precision bf16`, whose 8 bits would blur close outputs."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting() or input.is_meta:  # which have no autocast
            return F.linear(input, self.weight, self.bias)
        if not torch.is_autocast_enabled(input.device.type):  # switching it off takes longer than a small layer
            return F.linear(input.float(), self.weight, self.bias)
        with torch.autocast(input.device.type, enabled=False):
            return F.linear(input.float(), self.weight, self.bias)


class WideLinear(nn.Linear):
    """A linear layer with far more units than a batch has samples, where a CPU is faster at the transposed product."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or input.dim() != 2 or self.bias is None:
            return F.linear(input, self.weight, self.bias)
        return torch.addmm(self.bias.unsqueeze(1), self.weight, input.T).T


class PatchConv2d(nn.Conv2d):
    """An unpadded convolution of `input * input_scale`, for images of any type. It scales its weights, which are fewer.

    Where deep patches tile the image, a CPU is faster at one matrix product over them.
    """

    def __init__(self, inputs: int, outputs: int, kernel_size: int, stride: int, input_scale: float = 1) -> None:
        super().__init__(inputs, outputs, kernel_size, stride)
        self.input_scale = input_scale

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight if self.input_scale == 1 else self.weight * self.input_scale
        (n, depth, height, width), size = input.shape, self.kernel_size[0]
        if not input.is_floating_point():
            input = input.to(weight.dtype, memory_format=torch.channels_last)
        if not input.is_cpu or depth < 16 or size != self.stride[0] or height % size or width % size:
            return F.conv2d(input, weight, self.bias, self.stride)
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
