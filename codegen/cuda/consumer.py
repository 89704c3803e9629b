"""The consumers: when each product is issued and awaited, and when each staged tile is taken and released.

A product runs while later statements do, until one needs its result. Two kinds of loop overlap their steps as well. One
that only accumulates loaded tiles keeps a step in flight. With the knob `overlap`, a sum that nothing else in its loop
reads is issued one step late, behind the next step's first products, and so runs during that step's arithmetic.
The assembler waits for it as early as it likes, unless `overlap` is 2.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from nautilus.codegen.cuda.arrange import accumulates, product_of, read_by
from nautilus.codegen.cuda.edges import within_edges
from nautilus.codegen.cuda.epilogue import Epilogue
from nautilus.codegen.cuda.exponents import with_offsets
from nautilus.codegen.cuda.forms import Form, Forms, Place, Slot
from nautilus.codegen.cuda.instructions import Product
from nautilus.codegen.cuda.layout import DEPTH, GROUP_ROWS, GROUP_THREADS, Layout, Ring
from nautilus.codegen.cuda.registers import RegisterWriter
from nautilus.codegen.cuda.row_steps import RowStep, by_rows
from nautilus.codegen.cuda.runs import Run
from nautilus.codegen.cuda.scalars import NARROW, Vocabulary
from nautilus.codegen.cuda.staging import load_operand, store_by_copy
from nautilus.ir.expr import Axis, Expr, Map, is_const, is_map
from nautilus.ir.sizes import power_of_two_above
from nautilus.ir.tile import Assign, Check, Dot, Enter, Loop, Statement, Store, Var, statements


@dataclass
class _Flight:
    """Committed products, the register arrays that they use, and the rings to release once they are done."""

    results: list[Var]
    arrays: list[str]
    releases: list[Ring] = field(default_factory=list)


@dataclass(frozen=True)
class _Late:
    """A sum that is one step behind. `tile` holds its right operand, `kept` if the step before also used it."""

    statement: Assign
    pairs: str
    tile: str
    kept: bool


class Consumer(RegisterWriter):
    def __init__(self, words: Vocabulary, forms: Forms, layout: Layout) -> None:
        super().__init__(words, forms)
        self.layout, self.threads = layout, power_of_two_above(GROUP_THREADS * layout.sharers)
        self.products: dict[Product, None] = {}
        self.waiting = self._waiting_out_a_loop()
        self.flights: list[_Flight] = []
        self.known: set[object] = set()  # the variables declared, tiles taken and operands packed in this scope
        self.turns = layout.relays or (bool(self.kernel.knobs.get("turns")) and layout.groups > 1)
        self.pass_turn = f"named_arrive(1 + (group + 1) % {layout.groups}, 256);"
        self.piece: dict[Axis, tuple[str, int]] = {}  # along each axis, its number and its registers

    def _waiting_out_a_loop(self) -> set[Var]:
        """The rounded products that are made just before a loop, and so are best held packed."""
        operands = {side for dot in self.survey.dots for side in dot.args[:2]}
        found = set()
        for body in (loop.body for loop in self.layout.every if isinstance(loop, Loop)):
            last = max((n for n, statement in enumerate(body) if isinstance(statement, Loop)), default=0)
            found |= {s.var for s in body[:last] if isinstance(s, Assign) and is_map(s.value, "cast")}
        return {var for var in found - operands if var.dtype in NARROW and len(self.kernel.span(var)) == 2}

    def map(self, node: Map, place: Place) -> str:
        return (node.dtype == torch.bool and within_edges(self, node, place)) or super().map(node, place)

    def each(self, form: Form, run: Run | None = None) -> str:
        if not self.piece:
            return super().each(form, run)
        heads = []
        for axis, count in self.counts(form, run).items():
            number, registers = self.piece.get(axis, ("0", self.counts(form)[axis]))
            own = registers // (run.length if run and run.axis is axis else 1)
            heads.append(f"PIECE({self.counter(axis)}, {number}, {own}, {count}) ")
        return "".join(heads)

    def write(self) -> None:
        if epilogue := Epilogue.of(self.layout):
            self._in_pieces(epilogue)
        else:
            self._body(self.kernel.body, takes_turns=False)

    def _in_pieces(self, end: Epilogue) -> None:
        row, blocks, (piece, other) = self.layout.row, self.layout.row_blocks, map(self.words.names.fresh, "pq")
        pieces = {row: ("m", 2), end.column: ("s", end.width // 4)}

        def at(number: str) -> str:
            return f"const int m = {number} % {blocks}, s = {number} / {blocks};"

        def load(condition: str) -> None:
            with self.braces(f"EACH({other}, {end.pieces}) if ({condition})"):
                self.line(at(other), *loads)

        self._statements(end.opening, takes_turns=False)
        self.piece, loads = pieces, []
        for statement in end.loads:
            once = "" if row in statement.var.axes else "if (m == 0) "
            once += "" if end.column in statement.var.axes else "if (s == 0) "
            self.assign(statement.var, statement.value, is_new=True)
            loads.append(once + self.lines.pop().lstrip())  # which leaves its declaration
        load(f"{other} < {end.early}")
        self.piece = {}
        self._statements(end.product, takes_turns=False)
        self.piece = pieces
        with self.braces(f"EACH({piece}, {end.pieces})"):
            before = f"({piece} ? {end.ahead(f'({piece} - 1)')} : {end.early})"
            load(f"{other} >= {before} && {other} < {end.ahead(piece)}")
            self.line(at(piece))
            self._statements(end.rest, takes_turns=False)

    def _body(
        self, body: Sequence[Statement], takes_turns: bool, late: Sequence[_Late] = (), behind: bool = False
    ) -> None:
        """One scope. If it is `behind`, the `late` sums of the step before are still to be issued."""
        outer, self.known = self.known, set(self.known)
        self._statements(body, takes_turns, late, behind)
        self.known = outer

    def _statements(
        self, body: Sequence[Statement], takes_turns: bool, late: Sequence[_Late] = (), behind: bool = False
    ) -> None:
        postponed = {entry.statement.var: entry for entry in late}
        held = {s.var for s in body if isinstance(s, Assign) and s.var in self.layout.rings}
        held -= {dot.args[1] for s in body if (dot := product_of(s)) and isinstance(s, Assign) and s.var in postponed}
        last_use = {var: s for s in body for var in read_by(s) & held}
        opening = self._opening(body, postponed)
        place, staggers = 0, self.turns
        while place < len(body):
            run = self._run_of_loops(body, place) or [body[place]]
            statement = run[0]
            if place == 0 and takes_turns:
                self.line("named_wait(1 + group, 256);")
            if place == opening:
                if behind:
                    self._issue_late(late)
                if takes_turns:
                    self.line(self.pass_turn)
            releases = [self.layout.rings[var] for var, user in last_use.items() if any(user is s for s in run)]
            if isinstance(statement, Loop):
                self._loops([s for s in run if isinstance(s, Loop)], releases, staggers)
                staggers = staggers and not self.layout.streams(statement)
            elif isinstance(statement, Assign) and statement.var in postponed:
                self._postpone(statement, postponed[statement.var])
                self._release(releases)
            else:
                self._statement(statement, releases)
            place += len(run)
        self._wait(self.flights)

    def _opening(self, body: Sequence[Statement], postponed: dict[Var, _Late]) -> int:
        """Where the loads and products at the head of a step end."""
        for place, statement in enumerate(body):
            at_once = product_of(statement) is not None and not accumulates(statement)
            if not (at_once or (isinstance(statement, Assign) and statement.var in self.layout.rings)):
                return place
        return len(body) - 1

    def _statement(self, statement: Statement, releases: list[Ring]) -> None:
        if isinstance(statement, Assign) and statement.var in self.layout.rings:
            return  # it is taken where it is first used
        self._await(statement)
        if isinstance(statement, Assign):
            var, is_new = statement.var, statement.var not in self.known
            self.known.add(var)
            if isinstance(dot := statement.value, Dot):
                if is_new:
                    self.declare(var, self.forms.usual(var))
                self._prepare(var, dot.args[2])
                self._issue([(var, dot, *self._operands(dot))]).releases += releases
            elif var in self.waiting:
                self.hold_packed(var, statement.value, self.forms.usual(var))
            elif self.kernel.knobs.get("offsets") and len(self.kernel.span(var)) == 2:
                self.assign(var, with_offsets(self, statement.value, self.layout.row), is_new)
            else:
                self.assign(var, statement.value, is_new)
        elif isinstance(statement, Enter):
            self.enter(statement)
        elif isinstance(statement, Store) and statement in self.layout.staged_stores:
            store_by_copy(self, statement, self.layout, bool(self.piece))
        elif isinstance(statement, Store):
            self.store(statement)
        elif isinstance(statement, Check):
            self.check(statement)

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

    def _late_sums(self, loop: Loop) -> list[Assign]:
        if not self.kernel.knobs.get("overlap") or any(not isinstance(s, Assign | Check) for s in loop.body):
            return []
        own = {s.var for s in loop.body if isinstance(s, Assign)}
        sums = [s for s in loop.body if isinstance(s, Assign) and accumulates(s)]
        alone = all(sum(s.var in read_by(other) for other in loop.body) == 1 for s in sums)
        fed = all(s.value.args[0] not in self.layout.rings and s.value.args[1] in own for s in sums)
        return sums if alone and fed else []

    def _run_of_loops(self, body: Sequence[Statement], place: int) -> list[Statement]:
        """The loops from `place` on that continue the same late sums, as the stretches of one reduction do."""

        def sums(statement: Statement) -> list[tuple[Var, int]]:
            found = self._late_sums(statement) if isinstance(statement, Loop) else []
            return [(s.var, id(self.layout.rings[s.value.args[1]])) for s in found]

        end = place
        while end < len(body) and sums(body[end]) and sums(body[end]) == sums(body[place]):
            end += 1
        return list(body[place:end])

    def _loops(self, loops: list[Loop], releases: list[Ring], staggers: bool) -> None:
        self._wait(self.flights)
        inner = {s.var for loop in loops for s in statements(loop.body) if isinstance(s, Assign)}
        for dot in (dot for loop in loops for s in statements(loop.body) if (dot := product_of(s))):
            for operand in (operand for operand in dot.args[:2] if operand not in inner):
                self._packed(operand) if self._in_registers(operand) else self._taken(operand)
        with self.braces(""):
            if self._late_sums(loops[0]):
                self._overlapped(loops, releases)
                return
            (loop,) = loops
            if self.layout.streams(loop):
                self._stream(loop, staggers)
            else:
                with self.braces(self.loop_head(loop)):
                    if step := by_rows(loop, self.layout):
                        self._by_rows(step, self._takes_turns(loop))
                    else:
                        self._body(loop.body, self._takes_turns(loop))
            self._release(releases)

    def _by_rows(self, step: RowStep, takes_turns: bool) -> None:
        outer, self.known = self.known, set(self.known)
        self.line(*["named_wait(1 + group, 256);"] * takes_turns)
        for result, _ in step.products:
            self.known.add(result)
            self.declare(result, self.forms.usual(result))
        products = [(result, dot, *self._operands(dot)) for result, dot in step.products]
        flights = [self._issue(products, block) for block in range(self.layout.row_blocks)]
        flights[-1].releases += step.rings
        self.line(*[self.pass_turn] * takes_turns)
        for statement in step.shared:
            self._statement(statement, [])
        for block, flight in enumerate(flights):
            self._wait([flight])
            later, self.flights, self.piece = self.flights, [], {self.layout.row: (str(block), 2)}
            with self.braces(""):
                self._body(step.own, takes_turns=False)
            self.flights, self.piece = later, {}
        self.known = outer

    def _takes_turns(self, loop: Loop) -> bool:
        return self.turns and any(map(product_of, loop.body)) and not any(isinstance(s, Loop) for s in loop.body)

    def _stream(self, loop: Loop, staggers: bool) -> None:
        """If it `staggers`, one warpgroup keeps some steps ahead, so that its arithmetic meets the other's products."""
        first, test, step = self.loop_parts(loop)
        at, start, tile = self.name(loop.axis), self.text(loop.start), self.kernel.tiles[loop.axis]
        lead = f"{start} + {(max(self.kernel.knobs['stages'] // self.layout.groups, 1) - 1) * tile}"
        if self.layout.relays:  # the other starts once the last step is under way
            lead = f"({self.text(loop.stop)} - 1) / {tile} * {tile}"
        rings = [self.layout.rings[s.var] for s in loop.body if isinstance(s, Assign) and s.var in self.layout.rings]
        outer, self.known = self.known, set(self.known)
        self.line(f"{first};", *["named_wait(1 + group, 256);"] * staggers)
        with self.braces(f'_Pragma("unroll 1") for (; {test}; {step})'):
            sums = [(s.var, dot) for s in loop.body if isinstance(s, Assign) and (dot := product_of(s))]
            self._issue([(result, dot, *self._operands(dot)) for result, dot in sums])
            self.line(*[f"if ({at} == {lead}) {self.pass_turn}"] * staggers, "products_wait<1>();")
            with self.braces(f"if ({at} != {start})"):
                self._release(rings)
        self.line(*[f"if ({at} <= {lead}) {self.pass_turn}"] * staggers)
        self._wait(self.flights)
        with self.braces(f"if ({at} != {start})"):
            self._release(rings)
        self.known = outer

    def _overlapped(self, loops: list[Loop], releases: list[Ring]) -> None:
        late: list[_Late] = []
        fresh = self.words.names.fresh
        for statement in self._late_sums(loops[0]):
            left, right = statement.value.args[:2]
            twin = next((entry for entry in late if entry.statement.value.args[0] is left), None)
            same_tile = next((entry for entry in late if entry.statement.value.args[1] is right), None)
            kept = any(right in read_by(s) and not accumulates(s) for s in loops[0].body)
            entry = _Late(
                statement,
                twin.pairs if twin else fresh("weights"),
                same_tile.tile if same_tile else fresh("late_tile"),
                kept,
            )
            if not twin:
                self._declare_pairs(entry.pairs, left)
            self.line(*[f"u32 {entry.tile};"] * (same_tile is None))
            late.append(entry)
        self.line("bool behind = false;")
        for loop in loops:
            first, test, step = self.loop_parts(loop)
            with self.braces(""):
                self.line(f"{first};")
                with self.braces(f"if (!behind && {test})"):
                    self._body(loop.body, self._takes_turns(loop), late)
                    self.line(f"behind = true, {step};")
                with self.braces(f'_Pragma("unroll 1") for (; {test}; {step})'):
                    self._body(loop.body, self._takes_turns(loop), late, behind=True)
        self._release(releases)
        with self.braces("if (behind)"):
            self._issue_late(late)
            self._wait(self.flights)

    def _issue_late(self, late: Sequence[_Late]) -> None:
        tiles = {entry.tile: (self.layout.rings[entry.statement.value.args[1]], entry.kept) for entry in late}
        self.line(*(f"{tile} = {ring.name}.take();" for tile, (ring, kept) in tiles.items() if not kept))
        sums = [(e.statement.var, dot, e.pairs, e.tile) for e in late if (dot := product_of(e.statement))]
        self._issue(sums).releases += [ring for ring, _ in tiles.values()]

    def _postpone(self, statement: Assign, late: _Late) -> None:
        """Once the sum has caught up with the step before, repair it and set this step's operands aside."""
        left, right, onto = statement.value.args
        if self.kernel.knobs["overlap"] > 1 and self.flights and isinstance(left, Var):
            self.line(f"pin({self._array(left)}); keep_order(blocks);")
        self._await(statement)
        self._pack(late.pairs, left)
        self._prepare(statement.var, onto)
        if late.kept:
            self.line(f"{late.tile} = {self._taken(right)};")
