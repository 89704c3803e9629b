"""A family of kernels: a symbolic graph, and the knobs that give its symbols numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any, ClassVar, Literal

import torch

from nautilus.ir.affine import linear
from nautilus.ir.build import TRUE, const, substitute
from nautilus.ir.expr import Axis, Const, Expr, Fetch, Tensor, in_order, is_map, walk
from nautilus.ir.graph import Fold, Graph, Role, State
from nautilus.ir.sizes import Bucket, power_of_two_above
from nautilus.ir.strides import contiguous_axis
from nautilus.ir.target import Target
from nautilus.ir.tile import Best, Collapse, Dot, Inside, Var
from nautilus.schedules.branches import settled
from nautilus.schedules.gaps import TileTest, clear_in_unions, tile_test
from nautilus.schedules.masks import EVERYWHERE, Interval, Visibility, reads_memory, visibility
from nautilus.schedules.nest import Nest

SPLIT = "split"  # the knob that counts the parts of a split reduction, and the axis that numbers them
WALK = "walk"  # the knob that counts the tiles of `Family.walked` which one block takes
MEMBER = "member"  # the axis that numbers the blocks of a team
SMALLEST_MATRIX, LARGEST_MATRIX, LONGEST_PRODUCT, LARGEST_TILE = 16, 256, 512, 16384
SHORTEST_FP8_TILE, SMALLEST_SKIPPED, WORTH_SKIPPING = 64, 64, 0.9
NEAREST_SHIFT = 7
SPLITS = (2, 3, 4, 8, 16, 32, 64, 128, 256, 1024)


@dataclass(frozen=True, eq=False)
class Family:
    """With a `split`, blocks share that fold's loop and store its states. A second kernel merges them."""

    backend: ClassVar[Literal["triton", "cuda"]] = "triton"
    label: ClassVar[str] = "triton"
    by_lanes: ClassVar[bool] = True  # whether a tile of data may decide which steps a loop takes

    nest: Nest
    graph: Graph
    bucket: Bucket
    split: Fold | None = None

    @cached_property
    def name(self) -> str:
        roles = [f"{axis.name}:{role}" for axis, role in self.graph.roles.items() if role != Role.POINT]
        return " ".join([self.label, *roles, *([SPLIT] if self.split else [])])

    @cached_property
    def dots(self) -> list[Dot]:
        return [node for node in self.graph.nodes if isinstance(node, Dot)]

    @cached_property
    def accumulated(self) -> dict[Expr, set[frozenset[Axis]]]:
        """For each node, the axes of the products and states that it is made from."""
        found: dict[Expr, set[frozenset[Axis]]] = {}
        for node in walk(*self.graph.nodes):
            own = {node.free} if isinstance(node, Dot | Var) else set()
            found[node] = own.union(*(found[arg] for arg in node.args))
        return found

    @cached_property
    def distinct_accesses(self) -> list[tuple[Tensor, Expr]]:
        """Of loads that are shifted by a few elements along a line, as under a window, only one reaches the cache."""
        found: list[tuple[Tensor, Expr]] = []
        starts: dict[object, list[int]] = defaultdict(list)
        for fetch in (node for node in self.graph.nodes if isinstance(node, Fetch)):
            form = linear(fetch.offset)
            shift, step = form.constant, form.terms.get(contiguous_axis(fetch.offset) or TRUE)
            if isinstance(shift, int) and isinstance(step, int):
                others = starts[fetch.tensor, fetch.offset - shift, shift % step]
                if any(0 < abs(shift - other) <= NEAREST_SHIFT for other in others):
                    continue
                others.append(shift)
            found.append((fetch.tensor, fetch.offset))
        return found + [(store.tensor, store.offset) for store in self.graph.stores]

    @cached_property
    def matrix_axes(self) -> frozenset[Axis]:
        spanned = (axis for dot in self.dots for axis in (*dot.free, dot.axis))
        return frozenset(axis for axis in spanned if self.graph.roles[axis] != Role.POINT)

    @cached_property
    def visibility(self) -> dict[Fold, Visibility]:
        everything = Visibility(EVERYWHERE, EVERYWHERE, {}, TRUE)

        def seen(fold: Fold) -> Visibility:
            share, length = partial(self._share, fold), self.bucket.typical(fold.axis.size)
            found = visibility(self.graph, fold, self.by_lanes)
            found = clear_in_unions(found, fold.axis, lambda part: share(part) * length)
            return settled(self.graph, fold, found, share)

        return {
            fold: everything if self.graph.riders(fold) or self.graph.is_in_order(fold) else seen(fold)
            for fold in self.graph.live_folds
        }

    def tile_test(self, condition: Expr, tiles: Mapping[Axis, int]) -> TileTest:
        whole = condition.free.intersection(self.graph.axes(Role.WHOLE))
        cut = (axis for axis in in_order(condition.free - whole) if self.graph.roles[axis] != Role.POINT)
        return tile_test(condition, tuple((axis, tiles[axis]) for axis in cut), whole)

    def wanted_share(self, fold: Fold, tiles: Mapping[Axis, int]) -> float:
        """About how much of a fold's axis is left by its bounds, and by passing over the hidden tiles between them."""
        seen, bounded = self.visibility[fold], self.visible_share(fold)
        within = seen.visible.holds(fold.axis)
        if reads_memory(within & seen.needed):
            return bounded * self.tile_test(seen.needed, tiles).share(self.bucket)
        return min(bounded, self.tile_test(within & seen.needed, tiles).share(self.bucket))

    @cached_property
    def gapped(self) -> list[Fold]:
        """The folds around products in which scalars tell enough of the hidden tiles."""
        small = dict.fromkeys(self.graph.roles, SMALLEST_SKIPPED)
        masked = (fold for fold, seen in self.visibility.items() if seen.needed is not TRUE and self.dots)
        return [fold for fold in masked if self.wanted_share(fold, small) < WORTH_SKIPPING * self.visible_share(fold)]

    @property
    def tests_lanes(self) -> bool:
        """Whether a tile may be skipped by a test of all its lanes."""
        return self.by_lanes and any(reads_memory(seen.needed) for seen in self.visibility.values())

    def visible_share(self, fold: Fold) -> float:
        """About how much of a fold's axis its bounds leave."""
        return self._share(fold, self.visibility[fold].visible)

    def _share(self, fold: Fold, visible: Interval) -> float:
        size = self.bucket.typical
        length = size(fold.axis.size)

        axes = in_order(visible.holds(fold.axis).free - {fold.axis})

        def at(bound: Expr | None, places: tuple[float, ...], otherwise: int) -> int:
            point = {axis: const(int(size(axis.size) * place)) for axis, place in zip(axes, places, strict=True)}
            value = bound and substitute(bound, point)
            return min(max(size(value.value), 0), length) if isinstance(value, Const) else otherwise

        samples = (
            product((0.125, 0.375, 0.625, 0.875), repeat=2)
            if len(axes) == 2
            else ((p,) * len(axes) for p in (0.25, 0.75))
        )
        seen = [max(at(visible.last, places, length) - at(visible.first, places, 0), 0) for places in samples]
        return max(sum(seen), 1) / len(seen) / max(length, 1)

    @cached_property
    def shared_axes(self) -> frozenset[Axis]:
        """The axes of which each member of a team takes a share."""
        return frozenset()

    def team(self, knobs: Mapping[str, Any]) -> Any:
        return 1

    @cached_property
    def uneven(self) -> set[Axis]:
        """The tiled axes along which loops grow longer."""
        limits = [seen.visible.last for seen in self.visibility.values() if seen.visible.first is None]
        return {axis for limit in limits if limit for axis in limit.free if self.graph.roles[axis] == Role.TILED}

    @cached_property
    def walked(self) -> Axis | None:
        """An axis along which an operand of a product stays the same, if a block has no loop of its own.

        A CUDA block persists anyway, and walks only an axis of points.
        """
        operands = [side for dot in self.dots for side in dot.args[:2] if isinstance(side, Fetch)]
        stored = [store.offset.free for store in self.graph.stores if not store.scatter]
        if self.nesting or len(stored) < len(self.graph.stores):
            return None
        roles = (Role.POINT, Role.TILED) if self.backend == "triton" else (Role.POINT,)
        axes = (axis for axis in self.graph.axes(*roles) if all(axis in free for free in stored))
        fitting = (axis for axis in axes if any(axis not in side.free for side in operands))
        return max(
            fitting, key=lambda a: (self.graph.roles[a] == Role.POINT, self.bucket.typical(a.size)), default=None
        )

    def promotes(self, step: Expr) -> bool:
        """Whether each tile's product is added in float32, since the tensor cores' own sums are too coarse for it."""
        return isinstance(step, Dot) and step.products == "leading"

    @cached_property
    def peelable(self) -> list[Fold]:
        """The folds whose masks cost arithmetic beside a product, where a mask on a load would cost none."""

        def selects(fold: Fold) -> bool:
            nodes = list(walk(*(self.graph.steps[state.var] for state in fold.states)))
            edges = (Inside(fold.axis), *self.visibility[fold].facts)
            return any(is_map(node, "where") and not set(edges).isdisjoint(walk(node.args[0])) for node in nodes)

        return [
            fold
            for fold in self.graph.live_folds
            if fold.axis in self.matrix_axes and selects(fold) and not self.graph.is_in_order(fold)
        ]

    @cached_property
    def lanewise(self) -> set[State]:
        """States that each lane keeps for itself, so that lanes are joined once after the loop and not at each step."""
        found = set()
        for fold in (fold for fold in self.graph.live_folds if not self.graph.riders(fold)):
            for state in fold.states:
                others = (part for s in fold.states if s is not state for part in (s.term, s.carried))
                step = self.graph.steps[state.var]
                shared = not {state.var, state.old}.isdisjoint(walk(*others))
                if (
                    isinstance(step, Collapse)
                    and state.lanewise
                    and not shared
                    and not self._follows_product(step, fold)
                ):
                    found.add(state)
        return found

    def _follows_product(self, step: Expr, fold: Fold) -> bool:
        inner = (n for n in walk(step) if isinstance(n, Dot | Var) and fold.axis in n.free)
        return any(inner) and fold.axis in self.matrix_axes

    @cached_property
    def waiting(self) -> dict[Fold, list[Fold]]:
        """For a fold with several inner ones, those in order. All but the last hold products that eager rounds."""
        found = {}
        for fold in self.graph.live_folds:
            nodes = walk(*(self.graph.steps[state.var] for state in fold.states))
            inner = list(
                dict.fromkeys(self.graph.fold_of[n] for n in nodes if n in self.graph.fold_of and fold.axis in n.free)
            )
            states = [state for other in inner[:-1] for state in other.states]
            if states and all(
                s.operands == torch.bfloat16 and isinstance(self.graph.steps[s.var], Dot) for s in states
            ):
                found[fold] = inner
        return found

    @property
    def carries_scans(self) -> bool:
        """Whether each scan in a loop has one carry, and not one for every step of an inner loop."""
        looped = (scan for scan in self.graph.scans if scan.axis in self.nesting)
        return all(scan.free & self.nesting.keys() <= {scan.axis, *self.nesting[scan.axis]} for scan in looped)

    def ranks_of(self, axis: Axis) -> int:
        """The most ranks into which the tiles of `axis` are sorted."""
        sorts = (node for node in self.graph.nodes if isinstance(node, Best) and node.axis.size == axis.size)
        return max((power_of_two_above(self.bucket.largest(node.rank.size)) for node in sorts), default=1)

    def knob_of(self, axis: Axis) -> str:
        """Passes over the same data share a tile size."""

        def kind(a: Axis) -> tuple[Any, ...]:
            return a.size, self.graph.roles[a], a in self.matrix_axes, self.nesting.get(a)

        loops = self.graph.axes(Role.LOOP)
        return next(a for a in loops if kind(a) == kind(axis)).name if axis in loops else axis.name

    @cached_property
    def nesting(self) -> dict[Axis, frozenset[Axis]]:
        """For each loop, the loops around it."""
        around = {axis: frozenset[Axis]() for axis in self.graph.axes(Role.SWEEP)}
        for fold in sorted(self.graph.live_folds, key=lambda fold: int(fold.axis.name[1:])):
            loops = {axis for state in fold.states for axis in state.var.axes if axis in around}
            around[fold.axis] = frozenset(loops).union(*(around[axis] for axis in loops))
        return around

    @property
    def warmings(self) -> tuple[int, ...]:
        """The values besides 0 of the knob `warm`. Triton cannot pace its pulls, which pay only after a short merge."""
        return (1,) if self.split and self.dots else ()

    def smallest_matrix(self, axis: Axis) -> int:
        return SMALLEST_MATRIX

    def covering_tile(self, axis: Axis) -> int:
        least = self.smallest_matrix(axis) if axis in self.matrix_axes else 1 + (self.graph.roles[axis] != Role.TILED)
        return max(power_of_two_above(self.bucket.largest(axis.size)), least)

    def tile(self, axis: Axis, knobs: Mapping[str, Any]) -> Any:
        """The tile size under `knobs`, which hold numbers or arrays of them."""
        role = self.graph.roles.get(axis, Role.POINT)
        return (
            1 if role == Role.POINT else self.covering_tile(axis) if role == Role.WHOLE else knobs[self.knob_of(axis)]
        )

    def knobs(self, target: Target) -> dict[str, list[int]]:
        found = {self.knob_of(a): self._tile_sizes(a) for a in self.graph.axes(Role.TILED, Role.SWEEP, Role.LOOP)}
        in_loops = any(axis in self.nesting for dot in self.dots for axis in (*dot.free, dot.axis))
        found["warps"] = [2, 4, 8] if self.dots else [1, 2, 4, 8, 16, 32]
        found["stages"] = [2, 3, 4, 6] if in_loops else [1]
        if self.walked:
            found[WALK] = [n for n in (1, 4, 16, 64) if n <= max(self.bucket.typical(self.walked.size), 1)]
            found["stages"] = [2, 3, 4]
        if self.dots and target.has_tma:
            found["tma"] = [0, 1]
        if target.launches_early and self.backend == "triton":
            found["early"] = [1]
        if not self.dots:
            found["stream"] = [0, 1]
        found |= self.mask_knobs(found)
        if self.split:
            most = self.bucket.typical(self.split.axis.size) // SMALLEST_MATRIX
            found[SPLIT] = [n for n in sorted({*SPLITS, target.processors, 2 * target.processors}) if n <= max(most, 2)]
        return found

    def mask_knobs(self, tiles: Mapping[str, list[int]]) -> dict[str, list[int]]:
        wanted = {
            "peel": any(self.visibility[f].clear.bounded or self._may_overhang(f.axis, tiles) for f in self.peelable),
            "skip": bool(self.gapped) or self.tests_lanes,
            "longest_first": bool(self.uneven),
        }
        found = {knob: [0, 1] if knob == "skip" else [1, 0] for knob, matters in wanted.items() if matters}
        if any(not isinstance(axis.size, int) for axis in self.uneven):
            found["longest_first"] = [1]  # any other order is even only at some lengths
        return found

    def _may_overhang(self, axis: Axis, knobs: Mapping[str, list[int]]) -> bool:
        return not isinstance(axis.size, int) or axis.size % knobs[self.knob_of(axis)][-1] != 0

    def _tile_sizes(self, axis: Axis) -> list[int]:
        least, most = (1 if self.graph.roles[axis] == Role.TILED else 2), LARGEST_TILE
        if axis in self.matrix_axes:
            only_summed = all(axis not in dot.free for dot in self.dots)
            least, most = SMALLEST_MATRIX, LONGEST_PRODUCT if only_summed else LARGEST_MATRIX
            if any(dot.axis is axis and dot.args[0].dtype.itemsize == 1 for dot in self.dots):
                least = SHORTEST_FP8_TILE
        elif self.dots:
            least = most = min(64, self.covering_tile(axis))
        most = min(most, self.covering_tile(axis))
        if axis in self.nest.axes and self.graph.roles[axis] == Role.LOOP:
            least = 1
        elif self.graph.roles[axis] != Role.TILED:
            least = max(least, min(32, most // 2))
        if self.graph.roles[axis] == Role.LOOP:
            least = max(least, self.ranks_of(axis))
        return [1 << n for n in range(max(most, least).bit_length()) if 1 << n >= least]


@dataclass(frozen=True, eq=False)
class CudaFamily(Family):
    backend: ClassVar = "cuda"

    @cached_property
    def row(self) -> Axis:
        return next(axis for axis, role in self.graph.roles.items() if role != Role.POINT)

    @cached_property
    def lanewise(self) -> set[State]:
        return set()  # the generator itself puts off joining lanes

    def obstacle(self, target: Target) -> str | None:
        """Why the CUDA generator cannot serve this graph, if that shows before it has numbers."""
        if target.capability != (9, 0):
            return f"it serves sm_90a, not {target.name}"
        read = {arg for node in self.graph.nodes if not isinstance(node, Dot) for arg in node.args}
        read.update(store.value for store in self.graph.stores)
        types = {node.dtype for node in read if node.dtype.is_floating_point}
        if others := types - {torch.float32, torch.bfloat16, torch.float16}:
            return f"it does not handle {min(map(str, others))}"
        if any(self.graph.roles[self.row] != Role.TILED or self.row not in dot.args[0].free for dot in self.dots):
            return "the products do not all have the same rows"
        return None
