"""A sum that is read at another index than the one by which its maximum is taken, as the logit of a label is.

Added up a second time it has another value, which may pass the maximum. So one element is picked out of the maximum's
own loop, and several are read from a stored copy.
"""

import math
from collections.abc import Iterator

from nautilus.ir.build import apply, reduce, replace, substitute, where
from nautilus.ir.expr import Axis, Expr, Load, Reduce, outside_reductions, walk
from nautilus.schedules.products import is_narrow_product


def _read_elsewhere(body: Expr) -> Iterator[tuple[Reduce, Reduce, Reduce, Expr]]:
    """Each such sum, with the extreme, the sum inside that, and the index at which the two are the same."""
    reductions = [node for node in walk(body) if isinstance(node, Reduce)]
    sums = [node for node in reductions if node.op == "sum" and node.dtype.is_floating_point]
    for extreme in (node for node in reductions if node.op in ("max", "min")):
        along, inside = extreme.axis, set(outside_reductions(extreme.body))
        for inner in (node for node in sums if node in inside and along in node.free):
            for total in (total for total in sums if total.axis.size == inner.axis.size):
                for at in _indices(total, inner, along):
                    usual = isinstance(at, Axis) and at.size == along.size and at not in extreme.free
                    if not usual and substitute(inner, {along: at}) is total:
                        yield total, extreme, inner, at


def _indices(total: Expr, inner: Expr, along: Axis) -> list[Expr]:
    """What the loads of `total` have in the places where those of `inner` have `along`."""
    places = {(n.tensor, dim) for n in walk(inner) if isinstance(n, Load) for dim, i in enumerate(n.args) if i is along}
    loads = (node for node in walk(total) if isinstance(node, Load))
    return list(dict.fromkeys(i for node in loads for dim, i in enumerate(node.args) if (node.tensor, dim) in places))


def with_picks(body: Expr) -> Expr:
    """Eager rounds a 16-bit product by far more, and its loop has no register to spare: that is only kept in range."""
    picks: dict[Expr, Expr] = {}
    for total, extreme, inner, at in _read_elsewhere(body):
        if not at.free <= extreme.free:
            continue
        if not is_narrow_product(inner):
            picks[total] = reduce("max", extreme.axis, where(apply("eq", extreme.axis, at), inner, -math.inf))
        elif extreme.op == "max" and extreme.dtype.is_floating_point:
            gap = substitute(extreme.body, {extreme.axis: at}) - extreme
            picks[gap] = apply("min", gap, 0)
    return replace(body, picks) if picks else body


def needs_stored_sums(body: Expr) -> bool:
    """A tile of a 16-bit product is the same wherever it is made."""
    found = ((inner, at.free - extreme.free) for _, extreme, inner, at in _read_elsewhere(body))
    return any(beyond & body.free and not is_narrow_product(inner) for inner, beyond in found)
