"""The digits of an axis: its even quotients and rests, which a nest makes axes of their own."""

import math
from collections.abc import Collection

from nautilus.ir.affine import linear
from nautilus.ir.expr import Axis, Const, Expr, Load, is_map
from nautilus.ir.sizes import Bucket, Size, exact_quotient


def digits_of(index: Expr) -> set[Expr]:
    """Those on which an index depends. A whole axis is one too."""
    return {part for atom in linear(index).terms for part in ([atom] if _values(atom) else atom.free)}


def points_read(element: Load, splitting: Collection[Axis], bucket: Bucket) -> int:
    """How many times a nest has to fetch it, if it may take the `splitting` axes apart."""
    digits = set[Expr]().union(*map(digits_of, element.args))

    def along(axis: Axis) -> int:
        own = (bucket.typical(_values(digit) or 1) for digit in digits if axis in digit.free)
        return min(math.prod(own), bucket.typical(axis.size)) if axis in splitting else bucket.typical(axis.size)

    return math.prod(map(along, element.free))


def _values(digit: Expr) -> Size | None:
    """How many it takes, if it is a digit."""
    if not is_map(digit, "floordiv", "mod") or not isinstance(divisor := digit.args[1], Const):
        return digit.size if isinstance(digit, Axis) else None
    whole = _values(digit.args[0])
    quotient = whole and exact_quotient(whole, divisor.value)
    return quotient and (quotient if is_map(digit, "floordiv") else divisor.value)
