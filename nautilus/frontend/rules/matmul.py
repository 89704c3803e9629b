"""Matrix products, as sums of products."""

from collections.abc import Callable
from typing import Any

import torch

from nautilus.frontend.builder import EagerRejects, Operation
from nautilus.frontend.rules.pointwise import scaled
from nautilus.frontend.rules.reductions import narrow_type
from nautilus.frontend.values import Body, Index, Value, element, reindex
from nautilus.ir.build import fresh_axis, reduce
from nautilus.ir.expr import Expr

aten = torch.ops.aten


def _product(op: Operation, left: Value, right: Value) -> Body:
    if left.dtype != right.dtype:
        raise EagerRejects

    def body(i: Index) -> Expr:
        k = fresh_axis(left.shape[-1])
        first, second = ((*i[:-1], k), (*i[:-2], k, i[-1])) if right.rank > 1 else ((*i, k), (k,))
        term = element(left, first, op.dtype) * element(right, second, op.dtype)
        return reduce("sum", k, term, narrow_type(op.operands or left.dtype))

    return body


def _matmul(op: Operation, left: Value, right: Value, *_: Any) -> Value:
    return op.result(_product(op, left, right))


def _batched(op: Operation, left: Value, right: Value, *_: Any) -> Value:
    """`@` folds its batch dimensions into one for `bmm`. The definition gets them back."""
    shape, body = op.next_shape, _product(op, left, right)
    if shape is None or shape[-2:] != op.shape[-2:] or op.on_host or not op.fakes[0].is_contiguous():
        return op.result(body)
    return op.as_reshape(op.part("", shape, op.dtype, lambda i: body(reindex(i, shape, op.shape))))


def _with_addend(op: Operation, addend: Value, left: Value, right: Value, beta: Any, alpha: Any) -> Value:
    if addend.dtype != left.dtype:
        raise EagerRejects
    product = _product(op, left, right)
    if beta == 0:  # eager then ignores the addend, NaN and all
        return op.result(lambda i: scaled(product(i), alpha))
    return op.result(lambda i: scaled(product(i), alpha) + scaled(addend.at(i), beta))


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.mm, aten.mv, aten.dot, aten.vdot, aten._int_mm), _matmul),
    **dict.fromkeys((aten.addmm.default, aten.addmv.default, aten.baddbmm.default), _with_addend),
    aten.bmm: _batched,
}
