"""Temporaries that are only joined into one tensor get the strides of their slices, so that linking needs no copy."""

from collections import Counter
from dataclasses import replace

from nautilus.ir.algebra import Call, Definition, Program, View
from nautilus.ir.build import Rewriter
from nautilus.ir.expr import Load, Tensor
from nautilus.ir.slices import as_slices, is_renaming
from nautilus.ir.strides import VECTOR_BYTES
from nautilus.schedules.regions import region_of

Part = Program | View | Call
SHORTEST_LINE = 128  # bytes of a slice that lie together


def laid_out_for_joining(parts: list[Part], whole: Program) -> list[Part]:
    reads = (tensor for part in parts for tensor in (part.inputs if isinstance(part, Program) else part.reads))
    readers = Counter([*whole.outputs, *reads])
    made = {tensor for part in parts if isinstance(part, Program) for tensor in part.outputs}
    views = {part.tensor: part.base for part in parts if isinstance(part, View) and is_renaming(part)}
    moved: dict[Tensor, Tensor] = {}
    for step in (part.steps[0] for part in parts if isinstance(part, Program) and len(part.steps) == 1):
        slices = as_slices(step) if isinstance(step, Definition) else {}
        homes = {tensor: views.get(tensor, tensor) for tensor in slices}
        private = all(readers[tensor] == readers[home] == 1 and home in made for tensor, home in homes.items())
        if private and all(_is_handy(*place) for place in slices.values()):
            moved |= {t: replace(t, strides=slices[own][0].strides) for own, home in homes.items() for t in (own, home)}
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
