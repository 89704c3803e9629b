"""The work in a set of terms: each distinct node costs the product of the sizes of its free axes."""

from collections.abc import Sequence
from dataclasses import dataclass

from nautilus.ir.expr import Expr, Map, Reduce, is_map, walk
from nautilus.ir.ops import OPERATORS
from nautilus.ir.sizes import Bucket

_PLAIN, _SPECIAL = 2, 8


def operator_cost(op: str) -> int:
    if op == "exp":
        return _SPECIAL + _PLAIN + 1  # a multiplication and exp2, and the scheduler should see them as such
    if op == "expm1":
        return operator_cost("exp") + 8 * _PLAIN  # with a series for small operands
    return _SPECIAL if OPERATORS[op].special else _PLAIN


@dataclass(frozen=True)
class Work:
    reducing: int  # reductions, with the products directly under sums
    mapping: int  # all other floating operators

    @property
    def total(self) -> int:
        return self.reducing + self.mapping


def work(terms: Sequence[Expr], bucket: Bucket, beyond: Sequence[Expr] = ()) -> Work:
    """The work in `terms` that is not also in `beyond`."""

    def points(expr: Expr) -> int:
        return bucket.volume(expr.free)

    nodes = set(walk(*terms)) - set(walk(*beyond))
    reductions = [node for node in nodes if isinstance(node, Reduce)]
    products = {node.body for node in reductions if node.op == "sum" and is_map(node.body, "mul")}
    maps = (n for n in nodes if isinstance(n, Map) and n.dtype.is_floating_point and n not in products)
    reducing = _PLAIN * sum(map(points, [*products, *(node.body for node in reductions)]))
    return Work(reducing, sum(operator_cost(node.op) * points(node) for node in maps))
