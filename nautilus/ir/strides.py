"""How an access walks through memory."""

import math

from nautilus.ir.affine import linear
from nautilus.ir.expr import Axis, Expr, is_map
from nautilus.ir.sizes import exact_quotient

WIDEST_STRIDE = 4  # elements; beyond this, neighbours no longer share what is moved
VECTOR_BYTES = 16


def contiguous_axis(offset: Expr) -> Axis | None:
    """The axis along which addresses are consecutive, at least in runs."""
    close = [(abs(s), n, atom) for n, (atom, s) in enumerate(linear(offset).terms.items()) if isinstance(s, int)]
    for stride, _, atom in sorted(close):
        if stride <= WIDEST_STRIDE:
            if isinstance(atom, Axis):
                return atom
            if is_map(atom, "mod", "floordiv") and (inner := contiguous_axis(atom.args[0])):
                return inner
    return None


def vector_bytes(offset: Expr, itemsize: int) -> int:
    """The widest pieces in which lines can move, judging by those of their strides that are numbers."""
    steps = [step for atom, step in linear(offset).terms.items() if isinstance(atom, Axis) and isinstance(step, int)]
    return math.gcd(VECTOR_BYTES, *(step * itemsize for step in steps if step > 1)) if 1 in steps else VECTOR_BYTES


def is_aligned(offset: Expr, itemsize: int) -> bool:
    """Whether an access runs along one axis, in lines that start where a vector or the copy engine can."""
    form = linear(offset)
    steps = [step for atom, step in form.terms.items() if not (step == 1 and isinstance(atom, Axis))]
    aligned = all(exact_quotient(step * itemsize, VECTOR_BYTES) is not None for step in (*steps, form.constant))
    return aligned and len(steps) < len(form.terms)
