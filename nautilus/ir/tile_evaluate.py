"""The meaning of a tile program, computed with torch one team of blocks at a time."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nautilus.errors import InternalError
from nautilus.ir.evaluate import Evaluator, Memory, Scope
from nautilus.ir.expr import Axis, Expr, Fetch, Map, Tensor, walk
from nautilus.ir.ops import REDUCERS
from nautilus.ir.series import SERIES
from nautilus.ir.tile import (
    BLOCK,
    LEADING_BITS,
    Across,
    Allocate,
    Assign,
    Best,
    Check,
    Collapse,
    Dot,
    Enter,
    First,
    Inside,
    Launch,
    Loop,
    Running,
    Statement,
    Store,
    TileProgram,
    Var,
    When,
)

_Member = tuple[dict[Expr, torch.Tensor], dict[Axis, torch.Tensor]]  # one block's variables and axes


def run(program: TileProgram, args: Sequence[Any]) -> tuple[Any, ...]:
    """The outputs of `program`. An access out of bounds raises InternalError, and a failed Check raises IndexError."""
    memory = Memory(program.inputs, args)
    for step in program.steps:
        if isinstance(step, Allocate):
            memory.allocate(step.tensor)
            memory.flat(step.tensor).fill_(_poison(step.tensor.dtype))
        elif isinstance(step, Launch):
            _Tiles(memory, step).launch()
        else:
            memory.run(step)
    return tuple(memory.value(output) for output in program.outputs)


def _poison(dtype: torch.dtype) -> float:
    """A value that shows where an element was never written."""
    if dtype.is_floating_point:
        return math.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).max // 3


class _Tiles(Evaluator):
    """One launch. A tile has a dimension for each tiled axis of the kernel, of length 1 where it does not span it."""

    def __init__(self, memory: Memory, launch: Launch) -> None:
        super().__init__(memory, wide=False)
        self.kernel = launch.kernel
        self.arrays = {f: memory.flat(a) for f, a in zip(self.kernel.tensors, launch.tensors, strict=True)}
        self.dims = [axis for axis, tile in self.kernel.tiles.items() if tile > 1]
        self.variables: dict[Expr, torch.Tensor] = {}

    def launch(self) -> None:
        team = self.memory.size(self.kernel.team.size) if self.kernel.team else 1
        for first in range(0, self.memory.size(self.kernel.blocks), team):
            members: list[_Member] = [
                ({BLOCK: torch.tensor(first + n).to(self.memory.device)}, {}) for n in range(team)
            ]
            for statement in self.kernel.body:
                self.in_step(statement, members)

    def in_step(self, statement: Statement, members: list[_Member]) -> None:
        own = statement
        if isinstance(statement, Assign) and isinstance(statement.value, Across):
            own = Assign(statement.var, statement.value.args[0])
        for self.variables, scope in members:
            self.step(own, scope)
        if isinstance(statement, Assign) and isinstance(statement.value, Across):
            total = REDUCERS[statement.value.op].torch(torch.stack([held[statement.var] for held, _ in members]), 0)
            for held, _ in members:
                held[statement.var] = total

    def shape(self, axes: frozenset[Axis]) -> list[int]:
        return [self.kernel.tiles[axis] if axis in axes else 1 for axis in self.dims]

    def indices(self, axis: Axis, start: int) -> torch.Tensor:
        return torch.arange(start, start + self.kernel.tiles[axis], device=self.memory.device).view(
            self.shape(axis.free)
        )

    def tiles(self, scope: Scope, *exprs: Expr) -> list[torch.Tensor]:
        done: dict[Expr, torch.Tensor] = {}
        for node in walk(*exprs):  # operands first, so that a long chain does not recurse
            self.value(node, scope, done)
        return [done[expr] for expr in exprs]

    def execute(self, body: tuple[Statement, ...], outer: Scope) -> None:
        scope, known = dict(outer), set(self.variables)
        for statement in body:
            self.step(statement, scope)
        for var in self.variables.keys() - known:
            del self.variables[var]

    def step(self, statement: Statement, scope: dict[Axis, torch.Tensor]) -> None:
        match statement:
            case Enter(axis, start):
                scope[axis] = self.indices(axis, int(self.tiles(scope, start)[0]))
            case Assign(var, value):
                self.variables[var] = self.tiles(scope, value)[0].expand(self.shape(var.axes))
            case Store(tensor, offset, value, mask):
                at, values, live = torch.broadcast_tensors(*self.tiles(scope, offset, value, mask))
                self.array(tensor, at, live)[at[live]] = values[live]
            case Check(condition, message):
                if not self.tiles(scope, condition)[0].all():
                    raise IndexError(message)
            case Loop(axis, start, stop, inner):
                first, last = map(int, self.tiles(scope, start, stop))
                for begin in range(first, last, self.kernel.tiles[axis]):
                    self.execute(inner, {**scope, axis: self.indices(axis, begin)})
            case When(condition, inner):
                if self.tiles(scope, condition)[0]:
                    self.execute(inner, scope)

    def array(self, tensor: Tensor, offset: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """The memory of `tensor`, once the lanes of `mask` are seen to lie within it."""
        array = self.arrays[tensor]
        offset, wild = torch.broadcast_tensors(offset, mask & ((offset < 0) | (offset >= len(array))))
        if wild.any():
            raise InternalError(
                f"{self.kernel.name}, block {int(self.variables[BLOCK])}: "
                f"offset {int(offset[wild][0])} is outside the {len(array)} elements of {tensor.name}"
            )
        return array

    def compute(self, expr: Expr, scope: Scope, done: dict[Expr, torch.Tensor]) -> torch.Tensor:
        args = [self.value(arg, scope, done) for arg in expr.args]
        match expr:
            case Var():
                return self.variables[expr]
            case Inside():
                return scope[expr.axis] < self.memory.size(expr.axis.size)
            case First():
                return scope[expr.axis].min()
            case Fetch():
                return self._fetch(expr.tensor, *args)
            case Collapse() if expr.axis in self.dims:
                dim = self.dims.index(expr.axis)
                collapsed: torch.Tensor = REDUCERS[expr.op].torch(args[0].expand(self.shape(expr.args[0].free)), dim)
                return collapsed.unsqueeze(dim)
            case Collapse():
                return args[0]
            case Running():
                terms = (term.expand(self.shape(expr.free)) for term in args[1:])
                return SERIES[expr.op](*terms, self.dims.index(expr.axis))
            case Best():
                along, rank = self.dims.index(expr.axis), self.dims.index(expr.rank)
                keys = args[0].expand(self.shape(expr.free - {expr.rank} | {expr.axis})).transpose(along, rank)
                return (
                    torch.cat([keys, args[1].expand(self.shape(expr.free))], rank)
                    .topk(self.kernel.tiles[expr.rank], rank)
                    .values
                )
            case Dot():
                dim = self.dims.index(expr.axis)
                if expr.products == "leading":
                    args[:2] = ((side.view(torch.int32) & LEADING_BITS).view(torch.float32) for side in args[:2])
                wide = torch.float64 if expr.dtype.is_floating_point else torch.int64
                left, right = (operand.to(wide).movedim(dim, 0) for operand in args[:2])
                return (torch.einsum("k...,k...->...", left, right).unsqueeze(dim) + args[2]).to(expr.dtype)
            case Map(op="fma"):
                return (args[0].double() * args[1].double() + args[2].double()).to(expr.dtype)  # the product is exact
        return super().compute(expr, scope, done)

    def _fetch(self, tensor: Tensor, offset: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        array = self.array(tensor, offset, mask).to(self.memory.device)
        zero = array.new_zeros(())
        offset = torch.where(mask, offset, 0)
        # A tile is a copy: indexing by a tensor of no dimensions would give a view, which a later store changes.
        loaded = array[offset.flatten()].view(offset.shape) if len(array) else zero
        return torch.where(mask, loaded, zero)
