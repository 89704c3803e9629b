"""Elementwise operators, comparisons and casts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._inductor import inductor_prims

from nautilus.errors import Unsupported
from nautilus.frontend.builder import Operation
from nautilus.frontend.values import Index, Value, element, rounded
from nautilus.ir.build import FALSE, apply, cast, const, where, widen
from nautilus.ir.expr import Const, Expr
from nautilus.ir.ops import arithmetic_type

aten, prims = torch.ops.aten, torch.ops.prims
Rule = Callable[..., Value]
_LARGEST_UNROLLED_POWER = 8


def mapped(formula: Callable[..., Expr], arity: int, read: Callable[..., Expr] = element) -> Rule:
    """The rule that computes `formula` in the result's type. Arguments past `arity` reach it as they are."""

    def rule(op: Operation, *args: Any) -> Value:
        return op.result(lambda i: formula(*(read(arg, i, op.dtype) for arg in args[:arity]), *args[arity:]))

    return rule


def compared(formula: Callable[..., Expr]) -> Rule:
    """Eager rounds both sides of a comparison to their common type, a Python number too."""

    def rule(op: Operation, *args: Any) -> Value:
        common = torch.result_type(_stand_in(args[0]), _stand_in(args[-1]))
        return op.result(lambda i: formula(*(rounded(arg, i, common) for arg in args)))

    return rule


def _stand_in(operand: Any) -> Any:
    if isinstance(operand, Value):
        return torch.empty([1] * min(operand.rank, 1), dtype=operand.dtype, device="meta")
    if isinstance(operand, Expr):
        return 0.0 if operand.dtype.is_floating_point else 0
    return operand if isinstance(operand, bool | int | float | complex) else 0


def _ordered(op: str, a: Expr, b: Expr) -> Expr:
    return apply(op, *(cast(side, torch.int32) if side.dtype == torch.bool else side for side in (a, b)))


def scaled(x: Expr, factor: Any) -> Expr:
    return x if isinstance(factor, int | float) and factor == 1 else x * element(factor, (), x.dtype)


def is_infinite(x: Expr) -> Expr:
    return apply("eq", apply("abs", x), math.inf) if x.dtype.is_floating_point else FALSE


def power(base: Expr, exponent: Expr) -> Expr:
    known = exponent.value if isinstance(exponent, Const) and isinstance(exponent.value, int | float) else None
    real = base.dtype.is_floating_point
    if known in (0.5, -0.5):
        return apply("sqrt" if known == 0.5 else "rsqrt", base)
    if known is not None and float(known).is_integer():
        if real and -_LARGEST_UNROLLED_POWER <= known < 0:
            return 1 / _multiplied(base, -int(known))
        if known >= 0 and (known <= _LARGEST_UNROLLED_POWER or not real):
            return _multiplied(base, int(known))
    if not real:
        raise Unsupported("an integer power needs a constant exponent")
    return apply("exp2", exponent) if base is const(2, base.dtype) else apply("pow", base, exponent)


def _multiplied(base: Expr, times: int) -> Expr:
    if times < 2:
        return base if times else const(1, base.dtype)
    half = _multiplied(base, times // 2)
    return half * half * base if times % 2 else half * half


def _divided(a: Expr, b: Expr, rounding: str | None = None) -> Expr:
    return apply({None: "div", "floor": "floordiv", "trunc": "truncdiv"}[rounding], a, b)


def _whole(op: str, x: Expr) -> Expr:
    return apply(op, x) if x.dtype.is_floating_point else x


def _sign(x: Expr) -> Expr:
    return x if x.dtype == torch.bool else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def _sign_bit(x: Expr) -> Expr:
    if x.dtype.is_floating_point:
        x = apply("bitcast", x, dtype=torch.int64 if x.dtype == torch.float64 else torch.int32)
    return FALSE if x.dtype == torch.bool else x < 0


def _sinh(x: Expr) -> Expr:
    # In halves, so that it overflows only where the result does.
    return 2 * apply("tanh", x / 2) * _cosh(x / 2) * _cosh(x / 2)


def _cosh(x: Expr) -> Expr:
    half = apply("exp", apply("abs", x) / 2)
    return 0.5 * half * half + 0.5 / half / half


def _ignoring_nan(op: str, a: Expr, b: Expr) -> Expr:
    return where(apply("ne", a, a), b, where(apply("ne", b, b), a, apply(op, a, b)))


def _atanh(x: Expr) -> Expr:
    return 0.5 * (apply("log1p", x) - apply("log1p", -x))


def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        return 0.5 * x * (1 + apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


def _elu(x: Expr, alpha: Any, scale: Any, input_scale: Any) -> Expr:
    return where(x > 0, scaled(x, scale), scaled(scaled(apply("expm1", scaled(x, input_scale)), alpha), scale))


def _clamp(op: Operation, x: Value, low: Any = None, high: Any = None) -> Value:
    def body(i: Index) -> Expr:
        value = element(x, i, op.dtype)
        for side, bound in (("max", low), ("min", high)):
            value = value if bound is None else apply(side, value, rounded(bound, i, op.dtype))
        return value

    return op.result(body)


def _where(op: Operation, condition: Value, yes: Any, no: Any) -> Value:
    return op.result(
        lambda i: where(element(condition, i, torch.bool), rounded(yes, i, op.dtype), rounded(no, i, op.dtype))
    )


def _converted(op: Operation, x: Value, *_: Any) -> Value:
    return op.result(lambda i: (element if op.internal else rounded)(x, i, op.dtype))


def _bitcast(op: Operation, x: Value, dtype: torch.dtype) -> Value:
    if dtype.itemsize != x.dtype.itemsize or torch.bool in (dtype, x.dtype):
        raise Unsupported("it changes the size of the elements")
    return op.result(lambda i: widen(apply("bitcast", cast(x.at(i), x.dtype), dtype=dtype)))


def _logical(name: str) -> Rule:
    return lambda op, *args: op.result(lambda i: apply(name, *(element(arg, i, torch.bool) for arg in args)))


_UNARY = (
    "neg", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "erfc", "erfinv",
    "sin", "cos", "asin", "acos", "atan", "asinh", "acosh",
)  # fmt: skip
_BINARY = {
    aten.mul: "mul", aten.floor_divide: "floordiv", aten.bitwise_and: "and", aten.bitwise_or: "or",
    aten.bitwise_xor: "xor", aten.bitwise_left_shift: "shl", aten.bitwise_right_shift: "shr", aten.__lshift__: "shl",
    aten.__rshift__: "shr", aten.atan2: "atan2", aten.hypot: "hypot",
}  # fmt: skip
_EXACT_BINARY = {aten.maximum: "max", aten.minimum: "min", aten.remainder: "mod", aten.fmod: "fmod"}

RULES: dict[Any, Callable[..., Any]] = {
    **{getattr(aten, name): mapped(partial(apply, name), 1) for name in _UNARY},
    **{getattr(aten, name).default: mapped(partial(_whole, name), 1) for name in ("floor", "ceil", "trunc", "round")},
    **{packet: mapped(partial(apply, name), 2) for packet, name in _BINARY.items()},
    **{packet: mapped(partial(apply, name), 2, rounded) for packet, name in _EXACT_BINARY.items()},
    **{getattr(aten, f"logical_{name}"): _logical(name) for name in ("and", "or", "xor", "not")},
    **{getattr(aten, name): compared(partial(_ordered, name)) for name in ("eq", "ne", "lt", "le")},
    aten.gt: compared(lambda a, b: _ordered("lt", b, a)),
    aten.ge: compared(lambda a, b: _ordered("le", b, a)),
    aten.isnan: compared(lambda x: apply("ne", x, x) if x.dtype.is_floating_point else FALSE),
    aten.isinf: compared(is_infinite),
    aten.signbit: compared(_sign_bit),
    aten.add: mapped(lambda a, b, alpha: a + scaled(b, alpha), 2),
    aten.sub: mapped(lambda a, b, alpha: a - scaled(b, alpha), 2),
    aten.rsub: mapped(lambda a, b, alpha: b - scaled(a, alpha), 2),
    inductor_prims.fma: mapped(lambda a, b, c: a * b + c, 3),  # Dynamo's spelling of `addcmul_`
    aten.div: mapped(_divided, 2),
    aten.true_divide: mapped(_divided, 2),
    prims.div: mapped(lambda a, b: _divided(a, b, None if a.dtype.is_floating_point else "trunc"), 2),
    aten.pow: mapped(power, 2),
    aten.abs: mapped(lambda x: x if arithmetic_type(x.dtype) == torch.bool else apply("abs", x), 1),
    aten.sign: mapped(_sign, 1),
    aten.copysign: mapped(lambda a, b: where(_sign_bit(b), apply("abs", a) * -1, apply("abs", a)), 2),
    aten.reciprocal: mapped(lambda x: 1 / x, 1),
    aten.bitwise_not: mapped(lambda x: ~x, 1),
    aten.log10: mapped(lambda x: apply("log", x) / math.log(10), 1),
    aten.tan: mapped(lambda x: apply("sin", x) / apply("cos", x), 1),
    aten.sinh: mapped(_sinh, 1),
    aten.cosh: mapped(_cosh, 1),
    aten.atanh: mapped(_atanh, 1),
    aten.fmax: mapped(partial(_ignoring_nan, "max"), 2, rounded),
    aten.fmin: mapped(partial(_ignoring_nan, "min"), 2, rounded),
    aten.relu: mapped(lambda x: apply("max", x, 0), 1),
    aten.silu: mapped(lambda x: x * apply("sigmoid", x), 1),
    aten.gelu: mapped(_gelu, 1),
    aten.elu: mapped(_elu, 1),
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda op, x, high: _clamp(op, x, None, high),
    aten.where.self: _where,
    aten.masked_fill: lambda op, x, mask, value: _where(op, mask, value, x),
    aten.clone: _converted,
    aten.lift_fresh_copy: _converted,
    aten._to_copy: _converted,
    prims.convert_element_type: _converted,
    aten.copy: lambda op, _, source, non_blocking: _converted(op, source),
    aten.view.dtype: _bitcast,
}
