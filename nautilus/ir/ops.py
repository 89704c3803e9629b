"""The scalar operators and the reducers: the type rule of each, and its meaning in torch, sympy and z3.

Arithmetic happens in float32, float64, an integer type or bool. A narrower float is only loaded, selected or cast.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import sympy
import torch
import z3

Meaning = Callable[..., Any]
LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Operator:
    """`result` is the type rule: the operands' own type, bool, that of the branches, or one given by the caller.

    An operator with no meaning in sympy or z3 is an unknown function there. `z3` is over the reals and integers.
    """

    arity: int
    torch: Meaning
    sympy: Meaning | None = None
    z3: Meaning | None = None
    result: Literal["same", "bool", "branch", "given"] = "same"
    floats_only: bool = False
    special: bool = False  # runs on the GPU's special-function units, at an eighth of the rate of an add
    infix: str | None = None


def _real(meaning: Meaning, symbolic: Meaning | None = None, special: bool = True) -> Operator:
    return Operator(1, meaning, symbolic, floats_only=True, special=special)


def _quotient(rounding: str) -> Meaning:
    # Lanes that a mask hides may divide by zero, which must not raise.
    return lambda a, b: torch.div(a, _nonzero(b), rounding_mode=rounding)


def _nonzero(divisor: torch.Tensor) -> torch.Tensor:
    return divisor if divisor.is_floating_point() else torch.where(divisor == 0, 1, divisor)


def _z3_floor_div(a: Any, b: Any) -> Any:
    return z3.If(b > 0, a / b, -a / -b) if z3.is_int(a) else z3.ToReal(z3.ToInt(a / b))


def _checked(index: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
    if bool(((index < 0) | (index >= size)).any()):
        raise IndexError(f"index out of range for a dimension of size {int(size.max())}")
    return index


OPERATORS: dict[str, Operator] = {
    "add": Operator(2, torch.add, operator.add, operator.add, infix="+"),
    "sub": Operator(2, torch.sub, operator.sub, operator.sub, infix="-"),
    "mul": Operator(2, torch.mul, operator.mul, operator.mul, infix="*"),
    "div": Operator(2, torch.div, operator.truediv, operator.truediv, floats_only=True, special=True, infix="/"),
    "fma": Operator(3, lambda a, b, c: a * b + c, z3=lambda a, b, c: a * b + c, floats_only=True),
    "neg": Operator(1, torch.neg, operator.neg, operator.neg),
    "abs": Operator(1, torch.abs, z3=lambda a: z3.If(a < 0, -a, a)),
    # Both give NaN if either operand is NaN.
    "max": Operator(2, torch.maximum, z3=lambda a, b: z3.If(a > b, a, b)),
    "min": Operator(2, torch.minimum, z3=lambda a, b: z3.If(a < b, a, b)),
    # As in Python, `floordiv` and `mod` round down; as in C, `truncdiv` and `fmod` round towards zero.
    "floordiv": Operator(2, _quotient("floor"), z3=_z3_floor_div, infix="//"),
    "mod": Operator(2, lambda a, b: a % _nonzero(b), z3=lambda a, b: a - b * _z3_floor_div(a, b), infix="%"),
    "truncdiv": Operator(2, _quotient("trunc")),
    "fmod": Operator(2, lambda a, b: torch.fmod(a, _nonzero(b))),
    "pow": Operator(2, torch.pow, floats_only=True, special=True),
    "exp": _real(torch.exp, sympy.exp),
    "exp2": _real(torch.exp2, lambda a: 2**a),
    "expm1": _real(torch.expm1),
    "log": _real(torch.log),
    "log2": _real(torch.log2),
    "log1p": _real(torch.log1p),
    "sqrt": _real(torch.sqrt),
    "rsqrt": _real(torch.rsqrt),
    "tanh": _real(torch.tanh),
    "sigmoid": _real(torch.sigmoid),
    "erf": _real(torch.erf),
    "erfc": _real(torch.erfc),
    "erfinv": _real(torch.erfinv),
    "sin": _real(torch.sin),
    "cos": _real(torch.cos),
    "asin": _real(torch.asin),
    "acos": _real(torch.acos),
    "atan": _real(torch.atan),
    "atan2": Operator(2, torch.atan2, floats_only=True, special=True),
    "asinh": _real(torch.asinh),
    "acosh": _real(torch.acosh),
    "hypot": Operator(2, torch.hypot, floats_only=True, special=True),
    "floor": _real(torch.floor, special=False),
    "ceil": _real(torch.ceil, special=False),
    "trunc": _real(torch.trunc, special=False),
    "round": _real(torch.round, special=False),  # ties to even
    "eq": Operator(2, torch.eq, z3=operator.eq, result="bool", infix="=="),
    "ne": Operator(2, torch.ne, z3=operator.ne, result="bool", infix="!="),
    "lt": Operator(2, torch.lt, z3=operator.lt, result="bool", infix="<"),
    "le": Operator(2, torch.le, z3=operator.le, result="bool", infix="<="),
    # Logical on bool, bitwise on integers; z3 knows the logical meaning.
    "and": Operator(2, torch.bitwise_and, z3=z3.And, infix="&"),
    "or": Operator(2, torch.bitwise_or, z3=z3.Or, infix="|"),
    "xor": Operator(2, torch.bitwise_xor, z3=z3.Xor, infix="^"),
    "not": Operator(1, torch.bitwise_not, z3=z3.Not),
    "shl": Operator(2, torch.bitwise_left_shift, infix="<<"),
    "shr": Operator(2, torch.bitwise_right_shift, infix=">>"),
    "where": Operator(3, torch.where, z3=z3.If, result="branch"),
    # A cast to a narrower float is a rounding that must be kept.
    "cast": Operator(1, lambda a, dtype: a.to(dtype), result="given"),
    "bitcast": Operator(1, lambda a, dtype: a.view(dtype), result="given"),
    # checked(index, size) is the index, and fails the call unless 0 <= index < size.
    "checked": Operator(2, _checked, z3=lambda index, size: index),
}
BITWISE = frozenset({"and", "or", "xor", "not"})
# Torch, libdevice and C's library of mathematics each have a function of this name and meaning.
STANDARD_FUNCTIONS = (
    "pow", "log1p", "tanh", "erf", "erfc", "erfinv", "asin", "acos", "atan", "atan2", "asinh", "acosh", "hypot",
)  # fmt: skip


@dataclass(frozen=True)
class Reducer:
    """`combine` names the operator that joins two partial results. A `position` reducer gives where the best lies."""

    combine: str
    torch: Meaning
    position: bool = False


REDUCERS: dict[str, Reducer] = {
    "sum": Reducer("add", lambda x, dim: x.sum(dim, dtype=x.dtype)),
    "prod": Reducer("mul", lambda x, dim: x.prod(dim, dtype=x.dtype)),
    "max": Reducer("max", torch.amax),  # on bool, `any`
    "min": Reducer("min", torch.amin),  # on bool, `all`
    # The first NaN, or else the first of the best.
    "argmax": Reducer("max", torch.argmax, position=True),
    "argmin": Reducer("min", torch.argmin, position=True),
}


def identity(combine: str, dtype: torch.dtype) -> bool | int | float:
    """The value that `combine` ignores."""
    if combine in ("add", "mul"):
        return int(combine == "mul")
    if dtype == torch.bool:
        return combine == "min"
    if dtype.is_floating_point:
        return math.inf if combine == "min" else -math.inf
    return torch.iinfo(dtype).max if combine == "min" else torch.iinfo(dtype).min


def holds_exactly(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of `narrow` is a value of `wide`."""
    if wide == narrow or narrow == torch.bool:
        return True
    if wide == torch.bool or (narrow.is_floating_point and not wide.is_floating_point):
        return False
    if narrow.is_floating_point:
        return torch.finfo(wide).eps <= torch.finfo(narrow).eps and torch.finfo(wide).max >= torch.finfo(narrow).max
    low, high = torch.iinfo(narrow).min, torch.iinfo(narrow).max
    if wide.is_floating_point:
        return max(-low, high) <= 2 / torch.finfo(wide).eps
    return torch.iinfo(wide).min <= low and high <= torch.iinfo(wide).max


def arithmetic_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are computed."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
