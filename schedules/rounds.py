"""Long chains of dependent reductions, as a Python loop leaves them, cut into rounds that are each searched once."""

from collections.abc import Iterator

from nautilus.ir.algebra import Definition
from nautilus.ir.expr import Reduce, Tensor, reduces, walk
from nautilus.schedules.dataflow import Dataflow

LONGEST_CHAIN = 6  # of reductions that each need the one before, as in a norm, a softmax and another norm
ROUND = 2  # as many as a repair can join in one pass
# The terms that can be summed in the time that it takes to read a byte.
TERMS_A_BYTE, PRODUCTS_A_BYTE, NARROW_PRODUCTS_A_BYTE = 5, 16, 130


def cut_rounds(flow: Dataflow) -> None:
    """Store what one round hands to the next, where that is least. Their operand too, if that is cheaper."""
    chained = _chained(flow)
    operands = {t for tensor in chained for t in flow.defined[tensor].reads if flow.is_inlined(t) and t not in chained}
    flow.stored.update(tensor for tensor in operands if _bytes_to_redo(flow, tensor) > _bytes(flow, tensor))
    live, start = list(_live(flow, chained)), 0
    while ends := _possible_ends(flow, chained, start):
        end = min(reversed(ends), key=lambda end: _bytes(flow, *live[end]))
        flow.stored.update(live[end])
        flow.handed_over.update(live[end])
        start = end + 1


def _reductions(step: Definition) -> list[Reduce]:
    return [node for node in walk(step.body) if isinstance(node, Reduce)]


def _is_pass(flow: Dataflow, tensor: Tensor) -> bool:
    """Whether it reduces. A result that is larger than any input, as that of all pairs, is an operand and no pass."""
    is_small = flow.size(tensor.numel) <= flow.largest_given
    return is_small and tensor not in flow.products and reduces(flow.defined[tensor].body)


def _chained(flow: Dataflow) -> list[Tensor]:
    """The definitions, in order, that lie in a chain which is too long, past its first reduction."""
    behind: dict[Tensor, int] = {}
    for tensor, step in flow.defined.items():
        behind[tensor] = _is_pass(flow, tensor) + max((behind[t] for t in step.reads if flow.is_inlined(t)), default=0)
    ahead = dict.fromkeys(flow.defined, 0)
    for tensor, step in reversed(flow.defined.items()):
        for source in filter(flow.is_inlined, step.reads):
            ahead[source] = max(ahead[source], ahead[tensor] + _is_pass(flow, tensor))
    return [t for t in flow.defined if behind[t] and behind[t] + ahead[t] > LONGEST_CHAIN]


def _live(flow: Dataflow, chained: list[Tensor]) -> Iterator[set[Tensor]]:
    """What is still needed after each definition."""
    live = set[Tensor]()
    for tensor in chained:
        live = {t for t in (*live, tensor) if max(flow.users[t], default=0) > flow.places[tensor]}
        yield live


def _possible_ends(flow: Dataflow, chained: list[Tensor], start: int) -> list[int]:
    """The places at which a round that begins at `start` may end. The last round has none."""
    depths: dict[Tensor, int] = {}
    ends: list[int] = []
    for place, tensor in enumerate(chained[start:], start):
        reads = filter(flow.is_inlined, flow.defined[tensor].reads)
        depths[tensor] = _is_pass(flow, tensor) + max((depths.get(t, 0) for t in reads), default=0)
        if depths[tensor] > ROUND:
            return ends
        if ends or depths[tensor]:
            ends.append(place)
    return []


def _bytes(flow: Dataflow, *tensors: Tensor) -> int:
    return sum(flow.size(tensor.numel) * tensor.dtype.itemsize for tensor in tensors)


def _cone(flow: Dataflow, tensor: Tensor) -> Iterator[Tensor]:
    seen, waiting = {tensor}, [tensor]
    while waiting:
        yield (tensor := waiting.pop())
        waiting += (new := [t for t in flow.defined[tensor].reads if flow.is_inlined(t) and t not in seen])
        seen.update(new)


def _bytes_to_redo(flow: Dataflow, tensor: Tensor) -> float:
    total = 0.0
    for part in _cone(flow, tensor):
        for node in _reductions(flow.defined[part]):
            rate = NARROW_PRODUCTS_A_BYTE if node.operands else PRODUCTS_A_BYTE
            total += flow.volume(node.body) / (rate if part in flow.products else TERMS_A_BYTE)
    return total
