"""Ordering a loop's step so that its exponentials and other slow operations lie evenly between the rest.

The assembler gathers them at the step's end, where all warps then wait for the one unit that does them. Here a thread
takes its rows one by one, and works on a row's first tiles while it works on the later tiles of the row before.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from nautilus.codegen.cuda.arrange import commute, read_by
from nautilus.codegen.cuda.forms import Form
from nautilus.codegen.cuda.registers import RegisterWriter
from nautilus.codegen.cuda.runs import Run
from nautilus.ir.expr import Axis, Expr, Fetch, Map, walk
from nautilus.ir.ops import OPERATORS
from nautilus.ir.tile import Across, Assign, Best, Collapse, Dot, Kernel, Loop, Running, Statement, Var

COLUMNS = 4  # of a row, between two fences


def slow_terms_named(kernel: Kernel) -> Kernel:
    """A tile of slow operations gets a statement of its own, apart from its reduction."""

    def apart(statement: Statement, loop: Loop) -> list[Statement]:
        if not (isinstance(statement, Assign) and isinstance(total := statement.value, Collapse)):
            return [statement]
        (terms,) = total.args
        if total.axis is not loop.axis or not any(isinstance(n, Map) and OPERATORS[n.op].special for n in walk(terms)):
            return [statement]
        tile = Var(f"{statement.var.name}_terms", terms.dtype, frozenset(kernel.span(terms)))
        return [Assign(tile, terms), Assign(statement.var, total.with_args((tile,)))]

    def changed(loop: Loop) -> Loop:
        return replace(loop, body=tuple(part for statement in loop.body for part in apart(statement, loop)))

    return replace(kernel, body=tuple(changed(s) if isinstance(s, Loop) else s for s in kernel.body))


def _layers(loop: Loop, row: Axis) -> dict[int, list[Assign]] | None:
    """Layer -1 serves all rows. Each row then goes through the others: even ones span the loop's tile, odd ones not."""
    placed: list[tuple[int, Assign]] = []
    for statement in loop.body:
        if not isinstance(statement, Assign):
            return None
        layer = max((n for n, earlier in placed if not commute(earlier, statement)), default=-1)
        if row in statement.var.axes:
            if any(_spoils(node, row) for node in walk(statement.value)):
                return None
            layer = max(layer, 0)
            layer += layer % 2 == (loop.axis in statement.var.axes)
        elif layer >= 0 or any(row in var.axes for var in read_by(statement)):
            return None
        placed.append((layer, statement))
    return {n: [s for layer, s in placed if layer == n] for n in range(-1, max(n for n, _ in placed) + 2)}


def _spoils(node: Expr, row: Axis) -> bool:
    return isinstance(node, Fetch | Dot | Running | Best | Across) or (isinstance(node, Collapse) and node.axis is row)


class PacedWriter(RegisterWriter):
    _fixed: tuple[Axis, ...] = ()  # the axes whose counters an outer loop sets

    def each(self, form: Form, run: Run | None = None) -> str:
        return super().each(tuple(pair for pair in form if pair[0] not in self._fixed), run)

    def paced(self, loop: Loop, declared: set[Var], plainly: Callable[[Sequence[Statement]], None]) -> bool:
        """Write the body of `loop`, unless its rows depend on each other. `plainly` writes what they share."""
        totals = (s.var for s in loop.body if isinstance(s, Assign) and s.var in declared)
        spans = {self.kernel.span(var) for var in totals}
        if self.forms.row or len(spans) != 1 or len(span := spans.pop()) != 1 or self.kernel.tiles[loop.axis] == 1:
            return False
        (row,), column = span, loop.axis
        if (layers := _layers(loop, row)) is None:
            return False
        plainly(layers.pop(-1))
        for var in dict.fromkeys(s.var for layer in layers.values() for s in layer if s.var not in declared):
            for form in self.forms.needed[var]:
                self.declare(var, form)
        rows, columns = self.counts(((row, False), (column, False))).values()
        lags, width = range(len(layers) // 2), min(COLUMNS, columns)
        heads = [f"if (const int {(at := self.counter(row))} = turn - {n}; {at} >= 0 && {at} < {rows})" for n in lags]
        with self.braces(f"EACH(turn, {rows + lags[-1]})"):
            self._fixed = row, column
            with self.braces(f"EACH(group, {columns // width})"):
                for lag in lags[::-1]:
                    with self.braces(f"{heads[lag]} EACH(k, {width})"):
                        self.line(f"const int {self.counter(column)} = group * {width} + k;")
                        self._layer(layers[2 * lag], loop)
                self.line("fence_order();")
            self._fixed = (row,)
            for lag in lags[::-1]:
                with self.braces(heads[lag]):
                    self._layer(layers[2 * lag + 1], loop)
        self._fixed = ()
        return True

    def _layer(self, layer: list[Assign], loop: Loop) -> None:
        """What other layers read is pinned, or the compiler would put off computing it until then."""
        wanted = {var for statement in loop.body if statement not in layer for var in read_by(statement)}
        for statement in layer:
            self.assign(var := statement.var, statement.value)
            for form in self.forms.needed[var] if var in wanted and var.dtype == torch.float32 else ():
                self.line(f"{self.each(form)}pin({self.text(var, self.place(form))});")
