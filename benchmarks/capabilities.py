"""Scans, iteration, routing and low-bit numbers, from examples/: `--suite benchmarks.capabilities`.

Where the plain form cannot run at full size, eager runs it in pieces or in another form to give the reference.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.suite import qkv
from benchmarks.workload import Draw, Workload
from examples.entmax_attention import entmax_attention
from examples.fp8_linear import fp8_linear
from examples.int4_cache import int4_cache
from examples.mixture_of_experts import mixture_of_experts
from examples.modular_matmul import PRIME, modular_matmul
from examples.mx_attention import mx_attention, to_mx
from examples.selective_scan import selective_scan
from examples.sinkhorn import sinkhorn

Inputs = Callable[[Draw], tuple[Tensor, ...]]


def batch_by_batch(x: Tensor, step: Tensor, rate: Tensor, entry: Tensor, readout: Tensor) -> Tensor:
    parts = zip(*(tensor.split(1) for tensor in (x, step, entry, readout)), strict=True)
    return torch.cat([selective_scan(x, step, rate, entry, readout) for x, step, entry, readout in parts])


def log_step_scan(x: Tensor, step: Tensor, rate: Tensor, entry: Tensor, readout: Tensor) -> Tensor:
    decay, state = torch.exp(step[..., None].float() * rate), (step.float() * x)[..., None] * entry[:, :, None]
    for reach in (1 << n for n in range((x.shape[1] - 1).bit_length())):
        earlier = (0, 0, 0, 0, reach, -reach)
        decay, state = decay * F.pad(decay, earlier, value=1.0), state + decay * F.pad(state, earlier)
    return (state * readout[:, :, None]).sum(-1).to(x.dtype)


def expert_by_expert(x: Tensor, experts: Tensor, shares: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    outputs = x.new_empty(*experts.shape, x.shape[-1])
    for expert in range(len(gate)):
        tokens, slots = torch.where(experts == expert)
        outputs[tokens, slots] = (F.silu(x[tokens] @ gate[expert].T) * (x[tokens] @ up[expert].T)) @ down[expert].T
    return (outputs * shares[..., None]).sum(1)


def by_grouped_mm(x: Tensor, experts: Tensor, shares: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    chosen, order = experts.flatten().sort()
    ends = torch.searchsorted(chosen, torch.arange(len(gate), device=x.device), right=True, out_int32=True)
    rows = x[order // experts.shape[1]]
    hidden = F.silu(torch._grouped_mm(rows, gate.mT, ends)) * torch._grouped_mm(rows, up.mT, ends)
    outputs = torch.empty_like(rows).index_copy(0, order, torch._grouped_mm(hidden, down.mT, ends))
    return (outputs.view(*experts.shape, -1) * shares[..., None]).sum(1)


def by_scaled_mm(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor) -> Tensor:
    return torch._scaled_mm(x, weight.T, x_scale.float(), weight_scale.float(), out_dtype=torch.bfloat16)


def compiled(name: str, fn: Callable[..., Any]) -> dict[str, Callable[[], Callable[..., Any]]]:
    return {name: lambda: torch.compile(fn, dynamic=False)}


def routed(tokens: int, skew: float, width: int) -> Inputs:
    def inputs(d: Draw) -> tuple[Tensor, ...]:
        favour = skew * torch.arange(1, 33, device=d.device).log()
        shares, experts = (d.normal(tokens, 32, dtype=torch.float32) - favour).softmax(-1).topk(2)
        weights = d.weight(32, width // 2, width), d.weight(32, width // 2, width), d.weight(32, width, width // 2)
        return d.normal(tokens, width), experts, shares.bfloat16(), *weights

    return inputs


def workloads(length: int, width: int) -> dict[str, Workload]:
    """At a sequence `length`, with `width` features in a model's stream."""
    batch, heads = max(length // 512, 1), max(width // 128, 1)

    def scanned(d: Draw) -> tuple[Tensor, ...]:
        steps = d.uniform(batch, length, width, dtype=torch.bfloat16) / 10
        entry, readout = d.normal(batch, length, 16), d.normal(batch, length, 16)
        return d.normal(batch, length, width), steps, -d.uniform(width, 16), entry, readout

    def in_fp8(d: Draw) -> tuple[Tensor, ...]:
        x, weight = (d.normal(rows, 2 * width).to(torch.float8_e4m3fn) for rows in (2 * length, 2 * width))
        return x, weight, d.uniform(len(x), 1).bfloat16(), d.uniform(1, len(weight)).bfloat16() / 64

    def in_mx(d: Draw) -> tuple[Tensor, ...]:
        q, k, v = qkv(1, heads, heads, length, length, 128)(d)
        return q, *to_mx(q), k, *to_mx(k), v

    scores = heads * length * length
    found = {
        "selective_scan": Workload(
            "rows", selective_scan, scanned, libraries=compiled("log-step", log_step_scan), reference=batch_by_batch
        ),
        "sinkhorn": Workload("pairwise", sinkhorn, lambda d: (d.uniform(2 * length, 2 * length),)),
        "entmax_attention": Workload(
            "prefill", entmax_attention, qkv(1, heads, heads, length, length, 64), 128 * scores
        ),
        "fp8_linear": Workload(
            "gemm", fp8_linear, in_fp8, 8 * length * width**2, libraries={"scaled_mm": lambda: by_scaled_mm}
        ),
        "mx_attention": Workload("prefill", mx_attention, in_mx, 256 * scores),
        "int4_cache": Workload("rows", int4_cache, lambda d: (d.normal(batch, 8, length, 128), d.weight(128, 128))),
        "modular_matmul": Workload(
            "gemm", modular_matmul, lambda d: tuple(d.integers(PRIME, length // 4, length // 4) for _ in range(2))
        ),
    }
    peer = compiled("grouped_mm", by_grouped_mm)
    for tokens in (16, 256, length):
        for name, skew in (("even", 0.0), ("skewed", 1.0)):
            inputs = routed(tokens, skew, width)
            found[f"experts_{tokens}_{name}"] = Workload(
                "gemm", mixture_of_experts, inputs, 6 * tokens * width**2, libraries=peer, reference=expert_by_expert
            )
    return found


WORKLOADS = workloads(4096, 2048)
