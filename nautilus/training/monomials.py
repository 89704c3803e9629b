"""A term as a masked product, in which it no longer matters how autograd happened to order and group the factors."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from nautilus.ir.build import FALSE, TRUE, conjuncts, const, joined, substitute, where
from nautilus.ir.build import replace as replaced
from nautilus.ir.expr import Axis, Const, Expr, is_const, is_map, outside_reductions, reduces
from nautilus.schedules.assume import under_mask
from nautilus.training.laws import relying_on

Factors = tuple[Expr, ...]


@dataclass(frozen=True)
class Monomial:
    """`scale`·Π`above`/Π`below` where all of `guards` hold, and 0 elsewhere. A sum is one factor."""

    scale: float = 1.0
    above: Factors = ()
    below: Factors = ()
    guards: Factors = ()

    @classmethod
    def of(cls, term: Expr) -> Monomial:
        """`term`, with each condition that hides all of it as a guard, and as true inside it."""
        guards: list[Expr] = []
        for condition in [node.args[0] for node in reversed(outside_reductions(term)) if is_map(node, "where")]:
            for hidden, shown in ((FALSE, condition), (TRUE, ~condition)):
                if not is_const(term, 0) and is_const(under_mask(term, {condition: hidden}), 0):
                    guards += conjuncts(shown)
                    term = replaced(term, {condition: ~hidden})
        return _product(term) * cls(guards=tuple(guards))

    def __mul__(self, other: Monomial) -> Monomial:
        guards = tuple(dict.fromkeys(self.guards + other.guards))
        return Monomial(self.scale * other.scale, self.above + other.above, self.below + other.below, guards)

    def without(self, part: Monomial) -> Monomial:
        """What is left of each list once the entries of `part` are struck out."""
        above, below, guards = (_less(mine, theirs) for mine, theirs in zip(self.lists, part.lists, strict=True))
        return Monomial(self.scale / part.scale, above, below, guards)

    @property
    def lists(self) -> tuple[Factors, Factors, Factors]:
        return self.above, self.below, self.guards

    @property
    def form(self) -> tuple[Factors, ...]:
        """The same for monomials that differ only in their scale and the order of their lists."""
        return tuple(tuple(sorted(entries, key=lambda entry: entry.order)) for entries in self.lists)

    def cancelled(self) -> Monomial:
        both = _both(self.above, self.below)
        return self.without(Monomial(1, both, both))

    def along(self, axis: Axis) -> tuple[Monomial, Monomial]:
        """The part that runs with `axis`, and the rest, which has the scale."""
        above, below, guards = (tuple(entry for entry in entries if axis in entry.free) for entries in self.lists)
        running = Monomial(1, above, below, guards)
        return running, self.without(running)

    def at(self, values: dict[Axis, Expr]) -> Monomial:
        above, below, guards = (tuple(substitute(entry, values) for entry in entries) for entries in self.lists)
        return Monomial(self.scale, above, below, guards)

    def terms(self, axis: Axis) -> Iterator[Monomial]:
        """Monomials that add up to this one, and in which no factor that runs with `axis` is a sum."""
        total = next((factor for factor in self.above if is_map(factor, "add", "sub") and axis in factor.free), None)
        if total is None:
            yield self
            return
        rest = self.without(Monomial(above=(total,)))
        for side, sign in zip(total.args, (1, 1 if is_map(total, "add") else -1), strict=True):
            yield from (rest * Monomial.of(side) * Monomial(sign)).terms(axis)

    def expr(self, dtype: torch.dtype, scale_last: bool = False) -> Expr:
        """Factors over the same axes stand together, so that those of a row are multiplied once for the row."""
        spans = sorted(dict.fromkeys(f.free for f in self.above + self.below), key=lambda span: -len(span))
        value = one = const(1, dtype)
        for span in spans:
            part = joined("mul", (factor for factor in self.above if factor.free == span), one)
            value = value * joined("div", (part, *(factor for factor in self.below if factor.free == span)), one)
        if not self.scale:
            return const(0, dtype)
        shown = joined("and", self.form[2], TRUE)
        if scale_last:
            return where(shown, value, 0) * self.scale
        return where(shown, -value if self.scale == -1 else value * self.scale, 0)


def _less(entries: Factors, struck: Iterable[Expr]) -> Factors:
    return tuple((Counter(entries) - Counter(struck)).elements())


def _both(first: Factors, second: Factors) -> Factors:
    return tuple((Counter(first) & Counter(second)).elements())


def _product(term: Expr) -> Monomial:
    if isinstance(term, Const) and (term.value == 0 or 2**-40 < abs(term.value) < 2**40):
        return Monomial(term.value)
    if is_map(term, "neg"):
        return _product(term.args[0]) * Monomial(-1)
    if is_map(term, "mul"):
        return _product(term.args[0]) * _product(term.args[1])
    if is_map(term, "div") and not is_const(divisor := term.args[1], 0):
        constant = isinstance(divisor, Const) and not _product(divisor).above
        return _product(term.args[0]) * (
            Monomial(1 / _product(divisor).scale) if constant else Monomial(below=(divisor,))
        )
    if is_map(term, "add", "sub") and (reduces(term) or any(is_const(side, 0) for side in term.args)):
        first, second = map(Monomial.of, term.args)
        return _sum(first, second * Monomial(1 if is_map(term, "add") else -1), term.dtype)
    return Monomial(above=(term,))


def _sum(first: Monomial, second: Monomial, dtype: torch.dtype) -> Monomial:
    if not first.scale or not second.scale:
        return first if first.scale else second
    above, below, guards = (_both(a, b) for a, b in zip(first.lists, second.lists, strict=True))
    if above or below or guards:
        relying_on("common_factor")
    if first.scale < 0 < second.scale:
        first, second = second, first
    same_size = abs(first.scale) == abs(second.scale)
    common = Monomial(first.scale if same_size else math.copysign(1, first.scale), above, below, guards)
    left, right = first.without(common).expr(dtype), second.without(common)
    size = replace(right, scale=abs(right.scale)).expr(dtype)
    return common * Monomial(above=(left + size if right.scale > 0 else left - size,))
