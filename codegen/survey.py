"""Facts about a whole kernel that bear on how one of its expressions is printed."""

from collections import Counter
from collections.abc import Iterator, Mapping

import torch

from nautilus.ir.expr import Axis, Expr, Fetch, Map, is_map, walk
from nautilus.ir.tile import Assign, Dot, Enter, Kernel, Loop, Statement, Store, When, expressions, statements


class Survey:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        every = list(statements(kernel.body))
        nodes = list(walk(*(expr for statement in every for expr in expressions(statement))))
        fetches = [node for node in nodes if isinstance(node, Fetch)]
        self.fetched = {fetch.tensor for fetch in fetches}
        self.stored = {statement.tensor for statement in every if isinstance(statement, Store)}
        self.dots = [node for node in nodes if isinstance(node, Dot)]
        # The row and column axes of each dot's result.
        sides = map(self.sides, reversed(self.dots))
        self.products: dict[frozenset[Axis], tuple[Axis, ...]] = {frozenset(pair): pair for pair in sides}
        # Divisions whose result is made a whole number, which an error in the last place would change by one.
        assigned: dict[Expr, Expr] = {s.var: s.value for s in every if isinstance(s, Assign)}
        rounded = (assigned.get(node.args[0], node.args[0]) for node in nodes if _rounds(node))
        self.rounded_quotients = {value for value in rounded if is_map(value, "div")}
        self.streamed = self._streamed(fetches)

    def sides(self, dot: Dot) -> tuple[Axis, Axis]:
        (row,), (column,) = ([axis for axis in self.kernel.span(side) if axis is not dot.axis] for side in dot.args[:2])
        return row, column

    def _streamed(self, fetches: list[Fetch]) -> set[Fetch]:
        """Loads of which no lane, block or later pass reads an element again."""
        axes = {axis for axis, tile in self.kernel.tiles.items() if tile > 1}.union(*(f.offset.free for f in fetches))
        passes = Counter(_passes(self.kernel.body, {}))
        repeated = {tensor for (tensor, *_), times in passes.items() if times > 1}
        return {fetch for fetch in fetches if fetch.offset.free >= axes and fetch.tensor not in repeated}


def _rounds(node: Expr) -> bool:
    to_integer = isinstance(node, Map) and node.op == "cast" and not node.dtype.is_floating_point
    return (to_integer and node.dtype != torch.bool) or is_map(node, "floor", "ceil", "trunc", "round")


def _passes(body: tuple[Statement, ...], outer: Mapping[Axis, Expr]) -> Iterator[tuple[object, ...]]:
    """Each load with the starts of its axes, which tell a second pass from the peeled end of the first."""
    starts = dict(outer)
    for statement in body:
        for node in walk(*expressions(statement)):
            if isinstance(node, Fetch):
                yield node.tensor, node.offset, frozenset((axis, starts.get(axis)) for axis in node.offset.free)
        if isinstance(statement, Enter):
            starts[statement.axis] = statement.start
        elif isinstance(statement, Loop):
            yield from _passes(statement.body, starts | {statement.axis: statement.start})
        elif isinstance(statement, When):
            yield from _passes(statement.body, starts)
