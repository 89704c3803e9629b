"""The values of an FX graph while it is lifted. A view is only a change of index."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from nautilus.errors import Unsupported
from nautilus.ir.algebra import axes_of
from nautilus.ir.build import TRUE, cast, const, flatten, substitute, unflatten, widen
from nautilus.ir.expr import Axis, Expr, Load, Tensor
from nautilus.ir.ops import arithmetic_type, holds_exactly
from nautilus.ir.sizes import Size, product

Shape: TypeAlias = tuple[Size, ...]
Index: TypeAlias = tuple[Expr, ...]
Body: TypeAlias = Callable[[Index], Expr]


def index_of(axes: Sequence[Axis]) -> Index:
    return tuple(const(0) if axis.size == 1 else axis for axis in axes)


@dataclass(frozen=True)
class Patch:
    """`value[index] = body` at each point of `axes` where `mask` holds."""

    axes: tuple[Axis, ...]
    index: Index
    body: Expr
    mask: Expr = TRUE


@dataclass(frozen=True)
class Value:
    """A tensor as `body` over `axes_of(shape)`: a load, unless it lies on the host and is computed where it is used.

    `patched` says that it equals another value but for one patch.
    """

    shape: Shape
    dtype: torch.dtype
    body: Expr
    patched: tuple[Value, Patch] | None = field(default=None, compare=False)

    @classmethod
    def over(cls, shape: Sequence[Size], dtype: torch.dtype, body: Body) -> Value:
        return cls(tuple(shape), dtype, body(index_of(axes_of(shape))))

    @classmethod
    def of(cls, tensor: Tensor) -> Value:
        return cls.over(tensor.shape, tensor.dtype, lambda index: Load(tensor, index))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def tensor(self) -> Tensor | None:
        """The tensor of which this is a view."""
        return self.body.tensor if isinstance(self.body, Load) else None

    def dim(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def raw(self, index: Sequence[Expr]) -> Expr:
        return substitute(self.body, dict(zip(axes_of(self.shape), index, strict=True)))

    def at(self, index: Sequence[Expr]) -> Expr:
        """The element in its arithmetic type. A longer index broadcasts."""
        trailing = index[len(index) - self.rank :]
        return widen(self.raw([const(0) if size == 1 else i for i, size in zip(trailing, self.shape, strict=True)]))

    def viewed(self, shape: Sequence[Size], source: Callable[[Index], Sequence[Expr]]) -> Value:
        """The view of this shape whose element at an index is our element at `source(index)`."""
        return Value.over(shape, self.dtype, lambda index: self.raw(source(index)))

    def reshaped(self, shape: Sequence[Size]) -> Value:
        return self.viewed(shape, lambda index: reindex(index, tuple(shape), self.shape))


def reindex(index: Index, shape: Shape, other: Shape) -> Index:
    """The same element's index in a reshape. Runs of dimensions with equal products are converted apart."""
    result: list[Expr] = []
    start = 0
    for end in range(1, len(shape)):
        count, done = product(shape[start:end]), len(result)
        stop = next((n for n in range(done, len(other) + 1) if product(other[done:n]) == count), None)
        if stop is not None and count != 0:
            result += unflatten(flatten(index[start:end], shape[start:end]), other[done:stop])
            start = end
    return (*result, *unflatten(flatten(index[start:], shape[start:]), other[len(result) :]))


def replaced(index: Sequence[Expr], dim: int, *by: Expr) -> Index:
    """`index` with `by` in place of entry `dim`. The index of a scalar has no entries and stays so."""
    return (*index[:dim], *by, *index[dim + 1 :]) if index else ()


def element(operand: Any, index: Index, dtype: torch.dtype) -> Expr:
    """An element of a tensor, or a number, in the arithmetic type of `dtype`."""
    wide = arithmetic_type(dtype)
    if isinstance(operand, Value | Expr):
        return cast(operand.at(index) if isinstance(operand, Value) else operand, wide)
    if isinstance(operand, complex):
        raise Unsupported("it takes a complex number")
    return const(operand, wide)


def rounded(operand: Any, index: Index, dtype: torch.dtype) -> Expr:
    """As `element`, but exactly what a tensor of `dtype` would hold."""
    if isinstance(operand, Value) and holds_exactly(dtype, operand.dtype):
        return element(operand, index, dtype)
    if isinstance(operand, float) and dtype == torch.float32:
        return const(operand, dtype)
    return widen(cast(element(operand, index, dtype), dtype))
