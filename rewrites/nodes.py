"""The e-graph's view of an expression, and the way back.

Floating arithmetic and reductions are open to rules. Indices, loads and whatever takes a decision on a rounded value
are leaves: x/3 and x·(1/3) are equal for our purposes, and their floors are not.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nautilus.ir import affine, build
from nautilus.ir.expr import Axis, Const, Expr, Map, Reduce, in_order, is_const, is_map, walk
from nautilus.ir.sizes import Bucket
from nautilus.rewrites.patterns import OPERAND_TYPES, REDUCTIONS
from nautilus.rewrites.traits import Analysis, Trait

ARITHMETIC = {"add": 2, "sub": 2, "mul": 2, "div": 2, "neg": 1, "exp": 1, "exp2": 1, "expm1": 1, "where": 3}
GUARDED = {"mul_nonzero": 2, "div_nonzero": 2}
OTHER = {"other1": 1, "other2": 2, "other3": 3}  # any other operator: no rule looks into it, but its operands change
MAX_AXES = 62  # a set of axes is the bits of one i64
_FLOATS = {torch.float32: Trait.SINGLE, torch.float64: Trait.DOUBLE}
_STEPS = ("floor", "ceil", "trunc", "round", "floordiv", "mod", "truncdiv", "fmod", "bitcast")


class Node(NamedTuple):
    """An operator on numbered operands, which are the nodes of a `Graph` or the classes of an e-graph.

    `labels` holds a reduction's axis bit and operand type, a number's value and type, or an index into `Graph.opaque`.
    """

    op: str
    labels: tuple[Any, ...]
    args: tuple[int, ...]


class Graph:
    """Terms as a list of nodes, operands first, with the free axes and the traits of each."""

    def __init__(self, terms: Sequence[Expr], bucket: Bucket) -> None:
        self.bucket = bucket
        self.analysis = Analysis(tuple(terms), bucket)
        self.axes = in_order({axis for node in walk(*terms) for axis in node.free})
        self.nodes: list[Node] = []
        self.free: list[int] = []
        self.traits: list[Trait] = []
        self.opaque: list[Expr] = []
        self._bits = {axis: 1 << place for place, axis in enumerate(self.axes)}
        self._numbers: dict[Expr, int] = {}
        self.roots = [self._add(term) for term in terms]

    def axis(self, bit: int) -> Axis:
        return self.axes[bit.bit_length() - 1]

    def _add(self, expr: Expr) -> int:
        if expr not in self._numbers:
            op, operands = self.view(expr)
            args = tuple(map(self._add, operands))
            self._numbers[expr] = len(self.nodes)
            self.nodes.append(Node(op, self._labels(op, expr), args))
            self.free.append(sum(self._bits[axis] for axis in expr.free))
            self.traits.append(self.analysis.traits(expr))
        return self._numbers[expr]

    def _labels(self, op: str, expr: Expr) -> tuple[Any, ...]:
        if isinstance(expr, Const) and op == "number":
            return expr.value, int(_FLOATS[expr.dtype])
        if isinstance(expr, Reduce) and op in REDUCTIONS:
            return self._bits[expr.axis], OPERAND_TYPES.index(expr.operands)
        if op == "leaf" or op in OTHER:
            self.opaque.append(expr)
            return (len(self.opaque) - 1,)
        return ()

    def view(self, expr: Expr) -> tuple[str, tuple[Expr, ...]]:
        """The operator and the operands that `expr` has in the e-graph."""
        if isinstance(expr, Const) and expr.dtype in _FLOATS:
            plain = not math.isnan(expr.value) and repr(expr.value) != "-0.0"  # egglog takes -0.0 for 0.0
            return "number" if plain else "leaf", ()
        if isinstance(expr, Reduce) and expr.op in REDUCTIONS and expr.body.dtype in _FLOATS:
            return expr.op, expr.args
        if not isinstance(expr, Map) or not self._is_open(expr):
            return "leaf", ()
        if expr.dtype in _FLOATS:
            if expr.op == "where":
                return self._select(*expr.args)
            if expr.op == "cast" and expr.args[0].dtype == torch.bool:
                return self._select(expr.args[0], build.const(1, expr.dtype), build.const(0, expr.dtype))
            if expr.op in ARITHMETIC:
                return expr.op, expr.args
        return f"other{len(expr.args)}", expr.args

    def _is_open(self, expr: Map) -> bool:
        source, traits = expr.args[-1], self.analysis.traits(expr)
        if expr.op in _STEPS or (expr.dtype.is_floating_point and expr.dtype.itemsize == 1):
            return False
        if expr.op == "cast" and source.dtype == torch.bool and Trait.INDEXED in traits:
            return True
        if expr.dtype.is_floating_point:
            return Trait.REDUCED in traits or expr.op != "cast" or (is_map(source, *ARITHMETIC, "cast"))
        if source.dtype.is_floating_point:
            # Whether a statistic is 0 or infinite does not hang on its rounding.
            limits = (0, math.inf, -math.inf)
            extreme = expr.op in ("eq", "ne", "lt", "le") and any(is_const(a, x) for a in expr.args for x in limits)
            return extreme and Trait.REDUCED in traits
        return Trait.REDUCED in traits

    def _select(self, condition: Expr, yes: Expr, no: Expr) -> tuple[str, tuple[Expr, ...]]:
        if is_const(yes, 0) and is_map(no, "mul", "div") and condition is build.apply("eq", no.args[0], 0):
            assert isinstance(no, Map)
            return f"{no.op}_nonzero", no.args
        on_indices = Trait.INDEXED in self.analysis.traits(condition)
        if _fill_rank(yes) > _fill_rank(no):
            condition, yes, no = ~condition if on_indices else _negated(condition), no, yes
        return "where", (_comparison(condition) if on_indices else condition, yes, no)

    def expr(self, node: Node, args: Sequence[Expr]) -> Expr:
        """`node` on the given operands."""
        if node.op == "number":
            return build.const(node.labels[0], torch.float64 if node.labels[1] == Trait.DOUBLE else torch.float32)
        if node.op in REDUCTIONS:
            return build.reduce(node.op, self.axis(node.labels[0]), args[0], OPERAND_TYPES[node.labels[1]])
        if node.op in GUARDED:
            return build.where(build.apply("eq", args[0], 0), 0, build.apply(node.op.removesuffix("_nonzero"), *args))
        if node.op in ARITHMETIC:
            return build.apply(node.op, *args)
        original: Expr = self.opaque[node.labels[0]]
        if node.op == "leaf" or tuple(args) == original.args:
            return original
        return _negated(args[0]) if is_map(original, "not") else original.with_args(tuple(args))


def _negated(condition: Expr) -> Expr:
    """A negation that is left unsimplified, so that `build.where` gives the select back as it was written."""
    return Map("not", (condition,), torch.bool)


def _fill_rank(branch: Expr) -> int:
    """How much a branch looks like what a mask fills in."""
    if not isinstance(branch, Const):
        return 0
    return 3 if math.isinf(branch.value) else 2 if branch.value == 0 else 1


def _comparison(condition: Expr) -> Expr:
    """One spelling for an inequality of indices: no negative term on either side, and strict if that drops a 1."""
    if not is_map(condition, "lt", "le") or condition.args[0].dtype != torch.int64:
        return condition
    gap = condition.args[1] - condition.args[0] - int(is_map(condition, "lt"))
    if any(affine.bounds(part) is None for part in (*condition.args, gap)):
        return condition
    falling = {atom: -c for atom, c in affine.linear(gap).terms.items() if isinstance(c, int) and c < 0}
    low = affine.Linear(falling).expr()
    return low < gap + low + 1 if affine.linear(gap).constant == -1 else low <= gap + low
