"""Tiles that are loaded as vectors and stay packed in words, and cheap ways to take values out of the words."""

from collections import Counter
from dataclasses import dataclass, replace

import torch

from nautilus.codegen.cuda.forms import Form, Forms, Place, Slot, grouped
from nautilus.codegen.cuda.runs import WORD, Run, run_along
from nautilus.codegen.cuda.scalars import NARROW, Vocabulary, Writer, stored_as
from nautilus.ir.build import TRUE
from nautilus.ir.expr import Axis, Const, Expr, Fetch, Map, Tensor, is_map
from nautilus.ir.printer import short_type
from nautilus.ir.tile import Assign, Var, statements

LANES = 32
_FRACTION_BITS = {torch.bfloat16: 7, torch.float16: 10}


@dataclass(frozen=True)
class _Field:
    """`width` bits from bit `shift` of a loaded byte, less `bias`. A signed byte has its top bit `flipped` first."""

    byte: Var
    shift: int = 0
    width: int = 8
    bias: int = 0
    flipped: bool = False


class LoadWriter(Writer):
    def __init__(self, words: Vocabulary, forms: Forms) -> None:
        super().__init__(words)
        self.forms = forms
        self.runs: dict[tuple[Var, Form], Run] = {}
        self.tables: dict[Tensor, str] = {}
        assigned = [s for s in statements(self.kernel.body) if isinstance(s, Assign)]
        times = Counter(s.var for s in assigned)
        self.meanings: dict[Expr, Expr] = {s.var: s.value for s in assigned if times[s.var] == 1}

    def counter(self, axis: Axis) -> str:
        return self.words.named(("counter", axis), f"{axis.name}r")

    def place(self, form: Form) -> dict[Axis, Slot]:
        return {axis: Slot(on_lines, self.counter(axis)) for axis, on_lines in form}

    def counts(self, form: Form, run: Run | None = None) -> dict[Axis, int]:
        """A thread's registers along each axis, or along that of `run` its runs."""
        spreads = self.words.spreads
        return {a: spreads[a, side].registers // (run.length if run and run.axis is a else 1) for a, side in form}

    def each(self, form: Form, run: Run | None = None) -> str:
        return "".join(f"EACH({self.counter(axis)}, {count}) " for axis, count in self.counts(form, run).items())

    def shape(self, form: Form, run: Run | None = None) -> str:
        return "".join(f"[{count}]" for count in self.counts(form, run).values())

    def best_run(self, tensor: Tensor, offset: Expr, mask: Expr, form: Form) -> Run | None:
        found = (run_along(a, self.words.spreads[a, side].run, tensor, offset, mask, self.ranges) for a, side in form)
        return max(filter(None, found), key=lambda run: run.length, default=None)

    def in_run(self, form: Form, run: Run, element: str = "") -> Place:
        """An element of each run, the first unless another is named."""
        place = self.place(form)
        side, counter = place[run.axis]
        return {**place, run.axis: Slot(side, f"{counter} * {run.length}" + f" + {element}" * bool(element))}

    def address(self, tensor: Tensor, offset: Expr, form: Form, run: Run) -> str:
        self.words.aligned.add(tensor)
        first = self.text(offset, self.in_run(form, run))
        return f"{self.words.parameter(tensor)} + {first}" + f" - {run.phase}" * bool(run.phase)

    def load(self, var: Var, fetch: Fetch, form: Form, streamed: bool = False) -> bool:
        """Declare and load `var` by runs, if it has any."""
        run = self.best_run(fetch.tensor, fetch.offset, fetch.mask, form)
        if run is None or var not in self.meanings:
            return False
        self.runs[var, form] = run
        name, first = self.name(var, form), self.in_run(form, run)
        target = name + "".join(f"[{self.counter(axis)}]" for axis, _ in form)
        if run.stride == 0:
            self.line(f"{self.held_as(var)} {name}{self.shape(form, run)};")
            self.line(f"{self.each(form, run)}{target} = {self.fetch(fetch, first)};")
            return True
        words = run.length * run.stride * fetch.dtype.itemsize // WORD
        address, wanted = self.address(fetch.tensor, fetch.offset, form, run), self.text(fetch.mask, first)
        flags = f"{run.unit}, {str(streamed and run.stride == 1).lower()}"
        self.line(f"u32 {name}{self.shape(form, run)}[{words}];")
        self.line(f"{self.each(form, run)}load_words<{flags}>({target}, {address}, {wanted});")
        return True

    def hold_packed(self, var: Var, value: Expr, form: Form) -> None:
        """Declare and compute a 16-bit tile in half of the registers."""
        axis = next(axis for axis, on_lines in form if not on_lines)
        run = Run(axis, 2, 1)
        name, word = self.name(var, form), self.pair(value, *(self.in_run(form, run, end) for end in "01"))
        self.line(f"u32 {name}{self.shape(form, run)}[1];")
        self.line(f"{self.each(form, run)}{name}{''.join(f'[{self.counter(a)}]' for a, _ in form)}[0] = {word};")
        self.runs[var, form] = run
        self.exact.add(var)

    def _packed_at(self, var: Expr, place: Place) -> tuple[str, str] | None:
        """The words of the run that holds an element, and the element's number in them."""
        run = self.runs.get((var, self.form(var, place))) if isinstance(var, Var) else None
        if run is None or not isinstance(var, Var):
            return None
        side, register = place[run.axis]
        words = super().variable(var, {**place, run.axis: Slot(side, f"{grouped(register)} / {run.length}")})
        number = f"{grouped(register)} % {run.length}" + f" * {run.stride} + {run.phase}" * (run.stride > 1)
        return words, number if run.stride else ""

    def variable(self, var: Var, place: Place) -> str:
        packed = self._packed_at(var, place)
        if packed is None or not packed[1]:
            return packed[0] if packed else super().variable(var, place)
        kind = f"{short_type(var.dtype)}_element" if var.dtype in NARROW else f"element<{stored_as(var.dtype)}>"
        return f"{kind}({', '.join(packed)})"

    def fetch(self, node: Fetch, place: Place) -> str:
        """A table that fits in a warp is held one entry to a lane, and read by shuffles."""
        size = node.tensor.span
        looked_up = isinstance(size, int) and 1 < size <= LANES and is_map(node.offset, "cast")
        if not looked_up or node.dtype not in (*NARROW, torch.float32) or not self.kernel.span(node):
            return super().fetch(node, place)
        table = self.tables.setdefault(
            node.tensor, self.words.named(("table", node.tensor), f"{node.tensor.name}_lanes")
        )
        index = self.text(node.offset, place)
        field = self._field(node.offset, place)
        if field and 1 << field.width == size and not field.bias:  # the entries repeat, so higher bits do no harm
            words, number = self._byte(field, place)
            index = f"bits_from({words}, {number}, {field.shift})"
        found = f"__shfl_sync(~0u, {table}, {index})"
        return found if node.mask is TRUE else f"select({self.text(node.mask, place)}, {found}, 0.f)"

    def declared_tables(self) -> list[str]:
        entries = (
            (t, name, f"{self.words.parameter(t)}[threadIdx.x % {LANES} % {t.span}]") for t, name in self.tables.items()
        )
        return [f"const float {name} = {self.widened(entry, tensor.dtype)};" for tensor, name, entry in entries]

    def _field(self, node: Expr, place: Place) -> _Field | None:
        """What a value is, if it comes from a loaded byte by shifts, masks, exact casts and whole offsets."""
        if node.dtype in (torch.uint8, torch.int8) and (packed := self._packed_at(node, place)) and packed[1]:
            assert isinstance(node, Var)
            return _Field(node) if node.dtype == torch.uint8 else _Field(node, bias=128, flipped=True)
        node = self.meanings.get(node, node)
        if not isinstance(node, Map) or (field := self._field(node.args[0], place)) is None:
            return None
        if node.op == "cast":
            wide_enough = node.dtype.itemsize > 1 and node.dtype not in (torch.bool, *NARROW)
            return field if wide_enough else None
        number = node.args[-1].value if isinstance(node.args[-1], Const) else None
        if not isinstance(number, int | float) or not abs(number) < 256 or number != int(number):
            return None
        if node.op in ("add", "sub") and node.dtype.itemsize > 1:
            return replace(field, bias=field.bias + int(number if node.op == "sub" else -number))
        if field.bias or not isinstance(number, int) or number < 0:
            return None
        if node.op == "shr" and number < field.width:
            return replace(field, shift=field.shift + number, width=field.width - number)
        is_low_mask = node.op == "and" and number > 0 and number & (number + 1) == 0
        return replace(field, width=min(field.width, number.bit_length())) if is_low_mask else None

    def _byte(self, field: _Field, place: Place) -> tuple[str, str]:
        packed = self._packed_at(field.byte, place)
        assert packed
        return packed

    def map(self, node: Map, place: Place) -> str:
        """Integer conversions are slow, so a small field is put straight into a float's fraction."""
        if node.dtype == torch.float32 and (field := self._field(node, place)):
            words, number = self._byte(field, place)
            return f"field_value<{field.shift}, {field.width}, {field.bias}, {int(field.flipped)}>({words}, {number})"
        return super().map(node, place)

    def pair(self, value: Expr, low: Place, high: Place) -> str:
        """Two elements of a 16-bit tile, rounded, in one word."""
        kind, ends = short_type(value.dtype), [self._packed_at(value, place) for place in (low, high)]
        if ends[0] and ends[1] and ends[0][1]:
            return f"halves({', '.join((*ends[0], *ends[1]))})"
        meaning = self.meanings.get(value, value)
        field = self._field(meaning.args[0], low) if is_map(meaning, "cast") else None
        if field and not field.flipped and field.width <= _FRACTION_BITS[value.dtype] and 0 <= field.bias < 128:
            both = ", ".join((*self._byte(field, low), *self._byte(field, high)))
            return f"field_pair_{kind}<{field.shift}, {field.width}, {field.bias}>({both})"
        return f"pack_{kind}({self.text(value, low)}, {self.text(value, high)})"
