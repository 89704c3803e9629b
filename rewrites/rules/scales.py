"""Rules that gather scales into one multiplier. None distributes a scale over a difference, which would cancel."""

import math
from collections.abc import Iterator
from itertools import product

from nautilus.ir.ops import LOG2_E
from nautilus.rewrites.patterns import (
    Axis,
    Mask,
    Number,
    Rewrite,
    Term,
    call,
    distinct,
    either_order,
    has,
    in_range,
    over,
    rewrite,
    rule,
    where,
)
from nautilus.rewrites.traits import Trait


@rule()
def base_two(x: Term) -> Iterator[Rewrite]:
    """eˣ = 2^(x·log₂e), which is how the hardware computes it in float32."""
    yield rewrite(call("exp", x), to=call("exp2", x * LOG2_E), floats=[has(x, Trait.SINGLE)])


@rule()
def restore_one(p: Mask, a: Term, x: Term) -> Iterator[Rewrite]:
    """where(p, a, eˣ − 1) + 1 = where(p, a + 1, eˣ), which needs no series for small x and cancels nothing."""
    for shifted, plain in (
        (call("expm1", x), call("exp", x)),
        (where(p, a, call("expm1", x)), where(p, a + 1, call("exp", x))),
        (where(p, call("expm1", x), a), where(p, call("exp", x), a + 1)),
    ):
        for left in (call("add", shifted, 1), call("add", 1, shifted)):
            yield rewrite(left, to=plain)


@rule()
def reciprocal(x: Term, k: Number) -> Iterator[Rewrite]:
    """x/k = x·(1/k) for a constant k."""
    yield rewrite(x / k, to=x * (1 / k), floats=[in_range(k), in_range(1 / k)])


@rule()
def merge_scales(x: Term, k: Number, m: Number) -> Iterator[Rewrite]:
    """(x·k)·m = x·(k·m) for constants k and m, of which a sign is one."""
    yield rewrite((x * k) * m, to=x * (k * m), floats=[in_range(k), in_range(m), in_range(k * m)])
    yield rewrite((-x) * k, to=x * -k)
    yield rewrite(-(x * k), to=x * -k)


@rule()
def scale_last(x: Term, y: Term, k: Number) -> Iterator[Rewrite]:
    """k·x = x·k and (x·k)·y = (x·y)·k: a constant moves to the end of a product, where it meets the others."""
    yield rewrite(k * x, to=x * k)
    for left, rest in (*zip(either_order(x * k, y), either_order(x, y), strict=True), ((x * k) / y, x / y)):
        yield rewrite(left, to=rest * k, floats=[has(k, Trait.POSITIVE), has(y, Trait.TAME), distinct(x * k, y)],
                      only=[has(left, Trait.REDUCED)])  # fmt: skip


@rule()
def scale_past_select(p: Mask, x: Term, k: Number, fill: Number) -> Iterator[Rewrite]:
    """where(p, x·k, f) = where(p, x, f/k)·k for a positive constant k."""
    for infinity in (-math.inf, math.inf):
        yield rewrite(where(p, x * k, infinity), to=where(p, x, infinity) * k, when=[has(k, Trait.POSITIVE)])
    yield rewrite(where(p, x * k, 0), to=where(p, x, 0) * k, floats=[has(k, Trait.POSITIVE)])
    floats = [has(k, Trait.POSITIVE), in_range(fill), in_range(fill / k)]
    yield rewrite(where(p, x * k, fill), to=where(p, x, fill / k) * k, floats=floats)


@rule()
def scale_past_extreme(j: Axis, x: Term, k: Number) -> Iterator[Rewrite]:
    """maxⱼ(xⱼ·k) = (maxⱼ xⱼ)·k for a positive constant k. Likewise the minimum, and neither changes its place."""
    conditions = [has(k, Trait.POSITIVE)]
    for op in ("max", "min"):
        yield rewrite(over(op, j, x * k), to=over(op, j, x) * k, when=conditions)
        yield rewrite(over(f"arg{op}", j, x * k), to=over(f"arg{op}", j, x), when=conditions)


@rule()
def scale_past_difference(x: Term, y: Term, k: Number) -> Iterator[Rewrite]:
    """x·k − y·k = (x − y)·k, where y is a statistic such as the largest x."""
    yield rewrite(x * k - y * k, to=(x - y) * k, floats=[has(k, Trait.POSITIVE), has(y, Trait.REDUCED)])


@rule()
def scale_past_bias(x: Term, slope: Term, place: Term, k: Number) -> Iterator[Rewrite]:
    """x·k ± s·p = (x ± (s/k)·p)·k for a bias that is a slope times a position, which leaves one multiply-add."""
    floats = [has(k, Trait.POSITIVE), has(slope, Trait.TAME | Trait.DIRECT), has(place, Trait.TAME | Trait.INDEXED)]
    for bias, op in product(either_order(slope, place), ("add", "sub")):
        yield rewrite(call(op, x * k, bias), to=call(op, x, slope * (1 / k) * place) * k, floats=floats,
                      only=[has(x, Trait.REDUCED)])  # fmt: skip


RULES = (
    base_two,
    restore_one,
    reciprocal,
    merge_scales,
    scale_last,
    scale_past_select,
    scale_past_extreme,
    scale_past_difference,
    scale_past_bias,
)
