"""One spelling for a value, whatever its axes are called where it is used."""

from functools import lru_cache

from nautilus.ir.algebra import axes_of
from nautilus.ir.build import substitute
from nautilus.ir.expr import Axis, Expr, Load, in_order, walk


@lru_cache(maxsize=4096)
def canonical(node: Expr) -> tuple[Expr, list[Axis]]:
    """The node over positional axes, which is the same wherever it is used, and its own axes in that order."""
    loads = sorted((n for n in walk(node) if isinstance(n, Load)), key=lambda n: not node.free <= n.free)
    axes = list(dict.fromkeys(axis for n in loads for index in n.args for axis in in_order(index.free & node.free)))
    if not loads or not node.free <= loads[0].free:  # with no layout to follow, the axes of every operand go first
        axes.sort(key=lambda axis: not all(axis in n.free for n in loads))
    axes += [axis for axis in in_order(node.free) if axis not in axes]
    return substitute(node, dict(zip(axes, axes_of(axis.size for axis in axes), strict=True))), axes
