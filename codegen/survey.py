"""Facts about a whole kernel that bear on how one of its expressions is printed."""

from collections import Counter
from collections.abc import Iterator, Mapping

from nautilus.ir.expr import Axis, Expr, Fetch, Map, is_map, walk
from nautilus.ir.ops import OPERATORS
from nautilus.ir.tile import Assign, Dot, Enter, Kernel, Loop, Statement, Store, When, expressions, statements


class Survey:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        every = list(statements(kernel.body))
        nodes = list(walk(*(expr for statement in every for expr in expressions(statement))))
        self.fetches = [node for node in nodes if isinstance(node, Fetch)]
        self.fetched = {fetch.tensor for fetch in self.fetches}
        self.stored = {statement.tensor for statement in every if isinstance(statement, Store)}
        self.assigned: dict[Expr, Expr] = {s.var: s.value for s in every if isinstance(s, Assign)}
        self.dots = [node for node in nodes if isinstance(node, Dot)]
        # The row and column axes of each dot's result.
        sides = map(self.sides, reversed(self.dots))
        self.products: dict[frozenset[Axis], tuple[Axis, ...]] = {frozenset(pair): pair for pair in sides}
        # Divisions whose result is compared or made a whole number, where an error in the last place would show.
        deciding = _elementwise_sources([arg for node in nodes if _decides(node) for arg in node.args], self.assigned)
        self.rounded_quotients = {value for value in deciding if is_map(value, "div")}
        self.streamed = self._streamed(self.fetches)

    def sides(self, dot: Dot) -> tuple[Axis, Axis]:
        (row,), (column,) = ([axis for axis in self.kernel.span(side) if axis is not dot.axis] for side in dot.args[:2])
        return row, column

    def _streamed(self, fetches: list[Fetch]) -> set[Fetch]:
        """Loads of which no lane, block or later pass reads an element again."""
        axes = {axis for axis, tile in self.kernel.tiles.items() if tile > 1}.union(*(f.offset.free for f in fetches))
        passes = Counter(_passes(self.kernel.body, {}))
        repeated = {tensor for (tensor, *_), times in passes.items() if times > 1}
        return {fetch for fetch in fetches if fetch.offset.free >= axes and fetch.tensor not in repeated}


def _decides(node: Expr) -> bool:
    to_integer = is_map(node, "cast") and not node.dtype.is_floating_point
    whole = is_map(node, "floor", "ceil", "trunc", "round", "floordiv", "mod", "fmod")
    return to_integer or whole or is_map(node, "eq", "ne", "lt", "le")


def _elementwise_sources(pending: list[Expr], assigned: Mapping[Expr, Expr]) -> set[Expr]:
    """What these are made of by operators that a GPU rounds as eager does."""
    found: set[Expr] = set()
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            exact = isinstance(node, Map) and (node.op == "div" or not OPERATORS[node.op].special)
            pending += node.args if exact else [assigned.get(node, node)]
    return found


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
