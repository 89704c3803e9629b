"""Scalar expressions. They are immutable and interned, so equal expressions are one object.

Make them with `nautilus.ir.build`, which simplifies and checks types; the classes here only intern.
"""

from __future__ import annotations

import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import torch

from nautilus.ir.sizes import Size, contiguous_strides, product

Number: TypeAlias = bool | int | float | Size
Operand: TypeAlias = "Expr | Number"


@dataclass(frozen=True)
class Tensor:
    """A named array in memory. The name is a Python identifier, unique in its program."""

    name: str
    shape: tuple[Size, ...]
    dtype: torch.dtype
    strides: tuple[Size, ...]
    on_host: bool = False  # one number in CPU memory, which a kernel takes by value

    @classmethod
    def dense(cls, name: str, shape: Iterable[Size], dtype: torch.dtype) -> Tensor:
        shape = tuple(shape)
        return cls(name, shape, dtype, contiguous_strides(shape))

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def span(self) -> Size:
        """Elements from the first to the last, holes included."""
        if self.numel == 0:
            return 0
        return product([1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))])


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_interning = threading.Lock()


class Expr:
    """A scalar that depends on the axes in `free`. `order` is a sort key that is the same in every process."""

    args: tuple[Expr, ...]
    dtype: torch.dtype
    free: frozenset[Axis]
    order: int

    @classmethod
    def _intern(cls, args: tuple[Expr, ...], dtype: torch.dtype, binds: Axis | None = None, /, **fields: Any) -> Self:
        key = (cls, args, dtype, *(repr(v) if isinstance(v, float) else v for v in fields.values()))
        node: Self | None = _interned.get(key)
        if node is not None:
            return node
        node = object.__new__(cls)
        vars(node).update(fields, args=args, dtype=dtype)
        node.free = node._own_axes().union(*(arg.free for arg in args)) - {binds}
        label = zlib.crc32(f"{cls.__name__}{dtype}{node._label()}".encode())
        node.order = hash((label, *(arg.order for arg in args)))
        with _interning:
            first: Self = _interned.setdefault(key, node)
        return first

    def _own_axes(self) -> frozenset[Axis]:
        return frozenset()

    def _label(self) -> str:
        return ""

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        """The same operation on other operands, simplified."""
        return self

    def __repr__(self) -> str:
        from nautilus.ir.printer import show

        return show(self)

    def __add__(self, other: Operand) -> Expr:
        return _apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return _apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return _apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return _apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return _apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return _apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return _apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return _apply("div", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return _apply("floordiv", self, other)

    def __mod__(self, other: Operand) -> Expr:
        return _apply("mod", self, other)

    def __neg__(self) -> Expr:
        return _apply("neg", self)

    def __and__(self, other: Operand) -> Expr:
        return _apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return _apply("or", self, other)

    def __invert__(self) -> Expr:
        return _apply("not", self)

    def __lt__(self, other: Operand) -> Expr:
        return _apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return _apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return _apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return _apply("le", other, self)


def _build() -> Any:
    from nautilus.ir import build  # it imports this module

    return build


def _apply(op: str, *operands: Operand) -> Expr:
    result: Expr = _build().apply(op, *operands)
    return result


class Const(Expr):
    """A number. An int64 constant may be a symbolic size. A float is held in double precision."""

    value: Any

    def __new__(cls, value: Number, dtype: torch.dtype) -> Self:
        return cls._intern((), dtype, value=value)

    def _label(self) -> str:
        return str(self.value)


class Axis(Expr):
    """An int64 index that runs over `range(size)`."""

    name: str
    size: Size

    def __new__(cls, name: str, size: Size) -> Self:
        return cls._intern((), torch.int64, name=name, size=size)

    def _own_axes(self) -> frozenset[Axis]:
        return frozenset({self})

    def _label(self) -> str:
        return f"{self.name}{self.size}"


class Load(Expr):
    """`tensor[index]`, with one int64 index a dimension. Out of range, it is an unspecified value and no error."""

    tensor: Tensor

    def __new__(cls, tensor: Tensor, index: tuple[Expr, ...]) -> Self:
        return cls._intern(index, tensor.dtype, tensor=tensor)

    def _label(self) -> str:
        return self.tensor.name

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Load(self.tensor, args)


class Fetch(Expr):
    """A load with the layout folded in: the element `offset` past the tensor's first, or 0 where `mask` is false."""

    tensor: Tensor

    def __new__(cls, tensor: Tensor, offset: Expr, mask: Expr) -> Self:
        return cls._intern((offset, mask), tensor.dtype, tensor=tensor)

    @property
    def offset(self) -> Expr:
        return self.args[0]

    @property
    def mask(self) -> Expr:
        return self.args[1]

    def _label(self) -> str:
        return self.tensor.name

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        never = isinstance(args[1], Const) and not args[1].value
        return _build().const(0, self.dtype) if never else Fetch(self.tensor, *args)


class Map(Expr):
    """An operator of `nautilus.ir.ops.OPERATORS` on its operands."""

    op: str

    def __new__(cls, op: str, args: tuple[Expr, ...], dtype: torch.dtype) -> Self:
        return cls._intern(args, dtype, op=op)

    def _label(self) -> str:
        return self.op

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        result: Expr = _build().apply(self.op, *args, dtype=self.dtype)
        return result


class Reduce(Expr):
    """A reducer of `nautilus.ir.ops.REDUCERS` over one axis, whose name is canonical.

    `operands` is bfloat16 or float16 on a sum whose terms eager holds in that type. If the body is a product, its
    two sides may then be rounded to that type on their way to the tensor cores.
    """

    op: str
    axis: Axis
    operands: torch.dtype | None

    def __new__(cls, op: str, axis: Axis, body: Expr, dtype: torch.dtype, operands: torch.dtype | None) -> Self:
        return cls._intern((body,), dtype, axis, op=op, axis=axis, operands=operands)

    @property
    def body(self) -> Expr:
        return self.args[0]

    def _label(self) -> str:
        return f"{self.op}{self.axis.order}{self.operands}"

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        result: Expr = _build().reduce(self.op, self.axis, args[0], self.operands)
        return result


class Series(Expr):
    """Element `at` of what an operation of `nautilus.ir.series.SERIES` makes of `terms` along `axis`.

    The axis is bound in the terms, and its name is canonical.
    """

    op: str
    axis: Axis

    def __new__(cls, op: str, axis: Axis, at: Expr, *terms: Expr) -> Self:
        return cls._intern((at, *terms), terms[-1].dtype, axis, op=op, axis=axis)

    @property
    def at(self) -> Expr:
        return self.args[0]

    @property
    def terms(self) -> tuple[Expr, ...]:
        return self.args[1:]

    def _label(self) -> str:
        return f"{self.op}{self.axis.order}"

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        result: Expr = _build().series(self.op, self.axis, *args)
        return result


def is_map(expr: Expr, *ops: str) -> bool:
    return isinstance(expr, Map) and expr.op in ops


def is_const(expr: Expr, value: Number) -> bool:
    return isinstance(expr, Const) and bool(expr.value == value)


def walk(*roots: Expr, enter: Callable[[Expr], bool] = lambda _: True) -> Iterator[Expr]:
    """Each distinct node once, operands first. The operands of a node that `enter` refuses are passed over."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, finished = stack.pop()
        if finished:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node.args and enter(node):
                stack.extend((arg, False) for arg in reversed(node.args))


def tensors_read(*roots: Expr) -> list[Tensor]:
    return list(dict.fromkeys(node.tensor for node in walk(*roots) if isinstance(node, Load | Fetch)))


def in_order(axes: Iterable[Axis]) -> list[Axis]:
    """Axes by name. A set of nodes iterates in an order that differs from run to run."""
    return sorted(axes, key=lambda axis: (len(axis.name), axis.name, axis.order))


def reduces(expr: Expr) -> bool:
    return any(isinstance(node, Reduce) for node in walk(expr))


def outside_reductions(*roots: Expr) -> list[Expr]:
    """The nodes down to the outermost reductions, those included."""
    return list(walk(*roots, enter=lambda node: not isinstance(node, Reduce)))
