"""A linear layer on fp8 activations and weights, with a scale for each row of either."""

import torch


def fp8_linear(x, weight, x_scale, weight_scale):
    return x.to(x_scale.dtype) @ weight.to(x_scale.dtype).T * x_scale * weight_scale


def get_inputs():
    x, weight = (torch.randn(rows, 4096).to(torch.float8_e4m3fn) for rows in (8192, 4096))
    return [x, weight, torch.rand(8192, 1).bfloat16(), torch.rand(1, 4096).bfloat16() / 64]
