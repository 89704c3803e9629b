"""A linear layer whose weights are 4-bit codes into a table, with a scale for each 64."""

import torch


def nf4_linear(x, packed, scales, table):
    codes = torch.stack((packed >> 4, packed & 15), -1).flatten(-2)
    blocks = table[codes.long()].unflatten(-1, (-1, 64)) * scales[..., None]
    return x @ blocks.flatten(-2).to(x.dtype).T


def get_inputs():
    packed = torch.randint(256, (8192, 4096), dtype=torch.uint8)
    return [torch.randn(1, 8192, dtype=torch.bfloat16), packed, torch.rand(8192, 128) / 50, torch.linspace(-1, 1, 16)]
