"""Reductions. Several dimensions are reduced as one flattened axis."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from nautilus.frontend.builder import Operation
from nautilus.frontend.rules.pointwise import is_infinite, power
from nautilus.frontend.values import Body, Index, Shape, Value, element, reindex, rounded
from nautilus.ir.build import apply, cast, const, fresh_axis, reduce, unflatten, where
from nautilus.ir.expr import Expr
from nautilus.ir.ops import arithmetic_type
from nautilus.ir.sizes import Size, product

aten, prims = torch.ops.aten, torch.ops.prims
Dims = int | Sequence[int] | None


def narrow_type(dtype: torch.dtype) -> torch.dtype | None:
    """The `operands` of a sum over terms that eager holds in `dtype`."""
    return dtype if dtype in (torch.bfloat16, torch.float16) else None


@dataclass(frozen=True)
class Rows:
    """A shape seen as rows along `dims`. A statistic of the rows has the shape `kept`, and so broadcasts."""

    shape: Shape
    dims: tuple[int, ...]

    @classmethod
    def of(cls, x: Value, dims: Dims) -> "Rows":
        chosen = {x.dim(dim) for dim in ([dims] if isinstance(dims, int) else dims or range(x.rank))}
        return cls(x.shape, tuple(dim for dim in range(x.rank) if dim in chosen))

    @property
    def length(self) -> Size:
        return product(self.shape[dim] for dim in self.dims)

    @property
    def kept(self) -> Shape:
        return tuple(1 if dim in self.dims else size for dim, size in enumerate(self.shape))

    def reduced(self, reducer: str, term: Body, operands: torch.dtype | None = None) -> Body:
        """The reduction of `term` over each row, at an index with or without the reduced dimensions."""

        def body(i: Index) -> Expr:
            axis, rest = fresh_axis(self.length), iter(i)
            along = dict(zip(self.dims, unflatten(axis, [self.shape[dim] for dim in self.dims]), strict=True))
            if len(i) == len(self.shape):
                rest = (at for dim, at in enumerate(i) if dim not in along)
            index = tuple(along.get(dim) or next(rest) for dim in range(len(self.shape)))
            return reduce(reducer, axis, term(index), operands)

        return body

    def averaged(self, term: Body, correction: Any = 0, operands: torch.dtype | None = None) -> Body:
        def body(i: Index) -> Expr:
            total = self.reduced("sum", term, operands)(i)
            count = const(self.length, total.dtype)
            return total / (apply("max", count - element(correction, (), total.dtype), 0) if correction else count)

        return body

    def statistic(self, op: Operation, role: str, dtype: torch.dtype, body: Body) -> Value:
        return op.part(role, self.kept, arithmetic_type(dtype), body)

    def moments(self, op: Operation, x: Value, correction: Any = 0) -> tuple[Value, Value]:
        """The mean and the variance, which is centred so that nothing cancels."""
        mean = self.statistic(op, "mean", x.dtype, self.averaged(x.at))
        spread = self.averaged(lambda i: (x.at(i) - mean.at(i)) * (x.at(i) - mean.at(i)), correction)
        return mean, self.statistic(op, "variance", x.dtype, spread)

    def exponentials(self, op: Operation, x: Value) -> tuple[Value, Value, Value]:
        """The maximum `m` of each row, `exp(x - m)`, and its sum."""
        wide = arithmetic_type(op.dtype)
        peak = self.statistic(op, "max", wide, self.reduced("max", lambda i: element(x, i, wide)))
        weights = op.part("exp", x.shape, wide, lambda i: apply("exp", element(x, i, wide) - peak.at(i)))
        return peak, weights, self.statistic(op, "sum", wide, self.reduced("sum", weights.at))


def as_result(op: Operation, statistic: Value, which: int = 0, then: Callable[[Expr], Expr] = lambda e: e) -> Value:
    """A statistic as one of the results, which may lack its dimensions of size 1."""
    shape = op.shape_of(which)
    return op.result(lambda i: then(statistic.at(reindex(i, shape, statistic.shape))), which)


def _plain(reducer: str, op: Operation, x: Value, dims: Dims = None, *_: Any) -> Value:
    return op.result(Rows.of(x, dims).reduced(reducer, lambda i: rounded(x, i, op.dtype), narrow_type(x.dtype)))


def _whole(reducer: str, op: Operation, x: Value, *_: Any) -> Value:
    return _plain(reducer, op, x)


def _mean(op: Operation, x: Value, dims: Dims = None, *_: Any) -> Value:
    return op.result(Rows.of(x, dims).averaged(lambda i: rounded(x, i, op.dtype), operands=narrow_type(x.dtype)))


def _truth(reducer: str, op: Operation, x: Value, dims: Dims = None, *_: Any) -> Value:
    rows = Rows(x.shape, ()) if dims == [] else Rows.of(x, dims)
    return op.result(rows.reduced(reducer, lambda i: element(x, i, torch.bool)))


def _position(reducer: str, op: Operation, x: Value, dim: Dims, *_: Any) -> Value:
    scores = torch.int32 if x.dtype == torch.bool else x.dtype
    last = len(op.fakes) - 1
    return op.result(Rows.of(x, dim).reduced(reducer, lambda i: element(x, i, scores)), last, "index" if last else "")


def _extreme(reducer: str, op: Operation, x: Value, dim: int, _: bool) -> tuple[Value, Value]:
    return _plain(reducer, op, x, dim), _position(f"arg{reducer}", op, x, dim)


def _spread(root: bool, op: Operation, x: Value, dims: Dims, correction: Any, *_: Any) -> Value | tuple[Value, Value]:
    mean, variance = Rows.of(x, dims).moments(op, x, 1 if correction is None else correction)
    spread = as_result(op, variance, then=lambda e: apply("sqrt", e) if root else e)
    return spread if len(op.fakes) == 1 else (spread, as_result(op, mean, 1))


def _logsumexp(op: Operation, x: Value, dims: Dims, _: bool) -> Value:
    peak, _weights, total = Rows.of(x, dims).exponentials(op, x)
    peak, total = peak.reshaped(op.shape), total.reshaped(op.shape)
    return op.result(lambda i: where(is_infinite(peak.at(i)), peak.at(i), apply("log", total.at(i)) + peak.at(i)))


def _vector_norm(op: Operation, x: Value, order: float, dims: Dims, *_: Any) -> Value:
    rows, wide = Rows.of(x, dims), arithmetic_type(op.dtype)

    def term(i: Index) -> Expr:
        value = element(x, i, wide)
        if order == 0:
            return cast(apply("ne", value, 0), wide)
        size = value if order == 2 else apply("abs", value)
        return size if math.isinf(order) else power(size, const(order, wide))

    total = rows.reduced({math.inf: "max", -math.inf: "min"}.get(order, "sum"), term)
    return op.result(total if order == 0 or math.isinf(order) else lambda i: power(total(i), const(1 / order, wide)))


RULES: dict[Any, Callable[..., Any]] = {
    aten.sum.default: partial(_whole, "sum"),
    aten.sum.dim_IntList: partial(_plain, "sum"),
    prims.sum: partial(_plain, "sum"),
    aten.prod.default: partial(_whole, "prod"),
    aten.prod.dim_int: partial(_plain, "prod"),
    aten.mean.default: lambda op, x, _: _mean(op, x),
    aten.mean.dim: _mean,
    aten.amax: partial(_plain, "max"),
    aten.amin: partial(_plain, "min"),
    aten.max.default: partial(_whole, "max"),
    aten.min.default: partial(_whole, "min"),
    aten.max.dim: partial(_extreme, "max"),
    aten.min.dim: partial(_extreme, "min"),
    aten.argmax: partial(_position, "argmax"),
    aten.argmin: partial(_position, "argmin"),
    aten.any: partial(_truth, "max"),
    aten.all: partial(_truth, "min"),
    aten.var.correction: partial(_spread, False),
    aten.var_mean.correction: partial(_spread, False),
    aten.std.correction: partial(_spread, True),
    aten.std_mean.correction: partial(_spread, True),
    prims.var: partial(_spread, False),
    aten.logsumexp: _logsumexp,
    aten.linalg_vector_norm: _vector_norm,
}
