"""Elementwise updates of tensors that read each other's old values, as an optimiser's do, in one pass."""

from collections.abc import Sequence
from itertools import groupby

from nautilus.ir.algebra import Definition, Step, Update, View
from nautilus.ir.build import load
from nautilus.ir.expr import Load, Tensor, walk
from nautilus.schedules.ordered import is_elementwise


def readers_first(steps: list[Step]) -> list[Step]:
    """Among neighbouring updates, one comes just before those whose old values it needs, which then are not stored."""
    targets = {step.tensor for step in steps if isinstance(step, Update)}
    if len(targets) < 2:
        return steps
    shared = {tensor for step in steps if isinstance(step, View) for tensor in (step.tensor, step.base)}
    needs: dict[Tensor, set[Tensor]] = {}
    for step in (step for step in steps if isinstance(step, Definition)):
        needs[step.tensor] = targets.intersection(step.reads).union(*(needs.get(t, ()) for t in step.reads))

    def ordered(run: list[Update]) -> list[Update]:
        own = {step.tensor for step in run}
        direct = any(own.intersection(step.reads) - {step.tensor} for step in run)
        if direct or len(own) < len(run) or not own.isdisjoint(shared) or any(shared & set(step.reads) for step in run):
            return run
        old = {step.tensor: set().union(*(needs.get(t, ()) for t in step.reads)) for step in run}
        result: dict[Tensor, Update] = {}
        for leader in sorted(run, key=lambda step: -len(old[step.tensor])):
            result[leader.tensor] = leader
            result |= {s.tensor: s for s in run if s.tensor in old[leader.tensor] and s.axes == leader.axes}
        return list(result.values())

    found: list[Step] = []
    for run in (list(alike) for _, alike in groupby(steps, key=type)):
        found += ordered([step for step in run if isinstance(step, Update)]) or run
    return found


def may_update_at_once(group: Sequence[Definition | Update], step: Definition | Update) -> bool:
    """Whether `step` waits for none of `group`, and each lane reads only its own element of what `step` updates.

    A kernel reads everything before it writes anything.
    """
    if not isinstance(step, Update) or step.index != step.axes:
        return False
    own = load(step.tensor, step.index)
    for other in (*group, step):
        if not isinstance(other, Update) or other.index != step.index or other.axes != step.axes:
            return False
        loads = (node for node in walk(other.body, other.mask) if isinstance(node, Load) and node.tensor == step.tensor)
        if not is_elementwise(other.body) or any(node is not own for node in loads):
            return False
    return not any(other.tensor in step.reads for other in group)
