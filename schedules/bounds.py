"""Lower bounds on time that hold for every tile size, by which whole families and cuts are dropped unbuilt."""

from collections.abc import Collection

from nautilus.ir.algebra import Program
from nautilus.ir.expr import Axis, Expr, Reduce, Tensor, is_map, tensors_read, walk
from nautilus.ir.sizes import Bucket
from nautilus.ir.space import Setting
from nautilus.ir.strides import contiguous_axis
from nautilus.schedules.cost import EARLY_LAUNCH_US, LANES, SECTOR
from nautilus.schedules.nest import Nest
from nautilus.schedules.products import multiplies_bytes, sides, stored_value


def memory_floor_us(stage: Program, nest: Nest, setting: Setting, share: float) -> float:
    """Each element that is touched moves once. Masks leave at least `share` of each reduction that they bound."""
    touched: dict[Tensor, float] = {}
    masks = _masks(nest)
    for tensor, offset in [*((f.tensor, f.offset) for f in nest.fetches), *((s.tensor, s.offset) for s in nest.stores)]:
        elements: float = min(stage.bucket.volume(offset.free), stage.bucket.typical(tensor.span))
        # What a mask hides from one row, it may show to another that reads the same elements.
        hidden = (free for axis, free in masks if axis in offset.free)
        if any(stage.bucket.volume(free - offset.free) == 1 for free in hidden):
            elements *= share
        touched[tensor] = max(touched.get(tensor, 0), elements * tensor.dtype.itemsize)
    return sum(touched.values()) / setting.target.bytes_per_us


def layout_floor_us(nest: Nest, tiled: Collection[Axis], bucket: Bucket, setting: Setting, share: float) -> float:
    """With only `tiled` spread over tiles, what does not depend on another axis is done again for each index of it.

    Masks leave at least `share` of the work.
    """
    target, points = setting.target, [axis for axis in nest.axes if axis not in tiled]

    def again(node: Expr) -> float:
        return bucket.volume(axis for axis in points if axis not in node.free)

    arithmetic = traffic = 0.0
    distinct: dict[object, float] = {}  # products of the same tensors may turn out to be one tile
    for node in nest.reductions:
        terms = bucket.volume((*node.free, node.axis)) * again(node)
        if _on_tensor_cores(node, points):
            key = frozenset(tensors_read(node)), node.axis.size
            doubled = target.multiplies_fp8 and all(stored_value(s).dtype.itemsize == 1 for s in node.body.args)
            doubled = doubled or multiplies_bytes(node.body)
            distinct[key] = max(distinct.get(key, 0), (1 if doubled else 2) * terms / target.matrix_flops_per_us)
        else:
            arithmetic += terms / (LANES * target.processors * target.cycles_per_us)
    accesses = [*((f.tensor, f.offset) for f in nest.fetches), *((s.tensor, s.offset) for s in nest.stores)]
    for tensor, offset in accesses:
        width = SECTOR if contiguous_axis(offset) in points else tensor.dtype.itemsize
        traffic = max(traffic, min(bucket.volume(offset.free), bucket.typical(tensor.span)) * again(offset) * width)
    return EARLY_LAUNCH_US + share * max(sum(distinct.values()), arithmetic, traffic / target.cache_bytes_per_us)


def may_skip(nest: Nest) -> bool:
    """Whether a mask might give a loop bounds."""
    return bool(_masks(nest))


def _masks(nest: Nest) -> list[tuple[Axis, frozenset[Axis]]]:
    """For each condition that might bound a reduction, the reduction's axis and the condition's."""
    selects = ((r.axis, node.args[0]) for r in nest.reductions for node in walk(r) if is_map(node, "where"))
    return [(axis, test.free) for axis, test in selects if axis in test.free and not _compares_reals(test)]


def _compares_reals(condition: Expr) -> bool:
    return any(node.dtype.is_floating_point for node in walk(condition))


def _on_tensor_cores(node: Reduce, points: list[Axis]) -> bool:
    spans = {side.difference(points) for side in sides(node.body, node.axis)} - {frozenset()}
    return node.op == "sum" and len(spans) > 1
