"""Causal attention, as plain mathematics."""

import torch


def attention(q, k, v):
    scores = (q @ k.mT).float() * q.shape[-1] ** -0.5
    query, key = (torch.arange(n, device=q.device) for n in scores.shape[-2:])
    weights = scores.masked_fill(key > query[:, None], -torch.inf).softmax(-1)
    return weights.to(v.dtype) @ v


def get_inputs():
    return [torch.randn(2, 32, 4096, 128, dtype=torch.bfloat16) for _ in range(3)]
