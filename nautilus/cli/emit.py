"""The kernel file: the generated module, and around it a function with the user's own signature and result."""

import ast
import builtins
import inspect
import keyword
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path

from nautilus import codegen
from nautilus.cli.spec import Case, signature_of
from nautilus.codegen.liveness import owners
from nautilus.codegen.text import Names, call_lines, float_literal, indented, size_source, tuple_of
from nautilus.errors import NautilusError
from nautilus.frontend import Argument, Returned, Traced
from nautilus.ir.algebra import Call
from nautilus.ir.expr import Tensor
from nautilus.ir.tile import Launch, TileProgram
from nautilus.tuning.store import digest

MARK = "# Written by `nautilus search`, which will overwrite it."
MOST_CONSTANT_ELEMENTS = 4096


class Wrapper:
    """Making one raises unless the traced call can be written as a file."""

    def __init__(self, name: str, case: Case, traced: Traced) -> None:
        for cause in traced.breaks:
            raise NautilusError(f"{name} is not one graph: {cause.reason.partition(chr(10))[0]} ({cause.line})")
        if len(traced.programs) != 1:
            raise NautilusError(f"{name} computes nothing from its inputs")
        self._name, self._case, self._traced, self._program = name, case, traced, traced.programs[0]
        self._signature = signature_of(case.function)
        self._locals = Names(self._signature.parameters)
        self._state = self._locals.fresh("state") if isinstance(case.function, torch.nn.Module) else None
        self._outputs = self._locals.fresh("outputs")
        self._constants: list[str] = []
        self._arguments = list(map(self._argument, traced.arguments[0], self._program.inputs))
        self._result = self._text(traced.result)
        self._checks = [*self._baked_arguments(), *self._named_sizes()]
        self._parameters = list(self._parameter_list())

    @property
    def usage(self) -> str:
        call = f"{self._name}({', '.join(self._parameters)})"
        return f"{call}, where {self._state} is the module's state_dict()" if self._state else call

    def file(self, linked: TileProgram, header: str, interpret: bool = False) -> str:
        launch = Names([*self._signature.parameters, self._name]).fresh(f"launch_{self._name}")
        module = codegen.module_source(replace(linked, name=launch), interpret, guarded=True, header=header)
        taken = set(vars(builtins)) | set(_top_level_names(module))
        name = self._name if self._name not in taken and not keyword.iskeyword(self._name) else f"{launch}_as_given"
        parts = [module.rstrip(), *self._constants, *_operator(linked, launch, digest(module)[:12])]
        parts.append("\n".join([*call_lines(f"def {name}", self._parameters, ":"), *indented(self._body(launch))]))
        if name != self._name:  # under its own name it would hide something that the module needs
            lines = [f"if name == {self._name!r}:", f"    return {name}", "raise AttributeError(name)"]
            parts.append("\n".join(["def __getattr__(name):", *indented(lines)]))
        return f"{MARK}\n" + "\n\n\n".join(parts) + "\n"

    def _body(self, launch: str) -> Iterator[str]:
        inputs, run = self._locals.fresh("inputs"), self._locals.fresh("run")
        yield from self._checks
        yield f"{inputs} = {tuple_of(self._arguments)}"
        yield f'if torch.is_grad_enabled() and any(getattr(_each, "requires_grad", False) for _each in {inputs}):'
        yield f"    raise RuntimeError({self._name + ' has no backward pass; call it under torch.no_grad()'!r})"
        yield f"{run} = _traceable if torch.compiler.is_compiling() else {launch}"
        yield f"{self._outputs} = {run}(*{inputs})"
        yield f"return {self._result}"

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
            if source.removeprefix("self.") not in self._case.function.state_dict():  # type: ignore[attr-defined]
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
            raise NautilusError(f"{self._name} uses a tensor that is not among its arguments; make it one")
        name = f"_CONSTANT_{len(self._constants)}"
        device = "cuda" if value.is_cuda or value.ndim else "cpu"
        self._constants.append(
            f"{name} = torch.tensor({self._text(value.tolist())}, dtype={value.dtype}, device={device!r})"
        )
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
        raise NautilusError(f"{self._name} takes or returns a {type(value).__name__}, which a kernel file cannot hold")


class _Verbatim(str):
    __repr__ = str.__str__


def _top_level_names(module: str) -> Iterator[str]:
    for node in ast.parse(module).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from ((alias.asname or alias.name).partition(".")[0] for alias in node.names)


def _operator(program: TileProgram, launch: str, unique: str) -> Iterator[str]:
    """Defines `_traceable`: a custom operator, which torch.compile keeps in its graph, if the signature allows one."""
    owner, outputs = owners(program), [output for output in program.outputs if isinstance(output, Tensor)]
    memories = [owner.get(output, output) for output in outputs]
    symbols = {value for value in program.inputs if isinstance(value, sympy.Symbol)}
    sizes = [size for output in outputs for size in (*output.shape, *output.strides) if not isinstance(size, int)]
    if (
        len(set(memories) - set(program.inputs)) < len(program.outputs)
        or not all(isinstance(value, Tensor | sympy.Symbol) for value in program.inputs)
        or not all(size.free_symbols <= symbols for size in sizes)
    ):
        yield f"_traceable = torch.compiler.disable({launch})"
        return
    written = {owner.get(t, t) for step in program.steps if isinstance(step, Launch) for t in step.writes}
    written |= {owner.get(t, t) for step in program.steps if isinstance(step, Call) for t in _changed(step)}
    names = {value: f"a{n}" for n, value in enumerate(program.inputs)}
    types = [
        f"Tensor({name}!)" if v in written else "Tensor" if isinstance(v, Tensor) else "SymInt"
        for v, name in names.items()
    ]
    schema = f"({', '.join(map('{} {}'.format, types, names.values()))}) -> {'Tensor[]' if outputs else '()'}"
    changed = [name for value, name in names.items() if value in written]
    parameters = ", ".join(names.values())
    device = next((f"{name}.device" for v, name in names.items() if isinstance(v, Tensor) and not v.on_host), '"cuda"')

    def like(tensor: Tensor) -> str:
        layout = (
            tuple_of(size_source(size, names.__getitem__) for size in part) for part in (tensor.shape, tensor.strides)
        )
        return f"torch.empty_strided({', '.join(layout)}, dtype={tensor.dtype}, device={device})"

    settings = [repr(f"nautilus_kernels::{launch}_{unique}"), f"mutates_args={changed}", f"schema={schema!r}"]
    head = [*call_lines("@torch.library.custom_op", settings), f"def _traceable({parameters}):"]
    yield "\n".join([*head, f"    return list({launch}({parameters})) or None"])
    fakes = f"[{', '.join(map(like, outputs))}]" if outputs else "None"
    yield f"@_traceable.register_fake\ndef _({parameters}):\n    return {fakes}"


def _changed(call: Call) -> Sequence[Tensor]:
    """An ATen operator changes an argument if its name ends in `_`, or it has `out`. Any other may."""
    pure = re.fullmatch(r"torch\.ops\.aten\.\w*[^_]\.\w+", str(call.function)) and "out" not in call.kwargs
    if call.reason is None:
        return [leaf for leaf in tree_leaves(call.kwargs) if isinstance(leaf, Tensor)]
    return [] if pure else call.reads
