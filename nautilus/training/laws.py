"""The laws that this package applies. They are stated like rewrite rules, and z3 proves each before its first use."""

from collections.abc import Iterator

from nautilus.errors import InternalError
from nautilus.rewrites.patterns import Axis, Mask, Rewrite, Term, call, free_of, rewrite, rule, total, where
from nautilus.rewrites.proofs import refute
from nautilus.rewrites.rules import RULES


@rule()
def common_factor(a: Term, b: Term, c: Term, p: Mask) -> Iterator[Rewrite]:
    """a·c ± b·c = (a ± b)·c, and so for a common divisor or mask."""
    for op in ("add", "sub"):
        yield rewrite(call(op, a * c, b * c), to=call(op, a, b) * c)
        yield rewrite(call(op, a / c, b / c), to=call(op, a, b) / c)
        yield rewrite(call(op, where(p, a, 0), where(p, b, 0)), to=where(p, call(op, a, b), 0))


@rule()
def sum_by_terms(j: Axis, a: Term, b: Term, y: Term) -> Iterator[Rewrite]:
    """Σⱼ (aⱼ ± bⱼ)·yⱼ = Σⱼ aⱼ·yⱼ ± Σⱼ bⱼ·yⱼ."""
    for op in ("add", "sub"):
        yield rewrite(total(j, call(op, a, b) * y), to=call(op, total(j, a * y), total(j, b * y)))


@rule()
def sum_under_mask(j: Axis, p: Mask, x: Term) -> Iterator[Rewrite]:
    """Σⱼ where(p, xⱼ, 0) = where(p, Σⱼ xⱼ, 0)."""
    yield rewrite(total(j, where(p, x, 0)), to=where(p, total(j, x), 0), when=[free_of(p, j)])


@rule()
def divisor_to_exponent(x: Term, y: Term) -> Iterator[Rewrite]:
    """2ˣ/2ʸ = 2^(x − y), by which a positive divisor joins an exponent as its logarithm."""
    yield rewrite(call("exp2", x) / call("exp2", y), to=call("exp2", x - y))


OWN_LAWS = (common_factor, sum_by_terms, sum_under_mask, divisor_to_exponent)
_LAWS = {law.name: law for law in (*RULES, *OWN_LAWS)}


def relying_on(*names: str) -> None:
    """Raise unless z3 proves the laws and rules of these names. Proofs are remembered."""
    for name in names:
        for case in _LAWS[name].cases:
            if failure := refute(case):
                raise InternalError(f"the law {name} is not proved: {failure}")
