"""Short convolutions, each with a bias and an activation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workload import Draw, Workload


def causal_depthwise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.conv1d(x, weight, bias, padding=3, groups=x.shape[1])[..., : x.shape[-1]])


def depthwise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(x, weight, bias, padding=1, groups=x.shape[1]).relu()


def few_channels(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.hardswish(F.conv2d(x, weight, bias))


def images(d: Draw, dtype: torch.dtype, layout: torch.memory_format) -> tuple[Tensor, ...]:
    x, weight = d.normal(64, 8, 128, 128, dtype=dtype), d.normal(64, 8, 3, 3, dtype=dtype)
    return x.contiguous(memory_format=layout), weight.contiguous(memory_format=layout), d.normal(64, dtype=dtype)


WORKLOADS = {
    "causal_depthwise": Workload(
        "rows", causal_depthwise, lambda d: (d.normal(8, 2048, 4096), d.normal(2048, 1, 4), d.normal(2048))
    ),
    "depthwise": Workload(
        "rows", depthwise, lambda d: (d.normal(32, 64, 128, 128), d.normal(64, 1, 3, 3), d.normal(64))
    ),
    "few_channels_last": Workload("gemm", few_channels, lambda d: images(d, torch.bfloat16, torch.channels_last)),
    "few_channels_float32": Workload("gemm", few_channels, lambda d: images(d, torch.float32, torch.contiguous_format)),
}
