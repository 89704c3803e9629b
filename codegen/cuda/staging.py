"""A warpgroup's moves between registers and shared memory: stores by the copy engine, and operands to hold or read."""

from nautilus.codegen.cuda.forms import Slot
from nautilus.codegen.cuda.layout import DEPTH, GROUP_ROWS, STAGING_SLOTS, WARP_ROWS, WIDEST_SPAN, Layout, Staged
from nautilus.codegen.cuda.producer import coordinates
from nautilus.codegen.cuda.registers import RegisterWriter
from nautilus.ir.build import const
from nautilus.ir.tile import Store, Var


def store_by_copy(out: RegisterWriter, store: Store, layout: Layout, in_piece: bool) -> None:
    """Each warp swizzles a span of its 16 rows into shared memory, from where the copy engine or its lanes take it.

    If `in_piece`, the caller goes through the blocks of rows m and the spans s.
    """
    staged, rows = layout.staged_stores[store], out.words.spreads[layout.row, True]
    span, steps = staged.span_bytes, staged.span_bytes // 2 // DEPTH
    with out.braces("" if in_piece else f"EACH(m, {layout.row_blocks}) EACH(s, {staged.spans})"):
        # The engine's copies are counted, so it may still read the other slot only if it made the last copy.
        pending = 0 if any(other.by_lanes for other in layout.staged_stores.values()) else STAGING_SLOTS - 1
        out.line(
            f"const u32 to = staging + stores++ % {STAGING_SLOTS} * {WARP_ROWS * WIDEST_SPAN};",
            f"if (lane == 0) copies_have_read<{pending}>();",
            "__syncwarp();",
        )
        with out.braces(f"EACH(k, {steps}) if (s * {steps} + k < {staged.width // DEPTH})"):
            columns = (Slot(False, f"(s * {steps} + k) * 4 + n / 2 * 2 + {end}") for end in (0, 1))
            ends = ({layout.row: Slot(True, "2 * m + n % 2"), staged.transfer.columns: at} for at in columns)
            out.line(
                f"u32 pairs[4], at = lane % 16 * {span} + k * 32 + lane / 16 * 16;",
                f"EACH(n, 4) pairs[n] = {out.pair(store.value, *ends)};",
                f"store_matrices(to + (at ^ at >> 3 & {span - 16}), pairs[0], pairs[1], pairs[2], pairs[3]);",
            )
        if staged.by_lanes:
            _write_lines(out, store, staged)
            return
        first_row = f"{out.words.first(layout.row, rows)} + {rows.offset('2 * m')}"  # as lane 0 sees it
        at = coordinates(out, staged, f"s * {span // 2}", first_row)
        out.line("publish_shared();", "__syncwarp();")
        out.line(f"if (lane == 0) copy_out(to, {out.words.parameter(staged.descriptor())}, {at});")


def _write_lines(out: RegisterWriter, store: Store, staged: Staged) -> None:
    """Lines that start off a vector's boundary go out with neighbouring elements in neighbouring lanes."""
    rows, columns, stride = staged.transfer.rows, staged.transfer.columns, staged.transfer.descriptor.strides[-2]
    corner = {rows: Slot(True, "2 * m"), columns: Slot(False, f"s * {staged.span_width // 4}")}
    first, *left = (
        f"__shfl_sync(~0u, {out.text(number, corner)}, 0)"
        for number in (store.offset, const(rows.size) - rows, const(columns.size) - columns)
    )
    line = f"{out.words.parameter(store.tensor)} + {first}, {out.text(const(stride))}"
    out.line("__syncwarp();", f"write_lines<{staged.span_bytes}>(to, {line}, {', '.join(left)});")


def load_operand(out: RegisterWriter, pairs: str, tile: str, staged: Staged, layout: Layout) -> None:
    """A left operand whose lines run along the sum, into `pairs` as the tensor cores take it from registers."""
    span, steps = staged.span_bytes, staged.span_width // DEPTH
    row = f"{_first_row(layout, 'm')} + lane % 16"
    targets = ", ".join(f"{pairs}[2 * m + {n % 2}][2 * k + {n // 2}]" for n in range(4))
    with out.braces(f"EACH(m, {layout.row_blocks}) EACH(k, {staged.width // DEPTH})"):
        out.line(
            f"const u32 at = ({row}) * {span} + k % {steps} * 32 + lane / 16 * 16;",
            f"load_matrices({_swizzled(tile, staged, steps)}, {targets});",
        )


def load_floats(out: RegisterWriter, var: Var, tile: str, layout: Layout) -> None:
    """A staged float32 left operand, into registers that lie as those of a result do."""
    staged, form = layout.rings[var].staged, out.forms.usual(var)
    span, steps, values = staged.span_bytes, staged.span_bytes // 32, out.name(var, form)
    row = f"{_first_row(layout, 'm / 2')} + m % 2 * 8 + lane / 4"
    out.declare(var, form)
    with out.braces(f"EACH(m, {2 * layout.row_blocks}) EACH(k, {staged.width // 8})"):
        out.line(
            f"const u32 at = ({row}) * {span} + k % {steps} * 32 + lane % 4 * 8;",
            f"load_neighbours({_swizzled(tile, staged, steps)}, {values}[m][2 * k], {values}[m][2 * k + 1]);",
        )


def _first_row(layout: Layout, block: str) -> str:
    """Of this warp, in one of its warpgroup's blocks of rows."""
    own = f"group % {layout.sharers} * {layout.row_blocks} + {block}"
    return f"({own}) * {GROUP_ROWS} + threadIdx.x / 32 % 4 * {WARP_ROWS}"


def _swizzled(tile: str, staged: Staged, steps: int) -> str:
    """The address of byte `at` in the span that holds step k."""
    return f"{tile} + k / {steps} * {staged.span_stride} + (at ^ at >> 3 & {staged.span_bytes - 16})"
