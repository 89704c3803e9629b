"""The cost model: the time and resources of every member of a family at once, as arrays.

It only has to rank. The tuner measures what it ranks highly.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch

from nautilus.ir.affine import linear
from nautilus.ir.expr import Axis, Expr, Fetch, Map, Tensor, is_map, walk
from nautilus.ir.graph import Fold, Role
from nautilus.ir.ops import OPERATORS
from nautilus.ir.space import Choice, shapes_blocks
from nautilus.ir.strides import VECTOR_BYTES, contiguous_axis, vector_bytes
from nautilus.ir.target import Target
from nautilus.ir.tile import Best, Collapse, Dot, Running
from nautilus.schedules.family import SPLIT, WALK, Family
from nautilus.schedules.products import stored_value
from nautilus.schedules.warming import MOST_WARMED, may_warm, with_warming

LAUNCH_US, EARLY_LAUNCH_US = 1.5, 1.0  # of a Triton kernel, and of a CUDA one
MEMORY_LATENCY_US, BARRIER_US, BLOCK_START_US = 0.6, 0.03, 0.08
LANES, SPECIAL_LANES, PROCESSOR_BYTES = 128, 16, 64  # in one processor, each cycle
SMALL_TABLE = 4096  # bytes that stay in a processor's own cache
LONG_OPERATORS = {"mul": 8, "mod": 60, "floordiv": 60}
MISALIGNED = 2.0  # how much longer a product then takes
SECTOR = 32  # the fewest bytes that a read moves
MOST_REGISTERS, MOST_THREADS = 255, 2048
MOST_MEMBERS, MOST_VARIED, REFINEMENTS, CHOICES_KEPT, SLOWEST_KEPT = 6000, 60, 3, 400, 2.5
MOST_OF_A_SHAPE = 64
MOST_IDLE = 0.1  # of the parts of a split
Array = Any


def matrix_rate(dtype: torch.dtype, products: str, target: Target) -> float:
    return target.matrix_flops_per_us / (dtype.itemsize / 2 if dtype.itemsize < 4 or products != "tf32x3" else 8)


def is_misaligned(operand: Expr) -> bool:
    """Whether the lines of a stored 16-bit matrix start off a vector's boundary, so that it is loaded in scraps."""
    return isinstance(operand, Fetch) and operand.dtype.itemsize == 2 and vector_bytes(operand.offset, 2) < VECTOR_BYTES


def is_fp8(dot: Dot) -> bool:
    return dot.args[0].dtype.itemsize == 1 and dot.dtype.is_floating_point


def long_arithmetic(node: Expr) -> int:
    """The instructions that a product or a quotient of 64-bit data takes, and 0 for anything else."""
    if not isinstance(node, Map) or node.dtype != torch.int64 or node.op not in LONG_OPERATORS:
        return 0
    products = (part for part in walk(node) if is_map(part, "mul"))
    on_data = any(all(any(isinstance(n, Fetch) for n in walk(arg)) for arg in part.args) for part in products)
    return LONG_OPERATORS[node.op] * on_data


def softly_larger(a: Array, b: Array) -> Array:
    """Near the larger of two overlapping times, yet still better for shortening the smaller."""
    return (a**4 + b**4) ** 0.25


def largest(values: Iterable[Array]) -> Array:
    return reduce(np.maximum, values, 0.0)


def _times(factors: Iterable[Array]) -> Array:
    return reduce(np.multiply, factors, 1.0)


class Model:
    launch_us = LAUNCH_US
    idle_depth = 8  # each product costs as much as if it were this much deeper

    def __init__(self, family: Family, knobs: Mapping[str, Array], target: Target) -> None:
        self.family, self.graph, self.knobs, self.target = family, family.graph, knobs, target
        self.size = family.bucket.typical
        self.tiles = {axis: family.tile(axis, knobs) for axis in self.graph.roles}
        self.steps = {axis: np.ceil(self.size(axis.size) / tile) for axis, tile in self.tiles.items()}
        self.parts, self.walk = knobs.get(SPLIT, 1), knobs.get(WALK, 1)
        self.blocks = _times(self.steps[axis] for axis in self.graph.axes(Role.POINT, Role.TILED)) * self.parts
        self.threads = knobs["warps"] * 32
        self.invalid: Array = False
        self._elements: dict[frozenset[Axis], Array] = {}
        for fold in self.graph.live_folds:
            if fold is family.split:
                self.invalid = self.leaves_parts_idle(self.steps[fold.axis])
                self.steps[fold.axis] = np.ceil(self.steps[fold.axis] / self.parts)
            if np.any((share := self._visited_share(fold)) < 1):
                self.steps[fold.axis] = np.minimum(self.steps[fold.axis] * share + 1, self.steps[fold.axis])
        if family.walked:
            self.invalid = self.invalid | (self.walk > self.steps[family.walked])
        self.fetches = [node for node in self.graph.nodes if isinstance(node, Fetch)]
        self.accesses = [(f.tensor, f.offset) for f in self.fetches] + [(s.tensor, s.offset) for s in self.graph.stores]
        self.operands = {side: dot for dot in family.dots for side in dot.args[:2]}
        self.lanewise_steps = {self.graph.steps[state.var] for state in family.lanewise}
        self.staged = {
            node
            for node in walk(*self.operands, enter=_is_map)
            if isinstance(node, Fetch) and len(self.span(node)) == 2
        }

    def _visited_share(self, fold: Fold) -> Array:
        bounded = self.family.visible_share(fold)
        if fold not in self.family.gapped:
            return bounded
        skips, *tiles = np.broadcast_arrays(self.knobs["skip"], *self.tiles.values())
        shapes, which = np.unique(np.stack(tiles).astype(int), axis=1, return_inverse=True)
        shares = [
            self.family.wanted_share(fold, dict(zip(self.tiles, shape, strict=True))) for shape in shapes.T.tolist()
        ]
        return np.where(skips, np.array(shares)[which.ravel()], bounded)

    def leaves_parts_idle(self, steps: Array) -> Array:
        each = np.ceil(steps / self.parts)
        return (each * (self.parts - 1) >= steps) & (each * self.parts > steps * (1 + MOST_IDLE))

    def span(self, node: Expr) -> list[Axis]:
        return [axis for axis in node.free if self.graph.roles[axis] != Role.POINT]

    def elements(self, node: Expr) -> Array:
        if node.free not in self._elements:
            self._elements[node.free] = _times(self.tiles[axis] for axis in self.span(node))
        return self._elements[node.free]

    def loops(self, axes: Iterable[Axis]) -> frozenset[Axis]:
        own = [axis for axis in axes if axis in self.family.nesting]
        return frozenset(own).union(*(self.family.nesting[axis] for axis in own))

    def repeats(self, *nodes: Expr) -> Array:
        return _times(self.steps[axis] for axis in self.loops(axis for node in nodes for axis in node.free))

    def moved_bytes(self, tensor: Tensor, offset: Expr) -> Array:
        """What one block moves, counting sectors that are only partly used and short rows as slower."""
        real = _times(np.minimum(self.tiles[axis], self.size(axis.size)) for axis in self.span(offset))
        along, width = contiguous_axis(offset), tensor.dtype.itemsize
        run = width * (self.tiles[along] if along else 1)
        moved = real * self.repeats(offset) * width * (np.maximum(SECTOR / run, 1) + SECTOR / 4 / run)
        whole = self.size(tensor.span) * width
        moved = moved * self._distinct_share(offset, tensor) / (1 if self.family.walked in offset.free else self.walk)
        return np.minimum(moved, whole) if whole <= SMALL_TABLE else moved

    def picks_rows(self, offset: Expr) -> bool:
        """Whether data says where a whole run of elements lies."""
        return contiguous_axis(offset) is not None and any(isinstance(node, Fetch) for node in walk(offset))

    def _distinct_share(self, offset: Expr, tensor: Tensor) -> float:
        """The share of an access's elements that differ, where its offset divides or looks up."""
        if all(isinstance(atom, Axis) for atom in linear(offset).terms) or self.picks_rows(offset):
            return 1.0
        return float(np.clip(self.size(tensor.span) / _times(self.size(axis.size) for axis in offset.free), 1 / 16, 1))

    def registers(self) -> Array:
        """For each thread: the states, what stays live across loops, and the widest value in flight."""
        held: Array = 0.0
        for fold in self.graph.live_folds:
            own = sum(
                self.elements(s.var) * (self.tiles[fold.axis] if s in self.family.lanewise else 1) for s in fold.states
            )
            held = held + own if self.family.nesting[fold.axis] or self.family.dots else np.maximum(held, own)
        accumulating = set(self.graph.steps.values())
        flying: Array = 0.0
        for node in self.graph.nodes:
            if isinstance(node, Dot) and (node not in accumulating or is_fp8(node) or self.family.promotes(node)):
                held = held + self.elements(node)
            elif isinstance(node, Running | Best):
                flying = np.maximum(flying, largest(map(self.elements, node.args)) * node.dtype.itemsize / 2)
            elif isinstance(node, Collapse) and not (self.family.dots or node.dtype.is_floating_point):
                flying = np.maximum(flying, self.elements(node.args[0]))
            elif isinstance(node, Map) and node.dtype.is_floating_point and not self._is_staged(node):
                computed = any(free.issuperset(self.span(node)) for free in self.family.accumulated[node])
                flying = np.maximum(flying, self.elements(node) * (0.4 if computed and self.family.dots else 1))
        for dot in self.family.dots:  # the older instruction takes both operands from registers
            rows = _times(self.tiles[axis] for axis in self.span(dot.args[0]) if axis is not dot.axis)
            fragments = self.tiles[dot.axis] / 4 * self.threads
            flying = np.maximum(flying, np.where(rows < self.target.matrix_rows, fragments * 1.3, 0))
        loaded = sum(self.elements(f) * f.dtype.itemsize / 4 for f in self.fetches if f not in self.staged)
        return (held + flying + loaded * 0.7) / self.threads + (30 if self.family.dots else 18)

    def _is_staged(self, node: Expr) -> bool:
        return node in self.operands and isinstance(stored_value(node), Fetch)

    def copies(self, fetch: Expr) -> Array:
        """The tiles of an operand that shared memory holds."""
        loops = bool(self.loops(fetch.free)) | ((self.family.walked in fetch.free) & (self.walk > 1))
        return np.where(loops, self.knobs["stages"], 1)

    def shared_bytes(self) -> Array:
        total: Array = 0.0
        for fetch in self.staged:
            total = total + self.elements(fetch) * fetch.dtype.itemsize * self.copies(fetch)
        for fetch in (fetch for fetch in self.fetches if self.loops(fetch.free) and not self.family.dots):
            total = total + self.elements(fetch) * fetch.dtype.itemsize * (self.knobs["stages"] - 1)
        for side, dot in self.operands.items():
            split_products = dot.products == "tf32x3"
            if (side is dot.args[1] and not isinstance(side, Fetch)) or split_products:
                total = total + self.elements(side) * side.dtype.itemsize * (
                    2 if split_products and side is dot.args[1] else 0 if split_products else 1
                )
        return total

    def matrix_share(self, rows: Array, columns: Array) -> Array:
        """Operands come from shared memory, so the rate falls with the columns that each instruction covers."""
        wide = (rows >= self.target.matrix_rows) & (self.knobs["warps"] >= 4)
        own_columns = columns / np.maximum(self.knobs["warps"] * 16 / rows, 1)
        return np.where(wide, 1 / (1 + 20 / own_columns), 0.55 / (1 + 16 / rows + 16 / columns))

    def matrix_us(self) -> Array:
        total: Array = 0.0
        for dot in self.family.dots:
            rows, columns = (
                _times(self.tiles[a] for a in self.span(side) if a is not dot.axis) for side in dot.args[:2]
            )
            share = self.matrix_share(rows, columns)
            share = share / (1 + MISALIGNED * any(map(is_misaligned, dot.args[:2])))
            depth = self.tiles[dot.axis]
            flops = 2 * rows * columns * (depth + self.idle_depth) * self.repeats(*dot.args[:2])
            # Where nothing but products fills a step, two stages leave the tensor cores waiting for a tile.
            if all(isinstance(side, Fetch) and dot.axis in self.family.nesting for side in dot.args[:2]):
                share = share / (1 + 0.25 / (self.knobs["stages"] - 1) ** 2)
            total = total + flops / share / matrix_rate(dot.args[0].dtype, dot.products, self.target)
        return total * self.target.processors

    def arithmetic_us(self) -> Array:
        plain: Array = 0.0
        special: Array = 0.0
        peeled, lanewise = self.knobs.get("peel", 1), self.lanewise_steps
        edges = {c for fold in self.family.peelable for c in self.family.visibility[fold].facts}
        for node in self.graph.nodes:
            if isinstance(node, Collapse):
                plain = plain + np.maximum(self.elements(node.args[0]), self.threads) * self.repeats(node.args[0])
                if node not in lanewise and not self.family.dots:  # every lane shuffles, and then holds each result
                    lanes = np.clip(self.tiles[node.axis] / 4, 1, self.threads)
                    plain = plain + self.elements(node) * lanes * 3 * np.log2(lanes) * self.repeats(node.args[0])
            elif isinstance(node, Running):
                plain = plain + np.maximum(self.elements(node), self.threads) * self.repeats(node) * 8 * len(node.terms)
            elif isinstance(node, Best):
                bits, keys = np.log2(self.tiles[node.rank]), np.maximum(self.elements(node.args[0]), self.threads)
                plain = plain + keys * self.repeats(node.args[0]) * (bits + 1) * (bits + 4) / 2 * node.dtype.itemsize
            elif length := long_arithmetic(node):
                plain = plain + np.maximum(self.elements(node), self.threads) * self.repeats(node) * length
            elif isinstance(node, Map) and node.dtype.is_floating_point and not self._is_staged(node):
                count = np.maximum(self.elements(node), self.threads) * self.repeats(node)
                if node.op == "where":
                    count = count * (np.where(peeled, 0.2, 3) if node.args[0] in edges else np.where(peeled, 0.3, 1))
                plain = plain + count * (2 if node.dtype == torch.float64 else 1)
                special = special + count * OPERATORS[node.op].special
        for fold in self.graph.live_folds:
            for state in fold.states:
                if state.carried is not state.old:
                    plain = plain + self.elements(state.var) * self.repeats(fold.axis)
        copies = sum(self.elements(f) * f.dtype.itemsize / 4 * self.repeats(f) for f in self.fetches)
        plain = plain + copies * np.where(self.knobs.get("tma", 0), 0.1, 0.6) + 30 * self.threads
        return softly_larger(plain / LANES, special / SPECIAL_LANES) / self.target.cycles_per_us

    def start_us(self) -> Array:
        return MEMORY_LATENCY_US + BLOCK_START_US + 0.3 * self.knobs.get("tma", 0)

    def hidden_share(self, warps: Array) -> Array:
        """How much of the shorter of products and arithmetic runs during the longer."""
        return np.where(warps >= 8, 0.35, 0)

    def between_blocks_us(self) -> Array:
        """How long a processor idles when its only block ends."""
        return self.start_us()

    def blocks_each(self) -> Array:
        return np.ceil(self.blocks / self.walk / self.target.processors) * self.walk

    def waiting_us(self) -> Array:
        """The time in which one block alone leaves its processor idle."""
        total = self.start_us() / self.walk
        for axis in self.family.nesting:
            loads = [fetch for fetch in self.fetches if axis in fetch.free]
            ahead = (
                np.maximum(self.knobs["stages"] - 0.5, 1) if self.staged.intersection(loads) or not self.staged else 1
            )
            total = total + self.repeats(axis) * (MEMORY_LATENCY_US / ahead if loads else BARRIER_US)
        for node in self.graph.nodes:
            if isinstance(node, Collapse | Running | Best) and node not in self.lanewise_steps:
                total = total + self.repeats(node.args[0]) * BARRIER_US * (1 + (self.knobs["warps"] > 1))
        return total

    def memory_us(self, resident: Array) -> tuple[Array, Array]:
        """The time of all blocks in device memory, and of one block in the cache."""
        by_tensor: dict[Any, Array] = {}
        for tensor, offset in self.family.distinct_accesses:
            by_tensor[tensor] = by_tensor.get(tensor, 0.0) + self.moved_bytes(tensor, offset)
        moved = sum(by_tensor.values())
        live = moved * np.minimum(resident * self.target.processors, self.blocks)
        device: Array = 0.0
        for tensor, own in by_tensor.items():
            once = self.size(tensor.span) * tensor.dtype.itemsize
            passes = len({self.loops(offset.free) for t, offset in self.accesses if t is tensor})
            missed = np.clip(live / self.target.cache_bytes - 0.5, 0, 1) * (passes - 1)
            device = device + np.minimum(own * self.blocks, once * (1 + missed + 0.04 * (passes - 1)))
        rate = min(self.target.cache_bytes_per_us / self.target.processors, PROCESSOR_BYTES * self.target.cycles_per_us)
        return device / self.target.bytes_per_us, moved / rate

    def merge_us(self) -> Array:
        """To write and read the states of a split. The kernel that merges them is rated apart."""
        if self.family.split is None:
            return 0.0
        states = sum(_times(self.size(axis.size) for axis in s.var.axes) * 4 for s in self.family.split.states)
        return 2 * states * self.parts / self.target.bytes_per_us

    def thread_blocks(self) -> Array:
        return self.blocks / self.walk

    def resident(self, registers: Array, shared: Array) -> Array:
        """The thread blocks that fit on one processor."""
        limits = [
            self.target.registers / (registers * self.threads),
            self.target.shared_bytes / (shared + 1024),
            MOST_THREADS / self.threads,
        ]
        return np.minimum(np.floor(reduce(np.minimum, limits)), 32)

    def total_us(self) -> Array:
        registers, target = self.registers(), self.target
        resident = self.resident(registers, self.shared_bytes())
        fits = (registers <= MOST_REGISTERS) & (resident >= 1) & np.logical_not(self.invalid)
        resident = np.maximum(resident, 1)
        device, cache = self.memory_us(resident)
        matrix, arithmetic = self.matrix_us(), self.arithmetic_us()
        each = self.blocks_each()
        warps = np.minimum(resident, each) * self.knobs["warps"]
        # Few warps cannot fill a processor, nor hide one's arithmetic behind another's products.
        arithmetic = arithmetic * np.maximum(6 / warps, 1)
        busy = np.maximum(matrix, arithmetic) + np.minimum(matrix, arithmetic) * (1 - self.hidden_share(warps))
        busy = softly_larger(busy, cache) + self.between_blocks_us() / self.walk * (resident == 1) * (each > 1)
        waves = np.maximum(self.blocks / (target.processors * resident), 1)
        # The last blocks leave memory idle, and threads that hold many registers overlap their loads badly.
        device = device * (
            1 + 0.1 * np.minimum(waves - 1, 1) / waves + 0.04 * registers / MOST_REGISTERS * (not self.family.dots)
        )
        device = device * (1 + 0.02 * np.abs(np.log2(self.knobs["warps"] / 6)))
        waves = (waves + np.ceil(waves)) / 2
        on_chip = softly_larger(each * busy, waves * (self.waiting_us() + busy * 0.25))
        return np.where(fits, self.launch_us + softly_larger(device, on_chip) + self.merge_us(), np.inf)


def _is_map(node: Expr) -> bool:
    return isinstance(node, Map)


def _varied(members: Array, shape: list[int]) -> Array:
    """Every member that differs from one of `members` in at most one knob."""
    places, strides = np.unravel_index(members, shape), np.cumprod([1, *shape[:0:-1]])[::-1]
    changes = zip(places, strides, shape, strict=True)
    return np.concatenate([(members + (np.arange(n)[:, None] - at) * step).ravel() for at, step, n in changes])


def _occurrences(keys: Array) -> Array:
    """For each key, how many equal ones come before it."""
    order = np.argsort(keys, kind="stable")
    return (np.arange(len(keys)) - np.searchsorted(keys[order], keys[order]))[np.argsort(order)]


def choices(family: Family, target: Target, model: Callable[..., Model] = Model) -> list[Choice]:
    """The members of the family that fit and are not hopeless, the fastest first.

    A large family is sampled, and then searched around its best members. No one shape of block crowds out the rest.
    """
    ranges = family.knobs(target)
    shape = [len(values) for values in ranges.values()]

    def table(members: Array) -> Array:
        places = zip(ranges.values(), np.unravel_index(members, shape), strict=True)
        return np.stack([np.array(values, float)[at] for values, at in places])

    def ranked(members: Array) -> tuple[Array, Array, Array]:
        """The best, their times, and the best of each shape."""
        values = table(members)
        times = np.broadcast_to(model(family, dict(zip(ranges, values, strict=True)), target).total_us(), len(members))
        order = np.argsort(times, kind="stable")
        places = np.array(np.unravel_index(members[order], shape)) * shaping[:, None]
        standing = _occurrences(np.ravel_multi_index(tuple(places), shape))
        best = order[standing < MOST_OF_A_SHAPE][:CHOICES_KEPT]
        return members[best], times[best], members[order[standing == 0][:MOST_VARIED]]

    count, shaping = math.prod(shape), np.array([shapes_blocks(knob) for knob in ranges])
    members, times, leaders = ranked(np.sort(np.random.default_rng(0).choice(count, min(count, MOST_MEMBERS), False)))
    for _ in range(REFINEMENTS if count > MOST_MEMBERS else 0):
        members, times, leaders = ranked(
            np.union1d(members, _varied(np.union1d(leaders, members[:MOST_VARIED]), shape))
        )
    kept = np.isfinite(times) & (times <= SLOWEST_KEPT * times[0])
    rows = zip(table(members[kept]).T.astype(int).tolist(), times[kept].tolist(), strict=True)
    found = [Choice(family.name, dict(zip(ranges, row, strict=True)), time) for row, time in rows]
    if not may_warm(family, target, float(times[0])):
        return found
    best = model(family, dict(zip(ranges, table(members[kept][:MOST_WARMED]), strict=True)), target)
    return with_warming(family, found, np.broadcast_to(best.thread_blocks(), len(found[:MOST_WARMED])), target)
