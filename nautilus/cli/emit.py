"""The kernel file: the generated modules, and around them a function with the user's own signature and result."""

import ast
import builtins
import inspect
import keyword
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.utils._pytree import keystr, tree_leaves_with_path

from nautilus import codegen
from nautilus.cli.gradients import Gradients, count_results
from nautilus.cli.operators import Operator
from nautilus.cli.spec import Case, Spec, signature_of
from nautilus.codegen.text import Names, call_lines, docstring, float_literal, indented, module_alias, tuple_of
from nautilus.errors import NautilusError
from nautilus.frontend import Argument, Returned, Traced
from nautilus.ir.expr import Tensor
from nautilus.ir.tile import TileProgram
from nautilus.tuning.store import digest

MARK = "# Written by `nautilus search`, which will overwrite it."
MOST_CONSTANT_ELEMENTS = 4096
_REFUSE_GRADIENTS = """def _refuse_gradients(*inputs):
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs):
        raise RuntimeError("an input requires a gradient that this file lacks; use torch.no_grad(), or --backward")"""


class Wrapper:
    """The call of the kernels for one set of sizes. Making one raises unless the traced call can be written down."""

    def __init__(self, spec: Spec, case: Case, traced: Traced) -> None:
        self.name, self._spec, self._case, self._traced = spec.name, spec, case, traced
        for cause in traced.breaks:
            raise NautilusError(f"{self.name} is not one graph, since it has a {cause}")
        if len(traced.programs) != 1:
            raise NautilusError(f"{self.name} computes nothing from its inputs")
        self._program, self._results = traced.programs[0], count_results(traced)
        self.gradients = Gradients.of(traced) if spec.backward else None
        self._signature = signature_of(case.function)
        self._names = Names([*self._signature.parameters, self.name])
        self._state = self._names.fresh("state") if isinstance(case.function, torch.nn.Module) else None
        self._outputs = self._names.fresh("outputs")
        self._constants: list[str] = []
        self._arguments = list(map(self._argument, traced.arguments[0], self._program.inputs))
        self._result = self._text(traced.result)
        self.checks = [*self._baked_arguments(), *self._named_sizes()]
        self.parameters = list(self._parameter_list())

    @property
    def usage(self) -> str:
        call = f"{self.name}({', '.join(self.parameters)})"
        return f"{call}, where {self._state} has the module's parameters and buffers by name" if self._state else call

    @property
    def condition(self) -> str:
        """Whether no named size is above what these kernels were tuned for."""
        tests: dict[str, str] = {}
        for (source, _), given in zip(self._given(), self._spec.inputs, strict=False):
            for dim, name in given.names.items():
                tests.setdefault(name, f"{source}.size({dim}) <= {given.shape[dim]}")
        return " and ".join(tests.values())

    def source(self, programs: Sequence[TileProgram], suffix: str, interpret: bool) -> tuple[list[str], list[str]]:
        """Top-level statements for the forward and any backward program, and the lines that call them."""
        parts, entries = [*self._constants], []
        passes = zip(programs, ("", "_backward"), (self._results, 0), self._integers(), strict=False)
        for program, role, results, integers in passes:
            named = replace(program, name=self._names.fresh(f"launch_{self.name}{role}{suffix}"))
            module, operator = codegen.module_source(named, interpret, guarded=True), Operator(named, results, integers)
            parts += [*_statements(module), *operator.parts(digest(module)[:12])]
            entries.append(operator.entry)
        run = entries[0]
        if self.gradients:
            parts.append(self.gradients.source(f"{run}_with_gradients", *entries))
            run = f"{run}_with_gradients.apply"
        lacking = [
            text
            for place, (text, formal) in enumerate(zip(self._arguments, self._program.inputs, strict=True))
            if isinstance(formal, Tensor) and formal.dtype.is_floating_point
            if not (self.gradients and self.gradients.has_gradient(place))
        ]
        lines = [*call_lines(f"{self._outputs} = {run}", self._arguments), f"return {self._result}"]
        return (
            ([*parts, _REFUSE_GRADIENTS], call_lines("_refuse_gradients", lacking) + lines)
            if lacking
            else (parts, lines)
        )

    def _integers(self) -> Iterator[list[object]]:
        """The inputs of each pass that are integers, which a program does not say of two sizes that must be equal."""
        pairs = zip(self._program.inputs, self._traced.arguments[0], strict=True)
        forward: list[object] = [formal for formal, argument in pairs if type(argument.value) is int]
        yield forward
        if self.gradients:
            saved = (self._program.outputs[at] for at in self.gradients.saved)
            links = zip(self.gradients.backward.inputs, saved, strict=False)
            yield [formal for formal, value in links if value in forward or isinstance(value, int | sympy.Expr)]

    def _parameter_list(self) -> Iterator[str]:
        bare = [p.replace(annotation=p.empty) for p in self._signature.parameters.values()]
        bare = [p if p.default is p.empty else p.replace(default=_Verbatim(self._text(p.default))) for p in bare]
        if self._state:
            bare = sorted([*bare, inspect.Parameter(self._state, inspect.Parameter.KEYWORD_ONLY)], key=lambda p: p.kind)
        yield str(inspect.Signature(bare))[1:-1]

    def _given(self) -> Iterator[tuple[str, Any]]:
        """Each leaf of the call's arguments, defaults included, with the source that reaches it."""
        bound = self._signature.bind(*self._case.args)
        bound.apply_defaults()
        for parameter, value in bound.arguments.items():
            yield from ((parameter + keystr(path), leaf) for path, leaf in tree_leaves_with_path(value))

    def _baked_arguments(self) -> Iterator[str]:
        passed = {argument.source for argument in self._traced.arguments[0]}
        for source, value in self._given():
            if not isinstance(value, torch.Tensor) and source not in passed:
                yield f"if {source} {'is not' if value is None else '!='} {self._text(value)}:"
                yield f"    raise ValueError({f'these kernels were made for {source}={value!r}'!r})"

    def _named_sizes(self) -> Iterator[str]:
        """PyTorch traces sizes 0 and 1 apart from all others."""
        for formal, source in zip(self._program.inputs, self._arguments, strict=True):
            if isinstance(formal, sympy.Symbol) and ".size()" in source:
                yield f"if {source} < 2:"
                yield f"    raise ValueError({f'these kernels were made for {source} of 2 or more'!r})"

    def _argument(self, argument: Argument, formal: object = None) -> str:
        source = argument.source
        if source is None:
            return self._constant(argument.value)
        if self._state and source.startswith("self."):
            if source.removeprefix("self.") not in self._case.state:
                return self._constant(argument.value)
            return f"{self._state}[{source.removeprefix('self.')!r}]"
        rest = next((p for p in self._signature.parameters.values() if p.kind == p.VAR_POSITIONAL), None)
        if rest and (found := re.match(r"arg(\d+)", source)) and found[0] not in self._signature.parameters:
            first = list(self._signature.parameters).index(rest.name)
            source = f"{rest.name}[{int(found[1]) - first}]{source[found.end() :]}"
        on_host = isinstance(formal, Tensor) and formal.on_host
        return f"torch.as_tensor({source}, dtype={getattr(formal, 'dtype', None)})" if on_host else source

    def _constant(self, value: Any) -> str:
        if not isinstance(value, torch.Tensor) or value.is_meta or value.numel() > MOST_CONSTANT_ELEMENTS:
            raise NautilusError(f"{self.name} uses a tensor that is not among its arguments; make it one")
        device = "cuda" if value.is_cuda or value.ndim else "cpu"
        text = f"torch.tensor({self._text(value.tolist())}, dtype={value.dtype}, device={device!r})"
        name = f"_CONSTANT_{digest(text)[:6]}"
        self._constants.append(f"{name} = {text}")
        return name

    def _text(self, value: Any) -> str:
        match value:
            case Returned(position):
                return f"{self._outputs}[{position}]"
            case Argument():
                return self._argument(value)
            case float():
                return float_literal(value)
            case tuple():
                return tuple_of(map(self._text, value))
            case list():
                return f"[{', '.join(map(self._text, value))}]"
            case dict():
                return f"{{{', '.join(f'{self._text(key)}: {self._text(item)}' for key, item in value.items())}}}"
            case torch.dtype():
                return str(value)
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        raise NautilusError(f"{self.name} takes or returns a {type(value).__name__}, which a kernel file cannot hold")


def kernel_file(built: Mapping[Wrapper, Sequence[TileProgram]], header: str, interpret: bool = False) -> str:
    """`built` goes from the smallest sizes to the largest, and a call takes the first that is large enough."""
    last = list(built)[-1]
    parts, body = ["import torch"], list(last.checks)
    for number, (wrapper, programs) in enumerate(built.items(), 1):
        statements, lines = wrapper.source(programs, f"_{number}" * (len(built) > 1), interpret)
        parts += statements
        body += lines if wrapper is last else [f"if {wrapper.condition}:", *indented(lines)]
    parts = list(dict.fromkeys(parts))  # the modules share their supporting code
    imports = sorted((p for p in parts if p.startswith(("import ", "from "))), key=lambda p: (p.startswith("from "), p))
    taken = {*vars(builtins), *keyword.kwlist, *_defined_names(parts)}
    name = last.name if last.name not in taken else f"{last.name}_as_given"
    parts.append("\n".join([*call_lines(f"def {name}", last.parameters, ":"), *indented(body)]))
    if name != last.name:
        parts.append(module_alias(last.name, name))
    opening = "\n".join([MARK, docstring(header), "", *imports])
    return "\n\n\n".join([opening, *(part for part in parts if part not in imports)]) + "\n"


class _Verbatim(str):
    __repr__ = str.__str__


def _statements(module: str) -> Iterator[str]:
    """Each statement at the top level, with the comments above it."""
    lines, start = module.split("\n"), 0
    for node in ast.parse(module).body:
        yield "\n".join(lines[start : node.end_lineno]).strip("\n")
        start = node.end_lineno or start


def _defined_names(parts: Iterable[str]) -> Iterator[str]:
    for node in ast.parse("\n".join(parts)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from ((alias.asname or alias.name).partition(".")[0] for alias in node.names)
