"""The benchmark functions at small, ragged sizes."""

import torch

from benchmarks.suite import NF4, WORKLOADS, qkv
from benchmarks.workload import Draw


def _int4_cache(d):
    return d.integers(256, 1, 2, 150, 16, dtype=torch.uint8), d.uniform(1, 2, 150, 1, dtype=torch.bfloat16) / 3


SMALL_INPUTS = {
    "attn_global": qkv(1, 2, 2, 70, 150, 32),
    "attn_causal_gqa": qkv(1, 4, 2, 150, 150, 32),
    "attn_vit": qkv(1, 1, 1, 77, 77, 80),
    "attn_alibi": qkv(1, 2, 2, 150, 150, 16),
    "attn_softcap": qkv(1, 1, 1, 150, 150, 16),
    "attn_sigmoid": qkv(1, 1, 1, 150, 150, 16),
    "attn_differential": lambda d: (*(d.normal(1, 1, 150, 16) for _ in range(4)), d.normal(1, 1, 150, 32)),
    "decode_gqa_b1": qkv(1, 8, 2, 1, 300, 32),
    "decode_qk_norm": lambda d: (*qkv(1, 8, 2, 1, 300, 32)(d), d.normal(32), d.normal(32)),
    "decode_latent": lambda d: (d.normal(1, 5, 576), d.normal(1, 100, 576)),
    "decode_int4_kv": lambda d: (d.normal(1, 8, 1, 32), *_int4_cache(d), *_int4_cache(d)),
    "rmsnorm_linear": lambda d: (d.normal(7, 300), d.normal(300), d.weight(50, 300)),
    "rmsnorm_swiglu": lambda d: (d.normal(7, 300), d.normal(300), d.weight(50, 300), d.weight(50, 300)),
    "lora": lambda d: (d.normal(7, 300), d.weight(50, 300), d.weight(16, 300), d.weight(50, 16)),
    "nf4_linear": lambda d: (
        d.normal(1, 256),
        d.integers(256, 37, 128, dtype=torch.uint8),
        d.uniform(37, 4) / 50,
        torch.tensor(NF4, device=d.device),
    ),
    "swiglu_prefill": lambda d: (d.normal(70, 100), d.weight(90, 100), d.weight(90, 100)),
    "linear_gelu": lambda d: (d.normal(70, 100), d.weight(90, 100), d.normal(90)),
    "linear_cross_entropy": lambda d: (d.normal(37, 96), d.weight(301, 96), d.integers(301, 37)),
    "linear_kl": lambda d: (d.normal(37, 32), d.weight(301, 32), d.normal(37, 96), d.weight(301, 96)),
    "softmax_long": lambda d: (d.normal(3, 1001),),
    "add_rmsnorm": lambda d: (d.normal(5, 300), d.normal(5, 300), d.normal(300)),
    "cross_entropy": lambda d: (d.normal(5, 1001), d.integers(1001, 5)),
    "sinkhorn_step": lambda d: (d.uniform(70, 90), d.uniform(90)),
    "sinkhorn_points": lambda d: (d.uniform(70, 3), d.uniform(90, 3), d.uniform(90)),
    "nearest_centroid": lambda d: (d.normal(70, 32), d.normal(150, 32)),
    "linear_attention": qkv(1, 2, 2, 150, 150, 16),
}


def small(name, device="cpu"):
    return WORKLOADS[name].fn, SMALL_INPUTS[name](Draw(device, 0))
