"""Cutting AOTAutograd's joint graph in two, by way of the algebra.

PyTorch's plain partitioner first saves what eager would. It also settles activation checkpointing, random state and
side effects. Its two graphs are lifted as one, and `nautilus.training` chooses anew what passes between them.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx
from torch._guards import detect_fake_mode

from nautilus import training
from nautilus.errors import NautilusError
from nautilus.frontend.lift import Lifted
from nautilus.frontend.nodes import fake_of
from nautilus.ir.algebra import Call, Opaque, Step, View
from nautilus.ir.expr import Tensor
from nautilus.schedules.storage import mutated_by

aten = torch.ops.aten
_BOUNDARY = "the forward pass ends here"


def repartition(
    forward: fx.GraphModule, backward: fx.GraphModule, outputs: int, lift: Callable[[fx.GraphModule], Lifted]
) -> tuple[Lifted, Lifted] | None:
    """The two programs, with the graphs changed to their signatures. None if the graphs must stay as they are.

    `outputs` counts the results of `forward` that come before what it saves.
    """
    saved = _results(forward)[outputs:]
    for module in (forward, backward):
        _describe_tuples(module.graph)
    if not all(map(_is_plain, saved)) or _hooks_rewrite_graphs():
        return None
    lifted = lift(_joined(forward, backward, outputs, saved))
    given = forward.graph.find_nodes(op="placeholder")
    joint = _joint(lifted, len(given), outputs)
    if _backward_changes_forward(joint):
        return None
    halves = training.split(joint)
    # Constants are arguments of both programs, and so are not saved.
    constants = joint.inputs[len(given) :]
    kept = [value for value in halves.saved if value not in constants]
    changed = {tensor for step in joint.forward for tensor in mutated_by(step)}.intersection(joint.inputs)
    only_tensors = all(isinstance(fake_of(node), torch.Tensor) for node in saved)
    if not changed.isdisjoint(kept) or (not only_tensors and any(isinstance(value, Opaque) for value in kept)):
        return None
    results = halves.forward.outputs
    first = replace(halves.forward, outputs=(*results[:outputs], *(v for v in results[outputs:] if v not in constants)))
    second = replace(halves.backward, inputs=(*halves.symbols, *kept, *joint.tangents, *constants))
    nodes = dict(zip(joint.inputs, given, strict=False))
    stand_ins = _save_instead(forward, outputs, kept, halves.symbols, nodes, lifted)
    _take_instead(backward, len(saved), [*stand_ins[len(kept) :], *stand_ins[: len(kept)]])
    return replace(lifted, program=first), replace(lifted, program=second)


def _results(module: fx.GraphModule) -> list[Any]:
    results: Any = module.graph.output_node().args[0]
    return list(results)


def _describe_tuples(graph: fx.Graph) -> None:
    """The calls by which a checkpoint repeats its random draws come with no example of the tuple that they return."""
    for node in reversed(graph.nodes):
        if "val" not in node.meta and isinstance(parts := fake_of(node), tuple):
            node.meta["val"] = parts


def _is_plain(saved: Any) -> bool:
    if not isinstance(saved, fx.Node) or saved.meta.get("saved_tensor_with_no_vc_check"):
        return False
    return isinstance(fake_of(saved), torch.Tensor | torch.SymInt | torch.SymFloat)


def _hooks_rewrite_graphs() -> bool:
    """AOTAutograd adds saved-tensor hooks that are graphs themselves to the two graphs, after they are cut."""
    return any(
        isinstance(hook, fx.GraphModule) for hook in torch._C._autograd._top_saved_tensors_default_hooks(True) or ()
    )


def _joined(
    forward: fx.GraphModule, backward: fx.GraphModule, outputs: int, saved: Sequence[fx.Node]
) -> fx.GraphModule:
    """One graph from the inputs and tangents to the outputs and gradients, with a call that marks the boundary."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    received = backward.graph.find_nodes(op="placeholder")
    for node in (*forward.graph.find_nodes(op="placeholder"), *received[len(saved) :]):
        copies[node] = graph.node_copy(node)
    graph.graph_copy(forward.graph, copies)
    results = [copies.get(result, result) for result in _results(forward)[:outputs]]
    graph.call_function(operator.is_, (_BOUNDARY, results))
    numbers_first = sorted(saved, key=lambda node: isinstance(fake_of(node), torch.Tensor))
    copies.update(zip(received, map(copies.__getitem__, numbers_first), strict=False))
    graph.graph_copy(backward.graph, copies)
    gradients = [copies.get(result, result) for result in _results(backward)]
    primals = forward.graph.find_nodes(op="placeholder")
    if len(primals) == len(gradients):
        gradients = [
            _laid_out_like(graph, gradient, primal) for gradient, primal in zip(gradients, primals, strict=True)
        ]
    graph.output((*results, *gradients))
    attributes = {
        str(node.target): operator.attrgetter(str(node.target))(module)
        for module in (forward, backward)
        for node in module.graph.find_nodes(op="get_attr", sort=False)
    }
    return fx.GraphModule(attributes, graph)


def _laid_out_like(graph: fx.Graph, gradient: Any, primal: fx.Node) -> Any:
    """A transposed gradient of a contiguous tensor would be copied by whoever takes it, so it is made contiguous."""
    fake, wanted = fake_of(gradient) if isinstance(gradient, fx.Node) else None, fake_of(primal)
    if not all(isinstance(x, torch.Tensor) and x.layout == torch.strided for x in (fake, wanted)) or fake is None:
        return gradient
    if fake.ndim < 2 or str(fake.stride(-2)) != "1" or str(fake.stride(-1)) == "1" or str(wanted.stride(-1)) != "1":
        return gradient
    copy = graph.call_function(aten.clone.default, (gradient,), {"memory_format": torch.contiguous_format})
    with detect_fake_mode(fake):  # type: ignore[union-attr]
        copy.meta = {**gradient.meta, "val": fake.clone(memory_format=torch.contiguous_format)}
    return copy


def _joint(lifted: Lifted, inputs: int, outputs: int) -> training.Joint:
    program = lifted.program
    end = next(n for n, step in enumerate(program.steps) if isinstance(step, Call) and step.args[:1] == (_BOUNDARY,))
    results, gradients = program.outputs[:outputs], program.outputs[outputs:]

    def is_result(step: Step) -> bool:  # the view by which an output is told from an equal one is made last of all
        return isinstance(step, View) and step.tensor in results

    rest = program.steps[end + 1 :]
    last = len(program.inputs) - len(lifted.constants)
    return training.Joint(
        program.name,
        (*program.inputs[:inputs], *program.inputs[last:]),
        program.inputs[inputs:last],
        (*program.steps[:end], *filter(is_result, rest)),
        tuple(step for step in rest if not is_result(step)),
        results,
        gradients,
        program.bucket,
    )


def _backward_changes_forward(joint: training.Joint) -> bool:
    early = {*joint.inputs, *(tensor for step in joint.forward for tensor in step.writes)}
    return any(not early.isdisjoint(mutated_by(step)) for step in joint.backward)


def _save_instead(
    forward: fx.GraphModule,
    outputs: int,
    values: Sequence[Tensor | Opaque],
    symbols: Sequence[sympy.Symbol],
    inputs: dict[Any, fx.Node],
    lifted: Lifted,
) -> list[fx.Node]:
    """Make `forward` return a stand-in for each of `values` and `symbols`. AOTAutograd only counts and sorts them."""
    graph, end = forward.graph, forward.graph.output_node()
    fakes = [fake_of(node) for node in inputs.values()]
    number = next((n for fake in fakes for n in _numbers(fake) if isinstance(n, torch.SymInt)), None)

    def stand_in(value: Any) -> fx.Node:
        if value in inputs:
            return inputs[value]
        if isinstance(value, sympy.Symbol):
            node = graph.call_function(int, (lifted.program.bucket.hints[value],))
            node.meta["val"] = number
            return node
        shape = [lifted.program.bucket.typical(size) for size in getattr(value, "shape", ())]
        options = {"dtype": getattr(value, "dtype", None), "device": lifted.device}
        node = graph.call_function(aten.empty.memory_format, (shape,), options)
        with detect_fake_mode(fakes):  # type: ignore[union-attr]
            node.meta["val"] = aten.empty.memory_format(shape, **options)
        return node

    with graph.inserting_before(end):
        nodes = [stand_in(value) for value in (*values, *symbols)]
    end.args = ((*_results(forward)[:outputs], *nodes),)
    forward.recompile()
    return nodes


def _numbers(fake: Any) -> tuple[Any, ...]:
    return (*fake.shape, *fake.stride()) if isinstance(fake, torch.Tensor) and fake.layout == torch.strided else (fake,)


def _take_instead(backward: fx.GraphModule, received: int, saved: Sequence[fx.Node]) -> None:
    """Make `backward` a signature alone, which takes `saved` in place of its first `received` arguments."""
    graph, end = fx.Graph(), backward.graph.output_node()
    for number, node in enumerate(saved):
        graph.placeholder(f"saved_{number}").meta["val"] = fake_of(node)
    for node in backward.graph.find_nodes(op="placeholder")[received:]:
        graph.node_copy(node)

    def refused(gradient: fx.Node) -> fx.Node:
        node = graph.call_function(_refuse)
        node.meta["val"] = fake_of(gradient)
        return node

    graph.output(fx.map_arg(end.args[0], refused)).meta = end.meta
    backward.graph = graph


def _refuse() -> None:
    raise NautilusError("this backward pass exists only as Nautilus's kernels, so compiled autograd cannot trace it")
