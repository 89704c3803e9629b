"""A mixture-of-experts layer. Each token picks its weights, and Nautilus groups the tokens that pick alike."""

import torch
import torch.nn.functional as F


def mixture_of_experts(x, experts, shares, gate, up, down):
    column = x[:, None, :, None]
    hidden = F.silu(gate[experts] @ column) * (up[experts] @ column)
    return ((down[experts] @ hidden).squeeze(-1) * shares[..., None]).sum(1)


def get_inputs():
    shares, experts = torch.randn(4096, 32).softmax(-1).topk(2)
    gate, up, down = (torch.randn(32, *shape) / 40 for shape in [(1024, 2048), (1024, 2048), (2048, 1024)])
    return [torch.randn(4096, 2048).bfloat16(), experts, *(t.bfloat16() for t in (shares, gate, up, down))]
