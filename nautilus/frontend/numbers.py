"""Floats that change where Dynamo needs a constant. It compiles again for each, but the kernels need not change."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any

import torch

from nautilus.frontend.lift import Lifted
from nautilus.ir.algebra import Definition, Program, Step, Update, names_in
from nautilus.ir.build import cast, load
from nautilus.ir.expr import Const, Expr, Map, Reduce, Tensor


def with_changing_floats_as_inputs(lifted: Lifted, earlier: Sequence[Program]) -> Lifted:
    """`earlier` are programs from the same code. A constant that was another in one of them becomes an input."""
    program = lifted.program
    alike = [other for other in earlier if (other.inputs, len(other.steps)) == (program.inputs, len(program.steps))]
    taken = names_in(program.inputs, program.steps)
    names = (name for n in count() if (name := f"number_{n}") not in taken)
    numbers: dict[Tensor, float] = {}

    @cache
    def general(own: Expr, *others: Expr) -> Expr:
        others = tuple(other for other in others if other is not own and _kind(other) == _kind(own))
        if others and isinstance(own, Map | Reduce):
            return own.with_args(tuple(map(general, own.args, *(other.args for other in others))))
        if others and isinstance(own, Const) and own.dtype.is_floating_point and math.isfinite(own.value):
            number = Tensor(next(names), (), torch.float64, (), on_host=True)
            numbers[number] = own.value
            return cast(load(number, ()), own.dtype)
        return own

    def generalised(step: Step, *others: Step) -> Step:
        if not isinstance(step, Definition | Update):
            return step
        return replace(step, body=general(step.body, *(o.body for o in others if isinstance(o, Definition | Update))))

    steps = tuple(map(generalised, program.steps, *(other.steps for other in alike))) if alike else program.steps
    with torch.utils._python_dispatch._disable_current_modes():
        values = [torch.tensor(value, dtype=torch.float64, device="cpu") for value in numbers.values()]
    program = replace(program, inputs=(*program.inputs, *numbers), steps=steps)
    return replace(lifted, program=program, constants=(*lifted.constants, *values))


def _kind(node: Expr) -> tuple[Any, ...]:
    return type(node), node.dtype, getattr(node, "op", None), len(node.args)
