"""One element of an expression in C++. A 16-bit float is held as a float, and is rounded where it is used."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from nautilus.codegen.cuda.arrange import SkippingLoop
from nautilus.codegen.cuda.forms import Form, Place, Slot, Spread
from nautilus.codegen.interface import Descriptor, Parameter
from nautilus.codegen.ranges import Ranges
from nautilus.codegen.survey import Survey
from nautilus.codegen.text import Names
from nautilus.errors import Unsupported
from nautilus.ir.affine import linear
from nautilus.ir.build import TRUE
from nautilus.ir.expr import Axis, Const, Expr, Fetch, Map, Tensor, is_map
from nautilus.ir.ops import OPERATORS, STANDARD_FUNCTIONS
from nautilus.ir.printer import short_type
from nautilus.ir.tile import BLOCK, Assign, Enter, First, Inside, Loop, Var, statements

NARROW = (torch.bfloat16, torch.float16)
NOWHERE: Place = {}
_STORED_AS = {
    torch.float32: "float", torch.bfloat16: "u16", torch.float16: "u16", torch.bool: "bool", torch.int64: "i64",
    torch.int32: "int", torch.int16: "short", torch.int8: "i8", torch.uint8: "u8",
}  # fmt: skip
_REAL_FUNCTIONS = {
    "max": "maximum", "min": "minimum", "div": "divide", "exp2": "power_of_two", "sigmoid": "sigmoid", "abs": "fabsf",
    "round": "rintf", "expm1": "exp_minus_one",
    **{op: f"{op}f" for op in ["fma", "exp", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "floor", "ceil", "trunc"]},
    **{op: f"{op}f" for op in STANDARD_FUNCTIONS},
}  # fmt: skip
_LOGIC = {"and": "&", "or": "|", "xor": "!=", "eq": "==", "ne": "!="}
_EXACT_IN_FLOAT = 2**23
_OWN_NAMES = (
    "m n k s x at to bar base blocks block turn group warp lane chain pairs stores staging changes behind words far "
    "kept batch worst keys exchange gather_best own_above"
)


@cache
def header(name: str) -> str:
    return Path(__file__).with_name(f"{name}.cuh").read_text(encoding="utf-8")


def stored_as(dtype: torch.dtype) -> str:
    if dtype not in _STORED_AS:
        raise Unsupported(f"it does not handle {dtype}")
    return _STORED_AS[dtype]


class Vocabulary:
    """What the writers of one kernel share: its parameters and variables, named as they are first needed."""

    def __init__(self, ranges: Ranges, spreads: Mapping[tuple[Axis, bool], Spread]) -> None:
        if not ranges.narrow(BLOCK + 2**20):
            raise Unsupported("the grid has too many blocks")
        self.ranges, self.survey, self.spreads = ranges, Survey(ranges.kernel), spreads
        # A name with a suffix of ours cannot be a word of C++, so only the headers' words need to be kept clear.
        words = re.findall(r"\w+", re.sub("//.*", "", header("hardware") + header("tiles")))
        self.names = Names([*_OWN_NAMES.split(), *words, "operand", "index"])
        self.parameters: dict[Parameter, str] = {}
        self.aligned: set[Tensor] = set()
        self.firsts: dict[tuple[Axis, Spread], str] = {}  # each thread's first index along an axis
        self._named: dict[object, str] = {(BLOCK, ()): "block"}

    def named(self, key: object, wish: str) -> str:
        if key not in self._named:
            self._named[key] = self.names.fresh(wish)
        return self._named[key]

    def parameter(self, value: Parameter) -> str:
        tensor = value.tensor if isinstance(value, Descriptor) else value
        wish = f"{tensor.name}_{'data' if tensor is value else 'map'}" if isinstance(tensor, Tensor) else "size"
        return self.parameters.setdefault(value, self.named(value, wish))

    def first(self, axis: Axis, spread: Spread) -> str:
        if not spread.threads:
            return "0"
        return self.firsts.setdefault((axis, spread), self.named((axis, spread), f"my_{axis.name}"))

    def declared_firsts(self) -> list[str]:
        return [f"const int {name} = {spread.own()};" for (_, spread), name in self.firsts.items()]


class Writer:
    """Lines of C++ for one role of the kernel."""

    def __init__(self, words: Vocabulary) -> None:
        self.words, self.ranges, self.survey, self.kernel = words, words.ranges, words.survey, words.ranges.kernel
        self.lines: list[str] = []
        self.depth = 0
        assigned = [s for s in statements(self.kernel.body) if isinstance(s, Assign)]
        self.exact = {s.var for s in assigned if isinstance(s.value, Fetch)}
        # The hardware's tanh is good to 11 bits, which a result of 8 or 11 bits made from such products cannot show.
        self.coarse = bool(self.survey.dots) and all(tensor.dtype == torch.bfloat16 for tensor in self.survey.stored)

    def line(self, *texts: str) -> None:
        self.lines += ["  " * self.depth + text for text in texts]

    @contextmanager
    def braces(self, head: str, end: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}" + end)

    def name(self, node: Axis | Var, form: Form = ()) -> str:
        """An axis is named by the start of its tile. A variable has an array for each of its forms."""
        return self.words.named((node, form), f"{node.name}_at" if isinstance(node, Axis) else node.name)

    def spread(self, axis: Axis, place: Place) -> Spread:
        return self.words.spreads[axis, place[axis].on_lines]

    def form(self, node: Expr, place: Place) -> Form:
        return tuple((axis, place[axis].on_lines) for axis in self.kernel.span(node))

    def held_as(self, node: Expr) -> str:
        if node.dtype == torch.int64 and self.ranges.narrow(node):
            return "int"
        return "float" if node.dtype in NARROW else stored_as(node.dtype)

    def enter(self, statement: Enter) -> None:
        self.line(f"const {self.held_as(statement.axis)} {self.name(statement.axis)} = {self.text(statement.start)};")

    def loop_parts(self, loop: Loop) -> tuple[str, str, str]:
        """The declaration, the test and the step."""
        if not self.ranges.narrow(loop.axis, loop.start):
            raise Unsupported("a loop runs past 2^31")
        at, tile = self.name(loop.axis), self.kernel.tiles[loop.axis]
        start, test, step = self.text(loop.start), f"{at} < {self.text(loop.stop)}", f"{at} += {tile}"
        if not isinstance(loop, SkippingLoop):
            return f"int {at} = {start}", test, step
        onward = self.words.names.fresh(f"{loop.axis.name}_wanted")
        with self.braces(f"const auto {onward} = [&](int {at})", end=";"):
            self.line(f"while ({test} && !{self.text(loop.wanted)}) {step};", f"return {at};")
        return f"int {at} = {onward}({start})", test, f"{at} = {onward}({at} + {tile})"

    def loop_head(self, loop: Loop) -> str:
        return f'_Pragma("unroll 1") for ({"; ".join(self.loop_parts(loop))})'

    def start_of(self, expr: Expr) -> str:
        """A scalar, or the first index of a tiled axis."""
        return self.name(expr) if isinstance(expr, Axis) else self.text(expr)

    def text(self, node: Expr, place: Place = NOWHERE) -> str:
        """The element in one of this thread's registers."""
        match node:
            case Const():
                return self._constant(node)
            case Axis() if self.kernel.tiles[node] > 1:
                spread = self.spread(node, place)
                terms = self.name(node), self.words.first(node, spread), spread.offset(place[node].register)
                return f"({' + '.join(term for term in terms if term != '0')})"
            case Axis():
                return self.name(node)
            case First():
                return self.name(node.axis)
            case Var():
                return self.variable(node, place)
            case Inside():
                return f"({self.text(node.axis, place)} < {self.text(Const(node.axis.size, torch.int64))})"
            case Fetch():
                return self.fetch(node, place)
            case Map():
                return self.map(node, place)
        raise Unsupported(f"the producer cannot compute {node}")

    def variable(self, var: Var, place: Place) -> str:
        form = self.form(var, place)
        return self.name(var, form) + "".join(f"[{place[axis].register}]" for axis, _ in form)

    def _constant(self, node: Const) -> str:
        if node.dtype.is_floating_point:
            stored_as(node.dtype)
            value = torch.tensor(node.value, dtype=torch.float64, device="cpu").to(node.dtype).item()
            if math.isfinite(value):
                return f"{value!r}f" if math.copysign(1, value) > 0 else f"({value!r}f)"
            return "(INF - INF)" if math.isnan(value) else "INF" if value > 0 else "(-INF)"
        if node.dtype == torch.bool:
            return str(node.value).lower()
        if not isinstance(node.value, int):
            return f"{self.held_as(node)}({self.words.parameter(node.value)})"
        if abs(node.value) >= 2**31:
            return f"{self.held_as(node)}({node.value % 2**64}ull)"
        return str(node.value) if node.value >= 0 else f"({node.value})"

    def widened(self, bits: str, dtype: torch.dtype) -> str:
        return f"from_{short_type(dtype)}({bits})" if dtype in NARROW else bits

    def fetch(self, node: Fetch, place: Place) -> str:
        stored_as(node.dtype if not node.tensor.on_host or node.dtype != torch.float64 else torch.float32)
        loaded = self.words.parameter(node.tensor)
        if not node.tensor.on_host:
            loaded = self.widened(f"{loaded}[{self.text(node.offset, place)}]", node.dtype)
        return loaded if node.mask is TRUE else f"({self.text(node.mask, place)} ? {loaded} : 0)"

    def map(self, node: Map, place: Place) -> str:
        source = node.args[-1].dtype
        if node.op == "cast":
            return self._cast(node, place)
        args = [self.text(arg, place) for arg in node.args]
        if node.op == "bitcast":
            return self._bitcast(args[0], source, node.dtype)
        if node.op == "where":
            return f"select<{self.held_as(node)}>({', '.join(args)})"
        if source == torch.bool:
            if node.op == "not" or node.op in _LOGIC:
                return f"!{args[0]}" if node.op == "not" else f"({args[0]} {_LOGIC[node.op]} {args[1]})"
            raise Unsupported(f"it does not handle {node.op} on {source}")
        return self._real(node, args) if source.is_floating_point else self._integer(node, args)

    def _bitcast(self, text: str, source: torch.dtype, target: torch.dtype) -> str:
        if source.is_floating_point:
            stored_as(source)
            text = f"pack_{short_type(source)}({text}, 0.f)" if source in NARROW else f"word_of({text})"
        if target == torch.float32:
            return f"__uint_as_float({text})"
        return self.widened(f"{stored_as(target)}({text})", target)

    def _real(self, node: Map, args: list[str]) -> str:
        stored_as(node.args[0].dtype)
        if node.op == "neg":
            return f"(-{args[0]})"
        if node in self.survey.rounded_quotients or node.op in ("add", "sub", "mul", "eq", "ne", "lt", "le"):
            return f"({args[0]} {OPERATORS[node.op].infix} {args[1]})"
        if node.op not in _REAL_FUNCTIONS:
            raise Unsupported(f"it does not handle {node.op} on floats")
        coarse = self.coarse and node.op in ("tanh", "erf")
        return f"{f'coarse_{node.op}' if coarse else _REAL_FUNCTIONS[node.op]}({', '.join(args)})"

    def _integer(self, node: Map, args: list[str]) -> str:
        wide = any(self.held_as(part) == "i64" for part in (node, *node.args))
        kind, unsigned = ("i64", "u64") if wide else ("int", "u32")
        args = [a if self.held_as(arg) == kind else f"{kind}({a})" for a, arg in zip(args, node.args, strict=True)]
        (low, high), (least, _), (smallest, largest) = map(self.ranges.of, (node, node.args[0], node.args[-1]))
        wraps = high - low + 1 == 2 ** (8 * node.dtype.itemsize)
        shifts = (
            node.op in ("shl", "shr") and smallest >= 0 and largest < min(8 * node.dtype.itemsize, 64 if wide else 32)
        )
        if (node.op in ("add", "sub", "mul") and wraps) or (node.op == "shl" and shifts):
            text = f"{kind}({unsigned}({args[0]}) {OPERATORS[node.op].infix} {unsigned}({args[1]}))"  # these may wrap
        elif node.op in ("add", "sub", "mul", "and", "or", "xor", "eq", "ne", "lt", "le") or shifts:
            text = f"({args[0]} {OPERATORS[node.op].infix} {args[1]})"
        elif node.op == "not":
            text = f"(~{args[0]})"
        elif node.op in ("max", "min"):
            text = f"{node.op}imum<{kind}>({args[0]}, {args[1]})"
        elif node.op in ("neg", "abs") and not wraps:
            text = f"(-{args[0]})" if node.op == "neg" else f"maximum<{kind}>({args[0]}, -{args[0]})"
        elif node.op in ("floordiv", "mod"):
            divisor = args[1] if smallest > 0 else f"({args[1]} ? {args[1]} : 1)"
            text = f"floor_{node.op[-3:]}<{kind}>({args[0]}, {divisor})"
            if least >= 0 and smallest > 0:
                text = f"{kind}({unsigned}({args[0]}) {'%' if node.op == 'mod' else '/'} {args[1]})"
        else:
            raise Unsupported(f"it does not handle {node.op} on integers")
        return text if self.held_as(node) in (kind, "bool") else f"{self.held_as(node)}({text})"

    def _cast(self, node: Map, place: Place) -> str:
        (source,) = node.args
        if node.dtype == torch.float32 and (stepped := self._stepped(source, place)):
            return stepped
        text = self.text(source, place)
        if source.dtype in NARROW and not (isinstance(source, Fetch | Const) or source in self.exact):
            text = f"rounded_{short_type(source.dtype)}({text})"
        if node.dtype == torch.bool:
            return f"({text} != 0)"
        kind = self.held_as(node)
        if source.dtype.is_floating_point and node.dtype.itemsize < 4 and kind != "float":
            text = f"int({text})"
        unchanged = source.dtype in (*NARROW, torch.float32) and kind == "float"
        return text if unchanged else f"{kind}({text})"

    def _stepped(self, index: Expr, place: Place) -> str | None:
        """A small index as a float: one conversion for the row, then an exact addition for each column."""
        columns = [axis for axis in self.kernel.span(index) if not place[axis].on_lines]
        if index.dtype != torch.int64 or len(columns) != 1 or is_map(index, "where"):
            return None
        form, (column,) = linear(index), columns
        step = form.terms.get(column)
        if not isinstance(step, int) or column in form.without(column).expr().free:
            return None
        first = self.text(index, {**place, column: Slot(False, "0")})
        small = max(map(abs, self.ranges.of(index))) < _EXACT_IN_FLOAT
        return (
            f"(float({first}) + float({step} * ({self.spread(column, place).offset(place[column].register)})))"
            if small
            else None
        )
