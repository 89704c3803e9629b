"""Wide products of one expansive operand, done a chunk at a time.

A block cannot hold a wide result, so it would compute the operand again for each tile of that result. Instead a chunk
of the operand is stored, no larger than the other operands, and each product reads it as a plain matrix.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from nautilus.ir.algebra import Definition, Step, View, axes_of
from nautilus.ir.build import Rewriter, apply, cast, const, load, reduce, substitute, where, widen
from nautilus.ir.expr import Axis, Expr, Load, Reduce, Tensor, in_order, is_map, reduces, tensors_read, walk
from nautilus.ir.sizes import ceil_div, contiguous_strides, exact_quotient, normal, product
from nautilus.schedules.canonical import canonical
from nautilus.schedules.chains import WIDEST_RESULT
from nautilus.schedules.products import stored_value
from nautilus.training.joint import Joint
from nautilus.training.placement import gathered

MOST_CHUNKS, VECTOR_BYTES = 16, 16
WHOLE_TILES, ALIGNED = 256, 64  # in elements: what the length of a chunk, and the stride of its rows, is a multiple of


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
                width = joint.bucket.typical(product(axis.size for axis in other.free - shared.free))
                if (
                    total.op == "sum"
                    and reduces(shared)
                    and isinstance(stored_value(other), Load)
                    and width > WIDEST_RESULT
                ):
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


class _Chunks:
    """Chunks differ only in the views that they read, so one set of kernels serves all but the first and the last."""

    def __init__(self, joint: Joint, value: Expr, dtype: torch.dtype, products: list[_Product], dim: int) -> None:
        self.joint, self.value, self.dtype, self.products, self.dim = joint, value, dtype, products, dim
        self.axes = in_order(value.free)
        self.length = int(self.axes[dim].size)
        typical = joint.bucket.typical
        across = typical(product(axis.size for axis in self.axes)) // self.length
        budget = sum(typical(tensor.numel) for tensor in tensors_read(value))
        self.width = WHOLE_TILES * int(ceil_div(max(budget // across, ceil_div(self.length, MOST_CHUNKS)), WHOLE_TILES))
        self.width = min(self.width, self.length)
        # A ragged chunk is slow to store. Where the others may then start anywhere, it goes first and is stored whole.
        self.overlap = -self.length % self.width if self._starts_anywhere() else 0
        self.starts = [max(start, 0) for start in range(-self.overlap, self.length, self.width)]
        self.ends = [*self.starts[1:], self.length]
        self.name = products[0].step.tensor.name
        self.made: list[Step] = []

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
        table = Tensor.dense(self.joint.fresh(f"{self.name}_starts"), (len(self.starts), ALIGNED), torch.int32)
        starts = apply("max", axes_of(table.shape)[0] * self.width - self.overlap, 0)
        self.made.append(Definition(table, cast(starts, torch.int32), origin))
        parts: dict[Tensor, list[Tensor]] = defaultdict(list)
        for number, (start, end) in enumerate(zip(self.starts, self.ends, strict=True)):
            first = load(self._view(Tensor.dense(table.name, (), table.dtype), table, number * ALIGNED), ())
            shape = [min(self.width, self.length - start) if d == self.dim else a.size for d, a in enumerate(self.axes)]
            padded = contiguous_strides([*shape[:-1], ALIGNED * ceil_div(shape[-1], ALIGNED)])
            chunk = Tensor(self.joint.fresh(f"{self.name}_operand"), tuple(shape), self.dtype, padded)
            body = self._window(self.value, self.axes[self.dim], axes_of(shape)[self.dim], start, first)
            self.made.append(Definition(chunk, body, origin))
            shape[self.dim] = end - start
            chunk = self._view(replace(chunk, shape=tuple(shape)), chunk, 0)
            for member in self.products:
                done = parts[member.step.tensor]
                done.append(self._part(member, chunk, start, first, done[-1] if done else None))
        return [*self.made, *self._results(parts)]

    def _view(self, like: Tensor, base: Tensor, offset: object) -> Tensor:
        view = replace(like, name=self.joint.fresh(f"{base.name}_view"))
        self.made.append(View(view, base, normal(offset)))
        return view

    def _window(self, expr: Expr, whole: Axis, part: Axis, start: int, first: Expr) -> Expr:
        """`expr` over the `part` of an axis that begins at `start`, which a kernel reads as `first`."""

        def shifted(node: Expr) -> Expr | None:
            if isinstance(node, Reduce) and whole not in node.free:
                return node
            if isinstance(node, Load) and [index for index in node.args if whole in index.free] == [whole]:
                dim, base = node.args.index(whole), node.tensor
                shape = (*base.shape[:dim], part.size, *base.shape[dim + 1 :])
                view = self._view(replace(base, shape=shape), base, start * base.strides[dim])
                return Load(view, tuple(inside if index is whole else index for index in node.args))
            if is_map(node, "eq") and node.args[0] is cast(whole, torch.int32) and whole not in node.args[1].free:
                return apply("eq", cast(inside, torch.int32), node.args[1] - first)
            return None

        inside = Axis("inside", part.size)
        return substitute(Rewriter(shifted)(expr), {inside: part, whole: part + cast(first, torch.int64)})

    def _part(self, member: _Product, chunk: Tensor, start: int, first: Expr, earlier: Tensor | None) -> Tensor:
        """The product with one chunk: a slice of the result, or the running sum over the chunks so far."""
        step, total, whole = member.step, member.total, member.axes[self.dim]
        part = Axis(whole.name, chunk.shape[self.dim])
        shared = widen(load(chunk, (part if axis is whole else axis for axis in member.axes)))
        term = shared * self._window(member.other, whole, part, start, first)
        body = reduce("sum", part if whole is total.axis else total.axis, term, total.operands)
        shape = (part.size if axis is whole else axis.size for axis in step.axes)
        tensor = Tensor.dense(self.joint.fresh(f"{step.tensor.name}_part"), shape, step.tensor.dtype)
        if whole is total.axis:
            tensor = step.tensor if start == self.starts[-1] else replace(tensor, dtype=total.dtype)
            body = body + load(earlier, step.axes) if earlier else body
        self.made.append(replace(step, tensor=tensor, body=body))
        return tensor if tensor is step.tensor else self._view(tensor, tensor, 0)

    def _results(self, parts: dict[Tensor, list[Tensor]]) -> Iterator[Definition]:
        """The slices side by side."""
        for member in self.products:
            step, whole = member.step, member.axes[self.dim]
            if whole is not member.total.axis:
                body = const(0, step.body.dtype)
                for start, end, part in reversed(list(zip(self.starts, self.ends, parts[step.tensor], strict=True))):
                    element = widen(load(part, (axis - start if axis is whole else axis for axis in step.axes)))
                    body = where(whole < end, element, body)
                yield replace(step, body=body)
