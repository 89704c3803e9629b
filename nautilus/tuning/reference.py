"""The algebra at a sample of its points, in bounded memory and time: exactly, and as float32 arithmetic may give it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from nautilus.errors import Unsupported
from nautilus.ir.build import TRUE, address
from nautilus.ir.evaluate import Evaluator, Memory, Scope
from nautilus.ir.expr import Axis, Expr, Load, Map, Reduce, is_map, walk
from nautilus.ir.ops import OPERATORS, REDUCERS

MOST_ELEMENTS = 1 << 24  # in one value
FEWEST_INDICES, MOST_POINTS = 3, 1 << 18
PRODUCT_DISCOUNT = 32  # a term of a matrix product costs this much less than an element of any other value
# Work is counted in elements. A sample is cut down towards the first figure, and refused beyond the second.
WORK = {"cuda": (1 << 27, 1 << 35), "cpu": (1 << 21, 1 << 29)}
EDGE = 2.0**26  # within this factor of the ends of a type's range, the order of operations decides what is left
Lengths = Mapping[Axis, int]


def is_product_sum(node: Expr) -> bool:
    return isinstance(node, Reduce) and node.op == "sum" and is_map(node.body, "mul") and node.dtype.is_floating_point


def _elements(node: Expr, lengths: Lengths, memory: Memory) -> int:
    return math.prod(lengths.get(axis) or memory.size(axis.size) for axis in node.free)


def sample(roots: Sequence[Expr], axes: Sequence[Axis], memory: Memory) -> dict[Axis, torch.Tensor]:
    """Indices for each axis: its first, its last and random ones. Raises Unsupported if even a few cost too much."""
    nodes = list(walk(*roots))
    products = {node.args[0] for node in nodes if is_product_sum(node)}

    def work(lengths: Lengths) -> float:
        return sum(_elements(n, lengths, memory) / (PRODUCT_DISCOUNT if n in products else 1) for n in nodes)

    def halved(axis: Axis) -> Lengths:
        return {**lengths, axis: max(FEWEST_INDICES, (lengths[axis] + 1) // 2)}

    wanted, most = WORK.get(memory.device.type, WORK["cpu"])
    lengths: Lengths = {axis: memory.size(axis.size) for axis in axes}
    while True:
        longest = sorted((axis for axis in axes if lengths[axis] > FEWEST_INDICES), key=lambda axis: -lengths[axis])
        if math.prod(lengths.values()) <= MOST_POINTS:
            now = work(lengths)
            longest = [axis for axis in longest if now > wanted and work(halved(axis)) < 0.9 * now]
        if not longest:
            break
        lengths = halved(longest[0])
    if work(lengths) > most:
        raise Unsupported("its reference takes too long to compute")
    chance = np.random.default_rng(0)

    def indices(size: int, count: int) -> torch.Tensor:
        if count == size:
            return torch.arange(size, device=memory.device)
        between = np.sort(chance.choice(size - 2, count - 2, replace=False)) + 1
        return torch.from_numpy(np.concatenate([[0], between, [size - 1]])).to(memory.device)

    return {axis: indices(memory.size(axis.size), count) for axis, count in lengths.items()}


class Exact(Evaluator):
    """Evaluates in float64. A reduction whose terms would not fit in memory is taken in parts."""

    def __init__(self, memory: Memory, wide: bool = True) -> None:
        super().__init__(memory, wide)

    def compute(self, expr: Expr, scope: Scope, done: dict[Expr, torch.Tensor]) -> torch.Tensor:
        """Out of range, a load is 0, as in a kernel. A stage may store such elements, which nothing then uses."""
        value = super().compute(expr, scope, done)
        if isinstance(expr, Load) and (inside := address(expr.tensor, expr.args)[1]) is not TRUE:
            return torch.where(self.value(inside, scope, done), value, value.new_zeros(()))
        return value

    def _reduce(self, expr: Reduce, scope: Scope, done: dict[Expr, torch.Tensor]) -> torch.Tensor:
        depth = max((at.ndim for at in scope.values()), default=0)
        indices = self.whole([expr.axis])[expr.axis].view(-1, *[1] * depth)
        operands = expr.body.args if is_product_sum(expr) else expr.args
        lengths = {axis: len(at) for axis, at in scope.items() if axis is not expr.axis}
        largest = max(_elements(node, lengths, self.memory) for node in self._varying(operands, expr.axis))
        shared = {node: value for node, value in done.items() if expr.axis not in node.free}
        parts = []
        for at in indices.split(max(1, len(indices) * MOST_ELEMENTS // max(largest, 1))):
            known = dict(shared)
            values = [self.value(operand, {**scope, expr.axis: at}, known) for operand in operands]
            parts.append(self._part(expr, [v.expand(torch.broadcast_shapes(v.shape, at.shape)) for v in values], at))
            shared = {
                node: value.reshape(value.shape[max(value.ndim - depth, 0) :])
                for node, value in known.items()
                if expr.axis not in node.free and node.free <= scope.keys()
            }
        done.update(shared)
        return self._joined(expr, [torch.stack(column) for column in zip(*parts, strict=True)])

    def _varying(self, operands: Sequence[Expr], axis: Axis) -> list[Expr]:
        nodes = [node for node in walk(*operands, enter=lambda node: axis in node.free) if axis in node.free]
        products = {node.args[0] for node in nodes if is_product_sum(node)}
        return [axis, *(node for node in nodes if node not in products)]

    def _part(self, expr: Reduce, values: list[torch.Tensor], at: torch.Tensor) -> tuple[torch.Tensor, ...]:
        reducer = REDUCERS[expr.op]
        if reducer.position:
            return REDUCERS[reducer.combine].torch(values[0], 0), reducer.torch(values[0], 0) + at.flatten()[0]
        return (torch.einsum("k...,k...->...", *values) if len(values) == 2 else reducer.torch(values[0], 0),)

    def _joined(self, expr: Reduce, columns: list[torch.Tensor]) -> torch.Tensor:
        result: torch.Tensor = REDUCERS[expr.op].torch(columns[0], 0)
        return columns[1].gather(0, result[None])[0] if REDUCERS[expr.op].position else result


class Rough(Exact):
    """Evaluates in the algebra's own types, and moves each sum and special function by more than rounding would.

    `unit` is the relative rounding of a term. Two evaluators of opposite `sign` move each value both ways, so between
    them they show how ill-conditioned a result is, and which comparisons and roundings may fall either way.
    Each `draw` moves the values by the same amounts, in other directions.

    Redrawn inputs need not fit one another as a saved maximum fits its scores, so values do reach the ends of their
    range. There the hardware flushes to 0, and a sum may overflow before its scale is applied. One evaluator does both.
    """

    def __init__(self, memory: Memory, unit: float, sign: int, draw: int) -> None:
        super().__init__(memory, wide=False)
        self._unit, self._sign, self._salt = unit, sign, 0x5DEECE66D * draw

    def _moved(self, value: torch.Tensor, by: torch.Tensor) -> torch.Tensor:
        """By one to two times `by`, in a direction hashed from the value, since a kernel computes equal terms alike.

        The hash takes 40 bits of the fraction: two sums that only round to one float32 need not come out equal.
        """
        mixed = ((value.double().view(torch.int64) >> 12) + self._salt) * 0x2545F4914F6CDD1D
        chance = ((mixed ^ mixed >> 32) * 0x2545F4914F6CDD1D >> 48 & 0xFFFF) / 0x8000 - 0.99999
        return value + self._sign * (chance + chance.sign()) * by.nan_to_num(0, 0, 0)

    def _map(self, expr: Map, args: list[torch.Tensor]) -> torch.Tensor:
        value = super()._map(expr, args)
        if not OPERATORS[expr.op].special:
            return value
        limits = torch.finfo(value.dtype)
        if self._sign < 0:
            value = torch.where(value.abs() < EDGE * limits.smallest_normal, 0 * value, value)
        return self._moved(value, 2 * limits.eps * value)

    def _part(self, expr: Reduce, values: list[torch.Tensor], at: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if expr.op != "sum" or not expr.dtype.is_floating_point:
            return super()._part(expr, values, at)
        if expr.operands == torch.float16 and len(values) == 2:  # its range is narrow enough to matter
            values = [value.half() for value in values]
        # In float64, so that neither PyTorch's matmul precision nor an overflowing square has a say.
        wide = [value.double() for value in values]
        return *super()._part(expr, wide, at), *super()._part(expr, [value * value for value in wide], at)

    def _joined(self, expr: Reduce, columns: list[torch.Tensor]) -> torch.Tensor:
        if expr.op not in ("sum", "prod") or not expr.dtype.is_floating_point:
            return super()._joined(expr, columns)
        total, length = super()._joined(expr, columns), self.memory.size(expr.axis.size)
        # The tensor cores truncate, so their error grows with the number of steps and not with its root.
        outer = is_product_sum(expr) and expr.body.args[0].free != expr.body.args[1].free
        drift = torch.finfo(expr.dtype).eps * max(4, length / 16 if outer else math.sqrt(length) / 2) * total.abs()
        terms = columns[1].sum(0).sqrt() if expr.op == "sum" else torch.zeros_like(total)
        if self._sign < 0:
            total = torch.where(EDGE * terms > torch.finfo(expr.dtype).max, total * math.inf, total)
        return self._moved(total, drift + self._unit * terms).to(expr.dtype)
