"""Views, which vanish into indices, and the operators that only rearrange elements."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch

from nautilus.errors import Unsupported
from nautilus.frontend.builder import Operation
from nautilus.frontend.values import Index, Shape, Value, element, replaced, rounded
from nautilus.ir.build import TRUE, apply, const, unflatten, where
from nautilus.ir.expr import Expr, Load
from nautilus.ir.sizes import Bucket, Size, at_most, contiguous_strides, normal, product

aten, prims = torch.ops.aten, torch.ops.prims


def wrapped(position: Expr, size: Size) -> Expr:
    """A position that counts from the end if it is negative."""
    return where(position < 0, position + size, position)


def slice_start(x: Value, dim: int, start: Size | None) -> Expr:
    return apply("max", wrapped(element(start or 0, (), torch.int64), x.shape[dim]), 0)


def sliced(x: Value, shape: Shape, dim: int, start: Size | None, end: Size | None = None, step: Size = 1) -> Value:
    dim = x.dim(dim)
    return x.viewed(shape, lambda i: replaced(i, dim, slice_start(x, dim, start) + i[dim] * step))


def selected(x: Value, shape: Shape, dim: int, position: Size) -> Value:
    dim = x.dim(dim)
    return x.viewed(shape, lambda i: (*i[:dim], wrapped(element(position, (), torch.int64), x.shape[dim]), *i[dim:]))


def diagonal(x: Value, shape: Shape, offset: Size, first: int, second: int) -> Value:
    def source(i: Index) -> list[Expr]:
        shift, rest = const(offset), iter(i)
        along = {x.dim(first): i[-1] + apply("max", -shift, 0), x.dim(second): i[-1] + apply("max", shift, 0)}
        return [along.get(dim) or next(rest) for dim in range(x.rank)]

    return x.viewed(shape, source)


def strided(op: Operation, x: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None) -> Value:
    """`as_strided`, which addresses the memory behind `x`. That has to be one tensor with no holes."""
    base = x.tensor
    if base is None or base not in op.builder.offsets or (offset is None and x != Value.of(base)):
        raise Unsupported("the memory that it addresses is not laid out as in eager")
    start = 0 if offset is None else normal(offset - op.builder.symbols.size(op.builder.offsets[base]))
    bucket = Bucket(op.builder.symbols.hints)
    order = [dim for dim, size in enumerate(base.shape) if size != 1]
    order.sort(key=lambda dim: -bucket.typical(base.strides[dim]))
    sizes = [base.shape[dim] for dim in order]
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    dense = tuple(base.strides[dim] for dim in order) == contiguous_strides(sizes)
    if not (dense and at_most(0, start) and at_most(last + 1, base.numel)):
        raise Unsupported("it may address memory outside its argument")

    def body(i: Index) -> Expr:
        flat = sum((at * stride for at, stride in zip(i, strides, strict=True)), const(start))
        found = dict(zip(order, unflatten(flat, sizes), strict=True))
        return Load(base, tuple(found.get(dim, const(0)) for dim in range(len(base.shape))))

    return Value.over(shape, x.dtype, body)


def _permute(op: Operation, x: Value, dims: Sequence[int]) -> Value:
    order = [x.dim(dim) for dim in dims]
    return x.viewed(op.shape, lambda i: [i[order.index(dim)] for dim in range(x.rank)])


def _transpose(op: Operation, x: Value, first: int = 0, second: int = -1) -> Value:
    swap = {x.dim(first): x.dim(second), x.dim(second): x.dim(first)}
    return _permute(op, x, [swap.get(dim, dim) for dim in range(x.rank)])


def _broadcast(op: Operation, x: Value, _: Any, dims: Sequence[int]) -> Value:
    return x.viewed(op.shape, lambda i: [const(0) if n == 1 else i[d] for d, n in zip(dims, x.shape, strict=True)])


def _expand(op: Operation, x: Value, *_: Any) -> Value:
    return _broadcast(op, x, None, range(len(op.shape) - x.rank, len(op.shape)))


def _split(op: Operation, x: Value, _: Any, dim: int) -> list[Value]:
    shapes = [op.shape_of(which) for which in range(len(op.fakes))]
    starts = accumulate((shape[dim] for shape in shapes), initial=0)
    return [_from(x, shape, x.dim(dim), start) for shape, start in zip(shapes, starts, strict=False)]


def _from(x: Value, shape: Shape, dim: int, start: Size) -> Value:
    return x.viewed(shape, lambda i: replaced(i, dim, i[dim] + start))


def _unfold(op: Operation, x: Value, dim: int, _: Size, step: Size) -> Value:
    dim = x.dim(dim)
    return x.viewed(op.shape, lambda i: replaced(i[:-1], dim, i[dim] * step + i[-1]))


def _cat(op: Operation, parts: Sequence[Value], dim: int) -> Value:
    dim %= len(op.shape)
    parts = [part for part in parts if part.rank == len(op.shape) and part.shape[dim] != 0]
    starts = list(accumulate((part.shape[dim] for part in parts), initial=0))

    def among(i: Index, low: int, high: int) -> Expr:
        if high - low == 1:
            return element(parts[low], replaced(i, dim, i[dim] - starts[low]), op.dtype)
        middle = (low + high) // 2
        return where(i[dim] < starts[middle], among(i, low, middle), among(i, middle, high))

    return op.result(lambda i: among(i, 0, len(parts)) if parts else const(0))


def _stack(op: Operation, parts: Sequence[Value], dim: int) -> Value:
    dim %= len(op.shape)
    return _cat(op, [part.reshaped((*part.shape[:dim], 1, *part.shape[dim:])) for part in parts], dim)


def _pad(op: Operation, x: Value, widths: Sequence[Size], fill: Any) -> Value:
    def body(i: Index) -> Expr:
        inside: Expr = TRUE
        for dim, before in zip(reversed(range(x.rank)), widths[::2], strict=False):
            i = replaced(i, dim, i[dim] - before)
            inside = inside & (i[dim] >= 0) & (i[dim] < x.shape[dim])
        return where(inside, x.at(i), rounded(fill, (), op.dtype))

    return op.result(body)


def _reflection_backward(op: Operation, grad: Value, x: Value, widths: Sequence[Size]) -> Value:
    """Along each padded dimension, an element is shown in its place and in up to two mirrors."""

    def gathered(i: Index, done: int = 0) -> Expr:
        if 2 * done == len(widths):
            return grad.at(i)
        dim = x.rank - 1 - done
        at, last = i[dim], x.shape[dim] - 1
        terms = []
        for image, shown in ((at, TRUE), (-at, at > 0), (-at + 2 * last, at < last)):
            place = image + widths[2 * done]
            inside = shown & (place >= 0) & (place < grad.shape[dim])
            terms.append(where(inside, gathered(replaced(i, dim, place), done + 1), 0))
        return terms[0] + terms[1] + terms[2]

    return op.result(gathered)


def _slice_backward(op: Operation, grad: Value, _: Any, dim: int, start: Size, end: Size, step: Size) -> Value:
    dim = grad.dim(dim)

    def body(i: Index) -> Expr:
        past = i[dim] - apply("max", wrapped(const(start), op.shape[dim]), 0)
        inside = (past >= 0) & (past // step < grad.shape[dim]) & apply("eq", past % step, 0)
        return where(inside, grad.at(replaced(i, dim, past // step)), 0)

    return op.result(body)


def _select_backward(op: Operation, grad: Value, _: Any, dim: int, position: Size) -> Value:
    dim %= len(op.shape)
    chosen = wrapped(const(position), op.shape[dim])
    return op.result(lambda i: where(apply("eq", i[dim], chosen), grad.at(replaced(i, dim)), 0))


def _flip(op: Operation, x: Value, dims: Sequence[int]) -> Value:
    flipped = {x.dim(dim) for dim in dims}
    return op.result(lambda i: x.at([-at + (x.shape[dim] - 1) if dim in flipped else at for dim, at in enumerate(i)]))


def _roll(op: Operation, x: Value, shifts: Sequence[Size], dims: Sequence[int]) -> Value:
    source = x if dims else x.reshaped([product(x.shape)])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        source = _rolled(source, source.dim(dim), shift)
    return op.result(source.reshaped(x.shape).at)


def _rolled(x: Value, dim: int, shift: Size) -> Value:
    return x.viewed(x.shape, lambda i: replaced(i, dim, (i[dim] - shift) % x.shape[dim])) if x.rank else x


def _repeat(op: Operation, x: Value, _: Any) -> Value:
    return op.result(lambda i: x.at([at % size for at, size in zip(i[len(i) - x.rank :], x.shape, strict=True)]))


def _triangle(lower: bool) -> Callable[..., Value]:
    def rule(op: Operation, x: Value, shift: Size) -> Value:
        return op.result(lambda i: where(i[-1] <= i[-2] + shift if lower else i[-1] >= i[-2] + shift, x.at(i), 0))

    return rule


RESHAPES = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
_SAME_ORDER = (*RESHAPES, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach, aten.lift_fresh, prims.view_of)

RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_SAME_ORDER, lambda op, x, *_: x.reshaped(op.shape)),
    aten.permute: _permute,
    aten.transpose.int: _transpose,
    aten.t: _transpose,
    aten.expand: _expand,
    prims.broadcast_in_dim: _broadcast,
    aten.slice.Tensor: lambda op, x, *args: sliced(x, op.shape, *args),
    aten.select.int: lambda op, x, *args: selected(x, op.shape, *args),
    aten.diagonal.default: lambda op, x, *args: diagonal(x, op.shape, *args),
    aten.as_strided: strided,
    aten.split.Tensor: _split,
    aten.split_with_sizes: _split,
    aten.unbind.int: lambda op, x, dim: [selected(x, op.shape, dim, at) for at in range(len(op.fakes))],
    aten.unfold: _unfold,
    aten.cat: _cat,
    aten.stack: _stack,
    aten.constant_pad_nd: _pad,
    **{getattr(aten, f"reflection_pad{rank}d_backward").default: _reflection_backward for rank in (1, 2, 3)},
    aten.slice_backward: _slice_backward,
    aten.select_backward: _select_backward,
    aten.flip: _flip,
    prims.rev: _flip,
    aten.roll: _roll,
    aten.repeat: _repeat,
    aten.tril: _triangle(lower=True),
    aten.triu: _triangle(lower=False),
}
