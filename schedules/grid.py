"""The order in which blocks take their tiles."""

from collections.abc import Mapping

from nautilus.ir.affine import linear
from nautilus.ir.build import apply, const
from nautilus.ir.expr import Axis, Expr, Fetch
from nautilus.ir.graph import Graph, Role
from nautilus.ir.sizes import Size, ceil_div, exact_quotient, product
from nautilus.ir.tile import BLOCK
from nautilus.schedules.family import MEMBER, Family

BAND = 16  # tiles of one axis that neighbouring blocks cover, so that both operands of a product stay in the cache
SECTION_BYTES = 16 << 20  # of data that all processors read; the cache also has to pass each block's own


def block_starts(
    family: Family, graph: Graph, tiles: Mapping[Axis, int], knobs: Mapping[str, int]
) -> tuple[Size, dict[Axis, Expr]]:
    """The number of blocks, and where each one's tiles start. Neighbours share all the loads that they can."""
    size, axes = family.bucket.typical, graph.axes(Role.POINT, Role.TILED)
    counts = {axis: ceil_div(axis.size, tiles[axis]) for axis in axes}
    fetches = [node for node in graph.nodes if isinstance(node, Fetch)]
    strides = linear(graph.stores[0].offset).terms
    in_pairs = not family.shared_axes and max(knobs.get("cluster", 1), knobs.get("run", 0)) > 1
    paired = graph.axes(Role.TILED)[:1] if in_pairs else []

    def slowness(axis: Axis) -> tuple[object, ...]:
        sharing = (fetch for fetch in fetches if axis not in fetch.free)
        shared = sum(size(_reach(fetch, graph, tiles)) * fetch.dtype.itemsize for fetch in sharing)
        return (
            axis.name != MEMBER,
            counts[axis] == 1,
            bool(knobs.get("longest_first")) and axis in family.uneven,
            axis not in paired,
            -shared,
            size(strides.get(axis, 0)),
        )

    fastest_first = sorted(axes, key=slowness)
    numbers: dict[Axis, Expr] = {}
    # The two blocks of a cluster go through the grid as one.
    pairs = exact_quotient(counts[paired[0]], 2) if paired and knobs.get("cluster", 1) > 1 else None
    twin, total = paired[0] if pairs else None, product(counts.values())
    counts |= {twin: pairs} if twin and pairs else {}
    rest: Expr = BLOCK // 2 if twin else BLOCK
    if knobs.get("longest_first") and family.uneven == {fastest_first[-1]}:
        *fastest_first, uneven = fastest_first
        others = product(counts[axis] for axis in fastest_first)
        rest, numbers[uneven] = _in_sections(rest, others, counts[uneven], _section(family, uneven, others, knobs))
    plane = [axis for axis in fastest_first[:2] if axis in family.matrix_axes and size(counts[axis]) > 1]
    band = BAND // 2 if twin else BAND
    if len(plane) == 2 and size(counts[plane[0]]) > band:
        area = product(counts[axis] for axis in plane)
        numbers |= dict(zip(plane, _banded(rest % area, counts[plane[0]], counts[plane[1]], band), strict=True))
        rest //= area
    for axis in (axis for axis in fastest_first if axis not in numbers):
        numbers[axis] = const(0) if counts[axis] == 1 else rest % counts[axis]
        rest //= counts[axis]
    if twin:
        numbers[twin], counts[twin] = numbers[twin] * 2 + BLOCK % 2, counts[twin] * 2
    for axis in graph.axes(Role.TILED):
        last, number = counts[axis] - 1, numbers[axis]
        if knobs.get("run", 0) > 1 and axis in paired:  # a long loop and a short one make a pair
            numbers[axis] = apply("where", apply("eq", number % 2, 0), last - number // 2, number // 2)
        elif axis in family.uneven:  # the longest loops start first
            numbers[axis] = last - number
    return total, {axis: numbers[axis] * tiles[axis] for axis in axes}


def _section(family: Family, uneven: Axis, others: Size, knobs: Mapping[str, int]) -> int | None:
    """Of the blocks that have one tile of `uneven`, how many have operands that stay in the cache together."""
    size, team = family.bucket.typical, family.team(knobs)
    shared = {node.tensor for node in family.graph.nodes if isinstance(node, Fetch) and uneven not in node.free}
    sections = ceil_div(sum(size(tensor.span) * tensor.dtype.itemsize for tensor in shared), SECTION_BYTES)
    return int(ceil_div(ceil_div(size(others), team), sections) * team) if sections > 1 else None


def _in_sections(place: Expr, others: Size, tiles: Size, section: int | None) -> tuple[Expr, Expr]:
    """Each section goes through its tiles the other way from the next, so neighbouring blocks have like work."""
    if section is None:
        return place % others, place // others % tiles
    other, tile = _banded(place, others, tiles, section)
    later = (ceil_div(others, section) - 1) - place // (section * tiles)
    return other % others, apply("where", apply("eq", later % 2, 0), tile, (tiles - 1) - tile) % tiles


def _banded(place: Expr, rows: Size, columns: Size, band: int) -> tuple[Expr, Expr]:
    """Down a band of rows, then across it, then on to the next band."""
    first, along = place // (band * columns) * band, place % (band * columns)
    height = const(band) if exact_quotient(rows, band) is not None else apply("min", rows - first, band)
    return first + along % height, along // height


def _reach(fetch: Fetch, graph: Graph, tiles: Mapping[Axis, int]) -> Size:
    """The elements that one block reads."""
    return product(tiles[axis] if graph.roles[axis] in (Role.POINT, Role.TILED) else axis.size for axis in fetch.free)
