"""A 16-bit value may stay wider than eager keeps it, but not where it meets a copy of itself that is rounded."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from nautilus.ir.algebra import Definition, Update
from nautilus.ir.build import cast, widen
from nautilus.ir.expr import Const, Expr, Load, Tensor, is_map, walk
from nautilus.schedules.dataflow import Dataflow
from nautilus.schedules.products import stored_value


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
    if not is_map(node, "eq", "ne", "lt", "le"):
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
