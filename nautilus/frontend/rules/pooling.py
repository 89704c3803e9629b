"""Max and average pooling and their gradients, as reductions over a window."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import sympy
import torch

from nautilus.errors import Unsupported
from nautilus.frontend.builder import Operation
from nautilus.frontend.values import Body, Index, Shape, Value
from nautilus.ir.build import TRUE, apply, cast, const, flatten, fresh_axis, joined, reduce, unflatten, where
from nautilus.ir.expr import Expr
from nautilus.ir.ops import identity
from nautilus.ir.sizes import Size, at_most, ceil_div, exact_quotient, normal, product

aten = torch.ops.aten


@dataclass(frozen=True)
class Window(ABC):
    """Which inputs each output pools, along the last dimensions. Their sizes are `extent` and `outputs`."""

    extent: Shape
    outputs: Shape

    @property
    def rank(self) -> int:
        return len(self.extent)

    @property
    @abstractmethod
    def taps(self) -> Shape:
        """How many elements a window looks at, along each dimension."""

    @abstractmethod
    def source(self, i: Index, tap: Expr) -> Index:
        """The element under one tap of the window of output `i`."""

    @abstractmethod
    def holds(self, i: Index, at: Index) -> Expr:
        """Whether the element under a tap takes part."""

    @abstractmethod
    def summed_back(self, i: Index, term: Body) -> Expr:
        """The sum of `term` over the outputs whose windows reach across input `i`."""

    @abstractmethod
    def divisor(self, i: Index) -> Expr:
        """Of the average at output `i`."""

    def winner(self, i: Index, tap: Expr) -> Index:
        """Where eager finds the maximum, given the first tap that has it."""
        return self.source(i, tap)[-self.rank :]

    def reduced(self, reducer: str, term: Body, i: Index, outside: float = 0) -> Expr:
        tap = fresh_axis(product(self.taps))
        at = self.source(i, tap)
        return reduce(reducer, tap, where(self.holds(i, at), term(at), outside))


@dataclass(frozen=True)
class Sliding(Window):
    """One window that moves in equal steps."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    counts_padding: bool = False
    fixed_divisor: int | None = None

    @property
    def taps(self) -> Shape:
        # With `ceil_mode`, a kernel may be far larger than its input.
        sides = zip(self.kernel, self.extent, self.padding, strict=True)
        return tuple(min(k, size + pad) if isinstance(size, int) else k for k, size, pad in sides)

    def source(self, i: Index, tap: Expr) -> Index:
        return self.under(i, unflatten(tap, self.taps))

    def under(self, i: Index, tap: Sequence[Expr]) -> Index:
        """As `source`, for a tap that is given along each dimension."""
        steps = zip(i[-self.rank :], tap, self.stride, self.padding, self.dilation, strict=True)
        return (*i[: -self.rank], *(at * stride - pad + k * gap for at, k, stride, pad, gap in steps))

    def holds(self, i: Index, at: Index) -> Expr:
        return _inside(at, self.extent)

    def summed_back(self, i: Index, term: Body) -> Expr:
        reach = [(k - 1) * gap + 1 for k, gap in zip(self.taps, self.dilation, strict=True)]
        # Each dimension goes through the windows within reach or, if dilation makes those more, through the taps.
        windows = [ceil_div(span, stride) for span, stride in zip(reach, self.stride, strict=True)]
        counts = list(map(min, windows, self.taps))
        which, at = fresh_axis(product(counts)), list(i[: -self.rank])
        covered: Expr = TRUE
        for dim, back in enumerate(unflatten(which, counts)):
            position, stride = i[dim - self.rank] + self.padding[dim], self.stride[dim]
            if counts[dim] == windows[dim]:
                at.append(position // stride - back)
                covered &= position - at[-1] * stride < reach[dim]
            else:
                start = position - back * self.dilation[dim]
                at.append(start // stride)
                covered &= apply("eq", start % stride, 0)
        return reduce("sum", which, where(covered & _inside(at, self.outputs), term(tuple(at)), 0))

    def divisor(self, i: Index) -> Expr:
        count = const(1)
        for at, size, windows, k, stride, pad in zip(
            i[-self.rank :], self.extent, self.outputs, self.kernel, self.stride, self.padding, strict=True
        ):
            start, margin = at * stride - pad, pad if self.counts_padding else 0
            all_whole = margin == pad and at_most((windows - 1) * stride + k, size + 2 * pad)
            count *= k if all_whole else apply("min", start + k, size + margin) - apply("max", start, -margin)
        return const(self.fixed_divisor) if self.fixed_divisor else count

    def winner(self, i: Index, tap: Expr) -> Index:
        # The padding wins only a tie, which eager gives to the first element inside.
        return tuple(where(p < 0, p % gap, p) for p, gap in zip(super().winner(i, tap), self.dilation, strict=True))


@dataclass(frozen=True)
class Adaptive(Window):
    """The inputs and the outputs each divide one length evenly, and an output pools the inputs that it overlaps."""

    @property
    def taps(self) -> Shape:
        return tuple(map(_most_overlapped, self.extent, self.outputs))

    def _spans(self, i: Index) -> list[tuple[Expr, Expr]]:
        sides = zip(i[-self.rank :], self.extent, self.outputs, strict=True)
        return [(at * size // count, ((at + 1) * size - 1) // count + 1) for at, size, count in sides]

    def source(self, i: Index, tap: Expr) -> Index:
        steps = zip(self._spans(i), unflatten(tap, self.taps), strict=True)
        return (*i[: -self.rank], *(start + k for (start, _), k in steps))

    def holds(self, i: Index, at: Index) -> Expr:
        return joined("and", (p < end for p, (_, end) in zip(at[-self.rank :], self._spans(i), strict=True)), TRUE)

    def summed_back(self, i: Index, term: Body) -> Expr:
        return Adaptive(self.outputs, self.extent).reduced("sum", term, i)  # overlapping is mutual

    def divisor(self, i: Index) -> Expr:
        return joined("mul", (end - start for start, end in self._spans(i)), const(1))


def _most_overlapped(size: Size, count: Size) -> Size:
    """A bound on how many of `size` equal parts one of `count` equal parts overlaps."""
    common = math.gcd(size, count) if isinstance(size, int) and isinstance(count, int) else 1
    return exact_quotient(size, count) or normal(sympy.floor(sympy.sympify(size - common - 1) / count) + 2)


def _inside(index: Sequence[Expr], extent: Shape) -> Expr:
    bounds = ((at >= 0) & (at < size) for at, size in zip(index[-len(extent) :], extent, strict=True))
    return joined("and", bounds, TRUE)


def _sliding(
    extent: Shape, outputs: Shape, kernel: Any, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Sliding:
    lists = ([n] if isinstance(n, int) else list(n) for n in (kernel, stride or kernel, padding, dilation))
    kernel, stride, padding, dilation = (sizes * (len(extent) // len(sizes)) for sizes in lists)
    return Sliding(extent, outputs, kernel, stride, padding, dilation, *rest)


def _of_maximum(extent: Shape, outputs: Shape, *args: Any) -> Window:
    return _sliding(extent, outputs, *args[:4])


def _of_average(extent: Shape, outputs: Shape, *args: Any) -> Window:
    return _sliding(extent, outputs, *args[:3], 1, *args[-2:])


def _adaptive(extent: Shape, outputs: Shape, *_: Any) -> Window:
    if 0 in (*extent, *outputs):
        raise Unsupported("it pools an empty dimension")
    return Adaptive(extent, outputs)


def _max_pool(op: Operation, window: Window, x: Value) -> tuple[Value, Value]:
    lowest = identity("max", x.dtype)

    def position(i: Index) -> Expr:
        return flatten(window.winner(i, window.reduced("argmax", x.at, i, lowest)), window.extent)

    best = op.result(lambda i: window.reduced("max", x.at, i, lowest))
    # A backward pass can save the positions in a type that is narrower than eager's.
    fitting = (t for t in (torch.int16, torch.int32) if at_most(product(window.extent), torch.iinfo(t).max))
    narrow = op.part("position", op.shape, next(fitting, torch.int64), position)
    return best, op.result(narrow.at, 1, "index")


def _max_pool_backward(op: Operation, window: Window, grad: Value, *args: Any) -> Value:
    winners = args[-1]

    def body(i: Index) -> Expr:
        here = flatten(i[-window.rank :], window.extent)
        return window.summed_back(i, lambda at: where(apply("eq", winners.at(at), here), grad.at(at), 0))

    return op.result(body)


def _averaged(total: Expr, window: Window, i: Index) -> Expr:
    return apply("div" if total.dtype.is_floating_point else "truncdiv", total, cast(window.divisor(i), total.dtype))


def _avg_pool(op: Operation, window: Window, x: Value) -> Value:
    return op.result(lambda i: _averaged(window.reduced("sum", x.at, i), window, i))


def _avg_pool_backward(op: Operation, window: Window, grad: Value, *_: Any) -> Value:
    return op.result(lambda i: window.summed_back(i, lambda at: _averaged(grad.at(at), window, at)))


def _rules(name: str, window: Callable[..., Window], pool: Callable[..., Any], gradient: Callable[..., Any]) -> Any:
    """For an operator and its gradient in two and three dimensions. `window` takes what follows their tensors."""

    def forward(rank: int, op: Operation, x: Value, *args: Any) -> Any:
        return pool(op, window(x.shape[-rank:], op.shape[-rank:], *args), x)

    def backward(rank: int, op: Operation, grad: Value, x: Value, *args: Any) -> Any:
        return gradient(op, window(x.shape[-rank:], grad.shape[-rank:], *args), grad, *args)

    ways: dict[str, Callable[..., Any]] = {name: forward, f"{name}_backward": backward}
    return {getattr(aten, way.format(rank)): partial(rule, rank) for way, rule in ways.items() for rank in (2, 3)}


RULES: dict[Any, Callable[..., Any]] = {
    **_rules("max_pool{}d_with_indices", _of_maximum, _max_pool, _max_pool_backward),
    **_rules("adaptive_max_pool{}d", _adaptive, _max_pool, _max_pool_backward),
    **_rules("avg_pool{}d", _of_average, _avg_pool, _avg_pool_backward),
    **_rules("_adaptive_avg_pool{}d", _adaptive, _avg_pool, _avg_pool_backward),
}
