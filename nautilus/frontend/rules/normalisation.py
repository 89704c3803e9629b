"""Softmax and the norms, written out as a person would write them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nautilus.frontend.builder import Operation
from nautilus.frontend.rules.reductions import Rows, as_result
from nautilus.frontend.values import Index, Value, element
from nautilus.ir.build import apply, where
from nautilus.ir.expr import Expr
from nautilus.ir.sizes import Size

aten = torch.ops.aten


def _softmax(op: Operation, x: Value, dim: int, _: Any) -> Value:
    _peak, weights, total = Rows.of(x, dim).exponentials(op, x)
    return op.result(lambda i: weights.at(i) / total.at(i))


def _safe_softmax(op: Operation, x: Value, dim: int, _: Any) -> Value:
    peak, weights, total = Rows.of(x, dim).exponentials(op, x)
    return op.result(lambda i: where(apply("eq", peak.at(i), -math.inf), 0, weights.at(i) / total.at(i)))


def _log_softmax(op: Operation, x: Value, dim: int, _: Any) -> Value:
    peak, _weights, total = Rows.of(x, dim).exponentials(op, x)
    return op.result(lambda i: (element(x, i, op.dtype) - peak.at(i)) - apply("log", total.at(i)))


def _layer_norm(
    op: Operation, x: Value, shape: Sequence[Size], gain: Value | None, bias: Value | None, eps: Any
) -> tuple[Value, ...]:
    rows = Rows.of(x, range(x.rank - len(shape), x.rank))
    mean, variance, centred = rows.moments(op, x)
    scale = rows.statistic(op, "rstd", x.dtype, lambda i: apply("rsqrt", variance.at(i) + element(eps, i, x.dtype)))

    def body(i: Index) -> Expr:
        value = centred(i) * scale.at(i)
        value = value if gain is None else value * element(gain, i, x.dtype)
        return value if bias is None else value + element(bias, i, x.dtype)

    return op.result(body), as_result(op, mean, 1), as_result(op, scale, 2)


RULES: dict[Any, Callable[..., Any]] = {
    aten._softmax: _softmax,
    aten._safe_softmax: _safe_softmax,
    aten._log_softmax: _log_softmax,
    aten.native_layer_norm: _layer_norm,
}
