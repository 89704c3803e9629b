"""The `_foreach` operators, of which optimisers are made, as one operator for each tensor of their lists."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_ALIKE = ("abs", "add", "div", "exp", "lerp", "mul", "neg", "pow", "reciprocal", "rsqrt", "sign", "sqrt", "sub")
_OF_ONE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _ALIKE},
    **dict.fromkeys(("maximum", "clamp_min"), torch.clamp_min),
    **dict.fromkeys(("minimum", "clamp_max"), torch.clamp_max),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "copy": aten.copy.default,
}


def _for_each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    count = max(len(arg) for arg in args if isinstance(arg, list | tuple))
    lists = (arg if isinstance(arg, list | tuple) else [arg] * count for arg in args)
    return [function(*own, **kwargs) for own in zip(*lists, strict=True)]


def list_decompositions() -> dict[Any, Callable[..., Any]]:
    """An overload that takes its numbers in one tensor would need them on the host, and stays whole."""
    packets = {getattr(aten, f"_foreach_{name}"): function for name, function in _OF_ONE.items()}
    return {
        getattr(packet, overload): partial(_for_each, function)
        for packet, function in packets.items()
        for overload in packet.overloads()
        if not overload.endswith("out") and not (overload == "Tensor" and "addc" in packet.__name__)
    }
