"""Fusion cuts: the values inside a region that may be stored rather than recomputed, and the stages that result."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import torch

from nautilus.ir.algebra import Definition, Program, Update, axes_of
from nautilus.ir.build import Rewriter, load, substitute, widen
from nautilus.ir.expr import Axis, Expr, Load, Reduce, Tensor, in_order, is_map, walk
from nautilus.ir.space import Variant
from nautilus.schedules.products import is_contraction, stored_value
from nautilus.schedules.regions import can_share_kernel, region_of

Cut = tuple[Expr, ...]  # values over `axes_of` their shape, which are stored together


def _canonical(node: Expr) -> tuple[Expr, list[Axis]]:
    """The node over positional axes, which is the same wherever it is used, and its own axes in that order."""
    by_memory = dict.fromkeys(
        axis for n in walk(node) if isinstance(n, Load) for index in n.args for axis in in_order(index.free & node.free)
    )
    loads = [n for n in walk(node) if isinstance(n, Load)]
    # Axes that every operand has are batches, and go first.
    axes = sorted(by_memory, key=lambda axis: not all(axis in n.free for n in loads))
    axes += [axis for axis in in_order(node.free) if axis not in by_memory]
    return substitute(node, dict(zip(axes, axes_of(axis.size for axis in axes), strict=True))), axes


class Cuts:
    def __init__(self, region: Program, variant: Variant) -> None:
        self.region = region
        steps = [step for step in region.steps if isinstance(step, Definition | Update)]
        self.steps = [replace(step, body=term) for step, term in zip(steps, variant.terms, strict=True)]
        self.types: dict[Expr, torch.dtype] = {}
        groups: dict[object, dict[Expr, None]] = {}
        for node in walk(*variant.terms):
            if not isinstance(node, Reduce):
                continue
            # Eager stores a product, and its operands, in their 16-bit type. A rewritten one might overflow float16.
            narrow = (
                node.operands
                if is_contraction(node) and (node.operands != torch.float16 or not variant.rules)
                else None
            )
            if node not in variant.terms:
                groups.setdefault(node if is_contraction(node) else (node.axis.size, node.free), {})[
                    self._offer(node, narrow)
                ] = None
            for operand in node.body.args if is_contraction(node) and is_map(node.body, "mul") else ():
                if not isinstance(stored_value(operand), Load | Reduce) and operand.free:
                    groups[operand] = {self._offer(operand, narrow): None}
        self.candidates: list[Cut] = list(dict.fromkeys(tuple(group) for group in groups.values()))

    def _offer(self, node: Expr, narrow: torch.dtype | None) -> Expr:
        value, _ = _canonical(node)
        self.types[value] = narrow or node.dtype
        return value

    def stages(self, chosen: Collection[Cut]) -> list[Program]:
        """The region with the `chosen` values stored, as programs in running order."""
        values = list(dict.fromkeys(value for cut in self.candidates for value in cut))
        taken = {tensor.name for step in self.steps for tensor in (*step.reads, *step.writes)}
        stored: dict[Expr, Tensor] = {}
        for value in (value for cut in self.candidates if cut in chosen for value in cut):
            name = f"{self.region.name}_part{values.index(value)}"
            while name in taken:
                name += "_"
            stored[value] = Tensor.dense(name, (axis.size for axis in in_order(value.free)), self.types[value])

        def reading(keep: Iterable[Expr]) -> Rewriter:
            kept = set(keep)

            def loaded(node: Expr) -> Expr | None:
                if node in kept or node.dtype not in kinds or len(node.free) not in ranks or not node.args:
                    return None
                value, axes = _canonical(node)
                return widen(load(stored[value], axes)) if value in stored else None

            return Rewriter(loaded)

        kinds, ranks = {value.dtype for value in stored}, {len(value.free) for value in stored}
        groups: list[list[Definition | Update]] = [
            [Definition(stored[value], reading(cut)(value)) for value in cut]
            for cut in self.candidates
            if cut in chosen
        ]
        outputs = reading(())
        groups.append([replace(step, body=outputs(step.body)) for step in self.steps])
        return [region_of(group, self.region) for group in _joined(_ordered(groups))]


def _ordered(groups: list[list[Definition | Update]]) -> list[list[Definition | Update]]:
    """The groups that the last one needs, each after those that it reads."""
    made_by = {step.tensor: n for n, group in enumerate(groups[:-1]) for step in group}
    order: dict[int, None] = {}

    def visit(n: int) -> None:
        for tensor in (tensor for step in groups[n] for tensor in step.reads):
            if tensor in made_by and made_by[tensor] not in order and made_by[tensor] != n:
                visit(made_by[tensor])
        order[n] = None

    visit(len(groups) - 1)
    return [groups[n] for n in order]


def _joined(groups: Sequence[list[Definition | Update]]) -> list[list[Definition | Update]]:
    joined: list[list[Definition | Update]] = []
    for group in groups[:-1]:
        if joined and all(can_share_kernel(joined[-1], step) for step in group):
            joined[-1] = joined[-1] + group
        else:
            joined.append(group)
    return [*joined, groups[-1]]
