"""The tile program: what each block of a kernel does, with every loop, mask and tile size explicit.

An expression here stands for a tile. It spans those of its free axes whose tile size is above one, and an axis is
the vector of its current indices. A tile that overhangs its axis has padding lanes: `Inside` tells them apart, and the
scheduler has put it wherever it matters. Generators add no masks of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, Self, TypeAlias

import torch

from nautilus.ir.algebra import Call, Input, Output, View
from nautilus.ir.expr import Axis, Expr, Map, Tensor, in_order
from nautilus.ir.sizes import Bucket, Size

# "tf32" may lose all but the 11 leading bits of an operand. "leading" is the exact product of just those bits.
FloatProducts: TypeAlias = Literal["ieee", "tf32", "tf32x3", "leading"]
LEADING_BITS = -(1 << 13)  # of a float32


class Var(Expr):
    """A tile in registers that spans `axes`. With none, it is a scalar."""

    name: str
    axes: frozenset[Axis]

    def __new__(cls, name: str, dtype: torch.dtype, axes: frozenset[Axis] = frozenset()) -> Self:
        return cls._intern((), dtype, name=name, axes=axes)

    def _own_axes(self) -> frozenset[Axis]:
        return self.axes

    def _label(self) -> str:
        return f"{self.name}{[axis.order for axis in in_order(self.axes)]}"


class Inside(Expr):
    """True in the lanes where `axis < axis.size`."""

    axis: Axis

    def __new__(cls, axis: Axis) -> Self:
        return cls._intern((), torch.bool, axis=axis)

    def _own_axes(self) -> frozenset[Axis]:
        return frozenset({self.axis})

    def _label(self) -> str:
        return str(self.axis.order)


class First(Expr):
    """The first index of the current tile of `axis`, as a scalar."""

    axis: Axis

    def __new__(cls, axis: Axis) -> Self:
        return cls._intern((), torch.int64, axis=axis)

    def _label(self) -> str:
        return str(self.axis.order)


class Collapse(Expr):
    """The current tile of `body`, which spans `axis`, reduced along it by sum, prod, max or min."""

    op: str
    axis: Axis

    def __new__(cls, op: str, axis: Axis, body: Expr) -> Self:
        return cls._intern((body,), body.dtype, axis, op=op, axis=axis)

    def _label(self) -> str:
        return f"{self.op}{self.axis.order}"

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return type(self)(self.op, self.axis, args[0])


class Running(Expr):
    """A scan of `nautilus.ir.series.SERIES` along `axis`. In a tile program it covers only the current tile."""

    op: str

    def __new__(cls, op: str, axis: Expr, *terms: Expr) -> Self:
        return cls._intern((axis, *terms), terms[-1].dtype, op=op)

    @property
    def axis(self) -> Axis:
        assert isinstance(self.args[0], Axis)
        return self.args[0]

    @property
    def terms(self) -> tuple[Expr, ...]:
        return self.args[1:]

    def _label(self) -> str:
        return self.op

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Running(self.op, *args)


class Best(Expr):
    """The largest integers of `keys` along the current tile of `axis`, and of `onto`, in falling order along `rank`.

    The tile of `rank` is no longer than that of `axis`. `onto` is in that order already, or is the least integer.
    """

    axis: Axis
    rank: Axis

    def __new__(cls, keys: Expr, onto: Expr, axis: Axis, rank: Axis) -> Self:
        return cls._intern((keys, onto), keys.dtype, axis, axis=axis, rank=rank)

    def _own_axes(self) -> frozenset[Axis]:
        return frozenset({self.rank})

    def _label(self) -> str:
        return f"{self.axis.order}{self.rank.order}"

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Best(args[0], args[1], self.axis, self.rank)


class Across(Expr):
    """`body` reduced over the blocks of a team by sum, prod, max or min. Each gets the result. It is in no loop."""

    op: str

    def __new__(cls, op: str, body: Expr) -> Self:
        return cls._intern((body,), body.dtype, op=op)

    def _label(self) -> str:
        return self.op

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Across(self.op, args[0])


class Dot(Expr):
    """`onto` plus the sum of left·right along the current tile of `axis`, on the tensor cores.

    `left` spans a row axis and `axis`; `right` spans `axis` and a column axis. Both have one floating type of at most
    32 bits, and are summed in float32, or both are int8, and are summed in int32. `products` says how float32 is
    multiplied. `onto` has the sum's type, and is a constant or spans rows and columns.
    """

    axis: Axis
    products: FloatProducts

    def __new__(cls, left: Expr, right: Expr, onto: Expr, axis: Axis, products: FloatProducts = "ieee") -> Self:
        node = cls._intern((left, right, onto), onto.dtype, axis, axis=axis, products=products)
        node.free |= onto.free
        return node

    def _label(self) -> str:
        return f"{self.products}{self.axis.order}"

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Dot(args[0], args[1], args[2], self.axis, self.products)


BLOCK = Var("block", torch.int64)  # the number of the running block


@dataclass(frozen=True)
class Enter:
    """From here on, `axis` is the tile that begins at the scalar `start`."""

    axis: Axis
    start: Expr


@dataclass(frozen=True)
class Assign:
    """Give `var` a value, broadcast to its axes. Only the state of a loop is assigned more than once."""

    var: Var
    value: Expr


@dataclass(frozen=True)
class Store:
    """Write `value`, which has the tensor's type, at `offset` where `mask` holds. `offset` spans the other two."""

    tensor: Tensor
    offset: Expr
    value: Expr
    mask: Expr
    scatter: bool = False  # an update in place, which may leave elements unwritten or write one twice


@dataclass(frozen=True)
class Check:
    """Fail the call, as an index out of range does, unless `condition` holds in every lane."""

    condition: Expr
    message: str


@dataclass(frozen=True)
class Loop:
    """Run `body` with `axis` at each tile from the scalar `start`, a multiple of the tile size, while below `stop`."""

    axis: Axis
    start: Expr
    stop: Expr
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class When:
    """Run `body` if the scalar `condition` holds."""

    condition: Expr
    body: tuple[Statement, ...]


Statement: TypeAlias = Enter | Assign | Store | Check | Loop | When


@dataclass(frozen=True, eq=False)
class Kernel:
    """`blocks` runs of `body`. They are independent, but for `Across` among neighbours that the axis `team` numbers.

    `tiles` gives each axis its tile size, in the order in which a tile's dimensions are laid out. It is a power of two,
    or for the columns of a CUDA product a multiple of 16.
    Axes and variables have distinct identifiers as names. A variable or axis first set in a loop ends with the loop.
    `knobs` is for the generator: `warps`, `stages`, `tma` (1 to use the copy engine for the accesses that fit it),
    `early` (1 to start up while the previous kernel ends), and those that each family describes.
    """

    name: str
    tensors: tuple[Tensor, ...]
    tiles: Mapping[Axis, int]
    blocks: Size
    body: tuple[Statement, ...]
    knobs: Mapping[str, int]
    backend: Literal["triton", "cuda"] = "triton"
    notes: tuple[str, ...] = ()  # the mathematics and the schedule, in lines for people
    team: Axis | None = None

    def span(self, expr: Expr) -> tuple[Axis, ...]:
        """The dimensions of the tile that `expr` stands for."""
        return tuple(axis for axis, tile in self.tiles.items() if tile > 1 and axis in expr.free)


@dataclass(frozen=True)
class Launch:
    """Run a kernel on `tensors`, which stand for `kernel.tensors` one by one and differ at most in name."""

    kernel: Kernel
    tensors: tuple[Tensor, ...]

    @property
    def writes(self) -> list[Tensor]:
        stored = {s.tensor for s in statements(self.kernel.body) if isinstance(s, Store)}
        return [actual for formal, actual in zip(self.kernel.tensors, self.tensors, strict=True) if formal in stored]

    @property
    def reads(self) -> list[Tensor]:
        written = self.writes
        return [tensor for tensor in self.tensors if tensor not in written]


@dataclass(frozen=True)
class Allocate:
    """Make `tensor`, with its strides and no values."""

    tensor: Tensor

    @property
    def reads(self) -> list[Tensor]:
        return []

    @property
    def writes(self) -> list[Tensor]:
        return [self.tensor]


HostStep: TypeAlias = Allocate | Launch | View | Call


@dataclass(frozen=True)
class TileProgram:
    """A scheduled program: its signature, and what the host does in order. It is right for all sizes in `bucket`."""

    name: str
    inputs: tuple[Input, ...]
    steps: tuple[HostStep, ...]
    outputs: tuple[Output, ...]
    bucket: Bucket = field(default_factory=Bucket)

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps if isinstance(step, Launch)]


def statements(body: tuple[Statement, ...]) -> Iterator[Statement]:
    """Every statement, nested ones too, in program order."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop | When):
            yield from statements(statement.body)


def expressions(statement: Statement) -> list[Expr]:
    """The expressions that a statement itself evaluates."""
    return [value for name, value in vars(statement).items() if isinstance(value, Expr) and name not in ("var", "axis")]


def rebuilt(expr: Expr, change: Callable[[Expr], Expr | None]) -> Expr:
    """A substitution that simplifies nothing, so that every operand keeps its span."""
    if found := change(expr):
        return found
    args = tuple(rebuilt(arg, change) for arg in expr.args)
    return Map(expr.op, args, expr.dtype) if isinstance(expr, Map) else expr.with_args(args)
