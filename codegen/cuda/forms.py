"""Which thread and register holds each element of a tile.

An axis lies either on the tensor cores' lines (lane / 4) or across them (lane % 4), and has a spread for each. A tile's
form says which for each of its axes. Where there is no product, every axis has a single spread.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, TypeAlias

from nautilus.codegen.cuda.arrange import Lanes
from nautilus.codegen.survey import Survey
from nautilus.errors import Unsupported
from nautilus.ir.expr import Axis, Expr
from nautilus.ir.tile import Assign, Best, Collapse, Dot, Statement, Store, Var, expressions, statements

Form: TypeAlias = tuple[tuple[Axis, bool], ...]  # each tiled axis, and whether it lies on lines


@dataclass(frozen=True)
class Spread:
    """For each bit of an index in a tile, lowest first: the bit of the thread's number that gives it.

    None stands for the next bit of the register's number. A tile that is no power of two lacks the `unused` last ones.
    """

    bits: tuple[int | None, ...]
    unused: int = 0

    @property
    def registers(self) -> int:
        return (1 << self.bits.count(None)) - self.unused

    @property
    def run(self) -> int:
        """How many consecutive registers hold consecutive elements."""
        return 1 << next((n for n, bit in enumerate(self.bits) if bit is not None), len(self.bits))

    @property
    def threads(self) -> int:
        """The bits of a thread's number that matter, as a mask."""
        return sum(1 << bit for bit in self.bits if bit is not None)

    def own(self) -> str:
        """The index of a thread's first element."""
        return _gathered("threadIdx.x", {n: bit for n, bit in enumerate(self.bits) if bit is not None})

    def offset(self, register: str) -> str:
        """How far from that a register's element lies."""
        places = [n for n, bit in enumerate(self.bits) if bit is None]
        return _gathered(grouped(register), {n: bit for bit, n in enumerate(places)}, bounded=True)


def grouped(text: str) -> str:
    return text if text.isidentifier() or text.isdigit() else f"({text})"


def _gathered(number: str, sources: Mapping[int, int], bounded: bool = False) -> str:
    """The number whose bit n is bit `sources[n]` of `number`, which if `bounded` has no higher bits."""
    terms = []
    for _, field in groupby(sorted(sources), key=lambda n: n - sources[n]):
        for _, neighbours in groupby(enumerate(field), key=lambda pair: pair[1] - pair[0]):
            first, *rest = (n for _, n in neighbours)
            highest = bounded and sources[first] + len(rest) == max(sources.values())
            term = number + f" / {1 << sources[first]}" * bool(sources[first]) + f" % {2 << len(rest)}" * (not highest)
            terms.append(term + f" * {1 << first}" * bool(first))
    return " + ".join(terms) or "0"


class Slot(NamedTuple):
    on_lines: bool
    register: str


Place: TypeAlias = Mapping[Axis, Slot]  # one of a thread's registers, along each axis


def reduced_tile(node: Collapse | Lanes) -> Expr:
    return node.span if isinstance(node, Lanes) else node.args[0]


class Forms:
    """The forms in which each variable is needed. Tiles in `elsewhere` are never in registers.

    A product's result has its rows on lines, or if `swapped` its columns, so that few rows fill the narrow side.
    """

    def __init__(self, survey: Survey, elsewhere: Collection[Expr] = (), swapped: bool = False) -> None:
        self.kernel, self._elsewhere, self._swapped = survey.kernel, elsewhere, swapped
        self._sides = {dot: survey.sides(dot) for dot in survey.dots}
        rows = {row for row, _ in self._sides.values()}
        if len(rows) > 1:
            raise Unsupported("the products do not all have the same rows")
        self.row = next(iter(rows), None)
        self._lines = {frozenset({dot.axis, column}): column for dot, (_, column) in reversed(self._sides.items())}
        self._lines |= {frozenset(pair): pair[swapped] for pair in self._sides.values()}
        self.needed: dict[Expr, dict[Form, None]] = defaultdict(dict)
        every, count = list(statements(self.kernel.body))[::-1], -1
        while count != (count := sum(map(len, self.needed.values()))):
            for statement in every:
                for expr, form in self.uses(statement):
                    self._need(expr, form)

    def uses(self, statement: Statement) -> Iterator[tuple[Expr, Form]]:
        """What a statement evaluates, and in which forms."""
        if isinstance(statement, Assign):
            yield from ((statement.value, form) for form in list(self.needed[statement.var]))
        else:
            parts = expressions(statement)
            form = self.usual(statement.offset if isinstance(statement, Store) else parts[0])
            yield from ((part, form) for part in parts)

    def usual(self, expr: Expr, wanted: Form = ()) -> Form:
        """The form that products give to such a tile. For one that no product spans, a form that includes `wanted`."""
        span = self.kernel.span(expr)
        if self.row is None or len(span) < 2:
            return tuple((axis, axis is self.row and not self._swapped) for axis in span)
        if len(span) > 2:
            raise Unsupported(f"a tile over {', '.join(axis.name for axis in span)} has no layout in registers")
        lines = self.row if self.row in span else next((axis for axis in span if dict(wanted).get(axis)), span[0])
        return tuple((axis, axis is self._lines.get(frozenset(span), lines)) for axis in span)

    def operands(self, dot: Dot) -> tuple[Form, Form]:
        """A left operand that lies like a result is transposed as it is used."""
        left, right = dot.args[:2]
        return self.usual(left), tuple((axis, axis is not dot.axis) for axis in self.kernel.span(right))

    def within(self, form: Form, expr: Expr) -> Form:
        return tuple(pair for pair in form if pair[0] in expr.free)

    def _need(self, expr: Expr, form: Form) -> None:
        if isinstance(expr, Var) and expr not in self._elsewhere:
            self.needed[expr][self.within(form, expr)] = None
        elif isinstance(expr, Dot):
            if form != self.usual(expr):
                raise Unsupported("the result of a product would have to be transposed")
            for operand, own in zip(expr.args, (*self.operands(expr), form), strict=True):
                self._need(operand, own)
        elif isinstance(expr, Best):
            self._need(expr.args[0], self.usual(expr.args[0]))
            self._need(expr.args[1], form)
        else:
            inner = self.usual(reduced_tile(expr), form) if isinstance(expr, Collapse | Lanes) else form
            for arg in expr.args:
                self._need(arg, inner)
