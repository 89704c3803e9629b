"""Families for the CUDA generator, whose blocks have one warp that copies and others that multiply, and their cost."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from nautilus.ir.expr import Axis, Expr, Fetch, Tensor, is_map, walk
from nautilus.ir.graph import Role
from nautilus.ir.sizes import ceil_div, power_of_two_above
from nautilus.ir.strides import contiguous_axis, is_aligned
from nautilus.ir.target import Target
from nautilus.ir.tile import Best, Collapse, Dot, Running
from nautilus.schedules.cost import EARLY_LAUNCH_US, LANES, Array, Model, largest
from nautilus.schedules.family import LARGEST_MATRIX, CudaFamily

GROUP_ROWS, LONGEST_PROMOTED, DEPTH = 64, 128, 16
HANDOVER_US, SEARCH_SLOTS = 0.1, 5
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

    def obstacle(self, target: Target) -> str | None:
        if general := super().obstacle(target):
            return general
        if not self.dots:
            return "warpgroups serve kernels around matrix products"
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
        found = {name: sizes for name, sizes in super().knobs(target).items() if name not in ("tma", "skip", "peel")}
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
        if not any(seen.visible.bounded for seen in self.visibility.values()):
            found["cluster"] = [1, 2]
        if self.only_multiplies:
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

    def _other_widths(self, axis: Axis) -> list[int]:
        """Columns need no power of two. These include the narrowest tiles that cover the axis in as few steps."""
        masked = any(seen.visible.bounded for seen in self.visibility.values())
        alike = (other for other in self.graph.roles if self.knob_of(other) == self.knob_of(axis))
        if masked or not all(any(other in dot.free for dot in self.dots) for other in alike):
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
    def late_sums(self) -> list[Dot]:
        steps = (self.graph.steps[state.var] for fold in self.graph.live_folds for state in fold.states)
        return [step for step in steps if isinstance(step, Dot) and not isinstance(step.args[0], Fetch)]


class SpecialisedModel(Model):
    launch_us, idle_depth = EARLY_LAUNCH_US, 1

    def __init__(self, family: Specialised, knobs: Mapping[str, Array], target: Target) -> None:
        super().__init__(family, {**knobs, "tma": 1}, target)
        self.specialised = family
        self.groups, self.cluster = knobs["warps"] // 4, knobs.get("cluster", 1)
        self.relay = np.equal(knobs.get("relay", 0), 1)
        self.sharers = np.where(self.relay, 1, self.groups)  # the warpgroups that work on one block
        self.staged = {side for side in self.operands if isinstance(side, Fetch)}
        pairs_up = (self.steps[family.row] % 2 == 0) & (knobs["run"] < 2) & (self.groups > 1)
        self.invalid = self.invalid | ((knobs["run"] > 1) & (knobs.get("longest_first", 0) == 1))
        self.invalid = self.invalid | ((self.walk > 1) & (self.cluster > 1))
        self.invalid = self.invalid | ~np.isin(self.tiles[family.row] / (GROUP_ROWS * self.sharers), (1, 2, 4))
        # The assembler fits each instruction into the registers that a thread starts with.
        widest = largest(self.tiles[a] for dot in family.dots for a in self.span(dot) if a is not family.row)
        self.invalid = self.invalid | ((self.groups == 3) & (widest > 192))
        self.halves = np.equal(knobs.get("halves", 0), 1)
        self.invalid = self.invalid | (self.halves & (self.tiles[family.row] == GROUP_ROWS * self.sharers))
        in_turn = (self.groups == 2) & (knobs["turns"] == 1) & (knobs["run"] == 1) & (self.blocks > target.processors)
        self.invalid = self.invalid | (self.relay & ~in_turn)
        self.invalid = self.invalid | ((self.cluster > 1) & ~pairs_up) | ((knobs["turns"] == 1) & (self.groups == 1))

    def registers(self) -> Array:
        states = {state.var for fold in self.graph.live_folds for state in fold.states}
        sums = set(self.graph.steps.values())
        held = sum(
            self.elements(node)
            for node in self.graph.nodes
            if node in states or (isinstance(node, Dot) and (node not in sums or self.family.promotes(node)))
        )
        held = held + sum(
            self.elements(side) * 0.6 * (self.knobs.get("overlap", 1) > 0)
            for side in self.operands
            if side not in self.staged
        )
        held = held + sum(map(self.elements, self.specialised.steady)) * 0.45 * self.knobs.get("hold", 0)
        early = (s.var for inner in self.family.waiting.values() for fold in inner[:-1] for s in fold.states)
        held = held - sum(map(self.elements, early)) / 2 * self.knobs.get("narrow", 0)
        own = held / (128 * self.sharers) + 36
        shared_out = 504 // np.maximum(self.groups, 2)  # with the producer's, these fill a processor
        return np.where(self.groups > 1, np.where(own <= 480 // np.maximum(self.groups, 2) - 8, shared_out, 256), own)

    def shared_bytes(self) -> Array:
        total: Array = self.threads * 128 * any(s.tensor.dtype.itemsize == 2 for s in self.graph.stores)
        by_loop: dict[frozenset[Axis], Array] = {}
        for fetch in self.staged:
            row, loops = self.specialised.row, self.loops(fetch.free)
            real = (
                np.minimum(max(power_of_two_above(self.size(row.size)), 8) / self.tiles[row], 1)
                if row in fetch.free
                else 1
            )
            along = contiguous_axis(fetch.offset)
            if along and self.graph.roles[along] == Role.WHOLE:  # in whole spans
                real = (
                    real
                    * min(power_of_two_above(self.tiles[along]), ceil_div(self.tiles[along], 64) * 64)
                    / self.tiles[along]
                )
            held = self.elements(fetch) * real * fetch.dtype.itemsize * self.copies(fetch)
            by_loop[loops] = by_loop.get(loops, 0) + held
        total = total + sum(by_loop.values())
        for *early, last in self.family.waiting.values():  # inner loops with equal tiles use the same slots
            for fold in early:
                own, other = (by_loop.get(self.loops([f.axis]), 0) for f in (fold, last))
                total = total - own * (own == other)
        return total + 512

    def moved_bytes(self, tensor: Tensor, offset: Expr) -> Array:
        moved = super().moved_bytes(tensor, offset)
        return moved if self.specialised.row in offset.free else moved / self.cluster

    def matrix_share(self, rows: Array, columns: Array) -> Array:
        holds = self.knobs.get("hold", 0)
        from_shared = (GROUP_ROWS * (1 - holds) + columns) / (1.8 * columns)
        return (1.08 + 0.01 * holds) / (1 + 5 / columns) / np.maximum(from_shared, 1)

    def matrix_us(self) -> Array:
        """The tensor cores idle for a moment in each step that hands them a computed operand."""
        steps = largest(self.repeats(*dot.args[:2]) for dot in self.specialised.late_sums)
        return super().matrix_us() + HANDOVER_US * steps

    def arithmetic_us(self) -> Array:
        """A tile is searched for a position if any of 8 rows has a new best, which grows rarer along the loop."""
        searched: Array = 0.0
        for fold in self.graph.live_folds:
            rounds = np.maximum(self.steps[fold.axis] / 8, 1)
            positions = (self.graph.steps[s.var].args[0] for s in fold.states if not s.var.dtype.is_floating_point)
            share = (1 + np.log(rounds)) / rounds
            searched = searched + sum(self.elements(tile) * self.repeats(tile) for tile in positions) * share
        return super().arithmetic_us() + searched * SEARCH_SLOTS / LANES / self.target.cycles_per_us

    def hidden_share(self, warps: Array) -> Array:
        turns, overlap = self.knobs["turns"], np.interp(self.knobs.get("overlap", 0), (0, 1, 2), (0, 1, 0.97))
        overlap = np.maximum(overlap, (self.walk > 1) * (self.groups > 1))
        together = np.where(self.groups > 1, 0.4 + 0.02 * turns + 0.42 * overlap, 0.1 * (warps >= 8) + 0.4 * overlap)
        apart = 0.15 * (self.groups == 3) * (not self.specialised.streams) + 0.3 * self.halves
        together = together + (0.9 - together) * apart
        if self.specialised.only_multiplies:  # a block's arithmetic can only meet the next block's products
            return np.where(self.relay, 0.95 - 1.5 / np.maximum(self.blocks_each(), 2), 0.3 * together)
        return together + 0.04 * self.knobs.get("lazy", 0) + 0.03 * self.knobs.get("offsets", 0)

    def start_us(self) -> Array:
        """A block that persists has its next tiles loading while it finishes this one."""
        walks_ahead = 1 + (self.walk > 1) * self.walk / (self.knobs["stages"] - 1)
        return np.where(self.knobs["run"] > 0, 0.3, super().start_us()) * walks_ahead

    def between_blocks_us(self) -> Array:
        return (np.where(self.knobs["run"] > 0, 0.4, 1.8) + 0.5 * (self.cluster > 1)) * np.where(self.relay, 0.3, 1)

    def merge_us(self) -> Array:
        """Each part also fills the pipeline again, and has to find its own maxima."""
        return super().merge_us() + 0.08 * self.matrix_us() * self.blocks_each() * bool(self.family.split)

    def blocks_each(self) -> Array:
        run = np.maximum(self.knobs["run"], 1) * self.walk
        each = np.ceil(self.blocks / run / self.target.processors) * run
        if not self.family.uneven:
            return each
        sorted_first = self.knobs["longest_first"] == 1
        evenly = np.maximum(self.blocks / self.target.processors, 1) * 1.025
        return np.where(sorted_first, evenly, each * np.where(self.knobs["run"] == 1, 1.1, 1))
