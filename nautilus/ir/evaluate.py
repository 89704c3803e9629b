"""The meaning of the algebra, computed with torch. In float64 it is the reference of the numerics contract."""

import importlib
import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch.utils._pytree import tree_leaves, tree_map

from nautilus.ir.algebra import Call, Definition, Input, Opaque, Program, Update, View
from nautilus.ir.expr import Axis, Const, Expr, Fetch, Load, Map, Reduce, Series, Tensor, is_map
from nautilus.ir.ops import OPERATORS, REDUCERS
from nautilus.ir.series import SERIES
from nautilus.ir.sizes import Size

# A value has one dimension for each axis in scope, newest first, of length 1 where it does not depend on that axis.
Scope = Mapping[Axis, torch.Tensor]


class Memory:
    """The values of a program's tensors, opaque values and symbols, and the steps that run on the host."""

    def __init__(self, inputs: Sequence[Input], args: Sequence[Any], device: torch.device | None = None) -> None:
        self.values: dict[str, Any] = {}
        self.symbols: dict[sympy.Symbol, int] = {}
        for formal, actual in zip(inputs, args, strict=True):
            if isinstance(formal, sympy.Symbol):
                self.symbols[formal] = actual
                continue
            self.values[formal.name] = actual
            if isinstance(formal, Tensor) and not formal.on_host:
                device = device or actual.device
                for size, number in zip(formal.shape + formal.strides, (*actual.shape, *actual.stride()), strict=True):
                    if isinstance(size, sympy.Symbol):
                        self.symbols.setdefault(size, number)
        self.device = device or torch.device("cpu")

    def size(self, size: Size) -> int:
        return size if isinstance(size, int) else int(size.xreplace(self.symbols))

    def sizes(self, sizes: Sequence[Size]) -> list[int]:
        return [self.size(size) for size in sizes]

    def value(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor | Opaque):
            return self.values[leaf.name]
        return self.size(leaf) if isinstance(leaf, sympy.Expr) else leaf

    def allocate(self, tensor: Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        shape, strides = self.sizes(tensor.shape), self.sizes(tensor.strides)
        made = torch.empty_strided(shape, strides, dtype=dtype or tensor.dtype, device=self.device)
        self.values[tensor.name] = made
        return made

    def flat(self, tensor: Tensor) -> torch.Tensor:
        """The memory that offsets into `tensor` refer to."""
        flat: torch.Tensor = self.value(tensor).as_strided((self.size(tensor.span),), (1,))
        return flat

    def run(self, step: View | Call) -> None:
        if isinstance(step, View):
            base, shape, strides = self.value(step.base), self.sizes(step.tensor.shape), self.sizes(step.tensor.strides)
            offset = base.storage_offset() + self.size(step.offset)
            self.values[step.tensor.name] = base.as_strided(shape, strides, offset)
            return
        if isinstance(step.function, Opaque):
            function = self.value(step.function)
        else:
            module, *path = step.function.split(".")
            function = reduce(getattr, path, importlib.import_module(module))
        args, kwargs = tree_map(self._argument, (step.args, step.kwargs))
        for result, actual in zip(step.results, tree_leaves(function(*args, **kwargs)), strict=False):
            if (
                isinstance(result, Tensor)
                and not result.on_host
                and list(actual.stride()) != self.sizes(result.strides)
            ):
                self.allocate(result).copy_(actual)
            elif result is not None:
                self.values[result.name] = actual

    def _argument(self, leaf: Any) -> Any:
        return self.value(leaf).to(leaf.dtype) if isinstance(leaf, Tensor) else self.value(leaf)


class Evaluator:
    """Evaluates expressions over ranges of their axes. If `wide`, float32 arithmetic is done in float64."""

    def __init__(self, memory: Memory, wide: bool) -> None:
        self.memory, self.wide = memory, wide

    def held_as(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float64 if self.wide and dtype.is_floating_point else dtype

    def over(self, expr: Expr, ranges: Mapping[Axis, torch.Tensor]) -> torch.Tensor:
        """The values of `expr`, with one dimension for each entry of `ranges` and at the indices that it lists."""
        scope = {axis: at.view(-1, *[1] * dim) for dim, (axis, at) in enumerate(reversed(list(ranges.items())))}
        return self.value(expr, scope, {}).expand([len(at) for at in ranges.values()])

    def whole(self, axes: Sequence[Axis]) -> dict[Axis, torch.Tensor]:
        return {axis: torch.arange(self.memory.size(axis.size), device=self.memory.device) for axis in axes}

    def value(self, expr: Expr, scope: Scope, done: dict[Expr, torch.Tensor]) -> torch.Tensor:
        if expr not in done:
            done[expr] = self.compute(expr, scope, done)
        return done[expr]

    def compute(self, expr: Expr, scope: Scope, done: dict[Expr, torch.Tensor]) -> torch.Tensor:
        if isinstance(expr, Axis):
            return scope[expr]
        if isinstance(expr, Const):
            held = torch.float64 if expr.dtype.is_floating_point else expr.dtype
            number = torch.tensor(self.memory.value(expr.value), dtype=held, device=self.memory.device)
            return number.to(self.held_as(expr.dtype))
        if isinstance(expr, Reduce):
            return self._reduce(expr, scope, done)
        if isinstance(expr, Series):
            return self._series(expr, scope, done)
        args = [self.value(arg, scope, done) for arg in expr.args]
        if isinstance(expr, Map):
            return self._map(expr, args)
        assert isinstance(expr, Load | Fetch)
        source = self.memory.flat(expr.tensor) if isinstance(expr, Fetch) else self.memory.value(expr.tensor)
        source = source.to(self.memory.device)
        if source.numel() == 0:
            return torch.zeros((), dtype=self.held_as(expr.dtype), device=self.memory.device)
        index = tuple(at.clamp(0, size - 1) for at, size in zip(args, source.shape, strict=False))
        loaded: torch.Tensor = source[index].to(self.held_as(expr.dtype))
        return torch.where(args[1], loaded, torch.zeros_like(loaded)) if isinstance(expr, Fetch) else loaded

    def _map(self, expr: Map, args: list[torch.Tensor]) -> torch.Tensor:
        rule, source = OPERATORS[expr.op], expr.args[0].dtype
        result: torch.Tensor
        if rule.result != "given":
            result = rule.torch(*args)
        elif expr.op == "cast" and expr.dtype == torch.float32 and source != torch.float64:
            result = args[0]  # no rounding that the user asked for
        else:
            result = rule.torch(args[0].to(source), expr.dtype)
        return result.to(self.held_as(expr.dtype))

    def _series(self, expr: Series, scope: Scope, done: dict[Expr, torch.Tensor]) -> torch.Tensor:
        depth = max((at.ndim for at in scope.values()), default=0)
        indices = self.whole([expr.axis])[expr.axis].view(-1, *[1] * depth)
        known = {node: value for node, value in done.items() if expr.axis not in node.free}
        *terms, _ = torch.broadcast_tensors(
            *(self.value(t, {**scope, expr.axis: indices}, known) for t in expr.terms), indices
        )
        at = self.value(expr.at, scope, done).clamp(0, len(indices) - 1)
        return SERIES[expr.op](*terms, 0).take_along_dim(at.reshape(*[1] * (depth + 1 - at.ndim), *at.shape), 0)[0]

    def _reduce(self, expr: Reduce, scope: Scope, done: dict[Expr, torch.Tensor]) -> torch.Tensor:
        depth = max((at.ndim for at in scope.values()), default=0)
        indices = self.whole([expr.axis])[expr.axis].view(-1, *[1] * depth)
        inner = {**scope, expr.axis: indices}
        known = {node: value for node, value in done.items() if expr.axis not in node.free}

        def spread(body: Expr) -> torch.Tensor:
            value = self.value(body, inner, known)
            return value.expand(torch.broadcast_shapes(value.shape, indices.shape))

        if expr.op == "sum" and is_map(expr.body, "mul") and expr.dtype.is_floating_point:
            result = torch.einsum("k...,k...->...", *map(spread, expr.body.args))  # never forms all of the products
        else:
            result = REDUCERS[expr.op].torch(spread(expr.body), 0)
        done.update(
            (node, value.reshape(value.shape[max(value.ndim - depth, 0) :]))  # less the dimensions of inner scopes
            for node, value in known.items()
            if expr.axis not in node.free and node.free <= scope.keys()
        )
        return result


def evaluate(program: Program, args: Sequence[Any], wide: bool = True) -> tuple[Any, ...]:
    """The outputs of `program`. If `wide`, the floating tensors that it defines are float64 and are not rounded."""
    memory = Memory(program.inputs, args)
    evaluator = Evaluator(memory, wide)
    for step in program.steps:
        if isinstance(step, Definition):
            value = evaluator.over(step.body, evaluator.whole(step.axes))
            memory.allocate(step.tensor, evaluator.held_as(step.tensor.dtype)).copy_(value)
        elif isinstance(step, Update):
            ranges, target = evaluator.whole(step.axes), memory.value(step.tensor)
            mask, value, *index = (evaluator.over(part, ranges) for part in (step.mask, step.body, *step.index))
            chosen = operator.itemgetter(mask)
            target[tuple(map(chosen, index))] = chosen(value).to(target.dtype) if index else value.to(target.dtype)
        else:
            memory.run(step)
    return tuple(memory.value(output) for output in program.outputs)
