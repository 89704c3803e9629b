"""The host code: a Python module that allocates, launches and calls, and needs nothing of Nautilus."""

import keyword
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import sympy
import torch

from nautilus.codegen.backends import generate
from nautilus.codegen.interface import Descriptor, KernelCode, Parameter
from nautilus.codegen.liveness import deaths, owners, with_reuse
from nautilus.codegen.support import Support
from nautilus.codegen.text import (
    Names,
    call_lines,
    docstring,
    float_literal,
    indented,
    module_alias,
    size_source,
    tuple_of,
)
from nautilus.errors import InternalError, Unsupported
from nautilus.ir.algebra import Call, Opaque, View
from nautilus.ir.expr import Tensor
from nautilus.ir.sizes import at_most
from nautilus.ir.tile import Allocate, Kernel, Launch, TileProgram

_SUPPORT = Support((Path(__file__).with_name("host_support.py"),))
_CPU = 'torch.device("cpu")'


def module_source(program: TileProgram, interpret: bool = False, guarded: bool = False, header: str = "") -> str:
    """A module that defines `program.name(*inputs) -> tuple of outputs`, with `header` as its docstring.

    `guarded` checks the inputs at each call. `interpret` puts the tensors on the CPU; the kernels are the same.
    """
    codes = {kernel: generate(kernel, program.bucket) for kernel in dict.fromkeys(program.kernels)}
    kernels = {code.name: code.source for code in codes.values()}
    support = sum((code.support for code in codes.values()), _SUPPORT)
    names = Names([*support.definitions, *kernels, "device", "allocate"])
    name = names.fresh(program.name)
    parts = [*kernels.values(), _Function(program, codes, names, interpret).source(name, guarded)]
    if name != program.name:
        parts.append(module_alias(program.name, name))
    return (f"{docstring(header)}\n\n" if header else "") + support.module(parts)


class _Function:
    def __init__(self, program: TileProgram, codes: Mapping[Kernel, KernelCode], names: Names, interpret: bool) -> None:
        self.codes, self.names, self.interpret = codes, names, interpret
        self.values: dict[str, str] = {}
        self.symbols = {v: names.fresh(v.name) for v in program.inputs if isinstance(v, sympy.Symbol)}
        self.allocated = {step.tensor for step in program.steps if isinstance(step, Allocate)}
        self.program = with_reuse(program)

    def source(self, name: str, guarded: bool) -> str:
        parameters = [self.text(value) for value in self.program.inputs]
        body, before = list(self.opening(guarded)), []
        if guarded and not self.symbols and parameters and all(isinstance(v, Tensor) for v in self.program.inputs):
            checked = self.names.fresh(f"{name}_inputs")
            before = [f"{checked} = _LastChecked()", "", ""]
            checks = [*body, *call_lines(f"{checked}.remember", parameters)]
            body = [*call_lines(f"if not {checked}.same", parameters, ":"), *indented(checks), *self.opening(False)]
        if any(isinstance(step, Allocate) for step in self.program.steps):
            body.append("allocate = _allocator(device)")
        for step, dying in zip(self.program.steps, deaths(self.program), strict=True):
            match step:
                case Allocate(tensor):
                    layout = [self.text(tensor.shape), self.text(tensor.strides), str(tensor.dtype)]
                    body += call_lines(f"{self.text(tensor)} = allocate", layout)
                case View(tensor, base) if tensor in self.allocated:
                    body.append(f"{self.text(tensor)} = {self.text(base)}  # the next kernel works in place")
                case View(tensor, base, offset):
                    layout = [self.text(tensor.shape), self.text(tensor.strides)]
                    layout += [f"{self.text(base)}.storage_offset() + {self.text(offset)}"] if offset != 0 else []
                    body += call_lines(f"{self.text(tensor)} = {self.text(base)}.as_strided", layout)
                case Launch():
                    body += self.launch(step)
                case Call():
                    body += self.call(step)
            if guarded:  # the caller of a kernel file keeps its arguments
                dying = [tensor for tensor in dying if tensor not in self.program.inputs]
            if dying and step is not self.program.steps[-1]:
                body.append(f"del {', '.join(map(self.text, dying))}")
        body.append(f"return {self.text(self.program.outputs)}")
        return "\n".join([*before, *call_lines(f"def {name}", parameters, ":"), *indented(body)])

    def opening(self, guarded: bool) -> Iterator[str]:
        tensors = [value for value in self.program.inputs if isinstance(value, Tensor)]
        if guarded:
            yield from (f"_expect_tensor({self.named(t)}, {t.dtype}, {len(t.shape)})" for t in tensors)
        placed = next((tensor for tensor in tensors if not tensor.on_host), None)
        if placed is None:
            yield f"device = {_CPU if self.interpret else 'torch.device(torch.cuda.current_device())'}"
        else:
            yield f"device = {self.text(placed)}.device"
            if guarded:
                yield f"_expect_device({placed.name!r}, device, {'cpu' if self.interpret else 'cuda'!r})"
        yield from self.bind(tensors)
        if guarded:
            yield from self.guards(tensors)

    def bind(self, tensors: list[Tensor]) -> Iterator[str]:
        """Read off the symbols that these tensors' shapes and strides are the first to show."""
        seen = [(size, f"{self.text(t)}.size({dim})") for t in tensors for dim, size in enumerate(t.shape)]
        seen += [(size, f"{self.text(t)}.stride({dim})") for t in tensors for dim, size in enumerate(t.strides)]
        symbolic = [(size, reading) for size, reading in seen if not isinstance(size, int)]
        for size, reading in sorted(symbolic, key=lambda pair: not pair[0].is_Symbol):
            unknown = size.free_symbols - self.symbols.keys()
            if len(unknown) != 1:
                continue
            (symbol,) = unknown
            rest, term = size.as_independent(symbol, as_Add=True)
            factor = term / symbol
            if symbol not in factor.free_symbols:
                reading = reading if rest == 0 else f"({reading} - ({self.text(rest)}))"
                reading = reading if factor == 1 else f"{reading} // ({self.text(factor)})"
                self.symbols[symbol] = self.names.fresh(symbol.name)
                yield f"{self.symbols[symbol]} = {reading}"

    def guards(self, tensors: list[Tensor]) -> Iterator[str]:
        for symbol, name in self.symbols.items():
            limit = self.program.bucket.limit(symbol) if symbol in self.program.bucket.hints else 2**63 - 1
            low = 1 if symbol.is_positive else 0 if symbol.is_nonnegative else -limit
            yield f"_expect_size({symbol.name!r}, {name}, {low}, {limit})"
        owner = owners(self.program)
        changed = [step.writes for step in self.program.steps if isinstance(step, Launch)]
        changed += [step.reads for step in self.program.steps if isinstance(step, Call) and step.reason is not None]
        written = {owner.get(tensor, tensor) for group in changed for tensor in group}
        for tensor in tensors:
            name, strides = self.text(tensor), self.text(tensor.strides)
            place = _CPU if tensor.on_host else "device"
            yield f"_expect_shape({self.named(tensor)}, {self.text(tensor.shape)}, {place})"
            # A copy would lose what is written to it, and a layout whose elements overlap cannot hold every tensor.
            if tensor in written or _overlaps(tensor):
                yield f"_expect_strides({self.named(tensor)}, {strides})"
            elif tensor.shape:
                yield f"{name} = _laid_out({name}, {strides})"

    def launch(self, step: Launch) -> Iterator[str]:
        if step.kernel.blocks == 0:
            return
        code = self.codes[step.kernel]
        actual = dict(zip(step.kernel.tensors, step.tensors, strict=True))
        described = [p.tensor for p in code.parameters if isinstance(p, Descriptor)]
        aligned = (actual[t] for t in step.kernel.tensors if t in described or t in code.aligned)
        copies = {t: self.names.fresh(f"{t.name}_aligned") for t in dict.fromkeys(aligned) if t not in self.allocated}
        for tensor, copy in copies.items():
            yield f"{copy} = _aligned({self.text(tensor)}, {self.text(tensor.span)})"

        def argument(parameter: Parameter) -> str:
            if isinstance(parameter, Descriptor):
                layout = (self.text(list(part)) for part in (parameter.shape, parameter.strides, parameter.box))
                return f"{code.describe}({argument(parameter.tensor)}, {', '.join(layout)})"
            if not isinstance(parameter, Tensor):
                return self.text(parameter)
            name = copies.get(actual[parameter]) or self.text(actual[parameter])
            return f"{name}.item()" if parameter.on_host else name

        yield from call_lines(code.name, ["device", self.text(step.kernel.blocks), *map(argument, code.parameters)])
        for tensor in (tensor for tensor in step.writes if tensor in copies):
            yield from (
                f"if {copies[tensor]} is not {self.text(tensor)}:",
                f"    {self.text(tensor)}.copy_({copies[tensor]})",
            )
        if copies:
            yield f"del {', '.join(copies.values())}"

    def call(self, step: Call) -> Iterator[str]:
        function = self.text(step.function) if isinstance(step.function, Opaque) else _dotted(step.function)
        arguments = [self.text(arg) for arg in step.args]
        for key, value in step.kwargs.items():
            arguments.append(f"{key}={self.text(value)}" if _is_name(key) else f"**{self.text({key: value})}")
        if all(result is None for result in step.results):
            yield from call_lines(function, arguments)
            return
        targets = ", ".join("_" if result is None else self.text(result) for result in step.results)
        yield from call_lines(
            f"{targets} = _leaves({function}",
            arguments,
            f")[:{len(step.results)}]" if len(step.results) > 1 else ")[0]",
        )
        if None in step.results:
            yield "del _"
        yield from self.bind(step.writes)
        for tensor in step.writes:
            if tensor.shape and not tensor.on_host:
                yield f"{self.text(tensor)} = _laid_out({self.text(tensor)}, {self.text(tensor.strides)})"

    def named(self, tensor: Tensor) -> str:
        return f"{tensor.name!r}, {self.text(tensor)}"

    def symbol(self, symbol: sympy.Symbol) -> str:
        if symbol not in self.symbols:
            raise InternalError(f"no input of {self.program.name} shows the size {symbol}")
        return self.symbols[symbol]

    def text(self, value: Any) -> str:
        """Source for a tensor, an opaque value, a size, a constant, or a container of them."""
        match value:
            case Tensor() | Opaque():
                if value.name not in self.values:
                    self.values[value.name] = self.names.fresh(value.name)
                return self.values[value.name]
            case sympy.Expr():
                return size_source(value, self.symbol)
            case float():
                return float_literal(float(value))
            case complex():
                return f"complex({self.text(value.real)}, {self.text(value.imag)})"
            case tuple():
                return tuple_of(map(self.text, value))
            case list():
                return f"[{', '.join(map(self.text, value))}]"
            case dict():
                return f"{{{', '.join(f'{self.text(key)}: {self.text(item)}' for key, item in value.items())}}}"
            case slice():
                return f"slice{self.text((value.start, value.stop, value.step))}"
            case torch.device():  # a program that was traced on meta tensors runs where its inputs lie
                return "device" if value.type == "meta" else f"torch.device({str(value)!r})"
            case torch.dtype() | torch.layout() | torch.memory_format() | torch.qscheme():
                return str(value)
        if value is None or value is Ellipsis or type(value) in (bool, int, str, bytes):
            return repr(value)
        raise Unsupported(f"a constant of type {type(value).__name__} cannot be written as source")


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _dotted(function: str) -> str:
    source, *path = function.split(".")
    if source not in ("torch", "operator", "math"):
        raise Unsupported(f"{function!r} is not a function of torch, operator or math")
    for part in path:  # an overload may be named by a keyword, as in `random_.from`
        source = f"{source}.{part}" if _is_name(part) else f"getattr({source}, {part!r})"
    return source


def _overlaps(tensor: Tensor) -> bool:
    """Whether two elements surely share memory, as those of an expanded or unfolded tensor do."""
    repeats = any(stride == 0 and size != 1 for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    return repeats or at_most(tensor.span + 1, tensor.numel)
