"""Sums that are held against their own maximum, as in `s == s.amax()` or `exp(s - s.amax())`.

Inlined, such a sum stands twice: once inside the maximum and once beside it. Added up in two orders it has two values,
so that no element equals the maximum, or one passes it and its exponential overflows.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from nautilus.ir.algebra import Definition, Program, Update
from nautilus.ir.build import substitute
from nautilus.ir.expr import Axis, Expr, Reduce, Tensor, is_map, outside_reductions, reduces, walk
from nautilus.ir.graph import Graph, Role
from nautilus.ir.tile import Dot
from nautilus.schedules.canonical import canonical
from nautilus.schedules.dataflow import Dataflow
from nautilus.schedules.nest import is_unrolled
from nautilus.schedules.products import is_narrow_product


@dataclass(frozen=True)
class Twin:
    """`total` is part of a result along `axis`, and is also inside a maximum, a minimum or a short sum over it."""

    total: Reduce
    axis: Axis


def twins(values: Iterable[Expr]) -> list[Twin]:
    """Inside another reduction, a 16-bit product is left out: it is the same in every kernel, and costly to store."""
    found, values = [], list(values)
    outermost, axes = set(outside_reductions(*values)), frozenset[Axis]().union(*(value.free for value in values))
    for node in walk(*values):
        if is_map(node, "eq", "ne", "lt", "le", "sub", "exp", "exp2"):
            reductions = [part for part in outside_reductions(node) if isinstance(part, Reduce)]
            found += [
                Twin(total, axis)
                for extreme in reductions
                if extreme.op in ("max", "min") or is_unrolled(extreme.axis.size)
                for total in reductions
                if total.op == "sum" and total.dtype.is_floating_point
                if node in outermost or not is_narrow_product(total)
                for axis in (total.free & axes) - extreme.free
                if axis.size == extreme.axis.size and total in walk(substitute(extreme.body, {extreme.axis: axis}))
            ]
    return found


def bodies(program: Program) -> list[Expr]:
    return [step.body for step in program.steps if isinstance(step, Definition | Update)]


def agree(twin: Twin, graph: Graph) -> bool:
    """Whether one tile serves both uses, or the tensor cores compute both, which add in one order whatever the tile."""
    if is_unrolled(twin.axis.size):  # each of the statistic's terms is then a sum of its own
        return False
    one_tile = graph.roles.get(twin.axis) == Role.WHOLE
    looped = any(axis.size == twin.axis.size for axis in graph.axes(Role.LOOP))
    products = (node for node in graph.nodes if isinstance(node, Dot) and node.args[0].dtype.itemsize == 2)
    on_cores = any(twin.axis in dot.free and dot.free == twin.total.free for dot in products)
    return (one_tile and not looped) or on_cores


def are_parted(terms: Sequence[Expr], stages: Sequence[Program]) -> bool:
    """Whether more than one of the stages computes a twin of `terms`."""
    totals = {canonical(twin.total)[0] for twin in twins(terms)}

    def computed(stage: Program) -> set[Expr]:
        return {canonical(node)[0] for node in walk(*bodies(stage)) if isinstance(node, Reduce)}

    return any(sum(total in computed(stage) for stage in stages) > 1 for total in totals)


def meeting_their_terms(flow: Dataflow, ops: Collection[str]) -> set[Tensor]:
    """The definitions that reduce unstored sums by one of `ops`, or come of that, and later meet such sums again."""
    summed, reduced, meeting = set[Tensor](), set[Tensor](), set[Tensor]()
    for tensor, step in flow.defined.items():
        sources = set(flow.inlined_in(step))
        if own := {node.op for node in walk(step.body) if isinstance(node, Reduce)}:
            is_summed, is_reduced = "sum" in own, bool(own.intersection(ops) and sources & summed)
        else:
            is_summed, is_reduced = bool(sources & summed), bool(sources & reduced)
        if is_summed:
            summed.add(tensor)
        if is_reduced:
            reduced.add(tensor)
    for tensor, step in reversed(flow.defined.items()):
        sources = set(flow.inlined_in(step))
        passes_on = tensor in meeting and not reduces(step.body)
        for source in sources & reduced:
            terms = (other for other in sources & summed if flow.size(other.numel) > flow.size(source.numel))
            if passes_on or any(terms):
                meeting.add(source)
    return meeting
