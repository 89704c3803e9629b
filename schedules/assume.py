"""What an expression becomes where a condition is known to fail."""

import math
from collections.abc import Mapping
from functools import cache

from nautilus.ir.build import Rewriter, const
from nautilus.ir.expr import Axis, Const, Expr, Map, is_const, is_map


def exponent_of(node: Expr, axis: Axis) -> Expr | None:
    """The x of 2^(c·(x − m)), where c is a positive number and m is the same all along `axis`."""
    if not is_map(node, "exp2"):
        return None
    (power,) = node.args
    if is_map(power, "mul"):
        power, scale = sorted(power.args, key=lambda arg: isinstance(arg, Const))
        if not (isinstance(scale, Const) and 0 < scale.value < math.inf):
            return None
    return power.args[0] if is_map(power, "sub") and axis not in power.args[1].free else None


def in_padding(expr: Expr, facts: Mapping[Expr, Expr], axis: Axis) -> Expr:
    """`expr` under `facts`, in lanes past the end of `axis`.

    A factor that real lanes share cannot spoil a zero: were it not finite, neither would they be. That holds only
    through sums and products, which no infinity can leave. Nor can a shared term spoil an exponent of −∞.
    """
    assumed = Rewriter(facts.get)

    def harmless(factor: Expr) -> bool:
        value = assumed(factor)
        return math.isfinite(value.value) if isinstance(value, Const) else axis not in factor.free or vanishes(factor)

    @cache
    def vanishes(node: Expr) -> bool:
        if is_const(assumed(node), 0) or ((base := exponent_of(node, axis)) and is_const(assumed(base), -math.inf)):
            return True
        if is_map(node, "mul") and node.dtype.is_floating_point:
            return any(vanishes(zero) and harmless(other) for zero, other in (node.args, node.args[::-1]))
        passes_on = is_map(node, "add", "sub", "neg", "cast") and node.dtype.is_floating_point
        return passes_on and all(map(vanishes, node.args))

    return const(0, expr.dtype) if vanishes(expr) else assumed(expr)


def under_mask(expr: Expr, facts: Mapping[Expr, Expr]) -> Expr:
    """`expr` under `facts`, taking every other value to be finite: a NaN under a mask need not reach the result."""
    return Rewriter(facts.get, _absorbed)(expr)


def _absorbed(node: Expr) -> Expr:
    if not isinstance(node, Map) or not node.dtype.is_floating_point:
        return node
    first, last = node.args[0], node.args[-1]
    if (node.op in ("mul", "div") and is_const(first, 0)) or (node.op == "mul" and is_const(last, 0)):
        return const(0, node.dtype)
    if node.op in ("add", "sub"):
        if isinstance(first, Const) and math.isinf(first.value):
            return first
        if isinstance(last, Const) and math.isinf(last.value):
            return last if node.op == "add" else -last
    return node
