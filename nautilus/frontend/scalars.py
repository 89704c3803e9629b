"""Python's arithmetic on sizes and on floats that change from call to call, as expressions for kernels."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from nautilus.errors import Unsupported
from nautilus.frontend.rules.pointwise import power
from nautilus.frontend.values import Value, element
from nautilus.ir.build import apply
from nautilus.ir.expr import Expr

_ON_FLOATS: dict[Any, Callable[..., Expr]] = {
    **{function: function for function in (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)},
    **dict.fromkeys((operator.pow, math.pow), power),
    **dict.fromkeys((math.sqrt, torch.sym_sqrt, torch._sym_sqrt), lambda x: apply("sqrt", x)),  # type: ignore[attr-defined]
    **dict.fromkeys((torch.sym_float, torch.ops.aten._local_scalar_dense.default), lambda x: x),
}


def float_expression(function: Any, args: Sequence[Any]) -> Expr:
    """`function(*args)` in double precision, as Python computes it."""
    if function not in _ON_FLOATS or not all(isinstance(arg, int | float | sympy.Expr | Expr | Value) for arg in args):
        raise Unsupported("it is computed by Python")
    return _ON_FLOATS[function](*(element(arg, (), torch.float64) for arg in args))
