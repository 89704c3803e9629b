import math
from dataclasses import replace

import pytest

from nautilus.errors import InternalError
from nautilus.ir.sizes import Bucket
from nautilus.rewrites import Limits
from nautilus.rewrites.nodes import Graph
from nautilus.rewrites.patterns import Axis, Mask, Term, call, distinct, free_of, has, over, rewrite, rule, total, where
from nautilus.rewrites.proofs import refute
from nautilus.rewrites.rules import RULES
from nautilus.rewrites.saturate import saturate
from nautilus.rewrites.traits import Trait
from tests.rewrites import terms

x, y, c = (Term("variable", name=name) for name in "xyc")
j, d, p = Axis("variable", name="j"), Axis("variable", name="d"), Mask("variable", name="p")
POSITIVE = [free_of(c, j), has(c, Trait.POSITIVE)]


@pytest.mark.parametrize("stated", RULES, ids=lambda stated: stated.name)
def test_every_rule_is_proved(stated):
    assert stated.algebra and stated.cases
    assert [refute(case) for case in stated.cases] == [None] * len(stated.cases)


@pytest.mark.parametrize("stated", [r for r in RULES if any(case.when for case in r.cases)], ids=lambda r: r.name)
def test_every_condition_is_needed(stated):
    for case in stated.cases:
        for left_out in case.when:
            failure = refute(replace(case, when=tuple(other for other in case.when if other != left_out)))
            assert failure and failure.startswith("unproved" if left_out.kind == "distinct" else "counterexample")


WRONG = {
    "true only of one term": rewrite(total(j, x * y), to=total(j, x) * total(j, y)),
    "an addend leaves a sum": rewrite(total(j, x + c), to=total(j, x) + c, when=[free_of(c, j)]),
    "a dividend leaves a sum": rewrite(total(j, c / x), to=c / total(j, x), when=[free_of(c, j)]),
    "max is additive": rewrite(over("max", j, x + y), to=over("max", j, x) + over("max", j, y)),
    "max becomes min": rewrite(over("max", j, x * c), to=over("min", j, x) * c, when=POSITIVE),
    "argmax becomes argmin": rewrite(over("argmax", j, x * c), to=over("argmin", j, x), when=POSITIVE),
    "the wrong base": rewrite(call("exp", x), to=call("exp2", x)),
    "a fill is not scaled": rewrite(where(p, x * c, 5), to=where(p, x, 5) * c, when=POSITIVE),
    "a mask keeps its sign": rewrite(y - where(p, x, -math.inf), to=where(p, y - x, -math.inf)),
    "a factor is lost in a swap": rewrite(
        total(j, total(d, x) * y), to=total(d, total(j, x)) * y, when=[distinct(j, d), free_of(y, d)]
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_z3_refutes(name):
    assert refute(WRONG[name]).startswith("counterexample")


def test_an_unproved_rule_is_never_used():
    @rule()
    def too_good(j: Axis, x: Term, y: Term):
        """Σ x·y = Σ x · Σ y."""
        yield rewrite(total(j, x * y), to=total(j, x) * total(j, y))

    with pytest.raises(InternalError, match="too_good is not proved: counterexample"):
        saturate(Graph([terms.dot()], Bucket()), [too_good], Limits())
