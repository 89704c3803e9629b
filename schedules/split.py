"""Split reductions: blocks store their states, and the fold's own merge joins them."""

from dataclasses import replace

from nautilus.ir.build import TRUE, Rewriter, address, fetch, fresh_axis, joined, reduce
from nautilus.ir.build import replace as replaced
from nautilus.ir.expr import Axis, Expr, Tensor, in_order
from nautilus.ir.graph import Fold, Graph, Role, State
from nautilus.ir.tile import Inside, Store
from nautilus.schedules.family import SPLIT, Family
from nautilus.schedules.nest import Nest


def splittable(family: Family) -> Fold | None:
    """The longest loop whose results the nest itself names."""
    direct = set(family.nest.reductions)
    if any(map(family.graph.is_in_order, family.graph.live_folds)):
        return None
    folds = [
        fold for fold in family.graph.live_folds if fold.results.keys() <= direct and not family.nesting[fold.axis]
    ]
    if family.graph.axes(Role.SWEEP):
        return None
    return max(folds, key=lambda fold: family.bucket.typical(fold.axis.size), default=None)


def _partial(state: State, part: Axis) -> tuple[Tensor, Expr]:
    axes = [part, *in_order(state.var.axes)]
    name = f"partial_{state.var.name.partition('.')[2]}"
    tensor = Tensor.dense(name, (axis.size for axis in axes), state.var.dtype)
    return tensor, address(tensor, axes)[0]


def partial_graph(graph: Graph, fold: Fold, parts: int) -> Graph:
    """The graph that stores the states of one of `parts` shares of the fold, and besides only its riders."""
    part, stores = Axis(SPLIT, parts), graph.riders(fold)
    for state in fold.states:
        tensor, offset = _partial(state, part)
        inside = (Inside(axis) for axis in in_order(state.var.axes) if graph.roles[axis] != Role.POINT)
        stores.append(Store(tensor, offset, state.var, joined("and", inside, TRUE)))
    graph = replace(graph, stores=tuple(stores))
    used = {axis for node in graph.nodes for axis in node.free} | {fold.axis for fold in graph.live_folds}
    return replace(graph, roles={part: Role.POINT} | {a: role for a, role in graph.roles.items() if a in used})


def merging_nest(nest: Nest, fold: Fold, parts: int) -> Nest:
    part = fresh_axis(parts)
    values: dict[Expr, Expr] = {state.old: fetch(*_partial(state, part)) for state in fold.states}
    for state in fold.states:
        values[state.var] = reduce(state.reducer, part, replaced(state.carried, values))
    results: dict[Expr, Expr] = dict(fold.results.items())
    merged: Rewriter = Rewriter(lambda node: merged(results[node]) if node in results else values.get(node))
    rest = tuple(store for store in nest.stores if fold.axis not in store.offset.free)
    return Nest(tuple(axis for axis in nest.axes if axis is not fold.axis), rest).mapped(merged)
