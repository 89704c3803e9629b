"""Work that would be done more than once, and when it is cheaper to store its result."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate, islice

from nautilus.ir.algebra import Call, Definition, Step, Update
from nautilus.ir.expr import Axis, Map, Reduce, Tensor, in_order, walk
from nautilus.ir.ops import OPERATORS
from nautilus.schedules.dataflow import Dataflow, is_copy

SMALL = 1 << 20  # elements that take about as long to move as a kernel takes to start
LARGEST_TABLE = 1 << 22  # that is worth storing although it is larger than what it is made from
MANY_KERNELS, MANY_SOURCES = 3, 3


@dataclass(frozen=True)
class _Siblings:
    """Results with no product in them over some axes. With no product between them either, they share a kernel."""

    products_before: int
    span: frozenset[Axis]

    def lies_in(self, other: object) -> bool:
        return isinstance(other, _Siblings) and self.products_before == other.products_before and self.span < other.span

    def __str__(self) -> str:
        return f"{self.products_before} {in_order(self.span)}"


# Where a value is needed: in an operand of a heavy product, in the kernel of the step at some place, or among siblings.
Sink = Tensor | int | _Siblings


def cut_shared_products(flow: Dataflow) -> None:
    """A product that several regions need is stored, unless it is larger than what it is made from."""
    sinks: dict[Tensor, set[object]] = defaultdict(set)
    for place in reversed(range(len(flow.steps))):
        step = flow.steps[place]
        own: set[object] = {place}
        if isinstance(step, Definition):
            tensor = step.tensor
            is_small = tensor in flow.products and not flow.is_expansive(tensor)
            if is_small and len(sinks[tensor]) > 1 + flow.is_shallow(tensor):
                flow.stored.add(flow.end_of_epilogue(tensor))
            own = {tensor.shape} if tensor in flow.stored else set(islice(sinks[tensor], 2))
        for tensor in flow.reads[place]:
            sinks[tensor] |= own


@dataclass(frozen=True)
class _Cone:
    """A definition with the unstored ones behind it."""

    sources: tuple[Tensor, ...]  # the largest few of the stored tensors that it reads
    costly: int = 0  # the elements of the largest step that gathers or calls a special function, if none reduces
    reduces: bool = False
    computes: bool = False
    has_product: bool = False


def _cones(flow: Dataflow) -> dict[Tensor, _Cone]:
    cones: dict[Tensor, _Cone] = {}
    for tensor, step in flow.defined.items():
        parts = [cones[t] if flow.is_inlined(t) else _Cone((t,)) for t in step.reads]
        maps = (node.op for node in walk(step.body) if isinstance(node, Map))
        costly = any(op == "checked" or (OPERATORS[op].special and op != "div") for op in maps)
        narrows = any(t.dtype.itemsize > tensor.dtype.itemsize for t in step.reads)
        reduces = terms_reduced(flow, step) > 0 or any(part.reduces for part in parts)
        sources = dict.fromkeys(source for part in parts for source in part.sources)
        cones[tensor] = _Cone(
            tuple(sorted(sources, key=lambda source: -flow.size(source.numel))[:MANY_SOURCES]),
            0 if reduces else max([costly * flow.size(tensor.numel), *(part.costly for part in parts)]),
            reduces,
            costly or not is_copy(step) or narrows or any(part.computes for part in parts),
            tensor in flow.products or any(part.has_product for part in parts),
        )
    return cones


def cut_shared_maps(flow: Dataflow) -> None:
    """Work with no product in it is stored where several kernels would pay more to repeat it."""
    cones = _cones(flow)
    sinks: dict[Tensor, set[Sink]] = defaultdict(set)
    before = list(accumulate(isinstance(step, Call) or step.tensor in flow.products for step in flow.steps))
    for place in reversed(range(len(flow.steps))):
        step = flow.steps[place]
        own: set[Sink] = {place}
        operands = set[Tensor]()
        if isinstance(step, Definition):
            tensor, own = step.tensor, _few(sinks[step.tensor])
            if _is_worth_storing(flow, step, cones[tensor], len(own), any(isinstance(sink, Tensor) for sink in own)):
                flow.stored.add(tensor)
            if tensor in flow.stored:
                own = {place if cones[tensor].has_product else _Siblings(before[place], span_of(step))}
            elif cones[tensor].has_product:  # that operand is computed in the kernel, whatever else is stored
                own = {flow.places[sink] if isinstance(sink, Tensor) else sink for sink in own}
            elif _repeats(flow, step) and any(isinstance(sink, Tensor) for sink in own):
                own |= {place}  # the product would compute its operand for each repeat
            if tensor in flow.products and flow.is_heavy(tensor):
                operands = {operand.tensor for operand in flow.operands(tensor)}
        elif isinstance(step, Update) and not any(
            flow.is_inlined(t) and cones[t].has_product for t in flow.reads[place]
        ):
            own = {_Siblings(before[place], span_of(step))}
        for tensor in flow.reads[place]:
            sinks[tensor] |= {step.writes[0]} if tensor in operands else own


def _repeats(flow: Dataflow, step: Definition) -> bool:
    return is_copy(step) and flow.size(step.tensor.numel) > flow.size(step.reads[-1].numel)


def span_of(step: Definition | Update) -> frozenset[Axis]:
    return frozenset(axis for axis in step.axes if axis.size != 1)


def _few(sinks: set[Sink]) -> set[Sink]:
    """Enough of the distinct kernels to tell that there are many, and whether one is a heavy product."""
    distinct = (s for s in sinks if not (isinstance(s, _Siblings) and any(map(s.lies_in, sinks))))
    return set(sorted(distinct, key=lambda sink: (not isinstance(sink, Tensor), str(sink)))[:MANY_KERNELS])


def _is_worth_storing(flow: Dataflow, step: Definition, cone: _Cone, kernels: int, feeds_heavy: bool) -> bool:
    if kernels < 2 or cone.has_product or not step.tensor.dtype.is_floating_point:
        return False  # a mask stays written out, since the bounds of loops are read from it
    source = step.reads[-1] if is_copy(step) else None
    if source and flow.is_inlined(source) and source.dtype.itemsize <= step.tensor.dtype.itemsize:
        return False  # what it copies is no larger
    elements = flow.size(step.tensor.numel)
    sizes = [flow.size(source.numel) for source in cone.sources]
    expansive = elements >= 2 * sum(sizes)
    if terms_reduced(flow, step) > SMALL and not expansive:
        return True
    users = (flow.steps[place] for place in flow.users[step.tensor])
    if all(terms_reduced(flow, user) and user.writes[0] not in flow.products for user in users):
        return False  # the terms of a sum are needed once
    if feeds_heavy and cone.computes and not expansive:
        return True
    if elements > SMALL and sizes.count(elements) >= MANY_SOURCES:
        return True
    most = LARGEST_TABLE if feeds_heavy else SMALL
    return kernels >= MANY_KERNELS and elements <= min(cone.costly, most)


def terms_reduced(flow: Dataflow, step: Step) -> int:
    """The number of terms in the step's largest reduction."""
    nodes = walk(step.body) if isinstance(step, Definition) else ()
    return max((flow.volume(node.body) for node in nodes if isinstance(node, Reduce)), default=0)
