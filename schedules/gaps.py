"""Masks that hide tiles inside a loop's bounds, as a union of ranges or a table of blocks does.

A few scalars tell such a tile, so even a kernel that loads far ahead can pass over it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import sympy
import torch
import z3

from nautilus.ir import smt
from nautilus.ir.build import TRUE, Rewriter, conjuncts, const, joined, substitute
from nautilus.ir.evaluate import Evaluator, Memory
from nautilus.ir.expr import Axis, Const, Expr, in_order, is_map, walk
from nautilus.ir.sizes import Bucket, ceil_div, exact_quotient
from nautilus.ir.tile import First, Inside
from nautilus.schedules.extremes import Ends, extremes
from nautilus.schedules.masks import Interval, Visibility, has_huge_numbers, holding, interval, reads_memory

SHOWN_BY_DATA, MOST_SAMPLES, FEWEST_CLEAR = 0.5, 1 << 14, 256


@dataclass(frozen=True)
class TileTest:
    """What can be said of `condition` over a whole tile. `tiles` has the axes that are cut into tiles."""

    condition: Expr
    tiles: tuple[tuple[Axis, int], ...]
    whole: frozenset[Axis]

    @cached_property
    def _numbers(self) -> dict[Axis, Axis]:
        return {axis: Axis(f"tile of {axis.name}", ceil_div(axis.size, tile)) for axis, tile in self.tiles}

    @cached_property
    def _lanes(self) -> dict[Axis, Axis]:
        return {axis: Axis(f"lane of {axis.name}", tile) for axis, tile in self.tiles}

    def _by_lanes(self, condition: Expr) -> Expr:
        """A load that is left with no lane in its offset is that of the first lane, which is never padding."""
        places = {axis: self._numbers[axis] * tile + self._lanes[axis] for axis, tile in self.tiles}
        return substitute(Rewriter(lambda node: TRUE if isinstance(node, Inside) else None)(condition), places)

    def _varies(self, expr: Expr) -> bool:
        return not expr.free.isdisjoint([*self._lanes.values(), *self.whole])

    @cached_property
    def _possible(self) -> Expr:
        def of_leaf(leaf: Expr) -> Ends | None:
            return (const(0), const(leaf.size - 1)) if isinstance(leaf, Axis) else None

        if has_huge_numbers(self.condition) or any(is_map(node, "checked") for node in walk(self.condition)):
            return TRUE
        ends = extremes(self._by_lanes(self.condition), self._varies, of_leaf)
        return ends[1] if ends else TRUE

    @cached_property
    def wanted(self) -> Expr:
        """A scalar that z3 proves to hold wherever the condition holds in some lane."""
        if self._possible is TRUE:
            return TRUE
        with smt.LOCK:
            encode = smt.Encoder()
            if encode.refute(z3.Implies(encode(self._by_lanes(self.condition)), encode(self._possible))):
                return TRUE
        cut = {self._numbers[axis]: (axis, tile) for axis, tile in self.tiles}

        def in_starts(node: Expr) -> Expr | None:
            number, step = node.args if is_map(node, "mul") else (node, None)
            if not isinstance(number, Axis) or number not in cut:
                return None
            axis, tile = cut[number]
            times = exact_quotient(step.value, tile) if isinstance(step, Const) else None
            return First(axis) * times if times else None if step else First(axis) // tile

        return Rewriter(in_starts)(self._possible)

    @cached_property
    def facts(self) -> Mapping[Expr, Expr]:
        """What holds in a tile that is wanted. A load from the padding gave 0, which may be all that masks it."""
        found: dict[Expr, Expr] = {}
        for part in conjuncts(self.condition) if self.wanted is not TRUE else ():
            if not self._varies(self._by_lanes(part)):
                found |= holding(part, joined("and", (node for node in walk(part) if isinstance(node, Inside)), TRUE))
        return found

    def share(self, bucket: Bucket) -> float:
        """About how many of the tiles are wanted."""
        if reads_memory(self._possible):
            return SHOWN_BY_DATA
        return _share_of_points(self._possible, tuple(bucket.hints.items()))


tile_test = lru_cache(maxsize=4096)(TileTest)


@lru_cache(maxsize=4096)
def _share_of_points(condition: Expr, hints: tuple[tuple[sympy.Symbol, int], ...]) -> float:
    memory = Memory([symbol for symbol, _ in hints], [value for _, value in hints])
    most = round(MOST_SAMPLES ** (1 / max(len(condition.free), 1)))
    with torch.utils._python_dispatch._disable_current_modes():
        counts = {axis: memory.size(axis.size) for axis in in_order(condition.free)}
        points = {axis: torch.linspace(0, n - 1, min(n, most), device="cpu").long() for axis, n in counts.items()}
        return float(Evaluator(memory, wide=False).over(condition, points).float().mean())


def clear_in_unions(seen: Visibility, axis: Axis, length: Callable[[Interval], float]) -> Visibility:
    """`seen`, with its clear stretch cut down to the longest range of each union, where that is long."""
    for union in (part for part in conjuncts(seen.needed) if is_map(part, "or")):
        ranges = (interval(part, axis) for part in _alternatives(union) if not reads_memory(part))
        longest = max((seen.clear & found for found in ranges if found.exact), key=length, default=None)
        if longest and length(longest) >= FEWEST_CLEAR:
            seen = replace(seen, clear=longest, facts={**seen.facts, **holding(union)})
    return seen


def _alternatives(condition: Expr) -> list[Expr]:
    return [part for arg in condition.args for part in _alternatives(arg)] if is_map(condition, "or") else [condition]
