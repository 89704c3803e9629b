"""Fusion cuts: the values inside a region that may be stored rather than recomputed, and the stages that result."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch

from nautilus.ir.algebra import Definition, Program, Update
from nautilus.ir.build import Rewriter, address, cast, load, widen
from nautilus.ir.expr import Axis, Expr, Fetch, Load, Reduce, Tensor, in_order, is_map, walk
from nautilus.ir.sizes import Bucket, ceil_div, contiguous_strides
from nautilus.ir.space import Variant
from nautilus.ir.strides import contiguous_axis
from nautilus.schedules.canonical import canonical
from nautilus.schedules.cost import is_misaligned
from nautilus.schedules.dataflow import elements_read
from nautilus.schedules.fusion import fuse
from nautilus.schedules.products import is_contraction, is_weighted_mean, stored_value
from nautilus.schedules.regions import Member, can_share_kernel, region_of

LINE, SHORTEST_PADDED, FEWEST_USES = 8, 64, 64
Cut = tuple[Expr, ...]  # values over `axes_of` their shape, which are stored together


class Cuts:
    """`candidates` are reductions, grouped if they could share a loop, and the computed operands of products.

    Those in `aligning` only copy an operand into lines that the copy engine can load. `operands` has those that a
    product uses often, and `products` the products, unless they are larger than what they are made from.
    """

    def __init__(self, region: Program, variant: Variant) -> None:
        self.region = region
        steps = [step for step in region.steps if isinstance(step, Definition | Update)]
        self.steps = [replace(step, body=term) for step, term in zip(steps, variant.terms, strict=True)]
        self.types: dict[Expr, torch.dtype] = {}
        self.aligning: set[Cut] = set()
        self.operands: set[Cut] = set()
        self.products: set[Cut] = set()
        cuts: dict[Cut, None] = {}
        loops: dict[object, list[Reduce]] = {}
        means = {
            node.args[0]: node for node in walk(*variant.terms) if is_weighted_mean(node) and node not in variant.terms
        }
        for node in (node for node in walk(*variant.terms) if isinstance(node, Reduce)):
            product = is_contraction(node)
            # Eager stores a product, and its operands, in their 16-bit type. A rewritten one might overflow float16.
            narrow = node.operands if product and (node.operands != torch.float16 or not variant.rules) else None
            for operand in node.body.args if product and is_map(node.body, "mul") else ():
                if operand.free and (not isinstance(stored_value(operand), Load | Reduce) or _gathers(operand)):
                    exact = None if operand.dtype.is_floating_point else stored_value(operand).dtype
                    cuts[cut := (self._offer(operand, narrow or exact),)] = None
                    if _is_used_often(operand, node, region.bucket) and not _is_expansive(operand, region.bucket):
                        self.operands.add(cut)
                elif _is_worth_aligning(operand, node, region.bucket):
                    self.aligning.add((self._offer(operand, stored_value(operand).dtype),))
            if not node.free and any(isinstance(n, Reduce) and node.axis in n.free for n in walk(node.body)):
                cuts[self._offer(node.body, None),] = None  # such as the loss of each row, before their mean
            # A whole result is cut from its store only where that widens it, which cuBLAS does not do.
            widened = [step.tensor.dtype for step in self.steps if step.body is node] == [node.dtype]
            if node in means:  # stored without its normaliser, it would leave that to another pass
                cuts[self._offer(means[node], narrow),] = None
            elif node not in variant.terms or (narrow and widened):
                value = self._offer(node, narrow)
                if product and not _is_expansive(node, region.bucket):
                    self.products.add((value,))
                loops.setdefault(node if product else (node.axis.size, node.free), []).append(node)
        for members in (members for alike in loops.values() for members in _passes(alike)):
            cuts[tuple(dict.fromkeys(canonical(member)[0] for member in members))] = None
        place = {value: n for n, value in enumerate(self.types)}
        self.candidates: list[Cut] = sorted(
            [*cuts, *self.aligning.difference(cuts)], key=lambda cut: max(map(place.__getitem__, cut))
        )

    def _offer(self, node: Expr, narrow: torch.dtype | None) -> Expr:
        value, _ = canonical(node)
        self.types[value] = narrow or node.dtype
        return value

    def stages(self, chosen: Collection[Cut]) -> list[Program]:
        """The region with the `chosen` values stored, as programs in running order."""
        stored: dict[Expr, Tensor] = {}
        groups: list[list[Member]] = []
        for cut in (cut for cut in self.candidates if cut in chosen):
            reading, tensors = _reading(stored), {value: self._tensor(value) for value in cut if value not in stored}
            groups.append([Definition(tensor, reading(value)) for value, tensor in tensors.items()])
            stored = stored | tensors
        reading = _reading(stored)
        last: list[Member] = [replace(step, body=reading(step.body)) for step in self.steps]
        return [region_of(group, self.region) for group in (*_joined(_needed(groups, last)), last)]

    def _tensor(self, value: Expr) -> Tensor:
        name = f"{self.region.name}_part{list(self.types).index(value)}"
        while any(name == tensor.name for step in self.steps for tensor in (*step.reads, *step.writes)):
            name += "_"
        shape = tuple(axis.size for axis in in_order(value.free))
        along = contiguous_axis(_fetched(value).offset) if (value,) in self.aligning else None  # it is not transposed
        axes = sorted(in_order(value.free), key=lambda axis: axis is along)
        lengths = [axis.size for axis in axes]
        if len(lengths) > 1 and isinstance(lengths[-1], int) and lengths[-1] > SHORTEST_PADDED:
            lengths[-1] = LINE * ceil_div(lengths[-1], LINE)
        strides = dict(zip(axes, contiguous_strides(lengths), strict=True))
        return Tensor(name, shape, self.types[value], tuple(strides[axis] for axis in in_order(value.free)))


def _is_used_often(operand: Expr, product: Reduce, bucket: Bucket) -> bool:
    return bucket.volume(product.free - operand.free) >= FEWEST_USES


def _is_expansive(value: Expr, bucket: Bucket) -> bool:
    return bucket.volume(value.free) > elements_read(value, bucket)


def _is_worth_aligning(operand: Expr, product: Reduce, bucket: Bucket) -> bool:
    is_stored = isinstance(stored_value(operand), Load)
    return is_stored and _is_used_often(operand, product, bucket) and is_misaligned(_fetched(operand))


def _fetched(operand: Expr) -> Fetch:
    loaded = stored_value(operand)
    assert isinstance(loaded, Load)
    return Fetch(loaded.tensor, *address(loaded.tensor, loaded.args))


def _gathers(operand: Expr) -> bool:
    """Whether rows are picked one by one, which the copy engine cannot do."""
    loaded = stored_value(operand)
    picked = (node for index in loaded.args for node in walk(index) if isinstance(node, Load))
    return isinstance(loaded, Load) and any(len(node.free) == len(loaded.free) - 1 > 1 for node in picked)


def _passes(alike: list[Reduce]) -> list[list[Reduce]]:
    """Reductions of one length, in dependency order, by their passes. One that has no repair starts another."""
    axis, passes = Axis("j0", alike[0].axis.size), [alike[:1]]
    for member in alike[1:]:
        waits = not set(passes[-1]).isdisjoint(walk(member.body))
        if waits and fuse([*passes[-1], member], axis) is None:
            passes.append([])
        passes[-1].append(member)
    return passes


def _reading(stored: Mapping[Expr, Tensor]) -> Rewriter:
    kinds = {(type(value), value.dtype, len(value.free)) for value in stored}

    def loaded(node: Expr) -> Expr | None:
        if (type(node), node.dtype, len(node.free)) not in kinds:
            return None
        value, axes = canonical(node)
        return cast(widen(load(stored[value], axes)), node.dtype) if value in stored else None

    return Rewriter(loaded)


def _needed(groups: list[list[Member]], last: list[Member]) -> list[list[Member]]:
    read = {tensor for step in last for tensor in step.reads}
    kept = []
    for group in reversed(groups):
        if used := [step for step in group if step.tensor in read]:
            kept.append(used)
            read.update(tensor for step in used for tensor in step.reads)
    return kept[::-1]


def _joined(groups: list[list[Member]]) -> list[list[Member]]:
    joined: list[list[Member]] = []
    for group in groups:
        if joined and all(can_share_kernel(joined[-1], step) for step in group):
            joined[-1] = joined[-1] + group
        else:
            joined.append(group)
    return joined
