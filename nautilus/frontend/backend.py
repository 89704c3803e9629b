"""The Dynamo backend: which graphs are compiled, and what the user hears of those that are not."""

import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._guards import CompileContext, TracingContext

from nautilus.errors import NautilusError
from nautilus.frontend.capture import Pass, capture, graph_break
from nautilus.frontend.dispatch import Dispatcher, Function
from nautilus.frontend.entry import recompile_limit_message
from nautilus.frontend.guards import has_symbolic_negative_zero
from nautilus.frontend.lift import Lifted
from nautilus.frontend.nodes import device_of
from nautilus.frontend.numbers import with_changing_floats_as_inputs
from nautilus.frontend.replay import replaying
from nautilus.frontend.shortcut import needs_no_wrapper
from nautilus.frontend.sources import Callee
from nautilus.ir.algebra import Program
from nautilus.options import Options

MOST_REMEMBERED = 8  # programs of one code object


class Backend:
    """`build(program, options, args)` takes a program the rest of the way, at its first call.

    With `cuda_graphs`, the result's launches are recorded and replayed.
    """

    def __init__(
        self,
        options: Options,
        build: Callable[[Program, Options, Sequence[Any]], Function],
        callee: Callee | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        self.__name__ = "nautilus"
        self._options, self._build, self._callee, self._cuda_graphs = options, build, callee, cuda_graphs
        self._warned_of: set[str] = set()
        self._programs: dict[tuple[CodeType, Pass], deque[Program]] = defaultdict(lambda: deque(maxlen=MOST_REMEMBERED))
        self._until_next_graph = ExitStack()

    def __call__(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        self._until_next_graph.close()
        if has_symbolic_negative_zero():
            self._until_next_graph.enter_context(torch._dynamo.config.patch(specialize_float=True))
            raise TensorifyScalarRestartAnalysis
        if self._options.strict and (broken := graph_break(module)):
            raise NautilusError(f"strict=True, and the function has a {broken}")
        device = device_of(module.graph)
        if device.type != ("cpu" if self._options.interpret and device.type != "cuda" else "cuda"):
            return self._in_pytorch(module, device)
        code = TracingContext.get().traced_code[0]
        callee = self._callee or Callee(code.co_name)
        compilation = CompileContext.current_compile_id()
        if compilation and compilation.frame_compile_id == torch._dynamo.config.recompile_limit - 1:
            warnings.warn(f"{callee.name}: {recompile_limit_message()}", stacklevel=1)
        bare: list[Dispatcher] = []

        def runner(lifted: Lifted, kind: Pass, graph: fx.GraphModule) -> Dispatcher:
            earlier = self._programs[code, kind]
            dispatcher = Dispatcher(with_changing_floats_as_inputs(lifted, earlier), self._built)
            earlier.append(lifted.program)
            if kind == "inference" and needs_no_wrapper(graph, examples):
                bare.append(dispatcher)
            return dispatcher

        wrapped = capture(module, examples, callee, runner)
        return bare[0].unboxed if bare else wrapped

    def _built(self, program: Program, args: Sequence[Any]) -> Function:
        function = self._build(program, self._options, args)
        return replaying(program, function) if self._cuda_graphs and not self._options.interpret else function

    def _in_pytorch(self, module: fx.GraphModule, device: torch.device) -> Callable[..., Any]:
        advice = "; interpret=True runs its kernels on the CPU, slowly" if device.type == "cpu" else ""
        problem = f"Nautilus compiles for CUDA GPUs, and these tensors are on {device.type}{advice}"
        if self._options.strict:
            raise NautilusError(f"{problem}. With strict=True the call does not fall back to PyTorch")
        if device.type not in self._warned_of:
            self._warned_of.add(device.type)
            warnings.warn(f"{problem}. The call runs in PyTorch", stacklevel=1)
        return module.forward
