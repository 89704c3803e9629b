"""How an access walks through memory."""

from nautilus.ir.affine import linear
from nautilus.ir.expr import Axis, Expr, is_map

WIDEST_STRIDE = 4  # elements; beyond this, neighbours no longer share what is moved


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
