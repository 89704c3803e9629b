"""A loop's step taken 64 rows at a time, so that the arithmetic on some rows runs during the product of the next."""

from collections import Counter
from dataclasses import dataclass

from nautilus.codegen.cuda.arrange import product_of, read_by
from nautilus.codegen.cuda.layout import Layout, Ring
from nautilus.ir.expr import is_const
from nautilus.ir.tile import Assign, Dot, Loop, Statement, Store, Var


@dataclass(frozen=True)
class RowStep:
    """The `products` of the tiles in `rings`, then what all rows have in common, then what each has of its `own`."""

    rings: list[Ring]
    products: list[tuple[Var, Dot]]
    shared: list[Statement]
    own: list[Statement]


def by_rows(loop: Loop, layout: Layout) -> RowStep | None:
    """None unless the knob `halves` asks for it, each product is new and of loaded tiles, and rows are independent."""
    if not layout.knobs.get("halves"):
        return None
    times = Counter(s.var for s in layout.every if isinstance(s, Assign))
    step = RowStep([], [], [], [])
    for statement in loop.body:
        if (
            isinstance(statement, Store)
            and statement not in layout.staged_stores
            and layout.row in statement.offset.free
        ):
            step.own.append(statement)
        elif not isinstance(statement, Assign):
            return None
        elif statement.var in layout.rings:
            step.rings.append(layout.rings[statement.var])
        elif dot := product_of(statement):
            if (
                not is_const(dot.args[2], 0)
                or times[statement.var] > 1
                or not read_by(statement) <= layout.rings.keys()
            ):
                return None
            step.products.append((statement.var, dot))
        elif layout.row in statement.var.axes:
            step.own.append(statement)
        elif times[statement.var] == 1:
            step.shared.append(statement)
        else:
            return None
    return step if step.products and layout.survey.fetched.isdisjoint(layout.survey.stored) else None
