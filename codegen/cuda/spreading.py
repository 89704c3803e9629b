"""Spreading the axes of a one-warp tile over lanes and registers, so that the heaviest accesses are wide."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nautilus.codegen.cuda.forms import Form, Forms, Spread
from nautilus.codegen.cuda.runs import WIDEST_ACCESS, run_along
from nautilus.codegen.ranges import Ranges
from nautilus.errors import Unsupported
from nautilus.ir.expr import Axis, Fetch, walk
from nautilus.ir.strides import contiguous_axis
from nautilus.ir.tile import Collapse, Loop, Store, expressions, statements

Spreads = dict[tuple[Axis, bool], Spread]
LANE_BITS = range(5)
HEAVY = 4  # an access counts if the heaviest is at most so many times its bytes


@dataclass(frozen=True)
class _Access:
    """An access that runs along an axis: its bytes, the bits of one vector's index, and its form."""

    bytes: int = 0
    vector_bits: int = 1
    form: Form = ()


def _accesses(forms: Forms, ranges: Ranges) -> Iterator[tuple[Axis, _Access]]:
    bucket = ranges.bucket
    for statement in statements(forms.kernel.body):
        for expr, form in forms.uses(statement):
            access = statement if isinstance(statement, Store) else expr
            if isinstance(access, Fetch | Store) and (axis := contiguous_axis(access.offset)):
                width = access.tensor.dtype.itemsize
                size = min(bucket.volume(access.offset.free), bucket.typical(access.tensor.span))
                length = WIDEST_ACCESS // width
                if not forms.row and forms.kernel.tiles[axis] > 1:
                    longest = min(length, forms.kernel.tiles[axis])
                    run = run_along(axis, longest, access.tensor, access.offset, access.mask, ranges)
                    length = run.length if run else 1
                yield axis, _Access(size * width, _bits(length), form)


def _bits(count: int) -> int:
    return count.bit_length() - 1


def spreads(forms: Forms, ranges: Ranges) -> Spreads:
    """Beside no product, a heavy access that cannot move vectors needs neighbouring elements in neighbouring lanes."""
    heaviest = {axis: _Access() for axis, tile in forms.kernel.tiles.items() if tile > 1}
    accesses = [(axis, access) for axis, access in _accesses(forms, ranges) if axis in heaviest]
    for axis, access in accesses:
        if access.bytes > heaviest[axis].bytes:
            heaviest[axis] = access
    for axis, access in accesses:
        if not access.vector_bits and access.bytes * HEAVY >= heaviest[axis].bytes:
            heaviest[axis] = replace(heaviest[axis], vector_bits=0)
    return _around_products(forms, heaviest) if forms.row else _by_access(forms, heaviest)


def _around_products(forms: Forms, heaviest: dict[Axis, _Access]) -> Spreads:
    """The tensor cores fix three bits of an index, but not which three: any order serves, if all tiles agree on it."""
    found: Spreads = {}
    for axis, access in heaviest.items():
        spare = _bits(forms.kernel.tiles[axis]) - 3
        if spare < 0:
            raise Unsupported(f"{axis.name} is too short to lie beside a product")
        on_lines = dict(access.form).get(axis, False)
        before = min(access.vector_bits, spare) if on_lines else 0
        between = 0 if on_lines else min(access.vector_bits - 1, spare)
        for side, (pair, *quad) in ((True, (2, 3, 4)), (False, (None, 0, 1))):
            bits = (*[None] * before, pair, *[None] * between, *quad, *[None] * (spare - before - between))
            found[axis, side] = Spread(bits)
    return found


def _unmoved(forms: Forms) -> set[Axis]:
    """The axes that no access in a loop spans, if there is such an access."""
    looped = [s for loop in statements(forms.kernel.body) if isinstance(loop, Loop) for s in statements(loop.body)]
    accesses = [
        a for a in (*looped, *walk(*(e for s in looped for e in expressions(s)))) if isinstance(a, Fetch | Store)
    ]
    return set(forms.kernel.tiles).difference(*(a.offset.free for a in accesses)) if accesses else set()


def _by_access(forms: Forms, heaviest: dict[Axis, _Access]) -> Spreads:
    """Lanes go first to the axes along which whole tiles are moved, and then to those that no reduction crosses.

    But if a loop moves nothing along such an axis, and it can fill the warp, lanes need never exchange in the loop.
    """
    kernel = forms.kernel
    nodes = list(walk(*(expr for statement in statements(kernel.body) for expr in expressions(statement))))
    spans = {kernel.span(node) for node in nodes}
    reduced = {node.axis for node in nodes if isinstance(node, Collapse)}
    moved = {axis: access.bytes * (len(access.form) > 1) for axis, access in heaviest.items()}
    found: Spreads = {}
    filling = {axis for axis in _unmoved(forms) - reduced if _bits(kernel.tiles[axis]) >= len(LANE_BITS)}
    moved |= dict.fromkeys(filling, 0)
    for axis in sorted(
        heaviest, key=lambda axis: (axis not in filling, -moved[axis], axis in reduced, -heaviest[axis].bytes)
    ):
        beside = {other for span in spans if axis in span for other in span} - {axis}
        free = [
            bit
            for bit in LANE_BITS
            if not any(found[a, False].threads >> bit & 1 for a in beside if (a, False) in found)
        ]
        later = sum(_bits(kernel.tiles[other]) for other in beside if (other, False) not in found)
        bits = _bits(kernel.tiles[axis])
        wide = min(heaviest[axis].vector_bits, bits)
        lanes = min(len(free), max(bits - wide, len(free) - later) if moved[axis] else bits, bits)
        wide = min(wide, bits - lanes)
        found[axis, False] = Spread((*[None] * wide, *free[:lanes], *[None] * (bits - wide - lanes)))
    return found
