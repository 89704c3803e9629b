"""Families for the CUDA generator, whose blocks have one warp that copies and others that multiply."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from nautilus.ir.expr import Axis, Expr, Fetch, is_map, walk
from nautilus.ir.graph import Role
from nautilus.ir.sizes import ceil_div
from nautilus.ir.strides import contiguous_axis, is_aligned
from nautilus.ir.target import Target
from nautilus.ir.tile import Best, Collapse, Dot, Running
from nautilus.schedules.family import LARGEST_MATRIX, CudaFamily

GROUP_ROWS, LONGEST_PROMOTED, DEPTH = 64, 128, 16
BETWEEN_POWERS = (96, 160, 192, 224)  # more widths of a tile, one of which may fill the last round of blocks


@dataclass(frozen=True, eq=False)
class Specialised(CudaFamily):
    """Its knobs: `overlap` runs a sum's products one step late, and `turns` has warpgroups take turns at products.

    `lazy` lets a reference lag, `narrow` rounds a product that waits for another, and `cluster` blocks share their
    loads. Blocks persist if `run` gives them tiles in runs. `offsets` scales and centres an exponent in one step.
    With `relay`, each warpgroup has blocks of its own, and ends one while the other multiplies.
    `hold` keeps in registers the left operands that no loop changes. With `halves`, a warpgroup works on the first
    64 rows of a product while the tensor cores make the next.
    """

    label: ClassVar = "cuda groups"
    by_lanes: ClassVar = False  # the producer is one thread

    def obstacle(self, target: Target) -> str | None:
        if general := super().obstacle(target):
            return general
        if not self.dots:
            return "warpgroups serve kernels around matrix products"
        if not all(dot.dtype.is_floating_point for dot in self.dots):
            return "warpgroups do not multiply integers"
        if any(isinstance(node, Running | Best) for node in self.graph.nodes):
            return "warpgroups do not scan or sort"
        for dot in (dot for dot in self.dots if dot.args[0].dtype.itemsize != 2):
            along = all(isinstance(side, Fetch) and contiguous_axis(side.offset) is dot.axis for side in dot.args[:2])
            if not along or dot.products == "tf32x3" or dot not in self.graph.steps.values():
                return "it multiplies fp8 and TF32 only in a loop, from stored operands that lie along the sum"
        staged = {side for dot in self.dots for side in dot.args[:2] if isinstance(side, Fetch)}
        if any(dot.args[1] not in staged for dot in self.dots):
            return "the right operand of a product is computed"
        if not all(is_aligned(dot.args[1].args[0], dot.args[1].dtype.itemsize) for dot in self.dots):
            return "the lines of a right operand are not aligned for the copy engine"
        indices = walk(*(side.offset for side in staged if not side.free.isdisjoint(self.nesting)))
        if any(isinstance(node, Fetch) and self.row in node.free for node in indices):
            return "the copy engine cannot gather the rows of an operand"
        for node in self.graph.nodes:
            columns = [a for a in node.free if a is not self.row and self.graph.roles[a] != Role.POINT]
            if isinstance(node, Collapse) and node.axis is self.row:
                return "a reduction runs along the rows of a product"
            if len(columns) > 1 and (node.dtype.is_floating_point and node not in staged):
                return "a computed tile does not lie along the rows of the products"
        return None

    def knobs(self, target: Target) -> dict[str, list[int]]:
        found = {name: sizes for name, sizes in super().knobs(target).items() if name not in ("tma", "peel")}
        for axis in self.graph.axes(Role.TILED, Role.SWEEP, Role.LOOP):
            name = self.knob_of(axis)
            promoted = any(dot.axis is axis and self.promotes(dot) for dot in self.dots)
            sizes = sorted({*found[name], *self._other_widths(axis)})
            found[name] = [size for size in sizes if size <= (LONGEST_PROMOTED if promoted else LARGEST_MATRIX)]
        found[self.row.name] = list(range(GROUP_ROWS, min(self.covering_tile(self.row), 256) + 1, GROUP_ROWS)) or [
            GROUP_ROWS
        ]
        found["warps"] = [4, 8, 12]
        found["stages"] = [2, 3, 4, 5, 6, 8] if len(found["stages"]) > 1 else [2]
        one_sided = any(
            (seen.visible.first is None) != (seen.visible.last is None) for seen in self.visibility.values()
        )
        found["run"] = [2, 1, 0] if one_sided else [1, 0]
        found["turns"] = [1, 0]
        found["peel"] = [1]
        if self.gapped:
            found["skip"] = [1]
        if not self._is_masked:
            found["cluster"] = [1, 2]
        if self.only_multiplies and not self._is_masked:
            found["relay"] = [0, 1]
        if self.steady:
            found["hold"] = [0, 1]
        if self.waiting:
            found["narrow"] = [0, 1]
        if self.late_sums:
            found["overlap"] = [2, 1, 0]
        elif self.steady and not self.streams:
            found["halves"] = [1, 0]
        if any(state.slack for fold in self.graph.live_folds for state in fold.states):
            found["lazy"] = [1, 0]
        if self.rounds_powers:
            found["offsets"] = [1, 0]
        return found

    @property
    def warmings(self) -> tuple[int, ...]:
        return (1,)

    @cached_property
    def _is_masked(self) -> bool:
        return bool(self.gapped) or any(seen.visible.bounded for seen in self.visibility.values())

    def _other_widths(self, axis: Axis) -> list[int]:
        """Columns need no power of two. These include the narrowest tiles that cover the axis in as few steps."""
        alike = (other for other in self.graph.roles if self.knob_of(other) == self.knob_of(axis))
        if self._is_masked or not all(any(other in dot.free for dot in self.dots) for other in alike):
            return []
        size, unit = self.bucket.largest(axis.size), DEPTH if self.graph.roles[axis] == Role.LOOP else 2 * DEPTH
        snug = (math.ceil(size / math.ceil(size / most) / unit) * unit for most in (128, 256) if size)
        return [*snug, *(width for width in BETWEEN_POWERS if width < size)]

    def tile(self, axis: Axis, knobs: Mapping[str, Any]) -> Any:
        if self.graph.roles.get(axis) == Role.WHOLE and axis in self.matrix_axes:
            return max(ceil_div(self.bucket.largest(axis.size), DEPTH), 1) * DEPTH
        return super().tile(axis, knobs)

    @cached_property
    def steady(self) -> set[Expr]:
        """The stored left operands that every step of a loop multiplies again."""
        loops = {*self.nesting, self.walked}
        lefts = (dot.args[0] for dot in self.dots if dot.args[1].free & loops)
        return {left for left in lefts if isinstance(left, Fetch) and left.free.isdisjoint(loops)}

    @cached_property
    def streams(self) -> bool:
        """Whether every product is a loop that does nothing but add up products of stored tiles."""
        steps = set(self.graph.steps.values())
        return all(dot in steps and isinstance(dot.args[0], Fetch) and not self.promotes(dot) for dot in self.dots)

    @cached_property
    def only_multiplies(self) -> bool:
        """Whether a block has one such loop, and no other reduction."""
        steps = {self.graph.steps[state.var] for fold in self.graph.live_folds for state in fold.states}
        return self.streams and steps == set(self.dots) and len(self.nesting) == 1 and not self.split

    def promotes(self, step: Expr) -> bool:
        return super().promotes(step) or (isinstance(step, Dot) and step.args[0].dtype.itemsize == 1)

    @cached_property
    def rounds_powers(self) -> bool:
        """Whether powers of a scaled distance from a row's value are rounded to 16 bits, as the operands of sums."""
        powers = (node for dot in self.late_sums for node in walk(dot.args[0]) if is_map(node, "exp2"))
        distances = (arg for node in powers if is_map(node.args[0], "mul") for arg in node.args[0].args)
        spans = (
            {a for a in d.args[1].free if self.graph.roles[a] != Role.POINT} for d in distances if is_map(d, "sub")
        )
        return {self.row} in spans

    @cached_property
    def small_terms(self) -> list[Dot]:
        """Those of a product in parts, which go into its accumulator first."""
        before = walk(*(step.args[2] for step in self.graph.steps.values() if self.promotes(step)))
        return [node for node in before if isinstance(node, Dot)]

    @cached_property
    def late_sums(self) -> list[Dot]:
        steps = (self.graph.steps[state.var] for fold in self.graph.live_folds for state in fold.states)
        return [step for step in steps if isinstance(step, Dot) and not isinstance(step.args[0], Fetch)]
