"""Tensors made from nothing: definitions with no loads."""

from collections.abc import Callable
from typing import Any

import torch

from nautilus.frontend.builder import Operation
from nautilus.frontend.values import Index, Value, element, rounded
from nautilus.ir.build import apply
from nautilus.ir.expr import Expr

aten, prims = torch.ops.aten, torch.ops.prims


def _filled(op: Operation, value: Any) -> Value:
    return op.result(lambda i: rounded(value, i, op.dtype))


def _arange(op: Operation, start: Any, step: Any) -> Value:
    real = any(isinstance(n, float) or (isinstance(n, Expr) and n.dtype.is_floating_point) for n in (start, step))
    counted_in = torch.float64 if real and op.dtype.is_floating_point else torch.int64

    def body(i: Index) -> Expr:
        first, position, stride = (element(n, (), counted_in) for n in (start, i[0], step))
        return rounded(first + position * stride, (), op.dtype)

    return op.result(body)


# Any value will do for an empty tensor, and zeros repeat bit for bit.
_ZEROS = (
    aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten.empty, aten.empty_like, aten.empty_strided,
    aten.empty_permuted, aten.new_empty, aten.new_empty_strided, aten._efficientzerotensor,
)  # fmt: skip

RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_ZEROS, lambda op, *_: _filled(op, 0)),
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), lambda op, *_: _filled(op, 1)),
    **dict.fromkeys((aten.full, aten.full_like, aten.fill), lambda op, like, value, *_: _filled(op, value)),
    aten.new_full: lambda op, like, shape, value, *_: _filled(op, value),
    aten.scalar_tensor: lambda op, value, *_: _filled(op, value),
    aten.arange.default: lambda op, *_: _arange(op, 0, 1),
    aten.arange.start: lambda op, start, *_: _arange(op, start, 1),
    aten.arange.start_step: lambda op, start, end, step, *_: _arange(op, start, step),
    prims.iota: lambda op, length, start, step, *_: _arange(op, start, step),
    aten.eye: lambda op, *_: op.result(lambda i: apply("eq", *i)),
}
