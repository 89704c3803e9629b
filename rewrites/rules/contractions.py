"""Rules that change which matrix products are formed. Extraction takes them only where they lower the work."""

from collections.abc import Iterator

from nautilus.rewrites.patterns import (
    FLOAT16,
    Axis,
    Operands,
    Rewrite,
    Term,
    bfloat16_if_both,
    call,
    depends_on,
    distinct,
    either_order,
    free_of,
    has,
    if_half,
    rewrite,
    rule,
    summed,
    total,
)
from nautilus.rewrites.traits import Trait


@rule("contractions")
def reorder(j: Axis, d: Axis, outer: Operands, inner: Operands, a: Term, b: Term, y: Term) -> Iterator[Rewrite]:
    """Σⱼ (Σ_d a_d·b_dj)·yⱼ = Σ_d a_d·(Σⱼ b_dj·yⱼ), which is (A·B)·Y = A·(B·Y)."""
    apart = [distinct(j, d), free_of(a, j)]
    for product in either_order(a, b):
        score = total(d, product, inner)
        tame = has(score, Trait.TAME)
        o = bfloat16_if_both(inner, inner)
        yield rewrite(total(j, score, outer), to=total(d, a * total(j, b), o), when=apart, floats=[tame])
        o = bfloat16_if_both(inner, outer)
        for body in either_order(score, y):
            yield rewrite(total(j, body, outer), to=total(d, a * total(j, b * y, o), o), when=[*apart, free_of(y, d)],
                          floats=[tame, distinct(score, y)], only=[depends_on(y, j), depends_on(b, j)])  # fmt: skip


@rule("contractions")
def expose_contraction(j: Axis, d: Axis, o: Operands, x: Term, g: Term, y: Term) -> Iterator[Rewrite]:
    """((Σ_d x_dj)·gⱼ)·yⱼ = (Σ_d x_dj)·(gⱼ·yⱼ), which brings an inner sum to where it can be reordered."""
    score = total(d, x, o)
    for weighted in either_order(score, g):
        for left in either_order(weighted, y):
            floats = [has(g, Trait.TAME | Trait.DIRECT), distinct(weighted, y), distinct(score, y)]
            steering = [summed(left, j), depends_on(score, j), depends_on(g, j), depends_on(y, j)]
            yield rewrite(left, to=score * (g * y), floats=floats, only=steering)


@rule("contractions")
def widen_contraction(j: Axis, d: Axis, o: Operands, x: Term, y: Term, c: Term) -> Iterator[Rewrite]:
    """Σⱼ (Σ_d x_dj)·yⱼ/c = (Σⱼ (Σ_d x_dj)·yⱼ)/c in float32, since without c the inner sum could overflow float16."""
    for body in either_order(total(d, x, o), y):
        for op in ("mul", "div"):
            yield rewrite(total(j, call(op, body, c), FLOAT16), to=call(op, total(j, body), c),
                          when=[free_of(c, j), distinct(j, d)], floats=[has(c, Trait.TAME)])  # fmt: skip


@rule("contractions")
def join_siblings(k: Axis, o: Operands, x: Term, a: Term, b: Term) -> Iterator[Rewrite]:
    """Σₖ xₖ·aₖ ± Σₖ xₖ·bₖ = Σₖ xₖ·(aₖ ± bₖ): two products with one operand in common become one."""
    floats = [if_half(o, a, Trait.UNIT), if_half(o, b, Trait.UNIT), has(a, Trait.TAME), has(b, Trait.TAME)]
    for op in ("add", "sub"):
        for first, joined in zip(either_order(x, a), either_order(x, call(op, a, b)), strict=True):
            for second in either_order(x, b):
                left = call(op, total(k, first, o), total(k, second, o))
                yield rewrite(left, to=total(k, joined, o), floats=floats)


@rule("contractions")
def split_bias(j: Axis, o: Operands, s: Term, b: Term) -> Iterator[Rewrite]:
    """Σⱼ (sⱼ + bⱼ) = Σⱼ sⱼ + Σⱼ bⱼ, which leaves a product s alone under the sum, where it can be reordered."""
    for body in either_order(s, b, "add"):
        yield rewrite(total(j, body, o), to=total(j, s) + total(j, b),
                      floats=[has(s, Trait.TAME | Trait.REDUCED), has(b, Trait.TAME | Trait.DIRECT)],
                      only=[depends_on(s, j), depends_on(b, j)])  # fmt: skip


RULES = (reorder, split_bias, expose_contraction, widen_contraction, join_siblings)
