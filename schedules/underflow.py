"""What has to hold of the data for the powers under a finite fill to be exactly 0."""

import math
from collections.abc import Mapping

import torch

from nautilus.errors import Unsupported
from nautilus.ir.build import TRUE, cast, const, joined, reduce, substitute
from nautilus.ir.expr import Axis, Const, Expr, Reduce, is_map, outside_reductions, reduces, walk
from nautilus.ir.sizes import Bucket
from nautilus.schedules.magnitudes import Range, from_operands, is_measurable, largest, measured
from nautilus.schedules.masks import masked_value

HIGHEST_FILL, UNDERFLOW = -1000.0, -160.0  # the second as a power of 2 or of e, which float32 rounds to 0
MARGIN, LARGEST = 2, 1e30  # the first covers roundings, and the second keeps sums from overflowing


def filled_select(node: Expr) -> tuple[Expr, Expr, Expr] | None:
    return masked_value(node, _is_finite_fill) if node.dtype == torch.float32 else None


def _is_finite_fill(fill: Expr) -> bool:
    most = fill.args[1] if is_map(fill, "min") else fill
    return isinstance(most, Const) and -math.inf < most.value <= HIGHEST_FILL


def masks_in(value: Expr) -> list[Expr]:
    masks = (select[0] for select in map(filled_select, outside_reductions(value)) if select)
    return [mask for mask in dict.fromkeys(masks) if is_measurable(mask) and not reduces(mask)]


class Underflow:
    """Where all `needs` hold, a power is 0 under each mask, and each maximum in `peaks` is that of a shown element."""

    def __init__(self, power: Expr, bucket: Bucket) -> None:
        self.bucket = bucket
        self.needs: list[Expr] = []
        self.peaks: dict[Expr, Range] = {}
        for mask in masks_in(power):
            self._need_below(self._range(power.args[0], {mask: False}), UNDERFLOW)

    def _need_below(self, found: Range, limit: float) -> None:
        room = found.high / -MARGIN + limit
        if not room > 0:
            raise Unsupported("a hidden element may count")
        self.needs.append(found.spread < min(room, LARGEST))

    def _range(self, node: Expr, shows: Mapping[Expr, bool]) -> Range:
        if isinstance(node, Const):
            return Range(float(node.value), float(node.value))
        if is_map(node, "min") and isinstance(most := node.args[1], Const) and most.value <= HIGHEST_FILL:
            return Range(-math.inf, float(most.value))
        if (select := filled_select(node)) and select[0] in shows:
            return self._range(select[1 if shows[select[0]] else 2], shows)
        if isinstance(node, Reduce) and node.op == "max" and masks_in(node.body):
            return self._peak(node)
        whole = None if any(map(filled_select, walk(node))) else measured(node, self.bucket)
        inside = {} if isinstance(node, Reduce) else shows  # a reduction's axis may have the name of another
        return whole or from_operands(node, lambda operand: self._range(operand, inside))

    def _peak(self, peak: Reduce) -> Range:
        if peak not in self.peaks:
            masks = masks_in(peak.body)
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
