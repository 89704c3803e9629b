"""Putting a tile program into the shape that threads and asynchronous products need, with its meaning unchanged."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Self

from nautilus.ir.expr import Axis, Const, Expr, Fetch, Map, is_const, is_map, walk
from nautilus.ir.ops import REDUCERS, identity
from nautilus.ir.tile import (
    Assign,
    Collapse,
    Dot,
    Kernel,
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

MOST_HELD_EARLY = 512  # elements of a tile that is loaded before a loop, to be used after it


class Registers(Collapse):
    """A reduction of each thread's own registers only. What gathers these passes through `Lanes` before it is used."""


class Lanes(Expr):
    """The shares of a value that lanes hold along `axis` of the tile `span`, joined."""

    op: str
    axis: Axis
    span: Expr

    def __new__(cls, share: Expr, source: Collapse) -> Self:
        span = Var("span", source.dtype, source.args[0].free)
        return cls._intern((share,), share.dtype, op=source.op, axis=source.axis, span=span)


@dataclass(frozen=True)
class SkippingLoop(Loop):
    """It goes from one tile where the scalar `wanted` holds to the next, so every role takes the same steps."""

    wanted: Expr


def reads(expr: Expr) -> list[Var]:
    return [node for node in walk(expr) if isinstance(node, Var)]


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
        whole = self._lanes_joined_late(self._in_place(body))
        result = [part for statement in whole for part in self._flattened(statement)]
        return tuple(self._products_apart(result) if in_loop else result)

    def _in_place(self, body: Sequence[Statement]) -> list[Statement]:
        """`t = f(sum)` and a later `sum = t` become `sum = f(sum)`."""
        result = list(body)
        for copy in body:
            if isinstance(copy, Assign) and isinstance(copy.value, Var) and self.readers[copy.value] == 1:
                made = ((n, s) for n, s in enumerate(result) if isinstance(s, Assign) and s.var is copy.value)
                (first, source), last = next(made, (0, None)), result.index(copy)
                if (
                    source
                    and not isinstance(source.value, Running)
                    and not any(copy.var in read_by(s) for s in result[first + 1 : last])
                ):
                    result[first] = Assign(copy.var, source.value)
                    del result[last]
        return result

    def _lanes_joined_late(self, body: list[Statement]) -> list[Statement]:
        """A state that nothing else in its loops reads is joined across lanes once, after them."""
        for start in [s for s in body if isinstance(s, Assign) and isinstance(s.value, Const)]:
            var, share = start.var, Var(f"{start.var.name}_share", start.var.dtype, start.var.axes)
            loops = {n: s for n, s in enumerate(body) if isinstance(s, Loop) and var in read_by(s)}
            inner = {n: self._in_place(loop.body) for n, loop in loops.items()}
            parts = {s: self._gathered(s, var) for own in inner.values() for s in own if var in read_by(s)}
            between = body[min(loops, default=0) : max(loops, default=0)]
            if (
                not parts
                or None in parts.values()
                or any(var in read_by(s) for s in between if not isinstance(s, Loop))
            ):
                continue
            shared: dict[Statement, Statement] = {}
            for user, part in parts.items():
                assert isinstance(user, Assign) and part
                own = {part: Registers(part.op, part.axis, *part.args), var: share}
                shared[user], total = Assign(share, rebuilt(user.value, own.get)), Lanes(share, part)
            for n, loop in loops.items():
                body[n] = replace(loop, body=tuple(shared.get(s, s) for s in inner[n]))
            body[body.index(start)] = Assign(share, start.value)
            body.insert(max(loops) + 1, Assign(var, total))
        return body

    def _gathered(self, statement: Statement, var: Var) -> Collapse | None:
        """The reduction that a statement adds to `var`, after a repair that holds for each lane's share as well."""
        if not isinstance(statement, Assign) or statement.var is not var or not isinstance(statement.value, Map):
            return None
        *rest, part = statement.value.args
        if type(part) is not Collapse or var in reads(part) or self.kernel.span(part) != self.kernel.span(var):
            return None
        combine = REDUCERS[part.op].combine
        if statement.value.op == "fma":
            return part if part.op == "sum" and sum(var in reads(a) for a in rest) == rest.count(var) == 1 else None
        if statement.value.op != combine:
            return None
        (kept,) = rest
        selects = is_map(kept, "where") and var not in reads(kept.args[0]) and kept.args[1] is var
        return part if kept is var or (selects and is_const(kept.args[2], identity(combine, var.dtype))) else None

    def _flattened(self, statement: Statement) -> Iterator[Statement]:
        """Give a statement of its own to each reduction, to each product and to a product's computed operand."""
        before: list[Statement] = []

        def named(value: Expr, hint: str) -> Var:
            var = Var(f"{hint}_{next(self.numbers)}", value.dtype, frozenset(self.kernel.span(value)))
            before.append(Assign(var, value))
            return var

        def flat(node: Expr, whole: bool = False) -> Expr:
            if not node.args or isinstance(node, Fetch | Lanes):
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

        if isinstance(statement, Loop | When):
            statement = replace(statement, body=self.body(statement.body, in_loop=True))
        elif isinstance(statement, Assign | Store):
            fresh = isinstance(statement, Assign) and statement.var.axes <= statement.value.free
            statement = replace(statement, value=flat(statement.value, whole=fresh))
        yield from (*before, statement)

    def _products_apart(self, body: list[Statement]) -> list[Statement]:
        """Products that need only loads go first, and accumulating ones last, with all other work between."""
        if any(isinstance(statement, Loop | When | Store) for statement in body):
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
            while place and rank(result[place - 1]) > rank(statement) and commute(result[place - 1], statement):
                place -= 1
            result.insert(place, statement)
        return result


def commute(a: Statement, b: Statement) -> bool:
    if not isinstance(a, Assign) or not isinstance(b, Assign):
        return False
    return a.var is not b.var and a.var not in read_by(b) and b.var not in read_by(a)


def arranged(kernel: Kernel) -> Kernel:
    return replace(kernel, body=_Arranger(kernel).body(kernel.body, in_loop=False))


def with_skipping_loops(kernel: Kernel) -> Kernel:
    """Each loop that is one branch leaves that to its head."""

    def skipping(statement: Statement) -> Statement:
        match statement:
            case Loop(axis, start, stop, (When(wanted, body),)):
                return SkippingLoop(axis, start, stop, tuple(map(skipping, body)), wanted)
            case Loop():
                return replace(statement, body=tuple(map(skipping, statement.body)))
        return statement

    return replace(kernel, body=tuple(map(skipping, kernel.body)))


def tiles_last(kernel: Kernel) -> Kernel:
    """Values that only the end of a kernel reads are made after its loops, and so take no registers during them."""
    last = max((n for n, s in enumerate(kernel.body, 1) if isinstance(s, Loop)), default=0)
    kept: list[Statement] = []
    moved: list[Statement] = []
    for statement in reversed(kernel.body[:last]):
        passed = list(statements(tuple(kept)))
        free = isinstance(statement, Assign) and all(isinstance(s, Loop) or commute(statement, s) for s in passed)
        movable = free and isinstance(statement, Assign) and kernel.span(statement.var) and not product_of(statement)
        (moved if movable else kept).insert(0, statement)
    return replace(kernel, body=(*kept, *moved, *kernel.body[last:]))


def loads_first(kernel: Kernel) -> Kernel:
    """Each load as early as it can be, so that all of a step's are in flight together."""

    def passes(load: Assign, other: Statement) -> bool:
        if isinstance(other, Loop):
            small = math.prod(kernel.tiles[axis] for axis in load.var.axes) <= MOST_HELD_EARLY
            inner = list(statements(other.body))
            return small and all(isinstance(s, Assign) and commute(load, s) for s in inner)
        # Loads keep their order, unless the earlier one has to wait for data.
        leads = isinstance(other, Assign) and isinstance(other.value, Fetch) and not any(v.axes for v in read_by(other))
        return commute(load, other) and not leads

    def hoisted(body: tuple[Statement, ...]) -> tuple[Statement, ...]:
        result: list[Statement] = []
        for statement in body:
            place = len(result)
            if isinstance(statement, Loop | When):
                statement = replace(statement, body=hoisted(statement.body))
            elif isinstance(statement, Assign) and isinstance(statement.value, Fetch):
                while place and passes(statement, result[place - 1]):
                    place -= 1
            result.insert(place, statement)
        return tuple(result)

    return replace(kernel, body=hoisted(kernel.body))
