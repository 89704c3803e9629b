"""Masks that bound a tile's columns, as one comparison of each register's place with a number that its row shares."""

import torch

from nautilus.codegen.cuda.forms import Place, Slot
from nautilus.codegen.cuda.scalars import Writer
from nautilus.ir.affine import linear
from nautilus.ir.build import conjuncts, const
from nautilus.ir.expr import Axis, Expr, is_map
from nautilus.ir.tile import Inside


def within_edges(out: Writer, mask: Expr, place: Place) -> str | None:
    """The mask at one element, if each of its conditions is such a bound."""
    columns = [axis for axis in out.kernel.span(mask) if not place[axis].on_lines]
    if len(columns) != 1 or not is_map(mask, "and", "le", "lt"):
        return None
    (column,) = columns
    first, margins = {**place, column: Slot(False, "0")}, dict[object, str]()
    for margin in map(_margin, conjuncts(mask)):
        step = _step(margin, column) if margin and out.ranges.narrow(margin) else None
        if margin is None or step not in (1, -1):
            return None
        text = out.text(margin, first)
        margins[step] = f"minimum<int>({margins[step]}, {text})" if step in margins else text
    offset = out.spread(column, place).offset(place[column].register)
    return f"({' & '.join(f'({margin} >= {step} * -({offset}))' for step, margin in margins.items())})"


def _margin(condition: Expr) -> Expr | None:
    """What is not negative just where the condition holds."""
    if isinstance(condition, Inside):
        return const(condition.axis.size - 1) - condition.axis
    if not is_map(condition, "le", "lt") or condition.args[0].dtype != torch.int64:
        return None
    low, high = condition.args
    return high - low - int(is_map(condition, "lt"))


def _step(margin: Expr, column: Axis) -> object:
    form = linear(margin)
    return None if column in form.without(column).expr().free else form.terms.get(column)
