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
        return lambda i: self._divided(self.reduced("sum", term, operands)(i), correction)

    def _divided(self, total: Expr, correction: Any) -> Expr:
        count = const(self.length, total.dtype)
        return total / (apply("max", count - element(correction, (), total.dtype), 0) if correction else count)

    def statistic(self, op: Operation, role: str, dtype: torch.dtype, body: Body) -> Value:
        return op.part(role, self.kept, arithmetic_type(dtype), body)

    def moments(self, op: Operation, x: Value, correction: Any = 0) -> tuple[Value, Value, Body]:
        """The mean, the variance, and each element less the mean.

        What the rounded mean leaves is averaged again, as the mean's last place may be all that a row varies by.
        """
        rough = self.statistic(op, "mean", x.dtype, self.averaged(x.at))

        def offset(i: Index) -> Expr:
            return x.at(i) - rough.at(i)

        def square(i: Index) -> Expr:
            return offset(i) * offset(i)

        if self._averages_exactly(x.dtype):
            return rough, self.statistic(op, "variance", x.dtype, self.averaged(square, correction)), offset
        rest = self.statistic(op, "rest", x.dtype, self.averaged(offset))

        def mean(i: Index) -> Expr:
            return rough.at(i) + where(apply("eq", rest.at(i), rest.at(i)), rest.at(i), 0)

        def variance(i: Index) -> Expr:
            excess = rest.at(i) * rest.at(i) * const(self.length, rest.dtype)
            return self._divided(apply("max", self.reduced("sum", square)(i) - excess, 0), correction)

        found = (self.statistic(op, role, x.dtype, body) for role, body in (("centre", mean), ("variance", variance)))
        return next(found), next(found), lambda i: offset(i) - rest.at(i)

    def _averages_exactly(self, dtype: torch.dtype) -> bool:
        """Whether float32 holds the sum of a constant row, and the reciprocal of its length."""
        length = self.length if isinstance(self.length, int) else 0
        return bool(narrow_type(dtype)) and length.bit_count() == 1 and length <= torch.finfo(dtype).eps * 2**23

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
    mean, variance, _centred = Rows.of(x, dims).moments(op, x, 1 if correction is None else correction)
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
