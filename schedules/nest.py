"""A stage as one loop nest over flat memory, with its axes split, merged and unrolled to suit the accesses."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

import torch

from nautilus.ir.affine import linear
from nautilus.ir.algebra import Definition, Program, Update
from nautilus.ir.build import Rewriter, address, cast, const, fetch, fresh_axis, joined, reduce, substitute
from nautilus.ir.expr import Axis, Const, Expr, Fetch, Load, Map, Reduce, in_order, is_map, walk
from nautilus.ir.ops import REDUCERS
from nautilus.ir.sizes import Bucket, Size, exact_quotient, normal
from nautilus.ir.strides import WIDEST_STRIDE
from nautilus.ir.tile import Store
from nautilus.schedules.ordered import in_place, mirrored_axis, ordered_axes
from nautilus.schedules.products import is_contraction, is_weighted_mean

MOST_UNROLLED = 8  # the values packed in one word
SHORTEST_REDUCTION = 5  # shorter ones are written out
FEW_ROWS = 32


@dataclass(frozen=True)
class Nest:
    """`stores` at every point of `axes`. A store whose offset lacks an axis happens once along it."""

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]

    @cached_property
    def nodes(self) -> list[Expr]:
        return list(walk(*(part for store in self.stores for part in (store.offset, store.value, store.mask))))

    @cached_property
    def reductions(self) -> list[Reduce]:
        return [node for node in self.nodes if isinstance(node, Reduce)]

    @cached_property
    def fetches(self) -> list[Fetch]:
        return [node for node in self.nodes if isinstance(node, Fetch)]

    @cached_property
    def ordered(self) -> set[Expr]:
        """The axes along which a scan or a sort runs."""
        return ordered_axes(*(store.value for store in self.stores))

    @property
    def unordered(self) -> list[Axis]:
        return [axis for axis in self.axes if axis not in self.ordered]

    def mapped(self, change: Rewriter) -> "Nest":
        return Nest(self.axes, tuple(mapped_store(store, change) for store in self.stores))

    def substituted(self, values: Mapping[Axis, Expr], *new_axes: Axis) -> "Nest":
        """The nest with `new_axes` where the first of the axes in `values` stood."""
        first = next(iter(values))
        axes = tuple(a for axis in self.axes for a in (new_axes if axis is first else () if axis in values else [axis]))
        return Nest(axes, self.mapped(Rewriter(lambda expr: substitute(expr, values))).stores)


def mapped_store(store: Store, change: Rewriter) -> Store:
    return Store(store.tensor, change(store.offset), change(store.value), change(store.mask), store.scatter)


def nest_of(stage: Program) -> Nest:
    stores, axes = [], set[Axis]()
    for step in stage.steps:
        assert isinstance(step, Definition | Update)
        offset, mask = address(step.tensor, step.index if isinstance(step, Update) else step.axes)
        mask = mask & step.mask if isinstance(step, Update) else mask
        stores.append(Store(step.tensor, offset, cast(step.body, step.tensor.dtype), mask, isinstance(step, Update)))
        axes.update(step.axes)
    nest = _with_true_means(Nest(tuple(in_order(axes)), tuple(stores)))
    if single := {axis: const(0) for axis in nest.axes if axis.size == 1}:
        nest = nest.substituted(single)
    for at in nest.ordered:
        if axis := mirrored_axis(at):  # the block then goes along it from the end
            nest = nest.substituted({axis: at}, axis)
    nest = (
        nest.mapped(Rewriter(after=in_place))
        .mapped(Rewriter(after=_flattened))
        .mapped(Rewriter(after=_unrolled_reduction))
    )
    while changed := next(_splits(nest), None):
        nest = changed
    nest = next(_halves(nest), nest)
    while changed := next(_merges(nest, stage.bucket), None):
        nest = changed
    return _renumbered(nest)


def _with_true_means(nest: Nest) -> Nest:
    """A weighted mean that is kept in float32 is divided by the sum of its weights as the product rounds them.

    Otherwise their rounding would show in it, times whatever its values have in common.
    """
    means: dict[Expr, Expr] = {}
    for node in walk(*(store.value for store in nest.stores if store.tensor.dtype == torch.float32)):
        above, below = node.args if is_weighted_mean(node) else (node, node)
        if isinstance(above, Reduce) and isinstance(below, Reduce) and above is not below and above.operands:
            means[node] = above / reduce("sum", below.axis, below.body, above.operands)
    return nest.mapped(Rewriter(means.get)) if means else nest


def _flattened(node: Expr) -> Expr:
    return fetch(node.tensor, *address(node.tensor, node.args)) if isinstance(node, Load) else node


def _divisions(nodes: list[Expr], axis: Axis) -> Iterator[tuple[Size, Size]]:
    """(quotient, divisor) for each way in which the nodes divide `axis` evenly."""
    for node in nodes:
        if _divides(node, axis) and isinstance(divisor := node.args[1], Const):
            quotient = exact_quotient(axis.size, divisor.value)
            if quotient not in (None, 1) and divisor.value != 1:
                yield quotient, divisor.value


def _divides(node: Expr, axis: Axis) -> bool:
    return is_map(node, "floordiv", "mod") and node.dtype == axis.dtype and linear(node.args[0]).terms.get(axis) == 1


def _selects_by(nodes: list[Expr], axis: Axis, period: Size) -> bool:
    """Whether `axis % period` picks an operation, as when values are unpacked, and so is best made a constant."""
    if not isinstance(period, int) or period > MOST_UNROLLED:
        return False
    phase = axis % period
    choices = (n.args[-1 if n.op == "shr" else 0] for n in nodes if isinstance(n, Map) and n.op in ("where", "shr"))
    return any(choice.free == {axis} and phase in walk(choice) for choice in choices)


def is_unrolled(length: Size) -> bool:
    return isinstance(length, int) and length < SHORTEST_REDUCTION


def _unrolled_reduction(node: Expr) -> Expr:
    if not isinstance(node, Reduce) or REDUCERS[node.op].position or node.axis in ordered_axes(node.body):
        return node
    combine = REDUCERS[node.op].combine
    if is_unrolled(node.axis.size):
        return joined(combine, (substitute(node.body, {node.axis: const(n)}) for n in range(node.axis.size)), node)
    nodes = list(walk(node.body, enter=lambda inner: node.axis in inner.free))
    for count, period in _divisions(nodes, node.axis):
        if _selects_by(nodes, node.axis, period):
            word = fresh_axis(count)
            bodies = (substitute(node.body, {node.axis: word * period + phase}) for phase in range(period))
            return joined(combine, (reduce(node.op, word, body, node.operands) for body in bodies), node)
    return node


def _interleaves(nest: Nest, axis: Axis) -> bool:
    """Whether a few results, such as three colours, are reduced from values that take turns in memory."""
    if not (isinstance(axis.size, int) and 1 < axis.size <= WIDEST_STRIDE):
        return False
    loads = ((r.axis, linear(n.offset).terms) for r in nest.reductions for n in walk(r) if isinstance(n, Fetch))
    in_turns = any(strides.get(axis) == 1 and strides.get(along) == axis.size for along, strides in loads)
    return in_turns and all(axis in store.offset.free and not store.scatter for store in nest.stores)


def _is_table(node: Expr) -> bool:
    return isinstance(node, Fetch) and node.dtype == torch.bool and len(node.free) > 1


def _splits(nest: Nest) -> Iterator[Nest]:
    # A table of blocks is read once for a tile anyway, and bounds go by the whole index.
    parts = (part for store in nest.stores for part in (store.offset, store.value, store.mask))
    dividing = list(walk(*parts, enter=lambda node: not _is_table(node)))
    for axis in nest.unordered:
        if _interleaves(nest, axis):
            phases = [nest.substituted({axis: const(phase)}) for phase in range(axis.size)]
            yield Nest(phases[0].axes, tuple(store for phase in phases for store in phase.stores))
        for count, period in _divisions(dividing, axis):
            outer, inner = fresh_axis(count), fresh_axis(period)
            if not _selects_by(nest.nodes, axis, period):
                yield nest.substituted({axis: outer * period + inner}, outer, inner)
            elif all(axis in store.offset.free for store in nest.stores):
                phases = [nest.substituted({axis: outer * period + phase}, outer) for phase in range(period)]
                yield Nest(phases[0].axes, tuple(store for phase in phases for store in phase.stores))


def _halves(nest: Nest) -> Iterator[Nest]:
    """Where each half of an axis needs the reductions of the other, as in a rotation, one point computes both."""
    for axis in nest.unordered:
        half = exact_quotient(axis.size, 2)
        selects = half not in (None, 1) and any(is_map(n, "where") and n.args[0] is (axis < half) for n in nest.nodes)
        if selects and half and all(axis in store.offset.free for store in nest.stores):
            inner = fresh_axis(half)
            low, high = (nest.substituted({axis: inner + start}, inner) for start in (0, half))
            if any(inner in node.free for node in set(low.reductions) & set(high.reductions)):
                yield Nest(low.axes, low.stores + high.stores)


def _merges(nest: Nest, bucket: Bucket) -> Iterator[Nest]:
    """Two axes that the same accesses use become one, if that needs no division or fills the rows of a product."""
    accesses = [*(fetch.offset for fetch in nest.fetches), *(store.offset for store in nest.stores)]
    strides = linear(nest.stores[0].offset).terms
    operands = [node for r in nest.reductions if is_contraction(r) for node in walk(r) if isinstance(node, Fetch)]
    for outer, inner in permutations(nest.unordered, 2):
        if any((outer in offset.free) != (inner in offset.free) for offset in accesses):
            continue
        adjacent = outer in strides and strides[outer] == normal(strides.get(inner, 0) * inner.size)
        few_rows = all(bucket.typical(axis.size) < FEW_ROWS for axis in (outer, inner))
        few_rows = few_rows and any(inner not in operand.free for operand in operands)
        if adjacent or few_rows:
            both = fresh_axis(outer.size * inner.size)
            merged = nest.substituted({outer: both // inner.size, inner: both % inner.size}, both)
            if few_rows or not any(_divides(node, both) for node in merged.nodes):
                yield merged


def _renumbered(nest: Nest) -> Nest:
    names = {axis: Axis(f"i{n}", axis.size) for n, axis in enumerate(nest.axes)}
    return Nest(tuple(names.values()), nest.mapped(Rewriter(lambda expr: substitute(expr, names))).stores)
