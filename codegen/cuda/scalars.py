"""One element of an expression in C++. A 16-bit float is held as a float, and is rounded where it is used."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nautilus.codegen.cuda.layout import NARROW, Layout
from nautilus.codegen.interface import Descriptor, Parameter
from nautilus.codegen.text import Names
from nautilus.errors import Unsupported
from nautilus.ir.affine import linear
from nautilus.ir.build import TRUE
from nautilus.ir.expr import Axis, Const, Expr, Fetch, Map, Tensor, is_map
from nautilus.ir.ops import OPERATORS
from nautilus.ir.printer import short_type
from nautilus.ir.tile import Assign, Enter, Inside, Loop, Var

_STORED_AS = {
    torch.float32: "float", torch.bfloat16: "u16", torch.float16: "u16", torch.bool: "bool", torch.int64: "i64",
    torch.int32: "int", torch.int16: "short", torch.int8: "signed char", torch.uint8: "unsigned char",
}  # fmt: skip
_REAL_FUNCTIONS = {
    "max": "maximum", "min": "minimum", "div": "divide", "exp2": "power_of_two", "sigmoid": "sigmoid", "abs": "fabsf",
    "round": "rintf",
    **{op: f"{op}f" for op in ["fma", "pow", "exp", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "erf", "floor", "ceil", "trunc"]},
}  # fmt: skip
_LOGIC = {"and": "&", "or": "|", "xor": "!=", "eq": "==", "ne": "!="}
_EXACT_IN_FLOAT = 2**23


def stored_as(dtype: torch.dtype) -> str:
    if dtype not in _STORED_AS:
        raise Unsupported(f"it does not handle {dtype}")
    return _STORED_AS[dtype]


class Signature:
    """The kernel's parameters, named as they are first needed."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.parameters: dict[Parameter, str] = {}

    def __getitem__(self, parameter: Parameter) -> str:
        if parameter not in self.parameters:
            tensor = parameter.tensor if isinstance(parameter, Descriptor) else parameter
            wish = (
                f"{tensor.name}_{'map' if tensor is not parameter else 'data'}"
                if isinstance(tensor, Tensor)
                else "size"
            )
            self.parameters[parameter] = self.names.fresh(wish)
        return self.parameters[parameter]


class Writer:
    """Lines of C++ for one role of the kernel. An axis is named by the start of its tile."""

    def __init__(self, layout: Layout, signature: Signature, names: dict[Expr, str]) -> None:
        self.layout, self.kernel, self.ranges, self.signature = layout, layout.kernel, layout.ranges, signature
        self.names = names
        self.lines: list[str] = []
        self.depth = 0
        self.exact = {s.var for s in layout.every if isinstance(s, Assign) and isinstance(s.value, Fetch)}
        # The hardware's tanh is good to 11 bits, which a result of 8 or 11 bits made from such products cannot show.
        self.coarse = all(tensor.dtype == torch.bfloat16 for tensor in layout.survey.stored)

    def line(self, *texts: str) -> None:
        self.lines += ["  " * self.depth + text for text in texts]

    @contextmanager
    def braces(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def name(self, node: Axis | Var) -> str:
        if node not in self.names:
            self.names[node] = self.signature.names.fresh(f"{node.name}_at" if isinstance(node, Axis) else node.name)
        return self.names[node]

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
        at = self.name(loop.axis)
        return (
            f"int {at} = {self.text(loop.start)}",
            f"{at} < {self.text(loop.stop)}",
            f"{at} += {self.kernel.tiles[loop.axis]}",
        )

    def start_of(self, expr: Expr) -> str:
        """A scalar, or the first index of a tiled axis."""
        return self.name(expr) if isinstance(expr, Axis) else self.text(expr)

    def text(self, node: Expr, c: str = "c", r: str = "r") -> str:
        """The element in this thread's register (r, c)."""
        match node:
            case Const():
                return self._constant(node)
            case Axis():
                if self.kernel.tiles[node] == 1:
                    return self.name(node)
                own = f"my_row + row({r})" if node is self.layout.row else f"my_column + column({c})"
                return f"({self.name(node)} + {own})"
            case Var():
                counters = {"r": r, "c": c}
                return self.name(node) + "".join(f"[{counters[n]}]" for n in self.layout.registers(node))
            case Inside():
                return f"({self.text(node.axis, c, r)} < {self.text(Const(node.axis.size, torch.int64))})"
            case Fetch():
                return self._fetch(node, c, r)
            case Map():
                return self._map(node, c, r)
        raise Unsupported(f"the producer cannot compute {node}")

    def packed(self, value: Expr, pair: str, r: str = "r") -> str:
        """Columns 2·pair and the next, rounded into one register."""
        low, high = (self.text(value, f"2 * ({pair}){after}", r) for after in ("", " + 1"))
        return f"pack_{short_type(value.dtype)}({low}, {high})"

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
            return f"{self.held_as(node)}({self.signature[node.value]})"
        if abs(node.value) >= 2**31:
            return f"{self.held_as(node)}({node.value % 2**64}ull)"
        return str(node.value) if node.value >= 0 else f"({node.value})"

    def _fetch(self, node: Fetch, c: str, r: str) -> str:
        stored_as(node.dtype if not node.tensor.on_host or node.dtype != torch.float64 else torch.float32)
        loaded = self.signature[node.tensor]
        if not node.tensor.on_host:
            loaded += f"[{self.text(node.offset, c, r)}]"
            loaded = f"from_{short_type(node.dtype)}({loaded})" if node.dtype in NARROW else loaded
        return loaded if node.mask is TRUE else f"({self.text(node.mask, c, r)} ? {loaded} : 0)"

    def _map(self, node: Map, c: str, r: str) -> str:
        source = node.args[-1].dtype
        if node.op == "cast":
            return self._cast(node, c, r)
        args = [self.text(arg, c, r) for arg in node.args]
        if node.op == "where":
            return f"({args[0]} ? {args[1]} : {args[2]})"
        if source == torch.bool:
            if node.op == "not" or node.op in _LOGIC:
                return f"!{args[0]}" if node.op == "not" else f"({args[0]} {_LOGIC[node.op]} {args[1]})"
        elif source.is_floating_point:
            return self._real(node, args)
        elif source in (torch.int64, torch.int32):
            return self._integer(node, args)
        raise Unsupported(f"it does not handle {node.op} on {source}")

    def _real(self, node: Map, args: list[str]) -> str:
        stored_as(node.args[0].dtype)
        if node.op == "neg":
            return f"(-{args[0]})"
        if node in self.layout.survey.rounded_quotients or node.op in ("add", "sub", "mul", "eq", "ne", "lt", "le"):
            return f"({args[0]} {OPERATORS[node.op].infix} {args[1]})"
        if node.op not in _REAL_FUNCTIONS:
            raise Unsupported(f"it does not handle {node.op} on floats")
        return f"{'coarse_tanh' if node.op == 'tanh' and self.coarse else _REAL_FUNCTIONS[node.op]}({', '.join(args)})"

    def _integer(self, node: Map, args: list[str]) -> str:
        wide = any(self.held_as(part) == "i64" for part in (node, *node.args))
        kind = "i64" if wide else "int"
        args = [a if self.held_as(arg) == kind else f"{kind}({a})" for a, arg in zip(args, node.args, strict=True)]
        low, high = self.ranges.of(node)
        wraps = high - low + 1 == 2 ** (8 * node.dtype.itemsize)
        if node.op in ("add", "sub", "mul") and wraps:  # C++ lets only unsigned numbers wrap
            unsigned = "u64" if wide else "u32"
            text = f"{kind}({unsigned}({args[0]}) {OPERATORS[node.op].infix} {unsigned}({args[1]}))"
        elif node.op in ("add", "sub", "mul", "and", "or", "xor", "eq", "ne", "lt", "le"):
            text = f"({args[0]} {OPERATORS[node.op].infix} {args[1]})"
        elif node.op in ("max", "min"):
            text = f"{node.op}imum<{kind}>({args[0]}, {args[1]})"
        elif node.op in ("neg", "abs") and not wraps:
            text = f"(-{args[0]})" if node.op == "neg" else f"maximum<{kind}>({args[0]}, -{args[0]})"
        elif node.op in ("floordiv", "mod"):
            (least, _), (smallest, _) = map(self.ranges.of, node.args)
            divisor = args[1] if smallest > 0 else f"({args[1]} ? {args[1]} : 1)"
            text = f"floor_{node.op[-3:]}<{kind}>({args[0]}, {divisor})"
            if least >= 0 and smallest > 0:
                text = f"{kind}({'u64' if wide else 'u32'}({args[0]}) {'%' if node.op == 'mod' else '/'} {args[1]})"
        else:
            raise Unsupported(f"it does not handle {node.op} on integers")
        return f"int({text})" if wide and self.held_as(node) == "int" else text

    def _cast(self, node: Map, c: str, r: str) -> str:
        (source,) = node.args
        if node.dtype == torch.float32 and (stepped := self._stepped(source, c, r)):
            return stepped
        text = self.text(source, c, r)
        if source.dtype in NARROW and not (isinstance(source, Fetch | Const) or source in self.exact):
            text = f"from_{short_type(source.dtype)}(pack_{short_type(source.dtype)}({text}, 0.f))"
        if node.dtype == torch.bool:
            return f"({text} != 0)"
        kind = self.held_as(node)
        if source.dtype.is_floating_point and node.dtype.itemsize < 4 and kind != "float":
            text = f"int({text})"
        unchanged = source.dtype in (*NARROW, torch.float32) and kind == "float"
        return text if unchanged else f"(({kind}){text})"

    def _stepped(self, index: Expr, c: str, r: str) -> str | None:
        """A small index as a float: one conversion for the row, then an exact addition for each column."""
        columns = [axis for axis in self.kernel.span(index) if axis is not self.layout.row]
        if index.dtype != torch.int64 or len(columns) != 1 or is_map(index, "where"):
            return None
        form = linear(index)
        step = form.terms.get(columns[0])
        if not isinstance(step, int) or columns[0] in form.without(columns[0]).expr().free:
            return None
        small = max(map(abs, self.ranges.of(index))) < _EXACT_IN_FLOAT
        return f"(float({self.text(index, '0', r)}) + float({step} * column({c})))" if small else None
