"""A scan over a tile in registers: one round for each bit of the index, by shuffles where that bit picks a lane."""

from nautilus.codegen.cuda.forms import Form, Slot
from nautilus.codegen.cuda.loads import LANES, LoadWriter
from nautilus.errors import Unsupported
from nautilus.ir.series import combined
from nautilus.ir.tile import Running, Var


def scan(out: LoadWriter, var: Var, node: Running, form: Form) -> None:
    """In round n, each element whose bit n is set takes in the last element of the stretch before its own."""
    place, axis, kind = out.place(form), node.axis, out.held_as(var)
    spread, (side, _) = out.spread(axis, place), place[axis]
    if spread.threads >= LANES or node.dtype.itemsize < 4:
        raise Unsupported("it scans only within a warp, and in 32 bits or more")
    tiles = [*(Var(f"{var.name}_factor", var.dtype, var.axes) for _ in node.terms[1:]), var]
    before = [Var(f"{tile.name}_before", tile.dtype) for tile in tiles]
    for tile, term in zip(tiles, node.terms, strict=True):
        out.line(f"{kind} {out.name(tile, form)}{out.shape(form)};")
        out.line(f"{out.each(form)}{out.text(tile, place)} = {out.text(term, place)};")
    others, length, lanes = out.each(tuple(pair for pair in form if pair[0] is not axis)), 1, 0
    for bit in spread.bits:
        stride = length * (2 if bit is None else 1)
        last = {**place, axis: Slot(side, f"m * {stride} + {length - 1}")}
        own = {**place, axis: Slot(side, f"m * {stride} + {stride - length} + n")}
        source = f"lane | {lanes}" if bit is None else f"(lane | {lanes}) & ~{1 << bit}"
        with out.braces(f"{others}EACH(m, {spread.registers // stride})"):
            for scalar, tile in zip(before, tiles, strict=True):
                value = out.text(tile, last)
                value = value if bit is None and not lanes else f"__shfl_sync(~0u, {value}, {source})"
                out.line(f"const {kind} {out.name(scalar)} = {value};")
            updates = reversed(list(zip(tiles, combined(node.op, before, tiles), strict=True)))
            steps = ", ".join(f"{out.text(tile, own)} = {out.text(value, own)}" for tile, value in updates)
            out.line(f"if (lane & {1 << (bit or 0)}) " * (bit is not None) + f"EACH(n, {length}) {steps};")
        length, lanes = stride, lanes | (0 if bit is None else 1 << bit)
