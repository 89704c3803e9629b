"""Temporaries that are only joined into one tensor get the strides of their slices, so that linking needs no copy."""

from dataclasses import replace

from nautilus.ir.algebra import Call, Program, View
from nautilus.ir.build import Rewriter
from nautilus.ir.expr import Load, Tensor
from nautilus.ir.slices import private_joins
from nautilus.ir.strides import VECTOR_BYTES
from nautilus.schedules.regions import region_of

Part = Program | View | Call
SHORTEST_LINE = 128  # bytes of a slice that lie together


def laid_out_for_joining(parts: list[Part], whole: Program) -> list[Part]:
    moved: dict[Tensor, Tensor] = {}
    for _, slices in private_joins(parts, whole):
        if all(_is_handy(own.placed, own.offset) for own in slices):
            moved |= {t: replace(t, strides=own.placed.strides) for own in slices for t in (own.tensor, own.home)}
    return [_with_strides(part, moved, whole) for part in parts] if moved else parts


def _is_handy(placed: Tensor, offset: int) -> bool:
    """Whether a kernel can write the slice as fast as a tensor of its own: in long lines that are aligned."""
    size, width = placed.dtype.itemsize, placed.shape[-1]
    steps = (
        offset,
        *(stride for stride, length in zip(placed.strides, placed.shape[:-1], strict=False) if length != 1),
    )
    aligned = all(isinstance(step, int) and step * size % VECTOR_BYTES == 0 for step in steps)
    return aligned and placed.strides[-1] == 1 and isinstance(width, int) and width * size >= SHORTEST_LINE


def _with_strides(part: Part, moved: dict[Tensor, Tensor], whole: Program) -> Part:
    if isinstance(part, View):
        return replace(part, tensor=moved[part.tensor], base=moved[part.base]) if part.tensor in moved else part
    if isinstance(part, Call) or moved.keys().isdisjoint((*part.inputs, *part.outputs)):
        return part
    follow = Rewriter(after=lambda n: Load(moved[n.tensor], n.args) if isinstance(n, Load) and n.tensor in moved else n)
    steps = [step for step in part.steps if not isinstance(step, View | Call)]
    return region_of([replace(s, tensor=moved.get(s.tensor, s.tensor), body=follow(s.body)) for s in steps], whole)
