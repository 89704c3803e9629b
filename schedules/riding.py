"""Families whose stores ride along in the loop of a reduction, and their cost.

Few blocks run from the kernel's start to its end, so no other block covers for one that waits or lags.
"""

from dataclasses import dataclass, replace

import numpy as np

from nautilus.ir.build import const
from nautilus.ir.expr import Axis, walk
from nautilus.ir.sizes import ceil_div
from nautilus.ir.strides import VECTOR_BYTES
from nautilus.ir.target import Target
from nautilus.ir.tile import Enter, Kernel, Loop, Statement
from nautilus.schedules.cost import Array, Model, is_misaligned, largest
from nautilus.schedules.emitter import tidied
from nautilus.schedules.family import SPLIT, Family

DEALT = "dealt"  # the knob that deals tiles to the parts in turn, and the axis that counts the rounds
FLYING_BYTES = 18 * 1024  # what memory delivers to one processor while a load is on its way
MOST_FLYING_BYTES = 64 * 1024  # more only queue, and spoil each other's locality
LONG_US = 20.0  # past this, blocks that crowd on some processors cost more than an early start saves


@dataclass(frozen=True, eq=False)
class Riding(Family):
    def knobs(self, target: Target) -> dict[str, list[int]]:
        found = super().knobs(target) | {"stages": [1, 3, 4, 6], "stream": [0]}
        if self.split:
            even = (target.processors * n for n in (3, 4, 8))
            found[SPLIT] = sorted({*found[SPLIT], *(n for n in even if n <= found[SPLIT][-1])})
            # The search for a position counts on earlier tiles having lower indices.
            olds = {state.old for state in self.split.states}
            any_order = olds.isdisjoint(walk(*(state.term for state in self.split.states)))
            found |= {DEALT: [1, 0] if any_order else [0]} | ({"early": [1, 0]} if "early" in found else {})
        return found


class RidingModel(Model):
    def registers(self) -> Array:
        """Each scrap of a misaligned row has a register to itself."""
        return super().registers() + sum(map(self.elements, filter(is_misaligned, self.fetches))) / self.threads

    def memory_us(self, resident: Array) -> tuple[Array, Array]:
        device, cache = super().memory_us(resident)
        step = sum(self.elements(fetch) * fetch.dtype.itemsize for fetch in self.fetches if self.loops(fetch.free))
        running = np.minimum(resident, self.blocks / self.target.processors)
        # Scraps are not copied ahead.
        ahead = 1 if any(map(is_misaligned, self.fetches)) else np.maximum(self.knobs["stages"] - 1, 0.4)
        flying = np.maximum(step * ahead * running, 1)
        queueing = 0.06 * np.maximum(np.log2(flying / MOST_FLYING_BYTES), 0)
        stalls = 1 / (np.maximum(running, 1) * self.knobs["warps"]) ** 2  # a few warps leave schedulers idle
        scraps = 0.05 * np.maximum(np.log2(self.threads * 32 / np.maximum(step, 1)), 0)  # and many load little each
        slower = np.hypot(1, FLYING_BYTES / flying) + queueing + stalls + scraps + self._joining()
        return device * (slower - 0.01 * self.knobs.get(DEALT, 0)), cache

    def _joining(self) -> Array:
        """Warps that outnumber a row's vectors hold different rows, and join every column's sums at each step."""
        (fold,) = self.graph.live_folds
        columns, rows = largest(self.elements(state.var) for state in fold.states), self.tiles[fold.axis]
        vector = max((VECTOR_BYTES // fetch.dtype.itemsize for fetch in self.fetches), default=1)
        apart = (self.threads * vector > columns) & (rows > 1)
        return np.minimum(columns / 1024, 1) * (0.8 * apart + 0.03 * np.maximum(np.log2(rows) - 1, 0))

    def leaves_parts_idle(self, steps: Array) -> Array:
        return np.where(self.knobs[DEALT], self.parts > steps, super().leaves_parts_idle(steps))

    def total_us(self) -> Array:
        """Blocks that start early take the first room that the kernel before leaves, however unevenly that lies.

        A kernel that is timed alone does not show it, so the tuner is not offered such a start.
        """
        total, early = super().total_us(), self.knobs.get("early", 0)
        room = self.resident(self.registers(), self.shared_bytes())
        crowds = (room > self.blocks_each()) & (total > LONG_US) & (self.family.split is not None)
        return np.where(early, np.where(crowds, np.inf, total), total + self.launch_us)


def dealt(kernel: Kernel, rows: Axis) -> Kernel:
    """The parts take the tiles of `rows` in turn, so that all work in one stretch of memory and end together.

    They begin with the last rows, which the kernel before has most likely left in the cache.
    """
    part, tile = next(axis for axis in kernel.tiles if axis.name == SPLIT), kernel.tiles[rows]
    count = ceil_div(rows.size, tile)
    turn = Axis(DEALT, ceil_div(count, part.size))

    def in_turns(statement: Statement) -> Statement:
        if not isinstance(statement, Loop) or statement.axis is not rows:
            return statement
        enter = Enter(rows, (const(count - 1) - turn * part.size - part) * tile)
        return Loop(turn, const(0), (const(count + part.size - 1) - part) // part.size, (enter, *statement.body))

    return replace(kernel, tiles={turn: 1, **kernel.tiles}, body=tidied([*map(in_turns, kernel.body)]))
