"""Integer arithmetic on indices: linear forms, bounds, and division that sees through reshapes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch

from nautilus.ir.expr import Axis, Const, Expr, Map, is_map
from nautilus.ir.sizes import Size, at_most, exact_quotient, normal

Bounds = tuple[Size, Size]


@dataclass(frozen=True)
class Linear:
    """Σ coefficient·atom + constant, in int64. An atom is any expression that is not itself such a sum."""

    terms: dict[Expr, Size]
    constant: Size = 0

    def __add__(self, other: Linear) -> Linear:
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = normal(terms.get(atom, 0) + coefficient)
        return Linear({atom: c for atom, c in terms.items() if c != 0}, normal(self.constant + other.constant))

    def scaled(self, factor: Size) -> Linear:
        terms = {atom: normal(c * factor) for atom, c in self.terms.items() if factor != 0}
        return Linear(terms, normal(self.constant * factor))

    def without(self, *atoms: Expr) -> Linear:
        return Linear({atom: c for atom, c in self.terms.items() if atom not in atoms}, self.constant)

    def divided(self, divisor: Size) -> tuple[Linear, Linear]:
        """`whole` and `rest` with self = divisor·whole + rest."""
        quotients = {atom: q for atom, c in self.terms.items() if (q := exact_quotient(c, divisor)) is not None}
        if isinstance(self.constant, int) and isinstance(divisor, int):
            whole, left = divmod(self.constant, divisor)
        else:
            exact = exact_quotient(self.constant, divisor)
            whole, left = (0, self.constant) if exact is None else (exact, 0)
        return Linear(quotients, whole), Linear(self.without(*quotients).terms, left)

    def expr(self) -> Expr:
        """The canonical expression, in which c·(x // c) + x % c has become x again."""
        for atom, coefficient in self.terms.items():
            if is_map(atom, "mod") and (divisor := _positive_size(atom.args[1])) is not None:
                quotient = linear(floor_div(atom.args[0], divisor)).scaled(coefficient * divisor)
                if quotient.terms and all(self.terms.get(a) == c for a, c in quotient.terms.items()):
                    return (self.without(atom) + quotient.scaled(-1) + linear(atom.args[0]).scaled(coefficient)).expr()
        total: Expr | None = None
        for atom, coefficient in sorted(self.terms.items(), key=_term_order):
            subtract = total is not None and isinstance(coefficient, int) and coefficient < 0
            factor = -coefficient if subtract else coefficient
            term = atom if factor == 1 else _int_map("mul", atom, _size(factor))
            total = term if total is None else _int_map("sub" if subtract else "add", total, term)
        if total is None:
            return _size(self.constant)
        return total if self.constant == 0 else _int_map("add", total, _size(self.constant))


def _term_order(term: tuple[Expr, Size]) -> tuple[bool, float, int]:
    atom, coefficient = term
    known = isinstance(coefficient, int)
    return known, -coefficient if known else 0, atom.order


def _size(size: Size) -> Const:
    wrapped = (size + 2**63) % 2**64 - 2**63 if isinstance(size, int) else size
    return Const(wrapped, torch.int64)


def _int_map(op: str, *args: Expr) -> Map:
    return Map(op, args, torch.int64)


def _positive_size(expr: Expr) -> Size | None:
    return expr.value if isinstance(expr, Const) and at_most(1, expr.value) else None


@lru_cache(maxsize=1 << 16)
def linear(expr: Expr) -> Linear:
    if isinstance(expr, Const):
        return Linear({}, expr.value)
    if isinstance(expr, Map) and expr.op in ("add", "sub", "neg", "mul"):
        first, last = linear(expr.args[0]), linear(expr.args[-1])
        if expr.op == "neg":
            return first.scaled(-1)
        if expr.op != "mul":
            return first + (last if expr.op == "add" else last.scaled(-1))
        if not first.terms or not last.terms:
            return first.scaled(last.constant) if first.terms else last.scaled(first.constant)
    return Linear({expr: 1})


def bounds(expr: Expr, known: Callable[[Expr], Bounds | None] | None = None) -> Bounds | None:
    """The least and greatest value of an integer expression, or None. `known` overrides the bounds of any node."""
    return _own_bounds(expr) if known is None else known(expr) or _bounds(expr, known)


@lru_cache(maxsize=1 << 16)
def _own_bounds(expr: Expr) -> Bounds | None:
    return _bounds(expr, None)


def _bounds(expr: Expr, known: Callable[[Expr], Bounds | None] | None) -> Bounds | None:
    if expr.dtype.is_floating_point:
        return None
    if expr.dtype == torch.bool:
        return 0, 1
    if isinstance(expr, Const):
        return expr.value, expr.value
    if isinstance(expr, Axis):
        return 0, normal(expr.size - 1)
    found = None
    if isinstance(expr, Map):
        found = _map_bounds(expr.op, [bounds(arg, known) for arg in expr.args])
    limits = torch.iinfo(expr.dtype)
    if expr.dtype == torch.int64:
        # Symbolic bounds are sums and products of sizes, which fit; a numeric bound past the limit may have wrapped.
        wraps = found is not None and any(isinstance(b, int) and not limits.min <= b <= limits.max for b in found)
        return None if wraps else found
    fits = found is not None and at_most(limits.min, found[0]) and at_most(found[1], limits.max)
    return found if fits else (limits.min, limits.max)


def _map_bounds(op: str, operands: list[Bounds | None]) -> Bounds | None:
    last = operands[-1]
    if op in ("mod", "checked") and last is not None and at_most(1, last[0]):
        return 0, normal(last[1] - 1)
    if op == "and" and last is not None and at_most(0, last[0]):
        return 0, last[1]
    first = operands[1] if op == "where" else operands[0]
    if first is None or last is None:
        return None
    if op == "cast":
        return first
    if op in ("add", "sub"):
        low, high = last if op == "add" else (-last[1], -last[0])
        return normal(first[0] + low), normal(first[1] + high)
    if op in ("mul", "neg"):
        corners = [normal(a * b) for a in first for b in (last if op == "mul" else (-1,))]
        return _both(_least(corners), _greatest(corners))
    if op == "shr" and last[0] == last[1] and isinstance(last[0], int) and 0 <= last[0] < 64:
        op, last = "floordiv", (2 ** last[0],) * 2
    if op == "floordiv" and at_most(1, last[0]):
        return _quotient_bounds(first, last)
    lows, highs = [first[0], last[0]], [first[1], last[1]]
    if op == "where":
        return _both(_least(lows), _greatest(highs))
    if op == "max":
        return _both(_greatest(lows, otherwise=last[0]), _greatest(highs))
    if op == "min":
        return _both(_least(lows), _least(highs, otherwise=last[1]))
    return None


def _quotient_bounds(dividend: Bounds, divisor: Bounds) -> Bounds | None:
    if all(isinstance(b, int) for b in (*dividend, *divisor)):
        corners = [a // b for a in dividend for b in divisor]
        return min(corners), max(corners)
    if not at_most(0, dividend[0]):
        return None
    count = exact_quotient(normal(dividend[1] + 1), divisor[0])
    return 0, dividend[1] if count is None else normal(count - 1)


def _least(sizes: list[Size], otherwise: Size | None = None) -> Size | None:
    return next((a for a in sizes if all(at_most(a, b) for b in sizes)), otherwise)


def _greatest(sizes: list[Size], otherwise: Size | None = None) -> Size | None:
    return next((a for a in sizes if all(at_most(b, a) for b in sizes)), otherwise)


def _both(low: Size | None, high: Size | None) -> Bounds | None:
    return None if low is None or high is None else (low, high)


def within(expr: Expr, size: Size) -> bool:
    """Whether 0 <= expr < size is proved."""
    found = bounds(expr)
    return found is not None and at_most(0, found[0]) and at_most(found[1] + 1, size)


def _common_factor(rest: Linear, divisor: Size) -> tuple[Size, Expr, Size, Linear] | None:
    """g, x, k and r with rest = g·x + r, divisor = g·k and 0 <= r < g."""
    for factor in rest.terms.values():
        if factor != 1 and at_most(1, factor) and (reduced := exact_quotient(divisor, factor)) is not None:
            whole, left = rest.divided(factor)
            if within(left.expr(), factor):
                return factor, whole.expr(), reduced, left
    return None


def floor_div(dividend: Expr, divisor: Size) -> Expr:
    """`dividend // divisor` for a positive divisor."""
    whole, rest = _divided(dividend, divisor)
    left = rest.expr()
    if within(left, divisor):
        return whole.expr()
    if common := _common_factor(rest, divisor):
        quotient = floor_div(common[1], common[2])
    elif is_map(left, "floordiv") and (inner := _positive_size(left.args[1])) is not None:
        quotient = floor_div(left.args[0], normal(inner * divisor))
    elif is_map(left, "mod") and (inner := _positive_size(left.args[1])) and (k := exact_quotient(inner, divisor)):
        quotient = modulo(floor_div(left.args[0], divisor), k)
    else:
        quotient = _int_map("floordiv", left, _size(divisor))
    return (whole + linear(quotient)).expr()


def modulo(dividend: Expr, divisor: Size) -> Expr:
    """`dividend % divisor` for a positive divisor."""
    _, rest = _divided(dividend, divisor)
    left = rest.expr()
    if within(left, divisor):
        return left
    if common := _common_factor(rest, divisor):
        factor, inner, reduced, small = common
        return (linear(modulo(inner, reduced)).scaled(factor) + small).expr()
    if is_map(left, "mod") and (outer := _positive_size(left.args[1])) and exact_quotient(outer, divisor):
        return modulo(left.args[0], divisor)
    return _int_map("mod", left, _size(divisor))


def _divided(dividend: Expr, divisor: Size) -> tuple[Linear, Linear]:
    # Data may wrap around in int64, and then its terms cannot be divided one by one.
    if bounds(dividend) is None and divisor != 1:
        return Linear({}), Linear({dividend: 1})
    return linear(dividend).divided(divisor)
