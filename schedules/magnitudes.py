"""Bounds on a large value, such as a matrix of scores, from the largest magnitudes of the smaller ones behind it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from nautilus.errors import Unsupported
from nautilus.ir.build import apply, cast, const, fresh_axis, joined, reduce, substitute, unflatten
from nautilus.ir.expr import Axis, Const, Expr, Map, Reduce, Series, in_order, is_map, tensors_read, walk
from nautilus.ir.sizes import Bucket, product
from nautilus.schedules.canonical import canonical

ZERO, ROUNDING = const(0, torch.float32), 2.0**-8


@dataclass(frozen=True)
class Range:
    """From `low − spread` to `high + spread`. The spread is a scalar that depends on data, and is not rounded up."""

    low: float
    high: float
    spread: Expr = ZERO

    def __add__(self, other: "Range") -> "Range":
        return Range(self.low + other.low, self.high + other.high, _sum(self.spread, other.spread))

    def __mul__(self, factor: float) -> "Range":
        low, high = sorted((self.low * factor, self.high * factor))
        return Range(low, high, self.spread * abs(factor))

    def joined(self, other: "Range", low: Callable[..., float], high: Callable[..., float]) -> "Range":
        return Range(low(self.low, other.low), high(self.high, other.high), apply("max", self.spread, other.spread))

    @property
    def magnitude(self) -> Expr:
        return _sum(self.spread, const(max(abs(self.low), abs(self.high)), torch.float32))

    @property
    def rounded(self) -> "Range":
        return Range(self.low - ROUNDING * abs(self.low), self.high + ROUNDING * abs(self.high), self.spread)


def _sum(*parts: Expr) -> Expr:
    return joined("add", (part for part in parts if part is not ZERO), ZERO)


def is_measurable(value: Expr) -> bool:
    """Whether a pass of its own may compute it everywhere, in any order."""
    return not any(isinstance(node, Series) or is_map(node, "checked") for node in walk(value))


def largest(value: Expr) -> Expr:
    """Over all of its axes, as one."""
    value, _ = canonical(value)
    axes = in_order(value.free)
    flat = fresh_axis(product(axis.size for axis in axes))
    index = unflatten(flat, [axis.size for axis in axes])
    return reduce("max", flat, substitute(value, dict(zip(axes, index, strict=True))))


def measured(value: Expr, bucket: Bucket) -> Range | None:
    """By a pass over it, if that is no larger than a tensor that it reads."""
    most = max((bucket.typical(tensor.numel) for tensor in tensors_read(value)), default=1)
    fits = all(bucket.volume(node.free) <= most for node in walk(value)) and is_measurable(value)
    return Range(0, 0, largest(apply("abs", cast(value, torch.float32)))) if fits else None


def from_operands(node: Expr, range_of: Callable[[Expr], Range]) -> Range:
    """Raises Unsupported for an operator that gives no bound."""
    if isinstance(node, Axis):
        return Range(0, 0, _length(node))
    if node.dtype == torch.bool:
        return Range(0, 1)
    if is_map(node, "abs") or (is_map(node, "add", "sub", "mul") and node.dtype == torch.int64):
        parts = [range_of(arg).magnitude for arg in node.args]  # wrapping leaves an integer no larger than this
        return Range(0, 0, joined("mul", parts, ZERO) if is_map(node, "mul") else _sum(*parts))
    if isinstance(node, Reduce) and node.op == "sum":
        return Range(0, 0, range_of(node.body).magnitude * _length(node.axis))
    if isinstance(node, Map) and node.dtype in (torch.float32, torch.bfloat16):
        match node.op, node.args:
            case "tanh" | "sigmoid" | "sin" | "cos", _:
                return Range(-1, 1)
            case "cast", (value,):
                return range_of(value).rounded
            case "neg", (value,):
                return range_of(value) * -1
            case "add" | "sub", (left, right):
                return (range_of(left) + range_of(right) * (1 if node.op == "add" else -1)).rounded
            case "where", (_, left, right):
                return range_of(left).joined(range_of(right), min, max)
            case "max" | "min", (left, right):
                pick = max if node.op == "max" else min
                return range_of(left).joined(range_of(right), pick, pick)
            case ("mul", (Const() as factor, value)) | ("mul", (value, Const() as factor)):
                return range_of(value) * float(factor.value)
            case "div", (value, Const() as divisor) if divisor.value:
                return range_of(value) * (1 / float(divisor.value))
            case "div", (value, divisor) if not isinstance(value, Const):
                return Range(0, 0, range_of(value).magnitude * range_of(const(1, node.dtype) / divisor).magnitude)
            case "mul", (left, right):
                return Range(0, 0, range_of(left).magnitude * range_of(right).magnitude)
    raise Unsupported("it has no bound")


def _length(axis: Axis) -> Expr:
    return const(axis.size, torch.float32)
