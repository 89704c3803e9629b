"""Operations that make a whole sequence from a sequence: running reductions, a linear recurrence, and sorting."""

import math
from collections.abc import Callable, Sequence

import torch

from nautilus.ir.build import apply, where
from nautilus.ir.expr import Expr
from nautilus.ir.ops import REDUCERS


def solved_recurrence(decay: torch.Tensor, inflow: torch.Tensor, dim: int) -> torch.Tensor:
    """h[t] = decay[t]·h[t - 1] + inflow[t], by doubling the distance that each element has taken in."""
    a, h = (tensor.movedim(dim, 0) for tensor in torch.broadcast_tensors(decay, inflow))
    for reach in (1 << n for n in range(max(len(h) - 1, 0).bit_length())):
        h = torch.cat([h[:reach], torch.addcmul(h[reach:], a[reach:], h[:-reach])])
        a = torch.cat([a[:reach], a[reach:] * a[:-reach]])
    return torch.movedim(h, 0, dim)


# The meaning of each in torch, along a dimension.
SERIES: dict[str, Callable[..., torch.Tensor]] = {
    "sum": lambda x, dim: x.cumsum(dim, dtype=x.dtype),
    "prod": lambda x, dim: x.cumprod(dim, dtype=x.dtype),
    "max": lambda x, dim: x.cummax(dim).values,
    "min": lambda x, dim: x.cummin(dim).values,
    "logsumexp": torch.logcumsumexp,
    "recurrence": solved_recurrence,
    "sorted": lambda x, dim: x.sort(dim, descending=True).values,  # of integers
}


def combined(op: str, earlier: Sequence[Expr], later: Sequence[Expr]) -> tuple[Expr, ...]:
    """Two neighbouring stretches of a scan as one. The last of the values is the scan's own."""
    a, b = earlier[-1], later[-1]
    if op == "recurrence":
        return earlier[0] * later[0], apply("fma", later[0], a, b)
    if op == "logsumexp":
        larger = apply("max", a, b)
        total = larger + apply("log1p", apply("exp", -apply("abs", a - b)))
        return (where(apply("eq", apply("abs", larger), math.inf), larger, total),)
    return (apply(REDUCERS[op].combine, a, b),)
