"""Which accesses can go through the copy engine (TMA), and by what descriptor."""

from dataclasses import dataclass
from functools import reduce

import sympy
import torch

from nautilus.codegen.interface import Descriptor
from nautilus.codegen.ranges import Ranges
from nautilus.ir.affine import Linear, linear
from nautilus.ir.build import conjuncts
from nautilus.ir.expr import Axis, Expr, Tensor, in_order
from nautilus.ir.sizes import Size, at_most, exact_quotient, normal
from nautilus.ir.tile import Inside

_ALIGNMENT, _LEAST_ROWS, _MOST_DIMENSIONS = 16, 8, 5


@dataclass(frozen=True)
class Transfer:
    """The box of `descriptor` at the scalars `leading`, and then at the current tiles of `rows` and `columns`."""

    descriptor: Descriptor
    leading: tuple[Expr, ...]
    rows: Axis
    columns: Axis


def as_box(tensor: Tensor, offset: Expr, mask: Expr, ranges: Ranges) -> Transfer | None:
    """The access as a box of whole lines, whether or not the copy engine can move it.

    A tiled or masked axis is a dimension with the axis's size as its extent, so the engine applies `Inside` itself.
    All the other scalar terms of the offset make one more dimension, whose stride is their common factor.
    """
    kernel, form = ranges.kernel, linear(offset)
    span, conditions = kernel.span(offset), conjuncts(mask)
    masked = {condition.axis for condition in conditions if isinstance(condition, Inside)}
    if len(span) != 2 or any(not isinstance(c, Inside) for c in conditions):
        return None
    rows, columns = sorted(span, key=lambda axis: form.terms.get(axis) == 1)
    axes = [*in_order(masked - set(span)), rows, columns]
    rest = form.without(*axes)
    if not form.terms.keys() >= set(axes) or any(kernel.span(atom) for atom in rest.terms):
        return None
    dimensions: list[tuple[Expr, Size, Size]] = [(axis, axis.size, form.terms[axis]) for axis in axes]
    if rest.terms or rest.constant != 0:
        stride = _common_factor(rest)
        whole, left = rest.divided(stride)
        if left.terms or left.constant != 0:
            return None
        dimensions.insert(0, (whole.expr(), ranges.of(whole.expr())[1] + 1, stride))
    coordinates, shape, strides = zip(*dimensions, strict=True)
    box = (*[1] * (len(shape) - 2), kernel.tiles[rows], kernel.tiles[columns])
    if strides[-1] != 1:
        return None
    return Transfer(Descriptor(tensor, shape, strides, box), coordinates[:-2], rows, columns)


def transfer(tensor: Tensor, offset: Expr, mask: Expr, ranges: Ranges, store: bool = False) -> Transfer | None:
    """The access as one transfer, if the copy engine can do it."""
    unit = _ALIGNMENT // tensor.dtype.itemsize
    found = as_box(tensor, offset, mask, ranges) if tensor.dtype != torch.bool and unit >= 4 else None
    if found is None:
        return None
    shape, strides, box = found.descriptor.shape, found.descriptor.strides, found.descriptor.box
    fits = (
        len(shape) <= _MOST_DIMENSIONS
        and all(at_most(1, stride) and exact_quotient(stride, unit) is not None for stride in strides[:-1])
        and all(at_most(1, extent) for extent in shape)
        and all(ranges.narrow(at) and ranges.of(at)[0] >= 0 for at in (*found.leading, found.rows, found.columns))
        and box[-2] >= _LEAST_ROWS
        and box[-1] >= unit
        and ranges.starts_on(found.columns, unit)
        and not (store and exact_quotient(found.columns.size, unit) is None)  # a store is clipped in whole units
    )
    return found if fits else None


def _common_factor(form: Linear) -> Size:
    return normal(reduce(sympy.gcd, form.terms.values(), sympy.sympify(form.constant)))
