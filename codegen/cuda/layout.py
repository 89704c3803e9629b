"""Where a warpgroup kernel's tiles live: how they lie in registers, and what is staged in shared memory.

One axis gives the rows of every product, and is spread over the consumers' warps as the tensor cores require. Any other
tiled axis is a column axis, spread over four lanes. An accumulator is then already laid out as the next left operand.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from nautilus.codegen.cuda.arrange import SkippingLoop, product_of
from nautilus.codegen.cuda.forms import Forms, Spread
from nautilus.codegen.cuda.scalars import NARROW
from nautilus.codegen.descriptors import Transfer, as_box, transfer
from nautilus.codegen.interface import Descriptor
from nautilus.codegen.ranges import Ranges
from nautilus.codegen.survey import Survey
from nautilus.errors import Unsupported
from nautilus.ir.build import TRUE, Rewriter, conjuncts
from nautilus.ir.expr import Axis, Const, Expr, Fetch, is_const, walk
from nautilus.ir.sizes import exact_quotient, power_of_two_above
from nautilus.ir.tile import BLOCK, Assign, Dot, Enter, Inside, Loop, Statement, Store, When, expressions, statements

GROUP_THREADS, GROUP_ROWS, WARP_ROWS, DEPTH = 128, 64, 16, 16  # of one warpgroup, one warp and one instruction
WIDEST_SPAN, MOST_LINES, ALIGNMENT, SHARED_BYTES = 128, 256, 1024, 227 * 1024
STAGING_SLOTS = 2  # for each warp's stores


@dataclass(frozen=True)
class Staged:
    """A tile in shared memory: `lines` of `width` elements, cut into swizzled spans that lie one after another."""

    transfer: Transfer
    lines: int
    width: int
    span_bytes: int
    by_lanes: bool = False  # whether the lanes move it, since the copy engine cannot

    @property
    def element_bytes(self) -> int:
        return self.transfer.descriptor.tensor.dtype.itemsize

    @property
    def span_width(self) -> int:
        return self.span_bytes // self.element_bytes

    @property
    def spans(self) -> int:
        return -(-self.width // self.span_width)

    @property
    def span_stride(self) -> int:
        return self.lines * self.span_bytes

    @property
    def bytes(self) -> int:
        return self.spans * self.span_stride

    def descriptor(self, parts: int = 1) -> Descriptor:
        """The copy engine moves one span at a time, and of it one of `parts` shares of the lines."""
        whole = self.transfer.descriptor
        return replace(whole, box=(*whole.box[:-2], self.lines // parts, self.span_width))


@dataclass
class Ring:
    """The queue through which one operand passes. In a cluster, each of `blocks` loads a share and sends it to all."""

    staged: Staged
    slots: int
    blocks: int
    team: int
    name: str = ""
    offset: int = 0
    owner: "Ring | None" = None  # a ring of an earlier loop, whose slots this one uses

    @property
    def kind(self) -> str:
        return f"Ring<{self.slots}, {self.slot_bytes}, {self.blocks}, {self.team}>"

    @property
    def slot_bytes(self) -> int:
        return -(-self.staged.bytes // ALIGNMENT) * ALIGNMENT


class Layout:
    def __init__(self, ranges: Ranges) -> None:
        self.ranges, self.kernel, self.survey = ranges, ranges.kernel, Survey(ranges.kernel)
        self.knobs: Mapping[str, int] = self.kernel.knobs
        self.every = list(statements(self.kernel.body))
        dots, row = self.survey.dots, Forms(self.survey).row
        if row is None:
            raise Unsupported("it has no product")
        if any(isinstance(statement, When) for statement in self.every):
            raise Unsupported("the producer cannot follow a branch on data")
        self.row = row
        self.groups, self.cluster = self.knobs["warps"] // 4, self.knobs.get("cluster", 1)
        self.registers = 160 if self.groups == 3 else 240  # of each consumer
        self.relays = bool(self.knobs.get("relay"))
        self.sharers = 1 if self.relays else self.groups  # the warpgroups that work on one block
        self.row_blocks, left_over = divmod(self.kernel.tiles[self.row], GROUP_ROWS * self.sharers)
        if self.groups not in (1, 2, 3) or left_over or self.row_blocks != power_of_two_above(self.row_blocks):
            raise Unsupported(f"{self.kernel.tiles[self.row]} rows cannot be shared by {self.knobs['warps']} warps")
        self.rings: dict[Expr, Ring] = {}
        self.also_read: set[Expr] = set()  # staged left operands on which the consumers do arithmetic too
        self._stage_operands(dots)
        self._share_rings()
        stores = (statement for statement in self.every if isinstance(statement, Store))
        self.staged_stores = {store: staged for store in stores if (staged := self._staged_store(store))}
        self._allocate()

    def spreads(self) -> dict[tuple[Axis, bool], Spread]:
        rows = (2, 3, 4, None, 5, 6, *[None] * (self.row_blocks.bit_length() - 1), *(7, 8)[: self.sharers - 1])
        found = {(self.row, True): Spread(rows)}
        for axis, tile in self.kernel.tiles.items():
            if tile > 1 and axis is not self.row:
                if tile < 8:
                    raise Unsupported(f"{axis.name} is too short to lie beside a product")
                whole = power_of_two_above(tile)
                spare = [None] * (whole.bit_length() - 4)
                found[axis, False] = Spread((None, 0, 1, *spare), (whole - tile) // 4)
                found[axis, True] = Spread((2, 3, 4, *spare), (whole - tile) // 8)
        return found

    def span_bytes(self, axis: Axis, element_bytes: int) -> int:
        """The widest span that divides a tile. The last may overhang if the axis ends, since no copy goes past that."""
        tile = self.kernel.tiles[axis]
        covers = tile >= self.ranges.bucket.largest(axis.size)
        return math.gcd(element_bytes * (power_of_two_above(tile) if covers else tile), WIDEST_SPAN)

    @cached_property
    def held(self) -> set[Expr]:
        """With the knob `hold`, the staged left operands that stay in registers through the loops that use them."""
        outside = {s.var for s in self.kernel.body if isinstance(s, Assign) and s.var in self.rings}
        stagings = ((dot, self.rings[dot.args[0]]) for dot in self.survey.dots if dot.args[0] in outside)
        return {
            dot.args[0]
            for dot, ring in stagings
            if self.knobs.get("hold")
            and ring.team < GROUP_THREADS
            and (ring.staged.transfer.rows, ring.staged.element_bytes) == (self.row, 2)
        }

    @cached_property
    def relayed(self) -> Loop:
        """The loop whose steps a warpgroup passes over when the block is the other's."""
        loops = [s for s in self.every if isinstance(s, Loop)]
        if len(loops) == 1 and self.streams(loop := loops[0]) and self.groups == 2:
            own = {s.var for s in loop.body if isinstance(s, Assign)}
            if own >= self.rings.keys() and is_const(loop.start, 0) and isinstance(loop.stop, Const):
                return loop
        raise Unsupported("warpgroups take blocks in turn only around one loop of products")

    @property
    def distinct_rings(self) -> list[Ring]:
        return list({id(ring): ring for ring in self.rings.values() if ring.owner is None}.values())

    def streams(self, loop: Loop) -> bool:
        """Whether the loop does nothing but accumulate products of staged tiles."""

        def streamed(statement: Statement) -> bool:
            if not isinstance(statement, Assign):
                return False
            dot = product_of(statement)
            return dot.args[2] is statement.var and dot.args[0] in self.rings if dot else statement.var in self.rings

        return all(map(streamed, loop.body)) and not isinstance(loop, SkippingLoop)

    def _share_rings(self) -> None:
        """Streaming loops run one after another and drain their rings, so they can use the same ones."""
        earlier: list[Ring] = []
        for loop in (s for s in self.every if isinstance(s, Loop) and self.streams(s)):
            own = [self.rings[s.var] for s in loop.body if isinstance(s, Assign) and s.var in self.rings]
            free = [ring for ring in earlier if all(ring is not mine and ring is not mine.owner for mine in own)]
            for ring in (ring for ring in own if ring.owner is None and all(ring is not other for other in earlier)):
                ring.owner = next((other for other in free if other.kind == ring.kind), None)
                free = [other for other in free if other is not ring.owner]
                earlier += [ring] * (ring.owner is None)

    def _stage_operands(self, dots: list[Dot]) -> None:
        operands = {side for dot in dots for side in dot.args[:2]}
        float_lefts = {dot.args[0] for dot in dots if dot.args[0].dtype == torch.float32}
        in_maps = {arg for s in self.every for n in walk(*expressions(s)) if not isinstance(n, Dot) for arg in n.args}
        in_maps |= {s.value for s in self.every if isinstance(s, Assign | Store)}
        looped = {s.var for loop in self.every if isinstance(loop, Loop) for s in loop.body if isinstance(s, Assign)}
        multiplied_at_once = set[Expr]()  # any other tile is used only in loops, which may be empty
        for body in (self.kernel.body, *(loop.body for loop in self.every if isinstance(loop, Loop))):
            own = [s for s in body if isinstance(s, Assign)]
            multiplied_at_once |= {s.var for s in own} & {
                side for s in own if isinstance(s.value, Dot) for side in s.value.args
            }
        shared: dict[Transfer, Ring] = {}
        for statement in self.every:
            if isinstance(statement, Assign) and isinstance(fetch := statement.value, Fetch):
                found = transfer(fetch.tensor, fetch.offset, fetch.mask, self.ranges)
                both = statement.var in in_maps and statement.var in float_lefts & multiplied_at_once
                if found and (both or statement.var in operands - in_maps):
                    self.also_read.update([statement.var] * both)
                    slots = self.knobs["stages"] if statement.var in looped else 1
                    blocks = self.cluster if self._pair_shares(found) else 1
                    team = GROUP_THREADS if statement.var in multiplied_at_once else 32
                    self.rings[statement.var] = shared.setdefault(found, Ring(self._staged(found), slots, blocks, team))
        if any(dot.args[1] not in self.rings for dot in dots):
            raise Unsupported("the right operand of a product is not a tile that the copy engine can load")
        if self.cluster > 1 and all(ring.blocks == 1 for ring in shared.values()):
            raise Unsupported("neighbouring blocks have no tile in common")

    def _staged(self, found: Transfer) -> Staged:
        lines = self.kernel.tiles[found.rows]
        if found.rows is self.row:  # padding rows may hold anything, so they need not be loaded
            lines = min(lines, max(power_of_two_above(self.ranges.bucket.largest(self.row.size)), 8))
        if lines > MOST_LINES:
            raise Unsupported(f"the copy engine cannot move {lines} lines at once")
        return self._in_spans(found, lines)

    def _in_spans(self, found: Transfer, lines: int) -> Staged:
        span_bytes = self.span_bytes(found.columns, found.descriptor.tensor.dtype.itemsize)
        return Staged(found, lines, self.kernel.tiles[found.columns], span_bytes)

    def _pair_shares(self, found: Transfer) -> bool:
        """Whether blocks 2n and 2n + 1 load this tile at the same steps of the same loops."""
        pairs = exact_quotient(self.kernel.blocks, 2)
        if self.cluster == 1 or pairs is None or self.kernel.tiles[found.rows] < 16:
            return False
        meanings: dict[Expr, Expr] = {s.axis: s.start for s in self.every if isinstance(s, Enter)}
        meanings |= {s.var: s.value for s in self.every if isinstance(s, Assign) and not s.var.axes}

        def in_block(number: Expr) -> Rewriter:
            expand: Rewriter = Rewriter(
                lambda e: number if e is BLOCK else expand(meanings[e]) if e in meanings else None
            )
            return expand

        even, odd = (in_block(Axis("pair", pairs) * 2 + rank) for rank in (0, 1))
        limits = [limit for s in self.every if isinstance(s, Loop) for limit in (s.start, s.stop)]
        return all(even(part) is odd(part) for part in (*found.leading, found.rows, found.columns, *limits))

    def _staged_store(self, store: Store) -> Staged | None:
        if store.tensor.dtype not in NARROW or store.scatter:
            return None
        access = store.tensor, store.offset, store.mask, self.ranges
        by_engine = transfer(*access, store=True)
        found = by_engine or as_box(*access)
        if found is None or found.rows is not self.row or self.kernel.tiles[found.columns] < DEPTH:
            return None
        if by_engine:
            return self._in_spans(found, WARP_ROWS)
        if not {Inside(found.rows), Inside(found.columns), TRUE}.issuperset(conjuncts(store.mask)):
            return None
        return replace(self._in_spans(found, WARP_ROWS), by_lanes=True)

    def _allocate(self) -> None:
        # The tensor cores read 64 lines even of a shorter tile, so those come first, with something after them.
        rings = sorted(self.distinct_rings, key=lambda ring: ring.staged.lines >= GROUP_ROWS)
        staging = bool(self.staged_stores) * 4 * self.groups * STAGING_SLOTS * WARP_ROWS * WIDEST_SPAN

        def needed() -> int:
            return sum(ring.slots * (ring.slot_bytes + 16) for ring in rings) + 32 * len(rings) + staging + ALIGNMENT

        for ring in rings:  # with a second slot, the next block's tile loads during this block
            if ring.slots == 1 and self.knobs.get("run") and needed() + ring.slot_bytes <= SHARED_BYTES:
                ring.slots = 2
        end = reach = 0
        for ring in rings:
            ring.offset, end = end, end + ring.slots * ring.slot_bytes
            reach = max(
                reach,
                end
                + self.kernel.tiles[self.row]
                * WIDEST_SPAN
                * (ring.staged.transfer.rows is self.row and ring.staged.lines < self.kernel.tiles[self.row]),
            )
        self.staging_offset, self.barriers_offset = end, end + staging
        self.shared_bytes = max(needed(), reach + ALIGNMENT)
