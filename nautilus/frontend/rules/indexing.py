"""Reading and writing at indices that are data, and writing to a part of a tensor."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from nautilus.errors import Unsupported
from nautilus.frontend.builder import Operation
from nautilus.frontend.rules import views
from nautilus.frontend.values import Index, Patch, Shape, Value, element, index_of, replaced, rounded
from nautilus.ir.algebra import axes_of
from nautilus.ir.build import apply, fresh_axis, reduce, where, widen
from nautilus.ir.expr import Expr, Load, Tensor, is_map
from nautilus.ir.sizes import Size

aten = torch.ops.aten
Indices = Sequence[Value | None]
_ACCUMULATES = "a scatter that accumulates has no form in the algebra"
_LONGEST_SUMMED_SCATTER = 16


def _position(index: Value, at: Sequence[Expr], x: Value, dim: int, wraps: bool = False) -> Expr:
    size = x.shape[dim] if x.rank else 1
    position = element(index, tuple(at), torch.int64)
    return apply("checked", views.wrapped(position, size) if wraps else position, size)


def _advanced(x: Value, indices: Indices) -> tuple[Shape, Callable[[Index], Index]]:
    """The shape of `x[indices]`, and where in `x` each of its elements lies."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported("the number of elements that a mask selects depends on data")
    rank = max(index.rank for index in given.values())
    padded = [(1,) * (rank - index.rank) + index.shape for index in given.values()]
    common = [next((size for size in sizes if size != 1), 1) for sizes in zip(*padded, strict=True)]
    # The indexed dimensions stay in place if they are neighbours, and otherwise come first.
    start = min(given) if max(given) - min(given) < len(given) else 0
    others = [size for dim, size in enumerate(x.shape) if dim not in given]

    def source(i: Index) -> Index:
        at, rest = i[start : start + rank], iter((*i[:start], *i[start + rank :]))
        return tuple(_position(given[d], at, x, d, wraps=True) if d in given else next(rest) for d in range(x.rank))

    return (*others[:start], *common, *others[start:]), source


def _index(op: Operation, x: Value, indices: Indices) -> Value:
    _, source = _advanced(x, indices)
    return op.result(lambda i: _gathered(x, source(i)))


def _gathered(x: Value, index: Index) -> Expr:
    found = x.raw(index)
    # A view forgets its index into a dimension of size 1. That is 0 once checked, so adding it keeps the check.
    checks = [at for at, size in zip(index, x.shape, strict=True) if size == 1 and is_map(at, "checked")]
    if checks and isinstance(found, Load) and found.args:
        found = Load(found.tensor, (sum(checks, found.args[0]), *found.args[1:]))
    return widen(found)


def _index_select(op: Operation, x: Value, dim: int, index: Value) -> Value:
    dim = x.dim(dim)
    return op.result(lambda i: _gathered(x, replaced(i, dim, _position(index, i[dim : dim + 1], x, dim)) if i else ()))


def _gather(op: Operation, x: Value, dim: int, index: Value, _: bool) -> Value:
    dim = x.dim(dim)
    return op.result(lambda i: _gathered(x, _scattered(x, dim, index, i)))


def _scattered(x: Value, dim: int, index: Value, i: Index) -> Index:
    position = _position(index, i, x, dim)
    return (position,) if x.rank == 1 else replaced(i, dim, position)[: x.rank]


def _embedding(op: Operation, table: Value, index: Value, *_: Any) -> Value:
    return op.result(lambda i: _gathered(table, (_position(index, i[:-1], table, 0), i[-1])))


def _written(op: Operation, x: Value, shape: Shape, target: Callable[[Index], Index], source: Any) -> Value:
    axes = axes_of(shape)
    i = index_of(axes)
    return op.patched(x, Patch(axes, target(i), rounded(source, i, x.dtype)))


def _index_put(op: Operation, x: Value, indices: Indices, values: Value, accumulate: bool) -> Value:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    start, mask = given[0]
    if len(given) == 1 and mask.dtype == torch.bool and all(size == 1 for size in values.shape):
        value = values.reshaped(()).at(())
        return op.result(
            lambda i: where(mask.at(i[: start + mask.rank]), x.at(i) + value if accumulate else value, x.at(i))
        )
    if accumulate:
        raise Unsupported(_ACCUMULATES)
    shape, target = _advanced(x, indices)
    return _written(op, x, shape, target, values.reshaped(values.shape[max(values.rank - len(shape), 0) :]))


def _index_copy(op: Operation, x: Value, dim: int, index: Value, source: Value) -> Value:
    dim = x.dim(dim)
    source = source.reshaped(source.shape or (1,))
    return _written(
        op, x, source.shape, lambda i: replaced(i, dim, _position(index, i[dim : dim + 1], x, dim))[: x.rank], source
    )


def _covers(index: Value, x: Value, dim: int) -> bool:
    """Whether a scatter along `dim` has an index for every row of `x`."""
    return index.rank == x.rank > 0 and all(index.shape[d] == x.shape[d] for d in range(x.rank) if d != dim)


def _scatter(op: Operation, x: Value, dim: int, index: Value, source: Any) -> Value:
    dim = x.dim(dim)
    if 0 in index.shape:
        return op.result(x.at)
    if isinstance(source, Value):
        source = source.viewed(index.shape, lambda i: i) if source.rank == index.rank else source.reshaped(())
    if _covers(index, x, dim) and index.shape[dim] == 1 and x.tensor not in op.builder.persistent:
        # One element a row, as in a one-hot tensor: a select fuses with its readers, which an update does not.
        return op.result(
            lambda i: where(apply("eq", i[dim], _position(index, i, x, dim)), rounded(source, i, x.dtype), x.at(i))
        )
    return _written(op, x, index.shape, lambda i: _scattered(x, dim, index, i), source)


def _scatter_add(op: Operation, x: Value, dim: int, index: Value, source: Value) -> Value:
    """With few indices a row, as in the gradient of picking a label, each element can look through them all."""
    dim = x.dim(dim)
    count = index.shape[dim] if _covers(index, x, dim) else None
    if not isinstance(count, int) or count > _LONGEST_SUMMED_SCATTER:
        raise Unsupported(_ACCUMULATES)

    def body(i: Index) -> Expr:
        k = fresh_axis(count)
        at = replaced(i, dim, k)
        return x.at(i) + reduce("sum", k, where(apply("eq", i[dim], _position(index, at, x, dim)), source.at(at), 0))

    return op.result(body)


def _into_view(view: Callable[..., Value]) -> Callable[..., Value]:
    """The rule for `x` with `source` written to `view(x, ...)`."""

    def rule(op: Operation, x: Value, source: Value, *args: Any) -> Value:
        # The same view of a stand-in tells where in `x` an element of the view lies.
        places = view(Value.of(Tensor.dense("places", x.shape, x.dtype)), source.shape, *args)
        if source.patched is not None and source.patched[0] == view(x, source.shape, *args):
            patch = source.patched[1]  # only this much of the view has changed
            return op.patched(x, replace(patch, index=places.raw(patch.index).args))
        return _written(op, x, source.shape, lambda i: places.raw(i).args, source)

    return rule


def _strided_scatter(op: Operation, x: Value, source: Value, shape: Sequence[Size], *layout: Any) -> Value:
    places = views.strided(op, x, shape, *layout)
    if not isinstance(places.body, Load) or x != Value.of(places.body.tensor):
        raise Unsupported("it writes to memory outside its argument")
    return _written(op, x, places.shape, lambda i: places.raw(i).args, source)


RULES: dict[Any, Callable[..., Any]] = {
    aten.index.Tensor: _index,
    aten._unsafe_index.Tensor: _index,
    aten.index_select: _index_select,
    aten.gather: _gather,
    aten.embedding: _embedding,
    aten.index_put: _index_put,
    aten._unsafe_index_put: _index_put,
    aten.index_copy: _index_copy,
    aten.scatter.src: _scatter,
    aten.scatter.value: _scatter,
    aten.scatter_add: _scatter_add,
    aten.slice_scatter: _into_view(views.sliced),
    aten.select_scatter: _into_view(views.selected),
    aten.diagonal_scatter: _into_view(views.diagonal),
    aten.as_strided_scatter: _strided_scatter,
}
