"""Alpha compositing: each sample is seen through all that lie before it."""

import torch


def composite(alpha, colour):
    transmitted = torch.cumprod(1 - alpha, -1) / (1 - alpha)
    return ((alpha * transmitted)[..., None] * colour).sum(-2)


def get_inputs():
    return [torch.rand(262144, 128) / 10, torch.rand(262144, 128, 3)]
