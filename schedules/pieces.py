"""Reductions over an axis that is really two: rows and columns flattened, or a few elements joined to many."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from nautilus.ir.algebra import Definition, axes_of
from nautilus.ir.build import Rewriter, apply, fresh_axis, load, reduce, substitute
from nautilus.ir.expr import Axis, Const, Expr, Load, Reduce, Tensor, is_map, walk
from nautilus.ir.ops import REDUCERS
from nautilus.ir.sizes import Size, exact_quotient, normal
from nautilus.schedules.ordered import ordered_axes
from nautilus.schedules.products import is_contraction

MOST_JOINED = 4  # elements, such as a sink or the newest key, that are taken apart from those they were joined to


def in_pieces(step: Definition) -> list[Definition]:
    """The step with such reductions taken apart, after the rows that its totals need stored."""
    rows: dict[Expr, Definition] = {}

    def over_stored_rows(node: Expr) -> Expr:
        if not isinstance(node, Reduce) or node.free or not _passes_over_products(node):
            return node
        body = substitute(node.body, {node.axis: axes_of([node.axis.size])[0]})
        tensor = Tensor.dense(f"{step.tensor.name}_by_row{len(rows)}", [node.axis.size], body.dtype)
        stored = rows.setdefault(body, Definition(tensor, body, step.origin))
        return reduce(node.op, node.axis, load(stored.tensor, [node.axis]))

    body = Rewriter(after=over_stored_rows)(Rewriter(after=partial(_taken_apart, _fusing(step.body)))(step.body))
    return [*rows.values(), replace(step, body=body)]


def _passes_over_products(total: Reduce) -> bool:
    """Whether each term reduces a row of a matrix product. Those rows are work for many blocks, not for a loop."""
    passes = (node for node in _running(total.body, total.axis) if isinstance(node, Reduce))
    return any(
        is_contraction(node) and node.free >= {total.axis, along.axis} for along in passes for node in walk(along.body)
    )


def _fusing(body: Expr) -> set[Size]:
    """The lengths of products, and of reductions that need another of their length. One loop serves those best."""

    def needs_another(node: Reduce) -> bool:
        inner = (part for part in walk(node.body) if isinstance(part, Reduce))
        return any(part.axis.size == node.axis.size and node.axis not in part.free for part in inner)

    reductions = (node for node in walk(body) if isinstance(node, Reduce))
    return {node.axis.size for node in reductions if is_contraction(node) or needs_another(node)}


def _taken_apart(flat: set[Size], node: Expr) -> Expr:
    if not isinstance(node, Reduce) or REDUCERS[node.op].position or node.axis in ordered_axes(node.body):
        return node
    by_rows = None if node.axis.size in flat else next(_by_rows(flat, node), None)
    return by_rows or next(_at_seam(node), node)


def _running(body: Expr, axis: Axis) -> list[Expr]:
    return [node for node in walk(body, enter=lambda node: axis in node.free) if axis in node.free]


def _by_rows(flat: set[Size], node: Reduce) -> Iterator[Expr]:
    """Row by row, if inner reductions read what a whole row or column shares. Flat, each element would redo them."""
    inner = [part for part in _running(node.body, node.axis) if isinstance(part, Reduce)]
    for width in _widths(node):
        row, column = fresh_axis(exact_quotient(node.axis.size, width)), fresh_axis(width)
        index = {node.axis: row * width + column}
        loads = (read for part in inner for read in walk(substitute(part, index)) if isinstance(read, Load))
        if any(len(read.free & {row, column}) == 1 for read in loads):
            along_row = reduce(node.op, column, substitute(node.body, index), node.operands)
            yield _taken_apart(flat, reduce(node.op, row, _taken_apart(flat, along_row)))


def _widths(node: Reduce) -> list[Size]:
    """The lengths of the last dimensions that the axis stands for."""
    ends = (part for part in _running(node.body, node.axis) if is_map(part, "mod", "floordiv"))
    divisors = (part.args[1] for part in ends if part.args[0] is node.axis)
    widths = dict.fromkeys(divisor.value for divisor in divisors if isinstance(divisor, Const))
    fitting = [width for width in widths if exact_quotient(node.axis.size, width) not in (None, 1)]
    return sorted(fitting, key=lambda width: sum(exact_quotient(width, other) is not None for other in fitting))


def _at_seam(node: Reduce) -> Iterator[Expr]:
    """Each side by itself, if the terms are reduced from others. The long side then keeps its loop bounds."""
    axis, nodes = node.axis, _running(node.body, node.axis)
    for select in nodes if any(isinstance(part, Reduce) for part in nodes) else ():
        test = select.args[0] if is_map(select, "where") else axis
        if is_map(test, "lt") and test.args[0] is axis and isinstance(seam := test.args[1], Const):
            sizes = seam.value, normal(axis.size - seam.value)
            if any(isinstance(size, int) and 0 < size <= MOST_JOINED for size in sizes):
                head, tail = map(fresh_axis, sizes)
                sides = ((head, head), (tail, tail + seam.value))
                parts = (reduce(node.op, own, substitute(node.body, {axis: at}), node.operands) for own, at in sides)
                yield apply(REDUCERS[node.op].combine, *parts)
