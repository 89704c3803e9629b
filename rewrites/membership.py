"""Whether a term lies in an e-class, whatever names its bound axes have."""

from collections import defaultdict

from nautilus.ir.build import substitute
from nautilus.ir.expr import Const, Expr, Map, Reduce
from nautilus.rewrites.nodes import OTHER, Node
from nautilus.rewrites.patterns import OPERAND_TYPES
from nautilus.rewrites.saturate import EGraph


class Membership:
    def __init__(self, egraph: EGraph) -> None:
        self._graph = egraph.graph
        self._members: dict[int, list[Node]] = defaultdict(list)
        for node, owner in egraph.classes.items():
            self._members[owner].append(node)
        self._known: dict[tuple[Expr, int], bool] = {}

    def holds(self, expr: Expr, owner: int) -> bool:
        if (expr, owner) not in self._known:
            self._known[expr, owner] = False  # a cycle proves nothing
            self._known[expr, owner] = any(self._is(expr, node) for node in self._members[owner])
        return self._known[expr, owner]

    def _is(self, expr: Expr, node: Node) -> bool:
        if not node.args:
            return expr is self._graph.expr(node, ())
        if node.op == "mul" and self.holds(Const(1.0, expr.dtype), node.args[1]) and self.holds(expr, node.args[0]):
            return True  # building the term dropped the factor of 1
        op, operands = self._graph.view(expr)
        if op != node.op:
            return False
        if isinstance(expr, Reduce):
            axis = self._graph.axis(node.labels[0])
            rounds_more = expr.operands not in (None, OPERAND_TYPES[node.labels[1]])
            if axis.size != expr.axis.size or axis in expr.free or rounds_more:
                return False
            operands = (substitute(expr.body, {expr.axis: axis}),)
        elif op in OTHER:
            original = self._graph.opaque[node.labels[0]]
            assert isinstance(original, Map) and isinstance(expr, Map)
            if (original.op, original.dtype) != (expr.op, expr.dtype):
                return False
        return all(map(self.holds, operands, node.args))
