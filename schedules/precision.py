"""A large float32 product on the tensor cores, in parts: a·b = â·b̂ + (a − â)·b + â·(b − b̂).

â is the leading 11 bits of a, so the first term is exact in TF32. The others are 2⁻¹⁰ of it.

In a long sum they are multiplied in bfloat16. The result is off by about 10⁻⁶, as a float32 sum of this many terms is.
Either they make one stored product of twice the length, or one loop makes all three and parts an operand as it goes.
Where the sum is short or the result large, all three make one TF32 product.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch

from nautilus.ir.algebra import Definition, Program, Update, axes_of
from nautilus.ir.build import Rewriter, apply, const, fresh_axis, load, reduce, substitute, where, widen
from nautilus.ir.expr import Axis, Expr, Load, Reduce, Tensor, in_order, is_map, walk
from nautilus.ir.sizes import Size, ceil_div, exact_quotient
from nautilus.ir.target import Target
from nautilus.schedules.canonical import canonical
from nautilus.schedules.copies import computes
from nautilus.schedules.ordered import is_elementwise
from nautilus.schedules.products import leading
from nautilus.schedules.regions import Member, name_apart, region_of

SHORTEST, SHORTEST_MIXED, NARROWEST = 32, 1024, 256  # the sum, the sum in two types, and each side of the result
NARROWEST_IN_ONE_LOOP = 32
SHARE_OF_MEMORY = 0.1  # the most that parts take
VECTOR = 4  # float32 elements to which the copy engine wants rows aligned
HALF_A_PLACE = 1 << 12  # of TF32, in the bits of a float32


def in_parts(stage: Program, target: Target, one_loop: bool = False) -> list[Program] | None:
    """Stages that do the same with each such product in parts, the first of which store the parts of its operands."""
    parting = _Parting(stage, one_loop)
    last = [replace(step, body=parting.rewrite(step.body)) for step in parting.steps]
    stored = sum(stage.bucket.typical(tensor.numel) * tensor.dtype.itemsize for tensor in parting.stored.values())
    fits = 0 < stored <= SHARE_OF_MEMORY * target.memory_bytes
    return [region_of(group, stage) for group in (*parting.before, last)] if fits else None


class _Parting:
    def __init__(self, stage: Program, one_loop: bool) -> None:
        self.one_loop = one_loop
        self.stage, self.steps = stage, [step for step in stage.steps if isinstance(step, Definition | Update)]
        self.volume = stage.bucket.volume
        self.before: list[list[Member]] = []
        self.stored: dict[Expr, Tensor] = {}  # by their bodies, since products may have an operand in common
        self.rewrite = Rewriter(self._parted)

    def _parted(self, node: Expr) -> Expr | None:
        if not self._is_large_product(node):
            return None
        value, axes = canonical(node)
        assert isinstance(value, Reduce)
        axis, (left, right) = value.axis, value.body.args
        narrowest = min(self.volume(left.free - right.free), self.volume(right.free - left.free))
        is_long = self.volume([axis]) >= SHORTEST_MIXED
        if self.one_loop:
            loaded = (side for side in (left, right) if _lies_along(side, axis))
            large = max(loaded, key=lambda side: self.volume(side.free), default=None)
            if not (large and is_long and narrowest >= NARROWEST_IN_ONE_LOOP):
                return None
            parted = self._in_one_loop(large, self._settled(right if large is left else left, axis), axis)
        elif narrowest >= NARROWEST:
            is_small = self.volume(value.free) <= 4 * (self.volume(left.free) + self.volume(right.free))
            sides = [self._settled(side, axis) for side in (left, right)]
            parted = (self._in_two_types if is_long and is_small else self._in_tf32)(sides, axis)
        else:
            return None
        return substitute(parted, dict(zip(in_order(value.free), axes, strict=True)))

    def _is_large_product(self, node: Expr) -> bool:
        if not (isinstance(node, Reduce) and node.op == "sum" and is_map(node.body, "mul")):
            return False
        left, right = node.body.args
        return (
            node.dtype == torch.float32
            and node.operands is None
            and all(node.axis in side.free and is_elementwise(side) for side in (left, right))
            and any(isinstance(leaf, Load) and leaf.dtype == torch.float32 for leaf in walk(node))
            and self.volume([node.axis]) >= SHORTEST
        )

    def _settled(self, side: Expr, axis: Axis) -> Expr:
        """A computed operand is stored first. A change in its last bit can move 2⁻¹⁰ of it from one part to another."""
        return self._copied(side, axis) if any(map(computes, walk(side))) else side

    def _copied(self, side: Expr, axis: Axis, beside: Tensor | None = None) -> Expr:
        shape, _, value = _spread(side, axis, 1)
        copy = self._store("copy", shape, torch.float32, value, beside)
        return load(copy, (*in_order(side.free - {axis}), const(0), axis))

    def _stored_parts(self, side: Expr, axis: Axis, place: int) -> tuple[Tensor, Expr]:
        """An operand's factors in the two small terms, and its leading part."""
        shape, term, value = _spread(side, axis, 2)
        pairs = self._store("pairs", shape, torch.bfloat16, _small_factor(value, place, term))
        return pairs, leading(side if _lies_along(side, axis) else self._copied(side, axis, beside=pairs))

    def _in_one_loop(self, large: Expr, other: Expr, axis: Axis) -> Expr:
        pairs, whole = self._stored_parts(other, axis, 1)
        first, second = (
            _small_factor(large, 0, term) * widen(load(pairs, (*in_order(other.free - {axis}), term, axis)))
            for term in map(const, (0, 1))
        )
        return reduce("sum", axis, first + second + leading(large) * whole)

    def _in_two_types(self, sides: list[Expr], axis: Axis) -> Expr:
        both, wholes, halves = fresh_axis(2 * _padded(axis)), [], []
        for place, side in enumerate(sides):
            pairs, whole = self._stored_parts(side, axis, place)
            halves.append(widen(_read(pairs, side, axis, both)))
            wholes.append(whole)
        terms = reduce("sum", both, halves[0] * halves[1], torch.bfloat16)
        axes = in_order(terms.free)
        small = self._store("small", [own.size for own in axes], torch.float32, terms)
        return reduce("sum", axis, wholes[0] * wholes[1]) + load(small, axes)

    def _in_tf32(self, sides: list[Expr], axis: Axis) -> Expr:
        """â is rounded to the nearest, which halves the rest. The small terms are added first."""
        thrice, operands = fresh_axis(3 * _padded(axis)), []
        for place, side in enumerate(sides):
            shape, part, value = _spread(side, axis, 3)
            bits = apply("bitcast", value, dtype=torch.int32) + HALF_A_PLACE
            nearest = leading(apply("bitcast", bits, dtype=torch.float32))
            chosen = where(apply("eq", part, place), value - nearest, nearest)
            body = where(_is_ordinary(value), chosen, where(apply("eq", part, 2), value, 0))
            operands.append(leading(_read(self._store("parts", shape, torch.float32, body), side, axis, thrice)))
        return reduce("sum", thrice, operands[0] * operands[1])

    def _store(
        self, role: str, shape: Iterable[Size], dtype: torch.dtype, body: Expr, beside: Tensor | None = None
    ) -> Tensor:
        if body not in self.stored:
            name = name_apart(f"{self.stage.name}_{len(self.stored)}_{role}", self.steps)
            self.stored[body] = Tensor.dense(name, shape, dtype)
            group = next((group for group in self.before if group[0].tensor == beside), None)
            if group is None:
                self.before.append(group := [])
            group.append(Definition(self.stored[body], body))
        return self.stored[body]


def _padded(axis: Axis) -> Size:
    return 2 * VECTOR * ceil_div(axis.size, 2 * VECTOR) if isinstance(axis.size, int) else axis.size


def _spread(side: Expr, axis: Axis, parts: int) -> tuple[tuple[Size, ...], Axis, Expr]:
    """The shape in which an operand's parts lie along the sum, the axis that counts them, and the operand over it."""
    others = in_order(side.free - {axis})
    shape = (*(other.size for other in others), parts, _padded(axis))
    *rows, part, along = axes_of(shape)
    value = substitute(side, dict(zip((*others, axis), (*rows, along), strict=True)))
    return shape, part, where(along < axis.size, value, 0)


def _read(parts: Tensor, side: Expr, axis: Axis, along: Axis) -> Expr:
    return load(parts, (*in_order(side.free - {axis}), along // _padded(axis), along % _padded(axis)))


def _small_factor(value: Expr, place: int, term: Expr) -> Expr:
    """What a, at place 0, or b gives to (a − â)·b, which is term 0, or to â·(b − b̂)."""
    chosen = where(apply("eq", term, place), value - leading(value), value if place else leading(value))
    return where(_is_ordinary(value), chosen, 0)


def _is_ordinary(value: Expr) -> Expr:
    """What bfloat16 cannot hold has no small terms, so that an infinity does not turn into NaN."""
    return apply("abs", value) <= torch.finfo(torch.bfloat16).max


def _lies_along(operand: Expr, axis: Axis) -> bool:
    """Whether the copy engine can load an operand as it is stored."""
    if not isinstance(operand, Load) or not all(isinstance(index, Axis) or not index.free for index in operand.args):
        return False
    strides = zip(operand.args, operand.tensor.strides, strict=True)
    return all(s == 1 if at is axis else not at.free or exact_quotient(s, VECTOR) is not None for at, s in strides)
