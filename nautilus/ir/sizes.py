"""Sizes: plain integers where they are known, sympy expressions where they are not."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol, TypeAlias

import sympy

# A symbol that stands for a length is declared `positive`; any other integer argument is only `integer`.
Size: TypeAlias = int | sympy.Expr


def normal(size: Size) -> Size:
    """The one spelling of a size, so that equal sizes compare equal."""
    if isinstance(size, int):
        return size
    expanded = _expand(size)
    return int(expanded) if expanded.is_Integer else expanded


_expand = lru_cache(maxsize=1 << 14)(sympy.expand)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result *= size
    return normal(result)


def contiguous_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


def at_most(low: Size, high: Size) -> bool:
    """Whether `low <= high` for every value of the symbols. False may only mean unproved."""
    gap = high - low
    return gap >= 0 if isinstance(gap, int | float) else _nonnegative(gap)


@lru_cache(maxsize=1 << 14)
def _nonnegative(gap: sympy.Expr) -> bool:
    from_zero = {s: sympy.Dummy(integer=True, nonnegative=True) + 1 for s in gap.free_symbols if s.is_positive}
    return bool(sympy.expand(gap.xreplace(from_zero)).is_nonnegative)


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` if that is a whole number for every value of the symbols."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    return _symbolic_quotient(size, divisor)


@lru_cache(maxsize=1 << 14)
def _symbolic_quotient(size: Size, divisor: Size) -> Size | None:
    quotient = sympy.cancel(sympy.sympify(size) / divisor)
    return normal(quotient) if quotient.is_integer else None


def ceil_div(size: Size, divisor: int) -> Size:
    if isinstance(size, int):
        return -(-size // divisor)
    return normal(sympy.floor((size + divisor - 1) / divisor))


def power_of_two_above(number: int) -> int:
    """The least power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


class Sized(Protocol):
    @property
    def size(self) -> Size: ...


@dataclass(frozen=True)
class Bucket:
    """The sizes that one schedule serves: tuned at `hints`, and right up to each hint's next power of two."""

    hints: Mapping[sympy.Symbol, int] = field(default_factory=dict)

    def typical(self, size: Size) -> int:
        return size if isinstance(size, int) else int(size.xreplace(self.hints))

    def volume(self, axes: Iterable[Sized]) -> int:
        """The typical number of points that some axes span."""
        return math.prod(self.typical(axis.size) for axis in axes)

    def limit(self, symbol: sympy.Symbol) -> int:
        """The largest magnitude that the symbol may take."""
        return power_of_two_above(abs(self.hints[symbol]))

    def largest(self, size: Size) -> int:
        """A bound on the magnitude of `size` anywhere in the bucket."""
        if isinstance(size, int):
            return abs(size)
        return int(sympy.ceiling(self._magnitude(size)))

    def _magnitude(self, size: sympy.Expr) -> sympy.Expr:
        if size.is_Symbol:
            return sympy.Integer(self.limit(size))
        if size.is_Number:
            return abs(size)
        if size.is_Pow and size.exp.is_negative:
            return sympy.Integer(1)
        parts = [self._magnitude(part) for part in size.args]
        if size.is_Add or size.is_Mul or size.is_Pow:
            return size.func(*parts)
        return sympy.ceiling(max(parts))  # floor, ceiling, Mod, Min and Max stay within their arguments
