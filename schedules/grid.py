"""The order in which blocks take their tiles."""

from collections.abc import Mapping

from nautilus.ir.affine import linear
from nautilus.ir.build import apply, const
from nautilus.ir.expr import Axis, Expr, Fetch
from nautilus.ir.graph import Graph, Role
from nautilus.ir.sizes import Bucket, Size, ceil_div, product
from nautilus.ir.tile import BLOCK
from nautilus.schedules.family import Family

BAND = 8  # tiles of one axis that neighbouring blocks cover, so that both operands of a product stay in the cache


def block_starts(
    family: Family, graph: Graph, tiles: Mapping[Axis, int], bucket: Bucket
) -> tuple[Size, dict[Axis, Expr]]:
    """The number of blocks, and where each one's tiles start. Neighbours share as much of what they read as they can."""
    fetches = [node for node in graph.nodes if isinstance(node, Fetch)]
    strides = linear(graph.stores[0].offset).terms

    def shared_bytes(axis: Axis) -> int:
        sharing = (fetch for fetch in fetches if axis not in fetch.free)
        return sum(bucket.typical(product(_reach(f, graph, tiles))) * f.dtype.itemsize for f in sharing)

    axes = graph.axes(Role.POINT, Role.TILED)
    counts = {axis: ceil_div(axis.size, tiles[axis]) for axis in axes}
    fastest_first = sorted(axes, key=lambda a: (counts[a] == 1, -shared_bytes(a), bucket.typical(strides.get(a, 0))))
    numbers: dict[Axis, Expr] = {}
    rest: Expr = BLOCK
    if len(axes) > 1 and all(
        graph.roles[a] == Role.TILED and bucket.typical(counts[a]) > BAND for a in fastest_first[:2]
    ):
        banded, other = fastest_first[:2]
        if family.matrix_axes >= {banded, other}:
            plane = counts[banded] * counts[other]
            place, rest = (rest % plane, rest // plane) if len(axes) > 2 else (rest, const(0))
            first, along = place // (BAND * counts[other]) * BAND, place % (BAND * counts[other])
            even = isinstance(counts[banded], int) and counts[banded] % BAND == 0
            height = const(BAND) if even else apply("min", counts[banded] - first, BAND)
            numbers = {banded: first + along % height, other: along // height}
    for axis in fastest_first[len(numbers) :]:
        numbers[axis] = const(0) if counts[axis] == 1 else rest % counts[axis]
        rest //= counts[axis]
    for axis in axes:
        lasts = (seen.visible.last for seen in family.visibility.values())
        if any(last and axis in last.free for last in lasts) and graph.roles[axis] == Role.TILED:
            numbers[axis] = counts[axis] - 1 - numbers[axis]  # the longest loops start first
    return product(counts.values()), {axis: numbers[axis] * tiles[axis] for axis in axes}


def _reach(fetch: Fetch, graph: Graph, tiles: Mapping[Axis, int]) -> list[Size]:
    """The extents of what one block reads."""
    return [axis.size if graph.roles[axis] in (Role.LOOP, Role.SWEEP) else tiles[axis] for axis in fetch.free]
