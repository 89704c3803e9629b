"""A product whose weights each row picks by an index, as a grouped product: rows that pick alike share tiles.

It is all algebra. The rows are counted and given places, each group is padded to whole tiles, and tiles that the
counts leave empty are skipped at run time. So the host never waits. Where groups are small on average but a few may
take most of the rows, there are tiles of two heights, and each group's count decides which it gets.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from nautilus.ir import build
from nautilus.ir.algebra import Definition, Program, Step, Update, axes_of, fresh_name, names_in
from nautilus.ir.build import (
    TRUE,
    apply,
    cast,
    const,
    factors,
    flatten,
    fresh_axis,
    joined,
    load,
    reduce,
    series,
    substitute,
    unflatten,
    where,
)
from nautilus.ir.expr import Axis, Const, Expr, Load, Reduce, Tensor, in_order, is_map, walk
from nautilus.ir.sizes import ceil_div, exact_quotient, power_of_two_above, product
from nautilus.schedules.canonical import canonical
from nautilus.schedules.inlining import Inliner
from nautilus.schedules.ordered import is_elementwise
from nautilus.schedules.products import is_contraction
from nautilus.schedules.storage import live_steps, mutated_by

LEAST_SAVED = 1 << 23  # weights that need not be read again, which pays for the launches that sort the rows
SMALLEST_TILE, LARGEST_TILE = 16, 128
FEWEST_TALL_TILES = 16  # that the rows could fill: fewer cannot repay launches of their own
CROWDED = LARGEST_TILE // 2  # a group of more rows gets the tall tiles, which are then at least half full


@dataclass(frozen=True)
class _Tier:
    """Tiles of one height, for the groups with `fewest` to `most` rows. Their places begin at `first`."""

    height: int
    tiles: int
    first: int = 0
    fewest: int = 0
    most: int | None = None

    @property
    def end(self) -> int:
        return self.first + self.tiles * self.height

    def takes(self, count: Expr) -> Expr:
        return (count >= self.fewest if self.fewest else TRUE) & (count <= self.most if self.most else TRUE)


def _tiers(typical: int, rows: int, groups: int) -> list[_Tier]:
    """With room for any routing of as many as `rows`."""

    def room(height: int, used: int) -> int:
        return min(rows, (rows + used * (height - 1)) // height)

    height = min(max(power_of_two_above(3 * typical // (2 * groups)), SMALLEST_TILE), LARGEST_TILE)
    if height == LARGEST_TILE or typical < FEWEST_TALL_TILES * LARGEST_TILE:
        return [_Tier(height, room(height, groups))]
    short = _Tier(height, min(room(height, groups), groups * ceil_div(CROWDED, height)), most=CROWDED)
    return [short, _Tier(LARGEST_TILE, room(LARGEST_TILE, min(groups, rows // (CROWDED + 1))), short.end, CROWDED + 1)]


@dataclass(frozen=True)
class _Routes:
    """`place[row]` is first + tile·height + lane, and `source` its inverse. An empty tile's owner is `groups`."""

    place: Tensor
    source: Tensor
    owners: dict[_Tier, Tensor]
    groups: int


def _index(tensor: Tensor, *at: Expr) -> Expr:
    return cast(load(tensor, at), torch.int64)


def _choices(body: Expr) -> list[Expr]:
    """The indices that are data, and whose range is known."""
    picks = (node for node in walk(body) if is_map(node, "checked") and node.free)
    return [pick for pick in picks if isinstance(pick.args[1], Const) and isinstance(pick.args[1].value, int)]


class _Router:
    def __init__(self, program: Program) -> None:
        self.bucket = program.bucket
        self.names = names_in(program.inputs, program.steps)
        self.steps: list[Step] = []
        self.stored: set[Tensor] = set()
        self.routes: dict[Expr, _Routes] = {}
        self.grouped: set[Tensor] = set()
        self.operands: dict[Expr, Tensor] = {}
        self.weights = Inliner()  # definitions that pick more than the table holds, and what is made of them
        self.results = Inliner()  # grouped products in the rows' own order, and what is made of them

    def add(self, step: Step) -> None:
        if mutated_by(step):
            self.routes, self.operands, self.weights, self.results = {}, {}, Inliner(), Inliner()
        if isinstance(step, Definition):
            picks = not self.weights.bodies.keys().isdisjoint(step.reads)
            if is_elementwise(step.body):
                if picks or any(self._repays(pick, step.body.free - pick.free) for pick in _choices(step.body)):
                    self.weights.bodies[step.tensor] = replace(step, body=self.weights(step.body))
                elif not self.results.bodies.keys().isdisjoint(step.reads):
                    self.results.bodies[step.tensor] = replace(step, body=self.results(step.body))
            elif picks:
                step = self._rerouted(step)
        self.steps.append(step)

    def _repays(self, pick: Expr, within: frozenset[Axis]) -> bool:
        assert isinstance(pick.args[1], Const)
        rows, each = (self.bucket.typical(product(axis.size for axis in axes)) for axes in (pick.free, within))
        groups = max(pick.args[1].value, 1)
        picked = groups * (1 - (1 - 1 / groups) ** rows)
        return len(within) > 1 and bool((rows - picked) * each >= LEAST_SAVED)

    def _rerouted(self, step: Definition) -> Definition:
        body = self.weights(step.body)
        products = (node for node in walk(body) if isinstance(node, Reduce) and node.free <= set(step.axes))
        found: dict[Expr, Expr] = {n: new for n in products if is_contraction(n) and (new := self._product(n, step))}
        if not found:
            return step
        step = replace(step, body=build.replace(body, found))
        if is_elementwise(step.body):
            self.results.bodies[step.tensor] = step
        return step

    def _product(self, node: Reduce, step: Definition) -> Expr | None:
        if len(picks := _choices(node.body)) != 1:
            return None
        (pick,) = picks
        for part in walk(pick):  # a reshape has joined an axis of the index to another
            axis, width = part.args if is_map(part, "floordiv", "mod") else (None, None)
            if isinstance(axis, Axis) and isinstance(width, Const) and (many := exact_quotient(axis.size, width.value)):
                return self._over_two_axes(node, step, axis, fresh_axis(many), fresh_axis(width.value), part)
        right = [part for part in factors(node.body) if pick in walk(part)]
        left = [part for part in factors(node.body) if part not in right]
        columns = in_order(node.free - pick.free)
        weight = joined("mul", right, node.body)
        is_weight = pick.free.isdisjoint(build.replace(weight, {pick: const(0)}).free) and node.axis not in pick.free
        if not left or not is_weight or any(axis in part.free for part in left for axis in columns):
            return None
        return self._grouped(node, step, pick, joined("mul", left, node.body), weight, columns)

    def _over_two_axes(
        self, node: Reduce, step: Definition, axis: Axis, high: Axis, low: Axis, part: Expr
    ) -> Expr | None:
        body = substitute(node.body, {axis: high * low.size + low})
        picking, other = (high, low) if is_map(part, "floordiv") else (low, high)
        inner = reduce("sum", other if axis is node.axis else node.axis, body, node.operands)
        if not isinstance(inner, Reduce) or (routed := self._product(inner, step)) is None:
            return None
        if axis is node.axis:
            return reduce("sum", picking, routed)
        return substitute(routed, {high: axis // low.size, low: axis % low.size})

    def _grouped(
        self, node: Reduce, step: Definition, pick: Expr, left: Expr, weight: Expr, columns: Sequence[Axis]
    ) -> Expr:
        _, rows = canonical(pick)
        sizes = [axis.size for axis in rows]
        (row,) = axes_of([product(sizes)])
        key = substitute(pick, dict(zip(rows, unflatten(row, sizes), strict=True)))
        routes = self.routes.get(key) or self.routes.setdefault(key, self._sorted(key, row, step))
        place, found = _index(routes.place, flatten(rows, sizes)), []
        for tier, owner in routes.owners.items():
            tile, lane, *own = axes_of((tier.tiles, tier.height, *(axis.size for axis in columns)))
            depth = axes_of((tier.tiles, tier.height, node.axis.size))[-1]
            here = tile * tier.height + lane + tier.first
            source = _index(routes.source, here)
            moved = dict(zip((*rows, node.axis), (*unflatten(source, sizes), depth), strict=True))
            # An earlier product over the same routes has left each row just where this one wants it.
            operand = build.replace(substitute(self.results(left), moved), {_index(routes.place, source): here})
            if operand not in self.operands:
                dtype = node.operands or node.dtype
                self.operands[operand] = self._define(step, "rows", (tile, lane, depth), operand, dtype)
            depth, group, chosen = fresh_axis(depth.size), _index(owner, tile), fresh_axis(routes.groups)
            operand = build.widen(load(self.operands[operand], (tile, lane, depth)))
            places = {node.axis: depth, chosen: apply("max", apply("min", group, routes.groups - 1), 0)}
            picked = substitute(build.replace(weight, {pick: chosen}), places | dict(zip(columns, own, strict=True)))
            total = where(group < routes.groups, reduce("sum", depth, operand * picked, node.operands), 0)
            dtype = step.tensor.dtype if node.operands == step.tensor.dtype else node.dtype
            grouped = self._define(step, "grouped", (tile, lane, *own), total, dtype)
            self.grouped.add(grouped)
            at = place
            if len(routes.owners) > 1:  # both sides of a choice are loaded
                at = apply("min", apply("max", place, tier.first), tier.end - 1) - tier.first
            found.append(build.widen(load(grouped, (at // tier.height, at % tier.height, *columns))))
        return where(place < next(iter(routes.owners)).end, found[0], found[-1]) if len(found) > 1 else found[0]

    def _sorted(self, key: Expr, row: Axis, step: Definition) -> _Routes:
        assert isinstance(key.args[1], Const)
        groups = key.args[1].value
        tiers = _tiers(self.bucket.typical(row.size), self.bucket.largest(row.size), groups)
        group, until = axes_of((groups, row.size))
        each = fresh_axis(row.size)
        joins = cast(apply("eq", substitute(key, {row: each}), group), torch.int32)
        counts = self._define(step, "counts", (group, until), series("sum", each, until, joins), torch.int32)

        def count(of: Expr) -> Expr:
            return _index(counts, of, const(row.size - 1))

        def tiles_before(tier: _Tier, limit: Expr) -> Expr:
            other = fresh_axis(groups)
            own = (count(other) + (tier.height - 1)) // tier.height
            return reduce("sum", other, cast(where((other < limit) & tier.takes(count(other)), own, 0), torch.int32))

        starts = [cast(tiles_before(tier, key), torch.int64) * tier.height + tier.first for tier in tiers]
        at = where(tiers[0].takes(count(key)), starts[0], starts[-1]) + _index(counts, key, row) - 1
        place, owners = self._define(step, "place", (row,), at, torch.int32), {}
        for tier in tiers:
            (tile,), other = axes_of([tier.tiles]), fresh_axis(groups)
            passed = reduce("sum", other, cast(tiles_before(tier, other + 1) <= cast(tile, torch.int32), torch.int32))
            owners[tier] = self._define(step, "group", (tile,), passed, torch.int32)
        source = self._define(step, "source", axes_of([tiers[-1].end]), const(0), torch.int32)
        self.steps.append(Update(source, (row,), (_index(place, row),), cast(row, torch.int32)))
        self.stored |= {counts, place, *owners.values()}
        return _Routes(place, source, owners, groups)

    def _define(self, step: Definition, role: str, axes: Sequence[Axis], body: Expr, dtype: torch.dtype) -> Tensor:
        name = fresh_name(f"{step.tensor.name}_{role}", self.names)
        tensor = Tensor.dense(name, (axis.size for axis in axes), dtype)
        body = body if dtype.is_floating_point else cast(body, dtype)
        self.steps.append(Definition(tensor, body, step.origin))
        return tensor


def routed(program: Program) -> tuple[Program, set[Tensor]]:
    """The program with its picked products grouped, and the tensors that must then be stored."""
    router = _Router(program)
    for step in program.steps:
        router.add(step)
    if not router.grouped:
        return program, set()
    program = replace(program, steps=tuple(router.steps))
    steps = (step for step in live_steps(program) if isinstance(step, Definition))
    loads = (node for node in walk(*(step.body for step in steps)) if isinstance(node, Load))
    gathered = {node.tensor for node in loads if node.tensor in router.grouped and not isinstance(node.args[0], Axis)}
    return program, router.stored | gathered
