"""Lifting a call without running it."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch._dynamo.convert_frame import register_bytecode_hook
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves, tree_map

from nautilus.frontend.capture import (
    GraphBreak,
    Pass,
    Runner,
    capture,
    changed_inputs,
    graph_break,
    leading_outputs,
    positions,
)
from nautilus.frontend.dispatch import undisturbed_random_state
from nautilus.frontend.entry import through_dynamo
from nautilus.frontend.lift import Lifted
from nautilus.frontend.nodes import fake_of
from nautilus.frontend.sources import Callee, expression
from nautilus.ir.algebra import Program


@dataclass(frozen=True)
class Argument:
    """One input of a program, and its `value` in the traced call.

    `source` is how the user would write it: a parameter or a part of one (`q`, `pair[0]`, `q.size()[1]`), or a
    module's attribute (`self.` and then its key in the state dict). It is None for anything else that the function
    captured: a global, a closure's variable, a constant tensor. Where the input is `on_host` and the source gives a
    Python float, the program takes `torch.tensor(number, dtype=torch.float64)`.
    """

    source: str | None
    value: Any


@dataclass(frozen=True)
class Returned:
    """A leaf of the result that is `outputs[position]` of the program."""

    position: int


@dataclass
class Traced:
    """A call as algebra.

    `programs` are the forward programs in running order, with an entry in `breaks` for each graph break between them.
    `backward` has their gradients' programs, if an argument requires a gradient. `parameters` names each positional
    argument. `arguments` has a list for each forward program, with an entry for each of its inputs.

    `result` is what the function returned, in the same containers. A leaf is `Returned` from the last program, an
    `Argument` that was handed back as it came, or a constant. So, given one program and no breaks, the function is

        def name(*parameters):
            outputs = program(*(argument.source for argument in arguments[0]))
            return result  # with outputs[leaf.position] for each Returned, and leaf.source for each Argument

    Arguments that are not tensors are baked into the programs, unless `arguments` lists them.
    """

    name: str
    parameters: tuple[str, ...]
    programs: list[Program] = field(default_factory=list)
    arguments: list[list[Argument]] = field(default_factory=list)
    backward: list[Program] = field(default_factory=list)
    breaks: list[GraphBreak] = field(default_factory=list)
    result: Any = None


def trace(
    function: Callable[..., Any],
    args: Sequence[Any],
    dynamic: bool | None = None,
    kwargs: Mapping[str, Any] | None = None,
    strict: bool = False,
) -> Traced:
    """Lift a call. Meta tensors will do. No captured operator changes a tensor or random state.

    Sizes are symbolic if `dynamic`, or where `torch._dynamo.mark_dynamic` says so. `strict` refuses a graph break.
    """
    callee, kwargs = Callee.of(function), kwargs or {}
    tracer = _Tracer(callee, Traced(callee.name, tuple(map(callee.parameter, range(len(args))))), {*kwargs})
    training = any(getattr(leaf, "requires_grad", False) for leaf in tree_leaves((args, kwargs)))
    obstacles = _obstacles()
    with (
        _leaving_no_compilations(),
        torch.set_grad_enabled(training and torch.is_grad_enabled()),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        _gradients_on_meta() if training else nullcontext(),
    ):
        result = through_dynamo(function, tracer.backend, bool(dynamic), strict, falls_back=False)(*args, **kwargs)
    if not tracer.traced.breaks:  # a break that comes before any operator ends no graph
        tracer.traced.breaks += [GraphBreak(text.strip().partition("\n")[0], "") for text in _obstacles() - obstacles][
            :1
        ]
    given = {id(arg): name for name, arg in (*zip(tracer.traced.parameters, args, strict=True), *kwargs.items())}

    def leaf(value: Any) -> Any:
        if id(value) in tracer.returned:
            return Returned(tracer.returned[id(value)][0])
        return Argument(given.get(id(value)), value) if isinstance(value, torch.Tensor) else value

    tracer.traced.result = tree_map(leaf, result)
    return tracer.traced


def _obstacles() -> Counter[str]:
    """What Dynamo has failed to follow in this process."""
    return counters["graph_break"] + counters["unimplemented"]


@dataclass
class _Tracer:
    """A Dynamo backend that takes notes. `returned` has the last graph's results by identity, with their positions."""

    callee: Callee
    traced: Traced
    keywords: set[str]
    returned: dict[int, tuple[int, Any]] = field(default_factory=dict)

    def backend(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        inputs, broken = module.graph.find_nodes(op="placeholder"), graph_break(module)
        sources = [self._source(node) for node in inputs]
        forward: list[tuple[Lifted, fx.GraphModule, set[int], int]] = []

        def runner(lifted: Lifted, kind: Pass, graph: fx.GraphModule) -> Runner:
            if kind == "backward":
                self.traced.backward.append(lifted.program)
            else:
                changed = {positions(graph)[node] for node in changed_inputs(graph)}
                forward.append((lifted, graph, changed, leading_outputs()))
            return lambda args: graph(*args)

        compiled = capture(module, examples, self.callee, runner)
        lifted, graph, changed, first_output = forward[0]

        def run(*args: Any) -> Any:
            places = positions(graph)
            found = [places.get(node) for node in graph.graph.find_nodes(op="placeholder")]
            arguments = [Argument(None, None) if at is None else Argument(sources[at], args[at]) for at in found]
            self.traced.programs.append(lifted.program)
            self.traced.arguments.append(arguments + [Argument(None, constant) for constant in lifted.constants])
            if broken:
                # The code that follows may look at the values.
                self.traced.breaks.append(broken)
                with undisturbed_random_state(lifted.device):
                    outputs = compiled(*(arg.clone() if at in changed else arg for at, arg in enumerate(args)))
            else:
                outputs = [_stand_in(fake_of(node)) for node in tree_leaves(module.graph.output_node().args)]
            self.returned = {id(value): (at, value) for at, value in enumerate(outputs, first_output)}
            return outputs

        return run

    def _source(self, placeholder: fx.Node) -> str | None:
        text = expression(placeholder, self.callee)
        root = re.split(r"\W", text)[0]
        known = root in self.traced.parameters or root in self.keywords or (root == "self" and "__" not in text)
        return text if known else None


@contextmanager
def _leaving_no_compilations() -> Iterator[None]:
    """What was compiled only to be traced must not count towards Dynamo's limit for the user's functions."""
    frames: list[CodeType] = []
    try:
        with register_bytecode_hook(lambda code, _: frames.append(code)):
            yield
    finally:
        for code in frames:
            torch._C._dynamo.eval_frame.reset_code(code)


@contextmanager
def _gradients_on_meta() -> Iterator[None]:
    """A composite operator that has a meta kernel too, such as `nll_loss`, loses its gradient on meta tensors."""
    keys = torch._C.DispatchKey
    kernels = {
        operator: operator.py_kernels.pop(keys.Meta)
        for operator in torch._decomp.decomposition_table
        if isinstance(operator, torch._ops.OpOverload)
        and keys.Meta in operator.py_kernels
        and operator._can_decompose()
    }
    try:
        for operator in kernels:
            operator._dispatch_cache.clear()
        yield
    finally:
        for operator, kernel in kernels.items():
            operator.py_impl(keys.Meta)(kernel)


def _stand_in(fake: Any) -> Any:
    """An uninitialised value like `fake`. Its memory is never touched."""
    if isinstance(fake, torch.Tensor):
        shape, strides = ([_stand_in(n) for n in sizes] for sizes in (fake.shape, fake.stride()))
        return torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)
    return (fake.node.hint or 0) if isinstance(fake, torch.SymInt | torch.SymFloat | torch.SymBool) else fake
