"""Wide products of one expansive operand, done a chunk at a time.

A block cannot hold a wide result, so it would compute the operand again for each tile of that result. Instead a chunk
of the operand is stored, no larger than the other operands, and each product reads it as a plain matrix.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from nautilus.ir.algebra import Definition, Step, axes_of
from nautilus.ir.build import const, load, reduce, where, widen
from nautilus.ir.expr import Axis, Expr, Load, Reduce, Tensor, in_order, is_map, reduces, walk
from nautilus.ir.sizes import Bucket, ceil_div, contiguous_strides, exact_quotient
from nautilus.ir.strides import VECTOR_BYTES
from nautilus.schedules.canonical import canonical
from nautilus.schedules.chains import WIDEST_RESULT
from nautilus.schedules.dataflow import elements_read
from nautilus.schedules.products import stored_value
from nautilus.schedules.windows import ALIGNED, Windows
from nautilus.training.joint import Joint
from nautilus.training.placement import gathered

MOST_CHUNKS, WIDEST_FAST = 16, 256
WHOLE_TILES = 256  # what the length of a chunk is a multiple of


@dataclass(frozen=True)
class _Product:
    """`step` is `total`, whose operands are the shared one at `axes`, and `other`."""

    step: Definition
    total: Reduce
    axes: list[Axis]
    other: Expr


def cut_into_chunks(joint: Joint) -> Joint:
    groups: dict[tuple[Expr, torch.dtype], list[_Product]] = defaultdict(list)
    for step in joint.backward:
        if isinstance(step, Definition) and step.tensor in joint.sinks and isinstance(total := step.body, Reduce):
            for shared, other in (total.body.args, total.body.args[::-1]) if is_map(total.body, "mul") else ():
                is_product = total.op == "sum" and reduces(shared) and isinstance(stored_value(other), Load)
                if is_product and _is_wide(total, shared, other, joint.bucket):
                    value, axes = canonical(shared)
                    groups[value, total.operands or total.dtype].append(_Product(step, total, axes, other))
    steps, sinks, replaced = list(joint.backward), list[Tensor](), set[Tensor]()
    for (value, dtype), products in groups.items():
        dims = [dim for dim, axis in enumerate(products[0].axes) if isinstance(axis.size, int)]
        together = gathered(steps, [member.step for member in products])
        if dims and together:
            # A product that sums over the chunks passes over its whole result for each of them.
            dim = min(
                dims,
                key=lambda d: sum(
                    joint.bucket.typical(p.step.tensor.numel) for p in products if p.axes[d] is p.total.axis
                ),
            )
            before, after = together
            chunked = _Chunks(joint, value, dtype, products, dim).steps()
            steps = [*before, *chunked, *after]
            replaced.update(member.step.tensor for member in products)
            sinks += [step.tensor for step in chunked if isinstance(step, Definition) and reduces(step.body)]
    return replace(joint, sinks=joint.sinks - replaced).with_steps(joint.forward, steps, sinks)


def _is_wide(total: Reduce, shared: Expr, other: Expr, bucket: Bucket) -> bool:
    """A result that only just fits is slow too. Chunks serve it if they stay small, and lose no mask's savings."""
    width = bucket.volume(other.free - shared.free)
    stay_small = bucket.volume(shared.free) <= MOST_CHUNKS * elements_read(shared, bucket)
    is_slow = width > (WIDEST_FAST if total.operands else WIDEST_FAST // 2)
    is_masked = is_map(shared, "where") and not reduces(shared.args[0])
    return width > WIDEST_RESULT or (is_slow and stay_small and not is_masked)


class _Chunks(Windows):
    """Chunks differ only in the views that they read, so one set of kernels serves all but the first and the last."""

    def __init__(self, joint: Joint, value: Expr, dtype: torch.dtype, products: list[_Product], dim: int) -> None:
        super().__init__(joint.fresh)
        self.value, self.dtype, self.products, self.dim = value, dtype, products, dim
        self.axes = in_order(value.free)
        self.length = int(self.axes[dim].size)
        across, budget = joint.bucket.volume(self.axes) // self.length, elements_read(value, joint.bucket)
        self.width = WHOLE_TILES * int(ceil_div(max(budget // across, ceil_div(self.length, MOST_CHUNKS)), WHOLE_TILES))
        self.width = min(self.width, self.length)
        # A ragged chunk is slow to store. Where the others may then start anywhere, it goes first and is stored whole.
        self.overlap = -self.length % self.width if self._starts_anywhere() else 0
        self.firsts = [max(start, 0) for start in range(-self.overlap, self.length, self.width)]
        self.ends = [*self.firsts[1:], self.length]
        self.name = products[0].step.tensor.name

    def _starts_anywhere(self) -> bool:
        """Whether a view along the cut axis is aligned for vector loads at any start."""
        terms = [(self.value, self.axes[self.dim]), *((p.other, p.axes[self.dim]) for p in self.products)]
        return all(
            exact_quotient(stride * node.dtype.itemsize, VECTOR_BYTES) is not None
            for term, whole in terms
            for node in walk(term)
            if isinstance(node, Load)
            for index, stride in zip(node.args, node.tensor.strides, strict=True)
            if index is whole
        )

    def steps(self) -> list[Step]:
        origin = self.products[0].step.origin
        loaded = self.starts(self.name, len(self.firsts), self.width, self.overlap, origin)
        parts: dict[Tensor, list[Tensor]] = defaultdict(list)
        for start, end, first in zip(self.firsts, self.ends, loaded, strict=True):
            shape = [min(self.width, self.length - start) if d == self.dim else a.size for d, a in enumerate(self.axes)]
            padded = contiguous_strides([*shape[:-1], ALIGNED * ceil_div(shape[-1], ALIGNED)])
            chunk = Tensor(self.fresh(f"{self.name}_operand"), tuple(shape), self.dtype, padded)
            (body,) = self.windows([self.value], self.axes[self.dim], axes_of(shape)[self.dim], start, first)
            self.made.append(Definition(chunk, body, origin))
            shape[self.dim] = end - start
            chunk = self.view(replace(chunk, shape=tuple(shape)), chunk, 0)
            for member in self.products:
                done = parts[member.step.tensor]
                done.append(self._part(member, chunk, start, first, done[-1] if done else None))
        return [*self.made, *self._results(parts)]

    def _part(self, member: _Product, chunk: Tensor, start: int, first: Expr, earlier: Tensor | None) -> Tensor:
        """The product with one chunk: a slice of the result, or the running sum over the chunks so far."""
        step, total, whole = member.step, member.total, member.axes[self.dim]
        part = Axis(whole.name, chunk.shape[self.dim])
        shared = widen(load(chunk, (part if axis is whole else axis for axis in member.axes)))
        term = shared * self.windows([member.other], whole, part, start, first)[0]
        body = reduce("sum", part if whole is total.axis else total.axis, term, total.operands)
        shape = (part.size if axis is whole else axis.size for axis in step.axes)
        tensor = Tensor.dense(self.fresh(f"{step.tensor.name}_part"), shape, step.tensor.dtype)
        if whole is total.axis:
            tensor = step.tensor if start == self.firsts[-1] else replace(tensor, dtype=total.dtype)
            body = body + load(earlier, step.axes) if earlier else body
        self.made.append(replace(step, tensor=tensor, body=body))
        return tensor if tensor is step.tensor else self.view(tensor, tensor, 0)

    def _results(self, parts: dict[Tensor, list[Tensor]]) -> Iterator[Definition]:
        """The slices side by side."""
        for member in self.products:
            step, whole = member.step, member.axes[self.dim]
            if whole is not member.total.axis:
                body = const(0, step.body.dtype)
                for start, end, part in reversed(list(zip(self.firsts, self.ends, parts[step.tensor], strict=True))):
                    element = widen(load(part, (axis - start if axis is whole else axis for axis in step.axes)))
                    body = where(whole < end, element, body)
                yield replace(step, body=body)
