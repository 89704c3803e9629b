"""A kernel as a Triton function."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from nautilus.codegen.interface import Descriptor, KernelCode, Parameter
from nautilus.codegen.ranges import Ranges
from nautilus.codegen.support import Support
from nautilus.codegen.text import Names, call_lines, comment, identifier, indented, size_source
from nautilus.codegen.triton.code import Code, infix, type_name
from nautilus.codegen.triton.expressions import Printer, passed_as
from nautilus.codegen.warming import pulls
from nautilus.ir.expr import Axis, Const, Expr, Map, Tensor, tensors_read
from nautilus.ir.sizes import Bucket
from nautilus.ir.tile import (
    BLOCK,
    Assign,
    Check,
    Enter,
    Kernel,
    Loop,
    Statement,
    Store,
    Var,
    When,
    expressions,
    statements,
)
from nautilus.source import digest

_SUPPORT = Support((Path(__file__).with_name("kernel_support.py"),))
_OPTIONS = {"warps": "num_warps", "stages": "num_stages", "maxnreg": "maxnreg", "early": "launch_pdl"}
# Triton's launcher takes these for itself, from among the kernel's parameters and its options.
_KEYWORDS = ("grid", "warmup", "options", "params", "specialization", "specialize_impl", "backend", "debug", "stream")


def generate(kernel: Kernel, bucket: Bucket) -> KernelCode:
    writer = _Writer(Ranges(kernel, bucket), Names([*_SUPPORT.definitions, *_KEYWORDS, *_OPTIONS.values(), "device"]))
    body = writer.function_body()
    parameters = sorted(writer.parameters, key=writer.position)
    options = [f"{option}={kernel.knobs[knob]}" for knob, option in _OPTIONS.items() if kernel.knobs.get(knob)]
    if any(isinstance(statement, Check) for statement in statements(kernel.body)):
        options.append("debug=True")  # or else Triton drops the assertions
    if numbers := tuple(writer.parameters[p] for p in parameters if isinstance(p, Tensor) and p.on_host):
        options.append(f"do_not_specialize={numbers}")
    declared = [writer.declaration(parameter) for parameter in parameters]
    # The name is part of Triton's cache key, so it cannot depend on what else is in the module.
    name = f"{identifier(kernel.name)[:64]}_{digest(repr((options, declared, body, parameters)))[:8]}"
    lines = [line for note in kernel.notes for line in comment(note)]
    lines += [*call_lines("@_kernel", options), *call_lines(f"def {name}", declared, ":"), *indented(body)]
    return KernelCode(name, "\n".join(lines), tuple(parameters), "TensorDescriptor", _SUPPORT)


class _Writer(Printer):
    def __init__(self, ranges: Ranges, names: Names) -> None:
        super().__init__(ranges, names)
        self._names_of: dict[Expr, str] = {}
        self._changing: set[str] = set()
        self._unsynchronised: set[Tensor] = set()

    def function_body(self) -> list[str]:
        if self.kernel.knobs.get("warm"):
            bucket = self.ranges.bucket
            for pull in pulls(self.survey, bucket, bucket.typical(self.kernel.blocks)):
                data, lines = self.parameter(pull.tensor, pull.tensor.name), self.value(Const(pull.lines, torch.int64))
                self.scope.lines.append(f"_pull_lines({data}, {lines.text}, {pull.first})")
        if self.kernel.knobs.get("early"):
            self.scope.lines.append("_follow_previous_kernel()")
        self.define(BLOCK, Code("tl.program_id(0)", torch.int32).to(self.held(BLOCK)))
        self.body(self.kernel.body)
        sizes = {p: name for p, name in self.parameters.items() if not isinstance(p, Tensor | Descriptor)}
        meanings = [f"{name} = {size_source(size)}" for size, name in sizes.items() if name != str(size)]
        return [line for meaning in meanings for line in comment(meaning)] + (self.scope.needed_lines() or ["pass"])

    def position(self, parameter: Parameter) -> int:
        tensor = parameter.tensor if isinstance(parameter, Descriptor) else parameter
        return self.kernel.tensors.index(tensor) if isinstance(tensor, Tensor) else len(self.kernel.tensors)

    def declaration(self, parameter: Parameter) -> str:
        """A number has its type declared, or Triton would pick one by its value and make a constant of 1."""
        name = self.parameters[parameter]
        if isinstance(parameter, Descriptor) or (isinstance(parameter, Tensor) and not parameter.on_host):
            return name
        dtype = (
            passed_as(parameter.dtype) if isinstance(parameter, Tensor) else self.held(Const(parameter, torch.int64))
        )
        return f"{name}: {type_name(dtype)}"

    def define(self, target: Axis | Var, value: Code) -> None:
        """Begin a variable. Its name is new if that of the last one is in scope, where Triton would carry it."""
        if target in self.scope.values or target not in self._names_of:
            self._names_of[target] = self.names.fresh(target.name)
        if isinstance(target, Axis) or target is BLOCK:
            self.scope.indices[len(self.scope.lines)] = self._names_of[target]
        self.scope.lines.append(f"{self._names_of[target]} = {value.text}")
        self.scope.values[target] = Code(self._names_of[target], value.dtype, value.dims)

    def body(self, body: tuple[Statement, ...]) -> None:
        assignments = Counter(statement.var for statement in statements(body) if isinstance(statement, Assign))
        for statement in body:
            self.begin_statement()
            if self._unsynchronised.intersection(tensors_read(*expressions(statement))):
                self.scope.lines.append("tl.debug_barrier()")  # another thread may have written what this one reads
            match statement:
                case Enter(axis, start):
                    self.enter(axis, self.value(start).to(self.held(axis)))
                case Assign(var, value):
                    self.assign(var, self.value(value).to(self.held(var)), is_state=assignments[var] > 1)
                case Store():
                    self.store(statement)
                    self._unsynchronised.add(statement.tensor)
                case Check(condition, message):
                    self.scope.lines.append(f"tl.device_assert({self.value(condition).text}, {message!a})")
                case Loop():
                    self.loop(statement)
                case When(condition, inner):
                    with self.nested(f"if {self.value(condition).text}:"):
                        self.body(inner)

    def assign(self, var: Var, value: Code, is_state: bool) -> None:
        if held := self.scope.values.get(var):
            self.scope.lines.append(f"{held.text} = {value.spread(held.dims, self.kernel.tiles).text}")
        elif is_state:
            self.define(var, value.spread(self.dims(var.axes), self.kernel.tiles))
            self._changing.add(self.scope.values[var].text)
        else:
            self.define(var, value)

    def enter(self, axis: Axis, start: Code) -> None:
        if self.kernel.tiles[axis] == 1:
            self.define(axis, start)
            return
        if start.number is None and (not start.text.isidentifier() or start.text in self._changing):
            name = self.names.fresh(f"{axis.name}_start")
            self.scope.lines.append(f"{name} = {start.text}")
            start = Code(name, start.dtype)
        self.lanes(axis, start)

    def lanes(self, axis: Axis, start: Code) -> None:
        lanes = Code(f"tl.arange(0, {self.kernel.tiles[axis]})", torch.int32, (axis,)).to(start.dtype)
        self.scope.starts[axis] = start
        self.define(axis, lanes if start.number == 0 else infix(start, "+", lanes))

    def loop(self, loop: Loop) -> None:
        axis, start, stop, dtype = loop.axis, loop.start, loop.stop, self.held(loop.axis)
        low, high = (Const(limit, torch.int64) for limit in self.ranges.of(axis))
        if dtype == torch.int32:  # a limit may lie far outside the axis only where the loop is empty
            start = start if self.ranges.narrow(start) else Map("min", (start, high + 1), torch.int64)
            stop = stop if self.ranges.narrow(stop) else Map("max", (stop, low), torch.int64)
        limits = [self.operand(limit).to(dtype) for limit in (start, stop)]
        texts = [(limit.bare() if dtype == torch.int32 else limit).text for limit in limits]
        tile = self.kernel.tiles[axis]
        counter = Code(self.names.fresh(axis.name if tile == 1 else f"{axis.name}_start"), dtype)
        texts += [] if tile == 1 else [str(tile)]
        # Triton pipelines the loads of a product by itself, and others only where the loop asks.
        pipelined = (stages := self.kernel.knobs.get("stages", 1)) > 1 and not self.survey.dots
        steps = f"tl.range({', '.join(texts)}, num_stages={stages})" if pipelined else f"range({', '.join(texts)})"
        with self.nested(f"for {counter.text} in {steps}:"):
            if tile == 1:
                self.scope.values[axis] = counter
            else:
                if not isinstance(start, Const) or not isinstance(start.value, int):
                    self.scope.lines.append(f"{counter.text} = tl.multiple_of({counter.text}, {tile})")
                self.lanes(axis, counter)
            self.body(loop.body)

    @contextmanager
    def nested(self, header: str) -> Iterator[None]:
        outer, self.scope = self.scope, self.scope.inner()
        yield
        outer.lines += [header, *indented(self.scope.needed_lines() or ["pass"])]
        self.scope = outer
