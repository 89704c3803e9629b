"""Max and average pooling and their gradients, as reductions over a window."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from nautilus.frontend.builder import Operation
from nautilus.frontend.values import Index, Shape, Value
from nautilus.ir.build import TRUE, apply, cast, const, flatten, fresh_axis, joined, reduce, unflatten, where
from nautilus.ir.expr import Expr
from nautilus.ir.ops import identity
from nautilus.ir.sizes import ceil_div, product

aten = torch.ops.aten


@dataclass(frozen=True)
class Window:
    """A window that slides over the last dimensions of a tensor, whose sizes are `extent`."""

    extent: Shape
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @classmethod
    def over(cls, x: Value, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> "Window":
        lists = ([n] if isinstance(n, int) else list(n) for n in (kernel, stride or kernel, padding, dilation))
        return cls(x.shape[-rank:], *(sizes * (rank // len(sizes)) for sizes in lists))

    @property
    def rank(self) -> int:
        return len(self.extent)

    def source(self, i: Index, tap: Expr) -> Index:
        """The element under one tap of the window of output `i`."""
        steps = zip(i[-self.rank :], unflatten(tap, self.kernel), self.stride, self.padding, self.dilation, strict=True)
        return (*i[: -self.rank], *(at * stride - pad + k * gap for at, k, stride, pad, gap in steps))

    def reduced(self, reducer: str, x: Value, i: Index, outside: float) -> Expr:
        tap = fresh_axis(product(self.kernel))
        at = self.source(i, tap)
        return reduce(reducer, tap, where(_inside(at, self.extent), x.at(at), outside))

    def summed_back(self, i: Index, outputs: Shape, term: Callable[[Index], Expr]) -> Expr:
        """The sum of `term` over the outputs whose windows reach across input `i`."""
        reach = [(k - 1) * gap + 1 for k, gap in zip(self.kernel, self.dilation, strict=True)]
        counts = [ceil_div(span, stride) for span, stride in zip(reach, self.stride, strict=True)]
        which, at = fresh_axis(product(counts)), list(i[: -self.rank])
        covered: Expr = TRUE
        for dim, back in enumerate(unflatten(which, counts)):
            position = i[dim - self.rank] + self.padding[dim]
            at.append(position // self.stride[dim] - back)
            covered &= position - at[-1] * self.stride[dim] < reach[dim]
        return reduce("sum", which, where(covered & _inside(at, outputs[-self.rank :]), term(tuple(at)), 0))

    def divisor(self, i: Index, with_padding: bool, override: int | None, dtype: torch.dtype) -> Expr:
        count = const(1)
        for at, size, k, stride, pad in zip(
            i[-self.rank :], self.extent, self.kernel, self.stride, self.padding, strict=True
        ):
            start, margin = at * stride - pad, pad if with_padding else 0
            count *= apply("min", start + k, size + margin) - apply("max", start, -margin)
        return cast(const(override) if override else count, dtype)


def _inside(index: Sequence[Expr], extent: Shape) -> Expr:
    bounds = ((at >= 0) & (at < size) for at, size in zip(index[-len(extent) :], extent, strict=True))
    return joined("and", bounds, TRUE)


def _max_pool(rank: int, op: Operation, x: Value, *args: Any) -> tuple[Value, Value]:
    window, lowest = Window.over(x, rank, *args[:4]), identity("max", x.dtype)

    def position(i: Index) -> Expr:
        at = window.source(i, window.reduced("argmax", x, i, lowest))[-rank:]
        # The padding wins only a tie, which eager gives to the first element inside.
        inside = [where(p < 0, p % gap, p) for p, gap in zip(at, window.dilation, strict=True)]
        return flatten(inside, window.extent)

    return op.result(lambda i: window.reduced("max", x, i, lowest)), op.result(position, 1, "index")


def _max_pool_backward(rank: int, op: Operation, grad: Value, x: Value, *args: Any) -> Value:
    window, winners = Window.over(x, rank, *args[:4]), args[-1]

    def body(i: Index) -> Expr:
        here = flatten(i[-rank:], window.extent)
        return window.summed_back(i, grad.shape, lambda at: where(apply("eq", winners.at(at), here), grad.at(at), 0))

    return op.result(body)


def _averaged(total: Expr, window: Window, i: Index, args: Sequence[Any]) -> Expr:
    divisor = window.divisor(i, args[-2], args[-1], total.dtype)
    return apply("div" if total.dtype.is_floating_point else "truncdiv", total, divisor)


def _avg_pool(rank: int, op: Operation, x: Value, *args: Any) -> Value:
    window = Window.over(x, rank, *args[:3])
    return op.result(lambda i: _averaged(window.reduced("sum", x, i, 0), window, i, args))


def _avg_pool_backward(rank: int, op: Operation, grad: Value, x: Value, *args: Any) -> Value:
    window = Window.over(x, rank, *args[:3])
    return op.result(lambda i: window.summed_back(i, grad.shape, lambda at: _averaged(grad.at(at), window, at, args)))


_FAMILIES: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
}
RULES: dict[Any, Callable[..., Any]] = {
    getattr(aten, name.format(rank)): partial(rule, rank) for name, rule in _FAMILIES.items() for rank in (2, 3)
}
