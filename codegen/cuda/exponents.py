"""2^(c·(x − m)) with one multiply-add for each element, where that is as good."""

from nautilus.codegen.cuda.registers import RegisterWriter
from nautilus.ir.expr import Axis, Const, Expr, Map, is_map, walk
from nautilus.ir.tile import Var, rebuilt

LARGEST_OFFSET = 256.0  # its rounding moves a row's powers alike, by less than 2⁻¹⁶


def with_offsets(out: RegisterWriter, value: Expr, row: Axis) -> Expr:
    """`value` with each c·(x − m) in an exponent as c·x + o, after writing each row's offset o = −c·m.

    A warp that has a larger offset subtracts m first, and its offsets are 0.
    """
    changes: dict[Expr, Expr] = {}
    for product in (node.args[0] for node in walk(value) if is_map(node, "exp2") and is_map(node.args[0], "mul")):
        difference, scale = sorted(product.args, key=lambda arg: isinstance(arg, Const))
        if isinstance(scale, Const) and is_map(difference, "sub"):
            tile, centre = difference.args
            if out.kernel.span(centre) == (row,) and len(out.kernel.span(tile)) == 2:
                changes[product] = _multiply_add(out, tile, centre, scale)
    return rebuilt(value, changes.get)


def _multiply_add(out: RegisterWriter, tile: Expr, centre: Expr, scale: Const) -> Expr:
    moved, offset = (Var(out.words.names.fresh(n), x.dtype, x.free) for n, x in (("term", tile), ("offset", centre)))
    form = out.forms.usual(tile)
    rows, place = out.forms.within(form, centre), out.place(form)
    out.declare(moved, form)
    out.declare(offset, rows)
    x, m, o = (out.text(part, place) for part in (moved, centre, offset))
    out.line(f"{out.each(form)}{x} = {out.text(tile, place)};")
    with out.braces(""):
        out.line("bool far = false;")
        out.line(f"{out.each(rows)}{o} = -{m} * {out.text(scale)}, far |= fabsf({o}) > {LARGEST_OFFSET}f;")
        out.line(f"if (__any_sync(~0u, far)) {{ {out.each(form)}{x} -= {m}; {out.each(rows)}{o} = 0.f; }}")
    return Map("fma", (moved, scale, offset), tile.dtype)
