"""Values that meet a copy of themselves, as in `y >= y.topk(k).values[:, -1:]`, and have to equal it.

Computed twice, a value may differ in its last bits. And a 16-bit one may stay wider than eager keeps it.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch

from nautilus.ir.algebra import Definition, Update
from nautilus.ir.build import cast, widen
from nautilus.ir.expr import Const, Expr, Load, Reduce, Series, Tensor, is_const, is_map, reduces, tensors_read, walk
from nautilus.schedules.dataflow import Dataflow
from nautilus.schedules.products import stored_value

COMPARISONS = "eq", "ne", "lt", "le"
EXACT = {"cast", "bitcast", "where", "abs", "neg", "max", "min"}


def cut_compared_copies(flow: Dataflow) -> None:
    """A computed tensor is stored if both sides of a comparison are picked from it.

    Elementwise work is still done again beside its own maximum, since it has no order of adding to differ in.
    """
    origins: dict[Tensor, set[Tensor]] = {}  # the computed tensors whose elements a definition may hold
    summed = set[Tensor]()

    def picked_from(side: Expr) -> set[Tensor]:
        return set[Tensor]().union(*(origins.get(tensor, ()) for tensor in tensors_read(side)))

    for tensor, step in flow.defined.items():
        nodes = list(walk(step.body))
        for left, right in filter(None, (_compared(flow, node) for node in nodes)):
            flow.stored |= picked_from(left) & picked_from(right)
        computing = list(filter(computes, nodes))
        if any(isinstance(node, Reduce | Series) for node in computing) or summed.intersection(flow.inlined_in(step)):
            summed.add(tensor)
        is_real = tensor.dtype.is_floating_point
        if tensor.dtype == torch.bool or ((computing or reduces(step.body)) and not is_real):
            origins[tensor] = set()
        elif computing:
            origins[tensor] = {tensor}
        elif reduces(step.body):  # an extreme, which is one of its terms
            origins[tensor] = {tensor} | (picked_from(step.body) & summed)
        else:
            origins[tensor] = picked_from(step.body)


def _compared(flow: Dataflow, node: Expr) -> tuple[Expr, ...]:
    """The two real tensors that a node compares, also by the sign of their difference."""
    if not is_map(node, *COMPARISONS) or not node.args[0].dtype.is_floating_point:
        return ()
    if _compares_tensors(node):
        return node.args
    signed = [stored_value(side) for side in node.args if not is_const(side, 0)]
    if len(signed) == 1 and isinstance(signed[0], Load) and signed[0].tensor in flow.defined:
        difference = flow.defined[signed[0].tensor].body
        return difference.args if is_map(difference, "sub") else ()
    return ()


def computes(node: Expr) -> bool:
    """Whether it gives a real number that is not just one of its operands."""
    if not node.dtype.is_floating_point or isinstance(node, Load | Const):
        return False
    return getattr(node, "op", None) not in EXACT


def round_what_must_agree(flow: Dataflow) -> None:
    """Rounds what is stored or sorted and also read as it is, and what is compared with another tensor.

    That tensor may hold a copy, as a threshold from `topk` does, even one that another graph made.
    """
    steps = [step for step in flow.steps if isinstance(step, Definition | Update)]
    nodes = list(walk(*(step.body for step in steps)))
    narrow = (step for step in steps if step.tensor in flow.stored and step.tensor.dtype.itemsize == 2)
    copies = [step.body for step in narrow if flow.users.get(step.tensor)]
    copies += [node.args[0] for node in nodes if is_map(node, "bitcast")]
    shared = {tensor for tensor in _copied_in(flow, copies) if len(flow.users[tensor]) > 1}
    for tensor in shared | _copied_in(flow, (side for node in filter(_compares_tensors, nodes) for side in node.args)):
        step = flow.defined[tensor]
        rounded = replace(step, body=widen(cast(step.body, tensor.dtype)))
        flow.defined[tensor] = flow.steps[flow.places[tensor]] = rounded


def _compares_tensors(node: Expr) -> bool:
    """A test against a constant does not, nor one for NaN."""
    if not is_map(node, *COMPARISONS):
        return False
    return node.args[0] is not node.args[1] and not any(isinstance(side, Const) for side in node.args)


def _copied_in(flow: Dataflow, values: Iterable[Expr]) -> set[Tensor]:
    """The unstored 16-bit tensors whose elements the values are."""
    pending, seen = list(values), set[Tensor]()
    while pending:
        value = stored_value(pending.pop())
        if is_map(value, "where"):
            pending += value.args[1:]
        elif isinstance(value, Load) and flow.is_inlined(value.tensor) and value.tensor not in seen:
            seen.add(value.tensor)
            pending.append(flow.defined[value.tensor].body)
    return {tensor for tensor in seen if tensor.dtype in (torch.bfloat16, torch.float16)}
