"""The ways in from Python: the decorator, the `torch.compile` backend, and `explain`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, overload

import torch
from torch import fx

from nautilus import pipeline
from nautilus.errors import NautilusError
from nautilus.frontend import trace
from nautilus.frontend.backend import Backend
from nautilus.frontend.entry import through_dynamo
from nautilus.frontend.sources import Callee
from nautilus.options import Options
from nautilus.recurrences import recurrence as recurrence
from nautilus.report import Fallback, Report

Function = TypeVar("Function", bound=Callable[..., Any])
_MODES = {  # the effort, and whether CUDA graphs are used
    "default": ("quick", False),
    "reduce-overhead": ("quick", True),
    "max-autotune": ("full", True),
    "max-autotune-no-cudagraphs": ("full", False),
}


@overload
def compile(function: Function, /, **options: Any) -> Function: ...
@overload
def compile(**options: Any) -> Callable[[Function], Function]: ...
def compile(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compile a function, method or module into GPU kernels at its first call. It also works as a decorator.

    The options are `effort`, `backend`, `strict`, `dynamic` and `interpret`. A compiled module shares the original's
    parameters, as it does with `torch.compile`.
    """
    checked = Options.given(**options)
    if function is None:
        return functools.partial(compile, **options)
    compiler = Backend(checked, pipeline.compile_program, Callee.of(_callable(function)))
    call = through_dynamo(function, compiler, checked.dynamic, checked.strict)
    if isinstance(function, torch.nn.Module):
        module: Any = torch.compile(function, backend=compiler, dynamic=checked.dynamic, fullgraph=checked.strict)
        module.forward = call
        return module
    functools.update_wrapper(call, function, updated=())
    vars(call)["_torchdynamo_inline"] = function  # a compiled caller takes the function into its own graph
    return call


def backend(
    module: fx.GraphModule, examples: Sequence[Any], mode: str = "default", options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """What `torch.compile(backend="nautilus")` calls. `options` are `compile`'s, and `mode` is as for Inductor."""
    try:
        if mode not in _MODES:
            raise NautilusError(f"unknown mode {mode!r}; the modes are {', '.join(_MODES)}")
        if options and "dynamic" in options:
            raise NautilusError("pass dynamic= to torch.compile itself, not among the options")
        effort, cuda_graphs = _MODES[mode]
        return _shared_backend(Options.given(**{"effort": effort, **(options or {})}), cuda_graphs)(module, examples)
    except NautilusError as error:
        return _raising(error)


def explain(function: Callable[..., Any], /, *args: Any, target: str | None = None, **options: Any) -> Report:
    """What `compile` makes of `function(*args)`, without running it. It needs no GPU, and meta tensors will do.

    `target` names a GPU architecture. It defaults to this machine's, or else to sm_90a.
    """
    checked = Options.given(**options)
    chosen = pipeline.find_target(target)
    traced = trace(_callable(function), args, checked.dynamic, strict=checked.strict)
    report = pipeline.explain_programs([*traced.programs, *traced.backward], checked, chosen)
    breaks = [Fallback("graph break", cause.reason, cause.line) for cause in traced.breaks]
    return replace(report, fallbacks=[*breaks, *report.fallbacks])


def _callable(function: Any) -> Any:
    if not callable(function) or isinstance(function, type):
        raise NautilusError(f"expected a function or a module, not {function!r}")
    return function


@functools.cache
def _shared_backend(options: Options, cuda_graphs: bool) -> Backend:
    """One for all of a model's graphs, so that a warning is given once."""
    return Backend(options, pipeline.compile_program, cuda_graphs=cuda_graphs)


def _raising(error: NautilusError) -> Callable[..., Any]:
    """Dynamo would wrap an error raised while it compiles, so ours waits for the call."""

    def call(*_: Any) -> Any:
        raise error

    return call
