"""What the forward pass saves: the cheapest set of tensors from which the backward pass can recompute the rest."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import networkx as nx
import sympy

from nautilus.ir.algebra import Definition, Opaque, Program, Step, View, axes_of
from nautilus.ir.build import cast, load, widen
from nautilus.ir.expr import Load, Reduce, Tensor, reduces, walk
from nautilus.schedules.products import is_contraction
from nautilus.training.expansive import compared_for_equality, is_copy
from nautilus.training.joint import Joint, arguments_of, live, results_of

READ, WRITTEN_AND_READ = 1, 2  # the passes over its bytes that saving a tensor adds


@dataclass(frozen=True)
class Halves:
    """`forward` returns outputs, what it saves, and `symbols`. `backward` takes `symbols`, `saved` and the tangents."""

    forward: Program
    backward: Program
    saved: tuple[Tensor | Opaque, ...]
    symbols: tuple[sympy.Symbol, ...]


def halves(joint: Joint, saved_by_eager: set[Tensor]) -> Halves:
    made = {tensor: step for step in joint.forward if isinstance(step, Definition | View) for tensor in step.writes}
    early = dict.fromkeys([*joint.inputs, *(value for step in joint.forward for value in results_of(step))])
    wanted = [value for step in joint.backward for value in arguments_of(step)] + list(joint.gradients)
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
    handed_out = with_bases(forward, joint.outputs).difference(saved_by_eager, joint.inputs)
    copies = {
        t: replace(t, name=joint.fresh(f"{t.name}_saved")) for t in saved if isinstance(t, Tensor) and t in handed_out
    }
    for tensor, copy in copies.items():  # the caller may change an output in place, as eager would let them
        written = max(place for place, step in enumerate(forward) if tensor in step.writes)
        forward.insert(written + 1, Definition(copy, widen(load(tensor, axes_of(tensor.shape)))))
    results = (
        *joint.outputs,
        *(copies.get(value, value) if isinstance(value, Tensor) else value for value in saved),
        *symbols,
    )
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


def with_bases(steps: Sequence[Step], values: Iterable[object]) -> set[Tensor]:
    """The tensors among `values`, and those of which they are views."""
    found = {value for value in values if isinstance(value, Tensor)}
    for step in reversed(steps):
        if isinstance(step, View) and step.tensor in found:
            found.add(step.base)
    return found


def _multiplies(step: Step) -> bool:
    return isinstance(step, Definition) and any(map(is_contraction, walk(step.body)))


def _recomputed(joint: Joint, made: dict[Tensor, Definition | View], wanted: list[Tensor]) -> set[Tensor]:
    """The tensors on the backward pass's side of a minimum cut."""
    in_memory = {step.base for step in made.values() if isinstance(step, View)}
    for step in joint.backward:
        if not isinstance(step, Definition):
            in_memory.update(step.reads)
        elif step.tensor in joint.sinks or _multiplies(step):
            in_memory.update(tensor for tensor in step.reads if tensor.dtype.is_floating_point)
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
                nodes = walk(step.body, enter=lambda node: not is_contraction(node))
                compared.update(node.tensor for node in nodes if isinstance(node, Load))
        result.append(step)
    return result[::-1]
