"""Dropout, with a mask that is a hash of a seed and the element's position, and so fuses like any other map."""

from collections.abc import Callable
from typing import Any

import torch

from nautilus.errors import Unsupported
from nautilus.frontend.builder import Operation
from nautilus.frontend.values import Value
from nautilus.ir.algebra import Call
from nautilus.ir.build import apply, cast, const, flatten, load
from nautilus.ir.expr import Expr, Tensor

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


def _mixed(counter: Expr) -> Expr:
    """SplitMix64, less its last step, which leaves the high bits as they are."""
    bits = counter * const(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = apply("xor", bits, apply("shr", bits, shift) & (2 ** (64 - shift) - 1)) * const(factor)
    return bits


def _seed(op: Operation) -> Expr:
    """Drawn from PyTorch's generator at each call, so that `manual_seed`, checkpoints and CUDA graphs govern it."""
    seed = Tensor.dense(op.builder.names.fresh("seed"), (), torch.int64)
    options = {"dtype": torch.int64, "device": op.builder.device}
    op.builder.steps.append(
        Call("torch.ops.aten.randint.low", (_LOWEST, _HIGHEST, []), options, (seed,), None, op.origin)
    )
    return load(seed, ())


def _dropout(op: Operation, x: Value, chance: Any, train: bool | None) -> tuple[Value, Value]:
    if op.on_host or train is False or not isinstance(chance, int | float) or not 0 <= chance < 1:
        raise Unsupported("it is not a draw with a fixed chance below 1")
    seed, least = _seed(op), _LOWEST + int(chance * 2**64)
    kept = op.result(lambda i: _mixed(apply("xor", flatten(i, x.shape), seed)) >= least, 1, "kept")
    return op.result(lambda i: x.at(i) * cast(kept.at(i), x.at(i).dtype) * (1 / (1 - chance))), kept


RULES: dict[Any, Callable[..., Any]] = {torch.ops.aten.native_dropout.default: _dropout}
