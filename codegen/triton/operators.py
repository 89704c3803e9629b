"""Each scalar operator in Triton, with the meaning that it has in torch.

Operands come in one type, and lie along the same dimensions. Names that begin with an underscore in the generated
text are defined in `kernel_support`.
"""

from collections.abc import Sequence
from functools import cache

import torch

from nautilus.codegen.ranges import Range
from nautilus.codegen.triton.code import Code, call, constant, infix, plain_numbers, prefix, select, type_name
from nautilus.ir.ops import OPERATORS, STANDARD_FUNCTIONS, arithmetic_type

_FUNCTIONS = {
    "abs": "tl.abs", "floor": "tl.floor", "ceil": "tl.ceil", "trunc": "libdevice.trunc", "round": "libdevice.rint",
    "sqrt": "tl.sqrt", "rsqrt": "tl.rsqrt", "fmod": "libdevice.fmod",
    "exp": "libdevice.exp",  # tl.exp scales its argument first, which loses up to 60 ulp
    "exp2": "tl.exp2", "expm1": "libdevice.expm1", "log": "tl.log", "log2": "tl.log2",
    "sin": "tl.sin", "cos": "tl.cos", "floordiv": "_floor_divide_floats",
    **{op: f"libdevice.{op}" for op in STANDARD_FUNCTIONS},
}  # fmt: skip
_FLOAT32_FUNCTIONS = {"exp2": "_exp2", "sigmoid": "_sigmoid", "tanh": "_tanh"}
_COMBINERS = {"max": "_maximum", "min": "_minimum", "sum": "_sum", "prod": "_product"}


def real(op: str, operands: Sequence[Code]) -> Code:
    first, last = operands[0], operands[-1]
    if first.dtype == torch.float32 and op in _FLOAT32_FUNCTIONS:
        return call(_FLOAT32_FUNCTIONS[op], first)
    if op in _FUNCTIONS:
        return call(_FUNCTIONS[op], *operands)
    match op:
        case "fma":
            return call("tl.fma", *plain_numbers(*operands))
        case "max" | "min":
            return call(_COMBINERS[op], *plain_numbers(*operands))
        case "neg":  # Triton's minus is 0 - x, which gives a zero the wrong sign
            return infix(first, "*", constant(-1.0, first.dtype))
        case "sigmoid":
            one = constant(1.0, first.dtype)
            return infix(one, "/", infix(one, "+", real("exp", [real("neg", operands)])))
        case "mod":
            return call("_floor_remainder", real("fmod", operands), last)
        case "truncdiv":
            return real("trunc", [call("_divide", *operands)])
    return _infix(op, operands)


def integer(op: str, operands: Sequence[Code], ranges: Sequence[Range]) -> Code:
    """An operator on integers or truth values that lie in `ranges`."""
    match op:
        case "max" | "min":
            return call(f"tl.{op}imum", *plain_numbers(*operands))
        case "abs":
            return operands[0] if ranges[0][0] >= 0 else call("tl.abs", *operands)
        case "neg" | "not":
            return prefix("-" if op == "neg" else "~", operands[0])
        case "floordiv" | "mod" | "truncdiv" | "fmod":
            return _division(op, operands[0], operands[1], ranges)
        case "shl" | "shr":
            return _shift(op, operands[0], operands[1], ranges[1])
        case "add" if (operands[1].number or 0) < 0 and -operands[1].number < torch.iinfo(operands[1].dtype).max:
            return infix(operands[0], "-", constant(-operands[1].number, operands[1].dtype))
    return _infix(op, operands)


def _infix(op: str, operands: Sequence[Code]) -> Code:
    sign = OPERATORS[op].infix
    assert sign is not None, op
    return infix(operands[0], sign, operands[1])


def _division(op: str, dividend: Code, divisor: Code, ranges: Sequence[Range]) -> Code:
    """Triton's // and % round towards zero."""
    (least, _), (low, high) = ranges
    quotient, dtype = op.endswith("div"), divisor.dtype
    if low <= 0 <= high:  # lanes that a mask hides may divide by zero
        divisor = select(infix(divisor, "==", constant(0, dtype)), constant(1, dtype), divisor)
    truncated = infix(dividend, "//" if quotient else "%", divisor)
    if op in ("truncdiv", "fmod") or (least >= 0 and low >= 0):
        return truncated
    if low == high > 0 and low.bit_count() == 1:
        sign, operand = (">>", low.bit_length() - 1) if quotient else ("&", low - 1)
        return infix(dividend, sign, constant(operand, dtype))
    return call("_floor_divide", dividend, divisor) if quotient else call("_floor_remainder", truncated, divisor)


def _shift(op: str, value: Code, count: Code, counts: Range) -> Code:
    """In torch, a count that is negative or too large shifts every bit out. In Triton it is undefined."""
    shifted, dtype = _infix(op, [value, count]), value.dtype
    last_bit = constant(8 * dtype.itemsize - 1, dtype)
    if counts[0] >= 0 and counts[1] <= last_bit.number:
        return shifted
    defined = infix(infix(count, ">=", constant(0, dtype)), "&", infix(count, "<=", last_bit))
    emptied = infix(value, ">>", last_bit) if op == "shr" and dtype.is_signed else constant(0, dtype)
    return select(defined, shifted, emptied)


def cast(value: Code, dtype: torch.dtype) -> Code:
    """Like torch, reach and leave the narrow floats by way of float32, and narrow integers by way of a wide one."""
    if value.dtype == dtype:
        return value
    value = value.to(arithmetic_type(value.dtype))
    if dtype == torch.bool:
        return infix(value, "!=", constant(0, value.dtype))
    if not dtype.is_floating_point:
        return (value.to(torch.int32) if value.dtype.is_floating_point and dtype.itemsize < 4 else value).to(dtype)
    value = value.to(arithmetic_type(dtype))
    if dtype.itemsize == 1 and (limit := _first_overflow(dtype)):
        overflows = infix(call("tl.abs", value), ">=", constant(limit, torch.float32))
        return Code(f"_overflowing({value.text}, {overflows.text}, {type_name(dtype)})", dtype, value.dims)
    return value.to(dtype)


@cache
def _first_overflow(dtype: torch.dtype) -> float | None:
    """The least float32 that torch turns into infinity or NaN in this fp8 type. Some releases saturate instead."""
    limits = torch.finfo(dtype)
    tie = torch.tensor(
        limits.max + 2.0 ** (int(limits.max).bit_length() - 2) * limits.eps, dtype=torch.float32, device="cpu"
    )
    return next((x.item() for x in (tie, tie.nextafter(2 * tie)) if not x.to(dtype).float().isfinite()), None)


def bitcast(value: Code, dtype: torch.dtype) -> Code:
    if value.dtype.is_floating_point and value.dtype.itemsize == 1:
        value = Code(f"_byte_of({value.text})", torch.uint8, value.dims)
    value = value.to(torch.uint8) if value.dtype == torch.bool else value
    return cast(value.bits_as(torch.uint8), dtype) if dtype == torch.bool else value.bits_as(dtype)


def collapse(op: str, tile: Code, dim: int) -> Code:
    dtype, dims = tile.dtype, tile.dims[:dim] + tile.dims[dim + 1 :]
    if dtype == torch.bool:
        op = {"sum": "max", "prod": "min"}.get(op, op)
    if dtype.itemsize < 4:
        tile = tile.to(torch.float32 if dtype.is_floating_point else torch.int32)
    plain = op == "sum" and not (dtype.is_floating_point and len(tile.dims) == 3)
    text = f"tl.sum({tile.text}, {dim})" if plain else f"tl.reduce({tile.text}, {dim}, {_COMBINERS[op]})"
    return cast(Code(text, tile.dtype, dims), dtype)


def scan(op: str, terms: Sequence[Code], dim: int) -> Code:
    last = terms[-1]
    if op == "recurrence":
        text = f"tl.associative_scan(({terms[0].text}, {last.text}), {dim}, _recur)[1]"
    else:
        combine = {"sum": "_add", "logsumexp": "_log_add_exp"}.get(op) or _COMBINERS[op]
        text = f"tl.associative_scan({last.text}, {dim}, {combine})"
    return Code(text, last.dtype, last.dims)
