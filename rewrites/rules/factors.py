"""Rules that take out of a sum what does not depend on its axis.

A factor first floats to the top of the summed product, one level a step, and then leaves. There is no general
associativity, under which the e-graph would explode.
"""

from collections.abc import Iterator

from nautilus.rewrites.patterns import (
    Axis,
    Condition,
    Mask,
    Operands,
    Pattern,
    Rewrite,
    Term,
    call,
    depends_on,
    distinct,
    either_order,
    free_of,
    has,
    if_half,
    normalised,
    rewrite,
    rule,
    summed,
    total,
    where,
)
from nautilus.rewrites.traits import Trait

# `mul_nonzero` and `div_nonzero` give 0 for a first operand of 0, even if the second is 0, infinite or NaN.
SCALINGS = ("mul", "div", "mul_nonzero", "div_nonzero")


def _floated(j: Axis, x: Term, y: Term, wrapped: Pattern, floats: list[Condition]) -> Iterator[Rewrite]:
    """f(x)·y = f(x·y) on either side of a product, and f(x)/y = f(x/y), for f(x) = `wrapped`."""
    for left, rest in (*zip(either_order(wrapped, y), either_order(x, y), strict=True), (wrapped / y, x / y)):
        outer = [free_of(arg, j) for arg in wrapped.args if arg != x and not arg.is_constant]
        yield rewrite(left, to=call(wrapped.op, *(rest if arg == x else arg for arg in wrapped.args)), floats=floats,
                      only=[summed(left, j), depends_on(x, j), depends_on(y, j), *outer])  # fmt: skip


@rule()
def float_factor(j: Axis, c: Term, x: Term, y: Term) -> Iterator[Rewrite]:
    """(xⱼ·c)·yⱼ = (xⱼ·yⱼ)·c, and so for a divisor. A factor stays if it guards against overflow, or is squared."""
    yield rewrite(c * x, to=x * c, only=[summed(c * x, j), free_of(c, j), depends_on(x, j)])
    for op in SCALINGS:
        yield from _floated(j, x, y, call(op, x, c), [has(c, Trait.TAME), distinct(call(op, x, c), y)])


@rule()
def float_past_mask(j: Axis, p: Mask, c: Term, x: Term) -> Iterator[Rewrite]:
    """where(pⱼ, xⱼ·c, 0) = where(pⱼ, xⱼ, 0)·c. The normaliser of a fully hidden row is 0 or NaN, so 0 must stay 0."""
    for op in SCALINGS:
        left, guarded = where(p, call(op, x, c), 0), op if op.endswith("nonzero") else f"{op}_nonzero"
        steering = [summed(left, j), free_of(c, j), depends_on(p, j)]
        if op == "mul":
            finite = has(c, Trait.INDEXED | Trait.FITS_HALF)
            yield rewrite(left, to=where(p, x, 0) * c, floats=[finite], only=steering)
        normaliser = has(c, Trait.TAME | Trait.REDUCED)
        yield rewrite(left, to=call(guarded, where(p, x, 0), c), floats=[normaliser], only=steering)


@rule()
def pull_select(j: Axis, o: Operands, p: Mask, x: Term, y: Term) -> Iterator[Rewrite]:
    """Σⱼ where(p, xⱼ, 0)·yⱼ = where(p, Σⱼ xⱼ·yⱼ, 0)."""
    yield from _floated(j, x, y, where(p, x, 0), [])
    yield rewrite(total(j, where(p, x, 0), o), to=where(p, total(j, x, o), 0), when=[free_of(p, j)])


def _pulled(j: Axis, o: Operands, c: Term, x: Term, ops: tuple[str, ...], kind: Trait) -> Iterator[Rewrite]:
    for op in ops:
        floats = [has(c, Trait.TAME), if_half(o, x, Trait.SIDES_FIT_HALF)]
        yield rewrite(total(j, call(op, x, c), o), to=call(op, total(j, x, o), c), when=[free_of(c, j)],
                      floats=floats, only=[has(c, kind)])  # fmt: skip


@rule()
def pull_factor(j: Axis, o: Operands, c: Term, x: Term) -> Iterator[Rewrite]:
    """Σⱼ xⱼ·c = (Σⱼ xⱼ)·c, which moves the scale of an operand past a matmul."""
    yield from _pulled(j, o, c, x, ("mul", "div"), Trait.DIRECT)


@rule("normalisers")
def pull_normaliser(j: Axis, o: Operands, c: Term, x: Term) -> Iterator[Rewrite]:
    """Σⱼ xⱼ/c = (Σⱼ xⱼ)/c where c is itself a reduction, so that the sum need not wait for it."""
    yield from _pulled(j, o, c, x, SCALINGS, Trait.REDUCED)


@rule("normalisers")
def split_sum(j: Axis, o: Operands, a: Term, b: Term, w: Term, y: Term) -> Iterator[Rewrite]:
    """Σⱼ (aⱼ ± w·bⱼ)·yⱼ = Σⱼ aⱼ·yⱼ ± w·Σⱼ bⱼ·yⱼ, where that frees a normaliser.

    It splits a mixture of weights, or a bias from a normalised term. A bare difference, or one with a mean, is there
    to cancel, and stays whole.
    """
    fit = [if_half(o, part, Trait.FITS_HALF) for part in (a, b, y)]
    weights = [has(a, Trait.NONNEGATIVE), has(b, Trait.NONNEGATIVE)]
    frees = [normalised(a, j), depends_on(b, j), depends_on(y, j)]
    for side in (0, 1):
        first, second = (total(j, either_order(part, y)[side], o) for part in (a, b))
        for mixed, split, when, floats in (
            (a - b * w, first - second * w, [free_of(w, j)], [*weights, has(w, Trait.TAME)]),
            (a + b * w, first + second * w, [free_of(w, j)], [*weights, has(w, Trait.TAME)]),
            (a + b, first + second, [], weights),
            (a + b, first + second, [], [has(b, Trait.DIRECT)]),
        ):
            yield rewrite(total(j, either_order(mixed, y)[side], o), to=split, when=when,
                          floats=[*floats, *fit, distinct(mixed, y)], only=frees)  # fmt: skip


RULES = (float_factor, float_past_mask, pull_select, pull_factor, pull_normaliser, split_sum)
