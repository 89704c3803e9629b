"""Scans, sorting and top-k. A sort orders integer keys, each of which holds a value and its position."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from nautilus import recurrences
from nautilus.errors import Unsupported
from nautilus.frontend.builder import Operation
from nautilus.frontend.values import Body, Index, Shape, Value, element, replaced, rounded
from nautilus.ir.build import apply, cast, const, fresh_axis, reduce, series, where
from nautilus.ir.expr import Expr
from nautilus.ir.ops import REDUCERS, arithmetic_type, identity
from nautilus.ir.sizes import Size, at_most, ceil_div, exact_quotient, product

aten = torch.ops.aten
LONGEST_SERIAL, ENOUGH_ROWS, MOST_RANKS, CHUNK = 1 << 15, 128, 4096, 4096
MOST_PASSED_OVER = 256  # beyond this, sorting is more work than PyTorch's selection


def _along(kind: str, length: Size, dim: int, *terms: Body) -> Body:
    def body(i: Index) -> Expr:
        axis = fresh_axis(length)
        return series(kind, axis, i[dim] if i else const(0), *(term(replaced(i, dim, axis)) for term in terms))

    return body


def _is_serial(x: Value, dim: int, longest: int) -> bool:
    """Whether the rows are so long and few that one block for each would leave the GPU idle."""
    length, rows = x.shape[dim], product(replaced(x.shape, dim))  # type: ignore[arg-type]
    return isinstance(length, int) and length > longest and isinstance(rows, int) and rows < ENOUGH_ROWS


def _chunked(body: Body, dim: int, length: Size, chunk: int, padding: float) -> Body:
    """`body` with two dimensions for `dim`: the chunk, and the place in it."""

    def in_chunk(i: Index) -> Expr:
        at = i[dim] * chunk + i[dim + 1]
        own = body((*i[:dim], at, *i[dim + 2 :]))
        return own if exact_quotient(length, chunk) else where(at < length, own, padding)

    return in_chunk


def _scanned(kind: str, x: Value, dim: int, *terms: Body) -> Body:
    dim = x.dim(dim)
    if x.rank and _is_serial(x, dim, LONGEST_SERIAL):
        raise Unsupported(f"it scans fewer than {ENOUGH_ROWS} rows of more than {LONGEST_SERIAL} elements")
    return _along(kind, x.shape[dim] if x.rank else 1, dim, *terms)


def _running(kind: str, op: Operation, x: Value, dim: int, *_: Any) -> Value:
    if op.dtype == torch.bool:
        raise Unsupported("it accumulates truth values")
    several = x.rank > 1 and x.shape[dim] != product(x.shape)  # PyTorch scans a single row in one pass
    if several and kind in REDUCERS and not op.on_host and _is_serial(x, x.dim(dim), LONGEST_SERIAL):
        return _in_chunks(kind, op, x, x.dim(dim))
    return op.result(_scanned(kind, x, dim, lambda i: rounded(x, i, op.dtype)))


def _in_chunks(kind: str, op: Operation, x: Value, dim: int) -> Value:
    """Each chunk of a long row is scanned by itself, onto the total of the chunks before it."""
    length, wide, combine = x.shape[dim], arithmetic_type(op.dtype), REDUCERS[kind].combine
    chunk = next((n for n in range(CHUNK, CHUNK // 4, -1) if length % n == 0), CHUNK)
    count, nothing = ceil_div(length, chunk), identity(combine, wide)
    term = _chunked(lambda i: rounded(x, i, op.dtype), dim, length, chunk, nothing)

    def total(i: Index) -> Expr:
        lane = fresh_axis(chunk)
        return reduce(kind, lane, term(replaced(i, dim, i[dim], lane)))

    def scanned(i: Index) -> Expr:
        before = where(i[dim] > 0, running.at((*i[:dim], i[dim] - 1, *i[dim + 2 :])), nothing)
        return apply(combine, before, _along(kind, chunk, dim + 1, term)(i))

    totals = op.part("totals", (*x.shape[:dim], count, *x.shape[dim + 1 :]), wide, total)
    running = op.part("running", totals.shape, wide, _along(kind, count, dim, totals.at))
    whole = op.part("chunks", (*x.shape[:dim], count, chunk, *x.shape[dim + 1 :]), op.dtype, scanned)
    if count * chunk == length and op.fakes[0].is_contiguous():
        return op.as_reshape(whole)
    return op.result(lambda i: whole.at(replaced(i, dim, i[dim] // chunk, i[dim] % chunk)))


def _running_extreme(kind: str, op: Operation, x: Value, dim: int) -> tuple[Value, Value]:
    """As in eager, the position is that of the last of the best, or of the last NaN."""
    wide = torch.int32 if x.dtype == torch.bool else x.dtype
    best = op.result(_scanned(kind, x, dim, lambda i: element(x, i, wide)))

    def position(i: Index) -> Expr:
        value, at = element(x, i, wide), i[x.dim(dim)] if i else const(0)
        return where(apply("eq", value, element(best, i, wide)) | apply("ne", value, value), at, 0)

    return best, op.result(_scanned("max", x, dim, position), 1, "index")


def _recurrence(op: Operation, decay: Value, inflow: Value, dim: int) -> Value:
    return op.result(_along("recurrence", inflow.shape[dim], dim, decay.at, inflow.at))


@dataclass(frozen=True)
class _Keys:
    """Integers whose order is the wanted one. From the top: the value, how early it lies, and whether it is -0.0."""

    dtype: torch.dtype
    length: Size
    descending: bool

    @property
    def bits(self) -> int:
        """Of each half of a key."""
        return 16 if self.dtype.itemsize <= 2 and isinstance(self.length, int) and self.length <= 1 << 15 else 32

    @property
    def key_type(self) -> torch.dtype:
        return torch.int32 if self.bits == 16 else torch.int64

    @property
    def _pattern_type(self) -> torch.dtype:
        return torch.int32 if self.dtype.itemsize == 4 else torch.int16

    def _folded(self, pattern: Expr) -> Expr:
        """A float's bits in the order of its values, or the other way back."""
        return where(pattern < 0, apply("xor", pattern, torch.iinfo(self._pattern_type).max), pattern)

    def of(self, value: Expr, at: Expr) -> Expr:
        order, negative_zero = value, const(0, self.key_type)
        if self.dtype.is_floating_point:
            pattern = cast(apply("bitcast", cast(value, self.dtype), dtype=self._pattern_type), torch.int32)
            is_minus = apply("eq", pattern, torch.iinfo(self._pattern_type).min)
            order = where(is_minus, 0, self._folded(pattern))
            order = where(apply("ne", value, value), torch.iinfo(self._pattern_type).max, order)  # NaN is the largest
            negative_zero = cast(is_minus, self.key_type)
        order = cast(order, self.key_type)
        earliness = cast(-at + ((1 << self.bits - 1) - 1), self.key_type)
        return (
            apply("shl", order if self.descending else ~order, self.bits) | apply("shl", earliness, 1) | negative_zero
        )

    def value(self, key: Expr) -> Expr:
        order = cast(apply("shr", key if self.descending else ~key, self.bits), torch.int32)
        if not self.dtype.is_floating_point:
            return order
        pattern = where(apply("eq", key & 1, 1), torch.iinfo(self._pattern_type).min, self._folded(order))
        return cast(apply("bitcast", cast(pattern, self._pattern_type), dtype=self.dtype), torch.float32)

    def position(self, key: Expr) -> Expr:
        last = (1 << self.bits - 1) - 1
        return -cast(apply("shr", key, 1) & last, torch.int64) + last


def _ranked(op: Operation, x: Value, dim: int, descending: bool) -> tuple[Value, Value]:
    keys, best = _sorted_keys(op, x, x.dim(dim), op.shape, descending)
    return op.result(lambda i: keys.value(best.at(i))), op.result(lambda i: keys.position(best.at(i)), 1, "index")


def _at_rank(op: Operation, x: Value, k: Size | None, dim: int, keepdim: bool) -> tuple[Value, Value]:
    """The k-th smallest. With no k it is the lower median, or the first NaN of a row that has one."""
    dim = x.dim(dim)
    length = x.shape[dim] if x.rank else 0
    ranks = ceil_div(length, 2) if k is None else k
    if not (isinstance(ranks, int) and 0 < ranks <= MOST_PASSED_OVER and at_most(ranks, length)):
        raise Unsupported(f"kernels pick only among the first {MOST_PASSED_OVER} of a row")
    keys, best = _sorted_keys(op, x, dim, (*x.shape[:dim], ranks, *x.shape[dim + 1 :]), descending=False)

    def picked(i: Index) -> Expr:
        def at(index: Expr) -> Index:
            return (*i[:dim], index, *i[dim + keepdim :])

        key = best.at(at(const(ranks - 1)))
        if k is not None or not x.dtype.is_floating_point:
            return key
        axis = fresh_axis(length)
        value = x.at(at(axis))
        none = torch.iinfo(keys.key_type).min
        first_nan = reduce("max", axis, where(apply("ne", value, value), keys.of(value, axis), none))
        return where(first_nan > none, first_nan, key)

    return op.result(lambda i: keys.value(picked(i))), op.result(lambda i: keys.position(picked(i)), 1, "index")


def _sorted_keys(op: Operation, x: Value, dim: int, shape: Shape, descending: bool) -> tuple[_Keys, Value]:
    length, ranks = (x.shape[dim], shape[dim]) if x.rank else (1, 1)
    if x.dtype.itemsize > 4 or (x.dtype.is_floating_point and x.dtype.itemsize == 1):
        raise Unsupported(f"kernels do not sort {x.dtype}")
    if not isinstance(ranks, int) or ranks > MOST_RANKS:
        raise Unsupported(f"kernels keep a fixed number of at most {MOST_RANKS} elements in order")
    keys = _Keys(x.dtype, length, descending)

    def key(i: Index) -> Expr:
        return keys.of(x.at(i), i[dim] if i else const(0))

    source: Body = key
    if x.rank and 0 < 8 * ranks <= CHUNK and _is_serial(x, dim, 2 * CHUNK):
        source, length = _best_of_chunks(op, x, dim, ranks, key, keys.key_type), ceil_div(length, CHUNK) * ranks
    return keys, op.part("keys", shape, keys.key_type, _along("sorted", length, dim, source))


def _best_of_chunks(op: Operation, x: Value, dim: int, ranks: int, key: Body, dtype: torch.dtype) -> Body:
    """The best of a row are among the best of its chunks."""
    length = x.shape[dim]
    in_chunk = _chunked(key, dim, length, CHUNK, torch.iinfo(dtype).min)
    shape = (*x.shape[:dim], ceil_div(length, CHUNK), ranks, *x.shape[dim + 1 :])
    best = op.part("chunks", shape, dtype, _along("sorted", CHUNK, dim + 1, in_chunk))
    return lambda i: best.at(replaced(i, dim, i[dim] // ranks, i[dim] % ranks))


RULES: dict[Any, Callable[..., Any]] = {
    aten.cumsum.default: partial(_running, "sum"),
    aten.cumprod.default: partial(_running, "prod"),
    aten.logcumsumexp.default: partial(_running, "logsumexp"),
    aten._logcumsumexp.default: partial(_running, "logsumexp"),
    aten.cummax.default: partial(_running_extreme, "max"),
    aten.cummin.default: partial(_running_extreme, "min"),
    recurrences.operator._opoverload: _recurrence,
    aten.topk.default: lambda op, x, k, dim, largest, _: _ranked(op, x, dim, largest),
    aten.kthvalue.default: _at_rank,
    aten.median.dim: lambda op, x, dim, keepdim: _at_rank(op, x, None, dim, keepdim),
    aten.sort.default: _ranked,
    aten.sort.stable: lambda op, x, _, dim, descending: _ranked(op, x, dim, descending),
}
