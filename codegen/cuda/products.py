"""A warpgroup's products: their operands, their issue, and the waits for those that are in flight."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nautilus.codegen.cuda.arrange import read_by
from nautilus.codegen.cuda.forms import Forms, Slot
from nautilus.codegen.cuda.instructions import Product
from nautilus.codegen.cuda.layout import DEPTH, GROUP_ROWS, GROUP_THREADS, Layout, Ring
from nautilus.codegen.cuda.registers import RegisterWriter
from nautilus.codegen.cuda.scalars import Vocabulary
from nautilus.codegen.cuda.staging import load_operand
from nautilus.ir.expr import Axis, Expr, is_const, is_map
from nautilus.ir.sizes import power_of_two_above
from nautilus.ir.tile import Assign, Dot, Statement, Var


@dataclass
class _Flight:
    """Committed products, the register arrays that they use, and the rings to release once they are done."""

    results: list[Var]
    arrays: list[str]
    releases: list[Ring] = field(default_factory=list)


class ProductWriter(RegisterWriter):
    def __init__(self, words: Vocabulary, forms: Forms, layout: Layout) -> None:
        super().__init__(words, forms)
        self.layout, self.threads = layout, power_of_two_above(GROUP_THREADS * layout.sharers)
        self.products: dict[Product, None] = {}
        self.flights: list[_Flight] = []
        self.known: set[object] = set()  # the variables declared, tiles taken and operands packed in this scope

    def _await(self, statement: Statement) -> None:
        touched = read_by(statement) | ({statement.var} if isinstance(statement, Assign) else set())
        self._wait([flight for flight in self.flights if touched.intersection(flight.results)])

    def _wait(self, flights: list[_Flight]) -> None:
        if not flights:
            return
        count = next(n for n, flight in enumerate(self.flights, 1) if flight is flights[-1])
        done, self.flights = self.flights[:count], self.flights[count:]
        self.line(f"products_wait<{len(self.flights)}>();")
        self._pin([array for flight in done for array in flight.arrays])
        self._release([ring for flight in done for ring in flight.releases])

    def _pin(self, arrays: list[str]) -> None:
        """Keep the compiler from moving work on these registers to where the tensor cores own them."""
        self.line(*[" ".join(f"pin({array});" for array in dict.fromkeys(arrays))] * bool(arrays))

    def _release(self, rings: list[Ring]) -> None:
        self.line(*(f"{ring.name}.release();" for ring in rings))

    def _prepare(self, result: Var, onto: Expr) -> None:
        """Put into the accumulator what the product is added to."""
        if onto is result or is_const(onto, 0):
            return
        scale = next((arg for arg in onto.args if arg is not result), None)
        if self.kernel.knobs.get("lazy") and is_map(onto, "mul") and result in onto.args and scale is not None:
            form = self.forms.usual(result)
            place = self.place(form)
            changes = f"{self.each(self.forms.within(form, scale))}changes |= {self.text(scale, place)} != 1.f;"
            repair = f"{self.each(form)}{self.text(result, place)} = {self.text(onto, place)};"
            with self.braces(""):
                self.line("bool changes = false;", changes, f"if (__any_sync(~0u, changes)) {repair}")
        else:
            self.assign(result, onto)

    def _taken(self, tile: Expr) -> str:
        assert isinstance(tile, Var)
        if tile not in self.known:
            self.known.add(tile)
            self.line(f"const u32 {self.name(tile)} = {self.layout.rings[tile].name}.take();")
        return self.name(tile)

    def _operands(self, dot: Dot) -> tuple[str, str]:
        left, right = dot.args[:2]
        return self._packed(left) if self._in_registers(left) else self._taken(left), self._taken(right)

    def _in_registers(self, operand: Expr) -> bool:
        return operand not in self.layout.rings or operand in self.layout.held

    def _packed(self, operand: Expr) -> str:
        assert isinstance(operand, Var)
        pairs = self.name(Var(f"{operand.name}_pairs", operand.dtype))
        if pairs not in self.known:
            self.known.add(pairs)
            self._declare_pairs(pairs, operand)
            if operand in self.layout.held:
                load_operand(self, pairs, self._taken(operand), self.layout.rings[operand].staged, self.layout)
            else:
                self._pack(pairs, operand)
        return pairs

    def _declare_pairs(self, pairs: str, operand: Expr) -> None:
        rows, columns = self.counts(self.forms.usual(operand)).values()
        self.line(f"u32 {pairs}[{rows}][{columns // 2}];")

    def _pack(self, pairs: str, operand: Expr) -> None:
        (row, rows), (column, columns) = self.counts(self.forms.usual(operand)).items()
        ends = ({row: Slot(True, "m"), column: Slot(False, f"2 * n + {end}")} for end in (0, 1))
        self.line(f"EACH(m, {rows}) EACH(n, {columns // 2}) {pairs}[m][n] = {self.pair(operand, *ends)};")

    def _array(self, result: Var) -> str:
        return self.name(result, self.forms.usual(result))

    def _matrix(self, tile: str, ring: Ring, summed: Axis, first: str = "") -> tuple[str, bool]:
        """The descriptor of step k of a staged operand, from its row `first`, and whether its lines cross the sum."""
        staged = ring.staged
        span, stride, across = staged.span_bytes, staged.span_stride, staged.transfer.rows is summed
        step = f"k * {DEPTH * span}" if across else f"k / {span // 32} * {stride} + k % {span // 32} * 32"
        if first:
            tile += f" + ({first}) * {GROUP_ROWS * 2 // span * stride if across else GROUP_ROWS * span}"
        return f"matrix<{span}, {stride if across else 16}>({tile}) + ({step}) / 16", across

    def _issue(self, products: Sequence[tuple[Var, Dot, str, str]], block: int | None = None) -> _Flight:
        """For every block of 64 rows, or for one."""
        flight, lines = _Flight([result for result, *_ in products], []), []
        for result, dot, left, right in products:
            blocks, sums = self.layout.row_blocks, self._array(result)
            staged = None if self._in_registers(dot.args[0]) else self.layout.rings[dot.args[0]]
            b, right_across = self._matrix(right, self.layout.rings[dot.args[1]], dot.axis)
            a, left_across = ", ".join(f"{left}[2 * m + {n % 2}][2 * k + {n // 2}]" for n in range(4)), False
            if staged:
                a, left_across = self._matrix(
                    left, staged, dot.axis, "m" if self.layout.relays else f"group * {blocks} + m"
                )
            columns = self.kernel.tiles[self.layout.survey.sides(dot)[1]]
            product = Product(columns, dot.args[0].dtype, staged is None, left_across, right_across)
            self.products[product] = None
            add = "k > 0" if is_const(dot.args[2], 0) else "1"
            steps = f"EACH(k, {self.kernel.tiles[dot.axis] // product.depth}) EACH(m, {blocks})"
            steps += f" if (m == {block})" * (block is not None)
            lines.append(f"{steps} {product.name}({sums}[2 * m], {sums}[2 * m + 1], {a}, {b}, {add});")
            flight.arrays += [sums] if staged else [sums, left]
        fresh = {self._array(result) for result, dot, *_ in products if is_const(dot.args[2], 0)}
        before = [array for array in flight.arrays if array not in fresh]
        if block is not None:
            before, flight.arrays = (
                [f"{a}[{2 * block + n}]" for a in some for n in (0, 1)] for some in (before, flight.arrays)
            )
        self._pin(before)
        self.line("products_begin();", *lines, "products_commit();")
        self.flights.append(flight)
        return flight
