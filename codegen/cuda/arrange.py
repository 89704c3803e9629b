"""Putting a tile program into the shape that asynchronous products need, with its meaning unchanged."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from nautilus.codegen.cuda.layout import reads
from nautilus.ir.expr import Expr, Fetch, Map, is_map
from nautilus.ir.tile import Assign, Collapse, Dot, Kernel, Loop, Statement, Store, Var, expressions, statements


def read_by(statement: Statement) -> set[Var]:
    return {var for inner in statements((statement,)) for expr in expressions(inner) for var in reads(expr)}


def product_of(statement: Statement) -> Dot | None:
    return statement.value if isinstance(statement, Assign) and isinstance(statement.value, Dot) else None


def accumulates(statement: Statement) -> bool:
    dot = product_of(statement)
    return isinstance(statement, Assign) and dot is not None and statement.var in reads(dot.args[2])


class _Arranger:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.numbers = kernel, count()
        every = list(statements(kernel.body))
        self.readers = Counter(var for s in every for expr in expressions(s) for var in reads(expr))
        self.loaded = {s.var for s in every if isinstance(s, Assign) and isinstance(s.value, Fetch)}

    def body(self, body: tuple[Statement, ...], in_loop: bool) -> tuple[Statement, ...]:
        result = [part for statement in self._in_place(body) for part in self._flattened(statement)]
        return tuple(self._products_apart(result) if in_loop else result)

    def _in_place(self, body: tuple[Statement, ...]) -> list[Statement]:
        """`t = dot(a, b, f(sum))` and a later `sum = t` become `sum = dot(a, b, f(sum))`."""
        result = list(body)
        for copy in body:
            if isinstance(copy, Assign) and isinstance(copy.value, Var) and self.readers[copy.value] == 1:
                made = (n for n, s in enumerate(result) if isinstance(s, Assign) and s.var is copy.value)
                first, last = next(made, None), result.index(copy)
                dot = None if first is None else product_of(result[first])
                if dot and first is not None and not any(copy.var in read_by(s) for s in result[first + 1 : last]):
                    result[first] = Assign(copy.var, dot)
                    del result[last]
        return result

    def _flattened(self, statement: Statement) -> Iterator[Statement]:
        """Give a statement of its own to each reduction, to each product and to a product's computed operand."""
        before: list[Statement] = []

        def named(value: Expr, hint: str) -> Var:
            var = Var(f"{hint}_{next(self.numbers)}", value.dtype, frozenset(self.kernel.span(value)))
            before.append(Assign(var, value))
            return var

        def flat(node: Expr, whole: bool = False) -> Expr:
            if not node.args or isinstance(node, Fetch):
                return node
            args = tuple(map(flat, node.args))
            if isinstance(node, Dot):
                left, right, onto = args
                if is_map(onto, "mul"):
                    scales = (a if isinstance(a, Var) or a.free == onto.free else named(a, "scale") for a in onto.args)
                    onto = Map("mul", tuple(scales), onto.dtype)
                args = left if isinstance(left, Var) else named(left, "operand"), right, onto
            node = Map(node.op, args, node.dtype) if isinstance(node, Map) else node.with_args(args)
            return named(node, "part") if isinstance(node, Dot | Collapse) and not whole else node

        if isinstance(statement, Loop):
            statement = replace(statement, body=self.body(statement.body, in_loop=True))
        elif isinstance(statement, Assign | Store):
            fresh = isinstance(statement, Assign) and statement.var.axes <= statement.value.free
            statement = replace(statement, value=flat(statement.value, whole=fresh))
        yield from (*before, statement)

    def _products_apart(self, body: list[Statement]) -> list[Statement]:
        """Products that need only loads go first, and accumulating ones last, with all other work between."""
        if any(isinstance(statement, Loop | Store) for statement in body):
            return body

        def rank(statement: Statement) -> int:
            dot = product_of(statement)
            if dot is not None:
                return 3 if accumulates(statement) else 1 if dot.args[0] in self.loaded else 2
            operand = isinstance(statement, Assign) and any(statement.var in d.args[:2] for d in dots)
            return 0 if operand and isinstance(statement, Assign) and statement.var in self.loaded else 2

        dots = [dot for statement in body if (dot := product_of(statement))]
        result: list[Statement] = []
        for statement in body:
            place = len(result)
            while place and rank(result[place - 1]) > rank(statement) and _commute(result[place - 1], statement):
                place -= 1
            result.insert(place, statement)
        return result


def _commute(a: Statement, b: Statement) -> bool:
    if not isinstance(a, Assign) or not isinstance(b, Assign):
        return False
    return a.var is not b.var and a.var not in read_by(b) and b.var not in read_by(a)


def arranged(kernel: Kernel) -> Kernel:
    return replace(kernel, body=_Arranger(kernel).body(kernel.body, in_loop=False))
