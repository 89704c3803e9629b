"""Keys on their way into a 4-bit cache: rotated to spread outliers, scaled by row, and packed two to a byte."""

import torch


def int4_cache(keys, rotation):
    rotated = (keys @ rotation).float()
    scale = rotated.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 7
    codes = ((rotated / scale).round() + 8).to(torch.uint8)
    return codes[..., ::2] << 4 | codes[..., 1::2], scale


def get_inputs():
    return [torch.randn(8, 8, 4096, 128, dtype=torch.bfloat16), torch.randn(128, 128).sign().bfloat16() / 128**0.5]
