"""Expressions as z3 terms, with floats as reals and integers unbounded."""

import math
import threading
from fractions import Fraction
from typing import Any

import sympy
import torch
import z3

from nautilus.ir.expr import Axis, Const, Expr, Map
from nautilus.ir.ops import BITWISE, LOG2_E, OPERATORS, holds_exactly
from nautilus.ir.sizes import Size

TIMEOUT_MS = 2000
LOCK = threading.RLock()  # z3's context is shared and not thread-safe: hold this while making or solving terms


def sort_of(dtype: torch.dtype) -> Any:
    return z3.BoolSort() if dtype == torch.bool else z3.RealSort() if dtype.is_floating_point else z3.IntSort()


class Encoder:
    """Translates expressions, and gathers in `facts` what is known of the unknowns that it makes.

    A load, a reduction or a variable is an unknown, unless `terms` already holds a meaning for it.
    """

    def __init__(self) -> None:
        self.terms: dict[Expr, Any] = {}
        self.facts: list[Any] = []
        self._powers: dict[str, Any] = {}

    def __call__(self, expr: Expr) -> Any:
        if expr not in self.terms:
            self.terms[expr] = self._encode(expr)
        return self.terms[expr]

    def size(self, size: Size) -> Any:
        if isinstance(size, int) or size.is_Integer:
            return z3.IntVal(int(size))
        if size.is_Symbol:
            if size.is_positive:
                self.facts.append(z3.Int(size.name) >= 1)
            return z3.Int(size.name)
        numerator, denominator = sympy.fraction(sympy.together(size.args[0] if size.func is sympy.floor else size))
        if denominator != 1:
            return OPERATORS["floordiv"].z3(self.size(numerator), self.size(denominator))  # type: ignore[misc]
        if size.is_Add or size.is_Mul:
            return (z3.Sum if size.is_Add else z3.Product)([self.size(part) for part in size.args])
        if size.is_Pow:
            return z3.Product([self.size(size.base)] * int(size.exp))
        return z3.Int(str(size))

    def _encode(self, expr: Expr) -> Any:
        if isinstance(expr, Const):
            return self._number(expr)
        if isinstance(expr, Map):
            return self.apply(expr.op, [self(arg) for arg in expr.args], expr.args[-1].dtype, expr.dtype)
        unknown = z3.FreshConst(sort_of(expr.dtype), getattr(expr, "name", "value"))
        if isinstance(expr, Axis):
            self.facts += [unknown >= 0, unknown < self.size(expr.size)]
        return unknown

    def _number(self, expr: Const) -> Any:
        if expr.dtype == torch.bool:
            return z3.BoolVal(expr.value)
        if not expr.dtype.is_floating_point:
            return self.size(expr.value)
        return z3.RealVal(Fraction(expr.value)) if math.isfinite(expr.value) else z3.Real(str(expr.value))

    def apply(self, op: str, args: list[Any], source: torch.dtype, dtype: torch.dtype) -> Any:
        """`op` on terms of type `source`, giving `dtype`. A rounding is a function of which nothing is known."""
        if op in ("exp", "exp2"):
            return self._power_of_two(args[0] * z3.RealVal(Fraction(LOG2_E)) if op == "exp" else args[0])
        if op == "cast" and holds_exactly(dtype, source):
            number = z3.If(args[0], 1, 0) if source == torch.bool != dtype else args[0]
            return z3.ToReal(number) if dtype.is_floating_point and z3.is_int(number) else number
        meaning = OPERATORS[op].z3
        if meaning is None or (op in BITWISE and dtype != torch.bool):
            return z3.Function(f"{op}_{source}_{dtype}", *(arg.sort() for arg in args), sort_of(dtype))(*args)
        return meaning(*args)

    def _power_of_two(self, exponent: Any) -> Any:
        """A product with one positive unknown for each term of the exponent, which gives z3 2^(a+b) = 2^a·2^b."""
        exponent = z3.simplify(exponent, som=True)
        result = z3.RealVal(1)
        for term in exponent.children() if z3.is_add(exponent) else [exponent]:
            leading = term.arg(0) if z3.is_mul(term) else term
            if z3.is_rational_value(term) and term.as_fraction() == 0:
                continue
            negative = z3.is_rational_value(leading) and leading.as_fraction() < 0
            key = z3.simplify(-term if negative else term, som=True).sexpr()
            if key not in self._powers:
                self._powers[key] = z3.FreshReal("power")
                self.facts.append(self._powers[key] > 0)
            result = result / self._powers[key] if negative else result * self._powers[key]
        return result

    def refute(self, claim: Any) -> str | None:
        """None if the facts prove `claim`. Otherwise a counterexample, or the reason why z3 gave up."""
        solver = z3.Solver()
        solver.set(timeout=TIMEOUT_MS)
        solver.add(*self.facts, z3.Not(claim))
        verdict = solver.check()
        if verdict == z3.unsat:
            return None
        return f"counterexample {solver.model()}" if verdict == z3.sat else f"unproved: {solver.reason_unknown()}"
