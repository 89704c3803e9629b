"""The consumers: when each product is issued and awaited, and when each staged tile is taken and released.

A product runs while later statements do, until one needs its result. Two kinds of loop overlap their steps as well. One
that only accumulates loaded tiles keeps a step in flight. With the knob `overlap`, a sum that nothing else in its loop
reads is issued one step late, behind the next step's first products, and so runs during that step's arithmetic.
The assembler waits for it as early as it likes, unless `overlap` is 2.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from nautilus.codegen.cuda.arrange import accumulates, product_of, read_by
from nautilus.codegen.cuda.edges import within_edges
from nautilus.codegen.cuda.epilogue import Epilogue
from nautilus.codegen.cuda.exponents import with_offsets
from nautilus.codegen.cuda.forms import Form, Forms, Place
from nautilus.codegen.cuda.layout import Layout, Ring
from nautilus.codegen.cuda.products import ProductWriter
from nautilus.codegen.cuda.row_steps import RowStep, by_rows
from nautilus.codegen.cuda.runs import Run
from nautilus.codegen.cuda.scalars import NARROW, Vocabulary
from nautilus.codegen.cuda.staging import load_floats, store_by_copy
from nautilus.ir.expr import Axis, Map, is_map
from nautilus.ir.tile import Assign, Check, Dot, Enter, Loop, Statement, Store, Var, statements


@dataclass(frozen=True)
class _Late:
    """A sum that is one step behind. `tile` holds its right operand, `kept` if the step before also used it."""

    statement: Assign
    pairs: str
    tile: str
    kept: bool


class Consumer(ProductWriter):
    def __init__(self, words: Vocabulary, forms: Forms, layout: Layout) -> None:
        super().__init__(words, forms, layout)
        self.waiting = self._waiting_out_a_loop()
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
            if statement.var in self.layout.also_read:
                load_floats(self, statement.var, self._taken(statement.var), self.layout)
            return  # any other is taken where it is first used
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
