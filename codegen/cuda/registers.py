"""A thread's work on tiles in its registers: maps, reductions by shuffles, checks and stores."""

from nautilus.codegen.cuda.arrange import Lanes, Registers
from nautilus.codegen.cuda.forms import Form, Slot
from nautilus.codegen.cuda.loads import LANES, LoadWriter
from nautilus.codegen.cuda.runs import WORD
from nautilus.codegen.cuda.scalars import NARROW, stored_as
from nautilus.errors import Unsupported
from nautilus.ir.build import TRUE
from nautilus.ir.expr import Axis, Expr, Fetch, is_map
from nautilus.ir.printer import short_type
from nautilus.ir.tile import Check, Collapse, Store, Var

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
            if is_new and not form and not isinstance(value, Collapse):
                self.line(f"{self.held_as(var)} {self.name(var)} = {self.text(value)};")
                continue
            if is_new:
                self.declare(var, form)
            place = self.place(form)
            if isinstance(value, Collapse):
                self._collapse(var, value, form)
            elif isinstance(value, Lanes):
                inner = self.forms.usual(value.span, form)
                joined = self._joined(value.op, value.axis, inner, self.text(value.args[0], place))
                self.line(f"{self.each(form)}{self.text(var, place)} = {joined};")
            else:
                self.line(f"{self.each(form)}{self.text(var, place)} = {self.text(value, place)};")

    def _joined(self, op: str, axis: Axis, form: Form, own: str) -> str:
        threads = self.words.spreads[axis, dict(form)[axis]].threads
        if threads >= LANES:
            raise Unsupported("a reduction runs along the rows of a product")
        return f"across_lanes<{threads}>({joiner(op)}, {own})" if threads else own

    def _collapse(self, var: Var, node: Collapse, wanted: Form) -> None:
        if node.dtype.itemsize < 4:
            raise Unsupported("it reduces only in 32 bits or more")
        (body,), kind = node.args, self.held_as(var)
        inner = self.forms.usual(body, wanted)
        form, place = self.forms.within(inner, node), self.place(inner)
        if form != wanted and (isinstance(node, Registers) or dict(wanted) != {form[0][0]: False}):
            raise Unsupported("a reduced tile would have to be transposed")
        result = var if form == wanted else Var(f"{var.name}_on_lines", var.dtype, var.axes)
        if result is not var:
            self.declare(result, form)
        step, count = self.counter(node.axis), self.counts(inner)[node.axis]
        chains, element = min(_CHAINS, count), f"{kind}({self.text(body, place)})"
        chain = f"chain[{step} % {chains}]"
        joined = f"{joiner(node.op)}({chain}, {element})"
        if node.op == "sum" and is_map(body, "mul") and kind == "float":
            joined = f"fmaf({', '.join(self.text(arg, place) for arg in body.args)}, {chain})"
        own = f"{joiner(node.op)}(chain[0], chain[1])" if chains > 1 else "chain[0]"
        with self.braces(self.each(form).rstrip()):
            self.line(
                f"{kind} chain[{chains}];", f"EACH({step}, {count}) {chain} = {step} < {chains} ? {element} : {joined};"
            )
            total = own if isinstance(node, Registers) else self._joined(node.op, node.axis, inner, own)
            self.line(f"{self.text(result, place)} = {total};")
        if result is not var:
            self._off_lines(var, result, wanted)

    def tile_and_pair(self, axis: Axis, register: str) -> tuple[str, str]:
        """For a register across lines: which of the axis's registers on lines has its element, and which of a pair."""
        low = self.words.spreads[axis, True].run
        return f"{register} / {2 * low} * {low} + {register} % {low}", f"{register} / {low} % 2"

    def _off_lines(self, var: Var, source: Var, form: Form) -> None:
        ((axis, _),) = form
        tile, pair = self.tile_and_pair(axis, self.counter(axis))
        moved = f"__shfl_sync(~0u, {self.text(source, {axis: Slot(True, tile)})}, lane % 4 * 8 + {pair} * 4)"
        self.line(f"{self.each(form)}{self.text(var, self.place(form))} = {moved};")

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
