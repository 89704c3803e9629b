"""The algebra: a program is a list of definitions, each loadable like an input."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeAlias

import sympy
from torch.utils._pytree import tree_leaves

from nautilus.errors import InternalError
from nautilus.ir.build import TRUE, substitute
from nautilus.ir.expr import Axis, Expr, Tensor, tensors_read
from nautilus.ir.ops import arithmetic_type
from nautilus.ir.sizes import Bucket, Size


@dataclass(frozen=True)
class Origin:
    """The PyTorch operator that a step came from, and the user's line as `file:line: code`."""

    operator: str = ""
    line: str = ""


def axes_of(shape: Iterable[Size]) -> tuple[Axis, ...]:
    """The axes over which a definition of this shape is written."""
    return tuple(Axis(f"i{dim}", size) for dim, size in enumerate(shape))


@dataclass(frozen=True)
class Definition:
    """`tensor[axes] = body`, over `axes_of(tensor.shape)`.

    A 16-bit tensor has a float32 body. Storing it rounds, but whoever reads it may instead use the body unrounded.
    So a rounding that must be kept is a pair of casts in the body.
    """

    tensor: Tensor
    body: Expr
    origin: Origin = Origin()

    @property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.tensor.shape)

    def at(self, index: Sequence[Expr]) -> Expr:
        return substitute(self.body, dict(zip(self.axes, index, strict=True)))

    @property
    def reads(self) -> list[Tensor]:
        return tensors_read(self.body)

    @property
    def writes(self) -> list[Tensor]:
        return [self.tensor]


@dataclass(frozen=True)
class Update:
    """`tensor[index] = body` in place, at each point of `axes` where `mask` holds. The rest of it stays.

    All of the right side is read before any of it is written. The tensor is an input or an earlier step's result.
    """

    tensor: Tensor
    axes: tuple[Axis, ...]
    index: tuple[Expr, ...]
    body: Expr
    mask: Expr = TRUE
    origin: Origin = Origin()

    @property
    def reads(self) -> list[Tensor]:
        return list(dict.fromkeys([self.tensor, *tensors_read(self.body, self.mask, *self.index)]))

    @property
    def writes(self) -> list[Tensor]:
        return [self.tensor]


@dataclass(frozen=True)
class View:
    """`tensor` is the memory of `base`, from `offset` elements past its first. Only calls and outputs need one."""

    tensor: Tensor
    base: Tensor
    offset: Size = 0

    @property
    def reads(self) -> list[Tensor]:
        return [self.base]

    @property
    def writes(self) -> list[Tensor]:
        return [self.tensor]


@dataclass(frozen=True)
class Opaque:
    """A value that only calls look into: a tensor on another device, a generator, a number that a call returned."""

    name: str


@dataclass(frozen=True, eq=False)
class Call:
    """A PyTorch operator that stays one. It may change its arguments, so no step moves across it that reads them.

    `function` is a dotted name under `torch`, `operator` or `math`, or an argument that holds the callable. The leaves
    of `args` and `kwargs` are tensors, opaque values, sizes and plain constants. `results` follows the flattened
    result, with None for what is unused. `reason` says why it was not lifted, and is None for a call chosen on merit.
    """

    function: str | Opaque
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Tensor | Opaque | None, ...]
    reason: str | None
    origin: Origin = Origin()

    @property
    def reads(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    @property
    def writes(self) -> list[Tensor]:
        return [result for result in self.results if isinstance(result, Tensor)]


Step: TypeAlias = Definition | Update | View | Call
# An integer argument that is not a bare symbol is an Opaque. Other symbols are read off the inputs' shapes and strides.
Input: TypeAlias = Tensor | Opaque | sympy.Symbol
Output: TypeAlias = Tensor | Opaque | Size | float | None


@dataclass(frozen=True)
class Program:
    """A function from `inputs` to the tuple of `outputs`. Every tensor that is not `on_host` lies on one device."""

    name: str
    inputs: tuple[Input, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Output, ...]
    bucket: Bucket = field(default_factory=Bucket)


def check(program: Program) -> None:
    """Raise unless each tensor is defined once and before its use, and each body fits its definition."""
    known = {value.name: value for value in program.inputs if isinstance(value, Tensor)}

    def need(tensors: Iterable[Any], user: str) -> None:
        for tensor in tensors:
            if isinstance(tensor, Tensor) and known.get(tensor.name) != tensor:
                raise InternalError(f"{user} reads {tensor.name}, which is not defined before it")

    for step in program.steps:
        need(step.reads, ", ".join(tensor.name for tensor in step.writes) or "a call")
        if isinstance(step, Definition | Update):
            if not step.body.free <= set(step.axes):
                raise InternalError(f"{step.tensor.name} uses unbound axes {set(step.body.free) - set(step.axes)}")
            if step.body.dtype != arithmetic_type(step.tensor.dtype):
                raise InternalError(f"{step.tensor.name} is {step.tensor.dtype} with a body in {step.body.dtype}")
        for tensor in () if isinstance(step, Update) else step.writes:
            if known.setdefault(tensor.name, tensor) is not tensor or not tensor.name.isidentifier():
                raise InternalError(f"{tensor.name!r} is defined twice, or is not a name")
    need(program.outputs, "the result")


def fresh_name(hint: str, taken: set[str]) -> str:
    name = next(name for n in count() if (name := f"{hint}_{n}" if n else hint) not in taken)
    taken.add(name)
    return name


def names_in(inputs: Iterable[Input], steps: Iterable[Step]) -> set[str]:
    return {value.name for value in inputs} | {tensor.name for step in steps for tensor in step.writes}
