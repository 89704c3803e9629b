"""Families for the CUDA generator in which a block is one warp with its operands in registers, and their cost."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from nautilus.ir.expr import Axis, Expr, Fetch, Map, Tensor, is_map, walk
from nautilus.ir.graph import Fold, Role
from nautilus.ir.ops import OPERATORS
from nautilus.ir.sizes import power_of_two_above
from nautilus.ir.strides import contiguous_axis, vector_bytes
from nautilus.ir.target import Target
from nautilus.ir.tile import Best, Collapse, Dot, Inside, Running, Store
from nautilus.schedules import cost
from nautilus.schedules.cost import Array, Model
from nautilus.schedules.family import CudaFamily

WARP, SHORTEST_SHARED = 32, 256
LARGEST_TILE, LARGEST_MATRIX, LONGEST_PRODUCT = 4096, 128, 512
MOST_UNROLLED = 1024  # elements of one value for each thread; more take the compiler minutes
MOST_KEYS, MOST_RANKS = 2048, 1024  # of a sort, which is unrolled
SCHEDULERS, PRODUCT_CYCLES = 4, 1.7  # in one processor
BLOCK_JOIN_US, CLUSTER_JOIN_US = 0.12, 0.4
SLOW_CYCLES = 5  # that an exponential adds to its warp's instructions
REREAD = 8  # times as long in the cache as in memory, at which few loads wait for memory


@dataclass(frozen=True, eq=False)
class Warpwise(CudaFamily):
    """If `teamed`, the `warps` of a thread block and the `cluster` of those share the work of the longest axes.

    Its other knobs: `stream` keeps the largest tensors out of the nearest cache, and `resident` thread blocks must fit
    on a processor, which limits their registers. In a loop over pairs, `overlap` spreads the slow operations evenly.
    """

    label: ClassVar = "cuda warps"
    teamed: bool = False

    @cached_property
    def name(self) -> str:
        return super().name + " team" * self.teamed

    @cached_property
    def shared_axes(self) -> frozenset[Axis]:
        if not self.teamed or self.graph.scans or any(store.scatter for store in self.graph.stores):
            return frozenset()
        if self.nesting or self.dots:
            return frozenset(axis for axis, around in self.nesting.items() if not around)
        whole = self.graph.axes(Role.WHOLE)
        longest = max(whole, key=self.covering_tile, default=None)
        if longest is None or self.covering_tile(longest) < SHORTEST_SHARED:
            return frozenset()
        alike = frozenset(axis for axis in whole if axis.size == longest.size)
        # Of a tile over two of them, the members would hold only the diagonal.
        return alike if all(len(node.free & alike) < 2 for node in self.graph.nodes) else frozenset()

    def obstacle(self, target: Target) -> str | None:
        if any(isinstance(node, Collapse) and node.dtype.itemsize < 4 for node in self.graph.nodes):
            return "it reduces only in 32 bits or more"
        if any(dot.args[0].dtype.itemsize != 2 for dot in self.dots):
            return "it serves only bfloat16 and float16 matrix products"
        if self.sorts and (self.dots or self.teamed or self.graph.axes(Role.TILED, Role.SWEEP)):
            return "it sorts only one row for each warp, beside no product"
        exchanged = (n for n in self.graph.nodes if isinstance(n, Collapse) and n.axis in self.shared_axes)
        if any(node.dtype.itemsize > 4 for node in exchanged):
            return "warps exchange only 32-bit numbers"
        if self.teamed and not self.shared_axes:
            return "it has no axis to share"
        if not self.teamed and not self.graph.axes(Role.TILED, Role.WHOLE, Role.LOOP):
            return "it has only scalars"
        return super().obstacle(target)

    @cached_property
    def sorts(self) -> list[Best]:
        return [node for node in self.graph.nodes if isinstance(node, Best)]

    @cached_property
    def paired(self) -> Axis | None:
        """A tiled axis whose indices all meet the same loads in the loops, which arithmetic therefore bounds."""
        if self.dots or self.sorts or self.graph.scans:
            return None
        offsets = [
            access.offset for access in (*self.graph.nodes, *self.graph.stores) if isinstance(access, Fetch | Store)
        ]
        looped = [offset.free for offset in offsets if not offset.free.isdisjoint(self.nesting)]
        stepping = {axis for fold in self.graph.live_folds for state in fold.states for axis in state.var.axes}
        unmoved = stepping.difference(*looped) if looped else ()
        return next((axis for axis in self.graph.axes(Role.TILED) if axis in unmoved), None)

    @cached_property
    def peelable(self) -> list[Fold]:
        if self.paired is None:
            return super().peelable
        return [fold for fold in self.graph.live_folds if not self.graph.is_in_order(fold)]

    def team(self, knobs: Mapping[str, Any]) -> Any:
        return knobs["warps"] * knobs["cluster"] if self.teamed else 1

    @property
    def warmings(self) -> tuple[int, ...]:
        return () if self.paired else (1, 2) if self.nesting else (1,)

    def smallest_matrix(self, axis: Axis) -> int:
        return 8 if axis is self.row else 16

    def tile(self, axis: Axis, knobs: Mapping[str, Any]) -> Any:
        if axis in self.shared_axes and self.graph.roles[axis] == Role.WHOLE:
            each = np.maximum(2 ** np.ceil(np.log2(self.bucket.largest(axis.size) / self.team(knobs))), 2)
            return each if each.shape else int(each)
        return super().tile(axis, knobs)

    def knobs(self, target: Target) -> dict[str, list[int]]:
        found = {self.knob_of(a): self._tile_sizes(a) for a in self.graph.axes(Role.TILED, Role.SWEEP, Role.LOOP)}
        found |= {"warpwise": [1], "warps": [4], "stream": [1, 0], "resident": [1, 2, 4]}
        if self.paired:
            slow = any(isinstance(node, Map) and OPERATORS[node.op].special for node in self.graph.nodes)
            found |= {"stream": [0], "resident": [1, 2, 3, 4]} | ({"overlap": [1, 0]} if slow else {})
        if self.teamed:
            length = max(self.bucket.typical(axis.size) for axis in self.shared_axes)
            odd = [3, 5, 6, 7, 12] * (length != power_of_two_above(length) and not self.nesting)
            found |= {"warps": sorted([2, 4, 8, 16, *odd]), "cluster": [1, 2, 4, 8, 16]}
        return found | {
            knob: values[:1] if knob == "peel" else values for knob, values in self.mask_knobs(found).items()
        }

    def _tile_sizes(self, axis: Axis) -> list[int]:
        least, most = (1 if self.graph.roles[axis] == Role.TILED else 4), LARGEST_TILE
        if self.dots:
            only_summed = all(axis not in dot.free for dot in self.dots)
            least, most = self.smallest_matrix(axis), LONGEST_PRODUCT if only_summed else LARGEST_MATRIX
        if any(node.axis is axis for node in self.sorts):
            least = max(WARP, self.ranks_of(axis))
        most = max(min(most, self.covering_tile(axis)), least)
        return [1 << n for n in range(most.bit_length()) if 1 << n >= least]


class WarpwiseModel(Model):
    """Here a block is a warp, and a group is a thread block."""

    def __init__(self, family: Warpwise, knobs: Mapping[str, Array], target: Target) -> None:
        super().__init__(family, knobs, target)
        self.warpwise, self.team, self.cluster = family, family.team(knobs), knobs.get("cluster", 1)
        self.blocks = self.blocks * self.team
        for axis in family.shared_axes:
            each = np.ceil(self.steps[axis] / self.team)
            longest = all(self.size(axis.size) >= self.size(other.size) for other in family.shared_axes)
            # A team may have idle members, but not so many that half as large a team would do as well.
            self.invalid = self.invalid | (longest & (each * self.team >= 2 * self.steps[axis]))
            self.steps[axis] = each
        for node in family.sorts:
            keys = self.tiles[node.axis]
            self.invalid = self.invalid | (keys < WARP) | (keys > MOST_KEYS) | (self.tiles[node.rank] > MOST_RANKS)
        self.filled = self.tiles[family.paired] >= WARP if family.paired else False  # its axis has all the lanes
        self.lanes, self._own = self._lanes(), dict[frozenset[Axis], Array]()
        if family.paired:
            self.lanes = {a: np.where(self.filled, WARP ** (a is family.paired), n) for a, n in self.lanes.items()}
        self.rows = self.tiles[family.paired] / self.lanes[family.paired] if family.paired else 1  # of one thread
        self.overlap = knobs.get("overlap", 0)
        self.invalid = self.invalid | ((self.overlap > 0) & (self.rows < 2))

    def _lanes(self) -> dict[Axis, Array]:
        """About how many lanes the generator gives to each axis of a tile that no product spans."""
        axes = [axis for axis, role in self.graph.roles.items() if role != Role.POINT]
        if self.warpwise.sorts:
            return {axis: np.minimum(self.tiles[axis], WARP) for axis in axes}
        if self.family.dots:
            return {
                axis: 8 if axis is not self.warpwise.row and any(axis in d.free for d in self.family.dots) else 4
                for axis in axes
            }
        widths: dict[Axis | None, int] = {}
        for tensor, offset in sorted(self.accesses, key=lambda access: self.size(access[0].span)):
            if len(self.span(offset)) > 1 or len(axes) == 1:
                widths[contiguous_axis(offset)] = self._at_once(tensor, offset)
        reduced = {node.axis for node in self.graph.nodes if isinstance(node, Collapse)}
        leads = [a for a in axes if a in widths] or [a for a in axes if a not in reduced][:1] or axes[:1]
        lanes = {axis: np.clip(self.tiles[axis] / widths.get(axis, 1), 1, WARP) for axis in leads}
        return {axis: np.minimum(self.tiles[axis], WARP / lanes[leads[-1]]) for axis in axes} | lanes

    def own(self, node: Expr) -> Array:
        """The elements that one thread holds."""
        if node.free not in self._own:
            self._own[node.free] = self._of_one_thread(node)
        return self._own[node.free]

    def _of_one_thread(self, node: Expr) -> Array:
        span = self.span(node)
        lanes = self.lanes[span[0]] if len(span) == 1 else WARP
        if paired := self.warpwise.paired:  # the lanes of a short axis that has been reduced all hold the same
            reduced = (self.lanes[a] for a in self.graph.axes(Role.WHOLE) if a not in span and len(span) > 1)
            lanes = np.where(self.filled & (paired not in span), 1, lanes / math.prod(reduced))
        return np.maximum(self.elements(node) / lanes, 1)

    def _at_once(self, tensor: Tensor, offset: Expr) -> int:
        """The elements that one instruction of a thread moves."""
        width = tensor.dtype.itemsize
        return max(vector_bytes(offset, width) // width, 1) if contiguous_axis(offset) in self.span(offset) else 1

    def registers(self) -> Array:
        states = [state.var for fold in self.graph.live_folds for state in fold.states]
        sums = set(self.graph.steps.values())
        products = [dot for dot in self.family.dots if dot not in sums]
        held = sum(self.own(node) for node in (*states, *products))
        loaded: dict[frozenset[Axis], Array] = {frozenset(): 0.0}
        for fetch in self.fetches:
            loops = self.loops(fetch.free)
            looks_up = any(isinstance(node, Fetch) and self.span(node) for node in walk(fetch.offset))
            if not looks_up or self.picks_rows(fetch.offset):
                packing = fetch.dtype.itemsize / 4 if self._at_once(fetch.tensor, fetch.offset) > 1 else 1
                loaded[loops] = loaded.get(loops, 0.0) + self.own(fetch) * packing * self._distinct_share(
                    fetch.offset, fetch.tensor
                )
        kept = loaded.pop(frozenset())
        reduced = [node.args[0] for node in self.graph.nodes if isinstance(node, Collapse) and node.op != "sum"]
        flying = cost.largest(self.own(node) for node in reduced if node.args and not self.family.dots)
        held = held + sum(self.own(scan) * len(scan.terms) for scan in self.graph.scans)
        held = held + sum((self.own(s) + self.own(s.args[0]) / 3) * s.dtype.itemsize / 3 for s in self.warpwise.sorts)
        stepping = cost.largest(loaded.values()) + flying * np.where(self.overlap, 2 / self.rows, 0.6)
        return held + kept + stepping * np.where(self.filled, 0.8, 1) + 26

    def _free_of_charge(self) -> set[Expr]:
        """In a loop over pairs: the products that a sum takes in, and the masks that only the last step has."""
        operands = [n.args[0] for n in self.graph.nodes if isinstance(n, Collapse) and self.warpwise.paired]
        masks = {node for node in operands if is_map(node, "where") and isinstance(node.args[0], Inside)}
        return masks | {node for node in operands if is_map(node, "mul")}

    def instructions(self) -> Array:
        """What one warp issues, counting the time that slower units take."""
        total: Array = 60.0
        special: Array = 0.0
        packed = {node for side in self.operands for node in walk(side) if _is_unpacking(node)}
        free = self._free_of_charge()
        for node in (node for node in self.graph.nodes if node not in free):
            count = self.own(node) * self.repeats(node)
            if isinstance(node, Collapse):
                shuffles = self.own(node) * 2 * np.log2(self.lanes[node.axis])
                each_step = node.op != "sum" or (self.warpwise.paired and node.axis not in self.family.nesting)
                total = total + (self.own(node.args[0]) + shuffles * (1 if each_step else 0.3)) * self.repeats(
                    *node.args
                )
            elif isinstance(node, Running):
                total = total + count * len(node.terms) * (2 + np.log2(self.tiles[node.axis]))
            elif isinstance(node, Best):
                batch = np.maximum(self.tiles[node.rank], WARP)
                bits, steps = np.log2(batch), self.repeats(node.args[0])
                # Of a long row, only the first tiles hold more good keys than a batch takes.
                bisecting = (self.tiles[node.axis] > batch) * np.minimum(steps, 2) * 20 * self.own(node.args[0]) * 0.5
                sorting = steps * batch / WARP * (bits + 1) * (bits + 2) / 2 * 0.9
                total = total + (bisecting + sorting) * node.dtype.itemsize + steps * self.own(node.args[0]) * 12
            elif length := cost.long_arithmetic(node):
                total = total + count * length
            elif isinstance(node, Map) and node.dtype not in (torch.int64, torch.bool):
                total = total + count * (0.4 if node in packed else 0.8)
                special = special + count * OPERATORS[node.op].special
        for tensor, offset in self.accesses:
            total = total + self.own(offset) * self.repeats(offset) / self._at_once(tensor, offset) * 2
        total = total + sum(self.repeats(axis) * 12 for axis in self.family.nesting)
        if self.warpwise.paired:  # slow operations hide only behind the next row's arithmetic, in the same warp
            alone = np.where(self.overlap, 1 / self.rows + 0.05, 1)
            return np.maximum(total + special * SLOW_CYCLES * alone, special * 8)
        products = (
            sum(self.elements(d) * self.tiles[d.axis] * self.repeats(*d.args[:2]) for d in self.family.dots) / 2048
        )
        return cost.softly_larger(
            cost.softly_larger(total + products, special * 8), products * PRODUCT_CYCLES * SCHEDULERS
        )

    def joins(self) -> tuple[int, Array]:
        """The rounds in which a team exchanges results, and the registers that each thread sends."""
        shared = self.family.shared_axes
        folds = [fold for fold in self.graph.live_folds if fold.axis in shared]
        sent: list[Expr] = [state.var for fold in folds for state in fold.states]
        rounds = sum(1 + any(state.carried is not state.old for state in fold.states) for fold in folds)
        whole = [] if folds else [n for n in self.graph.nodes if isinstance(n, Collapse) and n.axis in shared]
        return rounds + len(whole), sum(self.own(node) for node in (*sent, *whole))

    def thread_blocks(self) -> Array:
        return np.ceil(self.blocks / self.knobs["warps"])

    def scattering(self) -> Array:
        """How much slower memory is where a loop takes a short piece of each of several long rows at each step."""
        tensor, offset = max(self.accesses, key=lambda access: self.size(access[0].span) * access[0].dtype.itemsize)
        along = contiguous_axis(offset)
        if self.family.dots or along is None or along not in self.family.nesting:
            return 1.0
        pieces = (self.elements(offset) > self.tiles[along]) & (self.steps[along] > 1)
        return 1 + pieces * np.minimum(2 * cost.SECTOR / (self.tiles[along] * tensor.dtype.itemsize), 1) ** 2 * 0.8

    def total_us(self) -> Array:
        target, warps, asked = self.target, self.knobs["warps"], self.knobs["resident"]
        registers, (rounds, sent) = self.registers(), self.joins()
        shared = sent * WARP * 4 * (warps + self.cluster + 1)
        limit = np.minimum(target.registers / (self.threads * asked), cost.MOST_REGISTERS)
        # Left alone, the assembler takes more registers than it needs.
        resident = self.resident(np.minimum(registers * 1.3, limit), shared)
        groups = self.thread_blocks()
        each = np.ceil(groups / target.processors)
        fits = (registers <= limit) & (resident >= asked) & (asked <= 2 * each - 1) & np.logical_not(self.invalid)
        fits = fits & (cost.largest(map(self.own, self.graph.nodes)) <= MOST_UNROLLED)
        resident = np.maximum(resident, 1)
        device, cache = self.memory_us(resident * warps)
        alone = self.instructions() / target.cycles_per_us
        if self.warpwise.paired:  # blocks that start early, or in clusters, crowd where there is room for more
            each = each + 0.4 * (resident > each) + (self.cluster > 2) * 0.5
        busy = cost.softly_larger(alone / SCHEDULERS * 1.15, cache) * each * warps
        loads = sum(self.repeats(axis) for axis in self.family.nesting if any(axis in f.free for f in self.fetches))
        joining = (
            rounds * (BLOCK_JOIN_US + CLUSTER_JOIN_US * (self.cluster > 1)) + sent * (warps + self.cluster) * 0.001
        )
        cached = (device * REREAD < cache * self.blocks / target.processors) & (not self.family.dots)
        waiting = (1 + np.maximum(loads - 1, 0) * np.where(cached, 0.4, 1)) * cost.MEMORY_LATENCY_US + alone * 1.6
        # A cluster must lie in one part of the chip, so large ones leave processors unused.
        usable = np.minimum(1 - 0.012 * self.cluster / resident, 0.94)
        places = target.processors * resident * np.where(self.cluster > 2, usable, 1)
        waves = np.maximum(groups / places, 1)
        waves = np.where(waves < 3, np.ceil(waves), waves + 0.5)
        device = device * (1 + 0.08 * np.minimum(waves - 1, 1) / waves + 0.01 * (self.knobs["stream"] == 0))
        device = device * self.scattering()
        on_chip = cost.softly_larger(busy, waves * waiting + (waves - 1) * joining)
        return np.where(fits, cost.EARLY_LAUNCH_US + cost.softly_larger(device, on_chip) + joining, np.inf)


def _is_unpacking(node: Expr) -> bool:
    return isinstance(node, Map) and all(n.dtype.itemsize == 1 for n in walk(node) if isinstance(n, Fetch | Dot))
