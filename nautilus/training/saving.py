"""What the forward pass saves: the cheapest set of tensors from which the backward pass can recompute the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import networkx as nx
import sympy
from torch.utils._pytree import tree_leaves

from nautilus.ir.algebra import Call, Definition, Opaque, Program, Step, View
from nautilus.ir.build import cast, widen
from nautilus.ir.expr import Reduce, Tensor, walk
from nautilus.schedules.products import is_contraction
from nautilus.training.expansive import compared_for_equality, is_copy
from nautilus.training.joint import Joint, live, reduces

# Passes over a saved tensor's bytes. An output is dear because saving it forbids the caller to change it in place.
READ, WRITTEN_AND_READ, HANDED_OUT = 1, 2, 4


@dataclass(frozen=True)
class Halves:
    """`forward` returns the joint's outputs, `saved` and `symbols`. `backward` takes `symbols`, `saved` and tangents."""

    forward: Program
    backward: Program
    saved: tuple[Tensor | Opaque, ...]
    symbols: tuple[sympy.Symbol, ...]


def halves(joint: Joint) -> Halves:
    made = {tensor: step for step in joint.forward if isinstance(step, Definition | View) for tensor in step.writes}
    early = dict.fromkeys([*joint.inputs, *(value for step in joint.forward for value in _results(step))])
    wanted = [value for step in joint.backward for value in _arguments(step)] + list(joint.gradients)
    wanted = [value for value in dict.fromkeys(wanted) if isinstance(value, Tensor | Opaque) and value in early]
    again = _recomputed(joint, made, [value for value in wanted if isinstance(value, Tensor)])
    needed = {*wanted, *(tensor for source in again for tensor in made[source].reads)}
    saved = tuple(
        value for value in early if value in needed and value not in again and isinstance(value, Tensor | Opaque)
    )
    forward = _with_kept_roundings(joint.forward, needed)
    made = {step.tensor: step for step in forward if isinstance(step, Definition | View) and step.tensor in again}

    def with_sources(reads: list[Tensor]) -> Iterator[Step]:
        for tensor in reads:
            if step := made.pop(tensor, None):
                yield from (*with_sources(step.reads), step)

    backward = [new for step in joint.backward for new in (*with_sources(step.reads), step)]
    backward += with_sources(list(made))
    symbols = tuple(joint.bucket.hints)
    results = (*joint.outputs, *saved, *symbols)
    return Halves(
        Program(joint.name, joint.inputs, tuple(live(forward, results)), results, joint.bucket),
        Program(
            f"{joint.name}_backward",
            (*symbols, *saved, *joint.tangents),
            tuple(backward),
            joint.gradients,
            joint.bucket,
        ),
        saved,
        symbols,
    )


def _results(step: Step) -> list[Tensor | Opaque]:
    return [result for result in step.results if result] if isinstance(step, Call) else list(step.writes)


def _arguments(step: Step) -> list[object]:
    return tree_leaves((step.function, step.args, step.kwargs)) if isinstance(step, Call) else list(step.reads)


def _multiplies(step: Step) -> bool:
    return isinstance(step, Definition) and any(map(is_contraction, walk(step.body)))


def _recomputed(joint: Joint, made: dict[Tensor, Definition | View], wanted: list[Tensor]) -> set[Tensor]:
    """The tensors on the backward pass's side of a minimum cut."""
    in_memory = {step.base for step in made.values() if isinstance(step, View)}
    for step in joint.backward:
        if not isinstance(step, Definition) or step.tensor in joint.sinks or _multiplies(step):
            in_memory.update(step.reads)
        in_memory.update(compared_for_equality(step))

    def is_cheap(step: Definition | View) -> bool:
        if isinstance(step, View):
            return True
        if step.tensor not in joint.definitions or reduces(step.body):
            return False
        if step.tensor in in_memory:
            return not step.reads or (
                is_copy(step)
                and step.reads[0].shape == step.tensor.shape
                and step.reads[0].strides == step.tensor.strides
            )
        # Reading two tensors costs more than reading their sum, and sums of sums would reach back to the first layer.
        return sum(t.numel == step.tensor.numel and t.dtype.is_floating_point for t in step.reads) < 2

    flow: nx.DiGraph[object] = nx.DiGraph()
    flow.add_nodes_from(("forward", "backward"))
    flow.add_edges_from(((tensor, "read"), "backward") for tensor in wanted)
    cheap, waiting = set[Tensor](), list(wanted)
    while waiting:
        if (tensor := waiting.pop()) in flow and flow.out_degree(tensor):
            continue
        passes = WRITTEN_AND_READ if tensor in made and not _multiplies(made[tensor]) else READ
        if tensor in made and is_cheap(made[tensor]):
            cheap.add(tensor)
            flow.add_edges_from(((source, "read"), tensor) for source in made[tensor].reads)
            waiting += made[tensor].reads
            passes = HANDED_OUT if tensor in joint.outputs else WRITTEN_AND_READ
        else:
            flow.add_edge("forward", tensor)
        size = max(joint.bucket.typical(tensor.numel), 1) * tensor.dtype.itemsize
        flow.add_edge(
            tensor, (tensor, "read"), **({} if isinstance(made.get(tensor), View) else {"capacity": passes * size})
        )
    _, (_, late) = nx.minimum_cut(flow, "forward", "backward")
    again, waiting = set[Tensor](), list(wanted)
    while waiting:
        if (tensor := waiting.pop()) in cheap and tensor in late and tensor not in again:
            again.add(tensor)
            waiting += made[tensor].reads
    return again


def _with_kept_roundings(steps: tuple[Step, ...], shared: set[object]) -> list[Step]:
    """A saved maximum must be that of the very values which the backward pass sees, so those round as in eager."""
    compared, result = set[Tensor](), list[Step]()
    for step in reversed(steps):
        if isinstance(step, Definition):
            reductions = [node for node in walk(step.body) if isinstance(node, Reduce)]
            if step.tensor in compared and step.tensor in shared:
                step = replace(step, body=widen(cast(step.body, step.tensor.dtype)))
            if any(node.op in ("max", "min") for node in reductions) or (step.tensor in compared and not reductions):
                compared.update(step.reads)
        result.append(step)
    return result[::-1]
