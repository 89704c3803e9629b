"""A thread's work on tiles in its registers: maps, reductions by shuffles, checks and stores."""

import torch

from nautilus.codegen.cuda.arrange import Lanes, Registers
from nautilus.codegen.cuda.forms import Form, Slot, grouped, reduced_tile
from nautilus.codegen.cuda.loads import LANES, LoadWriter
from nautilus.codegen.cuda.runs import WORD
from nautilus.codegen.cuda.scalars import NARROW, stored_as
from nautilus.codegen.cuda.scans import scan
from nautilus.codegen.cuda.sorting import best
from nautilus.errors import Unsupported
from nautilus.ir.build import TRUE, conjuncts
from nautilus.ir.expr import Axis, Expr, Fetch, is_const, is_map
from nautilus.ir.ops import identity
from nautilus.ir.printer import short_type
from nautilus.ir.tile import Best, Check, Collapse, Running, Store, Var

_CHAINS = 2  # a row is reduced in this many independent chains, to hide the latency of each step


def joiner(op: str) -> str:
    return f"{op.capitalize()}{{}}"


class RegisterWriter(LoadWriter):
    threads = LANES  # that hold one tile between them

    def declare(self, var: Var, form: Form) -> None:
        self.line(f"{self.held_as(var)} {self.name(var, form)}{self.shape(form)};")

    def assign(self, var: Var, value: Expr, is_new: bool = False, streamed: bool = False) -> None:
        for form in self.forms.needed[var]:
            if is_new and isinstance(value, Fetch) and self.load(var, value, form, streamed):
                continue
            place = self.place(form)
            if isinstance(value, Collapse | Lanes):
                self._reduce(var, value, form, is_new)
            elif isinstance(value, Running):
                scan(self, var, value, form)
            elif isinstance(value, Best):
                best(self, var, value, form, is_new)
            elif is_new and not form:
                self.line(f"{self.held_as(var)} {self.name(var)} = {self.text(value)};")
            else:
                if is_new:
                    self.declare(var, form)
                self.line(f"{self.each(form)}{self.text(var, place)} = {self.text(value, place)};")

    def _reduce(self, var: Var, node: Collapse | Lanes, wanted: Form, is_new: bool) -> None:
        if node.dtype.itemsize < 4:
            raise Unsupported("it reduces only in 32 bits or more")
        inner = self.forms.usual(reduced_tile(node), wanted)
        form, place = self.forms.within(inner, node), self.place(inner)
        if form != wanted and (isinstance(node, Registers) or dict(wanted) != {form[0][0]: False}):
            raise Unsupported("a reduced tile would have to be transposed")
        threads = 0 if isinstance(node, Registers) else self.spread(node.axis, place).threads
        if threads >= LANES:
            raise Unsupported("a reduction runs along the rows of a product")
        if is_new:
            self.declare(var, wanted)
        result = var if form == wanted else Var(f"{var.name}_on_lines", var.dtype, var.axes)
        if result is not var:
            self.line(f"{self.held_as(var)} {self.name(result, form)}{self.shape(form)};")
        with self.braces(self.each(form).rstrip()):
            own = self.text(node.args[0], place) if isinstance(node, Lanes) else self._own_total(var, node, inner)
            total = f"across_lanes<{threads}>({joiner(node.op)}, {own})" if threads else own
            self.line(f"{self.text(result, place)} = {total};")
        if result is not var:
            self._off_lines(var, result, wanted)

    def _own_total(self, var: Var, node: Collapse, form: Form) -> str:
        (body,), kind, place = node.args, self.held_as(var), self.place(form)
        step, count = self.counter(node.axis), self.counts(form)[node.axis]
        if conditions := self._first_where(node):
            hit, wanted = (
                " & ".join(self.text(c, place) for c in conditions if (node.axis in c.free) == along) or "true"
                for along in (True, False)
            )
            spread, skips = self.spread(node.axis, place), f"if (__any_sync(~0u, {wanted})) " * (wanted != "true")
            first = self.text(node.axis, {node.axis: Slot(place[node.axis].on_lines, "0")})
            search = f"const int {step} = {count - 1} - n; at = {hit} ? {spread.offset(step)} : at;"
            self.line("int at = -1;", f"{skips}EACH(n, {count}) {{ {search} }}")
            return f"at < 0 | !({wanted}) ? {identity('min', node.dtype)} : {first} + at"
        chains, element = min(_CHAINS, count), f"{kind}({self.text(body, place)})"
        chain = f"chain[{step} % {chains}]"
        joined = f"{joiner(node.op)}({chain}, {element})"
        if node.op == "sum" and is_map(body, "mul") and kind == "float":
            joined = f"fmaf({', '.join(self.text(arg, place) for arg in body.args)}, {chain})"
        self.line(
            f"{kind} chain[{chains}];", f"EACH({step}, {count}) {chain} = {step} < {chains} ? {element} : {joined};"
        )
        return f"{joiner(node.op)}(chain[0], chain[1])" if chains > 1 else "chain[0]"

    def _first_where(self, node: Collapse) -> list[Expr]:
        """The conditions, if the reduction finds the least index at which they hold. That takes one select each."""
        body, conditions = self.meanings.get(node.args[0], node.args[0]), []
        while is_map(body, "where") and is_const(body.args[2], identity("min", node.dtype)):
            conditions += conjuncts(body.args[0])
            body = self.meanings.get(body.args[1], body.args[1])
        is_index = is_map(body, "cast") and body.args[0] is node.axis
        return conditions if node.op == "min" and node.dtype == torch.int32 and is_index else []

    def off_lines(self, axis: Axis, register: str, pair: int) -> Slot:
        """Lanes on lines 2q and 2q + 1 have, in `register`, what lane q across them has in a pair of registers."""
        low = self.words.spreads[axis, True].run
        first = f"({register}) / {low} * {2 * low} + ({register}) % {low}" if low > 1 else f"2 * {grouped(register)}"
        return Slot(False, first + f" + {low}" * pair)

    def _off_lines(self, var: Var, source: Var, form: Form) -> None:
        ((axis, _),) = form
        for pair in (0, 1):
            moved = f"__shfl_sync(~0u, {self.text(source, {axis: Slot(True, 'n')})}, lane % 4 * 8 + {4 * pair})"
            target = self.text(var, {axis: self.off_lines(axis, "n", pair)})
            self.line(f"EACH(n, {self.words.spreads[axis, True].registers}) {target} = {moved};")

    def check(self, check: Check) -> None:
        form = self.forms.usual(check.condition)
        failure = '__assertfail("index out of range", __FILE__, __LINE__, "", 1);'
        self.line(f"{self.each(form)}if (!{self.text(check.condition, self.place(form))}) {failure}")

    def store(self, store: Store) -> None:
        tensor, form = store.tensor, self.forms.usual(store.offset)
        idle = self.threads - 1 & ~sum(self.words.spreads[pair].threads for pair in form)
        if tensor in self.survey.fetched:
            if idle >= LANES:
                raise Unsupported("another thread may still read what an update in place would write")
            self.line("__syncwarp();")
        run = self.best_run(tensor, store.offset, store.mask, form)
        run = run if run and run.stride == 1 else None
        place = self.in_run(form, run) if run else self.place(form)
        # Of the threads that hold the same element, the first writes it.
        conditions = [f"!(threadIdx.x & {idle})"] * bool(idle) + [self.text(store.mask, place)] * (
            store.mask is not TRUE
        )
        head = self.each(form, run) + f"if ({' && '.join(conditions)}) " * bool(conditions)
        if run is None:
            value = self.text(store.value, place)
            value = f"pack_{short_type(tensor.dtype)}({value}, 0.f)" if tensor.dtype in NARROW else value
            self.line(f"{head}{self.words.parameter(tensor)}[{self.text(store.offset, place)}] = {value};")
            return
        each = WORD // tensor.dtype.itemsize
        places = [self.in_run(form, run, f"{each} * n + {k}" if each > 1 else "n") for k in range(each)]
        if tensor.dtype in NARROW:
            word = self.pair(store.value, *places)
        else:
            word = f"word_of({', '.join(f'{stored_as(tensor.dtype)}({self.text(store.value, at)})' for at in places)})"
        with self.braces(head.rstrip()):
            self.line(f"u32 words[{run.length // each}];", f"EACH(n, {run.length // each}) words[n] = {word};")
            self.line(f"store_words<{run.unit}>({self.address(tensor, store.offset, form, run)}, words);")
