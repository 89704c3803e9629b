"""From Dynamo's graph, through AOTAutograd, to lifted programs for the forward and the backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor

from nautilus.errors import NautilusError
from nautilus.frontend.composites import prepare
from nautilus.frontend.decompositions import decompositions
from nautilus.frontend.guards import guard_overlaps, guard_signs_of_zero
from nautilus.frontend.lift import Lifted, lift
from nautilus.frontend.nodes import fake_of
from nautilus.frontend.partition import repartition
from nautilus.frontend.sources import Callee, holds_float, short_name, source_of

Pass = Literal["inference", "forward", "backward"]
Runner = Callable[[list[Any]], Sequence[Any]]  # takes the graph's arguments, and may empty the list to free them


def capture(
    module: fx.GraphModule,
    examples: Sequence[Any],
    callee: Callee,
    runner: Callable[[Lifted, Pass, fx.GraphModule], Runner],
) -> Callable[..., Any]:
    """What Dynamo calls in place of `module`. `runner` says how to run each ATen graph, given its lifted form."""
    inputs = module.graph.find_nodes(op="placeholder")
    names: dict[str, str] = {}  # the backward graph knows saved inputs by their names in the forward graph
    floats: set[str] = set()
    programs: dict[Pass, Lifted] = {}
    kinds: set[Pass] = set()

    def name_inputs(graph: fx.GraphModule) -> None:
        originals = {node.name: inputs[at] for node, at in positions(graph).items()}
        names.update({name: short_name(node, callee) for name, node in originals.items()})
        floats.update(name for name, node in originals.items() if holds_float(node))

    def lifted(kind: Pass, graph: fx.GraphModule) -> Lifted:
        name = f"{callee.name}_backward" if kind == "backward" else callee.name
        return lift(graph, name, names, frozenset(floats), kind == "inference")

    def partition(joint: fx.GraphModule, args: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        forward, backward = default_partition(joint, args, **options)
        name_inputs(forward)
        if both := repartition(forward, backward, options["num_fwd_outputs"], partial(lifted, "forward")):
            programs["forward"], programs["backward"] = both
        return forward, backward

    def compiler(kind: Pass, graph: fx.GraphModule, _: Any) -> Runner:
        kinds.add(kind)
        if kind != "backward":
            name_inputs(graph)
            _guard_changed_inputs(inputs, graph)
        if kind == "forward":
            # We never write over saved tensors. Left listed as ours to reuse, they would forbid `retain_graph`.
            (_metadata().bw_donated_idxs or []).clear()
        run = runner(programs.get(kind) or lifted(kind, graph), kind, graph)
        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    prepare(module)
    guard_signs_of_zero()
    stages = aot_autograd(
        inference_compiler=partial(compiler, "inference"),
        fw_compiler=partial(compiler, "forward"),
        bw_compiler=partial(compiler, "backward"),
        partition_fn=partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    # PyTorch's search for common subexpressions would make one draw of two equal calls to `randn_like`.
    with torch._functorch.config.patch(cse=False):
        compiled: Callable[..., Any] = stages(module, examples)
    # Dynamo 2.11 remembers by name which floats had to become constants, and would do the same to other functions'.
    TensorifyState.clear()
    return _refusing_double_backward(compiled) if "forward" in kinds else compiled


def _refusing_double_backward(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """AOTAutograd refuses only by way of saved inputs. Of a gradient made from other tensors it drops the gradient."""

    def refuse(_: Any) -> None:
        if torch.is_grad_enabled():
            raise NautilusError(
                "a compiled function has no double backward, so create_graph=True cannot pass through it"
            )

    def call(*args: Any) -> Any:
        outputs = compiled(*args)
        for node in {node for output in outputs if (node := getattr(output, "grad_fn", None))}:
            node.register_prehook(refuse)
        return outputs

    return call


def positions(graph: fx.GraphModule) -> dict[fx.Node, int]:
    """For each input of an ATen graph, its place among Dynamo's. The base of overlapping inputs has the first's."""
    found = {}
    for node in graph.graph.find_nodes(op="placeholder"):
        description = node.meta.get("desc")
        while hasattr(description, "base_of"):
            description = description.base_of
        if type(description).__name__ == "PlainAOTInput":
            found[node] = description.idx
    return found


def changed_inputs(graph: fx.GraphModule) -> list[fx.Node]:
    """The inputs of the forward graph being compiled that the call changes."""
    metadata = _metadata()
    nodes = graph.graph.find_nodes(op="placeholder")[len(metadata.tokens) :]
    return [node for node, info in zip(nodes, metadata.input_info, strict=False) if info.mutates_data]


def leading_outputs() -> int:
    """How many outputs the forward graph being compiled has before those of Dynamo's graph."""
    return len(_metadata().tokens) + int(_metadata().num_mutated_inp_runtime_indices)


def _metadata() -> Any:
    return TracingContext.get().fw_metadata


def _guard_changed_inputs(inputs: Sequence[fx.Node], graph: fx.GraphModule) -> None:
    places = positions(graph)
    changed = {inputs[places[node]] for node in changed_inputs(graph) if node in places}
    tensors = [
        node
        for node in inputs
        if isinstance(fake_of(node), FakeTensor)
        and fake_of(node).layout == torch.strided
        and source_of(node) is not None
        and not holds_float(node)
    ]
    guard_overlaps([source_of(node) for node in tensors], [at for at, node in enumerate(tensors) if node in changed])


@dataclass(frozen=True)
class GraphBreak:
    """Python code that Dynamo could not follow. `line` is the user's."""

    reason: str
    line: str

    def __str__(self) -> str:
        return f"graph break: {self.reason}" + (f" ({self.line})" if self.line else "")


def graph_break(module: fx.GraphModule) -> GraphBreak | None:
    """Why Dynamo ended this graph before the function's end, if it did."""
    cause = getattr(module, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return None
    line = "".join(f"{frame.filename}:{frame.lineno}: {frame.line}" for frame in cause.user_stack[-1:])
    return GraphBreak(cause.reason.strip().partition("\n")[0], line)
