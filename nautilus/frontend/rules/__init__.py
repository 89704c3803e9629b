"""How each ATen operator is lifted.

A rule takes the `Operation` and then every argument of the operator's schema, in order. It returns the results as
values, or raises `Unsupported`. A key is one overload, or a packet that stands for all of its overloads.
"""

from collections.abc import Callable
from typing import Any

from nautilus.frontend.rules import (
    creation,
    dropout,
    indexing,
    matmul,
    normalisation,
    pointwise,
    pooling,
    reductions,
    series,
    views,
)

RULES: dict[Any, Callable[..., Any]] = {
    **creation.RULES,
    **dropout.RULES,
    **indexing.RULES,
    **matmul.RULES,
    **normalisation.RULES,
    **pointwise.RULES,
    **pooling.RULES,
    **reductions.RULES,
    **series.RULES,
    **views.RULES,
}


def rule_for(operator: Any) -> Callable[..., Any] | None:
    return RULES.get(operator) or RULES.get(getattr(operator, "overloadpacket", None))
