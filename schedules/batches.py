"""A region that has to store far more than it reads runs a batch of rows at a time, which bounds its scratch."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import count

from nautilus.ir.algebra import Call, Definition, Program, Update, View, axes_of
from nautilus.ir.build import TRUE, const, load, widen
from nautilus.ir.expr import Tensor, walk
from nautilus.ir.sizes import product
from nautilus.ir.space import Space
from nautilus.schedules.ordered import ordered_axes
from nautilus.schedules.products import is_contraction
from nautilus.schedules.regions import region_of
from nautilus.schedules.windows import ALIGNED, Windows

MOST_BYTES, MOST_BATCHES = 1 << 27, 64


def in_batches(region: Program, space: Space) -> list[Program | View] | None:
    """Regions and views that do the work of `region`, if its best plan stores too much. They read only its inputs."""
    steps = [step for step in region.steps if isinstance(step, Definition)]
    if region.bucket.hints or len(steps) < len(region.steps):
        return None
    products = [node for node in walk(*(step.body for step in steps)) if is_contraction(node)]
    largest = max(products, key=lambda node: int(product(axis.size for axis in node.free)), default=None)
    shared = set(largest.free if largest else ()).intersection(*(step.axes for step in steps))
    usable = [a for a in steps[0].axes if a in shared - ordered_axes(*(s.body for s in steps)) and a.size != 1]
    if not usable:
        return None
    whole, length = usable[0], int(usable[0].size)
    made = [value for stage in space.plans[0].stages[:-1] for value in stage.program.outputs]
    # What lacks that axis, as the parts of a weight do, every batch would store again.
    stored = _bytes(value for value in made if isinstance(value, Tensor) and length in value.shape)
    excess = sum(stored) / MOST_BYTES
    if excess <= 2 or max(stored) <= sum(_bytes((*region.inputs, *region.outputs))):
        return None
    width = max(int(length / min(excess, MOST_BATCHES)), 1)
    width -= width % ALIGNED * (width > ALIGNED)
    numbers, dim = count(), steps[0].axes.index(whole)
    out = Windows(lambda name: f"{name}__{region.name}_{next(numbers)}")
    parts: list[Program | View] = [region_of([replace(step, body=const(0, step.body.dtype))], region) for step in steps]

    def hand_over() -> None:
        for step in out.made:
            assert not isinstance(step, Call)
            parts.append(step if isinstance(step, View) else region_of([step], region))
        out.made.clear()

    firsts = out.starts(region.name, -(-length // width), width, 0, steps[0].origin)
    for start, first in zip(range(0, length, width), firsts, strict=True):
        shapes = [(*s.tensor.shape[:dim], min(width, length - start), *s.tensor.shape[dim + 1 :]) for s in steps]
        bodies = out.windows([step.body for step in steps], whole, axes_of(shapes[0])[dim], start, first)
        batch = [
            replace(step, tensor=Tensor.dense(out.fresh(step.tensor.name), shape, step.tensor.dtype), body=body)
            for step, shape, body in zip(steps, shapes, bodies, strict=True)
        ]
        hand_over()
        parts.append(region_of(batch, region))
        for step, done in zip(steps, batch, strict=True):
            like, offset = replace(step.tensor, shape=done.tensor.shape), start * step.tensor.strides[dim]
            target, value = out.view(like, step.tensor, offset), widen(load(done.tensor, done.axes))
            out.made.append(Update(target, done.axes, done.axes, value, TRUE, step.origin))
    hand_over()
    return parts


def _bytes(values: Iterable[object]) -> list[int]:
    return [int(value.numel) * value.dtype.itemsize for value in values if isinstance(value, Tensor)]
