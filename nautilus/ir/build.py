"""Making expressions: type checks, substitution, and only such simplifications as never change a value."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import count

import torch

from nautilus.errors import InternalError
from nautilus.ir import affine
from nautilus.ir.expr import (
    Axis,
    Const,
    Expr,
    Fetch,
    Load,
    Map,
    Number,
    Operand,
    Reduce,
    Series,
    Tensor,
    is_const,
    is_map,
    tensors_read,
)
from nautilus.ir.ops import OPERATORS, REDUCERS, arithmetic_type, holds_exactly, identity
from nautilus.ir.sizes import Size, at_most, normal, product

TRUE, FALSE = Const(True, torch.bool), Const(False, torch.bool)


def const(value: Number, dtype: torch.dtype = torch.int64) -> Expr:
    if not isinstance(value, bool | int | float):
        size = normal(value)
        if not isinstance(size, int):
            return cast(Const(size, torch.int64), dtype)
        value = size
    if dtype.is_floating_point:
        return Const(float(value), dtype)
    if dtype == torch.bool:
        return Const(bool(value), dtype)
    limits = torch.iinfo(dtype)
    return Const((int(value) - limits.min) % 2**limits.bits + limits.min, dtype)


def load(tensor: Tensor, index: Iterable[Operand]) -> Expr:
    at = tuple(i if isinstance(i, Expr) else const(i) for i in index)
    if len(at) != len(tensor.shape) or any(i.dtype != torch.int64 for i in at):
        raise InternalError(f"{tensor.name} has {len(tensor.shape)} dimensions and is indexed by {at}")
    return Load(tensor, at)


def address(tensor: Tensor, index: Sequence[Expr]) -> tuple[Expr, Expr]:
    """The offset of `tensor[index]`, and the condition under which the index is in range."""
    offset, mask = const(0), const(True, torch.bool)
    for i, size, stride in zip(index, tensor.shape, tensor.strides, strict=True):
        offset += i * stride
        mask = mask & (i >= 0) & (i < size)
    return offset, mask


def fetch(tensor: Tensor, offset: Expr, mask: Expr = TRUE) -> Expr:
    return const(0, tensor.dtype) if mask is FALSE else Fetch(tensor, offset, mask)


def cast(value: Expr, dtype: torch.dtype) -> Expr:
    return apply("cast", value, dtype=dtype)


def widen(value: Expr) -> Expr:
    return cast(value, arithmetic_type(value.dtype))


def where(condition: Expr, yes: Operand, no: Operand) -> Expr:
    return apply("where", condition, yes, no)


def apply(op: str, *operands: Operand, dtype: torch.dtype | None = None) -> Expr:
    """An operator on expressions of one type. A plain number takes that type. Only casts need `dtype`."""
    rule = OPERATORS[op]
    values = operands[1:] if op == "where" else operands
    shared = next((v.dtype for v in values if isinstance(v, Expr)), dtype or torch.int64)
    args = tuple(v if isinstance(v, Expr) else const(v, shared) for v in operands)
    well_typed = (
        len(args) == rule.arity
        and all(arg.dtype == shared for arg in args[-len(values) :])
        and (op != "where" or args[0].dtype == torch.bool)
        and (rule.result in ("branch", "given") or shared == arithmetic_type(shared))
        and (shared.is_floating_point or not rule.floats_only)
    )
    result = dtype if rule.result == "given" else torch.bool if rule.result == "bool" else shared
    if not well_typed or result is None:
        raise InternalError(f"{op} cannot take {[arg.dtype for arg in args]}")
    return _simplified(op, args, result)


_ON_BOOL = {"add": "or", "max": "or", "mul": "and", "min": "and"}


@lru_cache(maxsize=1 << 16)
def _simplified(op: str, args: tuple[Expr, ...], dtype: torch.dtype) -> Expr:
    if dtype == torch.bool:
        op = _ON_BOOL.get(op, op)
    if op == "cast" and args[0].dtype == dtype:
        return args[0]
    if dtype == torch.int64 and op in ("add", "sub", "neg", "mul"):
        return affine.linear(Map(op, args, dtype)).expr()
    if op != "checked" and all(isinstance(a, Const) and isinstance(a.value, bool | int | float) for a in args):
        return _folded(op, args, dtype)
    simplify = _logic if args[0].dtype == torch.bool else _real if args[0].dtype.is_floating_point else _integer
    return (_cast(args[0], dtype) if op == "cast" else simplify(op, args)) or Map(op, args, dtype)


def _folded(op: str, args: tuple[Expr, ...], dtype: torch.dtype) -> Expr:
    # Constants keep double precision through smooth arithmetic. Anything that decides or rounds sees their own type.
    smooth = dtype.is_floating_point and op in ("add", "sub", "mul", "div", "neg", "sqrt", "rsqrt", "log", "where")
    with torch.utils._python_dispatch._disable_current_modes():
        values = [_as_tensor(arg, smooth) for arg in args]
        result = OPERATORS[op].torch(*values, *([dtype] if OPERATORS[op].result == "given" else []))
        narrowed = result.to(dtype)
        leaves_range = smooth and (narrowed.isinf() or narrowed == 0)
        return const((narrowed if leaves_range else result).item(), dtype)


def _as_tensor(number: Expr, double: bool) -> torch.Tensor:
    assert isinstance(number, Const)
    if not number.dtype.is_floating_point:
        return torch.tensor(number.value, dtype=number.dtype, device="cpu")
    value = torch.tensor(number.value, dtype=torch.float64, device="cpu")
    return value if double else value.to(number.dtype)


def _cast(value: Expr, dtype: torch.dtype) -> Expr | None:
    if is_map(value, "cast") and holds_exactly(value.dtype, value.args[0].dtype):
        inner = value.args[0]
        # A float that is out of an integer type's range converts differently from the integer that it came from.
        if dtype.is_floating_point or inner.dtype.is_floating_point == value.dtype.is_floating_point:
            return cast(inner, dtype)
    if is_map(value, "where") and any(isinstance(branch, Const) for branch in value.args[1:]):
        return where(value.args[0], cast(value.args[1], dtype), cast(value.args[2], dtype))
    return None


def _logic(op: str, args: tuple[Expr, ...]) -> Expr | None:
    first = args[0]
    if op == "where":
        _, yes, no = args
        if isinstance(first, Const) or yes is no:
            return no if first is FALSE else yes
        if is_map(first, "not"):
            return where(first.args[0], no, yes)
        if yes.dtype == torch.bool:
            return (first & yes) | (~first & no)
    if op == "not" and isinstance(first, Map):
        if first.op == "not":
            return first.args[0]
        if first.op in ("eq", "ne"):
            return apply("ne" if first.op == "eq" else "eq", *first.args)
        if first.op in ("lt", "le") and not first.args[0].dtype.is_floating_point:
            return apply("le" if first.op == "lt" else "lt", *reversed(first.args))
    if op in ("and", "or"):
        neutral, absorbing = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
        if absorbing in args:
            return absorbing
        if neutral in args or first is args[1]:
            return args[1] if first is neutral else first
    return None


def _real(op: str, args: tuple[Expr, ...]) -> Expr | None:
    first, last = args[0], args[-1]
    if op in ("mul", "div") and is_const(last, 1):
        return first
    if op == "mul" and is_const(first, 1):
        return last
    if op == "sub" and isinstance(last, Const) and last.value == 0 and math.copysign(1, last.value) > 0:
        return first
    if op == "neg" and is_map(first, "neg"):
        return first.args[0]
    return None


def _integer(op: str, args: tuple[Expr, ...]) -> Expr | None:
    first, last = args[0], args[-1]
    if first.dtype != torch.int64:
        return None
    if op in ("floordiv", "mod") and isinstance(last, Const) and at_most(1, last.value):
        return (affine.floor_div if op == "floordiv" else affine.modulo)(first, last.value)
    if op == "checked" and isinstance(last, Const) and affine.within(first, last.value):
        return first
    if op not in ("lt", "le", "eq", "ne", "max", "min") or None in (affine.bounds(first), affine.bounds(last)):
        return None
    gap = affine.bounds(last - first)
    if gap is None:
        return None
    below, up_to, above, from_ = at_most(1, gap[0]), at_most(0, gap[0]), at_most(gap[1], -1), at_most(gap[1], 0)
    if op in ("max", "min"):
        return (last if up_to == (op == "max") else first) if up_to or from_ else None
    equal, unequal = up_to and from_, below or above
    holds, fails = {"lt": (below, from_), "le": (up_to, above), "eq": (equal, unequal), "ne": (unequal, equal)}[op]
    return TRUE if holds else FALSE if fails else None


def bound_axis(size: Size, free: Iterable[Axis]) -> Axis:
    """The canonical axis for a reduction whose result depends on `free`."""
    taken = {axis.name for axis in free}
    return Axis(next(name for n in count() if (name := f"r{n}") not in taken), size)


_fresh = count()


def fresh_axis(size: Size) -> Axis:
    """An axis that nothing mentions yet, to be bound by `reduce`."""
    return Axis(f"fresh{next(_fresh)}", normal(size))


def reduce(op: str, axis: Axis, body: Expr, operands: torch.dtype | None = None) -> Expr:
    reducer = REDUCERS[op]
    dtype = torch.int64 if reducer.position else body.dtype
    if body.dtype != arithmetic_type(body.dtype):
        raise InternalError(f"{op} cannot accumulate in {body.dtype}")
    if axis.size == 0:
        return const(0 if reducer.position else identity(reducer.combine, dtype), dtype)
    if op != "sum" or not is_map(body, "mul", "div", "cast", "where", "exp2"):
        operands = None
    if operands is not None:
        body = _unrounded(body, operands) if is_map(body, "mul") else body
    if axis.size == 1 or axis not in body.free:
        first = substitute(body, {axis: const(0)})
        if reducer.position:
            return const(0)
        if axis.size == 1 or op in ("max", "min"):
            return first
        if op == "sum":
            return first * const(axis.size, dtype)
    canonical = bound_axis(axis.size, body.free - {axis})
    return Reduce(op, canonical, substitute(body, {axis: canonical}), dtype, operands)


def series(op: str, axis: Axis, at: Expr, *terms: Expr) -> Expr:
    last = terms[-1]
    if any(term.dtype != arithmetic_type(last.dtype) for term in terms):
        raise InternalError(f"{op} cannot run over {[term.dtype for term in terms]}")
    if is_const(at, 0) or axis.size in (0, 1):
        return reduce("max", axis, last) if op == "sorted" else substitute(last, {axis: const(0)})
    if op == "sum" and (rise := _rise(axis, last)):
        return substitute(last, {axis: const(0)}) + rise * cast(at, last.dtype)
    form = affine.linear(at)
    if op != "sorted" and list(form.terms.values()) == [1] and isinstance(form.constant, int) and form.constant < 0:
        return _delayed(op, axis, at - form.constant, -form.constant, terms)
    canonical = bound_axis(axis.size, at.free.union(*(term.free - {axis} for term in terms)))
    return Series(op, canonical, at, *(substitute(term, {axis: canonical}) for term in terms))


def _rise(axis: Axis, term: Expr) -> Expr | None:
    """The finite number that every term after the first is, as when positions are counted."""
    later = term if tensors_read(term) else substitute(term, {axis: fresh_axis(axis.size - 1) + 1})
    is_number = isinstance(later, Const) and isinstance(later.value, int | float) and math.isfinite(later.value)
    return later if is_number else None


def _delayed(op: str, axis: Axis, at: Expr, delay: int, terms: Sequence[Expr]) -> Expr:
    """A scan that is read `delay` places back, as the scan of terms that come so much later."""
    later, dtype = fresh_axis(axis.size + delay), terms[-1].dtype
    *decay, last = (substitute(term, {axis: later - delay}) for term in terms)
    nothing = identity({"logsumexp": "max", "recurrence": "add", "sum": "add", "prod": "mul"}.get(op, op), dtype)
    # The first decay was never used, and may be infinite.
    return series(op, later, at, *(where(later > delay, d, 0) for d in decay), where(later >= delay, last, nothing))


def _unrounded(product: Expr, narrow: torch.dtype) -> Expr:
    """Drop roundings that only multiplications part from a matrix operand: the operand is rounded in their place."""
    if is_map(product, "mul"):
        return _unrounded(product.args[0], narrow) * _unrounded(product.args[1], narrow)
    if is_map(product, "where") and any(is_const(branch, 0) for branch in product.args[1:]):
        return where(product.args[0], *(_unrounded(branch, narrow) for branch in product.args[1:]))
    if is_map(product, "cast") and is_map(rounded := product.args[0], "cast") and rounded.dtype == narrow:
        source = rounded.args[0]
        if source.dtype == product.dtype and not isinstance(source, Load | Fetch):
            return _unrounded(source, narrow)
    return product


def substitute(expr: Expr, values: Mapping[Axis, Expr]) -> Expr:
    """Replace free axes, all at once."""
    relevant = frozenset((axis, value) for axis, value in values.items() if axis in expr.free and axis is not value)
    return _substituted(expr, relevant) if relevant else expr


@lru_cache(maxsize=1 << 17)
def _substituted(expr: Expr, pairs: frozenset[tuple[Axis, Expr]]) -> Expr:
    values = dict(pairs)
    if isinstance(expr, Axis):
        return values[expr]
    if isinstance(expr, Reduce | Series):
        axis = bound_axis(expr.axis.size, (a for old in expr.free for a in values.get(old, old).free))
        args = [substitute(arg, values | {expr.axis: axis}) for arg in expr.args]
        return (
            reduce(expr.op, axis, args[0], expr.operands) if isinstance(expr, Reduce) else series(expr.op, axis, *args)
        )
    return expr.with_args(tuple(substitute(arg, values) for arg in expr.args))


class Rewriter:
    """Rebuilds expressions, visiting each node once.

    `before` may answer for a node and all below it. `after` sees each other node once its operands are rebuilt.
    A replacement may use only the free axes of the node that it replaces.
    """

    def __init__(
        self, before: Callable[[Expr], Expr | None] = lambda _: None, after: Callable[[Expr], Expr] = lambda e: e
    ) -> None:
        self._before, self._after = before, after
        self._done: dict[Expr, Expr] = {}

    def __call__(self, expr: Expr) -> Expr:
        result = self._done.get(expr) or self._before(expr)
        if result is None:
            args = tuple(map(self, expr.args))
            result = self._after(expr if args == expr.args else expr.with_args(args))
        self._done[expr] = result
        return result


def replace(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return Rewriter(replacements.get)(expr)


def factors(expr: Expr) -> list[Expr]:
    return [f for arg in expr.args for f in factors(arg)] if is_map(expr, "mul") else [expr]


def conjuncts(condition: Expr) -> list[Expr]:
    if is_map(condition, "and"):
        return [part for arg in condition.args for part in conjuncts(arg)]
    return [] if condition is TRUE else [condition]


def joined(op: str, parts: Iterable[Expr], empty: Expr) -> Expr:
    """`parts` combined by `op` from the left, or `empty` if there are none."""
    result: Expr | None = None
    for part in parts:
        result = part if result is None else apply(op, result, part)
    return result or empty


def flatten(index: Sequence[Expr], shape: Sequence[Size]) -> Expr:
    flat = const(0)
    for i, size in zip(index, shape, strict=True):
        flat = flat * size + i
    return flat


def unflatten(flat: Expr, shape: Sequence[Size]) -> tuple[Expr, ...]:
    if product(shape) == 0:
        return tuple(const(0) for _ in shape)
    quotients = [flat // product(shape[dim + 1 :]) for dim in range(len(shape))]
    return tuple(q % size if dim else q for dim, (q, size) in enumerate(zip(quotients, shape, strict=True)))
