"""The z3 obligation of a rule: over the reals with both infinities and NaN, and by induction over each reduction."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from itertools import product
from typing import Any, Literal

import torch
import z3

from nautilus.ir.ops import REDUCERS
from nautilus.ir.smt import LOCK, Encoder
from nautilus.rewrites.patterns import REDUCTIONS, Mask, Number, Pattern, Rewrite
from nautilus.rewrites.traits import Trait

Length = Literal["one", "n", "n+1"]
FINITE, NAN = 0, 2  # the other two kinds of value, -1 and 1, are the infinities


@dataclass(frozen=True)
class Value:
    """`real` counts only if `kind` is FINITE. `best` is the extreme at the position that an argmax gives."""

    real: Any
    kind: Any = FINITE
    best: Any = None


@cache
def refute(case: Rewrite) -> str | None:
    """None if z3 proves the case. Otherwise a counterexample, or the reason why z3 gave up."""
    axes = list(dict.fromkeys(p.args[0] for side in (case.left, case.to) for p in side.parts() if p.op in REDUCTIONS))
    if len(axes) > 1 and not any(c.kind == "distinct" and set(c.args) == set(axes) for c in case.when):
        return "unproved: the axes may be one and the same"
    cases: tuple[Length, ...] = ("one", "n+1")
    with LOCK:
        for lengths in product(cases, repeat=len(axes)):
            meaning = _Meaning(case)
            claims = [meaning.claim(dict(zip(axes, at, strict=True))) for at in _up_to(lengths)]
            if failure := meaning.encoder.refute(z3.Implies(z3.And(claims[1:]), claims[0])):
                return failure
    return None


def _up_to(lengths: tuple[Length, ...]) -> Iterator[tuple[Length, ...]]:
    """`lengths`, and then the shorter ones that the induction may assume."""
    choices: list[tuple[Length, ...]] = [("n+1", "n") if length == "n+1" else (length,) for length in lengths]
    return product(*choices)


class _Meaning:
    """Both sides of a case as z3 terms. A reduction of length n is an unknown, and so is a term at each index."""

    def __init__(self, case: Rewrite) -> None:
        self.encoder = Encoder()
        self._case = case
        self._unknowns: dict[Any, Value] = {}
        # Only a rule that speaks of infinity is proved for infinite terms. The others rest on their `floats`.
        self._extended = any(math.isinf(part.value) for part in case.left.parts())

    def claim(self, lengths: Mapping[Pattern, Length]) -> Any:
        left, right = (self._value(side, lengths, {}) for side in (self._case.left, self._case.to))
        return z3.And(left.kind == right.kind, z3.Implies(left.kind == FINITE, left.real == right.real))

    def _value(self, pattern: Pattern, lengths: Mapping[Pattern, Length], at: Mapping[Pattern, str]) -> Value:
        if pattern.name:
            return self._variable(pattern, at)
        if pattern.op == "literal":
            finite = math.isfinite(pattern.value)
            kind = FINITE if finite else int(math.copysign(1, pattern.value))
            return Value(z3.RealVal(Fraction(pattern.value if finite else 0)), kind)
        if pattern.op in REDUCTIONS:
            return self._reduction(pattern, lengths, at)
        return self._apply(pattern.op, [self._value(arg, lengths, at) for arg in pattern.args])

    def _indices(self, pattern: Pattern, at: Mapping[Pattern, str]) -> frozenset[tuple[Pattern, str]]:
        """The entries of `at` on which the pattern may depend."""
        if pattern.op in REDUCTIONS:
            return self._indices(pattern.args[2], {axis: i for axis, i in at.items() if axis != pattern.args[0]})
        if not pattern.name or isinstance(pattern, Number):
            return frozenset().union(*(self._indices(arg, at) for arg in pattern.args))
        absent = [c.args[1] for c in self._case.when if c.kind == "free_of" and c.args[0] == pattern]
        return frozenset(item for item in at.items() if item[0] not in absent)

    def _variable(self, variable: Pattern, at: Mapping[Pattern, str]) -> Value:
        key = variable, self._indices(variable, at)
        if key not in self._unknowns:
            real = z3.FreshBool(variable.name) if isinstance(variable, Mask) else z3.FreshReal(variable.name)
            kind = z3.FreshInt(f"{variable.name}_kind") if self._extended else z3.IntVal(FINITE)
            self.encoder.facts += [kind >= -1, kind <= 1]
            for condition in self._case.when:
                if condition.kind == "has" and condition.args[0] == variable:
                    self.encoder.facts += _facts(condition.traits, real, kind)
            self._unknowns[key] = Value(real, kind)
        return self._unknowns[key]

    def _reduction(self, pattern: Pattern, lengths: Mapping[Pattern, Length], at: Mapping[Pattern, str]) -> Value:
        axis, _, body = pattern.args
        reducer = REDUCERS[pattern.op]
        if lengths[axis] == "n":
            inner = frozenset((p.args[0], lengths[p.args[0]]) for p in body.parts() if p.op in REDUCTIONS)
            # Both sides agree on the position so far, by induction, so one index names it for both.
            best = self._value(body, lengths, {**at, axis: "best"}).real if reducer.position else None
            unknown = Value(z3.FreshReal(pattern.op), best=best)
            return self._unknowns.setdefault((pattern, inner, self._indices(pattern, at)), unknown)
        if lengths[axis] == "one":
            only = self._value(body, lengths, {**at, axis: "first"})
            return Value(z3.RealVal(0), best=only.real) if reducer.position else only
        before = self._reduction(pattern, {**lengths, axis: "n"}, at)
        last = self._value(body, lengths, {**at, axis: "last"})
        if not reducer.position:
            return self._apply(reducer.combine, [before, last])
        best = self._apply(reducer.combine, [Value(before.best), last]).real
        return Value(z3.If(best == before.best, before.real, z3.Real("last")), best=best)

    def _apply(self, op: str, args: list[Value]) -> Value:
        op = op.removesuffix("_nonzero")  # the guard changes nothing while the divisor is not 0
        if op == "expm1":
            return self._apply("sub", [self._apply("exp", args), Value(z3.RealVal(1))])
        if op == "div":
            self.encoder.facts.append(args[1].real != 0)
        real = self.encoder.apply(op, [arg.real for arg in args], torch.float32, torch.float32)
        return Value(real, _kind(op, args) if self._extended else FINITE)


def _facts(traits: Trait, real: Any, kind: Any) -> list[Any]:
    facts = [z3.And(kind == FINITE, real > 0)] if Trait.POSITIVE in traits else []
    return facts + [kind != barred for trait, barred in ((Trait.CAPPED, 1), (Trait.FLOORED, -1)) if trait in traits]


def _kind(op: str, args: list[Value]) -> Any:
    """Whether a result is finite, infinite or NaN, as IEEE 754 has it."""
    if op == "where":
        return z3.If(args[0].real, args[1].kind, args[2].kind)
    first, last = args[0].kind, args[-1].kind
    if op in ("add", "sub"):
        other = last if op == "add" else -last
        special = z3.If(first == FINITE, other, z3.If(z3.Or(other == FINITE, other == first), first, NAN))
    elif op == "mul":
        a, b = (z3.If(v.kind == FINITE, z3.If(v.real > 0, 1, z3.If(v.real < 0, -1, 0)), v.kind) for v in args)
        special = z3.If(z3.Or(a == 0, b == 0), NAN, z3.If(a == b, 1, -1))
    else:
        special = z3.FreshInt("kind")
    finite = z3.And([arg.kind == FINITE for arg in args])
    return z3.If(finite, FINITE, z3.If(z3.Or([arg.kind == NAN for arg in args]), NAN, special))
