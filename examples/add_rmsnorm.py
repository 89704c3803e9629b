"""A residual connection and the norm that follows it, with two results."""

import torch


def add_rmsnorm(x, residual, gain, eps=1e-6):
    total = x + residual
    wide = total.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * gain, total


def get_inputs():
    return [torch.randn(shape, dtype=torch.bfloat16) for shape in ((16384, 4096), (16384, 4096), (4096,))]
