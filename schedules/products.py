"""Finding matrix products in sums."""

from collections.abc import Callable, Sequence

import torch

from nautilus.ir.build import apply, cast, const, factors, joined
from nautilus.ir.expr import Axis, Expr, Fetch, Load, Reduce, is_map, reduces, walk
from nautilus.ir.ops import holds_exactly
from nautilus.ir.tile import LEADING_BITS


def sides(body: Expr, axis: Axis) -> list[frozenset[Axis]]:
    """The other axes of each factor that runs with `axis`."""
    return [factor.free - {axis} for factor in factors(products_in(body)[-1]) if axis in factor.free]


def products_in(body: Expr) -> list[Expr]:
    """The terms that one accumulator takes in turn: two small ones before that of the leading parts, or just `body`."""
    is_parted = is_map(body, "add") and is_map(body.args[1], "mul") and all(map(source_of_leading, body.args[1].args))
    return [*body.args[0].args, body.args[1]] if is_parted and is_map(body.args[0], "add") else [body]


def is_contraction(node: Expr) -> bool:
    """Whether `node` is a sum of products in which one factor is reused along an axis of another."""
    return isinstance(node, Reduce) and node.op == "sum" and len(set(sides(node.body, node.axis))) > 1


def is_narrow_product(node: Reduce) -> bool:
    """Whether it is a contraction whose operands eager holds in 16 bits."""
    return node.operands is not None and is_contraction(node)


def is_weighted_mean(node: Expr) -> bool:
    """Whether a product is divided by the sum of its computed operand."""
    if not is_map(node, "div") or not is_contraction(node.args[0]) or not isinstance(total := node.args[1], Reduce):
        return False
    return total.op == "sum" and total.body in node.args[0].args[0].args and reduces(total.body)


def sums_weights(node: Reduce) -> bool:
    """Whether it sums powers of a product's results that are held in 16 bits, as a second product would round them."""
    return node.op == "sum" and node.operands is not None and is_weight(node.body)


def is_weight(term: Expr) -> bool:
    power = term.args[1] if is_map(term, "where") else term
    return is_map(power, "exp2") and reduces(power)


def stored_value(operand: Expr) -> Expr:
    """`operand` without the cast that only widens it."""
    widens = is_map(operand, "cast") and holds_exactly(operand.dtype, operand.args[0].dtype)
    return operand.args[0] if widens else operand


def _is_stored(operand: Expr) -> bool:
    return isinstance(stored_value(operand), Fetch | Load)


def multiplies_bytes(term: Expr) -> bool:
    """Whether it is an int32 product of two stored int8 numbers, whose sums the tensor cores make exactly."""
    stored = [stored_value(factor) for factor in factors(term) if _is_stored(factor)]
    return term.dtype == torch.int32 and len(factors(term)) == 2 and [s.dtype for s in stored] == [torch.int8] * 2


def in_fp8(left: Expr, right: Expr) -> tuple[Expr, Expr]:
    """The operands as they are stored, if both are stored in one fp8 type."""
    first, second = map(stored_value, (left, right))
    alike = first.dtype == second.dtype and first.dtype.is_floating_point and first.dtype.itemsize == 1
    return (first, second) if alike else (left, right)


def leading(value: Expr) -> Expr:
    """The part of a float32 that the tensor cores read."""
    return apply("bitcast", apply("bitcast", value, dtype=torch.int32) & LEADING_BITS, dtype=torch.float32)


def source_of_leading(operand: Expr) -> Expr | None:
    """The value of which an operand is the leading part."""
    nodes = walk(operand) if is_map(operand, "bitcast") else ()
    return next((node for node in nodes if node.dtype == torch.float32 and leading(node) is operand), None)


def matrix_operands(
    body: Expr, axis: Axis, tiled: Sequence[Axis], operands: torch.dtype | None, size_of: Callable[[Axis], int]
) -> tuple[Expr, Expr] | None:
    """`body` as left(row, axis)·right(axis, column) for the tensor cores, with row before column in `tiled`."""
    own = [other for other in tiled if other in body.free and other is not axis]
    if not (body.dtype == torch.float32 or multiplies_bytes(body)) or len(own) != 2 or not is_map(body, "mul"):
        return None
    row, column = own
    parts = factors(body)
    if any(row in part.free and column in part.free for part in parts):
        return None
    left, right = ([part for part in parts if side in part.free] for side in own)
    as_written = not any(row in arg.free and column in arg.free for arg in body.args)
    if as_written and operands == torch.float16:
        # Another grouping could overflow float16 where the user's does not.
        left, right = ([arg for arg in body.args if side in arg.free] for side in own)
    else:
        # A shared factor joins the side that is computed anyway, or else the smaller one.
        host = min((left, row), (right, column), key=lambda s: (len(s[0]) == 1 and _is_stored(s[0][0]), size_of(s[1])))
        host[0].extend(part for part in parts if row not in part.free and column not in part.free)
        operands = None if operands == torch.float16 else operands
    pair = [joined("mul", side, const(1, body.dtype)) for side in (left, right)]
    if any(axis not in side.free for side in pair):
        return None
    narrow = (torch.bfloat16, torch.float16) if body.dtype.is_floating_point else (torch.int8,)
    exact = (t for t in narrow if all(holds_exactly(t, stored_value(s).dtype) for s in pair))
    dtype = operands or next(exact, torch.float32)
    return cast(pair[0], dtype), cast(pair[1], dtype)
