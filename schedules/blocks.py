"""From a loop nest and the roles of its axes to a symbolic graph: which reductions share a loop, and which are dots."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from nautilus.ir.build import FALSE, TRUE, Rewriter, apply, cast, const, joined, substitute, where, widen
from nautilus.ir.expr import Axis, Expr, Fetch, Reduce, Series, in_order, is_const, is_map, walk
from nautilus.ir.graph import Fold, Graph, Role, State, earlier
from nautilus.ir.ops import REDUCERS, identity
from nautilus.ir.sizes import Bucket, Size, power_of_two_above
from nautilus.ir.tile import Best, Collapse, Dot, FloatProducts, Inside, Store, Var
from nautilus.schedules.assume import exponent_of, in_padding
from nautilus.schedules.fusion import fuse, position_of
from nautilus.schedules.nest import Nest, mapped_store
from nautilus.schedules.ordered import ordered_axes
from nautilus.schedules.products import (
    in_fp8,
    is_contraction,
    is_weight,
    matrix_operands,
    multiplies_bytes,
    products_in,
    sides,
    source_of_leading,
    sums_weights,
)

WIDEST_OPERAND, SHORTEST_FP8, LONGEST_INT8 = 256, 512, 2**17 - 1


@dataclass(frozen=True)
class Layout:
    """The roles of a nest's axes, the row axis first. Reductions of a size in `looped` are loops; others are whole.

    If `swapped`, the row axis is the tensor cores' narrow side. If `lagging`, references may lag behind their maxima.
    An axis of the nest whose role is LOOP is the loop of the reductions across it, and its stores ride along.
    """

    roles: Mapping[Axis, Role]
    looped: frozenset[Size]
    swapped: bool = False
    lagging: bool = False
    truncating: bool = False  # whether the tensor cores get a float32 whole, and drop its last bits themselves
    fp8: bool = False  # whether operands that are stored in fp8 are multiplied in it

    @property
    def riding(self) -> Axis | None:
        return next((axis for axis, role in self.roles.items() if role == Role.LOOP), None)


@dataclass
class _Pass:
    axis: Axis
    within: frozenset[Axis]
    phase: int
    members: list[Reduce] = field(default_factory=list)


class _Builder:
    def __init__(self, layout: Layout, bucket: Bucket, products: FloatProducts, rounds_weights: bool) -> None:
        self.layout, self.bucket, self.products, self.rounds_weights = layout, bucket, products, rounds_weights
        self.roles = dict(layout.roles)
        self.folds: list[Fold] = []
        self.steps: dict[Var, Expr] = {}
        self.finished: dict[Reduce, Expr] = {}
        self.running: set[Reduce] = set()  # the members of the loops that are being built
        self.opened: dict[Reduce, list[tuple[Axis, Expr]]] = {}
        self.loaded: set[Expr] = set()
        self.lowest: dict[tuple[Expr, Axis], Expr] = {}  # the tiles whose maximum is taken, with −∞ as padding
        self.tiles = Rewriter(self._reduction, self._tiled)

    def order(self) -> list[Axis]:
        axes = [axis for axis, role in self.roles.items() if role != Role.POINT]
        return axes[1:] + axes[:1] if self.layout.swapped else axes

    def inside(self, expr: Expr) -> Expr:
        padded = (Inside(axis) for axis in in_order(expr.free) if self.roles[axis] != Role.POINT)
        return joined("and", padded, TRUE)

    def plan_loops(self, roots: list[Expr]) -> None:
        """Give a loop to each reduction that can start once the axes of `roots` are set. Repairs let it join others."""
        passes: list[_Pass] = []
        self.loaded.update(*map(_fetches, roots))
        pass_of: dict[Reduce, _Pass] = {}
        for member in self._looped(roots):
            needs = self._looped([member.body])
            needed = [pass_of[other] for other in needs]
            within = self._loops_around(member)
            alike = [p for p in passes if p.axis.size == member.axis.size and p.within == within]
            phase = max((p.phase for p in needed), default=0)
            home = next((p for p in alike if p.phase == phase), None)
            latest = [p for p in needed if p.phase == phase]
            # No repair sees a result that runs along the axis of a whole reduction in the body.
            unseen = any(pass_of[other].phase == phase for other in set(needs).difference(walk(member.body)))
            at_home = not unseen and all(p is home for p in latest)
            if latest and not (home and at_home and fuse([*home.members, member], home.axis)):
                phase += 1
                home = next((p for p in alike if p.phase == phase), None)
            if home is None:
                axis = None if passes or self.folds else self.layout.riding
                home = _Pass(axis or self._new_axis("j", member.axis.size, Role.LOOP), within, phase)
                passes.append(home)
            home.members.append(member)
            pass_of[member] = home
        folds = [fold for p in passes if (fold := fuse(p.members, p.axis, self.layout.lagging))]
        for fold in folds:
            self.finished.update(fold.results)
        for fold in folds:
            self.folds.append(fold)
            self.running.update(fold.results)
            self.plan_loops([state.term for state in fold.states])
            for state in fold.states:
                self.steps[state.var] = self._collapsed(state.reducer, fold.axis, state.term, state.operands)
            self.running.difference_update(fold.results)

    def _loops_around(self, node: Expr) -> frozenset[Axis]:
        return frozenset(axis for axis in node.free if self.roles[axis] in (Role.LOOP, Role.SWEEP))

    def _is_loop(self, node: Reduce) -> bool:
        if riding := self.layout.riding:
            return node.axis.size == riding.size and riding not in node.free
        inner_twin = any(axis.size == node.axis.size for axis in self._loops_around(node))
        narrow = self.bucket.largest(node.axis.size) <= WIDEST_OPERAND
        return node.axis.size in self.layout.looped and not (inner_twin and narrow)

    def _looped(self, roots: list[Expr]) -> list[Reduce]:
        """The unplanned loop reductions over known axes, in dependency order, looking through whole reductions."""
        found: dict[Reduce, None] = {}
        for node in walk(*roots, enter=lambda node: node not in self.finished):
            if isinstance(node, Reduce) and node not in self.finished and node.free <= self.roles.keys():
                found |= dict.fromkeys(
                    [node] if self._is_loop(node) else self._looped([b for _, b in self._open(node)])
                )
        return list(found)

    def _new_axis(self, letter: str, size: Size, role: Role) -> Axis:
        axis = Axis(f"{letter}{sum(a.name[0] == letter for a in self.roles)}", size)
        self.roles[axis] = role
        return axis

    def _open(self, node: Reduce) -> list[tuple[Axis, Expr]]:
        """The body of a whole reduction over axes of the block. Reductions share axes, and so share tiles."""
        if node not in self.opened:
            self.opened[node] = []
            start: Size = 0
            # A row that the block holds anyway is better used whole than loaded again in pieces.
            held = any(a.size == node.axis.size and role == Role.WHOLE for a, role in self.layout.roles.items())
            for size in [node.axis.size] if held and frozenset() in sides(node.body, node.axis) else _pieces(node):
                axis = self._whole_axis(node, size, start)
                body = substitute(node.body, {node.axis: axis + start})
                self.opened[node].append((axis, body))
                self.loaded.update(_fetches(body))
                start += size
        return self.opened[node]

    def _whole_axis(self, node: Reduce, size: Size, start: Size) -> Axis:
        """The axis of that size along which most of the body is loaded already. An output's serves only if some is."""
        alike = [a for a, role in self.roles.items() if role == Role.WHOLE and a.size == size and a not in node.free]
        bodies = {axis: substitute(node.body, {node.axis: axis + start}) for axis in alike}
        # Along some of them, the body would ask for the result of the very loop that it stands in.
        alike = [axis for axis in alike if self.running.isdisjoint(walk(bodies[axis]))]
        shared = {axis: sum(axis in fetch.free for fetch in _fetches(bodies[axis]) & self.loaded) for axis in alike}
        fitting = (axis for axis in alike if shared[axis] or axis not in self.layout.roles or self.layout.riding)
        return max(fitting, key=shared.__getitem__, default=None) or self._new_axis("k", size, Role.WHOLE)

    def _reduction(self, node: Expr) -> Expr | None:
        if is_map(node, "div") and (ratio := self._cancelled(*node.args)):
            return self.tiles(ratio)
        if isinstance(node, Series):
            return self._best(node)
        if not isinstance(node, Reduce):
            return None
        if node in self.finished:
            return self.tiles(self.finished[node])
        reducer, pieces = REDUCERS[node.op], self._open(node)
        if reducer.position:
            ((axis, body),) = pieces
            best = self._collapsed(reducer.combine, axis, body, None)
            return cast(self._collapse("min", axis, position_of(best, self.tiles(body), axis)), torch.int64)
        if node.operands and sums_weights(node):
            pieces = [(axis, widen(cast(body, node.operands))) for axis, body in pieces]
        total, *more = (self._collapsed(node.op, axis, body, node.operands) for axis, body in pieces)
        for part in more:
            total = accumulated(node.op, total, part)
        return total

    def _best(self, node: Series) -> Expr:
        """The first ranks of a sort. In a loop they are a state, into which each tile's best are merged."""
        rank, least, looped = node.at, identity("max", node.dtype), node.axis.size in self.layout.looped
        assert isinstance(rank, Axis)
        axis = self._new_axis("j" if looped else "k", node.axis.size, Role.LOOP if looped else Role.WHOLE)
        keys = substitute(node.terms[0], {node.axis: axis})
        var = Var(f"{axis.name}.best", node.dtype, node.free)
        self.folds += [Fold(axis, (State(var, "max", keys, earlier(var), lanewise=False),), {})] * looped
        self.plan_loops([keys])
        self.steps[var] = Best(where(Inside(axis), self.tiles(keys), least), const(least, node.dtype), axis, rank)
        return var if looped else self.steps.pop(var)

    def _cancelled(self, above: Expr, below: Expr) -> Expr | None:
        """A ratio of two sums needs no power of two that finishes both. Where that is infinite, both sums are 0."""
        top, bottom = (self.finished.get(side) if isinstance(side, Reduce) else None for side in (above, below))
        if not (top and bottom and is_map(top, "mul") and is_map(bottom, "mul")):
            return None
        return top.args[1] / bottom.args[1] if top.args[0] is bottom.args[0] and is_map(top.args[0], "exp2") else None

    def _tiled(self, node: Expr) -> Expr:
        if is_map(node, "add") and all(isinstance(arg, Dot) and arg.free == node.free for arg in node.args):
            return accumulated("sum", *node.args)
        return node.with_args((node.offset, node.mask & self.inside(node))) if isinstance(node, Fetch) else node

    def _collapsed(self, reducer: str, axis: Axis, body: Expr, operands: torch.dtype | None) -> Expr:
        if reducer == "sum" and len(terms := products_in(body)) > 1:
            types = torch.bfloat16, torch.bfloat16, None
            parts = [self._collapsed(reducer, axis, *pair) for pair in zip(terms, types, strict=True)]
            if all(isinstance(part, Dot) for part in parts):
                return functools.reduce(functools.partial(accumulated, reducer), parts)
        saturates = multiplies_bytes(body) and self.bucket.largest(axis.size) > LONGEST_INT8  # where eager wraps
        pair = reducer == "sum" and not saturates and matrix_operands(body, axis, self.order(), operands, self._size_of)
        if not pair:
            if operands and self.rounds_weights and is_map(body, "mul"):  # as the sum of the weights alone does
                body = body.with_args(tuple(widen(cast(x, operands)) if is_weight(x) else x for x in body.args))
            return self._collapse(reducer, axis, self.tiles(body))
        # A sum of fp8 products has 14 bits, which is enough where eager rounds it to 8.
        if self.layout.fp8 and operands == torch.bfloat16 and self._size_of(axis) >= SHORTEST_FP8:
            pair = in_fp8(*pair)
        products = self.products if pair[0].dtype == torch.float32 else "ieee"
        first, second = map(source_of_leading, pair)
        if first and second:
            products, pair = "leading", (first, second) if self.layout.truncating else pair
        left, right = (self._padded(self.tiles(side), axis, 0) for side in pair)
        return Dot(left, right, const(0, body.dtype), axis, products)

    def _collapse(self, reducer: str, axis: Axis, tile: Expr) -> Expr:
        padded = self._padded(tile, axis, identity(REDUCERS[reducer].combine, tile.dtype))
        if reducer == "max":
            self.lowest[tile, axis] = padded
        return Collapse(reducer, axis, padded)

    def _padded(self, tile: Expr, axis: Axis, neutral: bool | int | float) -> Expr:
        """Powers of what was padded for its maximum need no mask of their own."""
        bases = (base for node in walk(tile) if (base := exponent_of(node, axis)))
        sunk = Rewriter({base: self.lowest[base, axis] for base in bases if (base, axis) in self.lowest}.get)(tile)
        fitting = (t for t in (tile, sunk) if is_const(in_padding(t, {Inside(axis): FALSE}, axis), neutral))
        masked = is_map(tile, "where") and is_const(tile.args[2], neutral)
        shown, value = tile.args[:2] if masked else (TRUE, tile)
        return next(fitting, None) or where(shown & Inside(axis), value, neutral)

    def _size_of(self, axis: Axis) -> int:
        return self.bucket.typical(axis.size)


def _fetches(expr: Expr) -> set[Expr]:
    return {node for node in walk(expr) if isinstance(node, Fetch)}


def _pieces(node: Reduce) -> list[Size]:
    """A product over 80 or 576 is two products over powers of two, with less padding than one.

    Not so if its terms are reduced from others: summed again in another layout, a score could pass its own maximum.
    """
    size = node.axis.size
    nested = any(isinstance(inner, Reduce) and node.axis in inner.free for inner in walk(node.body))
    if isinstance(size, int) and is_contraction(node) and not nested and node.axis not in ordered_axes(node.body):
        half = power_of_two_above(size) // 2
        if half >= 32 and size - half <= half // 2:
            return [half, size - half]
    return [size]


def accumulated(reducer: str, total: Expr, part: Expr) -> Expr:
    """`total` combined with `part`, inside the tensor cores if that is a product."""
    if isinstance(part, Best):
        return part.with_args((part.args[0], total))
    if isinstance(part, Dot) and is_const(part.args[2], 0) and total.free <= part.free:
        return part.with_args((*part.args[:2], total))
    return apply(REDUCERS[reducer].combine, total, part)


def build_graph(nest: Nest, layout: Layout, bucket: Bucket, products: FloatProducts) -> Graph:
    builder = _Builder(layout, bucket, products, any(map(sums_weights, nest.reductions)))
    builder.plan_loops([part for store in nest.stores for part in (store.offset, store.value, store.mask)])
    stores: list[Store] = []
    for store in nest.stores:
        mask = store.mask & builder.inside(store.offset)
        stores.append(mapped_store(replace(store, mask=mask), builder.tiles))
    points = {axis: role for axis, role in builder.roles.items() if role == Role.POINT}
    roles = points | {axis: builder.roles[axis] for axis in builder.order()}
    return Graph(roles, tuple(builder.folds), builder.steps, tuple(stores))
