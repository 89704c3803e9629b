"""A long float32 product on the tensor cores, in parts: a·b = â·b̂ + (a − â)·b + â·(b − b̂).

â is the leading 11 bits of a, so the first term is exact in TF32. The others are 2⁻¹⁰ of it, and make one bfloat16
product of twice the length. The result is off by about 10⁻⁶, as a float32 sum of this many terms is.
"""

import math
from dataclasses import replace

import torch

from nautilus.ir.algebra import Definition, Program, Update, axes_of
from nautilus.ir.build import Rewriter, apply, const, fresh_axis, load, reduce, substitute, where, widen
from nautilus.ir.expr import Axis, Expr, Load, Reduce, Tensor, in_order, is_map, walk
from nautilus.ir.sizes import Bucket, exact_quotient
from nautilus.schedules.canonical import canonical
from nautilus.schedules.ordered import is_elementwise
from nautilus.schedules.products import leading
from nautilus.schedules.regions import Member, name_apart, region_of

SHORTEST, NARROWEST, MOST_ELEMENTS = 1024, 256, 1 << 29  # the sum, each side of the result, and what is stored
VECTOR = 4  # float32 elements to which the copy engine wants rows aligned


def in_parts(stage: Program) -> list[Program] | None:
    """Stages that do the same with each such product in parts: two for its operands, and one for its small terms."""
    steps = [step for step in stage.steps if isinstance(step, Definition | Update)]
    before: list[list[Member]] = []
    replaced: dict[Expr, Expr] = {}

    def parted(node: Expr) -> Expr | None:
        if not _is_long_product(node, stage.bucket):
            return None
        value, axes = canonical(node)
        if value not in replaced:
            assert isinstance(value, Reduce)
            replaced[value] = _parts(value, name_apart(f"{stage.name}_{len(replaced)}", steps), before)
        return substitute(replaced[value], dict(zip(in_order(value.free), axes, strict=True)))

    rewrite = Rewriter(parted)
    last = [replace(step, body=rewrite(step.body)) for step in steps]
    return [region_of(group, stage) for group in (*before, last)] if before else None


def _is_long_product(node: Expr, bucket: Bucket) -> bool:
    if not (isinstance(node, Reduce) and node.op == "sum" and is_map(node.body, "mul")):
        return False
    left, right = node.body.args

    def volume(axes: frozenset[Axis]) -> int:
        return math.prod(bucket.typical(axis.size) for axis in axes)

    operands = volume(left.free) + volume(right.free)
    return (
        node.dtype == torch.float32
        and node.operands is None
        and all(node.axis in side.free and is_elementwise(side) for side in (left, right))
        and any(isinstance(leaf, Load) and leaf.dtype == torch.float32 for leaf in walk(node))
        and bucket.typical(node.axis.size) >= SHORTEST
        and min(volume(left.free - right.free), volume(right.free - left.free)) >= NARROWEST
        and volume(node.free) <= 4 * operands
        and operands + volume(node.free) <= MOST_ELEMENTS
    )


def _parts(product: Reduce, name: str, stages: list[list[Member]]) -> Expr:
    """What stands for the product, given the `stages` that are added here."""
    axis, length = product.axis, product.axis.size
    padded = VECTOR * ((length + VECTOR - 1) // VECTOR) if isinstance(length, int) else length
    both, wholes, halves = fresh_axis(2 * padded), [], []
    for side, role in zip(product.body.args, ("left", "right"), strict=True):
        others = in_order(side.free - {axis})
        sizes = [other.size for other in others]
        pairs = Tensor.dense(f"{name}_{role}_pairs", (*sizes, 2, padded), torch.bfloat16)
        *rows, half, along = axes_of(pairs.shape)
        value = where(along < length, substitute(side, dict(zip((*others, axis), (*rows, along), strict=True))), 0)
        rest, partner = value - leading(value), value if role == "right" else leading(value)
        # What bfloat16 cannot hold adds nothing, so that an infinity does not turn into NaN.
        ordinary = apply("abs", value) <= torch.finfo(torch.bfloat16).max
        chosen = where(apply("eq", half, int(role == "right")), rest, partner)
        stages.append([Definition(pairs, where(ordinary, chosen, 0))])
        halves.append(widen(load(pairs, (*others, both // padded, both % padded))))
        if not _lies_along(side, axis):
            copy = Tensor.dense(f"{name}_{role}", (*sizes, 1, padded), torch.float32)
            stages[-1].append(Definition(copy, value))
            side = load(copy, (*others, const(0), axis))
        wholes.append(leading(side))
    axes = in_order(product.free)
    small = Tensor.dense(f"{name}_small", (own.size for own in axes), torch.float32)
    stages.append([Definition(small, reduce("sum", both, halves[0] * halves[1], torch.bfloat16))])
    return reduce("sum", axis, wholes[0] * wholes[1]) + load(small, axes)


def _lies_along(operand: Expr, axis: Axis) -> bool:
    """Whether the copy engine can load an operand as it is stored."""
    if not isinstance(operand, Load) or not all(isinstance(index, Axis) or not index.free for index in operand.args):
        return False
    strides = zip(operand.args, operand.tensor.strides, strict=True)
    return all(s == 1 if at is axis else not at.free or exact_quotient(s, VECTOR) is not None for at, s in strides)
