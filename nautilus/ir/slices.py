"""Definitions that only put other tensors side by side, and how those would lie as slices of the result."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nautilus.ir.affine import linear
from nautilus.ir.algebra import Call, Definition, Program, View
from nautilus.ir.build import address
from nautilus.ir.expr import Axis, Const, Expr, Load, Tensor, is_map
from nautilus.ir.sizes import Size, normal


@dataclass(frozen=True)
class Slice:
    """A joined `tensor`, which its region writes as `home`. In the result it lies as `placed`, from `offset` on."""

    tensor: Tensor
    home: Tensor
    placed: Tensor
    offset: int


def private_joins(parts: Sequence[Program | View | Call], whole: Program) -> Iterator[tuple[Tensor, list[Slice]]]:
    """The result and the slices of each region that only joins what other regions make for it alone."""
    reads = (tensor for part in parts for tensor in (part.inputs if isinstance(part, Program) else part.reads))
    readers = Counter([*whole.outputs, *reads])
    made = {tensor for part in parts if isinstance(part, Program) for tensor in part.outputs}
    views = {part.tensor: part.base for part in parts if isinstance(part, View) and _is_renaming(part)}
    for step in (part.steps[0] for part in parts if isinstance(part, Program) and len(part.steps) == 1):
        if isinstance(step, Definition):
            slices = [Slice(tensor, views.get(tensor, tensor), *place) for tensor, place in _as_slices(step).items()]
            if slices and all(readers[own.tensor] == readers[own.home] == 1 and own.home in made for own in slices):
                yield step.tensor, slices


def _as_slices(step: Definition) -> dict[Tensor, tuple[Tensor, int]]:
    """For each joined tensor: itself with the strides of its slice, and where that starts. Empty for any other step."""
    seam = step.body.args[0] if is_map(step.body, "where") else step.body
    axis = seam.args[0] if is_map(seam, "lt") else None
    if not isinstance(axis, Axis) or not isinstance(axis.size, int):
        return {}
    parts, found = list(_parts(step.body, axis, 0)), {}
    for value, length in parts:
        source = value.args[0] if is_map(value, "cast") and value.dtype.itemsize > step.tensor.dtype.itemsize else value
        if not isinstance(source, Load) or source.dtype != step.tensor.dtype or source.tensor.on_host:
            return {}
        strides = tuple(_stride(index, step) for index in source.args)
        placed = replace(source.tensor, strides=strides)
        gap = linear(address(step.tensor, step.axes)[0] - address(placed, source.args)[0])
        whole = normal(placed.numel * axis.size) == normal(step.tensor.numel * length)
        if gap.terms or not isinstance(gap.constant, int) or gap.constant < 0 or not whole or length <= 0:
            return {}
        found[source.tensor] = placed, gap.constant
    return found if len(found) == len(parts) > 1 else {}


def _is_renaming(view: View) -> bool:
    return view.offset == 0 and replace(view.tensor, name=view.base.name) == view.base


def _parts(body: Expr, axis: Axis, start: int) -> Iterator[tuple[Expr, int]]:
    """Each value along the axis from `start` on, and for how long it holds."""
    test = body.args[0] if is_map(body, "where") else axis
    end = test.args[1] if is_map(test, "lt") and test.args[0] is axis else None
    if isinstance(end, Const) and isinstance(end.value, int):
        yield body.args[1], end.value - start
        yield from _parts(body.args[2], axis, end.value)
    else:
        yield body, int(axis.size) - start


def _stride(index: Expr, step: Definition) -> Size:
    """How far the result's address moves for one step of an index, if it is an axis or a quotient or rest of one."""
    strides = dict(zip(step.axes, step.tensor.strides, strict=True))
    atom = next(iter(linear(index).terms), index)
    scale = atom.args[1].value if is_map(atom, "floordiv") and isinstance(atom.args[1], Const) else 1
    return normal(sum(strides.get(axis, 0) for axis in index.free) * scale) if index.free else 1
