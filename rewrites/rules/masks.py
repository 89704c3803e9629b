"""Rules that bring every spelling of a mask to one outermost `where`, from which the scheduler reads loop bounds."""

import math
from collections.abc import Iterator

from nautilus.rewrites.patterns import Axis, Mask, Rewrite, Term, either_order, has, rewrite, rule, summed, where
from nautilus.rewrites.traits import Trait

HIDDEN = -math.inf


@rule()
def bias_to_mask(p: Mask, x: Term) -> Iterator[Rewrite]:
    """x + where(p, 0, −∞) = where(p, x, −∞)."""
    for left in either_order(x, where(p, 0, HIDDEN), "add"):
        yield rewrite(left, to=where(p, x, HIDDEN), when=[has(x, Trait.CAPPED)])


@rule()
def weight_to_mask(j: Axis, p: Mask, x: Term) -> Iterator[Rewrite]:
    """x·where(p, 1, 0) = where(p, x, 0) inside a sum, for a condition on indices. It drops a NaN under the mask."""
    for left in either_order(x, where(p, 1, 0)):
        yield rewrite(left, to=where(p, x, 0), floats=[has(p, Trait.INDEXED), summed(left, j)])


@rule()
def mask_outwards(p: Mask, x: Term, y: Term) -> Iterator[Rewrite]:
    """where(p, x, −∞) ± y = where(p, x ± y, −∞), unless y is the infinity that would cancel the mask."""
    masked = where(p, x, HIDDEN)
    for left, inner in zip(either_order(masked, y, "add"), either_order(x, y, "add"), strict=True):
        yield rewrite(left, to=where(p, inner, HIDDEN), when=[has(y, Trait.CAPPED)])
    # A statistic stays outside, where a repair can see it.
    yield rewrite(masked - y, to=where(p, x - y, HIDDEN), when=[has(y, Trait.FLOORED)], only=[has(y, Trait.DIRECT)])
    yield rewrite(masked * y, to=where(p, x * y, HIDDEN), when=[has(y, Trait.POSITIVE)])


RULES = (bias_to_mask, weight_to_mask, mask_outwards)
