"""The structural rules of a tile program: scopes, spans, types and the shapes of dots."""

from dataclasses import replace

import torch

from nautilus.errors import InternalError
from nautilus.ir.expr import Axis, Const, Expr, Fetch, Map, Tensor, walk
from nautilus.ir.sizes import power_of_two_above
from nautilus.ir.tile import (
    BLOCK,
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
    Kernel,
    Launch,
    Loop,
    Running,
    Statement,
    Store,
    TileProgram,
    Var,
    When,
    expressions,
    statements,
)


def check_tile_program(program: TileProgram) -> None:
    """Raise unless each kernel is well formed, and each tensor is made once and before its use."""
    for kernel in dict.fromkeys(program.kernels):
        check_kernel(kernel)
    made = {value.name: value for value in program.inputs if isinstance(value, Tensor)}

    def need(holds: bool, complaint: str) -> None:
        if not holds:
            raise InternalError(f"{program.name}: {complaint}")

    for step in program.steps:
        if isinstance(step, Launch):
            formal, actual = ([replace(t, name="") for t in ts] for ts in (step.kernel.tensors, step.tensors))
            need(formal == actual, f"{step.kernel.name} is launched on tensors of other types")
        for tensor in step.tensors if isinstance(step, Launch) else step.reads:
            need(made.get(tensor.name) == tensor, f"{tensor.name} is used before it is made")
        for tensor in () if isinstance(step, Launch) else step.writes:
            need(tensor.name not in made, f"{tensor.name} is made twice")
            need(not (isinstance(step, Allocate) and tensor.on_host), f"{tensor.name} is allocated on the host")
            made[tensor.name] = tensor
    for output in program.outputs:
        if isinstance(output, Tensor):
            need(made.get(output.name) == output, f"the result {output.name} is never made")


def check_kernel(kernel: Kernel) -> None:
    """Raise InternalError, naming the first rule that `kernel` breaks."""
    checker = _Checker(kernel)
    for axis, tile in kernel.tiles.items():
        fits = tile == power_of_two_above(tile) or (kernel.backend == "cuda" and tile % 16 == 0)
        checker.need(fits, f"the tile of {axis.name}, {tile}, is not a power of two")
    named: set[Axis | Var] = {*kernel.tiles, *(s.var for s in statements(kernel.body) if isinstance(s, Assign))}
    checker.need(len({value.name for value in named}) == len(named), "two axes or variables share a name")
    checker.body(kernel.body, {BLOCK})


class _Checker:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def need(self, holds: bool, complaint: str) -> None:
        if not holds:
            raise InternalError(f"{self.kernel.name}: {complaint}")

    def span(self, expr: Expr) -> set[Axis]:
        return set(self.kernel.span(expr))

    def scalar(self, expr: Expr, dtype: torch.dtype, role: str) -> None:
        self.need(expr.dtype == dtype and not self.span(expr), f"{role} is not a scalar of type {dtype}")

    def body(self, body: tuple[Statement, ...], outer: set[Expr]) -> None:
        scope = set(outer)
        for statement in body:
            for node in walk(*expressions(statement)):
                self.node(node, scope)
            self.statement(statement, scope)

    def statement(self, statement: Statement, scope: set[Expr]) -> None:
        if isinstance(statement, Enter | Loop):
            self.need(statement.axis in self.kernel.tiles, f"{statement.axis.name} has no tile size")
            for limit in expressions(statement):
                self.scalar(limit, torch.int64, f"a limit of {statement.axis.name}")
        match statement:
            case Enter(axis):
                scope.add(axis)
            case Assign(var, value):
                self.need(var.dtype == value.dtype, f"{var.name} is {var.dtype} and is given {value.dtype}")
                self.need(self.span(value) <= self.span(var), f"{var.name} is given a tile that it does not span")
                scope.add(var)
            case Store(tensor, offset, value, mask):
                self.access(tensor, offset, mask)
                self.need(not tensor.on_host, f"{tensor.name} is on the host and is written")
                self.need(value.dtype == tensor.dtype, f"{tensor.name} is {tensor.dtype} and is given {value.dtype}")
                spans = self.span(value) | self.span(mask) <= self.span(offset)
                self.need(spans, f"the offset into {tensor.name} does not span the value and the mask")
            case Check(condition):
                self.need(condition.dtype == torch.bool, "a check is not of type bool")
            case Loop(axis, start, _, body):
                if isinstance(start, Const) and isinstance(start.value, int):
                    self.need(start.value % self.kernel.tiles[axis] == 0, f"{axis.name} starts inside a tile")
                self.body(body, scope | {axis})
            case When(condition, body):
                self.scalar(condition, torch.bool, "the condition of a branch")
                self.body(body, scope)

    def access(self, tensor: Tensor, offset: Expr, mask: Expr) -> None:
        self.need(tensor in self.kernel.tensors, f"{tensor.name} is not one of the kernel's tensors")
        self.need((offset.dtype, mask.dtype) == (torch.int64, torch.bool), f"{tensor.name} has an ill-typed address")

    def node(self, node: Expr, scope: set[Expr]) -> None:
        match node:
            case Axis() | Var():
                self.need(node in scope, f"{node.name} is used where it is not set")
                self.need(node.free <= self.kernel.tiles.keys(), f"{node.name} spans an axis with no tile size")
            case Inside() | First():
                self.node(node.axis, scope)
            case Fetch():
                self.access(node.tensor, node.offset, node.mask)
            case Collapse():
                self.need(node.op in ("sum", "prod", "max", "min"), f"a tile cannot be collapsed by {node.op}")
                tile = self.kernel.tiles.get(node.axis)
                spans = tile == 1 or (tile is not None and node.axis in node.args[0].free)
                self.need(spans, f"a tile is collapsed along {node.axis.name}, which it does not span")
            case Running():
                self.need(all(node.axis in term.free for term in node.terms), "a scan's terms do not span its axis")
            case Best():
                self.need(
                    self.kernel.tiles[node.rank] <= self.kernel.tiles[node.axis], "there are more ranks than keys"
                )
            case Across():
                outermost = any(isinstance(s, Assign) and s.value is node for s in self.kernel.body)
                self.need(outermost and self.kernel.team is not None, "blocks are joined in a loop, or with no team")
            case Dot():
                self.dot(node)
            case Map():
                self.need(node.op != "checked", "a checked index has not become a Check")
            case _:
                self.need(isinstance(node, Const), f"a tile cannot hold a {type(node).__name__}")

    def dot(self, dot: Dot) -> None:
        left, right, onto = dot.args
        rows, columns = self.span(left), self.span(right)
        shaped = len(rows) == len(columns) == 2 and rows & columns == {dot.axis}
        self.need(shaped, f"a dot along {dot.axis.name} is not of a row and a column matrix")
        real = left.dtype.is_floating_point and left.dtype != torch.float64 and onto.dtype == torch.float32
        typed = left.dtype == right.dtype and (real or (left.dtype, onto.dtype) == (torch.int8, torch.int32))
        self.need(typed, f"a dot cannot take {[arg.dtype for arg in dot.args]}")
        self.need(self.span(onto) <= rows ^ columns, "a dot adds onto a tile of another shape")
