"""Every access of a kernel, written over the block number, the loop counters and the lanes alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count

import sympy
import torch

from nautilus.ir import affine
from nautilus.ir.build import TRUE, const, substitute
from nautilus.ir.expr import Axis, Const, Expr, Fetch, Load, Map, Tensor, in_order, walk
from nautilus.ir.sizes import Size, ceil_div, normal
from nautilus.ir.tile import (
    BLOCK,
    Assign,
    Enter,
    First,
    Inside,
    Kernel,
    Loop,
    Statement,
    Store,
    Var,
    When,
    expressions,
    statements,
)

_ANY_COUNT = 2**40  # steps of a loop whose length nothing bounds


@dataclass(frozen=True)
class Access:
    """`tensor` is touched at `offset` for each point of `axes` where `live` holds. The first axis is the block.

    In these expressions a Fetch is a loaded integer, and a Load stands for a value that is not followed.
    """

    tensor: Tensor
    offset: Expr
    live: Expr
    axes: tuple[Axis, ...]
    store: Store | None

    def twin(self) -> "Access":
        """The same access at a point of its own."""
        axes = {axis: Axis(f"other {axis.name}", axis.size) for axis in self.axes}
        offset, live = (substitute(part, axes) for part in (self.offset, self.live))
        return Access(self.tensor, offset, live, tuple(axes.values()), self.store)


def accesses(kernel: Kernel, sizes: Mapping[sympy.Symbol, int]) -> list[Access]:
    """The kernel's loads and stores in program order, with the given symbols replaced by their values."""
    tracer = _Tracer(kernel, sizes)
    block = Axis("block", tracer.size(kernel.blocks))
    tracer.trace(kernel.body, {BLOCK: block}, (block,), TRUE)
    return tracer.found if block.size != 0 else []


def with_sizes(tensor: Tensor, sizes: Mapping[sympy.Symbol, int]) -> Tensor:
    shape, strides = (tuple(_given(size, sizes) for size in part) for part in (tensor.shape, tensor.strides))
    return Tensor(tensor.name, shape, tensor.dtype, strides)


def _given(size: Size, sizes: Mapping[sympy.Symbol, int]) -> Size:
    return size if isinstance(size, int) else normal(size.xreplace(sizes))


class _Tracer:
    def __init__(self, kernel: Kernel, sizes: Mapping[sympy.Symbol, int]) -> None:
        self.found: list[Access] = []
        self._kernel, self._sizes = kernel, sizes
        self._lanes = {axis: Axis(f"lane of {axis.name}", tile) for axis, tile in kernel.tiles.items() if tile > 1}
        self._numbers = count()

    def size(self, size: Size) -> Size:
        return _given(size, self._sizes)

    def trace(self, body: tuple[Statement, ...], outer: dict[Expr, Expr], around: tuple[Axis, ...], live: Expr) -> None:
        """`outer` gives the axes and the integer variables their values, and `around` is the block and the counters."""
        scope = dict(outer)
        for statement in body:
            value = _Values(self, scope, around)
            for node in walk(*expressions(statement)):
                if isinstance(node, Fetch):
                    self._touch(node.tensor, value(node.offset), live & value(node.mask), around + self.lanes(node))
            match statement:
                case Enter(axis, start):
                    scope[axis] = value(start) + self._lanes.get(axis, 0)
                case Assign(var, assigned) if not var.dtype.is_floating_point:
                    scope[var] = value(assigned)
                case Store(tensor, offset, stored, mask):
                    axes = around + self.lanes(offset, stored, mask)
                    self._touch(tensor, value(offset), live & value(mask), axes, statement)
                case Loop(axis, start, stop, inner):
                    first, last, tile = value(start), value(stop), self._kernel.tiles[axis]
                    length = affine.bounds(last - first)
                    steps = _ANY_COUNT if length is None else ceil_div(length[1], tile)
                    if not isinstance(steps, int) or steps > 0:
                        counter = Axis(f"step {next(self._numbers)} along {axis.name}", steps)
                        begin, deeper = first + counter * tile, (*around, counter)
                        entered = {axis: begin + self._lanes.get(axis, 0)}
                        changing = self._changed(inner, scope, deeper)
                        self.trace(inner, scope | changing | entered, deeper, live & (begin < last))
                case When(condition, inner):
                    self.trace(inner, scope, around, live & value(condition))
            if isinstance(statement, Loop | When):
                scope |= self._changed(statement.body, scope, around)

    def _touch(self, tensor: Tensor, at: Expr, live: Expr, axes: tuple[Axis, ...], store: Store | None = None) -> None:
        self.found.append(Access(with_sizes(tensor, self._sizes), at, live, axes, store))

    def _changed(
        self, body: tuple[Statement, ...], scope: Mapping[Expr, Expr], around: tuple[Axis, ...]
    ) -> dict[Expr, Expr]:
        assigned = (statement.var for statement in statements(body) if isinstance(statement, Assign))
        return {var: self.unknown(var, around) for var in assigned if var in scope}

    def lanes(self, *exprs: Expr) -> tuple[Axis, ...]:
        spanned = in_order({axis for expr in exprs for axis in self._kernel.span(expr)})
        return tuple(self._lanes[axis] for axis in spanned)

    def unknown(self, expr: Expr, around: tuple[Axis, ...]) -> Expr:
        axes = around + self.lanes(expr)
        return Load(Tensor.dense(f"unknown{next(self._numbers)}", (axis.size for axis in axes), expr.dtype), axes)


class _Values:
    """The integer and boolean expressions of one statement, with axes and variables replaced by their values."""

    def __init__(self, tracer: _Tracer, scope: Mapping[Expr, Expr], around: tuple[Axis, ...]) -> None:
        self._tracer, self._scope, self._around = tracer, scope, around
        self._done: dict[Expr, Expr] = {}

    def __call__(self, expr: Expr) -> Expr:
        if expr not in self._done:
            self._done[expr] = self._value(expr)
        return self._done[expr]

    def _value(self, expr: Expr) -> Expr:
        if isinstance(expr, Axis | Var):
            return self._scope[expr]
        if isinstance(expr, Inside):
            return self._scope[expr.axis] < self._tracer.size(expr.axis.size)
        if isinstance(expr, First):
            return substitute(self._scope[expr.axis], dict.fromkeys(self._tracer.lanes(expr.axis), const(0)))
        if isinstance(expr, Const):
            return const(self._tracer.size(expr.value)) if expr.dtype == torch.int64 else expr
        if isinstance(expr, Map | Fetch) and not any(arg.dtype.is_floating_point for arg in expr.args):
            return expr.with_args(tuple(map(self, expr.args)))
        return self._tracer.unknown(expr, self._around)
