"""The elementwise end of a product, a piece of its tile at a time, with loads as far ahead as registers allow.

The first loads start before the product does. Each piece that is stored then frees registers for more.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from nautilus.codegen.cuda.arrange import Lanes, product_of, read_by
from nautilus.codegen.cuda.layout import DEPTH, Layout
from nautilus.ir.expr import Axis, Fetch, walk
from nautilus.ir.tile import Assign, Collapse, Dot, Enter, Loop, Statement, Store, statements

WORKING_REGISTERS = 32  # for addresses and one piece's arithmetic


@dataclass(frozen=True)
class Epilogue:
    """A kernel's body is `opening`, `product`, `loads` and `rest`. A piece has `width` columns of one block of rows."""

    opening: list[Statement]
    product: list[Statement]
    loads: list[Assign]
    rest: list[Statement]
    column: Axis
    width: int
    pieces: int
    spare: int  # registers beside the sums
    loaded: int  # registers that one piece's loads fill
    freed: int  # and that its sums leave

    @classmethod
    def of(cls, layout: Layout) -> Self | None:
        kernel, body, dots = layout.kernel, list(layout.kernel.body), layout.survey.dots
        times = Counter(s.var for s in layout.every if isinstance(s, Assign))

        def elementwise(statement: Statement) -> bool:
            if isinstance(statement, Assign):
                joins = any(isinstance(node, Dot | Collapse | Lanes) for node in walk(statement.value))
                return times[statement.var] == 1 and not joins
            return not isinstance(statement, Loop | Enter)

        first = next(
            n
            for n, s in enumerate(body)
            if isinstance(s, Loop) or product_of(s) or (isinstance(s, Assign) and s.var in layout.rings)
        )
        last = max(n for n, statement in enumerate(body, 1) if not elementwise(statement))
        made = {s.var for s in statements(tuple(body[first:])) if isinstance(s, Assign)}
        fetches = (s for s in body[last:] if isinstance(s, Assign) and isinstance(s.value, Fetch))
        loads = [s for s in fetches if kernel.span(s.var) and made.isdisjoint(read_by(s))]
        columns = {layout.survey.sides(dot)[1] for dot in dots}
        stores = [s for s in layout.every if isinstance(s, Store)]
        if (
            len(columns) > 1
            or any(isinstance(s, Enter) for s in body[first:])
            or not all(layout.streams(s) for s in layout.every if isinstance(s, Loop))
            or not all(set(kernel.span(s.offset)) == {layout.row, *columns} for s in stores)
            or any(s.tensor in layout.survey.fetched for s in stores)
            or not loads
        ):
            return None
        (column,) = columns
        width = min((staged.span_width for staged in layout.staged_stores.values()), default=DEPTH)
        pieces = layout.row_blocks * -(-kernel.tiles[column] // width)
        spare = layout.registers - WORKING_REGISTERS - len(dots) * layout.row_blocks * kernel.tiles[column] // 2
        held = ((2 if layout.row in s.var.axes else 1, width // 4 if column in s.var.axes else 0) for s in loads)
        loaded = sum(rows * own * s.var.dtype.itemsize // 4 for (rows, own), s in zip(held, loads, strict=True))
        rest = [s for s in body[last:] if s not in loads]
        sizes = width, pieces, max(spare, 0), max(loaded, 1), len(dots) * width // 2
        return cls(body[:first], body[first:last], loads, rest, column, *sizes)

    @property
    def early(self) -> int:
        """The pieces that are loaded before the product."""
        return min(self.spare // self.loaded, self.pieces)

    def ahead(self, piece: str) -> str:
        """The pieces that are loaded before `piece` is worked on."""
        return f"maximum({piece} + 1, ({self.spare} + {self.freed} * {piece}) / {self.loaded})"
