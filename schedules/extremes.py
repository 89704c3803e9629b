"""The least and the greatest value that an integer or a condition takes over a tile, as scalars."""

from collections.abc import Callable

import torch

from nautilus.ir.affine import linear
from nautilus.ir.build import FALSE, TRUE, apply, const, where
from nautilus.ir.expr import Const, Expr, Map, is_map
from nautilus.ir.sizes import at_most

Ends = tuple[Expr, Expr]


def extremes(expr: Expr, varies: Callable[[Expr], object], of_leaf: Callable[[Expr], Ends | None]) -> Ends | None:
    """Both may lie beyond the true ones. `of_leaf` answers for a part that `varies` and cannot be taken apart."""
    if not varies(expr):
        return expr, expr
    form = linear(expr) if expr.dtype == torch.int64 else None
    if form and (form.terms != {expr: 1} or form.constant != 0):
        low = high = const(form.constant)
        for atom, step in form.terms.items():
            ends = extremes(atom, varies, of_leaf) if isinstance(step, int) else None
            if ends is None:
                return of_leaf(expr)
            low, high = low + ends[step < 0] * step, high + ends[step > 0] * step
        return low, high
    exact = isinstance(expr, Map) and all(arg.dtype in (torch.int64, torch.bool) for arg in expr.args)
    parts = [ends for arg in (expr.args if exact else ()) if (ends := extremes(arg, varies, of_leaf))]
    found = _of_map(expr, parts) if isinstance(expr, Map) and len(parts) == len(expr.args) else None
    return found or of_leaf(expr) or ((FALSE, TRUE) if expr.dtype == torch.bool else None)


def _of_map(node: Map, parts: list[Ends]) -> Ends | None:
    (low, high), (last_low, last_high) = parts[0], parts[-1]
    of_truths = node.args[0].dtype == torch.bool
    if is_map(node, "max", "min") or (of_truths and is_map(node, "and", "or")):
        return apply(node.op, low, last_low), apply(node.op, high, last_high)
    if node.op == "where" and node.dtype == torch.int64:
        yes_low, yes_high = parts[1]
        least, greatest = apply("min", yes_low, last_low), apply("max", yes_high, last_high)
        return where(high, where(low, yes_low, least), last_low), where(high, where(low, yes_high, greatest), last_high)
    if of_truths:
        return (~high, ~low) if node.op == "not" else None
    if node.op in ("lt", "le"):
        return apply(node.op, high, last_low), apply(node.op, low, last_high)
    if node.op in ("eq", "ne"):
        must, may = (high <= last_low) & (last_high <= low), (low <= last_high) & (last_low <= high)
        return (must, may) if node.op == "eq" else (~may, ~must)
    if node.op == "abs":
        return apply("max", apply("max", low, -high), 0), apply("max", high, -low)
    if node.op in ("floordiv", "mod") and isinstance(last_low, Const) and last_low is last_high:
        if not at_most(1, last_low.value):
            return None
        first, last = low // last_low, high // last_low
        if node.op == "floordiv":
            return first, last
        unbroken = apply("eq", first, last)
        return where(unbroken, low % last_low, 0), where(unbroken, high % last_low, last_low - 1)
    return None
