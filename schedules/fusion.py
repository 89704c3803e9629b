"""Reduction fusion: reductions over one axis, dependent ones too, as a monoid on a tuple of states."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import sympy
import torch

from nautilus.ir.build import TRUE, apply, cast, const, joined, replace, substitute, where, widen
from nautilus.ir.expr import Axis, Const, Expr, Map, Reduce, is_const, is_map, outside_reductions, walk
from nautilus.ir.graph import Fold, State, earlier
from nautilus.ir.ops import LOG2_E, OPERATORS, REDUCERS, identity
from nautilus.ir.tile import Var
from nautilus.schedules.products import sums_weights
from nautilus.schedules.repair import Combination, derive, symbols_of, to_expr

HEADROOM = 8  # the powers of two by which a term may exceed 1 while its reference lags
NOWHERE = 2**31 - 1  # the position of no element


class _NoRepair(Exception):
    """The summand has no repair, or none that is safe in floating point."""


def position_of(best: Expr, value: Expr, axis: Axis, wanted: Expr = TRUE) -> Expr:
    """The index where `value` is `best` or NaN, and NOWHERE elsewhere: its minimum is eager's argmax or argmin."""
    narrow = isinstance(axis.size, int) and axis.size < NOWHERE
    dtype = torch.int32 if narrow else torch.int64
    return where(wanted & _attains(value, best), cast(axis, dtype), identity("min", dtype))


def _attains(value: Expr, best: Expr) -> Expr:
    equal = apply("eq", value, best)
    return equal | apply("ne", value, value) if value.dtype.is_floating_point else equal


@dataclass(frozen=True)
class _Centre:
    """A running reference near `data`, and `shift`, the reference of a partial result less the present one."""

    reducer: str
    data: Expr
    reference: Expr
    shift: Expr


class _Monoid:
    def __init__(self, axis: Axis, lagging: bool) -> None:
        self.axis, self.lagging = axis, lagging
        self.states: dict[tuple[object, ...], State] = {}
        self.results: dict[Reduce, Expr] = {}
        self.repairs: list[str] = []

    def declare(self, reducer: str, term: Expr, slack: float = 0.0) -> Var:
        """The variable for this reduction, which is carried unchanged until told otherwise."""
        key = (reducer, term, slack) if slack else (reducer, term)
        if key not in self.states:
            # No variable of a tile program has a dot in its name.
            name = f"{self.axis.name}.{'reference' if slack else reducer}{len(self.states)}"
            var = Var(name, term.dtype, term.free - {self.axis})
            self.states[key] = State(var, reducer, term, earlier(var), slack=slack)
        return self.states[key].var

    def carry(self, reducer: str, term: Expr, carried: Expr, operands: torch.dtype | None, lanewise: bool) -> None:
        self.states[reducer, term] = State(self.declare(reducer, term), reducer, term, carried, operands, lanewise)

    def add(self, member: Reduce) -> None:
        body = substitute(member.body, {member.axis: self.axis})
        if any(node in self.results for node in walk(body)):
            if member.op != "sum" or not member.dtype.is_floating_point:
                raise _NoRepair
            self.results[member] = _Summand(self, body, member.operands).accumulate(sums_weights(member))
        elif REDUCERS[member.op].position:
            best = self.declare(REDUCERS[member.op].combine, body)
            stands = _attains(earlier(best), best)
            # While an earlier best stands so does its position, and a tile need not be searched.
            unset = apply("eq", earlier(best), identity(REDUCERS[member.op].combine, best.dtype))
            term = position_of(best, body, self.axis, ~stands | unset)
            first = self.declare("min", term)
            kept = where(stands, earlier(first), identity("min", term.dtype))
            self.carry("min", term, kept, None, True)
            self.results[member] = cast(first, torch.int64)
        else:
            self.results[member] = var = self.declare(member.op, body)
            self.carry(member.op, body, earlier(var), member.operands, True)

    def centre(self, reducer: str, data: Expr, slack: float = 0.0, hides_some: bool = False) -> _Centre:
        """Centre on the running maximum, minimum or mean. Until there is one the reference is 0, and nothing moves.

        A sum that `hides_some` of the data stays finite beside an infinite extreme, and then nothing moves either.
        """
        state = self.declare(reducer, data, slack if self.lagging else 0.0)
        if reducer == "sum":
            count = self.declare("sum", const(1, data.dtype))
            reference, before = state / apply("max", count, 1), earlier(state) / earlier(count)
            empty = apply("eq", earlier(count), 0)
        else:
            nothing = identity(reducer, data.dtype)
            reference, before = where(apply("eq", state, nothing), 0, state), earlier(state)
            empty = apply("eq", before, nothing)
            empty = empty | apply("eq", before, state) if hides_some else empty
        return _Centre(reducer, data, reference, where(empty, 0, before - reference))


class _Summand:
    """A sum that needs other reductions of its own loop, in the symbols of `repair.derive`.

    y is a centred value and d its shift; x is other data and g a mask on it; c is known before the loop. Known only
    after it are a, the distance of a centred value from what the user wrote; p, a factor; and h, a mask on the result.
    """

    def __init__(self, monoid: _Monoid, body: Expr, operands: torch.dtype | None) -> None:
        self.monoid, self.axis, self.body, self.operands = monoid, monoid.axis, body, operands
        self.meanings: dict[sympy.Symbol, Expr] = {}
        self.shifts: dict[sympy.Symbol, sympy.Symbol] = {}
        self.unmasked: set[sympy.Symbol] = set()
        self.late: set[Expr] = set()
        for node in walk(body):
            if node in monoid.results or not self.late.isdisjoint(node.args):
                self.late.add(node)
        self.centres: dict[Expr, _Centre] = {}

    def accumulate(self, rounded: bool) -> Expr:
        """Add the accumulators to the monoid, and return the finished sum. Its terms may be `rounded` as operands."""
        summand, _ = self._abstract(self.body, ())
        varying, parameters = symbols_of(self.meanings, "x", "y", "g"), symbols_of(self.meanings, "a", "p", "h")
        repair = derive(summand, tuple(self.shifts.items()), varying, parameters)
        if repair is None or not all(self._stays_in_range(c, basis) for c, basis in repair.finish):
            raise _NoRepair
        if any(self._squares_gaps(basis) for basis, _ in repair.moved):
            raise _NoRepair
        terms = {basis: self._product(basis, "g") for basis, _ in repair.moved}
        if rounded and self.operands:
            terms = {basis: widen(cast(term, self.operands)) for basis, term in terms.items()}
        totals = {basis: self.monoid.declare("sum", term) for basis, term in terms.items()}
        for basis, moved in repair.moved:
            carried = self._combined(moved, {b: earlier(var) for b, var in totals.items()}, guard=False)
            self.monoid.carry("sum", terms[basis], carried, self.operands, lanewise=len(moved) == 1)
        self.monoid.repairs += repair.describe()
        return self._combined(repair.finish, totals, guard=bool(symbols_of(self.meanings, "g")))

    def _symbol(self, kind: str, meaning: Expr) -> sympy.Symbol:
        same_kind = [symbol for symbol in self.meanings if symbol.name[0] == kind]
        symbol = next((s for s in same_kind if self.meanings[s] is meaning), sympy.Symbol(f"{kind}{len(same_kind)}"))
        self.meanings[symbol] = meaning
        return symbol

    def _constant(self, value: float) -> sympy.Expr:
        return sympy.Integer(value) if value in (1, -1) else self._symbol("c", const(value, self.body.dtype))

    def _affine(self, expr: Expr) -> tuple[Expr, float] | None:
        """x and s, if `expr` is s·x plus what is the same all along the axis, for early data x and a constant s."""
        if expr not in self.late:
            data, factor = expr.args if is_map(expr, "mul") else (expr, expr)
            if isinstance(factor, Const) and factor.value > 0 and ("max", data) in self.monoid.states:
                return data, factor.value  # which saves a second running maximum
            return expr, 1.0
        running = [arg for arg in expr.args if self.axis in arg.free]
        if not isinstance(expr, Map) or len(running) != 1 or (inner := self._affine(running[0])) is None:
            return None
        data, slope = inner
        if expr.op in ("add", "sub", "neg"):
            return data, -slope if expr.op != "add" and running[0] is expr.args[-1] else slope
        scale = next((arg.value for arg in expr.args if isinstance(arg, Const)), 0)
        if scale and (expr.op == "mul" or (expr.op == "div" and running[0] is expr.args[0])):
            return data, slope * scale if expr.op == "mul" else slope / scale
        return None

    def _centred(self, expr: Expr, masks: tuple[Expr, ...], scale: float | None = None) -> sympy.Expr:
        """`expr`·`scale` as c·y + a. With a scale it is an exponent, and is centred so that c·y is never positive."""
        affine = self._affine(expr)
        if affine is None:
            raise _NoRepair
        data, slope = affine[0], affine[1] * (scale or 1)
        if data not in self.centres:
            self.centres[data] = self._choose_centre(data, masks, None if scale is None else slope)
        elif scale is not None and self.centres[data].reducer != ("max" if slope > 0 else "min"):
            raise _NoRepair
        centre = self.centres[data]
        y = self._symbol("y", centre.data - centre.reference)
        self.shifts[y] = sympy.Symbol(f"d{y.name[1:]}")
        self.meanings[self.shifts[y]] = centre.shift
        # The user's own expression at the reference keeps the user's order of subtractions, and so its accuracy.
        at_reference = replace(expr, {data: centre.reference})
        return self._constant(slope) * y + self._symbol("a", at_reference * (scale or 1))

    def _choose_centre(self, data: Expr, masks: tuple[Expr, ...], exponent_slope: float | None) -> _Centre:
        states = self.monoid.states
        if exponent_slope is None:
            # A polynomial cancels unless it is centred on what the user subtracts.
            reducer = next((r for r in ("max", "min", "sum") if (r, data) in states), None)
            if reducer is None or (masks and reducer == "sum"):
                raise _NoRepair
            return self.monoid.centre(reducer, data)
        reducer = "max" if exponent_slope > 0 else "min"
        shared = (reducer, data) in states
        for mask in () if shared else masks:
            data = where(mask, data, identity(reducer, data.dtype))
        return self.monoid.centre(reducer, data, HEADROOM / abs(exponent_slope), hides_some=shared and bool(masks))

    def _abstract(self, expr: Expr, masks: tuple[Expr, ...]) -> tuple[sympy.Expr, bool]:
        """`expr` in sympy, and whether it holds a sum that is not centred. A product of two such would cancel."""
        if expr not in self.late:
            symbol = self._symbol("x" if self.axis in expr.free else "c", expr)
            self.unmasked.update(() if masks else {symbol})
            return symbol, False
        if self.axis not in expr.free:
            if all(member.op != "sum" for member in self.monoid.results if member in set(walk(expr))):
                raise _NoRepair  # dividing by a maximum is how a user keeps a sum from overflowing
            return self._symbol("p", expr), False
        if self._affine(expr):
            return self._centred(expr, masks), False
        if not isinstance(expr, Map):
            raise _NoRepair
        if expr.op in ("exp", "exp2"):
            return 2 ** self._centred(expr.args[0], masks, LOG2_E if expr.op == "exp" else 1.0), False
        if expr.op == "where":
            return self._masked(expr, masks)
        meaning = OPERATORS[expr.op].sympy
        if meaning is None or (expr.op == "div" and expr.args[1] in self.late and self.axis in expr.args[1].free):
            raise _NoRepair
        # An exponent chooses its centre first, since a polynomial in the same data can share it.
        parts = {arg: self._abstract(arg, masks) for arg in sorted(expr.args, key=lambda a: not _has_power(a))}
        sums = sum(parts[arg][1] for arg in expr.args)
        if expr.op == "mul" and sums > 1:
            raise _NoRepair
        return meaning(*(parts[arg][0] for arg in expr.args)), bool(sums) or expr.op in ("add", "sub")

    def _masked(self, expr: Expr, masks: tuple[Expr, ...]) -> tuple[sympy.Expr, bool]:
        condition, yes, no = expr.args
        if is_const(yes, 0):
            condition, yes, no = ~condition, no, yes
        running = self.axis in condition.free
        if not is_const(no, 0) or (running and condition in self.late):
            raise _NoRepair
        kept, has_sum = self._abstract(yes, (*masks, condition) if running else masks)
        return self._symbol("g" if running else "h", condition) * kept, has_sum

    def _squares_gaps(self, basis: sympy.Expr) -> bool:
        """Whether it is a power of the distance to an extreme. Its repair would turn an infinite sum into NaN."""
        base, exponent = basis.as_base_exp()
        gaps = (centre.data - centre.reference for centre in self.centres.values() if centre.reducer != "sum")
        return exponent != 1 and any(gap is self.meanings.get(base) for gap in gaps)

    def _stays_in_range(self, coefficient: sympy.Expr, basis: sympy.Expr) -> bool:
        """Whether the sum can do without its late factors until the end."""
        factors = symbols_of(self.meanings, "p")
        if any(power.base in factors and abs(power.exp) > 2 for power in coefficient.atoms(sympy.Pow)):
            return False
        if self.operands != torch.float16:
            return True
        unbounded = [f for f in sympy.Mul.make_args(basis) if not (f.is_Pow and f.base == 2) and str(f)[0] != "g"]
        return len(unbounded) <= 1

    def _product(self, function: sympy.Expr, mask_kind: str, times: Expr | None = None) -> Expr:
        """`function`·`times`, with each mask as a `where` around what it hid and not around the rest."""
        masks = symbols_of(self.meanings, mask_kind)
        if function.is_Add and function.free_symbols & masks:
            return joined("add", (self._product(term, mask_kind, times) for term in function.args), self.body)
        parts = sympy.Mul.make_args(function)
        used = sorted({f.as_base_exp()[0] for f in parts} & masks, key=str)
        outside = [f for f in parts if used and mask_kind == "g" and f in self.unmasked]
        hidden = [f for f in parts if f not in outside and f.as_base_exp()[0] not in masks]
        if any(f.free_symbols & masks for f in hidden):
            raise _NoRepair
        result = to_expr(sympy.Mul(*hidden), self.meanings.__getitem__, self.body.dtype)
        result = result if times is None else result * times
        for mask in used:
            result = where(self.meanings[mask], result, 0)
        return joined("mul", (result, *(self.meanings[f] for f in outside)), result)

    def _combined(self, combination: Combination, totals: dict[sympy.Expr, Var], guard: bool) -> Expr:
        """With `guard`, a sum that masks left empty stays 0 even if its coefficient is infinite."""
        terms = [(self._product(c, "h", totals[basis]), totals[basis]) for c, basis in combination]
        kept = (where(apply("eq", total, 0), 0, term) if guard else term for term, total in terms)
        return joined("add", kept, const(0, self.body.dtype))


def _has_power(expr: Expr) -> bool:
    return any(is_map(node, "exp", "exp2") for node in outside_reductions(expr))


@lru_cache(maxsize=4096)
def _fused(members: tuple[Reduce, ...], axis: Axis, lagging: bool) -> Fold | None:
    monoid = _Monoid(axis, lagging)
    try:
        for member in members:
            monoid.add(member)
    except _NoRepair:
        return None
    return Fold(axis, tuple(monoid.states.values()), monoid.results, tuple(dict.fromkeys(monoid.repairs)))


def fuse(members: Sequence[Reduce], axis: Axis, lagging: bool = False) -> Fold | None:
    """One pass over `axis` for all of `members`, which are in dependency order. None if one of them has no repair."""
    return _fused(tuple(members), axis, lagging)
