"""Deriving repairs with sympy, and proving them with z3.

A summand g(y, p) depends on centred values y = x - reference, and on parameters p that are known only after the loop.
Written as Σ coefficient(p)·basis(y), it needs one accumulator for each basis function. When the reference moves by δ,
each basis function at y + δ is again such a sum, and that sum is its repair.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import sympy
import torch

from nautilus.ir import smt
from nautilus.ir.build import apply, const, joined
from nautilus.ir.expr import Expr
from nautilus.ir.tile import Var

MOST_ACCUMULATORS = 8
Combination = tuple[tuple[sympy.Expr, sympy.Expr], ...]  # (coefficient, basis function) pairs, to be added


@dataclass(frozen=True)
class Repair:
    """`summand` is `finish`, and each basis function, with `shifts` added to its centred values, is its `moved`."""

    summand: sympy.Expr
    shifts: tuple[tuple[sympy.Symbol, sympy.Symbol], ...]
    finish: Combination
    moved: tuple[tuple[sympy.Expr, Combination], ...]

    def describe(self) -> list[str]:
        def total(combination: Combination) -> str:
            return " + ".join(f"{'' if c == 1 else f'({c})·'}Σ {basis}" for c, basis in combination)

        changed = [(basis, moved) for basis, moved in self.moved if moved != ((1, basis),)]
        lines = [f"Σ {basis} becomes {total(moved)} when the reference moves" for basis, moved in changed]
        return lines or [f"Σ {self.summand} is finished as {total(self.finish)}"]


def _separated(function: sympy.Expr, varying: frozenset[sympy.Symbol], late: frozenset[sympy.Symbol]) -> Combination:
    """`function` as few products of a part free of `varying` and a part free of `late`."""
    by_late_part: dict[sympy.Expr, sympy.Expr] = {}
    for term in sympy.Add.make_args(sympy.expand(function)):
        early, late_part = term.as_independent(*late, as_Add=False) if late else (term, sympy.Integer(1))
        by_late_part[late_part] = by_late_part.get(late_part, 0) + early
    by_basis: dict[sympy.Expr, sympy.Expr] = {}
    for late_part, early in by_late_part.items():
        scale, basis = sympy.factor_terms(early).as_independent(*varying, as_Add=False)
        if basis.could_extract_minus_sign():
            scale, basis = -scale, -basis
        by_basis[basis] = by_basis.get(basis, 0) + scale * late_part
    return tuple((sympy.factor_terms(c), b) for b, c in sorted(by_basis.items(), key=sympy.default_sort_key))


@lru_cache(maxsize=1024)
def derive(
    summand: sympy.Expr,
    shifts: tuple[tuple[sympy.Symbol, sympy.Symbol], ...],
    varying: frozenset[sympy.Symbol],
    parameters: frozenset[sympy.Symbol],
) -> Repair | None:
    """A proved repair, or None. `shifts` pairs each centred value with its δ; `varying` runs with the sum."""
    finish = _separated(summand, varying, parameters)
    moved: dict[sympy.Expr, Combination] = {}
    pending = list(finish)
    while pending:
        coefficient, basis = pending.pop()
        if coefficient.free_symbols & varying or len(moved) > MOST_ACCUMULATORS:
            return None
        if basis not in moved:
            shifted = basis.xreplace({y: y + delta for y, delta in shifts})
            moved[basis] = _separated(shifted, varying, frozenset(delta for _, delta in shifts))
            pending += moved[basis]
    repair = Repair(summand, shifts, finish, tuple(moved.items()))
    return repair if refute(repair) is None else None


def refute(repair: Repair) -> str | None:
    """None if z3 proves the repair for one element and for the sum of two partial results. Otherwise, why not."""

    def real(function: sympy.Expr) -> Expr:
        return to_expr(function, lambda symbol: Var(symbol.name, torch.float64), torch.float64)

    def total(combination: Combination, accumulated: Callable[[sympy.Expr], Expr]) -> Expr:
        return joined("add", (real(c) * accumulated(basis) for c, basis in combination), const(0, torch.float64))

    def partial(side: str) -> Callable[[sympy.Expr], Expr]:
        return lambda basis: Var(f"{side} {basis}", torch.float64)

    left, right = partial("left"), partial("right")
    equalities = [(real(repair.summand), total(repair.finish, real))]
    for basis, moved in repair.moved:
        equalities.append((real(basis.xreplace({y: y + delta for y, delta in repair.shifts})), total(moved, real)))
        equalities.append((total(moved, lambda b: left(b) + right(b)), total(moved, left) + total(moved, right)))
    with smt.LOCK:
        encode = smt.Encoder()
        for denominator in repair.summand.atoms(sympy.Pow):
            if denominator.exp.is_negative:
                encode.facts.append(encode(real(denominator.base)) != 0)
        return next(filter(None, (encode.refute(encode(a) == encode(b)) for a, b in equalities)), None)


def to_expr(function: sympy.Expr, meaning: Callable[[sympy.Symbol], Expr], dtype: torch.dtype) -> Expr:
    """Powers of two are multiplied first, so that a vanishing one meets a huge factor before that can overflow."""
    if function.is_Symbol:
        return meaning(function)
    if function.is_Number:
        return const(float(function), dtype)
    if function.is_Add:
        terms = sorted(function.args, key=lambda term: (term.could_extract_minus_sign(), sympy.default_sort_key(term)))
        result = to_expr(terms[0], meaning, dtype)
        for term in terms[1:]:
            negative = term.could_extract_minus_sign()
            result = apply("sub" if negative else "add", result, to_expr(-term if negative else term, meaning, dtype))
        return result
    if function.is_Pow and function.base == 2:
        return apply("exp2", to_expr(function.exp, meaning, dtype))
    result = const(1, dtype)
    for factor in sorted(sympy.Mul.make_args(function), key=_factor_order):
        base, power = factor.as_base_exp()
        if factor.is_Number or not power.is_Integer:
            base, power = factor, 1
        for _ in range(abs(power)):
            result = apply("mul" if power > 0 else "div", result, to_expr(base, meaning, dtype))
    return result


def _factor_order(factor: sympy.Expr) -> tuple[bool, bool, str]:
    # Scales are named `c…`; they come before the rest so that they fold into one constant.
    return not (factor.is_Pow and factor.base == 2), not (factor.is_Number or str(factor)[0] == "c"), str(factor)


def symbols_of(meanings: Mapping[sympy.Symbol, Expr], *kinds: str) -> frozenset[sympy.Symbol]:
    return frozenset(symbol for symbol in meanings if symbol.name[0] in kinds)
