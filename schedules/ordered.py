"""Where a scan or a sort can stand inside a kernel: along one plain axis, which the block then takes in order."""

from collections.abc import Collection, Iterable

from nautilus.ir.build import substitute
from nautilus.ir.expr import Axis, Expr, Reduce, Series, walk
from nautilus.ir.sizes import at_most
from nautilus.ir.tile import Running

LONGEST_BESIDE = 64  # a reduction that a scan runs across is held whole


def ordered_axes(*roots: Expr) -> set[Expr]:
    """The positions at which the roots' scans and sorts are read, other than those that the roots themselves bind."""
    outer = frozenset[Axis]().union(*(root.free for root in roots))
    return {node.args[0] for node in walk(*roots) if isinstance(node, Series | Running) and node.args[0].free <= outer}


def mirrored_axis(at: Expr) -> Axis | None:
    """The axis that `at` runs through from its end."""
    return next((axis for axis in at.free if at is -axis + (axis.size - 1)), None)


def is_elementwise(body: Expr) -> bool:
    return not any(isinstance(node, Reduce | Series) for node in walk(body))


def is_misplaced(body: Expr, axes: Collection[Axis]) -> bool:
    """Whether a definition over `axes` has a scan or a sort that must be stored before it is read this way."""
    nodes = list(walk(body))
    binders = [node for node in nodes if isinstance(node, Reduce | Series)]
    for node in (node for node in nodes if isinstance(node, Series)):
        at, around = node.at, [binder for binder in binders if node in _inside(binder)]
        backwards = not around and mirrored_axis(at) in axes
        if not (isinstance(at, Axis) or backwards) or any(at.free & term.free for term in node.terms):
            return True
        if node.op == "sorted":
            repeated = any(axis.size != 1 and axis not in node.free for axis in axes)
            if around or repeated or not (isinstance(at, Axis) and at_most(at.size, node.axis.size)):
                return True
        for binder in (binder for binder in around if binder.axis is not at and binder.axis in node.free):
            if isinstance(binder, Series) or not at_most(binder.axis.size, LONGEST_BESIDE):
                return True
    return len(ordered_axes(body)) > 1


def _inside(binder: Reduce | Series) -> Iterable[Expr]:
    return walk(*binder.args)


def in_place(node: Expr) -> Expr:
    """A scan as the tile form has it, along the very axis at which it is read."""
    if not isinstance(node, Series) or node.op == "sorted":
        return node
    return Running(node.op, node.at, *(substitute(term, {node.axis: node.at}) for term in node.terms))
