"""The cost of the families whose blocks have one warp that copies and others that multiply."""

from collections.abc import Mapping

import numpy as np

from nautilus.ir.expr import Axis, Expr, Fetch, Tensor
from nautilus.ir.graph import Role
from nautilus.ir.sizes import ceil_div, power_of_two_above
from nautilus.ir.strides import contiguous_axis
from nautilus.ir.target import Target
from nautilus.ir.tile import Dot
from nautilus.schedules.cost import EARLY_LAUNCH_US, LANES, Array, Model, largest
from nautilus.schedules.specialised import GROUP_ROWS, Specialised

HANDOVER_US, SEARCH_SLOTS = 0.1, 5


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
            if node not in self.specialised.small_terms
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
        steps = steps + sum(self.repeats(*dot.args[:2]) for dot in self.specialised.small_terms)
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
