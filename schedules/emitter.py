"""Writing expressions as statements: each value once, in the outermost loop that can hold it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from nautilus.ir.build import FALSE, TRUE, apply, const, joined, where
from nautilus.ir.expr import Axis, Const, Expr, Fetch, Map, in_order, is_map, walk
from nautilus.ir.series import combined
from nautilus.ir.tile import (
    Across,
    Assign,
    Best,
    Check,
    Collapse,
    Dot,
    Inside,
    Loop,
    Running,
    Statement,
    Store,
    Var,
    When,
    expressions,
    rebuilt,
    statements,
)


@dataclass
class Scope:
    facts: dict[Expr, Expr]  # what graph expressions stand for here
    body: list[Statement] = field(default_factory=list)
    assigned: dict[Expr, Var] = field(default_factory=dict)
    seen: dict[Expr, Expr] = field(default_factory=dict)


class Emitter:
    """`on_demand` is called for a variable that nothing has bound yet, and must bind it."""

    def __init__(self, tiles: Mapping[Axis, int], taken: set[str], on_demand: Callable[[Var], None]) -> None:
        self.tiles, self.taken, self.on_demand = tiles, taken, on_demand
        self.scopes = [Scope({})]
        self.depths: dict[Expr, int] = {}

    def emit(self, statement: Statement) -> None:
        self.scopes[-1].body.append(statement)

    def bind(self, facts: Mapping[Expr, Expr]) -> None:
        self.scopes[-1].facts.update(facts)

    def rebind(self, facts: Mapping[Expr, Expr]) -> None:
        self.bind(facts)
        self.scopes[-1].seen.update(facts)

    def variable(self, hint: str, dtype: torch.dtype, axes: frozenset[Axis] = frozenset()) -> Var:
        name, number = hint, 1
        while name in self.taken:
            number += 1
            name = f"{hint}{number}" if not hint[-1].isdigit() else f"{hint}_{number}"
        self.taken.add(name)
        var = Var(name, dtype, frozenset(axis for axis in axes if self.tiles[axis] > 1))
        self.changes_here(var)
        return var

    def changes_here(self, *leaves: Expr) -> None:
        """Keep whatever reads these axes or variables inside the present scope."""
        self.depths.update(dict.fromkeys(leaves, len(self.scopes) - 1))

    @contextmanager
    def nested(self) -> Iterator[list[Statement]]:
        self.scopes.append(Scope({}))
        yield self.scopes[-1].body
        self.scopes.pop()

    @contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        inner = self.scopes[depth + 1 :]
        del self.scopes[depth + 1 :]
        yield
        self.scopes += inner

    def depth(self, expr: Expr) -> int:
        leaves = (node.axis if isinstance(node, Inside) else node for node in walk(expr) if not node.args)
        return max((self.depths.get(leaf, 0) for leaf in leaves), default=0)

    def name(self, value: Expr, hint: str, spanning: frozenset[Axis] = frozenset()) -> Var:
        """A variable that holds an emitted value, broadcast along `spanning`."""
        for scope in self.scopes:
            if (known := scope.assigned.get(value)) and self.span(known) == self.span(value) | self._tiled(spanning):
                return known
        with self.hoisted(max([self.depth(value), *(self.depths.get(axis, 0) for axis in spanning)])):
            var = self.variable(hint, value.dtype, value.free | spanning)
            self.scopes[-1].assigned[value] = var
            self.emit(Assign(var, value))
        return var

    def span(self, expr: Expr) -> frozenset[Axis]:
        return self._tiled(expr.free)

    def _tiled(self, axes: frozenset[Axis]) -> frozenset[Axis]:
        return frozenset(axis for axis in axes if self.tiles[axis] > 1)

    def spread(self, value: Expr, axes: frozenset[Axis]) -> Expr:
        return value if self._tiled(axes) <= value.free else self.name(value, "spread", axes)

    def inside(self, axes: frozenset[Axis]) -> Expr:
        return self.value(joined("and", map(Inside, in_order(axes)), TRUE))

    def value(self, expr: Expr) -> Expr:
        """Emit what `expr` needs. The result is a variable, a constant, or arithmetic on indices."""
        seen = self.scopes[-1].seen
        if expr not in seen:
            seen[expr] = self._fact(expr) or self._computed(expr)
        return seen[expr]

    def _fact(self, expr: Expr) -> Expr | None:
        return next((scope.facts[expr] for scope in reversed(self.scopes) if expr in scope.facts), None)

    def _computed(self, expr: Expr) -> Expr:
        if isinstance(expr, Var) and expr not in self.depths:
            self.on_demand(expr)
            return self._fact(expr) or expr
        if not expr.args:
            return expr
        if is_map(expr, "where") and (decided := self.value(expr.args[0])) in (TRUE, FALSE):
            return self.value(expr.args[1 if decided is TRUE else 2])
        args = tuple(map(self.value, expr.args))
        if is_map(expr, "checked"):
            return self._checked(*args)
        if isinstance(expr, Running):
            return self._scanned(expr, [self.spread(term, expr.free) for term in args[1:]])
        if isinstance(expr, Collapse | Best):
            args = self.spread(args[0], expr.args[0].free | {expr.axis}), *args[1:]
        elif isinstance(expr, Dot):
            left, right = (self.spread(arg, operand.free) for arg, operand in zip(args[:2], expr.args, strict=False))
            args = left, right, args[2] if isinstance(args[2], Const) else self.spread(args[2], expr.free)
        elif isinstance(expr, Fetch):
            args = self.spread(args[0], args[1].free), args[1]
        node = expr.with_args(args)
        on_indices = isinstance(node, Map) and node.dtype in (torch.int64, torch.bool) and _is_index_arithmetic(node)
        return node if on_indices or not node.args else self.name(node, _hint(node))

    def _scanned(self, scan: Running, terms: list[Expr]) -> Expr:
        """In a loop, a tile's first element takes in the last of the tile before."""
        axis, tile = scan.axis, self.tiles[scan.axis]
        if axis not in self.depths:
            return self.name(Running(scan.op, axis, *terms), "running")
        with self.hoisted(self.depths[axis] - 1):
            carry = self.variable("carry", scan.dtype, scan.free - {axis})
            self.emit(Assign(carry, const(0, scan.dtype)))
        with self.hoisted(self.depths[axis]):
            self.changes_here(carry)
            joined = combined(scan.op, [carry] * len(terms), terms)[-1]
            first = self.name(where(apply("eq", axis % tile, 0) & (axis > 0), joined, terms[-1]), "t")
            result = self.name(Running(scan.op, axis, *terms[:-1], first), "running")
            last = where(apply("eq", axis % tile, tile - 1), result, 0)
            if axis in last.free:  # or else the one tile is never full, and nothing is carried
                self.emit(Assign(carry, Collapse("sum", axis, last)))
        return result

    def _checked(self, index: Expr, size: Expr) -> Expr:
        """The index is clamped as well, since a GPU reports the failure only later."""
        valid = (index >= 0) & (index < size) | ~self.inside(self.span(index))
        with self.hoisted(self.depth(valid)):
            if (check := Check(valid, "index out of range")) not in self.scopes[-1].body:
                self.emit(check)
        return self.name(apply("max", apply("min", index, size - 1), 0), "index")


def _is_index_arithmetic(node: Map) -> bool:
    """Generators read offsets and masks, so these stay written out. Comparisons of tiles of data do not."""
    return all(not arg.dtype.is_floating_point for arg in node.args) and node.op != "where"


def _hint(node: Expr) -> str:
    if isinstance(node, Fetch):
        return f"{node.tensor.name}_tile"
    if isinstance(node, Collapse):
        return f"{node.op}_{node.axis.name}"
    if isinstance(node, Across):
        return f"team_{node.op}"
    return "product" if isinstance(node, Dot) else "t"


def tidied(body: list[Statement]) -> tuple[Statement, ...]:
    """Without the values that nothing reads, and with those that are read once written where they are read."""
    every = list(statements(tuple(body)))
    live = set(walk(*(expr for s in every if not isinstance(s, Assign) for expr in expressions(s))))
    while fed := set(walk(*(s.value for s in every if isinstance(s, Assign) and s.var in live))) - live:
        live |= fed
    result = filtered(tuple(body), lambda s: not isinstance(s, Assign) or s.var in live)
    reads = _reads(result)
    writes = Counter(s.var for s in statements(result) if isinstance(s, Assign))
    return _inlined(result, {var for var, count in writes.items() if count == 1 and reads[var] == 1})


def _reads(body: tuple[Statement, ...]) -> Counter[Expr]:
    reads: Counter[Expr] = Counter()
    pending = [expr for statement in statements(body) for expr in expressions(statement)]
    while pending:
        node = pending.pop()
        reads[node] += 1
        pending += node.args
    return reads


def filtered(body: tuple[Statement, ...], keep: Callable[[Statement], bool]) -> tuple[Statement, ...]:
    return tuple(replace(s, body=filtered(s.body, keep)) if isinstance(s, Loop | When) else s for s in body if keep(s))


LONGEST_LINE = 7  # operations
LONGEST_CHAIN = 3  # products; each is rounded at the size of the whole sum, so four could double its error


def _inlined(body: tuple[Statement, ...], single: set[Var]) -> tuple[Statement, ...]:
    result: list[Statement | None] = []
    movable: dict[Expr, tuple[int, Expr]] = {}

    def take(node: Expr) -> Expr | None:
        if isinstance(node, Fetch):
            return node  # its offset keeps its form
        if node not in movable:
            return None
        place, value = movable.pop(node)
        result[place] = None
        return value

    for statement in body:
        if isinstance(statement, Loop | When):
            statement = replace(statement, body=_inlined(statement.body, single))
        elif isinstance(statement, Assign | Store):
            statement = replace(statement, value=rebuilt(statement.value, take))
        if isinstance(statement, Assign) and statement.var in single:
            value = statement.value
            short = sum(bool(node.args) for node in walk(value)) < LONGEST_LINE
            if short and isinstance(value, Map | Collapse) and statement.var.axes <= value.free:
                movable[statement.var] = len(result), value
        elif isinstance(statement, Assign):
            movable = {var: found for var, found in movable.items() if statement.var not in walk(found[1])}
        elif isinstance(statement, Loop | When):
            movable.clear()
        result.append(statement)
    return tuple(statement for statement in result if statement is not None)


def contracted(node: Expr) -> Expr:
    """a·b + c as one operation, decided by form alone so that a value computed twice is the same both times.

    A reduced value is not subtracted this way: x·s - max(x·s) must be exactly 0 at the maximum. Nor is one scaled
    this way, since a mean must be the same number wherever it is subtracted.
    """
    if isinstance(node, Map) and node.op in ("add", "sub") and node.dtype.is_floating_point:
        first, second = node.args
        if chained := _chained(first, second, node.op == "sub"):
            return chained
        for product, other in ((first, second), (second, first)):
            if is_map(product, "mul") and product is not other and (node.op == "add" or not _is_reduced(other)):
                a, b = product.args
                if node.op == "sub" and product.free < node.free and _is_reduced(product):
                    break
                if node.op == "add":
                    return apply("fma", a, b, other)
                if is_map(other, "mul"):
                    break  # a·b - b·a must be exactly 0
                return apply("fma", a, b, -other) if product is first else apply("fma", a, -b, other)
    return node


def _chained(start: Expr, products: Expr, subtracted: bool) -> Expr | None:
    """start ± (a·b + c·d + …) with one operation for each product, if `start` is a bias that many such sums share."""
    pairs, rest = [], products
    while is_map(rest, "fma"):
        *pair, rest = rest.args
        pairs.append(pair)
    short = 0 < len(pairs) < LONGEST_CHAIN and is_map(rest, "mul")
    if not short or not frozenset() < start.free < products.free or _is_reduced(start) or _is_reduced(products):
        return None
    for a, b in (rest.args, *pairs[::-1]):
        start = apply("fma", a, -b if subtracted else b, start)
    return start


def _is_reduced(expr: Expr) -> bool:
    return any(isinstance(node, Var | Collapse) for node in walk(expr))
