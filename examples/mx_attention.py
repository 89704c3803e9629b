"""Causal attention on MX-format queries and keys, with full precision near the diagonal."""

import torch


def from_mx(codes, exponents, dtype):
    """32 fp8 numbers share one power of two."""
    blocks = codes.to(dtype).unflatten(-1, (-1, 32))
    return (blocks * torch.exp2(exponents.to(dtype) - 127)[..., None]).flatten(-2)


def mx_attention(q, q_codes, q_exponents, k, k_codes, k_exponents, v):
    query, key = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
    behind = query[:, None] - key
    coarse = from_mx(q_codes, q_exponents, q.dtype) @ from_mx(k_codes, k_exponents, q.dtype).mT
    scores = torch.where(behind < 128, q @ k.mT, coarse).float() * q.shape[-1] ** -0.5
    return scores.masked_fill(behind < 0, -torch.inf).softmax(-1).to(v.dtype) @ v


def to_mx(x):
    blocks = x.float().unflatten(-1, (-1, 32))
    exponents = blocks.abs().amax(-1).log2().floor() - 7
    return (blocks / exponents.exp2()[..., None]).flatten(-2).to(torch.float8_e4m3fn), (exponents + 127).byte()


def get_inputs():
    q, k, v = (torch.randn(2, 16, 4096, 128, dtype=torch.bfloat16) for _ in range(3))
    return [q, *to_mx(q), k, *to_mx(k), v]
