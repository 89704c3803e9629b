"""Accesses in which a thread's neighbouring elements move together, as vectors of words."""

from dataclasses import dataclass

from nautilus.codegen.ranges import Ranges
from nautilus.ir.affine import linear
from nautilus.ir.build import conjuncts, substitute
from nautilus.ir.expr import Axis, Expr, Tensor
from nautilus.ir.sizes import ceil_div, exact_quotient
from nautilus.ir.strides import WIDEST_STRIDE
from nautilus.ir.tile import Inside

WIDEST_ACCESS, WORD = 16, 4


@dataclass(frozen=True)
class Run:
    """`length` elements along `axis` under one mask, `stride` apart, the first `phase` past an aligned address.

    They are moved in pieces of `unit` bytes, the gaps too. With a stride of 0 they are all the same element.
    """

    axis: Axis
    length: int
    stride: int
    phase: int = 0
    unit: int = 0


def run_along(axis: Axis, longest: int, tensor: Tensor, offset: Expr, mask: Expr, ranges: Ranges) -> Run | None:
    """The longest run, if the access has one. The tensor must then be aligned to 16 bytes."""
    if tensor.on_host or tensor.dtype.itemsize > WORD or axis not in offset.free:
        return None
    lengths = (longest >> n for n in range(longest.bit_length() - 1))
    return next(filter(None, (_run(axis, n, tensor, offset, mask) for n in lengths if ranges.starts_on(axis, n))), None)


def _run(axis: Axis, length: int, tensor: Tensor, offset: Expr, mask: Expr) -> Run | None:
    within = Axis("within a run", length)
    parts = {axis: Axis("runs", ceil_div(axis.size, length)) * length + within}
    for condition in conjuncts(mask):
        if condition is Inside(axis):
            if exact_quotient(axis.size, length) is None:
                return None
        elif substitute(condition, parts).free & {axis, within}:
            return None
    form = linear(substitute(offset, parts))
    stride, rest = form.terms.get(within, 0), form.without(within)
    if not isinstance(stride, int) or any(atom.free & {axis, within} for atom in rest.terms):
        return None
    if stride == 0:
        return Run(axis, length, 0)
    if not 0 < stride <= WIDEST_STRIDE or exact_quotient(tensor.span, stride) is None:
        return None  # the gap after the last element would lie outside the tensor
    phase = rest.constant % stride if isinstance(rest.constant, int) else 0
    steps = [stride * length, rest.constant - phase, *rest.terms.values()]
    if any(exact_quotient(step, stride) is None for step in steps):
        return None
    for unit in (WIDEST_ACCESS, WIDEST_ACCESS // 2, WORD):
        if all(exact_quotient(step * tensor.dtype.itemsize, unit) is not None for step in steps):
            return Run(axis, length, stride, phase, unit)
    return None
