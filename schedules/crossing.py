"""Joining a region over the rows of a large matrix with one that reduces its columns, so that it is read once.

The joined region lies over rows and columns. Its schedule runs the row work inside the loop of the column reductions.
"""

from dataclasses import replace

from nautilus.ir.algebra import Call, Definition, Program, View, axes_of
from nautilus.ir.build import const
from nautilus.ir.expr import Expr, Load, Reduce, Series, Tensor, walk
from nautilus.ir.sizes import product
from nautilus.schedules.inlining import Inliner
from nautilus.schedules.products import sides
from nautilus.schedules.regions import region_of

Part = Program | View | Call
LEAST_BYTES, LEAST_ROWS, LONGEST_ROW, MOST_COLUMN_REDUCTIONS, FARTHEST = 1 << 23, 1024, 8192, 3, 3


def crossed(parts: list[Part], whole: Program) -> list[Part]:
    result: list[Part] = []
    for part in parts:
        if not (isinstance(part, Program) and _joins(part, result, whole)):
            result.append(part)
    return result


def _joins(region: Program, parts: list[Part], whole: Program) -> bool:
    """Put `region` into one of the last `parts`, if it can be."""
    passed = 0
    for place, earlier in zip(range(len(parts) - 1, -1, -1), reversed(parts), strict=True):
        if isinstance(earlier, View) and earlier.tensor not in region.inputs:
            continue
        if (passed := passed + 1) > FARTHEST:
            break
        if not isinstance(earlier, Program) or len(_definitions(earlier)) < len(earlier.steps):
            break
        if joined := _joined(earlier, region, whole) or _joined(region, earlier, whole):
            parts[place : place + 1] = joined
            return True
        if set(earlier.outputs) & set(region.inputs):
            break
    return False


def _definitions(region: Program) -> list[Definition]:
    return [step for step in region.steps if isinstance(step, Definition)]


def _joined(by_rows: Program, by_columns: Program, whole: Program) -> list[Part] | None:
    row_steps, column_steps, size = _definitions(by_rows), _definitions(by_columns), whole.bucket.typical
    nodes = list(walk(*(step.body for step in (*row_steps, *column_steps))))
    plain = len(row_steps + column_steps) == len(by_rows.steps + by_columns.steps) and not any(
        map(_needs_own_layout, nodes)
    )
    width = column_steps[0].tensor.numel if plain else None
    if not isinstance(width, int) or not 1 < width <= LONGEST_ROW or set(by_columns.outputs) & set(by_rows.inputs):
        return None
    # A region that has been joined before can also sum the columns of what it writes.
    joined = [step for step in row_steps if step.tensor.shape[-2:] == (1, width) and step.tensor.numel == width]
    row_steps = [step for step in row_steps if step not in joined]
    held = (*by_rows.inputs, *(by_rows.outputs if joined else ()))
    shared = [t for t in held if isinstance(t, Tensor) and t in by_columns.inputs and t.shape[-1:] == (width,)]
    if any(step.tensor in by_columns.inputs for step in joined):
        return None
    matrix = max(shared, key=lambda tensor: size(tensor.span) * tensor.dtype.itemsize, default=None)
    if matrix is None or size(matrix.span) * matrix.dtype.itemsize < LEAST_BYTES:
        return None
    leading, rows = matrix.shape[:-1], product(matrix.shape[:-1])
    fits = all(step.tensor.shape in (leading, (*leading, 1), matrix.shape) for step in row_steps)
    if not fits or size(rows) < LEAST_ROWS or any(step.tensor.numel != width for step in column_steps):
        return None
    inline = Inliner()
    inline.bodies = {step.tensor: step for step in row_steps}
    moved = [_along_columns(replace(step, body=inline(step.body)), len(leading)) for step in column_steps]
    column = moved[0].axes[-1]
    totals = [n for n in walk(*(step.body for step in (*joined, *moved))) if isinstance(n, Reduce) and column in n.free]
    if not 0 < len(totals) <= MOST_COLUMN_REDUCTIONS or any(n.axis.size != rows or n.free != {column} for n in totals):
        return None
    in_rows = (n for n in walk(*(step.body for step in row_steps)) if isinstance(n, Reduce))
    if any(node.axis.size != width or column in node.free or _runs_down(node, matrix) for node in in_rows):
        return None
    views = (View(step.tensor, own.tensor) for step, own in zip(column_steps, moved, strict=True))
    return [region_of([*row_steps, *joined, *moved], whole), *views]


def _runs_down(node: Reduce, matrix: Tensor) -> bool:
    """Whether it runs along a column, which in a square matrix is as long as a row."""
    loads = (load for load in walk(node.body) if isinstance(load, Load) and load.tensor == matrix)
    return any(node.axis in index.free for load in loads for index in load.args[:-1])


def _along_columns(step: Definition, leading: int) -> Definition:
    """The same numbers, in a tensor whose last dimension is that of the matrix."""
    tensor = Tensor.dense(f"{step.tensor.name}_columns", (*[1] * leading, step.tensor.numel), step.tensor.dtype)
    column = axes_of(tensor.shape)[-1]
    return Definition(
        tensor, step.at([column if size == column.size else const(0) for size in step.tensor.shape]), step.origin
    )


def _needs_own_layout(node: Expr) -> bool:
    is_product = isinstance(node, Reduce) and len(set(sides(node.body, node.axis)) - {frozenset()}) > 1
    return is_product or isinstance(node, Series)
