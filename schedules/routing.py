"""A product whose weights each row picks by an index, as a grouped product: rows that pick alike share tiles.

It is all algebra. The rows are counted and given places, each group is padded to whole tiles, and tiles that the
counts leave empty are skipped at run time. So the host never waits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from nautilus.ir import build
from nautilus.ir.algebra import Definition, Program, Step, Update, axes_of, fresh_name, names_in
from nautilus.ir.build import (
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
from nautilus.ir.sizes import exact_quotient, power_of_two_above, product
from nautilus.schedules.canonical import canonical
from nautilus.schedules.inlining import Inliner
from nautilus.schedules.ordered import is_elementwise
from nautilus.schedules.products import is_contraction
from nautilus.schedules.storage import live_steps, mutated_by

LEAST_SAVED = 1 << 23  # weights that need not be read again, which pays for the launches that sort the rows
SMALLEST_TILE, LARGEST_TILE = 16, 128


@dataclass(frozen=True)
class _Routes:
    """`place[row]` is tile·height + lane, `source[tile, lane]` its inverse, and `group[tile]` is `groups` if empty."""

    place: Tensor
    source: Tensor
    group: Tensor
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
        rows, each = map(self.bucket.volume, (pick.free, within))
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
        tiles, height = routes.source.shape
        tile, lane, *own = axes_of((tiles, height, *(axis.size for axis in columns)))
        depth, source = axes_of((tiles, height, node.axis.size))[-1], _index(routes.source, tile, lane)
        left = substitute(
            self.results(left), dict(zip((*rows, node.axis), (*unflatten(source, sizes), depth), strict=True))
        )
        # An earlier product over the same routes has left each row just where this one wants it.
        left = build.replace(left, {_index(routes.place, source): tile * height + lane})
        if left not in self.operands:
            self.operands[left] = self._define(step, "rows", (tile, lane, depth), left, node.operands or node.dtype)
        depth, group, chosen = fresh_axis(depth.size), _index(routes.group, tile), fresh_axis(routes.groups)
        left = build.widen(load(self.operands[left], (tile, lane, depth)))
        places: dict[Axis, Expr] = {node.axis: depth, chosen: apply("max", apply("min", group, routes.groups - 1), 0)}
        weight = substitute(build.replace(weight, {pick: chosen}), places | dict(zip(columns, own, strict=True)))
        total = where(group < routes.groups, reduce("sum", depth, left * weight, node.operands), 0)
        dtype = step.tensor.dtype if node.operands == step.tensor.dtype else node.dtype
        grouped = self._define(step, "grouped", (tile, lane, *own), total, dtype)
        self.grouped.add(grouped)
        place = _index(routes.place, flatten(rows, sizes))
        return build.widen(load(grouped, (place // height, place % height, *columns)))

    def _sorted(self, key: Expr, row: Axis, step: Definition) -> _Routes:
        assert isinstance(key.args[1], Const)
        groups, most = key.args[1].value, self.bucket.largest(row.size)
        height = min(
            max(power_of_two_above(3 * self.bucket.typical(row.size) // (2 * groups)), SMALLEST_TILE), LARGEST_TILE
        )
        tiles = min(most, (most + groups * (height - 1)) // height)
        group, until = axes_of((groups, row.size))
        each = fresh_axis(row.size)
        joins = cast(apply("eq", substitute(key, {row: each}), group), torch.int32)
        counts = self._define(step, "counts", (group, until), series("sum", each, until, joins), torch.int32)

        def tiles_before(limit: Expr) -> Expr:
            other = fresh_axis(groups)
            own = (_index(counts, other, const(row.size - 1)) + (height - 1)) // height
            return reduce("sum", other, cast(where(other < limit, own, 0), torch.int32))

        at = cast(tiles_before(key), torch.int64) * height + _index(counts, key, row) - 1
        place = self._define(step, "place", (row,), at, torch.int32)
        (tile,), other = axes_of([tiles]), fresh_axis(groups)
        passed = reduce("sum", other, cast(tiles_before(other + 1) <= cast(tile, torch.int32), torch.int32))
        owner = self._define(step, "group", (tile,), passed, torch.int32)
        source = self._define(step, "source", axes_of((tiles, height)), const(0), torch.int32)
        at = _index(place, row)
        self.steps.append(Update(source, (row,), (at // height, at % height), cast(row, torch.int32)))
        self.stored |= {counts, place, owner}
        return _Routes(place, source, owner, groups)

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
