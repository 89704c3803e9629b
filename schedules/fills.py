"""A mask whose fill is finite, such as −10⁹, made to hide its elements as −∞ does wherever that gives the same.

It does if their powers underflow to 0. A first pass tells, from the largest magnitudes among the operands and from
whether each row shows an element. The mask m then hides as `m or doubt`, so in doubt every element counts.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import torch

from nautilus.errors import Unsupported
from nautilus.ir import build
from nautilus.ir.algebra import Definition, Program, Update
from nautilus.ir.build import FALSE, TRUE, Rewriter, cast, conjuncts, const, joined, load, reduce, substitute, where
from nautilus.ir.expr import Axis, Const, Expr, Map, Reduce, Tensor, is_map, outside_reductions, reduces, walk
from nautilus.ir.sizes import Bucket
from nautilus.schedules.assume import exponent_of
from nautilus.schedules.magnitudes import Range, from_operands, is_measurable, largest, measured
from nautilus.schedules.masks import pushed
from nautilus.schedules.products import is_contraction
from nautilus.schedules.regions import Member, name_apart, region_of
from nautilus.schedules.tables import with_tables

HIGHEST_FILL, UNDERFLOW = -1000.0, -160.0  # the second as a power of 2 or of e, which float32 rounds to 0
MARGIN, LARGEST = 2, 1e30  # the first covers roundings, and the second keeps sums from overflowing
LEAST_POWERS = 1 << 22


def with_fills_hidden(stage: Program) -> list[Program] | None:
    """Stages that do the same: some that measure, and one in which such masks hide."""
    spelled = Rewriter(after=_as_select)
    steps = [replace(step, body=spelled(step.body)) for step in stage.steps if isinstance(step, Definition | Update)]
    terms = walk(*(node.body for node in walk(*(step.body for step in steps)) if isinstance(node, Reduce)))
    needs, hiding = list[Expr](), set[Expr]()
    for power in (node for node in terms if _is_masked_power(node, stage.bucket)):
        with suppress(Unsupported):
            proof = _Underflow(power, stage.bucket)
            needs += proof.needs
            hiding |= {power, *proof.peaks}
    doubted = ~joined("and", dict.fromkeys(needs), TRUE)
    if not hiding or doubted is TRUE:
        return None
    flag = Tensor.dense(name_apart(f"{stage.name}_doubt", steps), (), torch.bool)
    rewrite = _hidden(hiding, FALSE if doubted is FALSE else load(flag, ()))
    last = [replace(step, body=rewrite(step.body)) for step in steps]
    *measuring, hidden = (region_of(group, stage) for group in (*_measuring(flag, doubted), last))
    return [*measuring, *(with_tables(hidden) or [hidden])]


def _as_select(node: Expr) -> Expr:
    """Arithmetic on a mask and constants alone, such as `(1 - mask) * -1e9`, as a choice between two constants."""
    if not isinstance(node, Map) or node.op == "where" or node.dtype == torch.bool:
        return node
    if is_map(node, "sub") and _select(negated := _as_select(-node.args[1])):
        return node.args[0] + negated
    varying = [arg for arg in node.args if not isinstance(arg, Const)]
    if len(varying) != 1:
        return node
    condition, *values = varying[0].args if is_map(varying[0], "where") else (varying[0], TRUE, FALSE)
    if condition.dtype != torch.bool or not all(isinstance(value, Const) for value in values):
        return node
    first, second = (build.replace(node, {varying[0]: value}) for value in values)
    return where(condition, first, second) if isinstance(first, Const) and isinstance(second, Const) else node


def _select(node: Expr) -> tuple[Expr, Expr, Expr] | None:
    """The condition under which a value is shown, that value, and the finite fill that hides it."""
    if is_map(node, "where") and node.dtype == torch.float32:
        condition, first, second = node.args
        for shown, value, fill in ((condition, first, second), (~condition, second, first)):
            if isinstance(fill, Const) and -math.inf < fill.value <= HIGHEST_FILL:
                return pushed(shown), value, fill
    return None


def _masks_in(value: Expr) -> list[Expr]:
    masks = (select[0] for select in map(_select, outside_reductions(value)) if select)
    return [mask for mask in dict.fromkeys(masks) if is_measurable(mask) and not reduces(mask)]


def _is_masked_power(node: Expr, bucket: Bucket) -> bool:
    is_large = is_map(node, "exp", "exp2") and bucket.volume(node.free) >= LEAST_POWERS
    return is_large and bool(_masks_in(node)) and any(map(is_contraction, walk(node)))


class _Underflow:
    """Where all `needs` hold, a power is 0 under each mask, and each maximum in `peaks` is that of a shown element."""

    def __init__(self, power: Expr, bucket: Bucket) -> None:
        self.bucket = bucket
        self.needs: list[Expr] = []
        self.peaks: dict[Expr, Range] = {}
        for mask in _masks_in(power):
            self._need_below(self._range(power.args[0], {mask: False}), UNDERFLOW)

    def _need_below(self, found: Range, limit: float) -> None:
        room = found.high / -MARGIN + limit
        if not room > 0:
            raise Unsupported("a hidden element may count")
        self.needs.append(found.spread < min(room, LARGEST))

    def _range(self, node: Expr, shows: Mapping[Expr, bool]) -> Range:
        if isinstance(node, Const):
            return Range(float(node.value), float(node.value))
        if (select := _select(node)) and select[0] in shows:
            return self._range(select[1 if shows[select[0]] else 2], shows)
        if isinstance(node, Reduce) and node.op == "max" and _masks_in(node.body):
            return self._peak(node)
        whole = None if any(map(_select, walk(node))) else measured(node, self.bucket)
        inside = {} if isinstance(node, Reduce) else shows  # a reduction's axis may have the name of another
        return whole or from_operands(node, lambda operand: self._range(operand, inside))

    def _peak(self, peak: Reduce) -> Range:
        if peak not in self.peaks:
            masks = _masks_in(peak.body)
            self.peaks[peak] = shown = self._range(peak.body, dict.fromkeys(masks, True))
            for mask in masks:
                self._need_below(self._range(peak.body, {mask: False}) + shown * -1, 0)
            self.needs.append(_shows_in_each_row(joined("and", masks, TRUE), peak.axis))
        return self.peaks[peak]


def _shows_in_each_row(mask: Expr, along: Axis) -> Expr:
    witnesses = const(0), const(along.size - 1), *(axis for axis in mask.free - {along} if axis.size == along.size)
    if any(substitute(mask, {along: at}) is TRUE for at in witnesses):
        return TRUE
    return largest(1 - reduce("max", along, cast(mask, torch.int32))) < 1


def _hidden(hiding: set[Expr], doubt: Expr) -> Rewriter:
    def kept(value: Expr, fill: float, masks: Iterable[Expr]) -> Expr:
        return where(joined("and", (part | doubt for mask in masks for part in conjuncts(mask)), TRUE), value, fill)

    def hide(node: Expr) -> Expr | None:
        if node not in hiding:
            return None
        (operand,) = map(rewrite, node.args)
        if isinstance(node, Reduce):
            return node.with_args((kept(operand, -math.inf, _masks_in(operand)),))
        power = node.with_args((operand,))
        masks = _masks_in(power)
        for gap in (part for part in outside_reductions(operand) if is_map(part, "sub")):
            score, peak = gap.args
            if isinstance(peak, Reduce) and exponent_of(power, peak.axis) is score and _masks_in(score) == masks:
                # The maximum and the power then share one tile.
                return build.replace(power, {gap: kept(score, -math.inf, masks) - peak})
        return kept(power, 0, masks)

    rewrite = Rewriter(hide)
    return rewrite


def _measuring(flag: Tensor, doubted: Expr) -> list[list[Member]]:
    """A kernel is split along one loop, so each length has a stage. The last of them sets the flag."""
    lengths: dict[object, list[Reduce]] = {}
    for node in (node for node in outside_reductions(doubted) if isinstance(node, Reduce)):
        lengths.setdefault(node.axis.size, []).append(node)
    early = list(lengths.values())[:-1]
    stored = {
        node: Tensor.dense(f"{flag.name}_{length}_{n}", (), node.dtype)
        for length, group in enumerate(early)
        for n, node in enumerate(group)
    }
    groups: list[list[Member]] = [[Definition(stored[node], node) for node in group] for group in early]
    setting = Definition(flag, build.replace(doubted, {node: load(tensor, ()) for node, tensor in stored.items()}))
    return groups if doubted is FALSE else [*groups, [setting]]
